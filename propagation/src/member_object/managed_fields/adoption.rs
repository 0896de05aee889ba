//! Selects the fields whose ownership moves to Regatta when it adopts an existing object.
//!
//! An apply removes an omitted field only if no other manager owns it. Regatta therefore becomes the sole owner of
//! every field that the template sets, and also of the other fields of the tool that deployed the object.

use super::{
    ListIndex, build_ownership_patch, escape_pointer_segment, is_empty_value, is_regatta_apply, merge_field_sets,
    partition_field_set,
};
use crate::{json, object_key::GroupKind};
use regatta_crds::well_known;
use serde_json::{Value, json};

/// Lowercase prefixes of the field managers that deploy whole manifests. The manager of a server-side `kubectl apply`
/// is `kubectl`, without a suffix.
const DEPLOYER_PREFIXES: [&str; 14] = [
    "kubectl-client-side-apply",
    "kubectl-create",
    "kubectl-replace",
    "karmada-controller-manager",
    "karmada-agent",
    "before-first-apply",
    "helm",
    "argocd",
    "kustomize-controller",
    "terraform",
    "hashicorp",
    "pulumi",
    "kapp",
    "fleetagent",
];

/// Karmada's manager is named after its executable, so it is also recognized by the labels that it sets.
fn is_known_deployer(entry: &Value) -> bool {
    let manager = json::get_str(&entry["manager"]).to_lowercase();
    let labels = &entry["fieldsV1"]["f:metadata"]["f:labels"];
    manager == "kubectl"
        || DEPLOYER_PREFIXES.iter().any(|prefix| manager.starts_with(prefix))
        || well_known::MEMBER_OBJECT_LABELS.iter().any(|key| labels.get(format!("f:{key}")).is_some())
}

/// Returns true for a manager that changes single fields on a user's behalf, such as `kubectl-edit`.
fn is_user_edit(entry: &Value) -> bool {
    let manager = json::get_str(&entry["manager"]);
    manager.starts_with("kubectl") || manager == well_known::FIELD_MANAGER
}

/// Returns the subset of `field_set` at which `content` has a value, or `None` if `content` is empty.
fn select_present_fields(field_set: &Value, content: &Value) -> Option<Value> {
    if is_empty_value(content) {
        return None;
    }
    let items = ListIndex::new(field_set).match_items(json::get_items(content));
    let mut present = json!({});
    for (name, child_set) in field_set.as_object().into_iter().flatten() {
        let child = match name.strip_prefix("f:") {
            Some(field) => content.get(field),
            None if name == "." => Some(content),
            None => items.get(name.as_str()).copied(),
        };
        if let Some(child_fields) = child.and_then(|child| select_present_fields(child_set, child)) {
            present[name] = child_fields;
        }
    }
    Some(present)
}

/// Returns true if `field_set` contains `path`, which consists of `FieldsV1` names.
fn has_field(field_set: &Value, path: &[&str]) -> bool {
    path.iter().try_fold(field_set, |parent, name| parent.get(name)).is_some()
}

/// Counts the fields outside `metadata` that both `field_set` and `content` have.
fn count_shared_fields(field_set: &Value, content: &Value) -> usize {
    let mut count = 0;
    let present = select_present_fields(field_set, content).unwrap_or_default();
    partition_field_set(field_set, &mut Vec::new(), &mut |path| {
        count += usize::from(path.first() != Some(&"f:metadata") && has_field(&present, path));
        false
    });
    count
}

/// Finds the deployer of an object that no known tool deployed: the manager that owns most of the template's fields.
fn infer_deployer<'a>(entries: &'a [Value], content: &Value) -> Option<&'a Value> {
    let entries = entries.iter().filter(|entry| entry["subresource"].is_null());
    if entries.clone().any(is_known_deployer) {
        return None;
    }
    let candidates = entries.filter(|entry| !is_user_edit(entry));
    let counts = candidates.map(|entry| (count_shared_fields(&entry["fieldsV1"], content), entry));
    counts.filter(|(count, _)| *count > 0).max_by_key(|(count, _)| *count).map(|(_, entry)| &entry["manager"])
}

/// Returns true if the field at `path` stays with its owner unless the template sets it.
pub(super) fn is_retained(kind: &GroupKind, metadata: &Value, path: &[&str]) -> bool {
    let is_set_by_hub = |list: &str, field: &str| {
        json::get_str(&metadata["annotations"][list]).split(',').any(|key| field.strip_prefix("f:") == Some(key))
    };
    match (kind.as_pair(), path) {
        // Nearly every field of these is immutable.
        (("", "Pod") | ("batch", "Job"), _) | (("", "PersistentVolumeClaim"), ["f:spec", ..]) => true,
        (_, ["f:metadata", "f:labels", key]) => !is_set_by_hub(well_known::MANAGED_LABELS, key),
        (_, ["f:metadata", "f:annotations", key]) => !is_set_by_hub(well_known::MANAGED_ANNOTATIONS, key),
        (_, ["f:metadata", ..])
        | (
            ("", "Service"),
            ["f:spec", "f:clusterIP" | "f:clusterIPs" | "f:healthCheckNodePort"]
            | ["f:spec", "f:ports", _, "f:nodePort"],
        )
        | (("", "ServiceAccount"), ["f:secrets" | "f:imagePullSecrets", ..])
        | (("", "PersistentVolume"), ["f:spec", "f:claimRef", ..]) => true,
        _ => false,
    }
}

/// Returns the merge patch that moves fields of `live` to Regatta's manager before `content` is applied, or `None` if
/// no field moves.
pub fn build_adoption_patch(kind: &GroupKind, live: &Value, content: &Value) -> Option<Value> {
    let metadata = &live["metadata"];
    let inferred_deployer = infer_deployer(json::get_items(&metadata["managedFields"]), content);
    let mut all_fields = json!({});
    for entry in json::get_items(&metadata["managedFields"]) {
        merge_field_sets(&mut all_fields, &entry["fieldsV1"]);
    }
    let present = select_present_fields(&all_fields, content).unwrap_or_default();
    let (mut patch, has_moved_fields) = build_ownership_patch(live, &json!({}), |entry, path| {
        let is_deployer =
            is_known_deployer(entry) || is_user_edit(entry) || Some(&entry["manager"]) == inferred_deployer;
        entry["subresource"].is_null()
            && (has_field(&present, path) || (is_deployer && !is_retained(kind, metadata, path)))
    });
    if kind.is_secret() {
        // An applied `stringData` key is stored under `data`, where it has no owner.
        for entry in
            json::iter_items_mut(&mut patch["metadata"], "managedFields").filter(|entry| is_regatta_apply(entry))
        {
            let field_set = &mut entry["fieldsV1"];
            if let Some(string_data) = field_set.as_object_mut().and_then(|field_set| field_set.remove("f:stringData"))
            {
                merge_field_sets(field_set, &json!({"f:data": string_data}));
            }
        }
    }
    has_moved_fields.then_some(patch)
}

/// Returns the paths that [`build_adoption_patch`] moves to Regatta and that `content` omits, so the apply would remove
/// them. `dry_run_result` is the response to a dry run of that apply. A path identifies a list item by its key.
pub(crate) fn list_fields_removed_by_adoption(
    kind: &GroupKind,
    live: &Value,
    content: &Value,
    dry_run_result: &Value,
) -> Vec<String> {
    fn collect_missing_paths(
        adopted_fields: &Value,
        applied_fields: &Value,
        path: &str,
        missing_paths: &mut Vec<String>,
    ) {
        for (name, child_set) in adopted_fields.as_object().into_iter().flatten().filter(|(name, _)| *name != ".") {
            let path = format!("{path}/{}", escape_pointer_segment(name.get(2..).unwrap_or_default()));
            match applied_fields.get(name) {
                Some(applied_child) => collect_missing_paths(child_set, applied_child, &path, missing_paths),
                None if !is_structural(child_set) => missing_paths.push(path),
                None => {}
            }
        }
    }
    /// Returns true if `field_set` has only maps that the server created as parents of other managers' fields.
    fn is_structural(field_set: &Value) -> bool {
        field_set.as_object().is_some_and(|fields| {
            !fields.is_empty() && fields.iter().all(|(name, child_set)| name == "." || is_structural(child_set))
        })
    }
    let get_applied_field_set = |object: &Value| {
        let mut entries = json::get_items(&object["metadata"]["managedFields"]).iter();
        entries.find(|entry| is_regatta_apply(entry)).map(|entry| entry["fieldsV1"].clone()).unwrap_or_default()
    };
    let adoption_patch = build_adoption_patch(kind, live, content).unwrap_or_default();
    let adopted_fields = get_applied_field_set(&adoption_patch);
    let applied_fields = get_applied_field_set(dry_run_result);
    let mut missing_paths = Vec::new();
    collect_missing_paths(&adopted_fields, &applied_fields, "", &mut missing_paths);
    missing_paths
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_entry(manager: &str, field_set: Value) -> Value {
        json!({"manager": manager, "operation": "Update", "apiVersion": "v1", "fieldsV1": field_set})
    }

    fn build_live(entries: Value) -> Value {
        json!({"apiVersion": "v1", "metadata": {"annotations": {well_known::MANAGED_LABELS: "hubs"}, "managedFields": entries}})
    }

    #[test]
    fn adoption_skips_controller_fields_and_retained_fields() {
        let controller = build_entry("load-balancer", json!({"f:spec": {"f:loadBalancerIP": {}}}));
        let user_fields = json!({"f:metadata": {"f:labels": {"f:own": {}, "f:hubs": {}}}, "f:spec": {"f:clusterIP": {}, "f:selector": {}}});
        let service = GroupKind::new("", "Service");
        let live = build_live(json!([build_entry("kubectl-create", user_fields), controller]));
        let patch = build_adoption_patch(&service, &live, &json!({})).unwrap();
        let entries = &patch["metadata"]["managedFields"];
        assert_eq!(
            entries[0]["fieldsV1"],
            json!({"f:metadata": {"f:labels": {"f:own": {}}}, "f:spec": {"f:clusterIP": {}}})
        );
        assert_eq!(entries[1], controller);
        assert_eq!(
            entries[2]["fieldsV1"],
            json!({"f:metadata": {"f:labels": {"f:hubs": {}}}, "f:spec": {"f:selector": {}}})
        );
        assert_eq!(build_adoption_patch(&service, &build_live(entries.clone()), &json!({})), None);
    }

    #[test]
    fn controller_loses_only_fields_that_the_template_sets() {
        let content = json!({"data": {"a": "1", "b": "1", "c": "1"}});
        for deployer in ["helm", "Terraform", "argocd-controller", "in-house-tool"] {
            let live = build_live(json!([
                build_entry(deployer, json!({"f:data": {"f:a": {}, "f:b": {}, "f:old": {}}})),
                build_entry("injector", json!({"f:data": {"f:c": {}, "f:injected": {}}})),
            ]));
            let patch = build_adoption_patch(&GroupKind::new("", "ConfigMap"), &live, &content).unwrap();
            let entries = json::get_items(&patch["metadata"]["managedFields"]);
            let sets: Vec<_> = entries.iter().map(|entry| entry["fieldsV1"]["f:data"].clone()).collect();
            assert_eq!(sets, [json!({"f:injected": {}}), json!({"f:a": {}, "f:b": {}, "f:c": {}, "f:old": {}})]);
        }
    }
}
