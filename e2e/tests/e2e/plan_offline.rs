//! `regatta plan --offline`, without any server.

use crate::{harness::*, plan::list_predicted_changes};
use std::{fs, process::Command};

/// Plans `changed` against a directory that holds `base`. Returns the exit code and the output.
fn run_offline_plan(base: &[&Value], changed: &[&Value], flags: &str) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir_all(directory.path().join("base/deeper")).unwrap();
    for (file, objects) in [("base/deeper/all.json", base), ("new.yaml", changed)] {
        fs::write(
            directory.path().join(file),
            objects.iter().map(|object| format!("{object}\r\n")).collect::<String>(),
        )
        .unwrap();
    }
    let mut command = Command::new(get_regatta_executable());
    command.args("plan --offline -R --base base -f new.yaml".split(' ').chain(flags.split_whitespace()));
    let output = command.current_dir(directory.path()).env("KUBECONFIG", "absent").output().unwrap();
    (output.status.code().unwrap(), collect_output(output).unwrap_or_else(|output| output))
}

#[test]
fn an_offline_plan_needs_only_files() {
    let build_labelled_cluster =
        |name, env| merge_json(build_cluster(name), json!({"metadata": {"labels": {"env": env}}}));
    let cluster_a = build_labelled_cluster("a", "prod");
    let cluster_b = build_labelled_cluster("b", "prod");
    let web = build_deployment("", "web");
    let db = build_deployment("", "db");
    let build_env_policy = |env| {
        with_placement(
            build_policy_by_kind("default", "all", &[&web], &[]),
            json!({"clusterAffinity": {"labelSelector": {"matchLabels": {"env": env}}}}),
        )
    };
    let base = [&cluster_a, &cluster_b, &build_env_policy("prod"), &web, &db];
    assert_eq!(run_offline_plan(&base, &base, ""), (0, "No copy would change.\n".into()));
    for (changed, expected) in [
        (vec![merge_json(web.clone(), build_image_patch("web:2"))], "Change Deployment/web@a, Change Deployment/web@b"),
        (vec![build_labelled_cluster("b", "dev")], "Delete Deployment/db@b, Delete Deployment/web@b"),
        (vec![build_labelled_cluster("c", "dev"), build_policy_by_name("default", "loser", &db, &["c"])], ""),
        (
            vec![
                build_labelled_cluster("c", "dev"),
                with_spec(
                    build_policy_by_name("default", "winner", &db, &["c"]),
                    json!({"priority": 1, "preemption": "Always"}),
                ),
            ],
            "Create Deployment/db@c, Delete Deployment/db@a, Delete Deployment/db@b",
        ),
        (
            vec![
                with_spec(
                    with_placement(build_env_policy("prod"), build_clusters_patch(&["a"])["spec"]["placement"].clone()),
                    json!({"activationPreference": "Lazy"}),
                ),
                merge_json(db.clone(), build_replicas_patch(3)),
            ],
            "Change Deployment/db@a, Delete Deployment/db@b",
        ),
        (vec![build_env_policy("pord")], ""),
    ] {
        let (_, output) = run_offline_plan(&base, &changed.iter().collect::<Vec<_>>(), "-o json");
        assert_eq!(
            Vec::from_iter(list_predicted_changes(&serde_json::from_str(&output).expect(&output))).join(", "),
            expected
        );
    }
    let (code, output) = run_offline_plan(&base, &[&build_env_policy("pord")], "");
    assert!(
        code == 1
            && output.contains("does not match the labelSelector")
            && output.contains("The copies in a, b are kept"),
        "{output}"
    );
    for (base, changed, expected_error) in [
        (
            &base[..],
            with_placement(build_env_policy("prod"), json!({"clusterAffinity": {"clusterName": ["a"]}})),
            "new.yaml, line 1: PropagationPolicy default/all is invalid: \
             spec.placement.clusterAffinity.clusterName: no such field",
        ),
        (&base[..], with_spec(build_env_policy("prod"), json!({"resourceSelectors": []})), "spec.resourceSelectors"),
        (&base[2..], web.clone(), "add Clusters"),
    ] {
        let (code, output) = run_offline_plan(base, &[&changed], "");
        assert!(code == 2 && output.contains(expected_error), "{output}");
    }
}
