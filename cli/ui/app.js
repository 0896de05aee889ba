// Cluster data is only ever inserted as text nodes. The page's Content Security Policy forbids parsing markup.

/**
 * @typedef {{group: string, kind: string, namespace: string, name: string}} Key
 * @typedef {{cluster: string | null, cause: string, advice: string}} Problem
 * @typedef {{state: string, replicas?: number, readyReplicas?: number}} Cell
 * @typedef {{template: Key, workload: boolean, clusters: Record<string, Cell>, problems: Problem[], rollout?: string}} TemplateRow
 * @typedef {{cpu?: number, memory?: number}} Resources
 * @typedef {{name: string, ready: boolean, version: string | null, nodes: number | null, readyNodes: number | null,
 *   allocatable: Resources, allocated: Resources, copies: number, taints: string[], problems: string[]}} Member
 * @typedef {{clusters: Member[], templates: TemplateRow[]}} Fleet
 * @typedef {{policy: string, reason: string}} RejectedPolicy
 * @typedef {{name: string, chosen: boolean, reason: string, overrides: string[], state: string | null}} ClusterExplanation
 * @typedef {{claim: string, lost: RejectedPolicy[], nearMisses: RejectedPolicy[], clusters: ClusterExplanation[], problems: Problem[]}} Explanation
 * @typedef {{name: string, stage: string, revision: number, state: string, message?: string}} ClusterRollout
 * @typedef {{revisions: {number: number, phase: string, message: string}[], clusters?: ClusterRollout[]}} Rollout
 * @typedef {{cluster: string, drift: {managers?: string[]} | null, diff: string | null, note: string | null}} Difference
 * @typedef {{explanation: Explanation, differences: Difference[], rollout: Rollout | null, stages: string[], unseen: string[]}} Detail
 * @typedef {Node | string} Child
 */

const PAGE_SIZE = 100;

/** @type {Fleet} */
let fleet = { clusters: [], templates: [] };
/** @type {Key | null} */
let selectedKey = null;
let rowLimit = PAGE_SIZE;

/** @param {string} id */
const getElement = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @param {Key} key */
const formatKey = (key) => [key.group, key.kind, key.namespace, key.name].join("/");

/** @param {string} tag @param {string} className @param {Child[]} children */
function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

/** @param {string} state @param {string} text */
function renderBadge(state, text = state) {
  const isGood = ["Healthy", "Ready", "Passed", "Succeeded"].includes(state);
  const isBad = ["Unhealthy", "NotApplied", "Not Ready", "Failed", "RolledBack"].includes(state);
  return createElement("span", isGood ? "good" : isBad ? "bad" : "doubtful", text);
}

/** @param {string[]} header @param {Child[][]} rows */
function renderTableSections(header, rows) {
  const head = createElement("thead", "", createElement("tr", "", ...header.map((name) => createElement("th", "", name))));
  return [head, createElement("tbody", "", ...rows.map((cells) => createElement("tr", "", ...cells.map((cell) => createElement("td", "", cell)))))];
}

/** @param {string} title @param {string[]} header @param {Child[][]} rows */
const renderTitledTable = (title, header, rows) => (rows.length ? [createElement("h3", "", title), createElement("table", "", ...renderTableSections(header, rows))] : []);

/** @param {string} path @param {unknown} body @param {string | null} bearerToken */
async function postJson(path, body, bearerToken = sessionStorage.getItem("key")) {
  const headers = { authorization: `Bearer ${bearerToken}`, "content-type": "application/json" };
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(response.status === 401 ? "This link has been used. Start regatta ui again for a new one." : await response.text());
  return response.json();
}

/** @param {string} label @param {number | undefined} used @param {number | undefined} total @param {number} unit @param {string} unitName */
function renderCapacity(label, used, total, unit, unitName) {
  if (!total) return "";
  /** @param {number} amount */
  const round = (amount) => Math.round((amount / unit) * 10) / 10;
  const line = createElement("p", "faint", `${label} ${used === undefined ? "" : `${round(used)} of `}${round(total)} ${unitName}`);
  if (used !== undefined) line.append(Object.assign(document.createElement("meter"), { value: used / total, ariaLabel: `${label} in use` }));
  return line;
}

/** @param {Member} member */
const renderClusterCard = (member) =>
  createElement(
    "li",
    "",
    createElement("p", "", createElement("strong", "", member.name), renderBadge(member.ready ? "Ready" : "Not Ready")),
    createElement("p", "faint", `${member.version ?? "-"}, ${member.readyNodes ?? 0}/${member.nodes ?? 0} nodes, ${member.copies} copies`),
    renderCapacity("CPU", member.allocated.cpu, member.allocatable.cpu, 1, "cores"),
    renderCapacity("Memory", member.allocated.memory, member.allocatable.memory, 2 ** 30, "GiB"),
    ...member.taints.map((taint) => createElement("p", "doubtful", taint)),
    ...member.problems.map((problem) => createElement("p", "bad", problem)),
  );

/** @param {TemplateRow} line @param {string} cluster */
function renderCell(line, cluster) {
  if (!Object.hasOwn(line.clusters, cluster)) return createElement("span", "faint", "-");
  const { state, replicas, readyReplicas } = line.clusters[cluster];
  return renderBadge(state, replicas === undefined ? state : `${readyReplicas}/${replicas}${state === "Healthy" ? "" : ` ${state}`}`);
}

/** @param {TemplateRow} line */
const hasProblems = (line) => line.problems.length > 0 || Object.values(line.clusters).some((cell) => !["Healthy", "Retained"].includes(cell.state));

function renderMatrix() {
  const searchTerms = getElement("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const [onlyProblems, showAllKinds] = [getElement("troubled").checked, getElement("every-kind").checked];
  const lines = fleet.templates.filter((line) => {
    const text = `${line.template.namespace} ${line.template.kind}/${line.template.name}`.toLowerCase();
    const matches = searchTerms.every((term) => text.includes(term) || Object.hasOwn(line.clusters, term));
    return matches && (onlyProblems ? hasProblems(line) : showAllKinds || line.workload || line.problems.length > 0);
  });
  const visible = lines.slice(0, rowLimit);
  const columns = [...new Set(visible.flatMap((line) => Object.keys(line.clusters)))].sort();
  const rows = visible.map((line) => {
    const button = createElement("button", "", `${line.template.kind.toLowerCase()}/${line.template.name}`);
    button.dataset.id = formatKey(line.template);
    button.addEventListener("click", () => selectTemplate(line.template));
    const note = createElement("span", line.problems.length ? "bad" : "doubtful", line.rollout ?? line.problems[0]?.cause ?? "");
    return [line.template.namespace, button, ...columns.map((name) => renderCell(line, name)), note];
  });
  const focused = /** @type {HTMLElement | null} */ (document.activeElement)?.dataset.id;
  getElement("matrix").replaceChildren(...renderTableSections(["Namespace", "Name", ...columns, "Note"], rows));
  findRowButton(focused)?.focus({ preventScroll: true });
  if (selectedKey) findRowButton(formatKey(selectedKey))?.closest("tr")?.setAttribute("aria-current", "true");
  getElement("count").textContent = lines.length > rowLimit ? `${rowLimit} of ${lines.length}` : `${lines.length} shown`;
  getElement("more").hidden = lines.length <= rowLimit;
}

const listRowButtons = () => [...getElement("matrix").querySelectorAll("button")];

/** @param {string | undefined} id */
const findRowButton = (id) => listRowButtons().find((button) => button.dataset.id === id);

/** @param {Detail} detail */
function renderRollout({ rollout, stages }) {
  if (!rollout) return [];
  /** @param {ClusterRollout} step */
  const getStageIndex = (step) => (stages.includes(step.stage) ? stages.indexOf(step.stage) : stages.length);
  const steps = (rollout.clusters ?? []).toSorted((a, b) => getStageIndex(a) - getStageIndex(b));
  return [
    ...renderTitledTable("Rollout", ["Stage", "Cluster", "Revision", "State", ""], steps.map((step) => [step.stage, step.name, `${step.revision}`, renderBadge(step.state), step.message ?? ""])),
    ...renderTitledTable("Revisions", ["No.", "Phase", ""], rollout.revisions.toReversed().map((revision) => [`${revision.number}`, renderBadge(revision.phase), `It ${revision.message}`])),
  ];
}

/** @param {Difference} difference */
function renderDrift({ cluster, drift, diff, note }) {
  const lines = (diff ?? "").split(/(?<=\n)/).map((line) => createElement("span", line.startsWith("+") ? "good" : line.startsWith("-") ? "bad" : "", line));
  const managerSuffix = drift?.managers ? `, by ${drift.managers.join(", ")}` : "";
  return [createElement("h3", "", `Difference in ${cluster}${managerSuffix}`), diff ? createElement("pre", "", ...lines) : createElement("p", "faint", note ?? "")];
}

/** @param {Detail} detail */
function renderDetail(detail) {
  const { claim, problems, clusters, lost, nearMisses } = detail.explanation;
  /** @param {RejectedPolicy[]} policies */
  const toPolicyRows = (policies) => policies.map(({ policy, reason }) => [policy, reason]);
  return [
    createElement("p", "", `${claim}.`),
    ...detail.unseen.map((cause) => createElement("p", "doubtful", cause)),
    ...problems.flatMap(({ cluster, cause, advice }) => [createElement("p", "bad", `${cluster ? `${cluster}: ` : ""}${cause}`), createElement("p", "faint", `${advice}.`)]),
    ...renderRollout(detail),
    ...detail.differences.flatMap(renderDrift),
    ...renderTitledTable("Placement", ["Cluster", "State", "Why", "Overrides"], clusters.map(({ name, state, reason, overrides }) => [name, state ? renderBadge(state) : "-", reason, overrides.join(", ") || "-"])),
    ...renderTitledTable("Lost the claim", ["Policy", "Why"], toPolicyRows(lost)),
    ...renderTitledTable("Near misses", ["Policy", "Why"], toPolicyRows(nearMisses)),
  ];
}

async function refreshDetail() {
  const key = selectedKey;
  if (!key) return;
  const parts = await postJson("api/template", key).then(renderDetail, (/** @type {Error} */ error) => [createElement("p", "bad", error.message)]);
  const body = getElement("detail-body");
  // Replacing unchanged content would clear the user's text selection.
  if (key === selectedKey && body.textContent !== parts.map((part) => part.textContent).join("")) body.replaceChildren(...parts);
}

/** @param {Key | null} key */
function selectTemplate(key) {
  const previousKey = selectedKey;
  selectedKey = key;
  getElement("detail").hidden = !key;
  getElement("detail-title").textContent = key && `${key.kind} ${key.namespace ? `${key.namespace}/` : ""}${key.name}`;
  getElement("detail-body").replaceChildren();
  renderMatrix();
  (key ? getElement("detail") : findRowButton(previousKey ? formatKey(previousKey) : ""))?.focus();
  refreshDetail();
}

/** @param {string} className @param {string} text */
function showNotice(className, text) {
  if (getElement("notice").textContent !== text) Object.assign(getElement("notice"), { className, textContent: text });
}

async function pollFleet() {
  /** @type {number | null} */
  let version = null;
  for (;;) {
    try {
      /** @type {[number, string | null, Fleet]} */
      const [latestVersion, warning, latestFleet] = await postJson("api/fleet", version);
      [version, fleet] = [latestVersion, latestFleet];
      const problemCount = fleet.templates.filter((line) => line.problems.length).length + fleet.clusters.filter((member) => member.problems.length).length;
      showNotice(warning ? "doubtful" : problemCount ? "bad" : "good", warning ?? (problemCount ? `Problems: ${problemCount}` : "Nothing is wrong"));
      getElement("clusters").replaceChildren(...fleet.clusters.toSorted((a, b) => b.problems.length - a.problems.length).map(renderClusterCard));
      renderMatrix();
      await refreshDetail();
    } catch (error) {
      version = null;
      showNotice("bad", error instanceof TypeError ? "regatta ui does not respond, so this is out of date." : /** @type {Error} */ (error).message);
    }
    await new Promise((resolve) => setTimeout(resolve, version === null ? 2000 : 300));
  }
}

document.addEventListener("keydown", (event) => {
  const [rowButtons, isTyping] = [listRowButtons(), event.target === getElement("filter")];
  const focusedIndex = rowButtons.findIndex((button) => button === event.target);
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/" && !isTyping) getElement("filter").focus();
  else if (event.key === "Escape" && selectedKey) selectTemplate(null);
  else if (event.key === "ArrowDown" && (isTyping || focusedIndex >= 0)) rowButtons[focusedIndex + 1]?.focus();
  else if (event.key === "ArrowUp" && focusedIndex >= 0) (rowButtons[focusedIndex - 1] ?? getElement("filter")).focus();
  else return;
  event.preventDefault();
});
getElement("filters").addEventListener("input", () => {
  rowLimit = PAGE_SIZE;
  renderMatrix();
});
getElement("more").addEventListener("click", () => {
  rowLimit += 2 * PAGE_SIZE;
  renderMatrix();
});
getElement("close").addEventListener("click", () => selectTemplate(null));
getElement("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
// A new link for the same port differs only in its URL fragment, which does not reload the page.
addEventListener("hashchange", () => location.reload());

const token = location.hash.slice(1);
history.replaceState(null, "", location.pathname);
if (token) await postJson("open", null, token).then((key) => sessionStorage.setItem("key", key), () => {});
await pollFleet();
