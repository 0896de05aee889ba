//! A hub and its members: a local sandbox, which stops even if the tests are killed, or an external fleet.

use super::{Server, Value, build_binding_ref, build_namespace, collect_output, get_str, wait_until};
use kube::config::Kubeconfig;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use std::{
    env, fs,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

/// Serializes sandbox startup, because API servers saturate the CPU while they start.
static STARTUP_LOCK: Mutex<()> = Mutex::new(());

pub struct Sandbox {
    pub directory: PathBuf,
    pub hub: Server,
    pub members: Vec<Server>,
    /// The `regatta` executable that commands run, and so the one whose servers `up` starts.
    pub executable: PathBuf,
    environment: &'static [(&'static str, &'static str)],
    /// The executable that stops and starts the members of an external fleet.
    driver: Option<PathBuf>,
    _reaper: Reaper,
}

/// A shell that cleans up when its stdin closes, which also happens if this process is killed.
struct Reaper(Child);

impl Drop for Reaper {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

pub fn get_regatta_executable() -> PathBuf {
    regatta_e2e::find_regatta_executable().unwrap()
}

fn create_sandbox_directory() -> (PathBuf, Reaper) {
    let directory = tempfile::Builder::new().prefix("regatta e2e,").tempdir().unwrap().keep().canonicalize().unwrap();
    let mut reaper = Command::new("sh");
    reaper
        .args(["-c", r#"cat; "$0" down --dir "$1"; rm -rf "$1""#])
        .arg(get_regatta_executable())
        .arg(&directory)
        .process_group(0);
    let reaper = Reaper(reaper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    (directory, reaper)
}

impl Sandbox {
    pub(super) fn start(arguments: &str, environment: &'static [(&str, &str)]) -> Self {
        Self::start_with(&get_regatta_executable(), arguments, environment, |_| {})
    }

    /// Calls `prepare_directory` with a new, empty sandbox directory, then runs `executable up` there.
    pub fn start_with(
        executable: &Path,
        arguments: &str,
        environment: &'static [(&str, &str)],
        prepare_directory: impl FnOnce(&Path),
    ) -> Self {
        let (directory, reaper) = create_sandbox_directory();
        let _startup_guard = STARTUP_LOCK.lock();
        prepare_directory(&directory);
        let mut up_command = Command::new(executable);
        up_command
            .arg("up")
            .args(arguments.split_whitespace())
            .env("REGATTA_DIR", &directory)
            .envs(environment.iter().copied());
        collect_output(up_command.output().unwrap()).unwrap();
        let mut sandbox = Self::open(directory, environment, None, reaper);
        sandbox.executable = executable.into();
        sandbox
    }

    /// Connects to the fleet that `kubeconfigs` describe. Of two contexts with the same name, the first is used.
    pub fn attach(kubeconfigs: &[PathBuf], kubectl: &Path, driver: Option<PathBuf>) -> Self {
        let (directory, reaper) = create_sandbox_directory();
        let files = kubeconfigs.iter().map(|file| Kubeconfig::read_from(file).unwrap());
        let merged = files.reduce(|accumulated, next| accumulated.merge(next).unwrap()).unwrap();
        let merged = Kubeconfig { current_context: Some("hub".into()), ..merged };
        fs::write(directory.join("kubeconfig"), serde_json::to_string(&merged).unwrap()).unwrap();
        fs::create_dir(directory.join("bin")).unwrap();
        for (name, executable) in [
            ("kubectl", kubectl),
            ("regatta", &get_regatta_executable()),
            ("kubectl-regatta", &get_regatta_executable()),
        ] {
            symlink(executable, directory.join("bin").join(name)).unwrap();
        }
        Self::open(directory, &[], driver, reaper)
    }

    fn open(directory: PathBuf, environment: &'static [(&str, &str)], driver: Option<PathBuf>, reaper: Reaper) -> Self {
        let contexts = Kubeconfig::read_from(directory.join("kubeconfig")).unwrap().contexts;
        let names = (1..).map(|number| format!("member{number}"));
        let names = names.take_while(|name| contexts.iter().any(|context| context.name == *name));
        let members = names.map(|name| Server::new(&directory, &name)).collect();
        Self {
            hub: Server::new(&directory, "hub"),
            members,
            executable: get_regatta_executable(),
            directory,
            environment,
            driver,
            _reaper: reaper,
        }
    }

    /// Runs the driver with `arguments` and returns its output, or `None` if this fleet has no driver.
    fn run_driver(&self, arguments: &[&str]) -> Option<String> {
        let driver = self.driver.as_ref()?;
        let output = Command::new(driver).args(arguments).output().unwrap();
        Some(collect_output(output).unwrap())
    }

    /// Stops the API server of member `name` until [`Self::restart_stopped_processes`] is called.
    pub fn stop_member(&self, name: &str) {
        if self.run_driver(&["stop", name]).is_none() {
            self.kill_process(&format!("{name}-kube-apiserver"));
        }
    }

    /// Suspends or resumes member `name`. Connections to a suspended member hang.
    pub fn set_member_frozen(&self, name: &str, is_frozen: bool) {
        let (verb, signal) = if is_frozen { ("freeze", Signal::STOP) } else { ("thaw", Signal::CONT) };
        if self.run_driver(&[verb, name]).is_none() {
            self.send_signal(&format!("{name}-kube-apiserver"), signal);
        }
    }

    /// Returns the path of the Kubernetes or etcd binary `name`.
    pub fn get_binary_path(&self, name: &str) -> PathBuf {
        self.directory.join("bin/kubectl").canonicalize().unwrap().with_file_name(name)
    }

    /// Kills the Kubernetes control plane of cluster `name`. Returns its etcd data directory, which can then be
    /// replaced.
    pub fn stop_control_plane(&self, name: &str) -> PathBuf {
        for component in ["kube-controller-manager", "kube-apiserver", "etcd"] {
            self.kill_process(&format!("{name}-{component}"));
        }
        self.directory.join("data").join(name)
    }

    pub fn read_controller_log(&self) -> String {
        self.run_driver(&["log"]).unwrap_or_else(|| self.read_file("logs/regatta-controller-manager.log"))
    }

    /// Returns the hub, followed by the first `N - 1` members.
    pub fn get_servers<const N: usize>(&self) -> [&Server; N] {
        std::array::from_fn(|index| if index == 0 { &self.hub } else { &self.members[index - 1] })
    }

    pub fn build_regatta_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.executable);
        command
            .args(shlex::split(arguments).unwrap())
            .current_dir(&self.directory)
            .envs(self.environment.iter().copied());
        command.env("REGATTA_DIR", &self.directory).env("KUBECONFIG", self.directory.join("kubeconfig"));
        let mut path = vec![self.directory.join("bin")];
        path.extend(env::split_paths(&env::var_os("PATH").unwrap()));
        command.env("PATH", env::join_paths(path).unwrap()).env("KUBECACHEDIR", self.directory.join("kubectl-cache"));
        command
    }

    /// Writes `objects` as YAML documents to `file` in the sandbox directory.
    pub fn write_manifests(&self, file: &str, objects: &[&Value]) {
        let documents: String = objects.iter().map(|object| format!("---\n{object:#}\n")).collect();
        fs::write(self.directory.join(file), documents).unwrap();
    }

    /// Runs `regatta` in the sandbox directory, where the relative path `kubeconfig` is the sandbox's kubeconfig.
    pub fn run_regatta(&self, arguments: &str) -> Result<String, String> {
        collect_output(self.build_regatta_command(arguments).output().unwrap())
    }

    /// Creates a namespace on the hub, and waits until every member has it.
    #[track_caller]
    pub fn create_namespace(&self, name: &'static str) -> &'static str {
        self.hub.create(&[&build_namespace(name)]);
        for member in &self.members {
            member.wait_for_present(&build_namespace(name));
        }
        name
    }

    /// Creates `crd` on the hub, with a policy that propagates it to every member.
    #[track_caller]
    pub fn install_crd(&self, crd: &Value) {
        self.hub.create(&[crd, &super::build_policy_by_name("", get_str(&crd["metadata"]["name"]), crd, &[])]);
        self.hub.wait_for_condition(crd, "Established", "True");
    }

    /// Runs Helm against the hub, with `e2e/charts` as the working directory.
    pub fn run_helm(&self, arguments: &str) -> Result<String, String> {
        let mut command = Command::new("helm");
        command.args(shlex::split(arguments).unwrap()).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/charts"));
        command
            .env("KUBECONFIG", self.directory.join("kubeconfig"))
            .env("KUBECACHEDIR", self.directory.join("kubectl-cache"));
        collect_output(command.output().expect("Helm 4 is not on the PATH; hack/test.sh fetches it"))
    }

    /// Adds one member of Kubernetes `version` to the sandbox.
    pub fn add_member(&self, version: &str) -> Server {
        let count = self.members.len() + 1;
        self.run_regatta(&format!("up --members {count} --member-version {version}")).unwrap();
        Server::new(&self.directory, &format!("member{count}"))
    }

    /// Waits until the binding of `template` has the condition `FullyApplied`.
    #[track_caller]
    pub fn wait_for_applied(&self, template: &Value) {
        self.hub.wait_for_condition(&build_binding_ref(template), "FullyApplied", "True");
    }

    /// Waits until both the binding of `template` and the members' ready replicas equal `expected`, which has the
    /// format of [`format_assignments`](super::format_assignments).
    #[track_caller]
    pub fn wait_for_running(&self, template: &Value, expected: &str) {
        self.hub.wait_for_assignments(template, expected);
        let format_ready_replicas = |(letter, member): (char, &Server)| {
            let copy = member.get(template);
            if copy.is_null() {
                return None;
            }
            let ready = copy["status"]["readyReplicas"].as_i64().filter(|ready| copy["spec"]["replicas"] == *ready);
            Some(format!("{letter}{}", ready.unwrap_or(0)))
        };
        wait_until(
            || ('a'..).zip(&self.members).filter_map(format_ready_replicas).collect::<Vec<_>>().join(" "),
            |actual| actual == expected,
        );
    }

    /// Runs the Regatta server `executable_name` against the hub until the returned guard is dropped.
    pub fn spawn_server(&self, executable_name: &str, arguments: &[&str]) -> impl Drop + use<> {
        let mut command = Command::new("sh");
        command
            .args(["-c", r#""$@" & cat; kill $!; wait"#, "sh"])
            .arg(get_regatta_executable().with_file_name(executable_name));
        command
            .args(arguments)
            .arg("--kubeconfig")
            .arg(self.directory.join("kubeconfig"))
            .envs(self.environment.iter().copied());
        Reaper(command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    /// Replaces the controller manager with a new one, and leaves other stopped processes as they are.
    pub fn replace_controller_manager(&self) -> Option<impl Drop + use<>> {
        if self.run_driver(&["replace-controller-manager"]).is_some() {
            return None;
        }
        self.stop_process("regatta-controller-manager", Signal::TERM);
        Some(self.spawn_server("regatta-controller-manager", &["--listen", "127.0.0.1:0"]))
    }

    pub fn read_file(&self, file: &str) -> String {
        fs::read_to_string(self.directory.join(file)).unwrap()
    }

    pub fn read_pid(&self, process: &str) -> Pid {
        Pid::from_raw(self.read_file(&format!("pids/{process}")).parse().unwrap()).unwrap()
    }

    pub fn send_signal(&self, process: &str, signal: Signal) {
        kill_process(self.read_pid(process), signal).unwrap();
    }

    pub fn is_running(pid: Pid) -> bool {
        // An exited process is a zombie (`Z`) until it is reaped. While it still has threads (`l`), its sockets are
        // open.
        let state =
            Command::new("ps").args(["-o", "stat=", "-p", &pid.as_raw_nonzero().to_string()]).output().unwrap().stdout;
        !state.trim_ascii().is_empty() && (!state.trim_ascii().starts_with(b"Z") || state.contains(&b'l'))
    }

    pub fn stop_process(&self, process: &str, signal: Signal) {
        self.send_signal(process, signal);
        wait_until(|| Self::is_running(self.read_pid(process)), |is_running| !is_running);
    }

    pub fn kill_process(&self, process: &str) {
        self.stop_process(process, Signal::KILL);
    }

    /// Restarts every process of the fleet that is not running.
    #[track_caller]
    pub fn restart_stopped_processes(&self) {
        if self.run_driver(&["start"]).is_none() {
            self.run_regatta("up").unwrap();
        }
    }

    pub fn read_port(&self, field: &str) -> u64 {
        serde_json::from_str::<Value>(&self.read_file("sandbox.json")).unwrap()[field].as_u64().unwrap()
    }

    /// Sends a GET for `path` to a controller manager's probe `port`. Returns the body, or an empty string on error.
    pub fn fetch_probe(port: u64, path: &str) -> String {
        Server::get_anonymously(&format!("http://127.0.0.1:{port}"), path).unwrap_or_default()
    }

    /// Sums the controller manager's metric series whose lines start with `prefix`.
    pub fn sum_metric(&self, prefix: &str) -> u64 {
        let metrics = self
            .run_driver(&["metrics"])
            .unwrap_or_else(|| Self::fetch_probe(self.read_port("controllerManagerPort"), "/metrics"));
        metrics
            .lines()
            .filter(|line| line.starts_with(prefix))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum()
    }

    /// Waits until the controller manager leads with empty queues, and the hub's write counts are equal in two
    /// consecutive polls.
    #[track_caller]
    pub fn wait_for_idle(&self) {
        let mut previous_writes = None;
        let check_idle = || {
            let is_idle_leader = self.sum_metric("regatta_leader") == 1
                && self.sum_metric("regatta_queue_depth") + self.sum_metric("regatta_lane_depth") == 0;
            if !is_idle_leader {
                previous_writes = None;
                return false;
            }
            let current_writes = Some(self.hub.count_writes());
            let is_unchanged = current_writes == previous_writes;
            previous_writes = current_writes;
            is_unchanged
        };
        wait_until(check_idle, |is_idle| *is_idle);
    }

    /// Returns the UID of `object` in each member, or an empty string for a member that lacks it.
    pub fn get_member_uids(&self, object: &Value) -> Vec<String> {
        self.members.iter().map(|member| get_str(&member.get(object)["metadata"]["uid"]).to_owned()).collect()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log =
                fs::read_to_string(self.directory.join("logs/regatta-controller-manager.log")).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("the controller manager's log ends:\n{}", lines[lines.len().saturating_sub(15)..].join("\n"));
        }
    }
}
