//! The impersonation role in the members.

use super::{api_server::Fault, harness::Harness};
use multicluster::rest::build_path;
use regatta_crds::cluster::Cluster;
use serde_json::json;

const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/karmada-impersonator";
const HUB_ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/proxy";
const HUB_ROLE_BINDING: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/proxy";

#[tokio::test(start_paused = true)]
async fn role_follows_the_rbac_of_the_hub_and_is_deleted_before_the_cluster() {
    let harness = Harness::start().await;
    let cluster_path = build_path::<Cluster>("", "a");
    let secret = json!({"namespace": "karmada-cluster", "name": "a-impersonator"});
    harness.hub.apply(&cluster_path, json!({"spec": {"impersonatorSecretRef": secret}})).await;
    let rule = json!({"apiGroups": ["cluster.karmada.io"], "resources": ["clusters/proxy"], "verbs": ["get"]});
    let api_version = "rbac.authorization.k8s.io/v1";
    let role = json!({"apiVersion": api_version, "kind": "ClusterRole", "metadata": {}, "rules": [rule]});
    let role_binding = json!({
        "apiVersion": api_version, "kind": "ClusterRoleBinding", "metadata": {},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "proxy"},
        "subjects": [{"kind": "User", "name": "operator"}],
    });
    harness.hub.apply(HUB_ROLE, role).await;
    harness.hub.apply(HUB_ROLE_BINDING, role_binding).await;
    harness.run_controllers().await;
    assert_eq!(harness.a.get(ROLE).await["rules"][0]["resourceNames"], json!(["operator"]));
    assert!(!harness.b.has_object(ROLE).await);

    harness.a.inject_fault("update clusterroles", Fault::Status(503));
    harness.hub.delete(HUB_ROLE_BINDING).await;
    harness.run_controllers().await;
    harness.a.clear_faults();
    harness.wait_until(async || harness.a.get(ROLE).await["rules"] == json!([])).await;

    harness.hub.delete(&cluster_path).await;
    // The in-memory hub does not increment the generation on deletion, so a probe enqueues the Cluster.
    harness.set_member_ready(&harness.a, true).await;
    harness.wait_until(async || !harness.hub.has_object(&cluster_path).await).await;
    assert!(!harness.a.has_object(ROLE).await);
}
