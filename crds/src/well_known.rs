//! Well-known labels, annotations, finalizers and taints. They are persisted in users' objects, so they never change.

/// Label on a PropagationPolicy and the templates that it claims: the policy's ID.
pub const POLICY_ID: &str = "propagationpolicy.karmada.io/permanent-id";
pub const POLICY_NAME: &str = "propagationpolicy.karmada.io/name";
pub const POLICY_NAMESPACE: &str = "propagationpolicy.karmada.io/namespace";
/// Label on a ClusterPropagationPolicy and the templates that it claims: the policy's ID.
pub const CLUSTER_POLICY_ID: &str = "clusterpropagationpolicy.karmada.io/permanent-id";
pub const CLUSTER_POLICY_NAME: &str = "clusterpropagationpolicy.karmada.io/name";

pub const BINDING_ID: &str = "resourcebinding.karmada.io/permanent-id";
pub const BINDING_NAME: &str = "resourcebinding.karmada.io/name";
pub const BINDING_NAMESPACE: &str = "resourcebinding.karmada.io/namespace";
pub const CLUSTER_BINDING_ID: &str = "clusterresourcebinding.karmada.io/permanent-id";
pub const CLUSTER_BINDING_NAME: &str = "clusterresourcebinding.karmada.io/name";
/// Annotation on a binding: the placement under which its clusters were selected, as JSON.
pub const APPLIED_PLACEMENT: &str = "policy.karmada.io/applied-placement";

/// Annotation on a binding: the entry of `clusterAffinities` from which its clusters were selected.
pub const AFFINITY_NAME: &str = "regatta.io/affinity-name";
/// Annotation on a binding: the last `rescheduleTriggeredAt` that was handled.
pub const REBALANCED_AT: &str = "regatta.io/rebalanced-at";
/// Annotation on a binding: the UID of its Job or Pod, once that has finished in a cluster that is being removed.
pub const FINISHED_UID: &str = "regatta.io/finished-uid";
/// Annotation on a binding: the dependencies of its template, as a JSON list.
pub const DEPENDENCIES: &str = "resourcebinding.karmada.io/dependencies";
/// Prefix of the labels on a dependency's binding, one for each dependent binding.
pub const DEPENDED_BY: &str = "resourcebinding.karmada.io/depended-by-";

pub const WORK_ID: &str = "work.karmada.io/permanent-id";
pub const WORK_NAME: &str = "work.karmada.io/name";
pub const WORK_NAMESPACE: &str = "work.karmada.io/namespace";
/// Annotation, `abort` or `overwrite`. On a template it takes precedence over the policy's `conflictResolution`.
pub const CONFLICT_RESOLUTION: &str = "work.karmada.io/conflict-resolution";

/// Label on every member object, used only to filter watches. [`HUB_ID`] determines ownership.
pub const MANAGED: &str = "karmada.io/managed";
/// Label on the objects that `regatta join` and the control plane create for internal use.
pub const SYSTEM: &str = "karmada.io/system";
pub const TEMPLATE_UID: &str = "resourcetemplate.karmada.io/uid";
pub const TEMPLATE_GENERATION: &str = "resourcetemplate.karmada.io/generation";
pub const MANAGED_LABELS: &str = "resourcetemplate.karmada.io/managed-labels";
pub const MANAGED_ANNOTATIONS: &str = "resourcetemplate.karmada.io/managed-annotations";
/// Label that users set on a Deployment: with `true`, each member cluster manages the replica count.
pub const RETAIN_REPLICAS: &str = "resourcetemplate.karmada.io/retain-replicas";
/// Label that excludes a template from all policies.
pub const CLAIMED_BY: &str = "resourcetemplate.karmada.io/claimed-by";
/// Label that users set on a Namespace: `true` disables its automatic propagation to every member cluster.
pub const SKIP_AUTO_PROPAGATION: &str = "namespace.karmada.io/skip-auto-propagation";

/// Annotation on a member object: the ID of the hub that owns it.
pub const HUB_ID: &str = "regatta.io/hub-id";
/// Annotation on a member object: keyed hashes of its content and of its managed metadata, joined by a dot.
pub const STAMP: &str = "regatta.io/stamp";
/// Annotation on a member object: the time of the write, and the template version that it was rendered from. A restored
/// hub uses it to detect objects that are newer than its templates.
pub const PROVENANCE: &str = "regatta.io/provenance";
/// Annotation on a Cluster: member objects written before this time are not suspended for being newer than the hub.
pub const RESUMED_AT: &str = "regatta.io/resumed-at";
/// Annotation on a member object that existed before Regatta managed it. An adopted Namespace or CRD is never deleted.
pub const ADOPTED: &str = "regatta.io/adopted";
/// Annotation on a ServiceAccount in a member cluster: the image pull secrets that came from the hub.
pub const PULL_SECRETS: &str = "regatta.io/pull-secrets";
/// Annotation on a Service in a member cluster: the node ports that the hub allocated, as comma-separated
/// `PORT:NODE_PORT` pairs.
pub const HUB_NODE_PORTS: &str = "regatta.io/hub-node-ports";
/// Annotation on a member object in which a live value was retained for an autoscaler or by a retention script.
pub const RETAINED: &str = "regatta.io/retained";
/// Annotation on an APIService or CRD that is deactivated on the hub: the original values, as JSON, for member
/// clusters.
pub const INTACT: &str = "regatta.io/intact";
/// The match condition that deactivates a webhook or an admission policy on the hub.
pub const INERT_CONDITION: &str = "regatta.io/inert-on-the-hub";
/// Annotation on a template whose Lazy policy waits for it to change: `<policy ID>/<generation>/<content hash>`.
pub const AWAITING_CHANGE: &str = "regatta.io/awaiting-change";
/// Annotation on a custom resource's binding: the UID of the hub CRD that defines the kind.
pub const DEFINITION_UID: &str = "regatta.io/definition-uid";
/// Annotation on the binding of an object that has no template: the controller that generates it.
pub const GENERATED_BY: &str = "regatta.io/generated-by";
/// Annotation on a temporary binding that stores the state while a deleted binding releases the regular name.
pub const STAND_IN: &str = "regatta.io/stand-in";
/// Annotation on a Cluster: with `true`, deleting the Cluster deletes its member objects instead of releasing them.
pub const PURGE: &str = "regatta.io/purge";
/// Annotation on a Cluster in a dry-run request, which is then rejected unless the hub can connect with its settings.
pub const TRY_CONNECTION: &str = "regatta.io/try-connection";
/// Annotation on a token Secret in a member cluster: the hub that uses the token.
pub const TOKEN_FOR: &str = "regatta.io/token-for";
/// Annotation on a member's Secret: the time at which `regatta rotate` last wrote it.
pub const ROTATED_AT: &str = "regatta.io/rotated-at";
/// Annotation on the hub's own API objects: a hash of the installed content.
pub const INSTALLED: &str = "regatta.io/installed";
/// Annotation on the control plane's namespaces: the version of Regatta that installed the hub's objects.
pub const VERSION: &str = "regatta.io/version";
/// Label on a ConfigMap that records a pending removal from a member cluster.
pub const TOMBSTONE: &str = "regatta.io/tombstone";

/// Label: with the value `Always`, the hub rejects deletion of the object.
pub const DELETION_PROTECTED: &str = "resourcetemplate.karmada.io/deletion-protected";
/// On an object that was read through the hub: the member cluster that it came from.
pub const CACHED_FROM: &str = "resource.karmada.io/cached-from-cluster";
/// On a Secret that was read from a Work or the search cache: its data was removed, because the caller lacks `get`
/// permission.
pub const REDACTED: &str = "regatta.io/redacted";
/// Annotation on a template: the comma-separated UIDs of the member objects that it adopts without a conflict.
pub const PROMOTED_UIDS: &str = "regatta.io/promoted-uids";
/// On a Work: its template's kind.
pub const WORKLOAD_KIND: &str = "regatta.io/workload-kind";
/// On a Work: the override policies that were applied.
pub const APPLIED_OVERRIDES: &str = "policy.karmada.io/applied-overrides";
pub const APPLIED_CLUSTER_OVERRIDES: &str = "policy.karmada.io/applied-cluster-overrides";
/// On a member's impersonation role: the users that are included because of a group, each with that group.
pub const GROUP_MEMBERS: &str = "regatta.io/group-members";

/// On an automatically registered Cluster: the source in which it was discovered.
pub const DISCOVERED_FROM: &str = "regatta.io/discovered-from";
/// On an automatically registered Cluster: the comma-separated keys of the labels copied from that source.
pub const DISCOVERED_LABELS: &str = "regatta.io/discovered-labels";
/// Label on a Secret that stores a revision of a template.
pub const REVISION: &str = "regatta.io/revision";
pub const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

pub const CLUSTER_FINALIZER: &str = "karmada.io/cluster-controller";
pub const NOT_READY_TAINT: &str = "cluster.karmada.io/not-ready";

/// The taint that `regatta cordon` sets.
pub const CORDON_TAINT: &str = "cluster.karmada.io/unschedulable";
/// The additional taint that `regatta drain` sets. It is an explicit operator action, so it evicts even while eviction
/// is paused.
pub const DRAIN_TAINT: &str = "regatta.io/drain";

/// The field manager of every write to a member.
pub const FIELD_MANAGER: &str = "regatta";

/// The keys that differ between namespaced and cluster-scoped policies and bindings.
#[derive(Debug)]
pub struct ScopeKeys {
    pub policy_kind: &'static str,
    pub policy_id: &'static str,
    pub policy_name: &'static str,
    pub policy_finalizer: &'static str,
    pub binding_kind: &'static str,
    pub binding_id: &'static str,
    pub binding_name: &'static str,
    pub binding_finalizer: &'static str,
}

/// Returns the keys for an object in `namespace`, which is empty for cluster scope.
pub fn get_scope_keys(namespace: &str) -> &'static ScopeKeys {
    if namespace.is_empty() {
        &ScopeKeys {
            policy_kind: "ClusterPropagationPolicy",
            policy_id: CLUSTER_POLICY_ID,
            policy_name: CLUSTER_POLICY_NAME,
            policy_finalizer: "karmada.io/cluster-propagation-policy-controller",
            binding_kind: "ClusterResourceBinding",
            binding_id: CLUSTER_BINDING_ID,
            binding_name: CLUSTER_BINDING_NAME,
            binding_finalizer: "karmada.io/cluster-resource-binding-controller",
        }
    } else {
        &ScopeKeys {
            policy_kind: "PropagationPolicy",
            policy_id: POLICY_ID,
            policy_name: POLICY_NAME,
            policy_finalizer: "karmada.io/propagation-policy-controller",
            binding_kind: "ResourceBinding",
            binding_id: BINDING_ID,
            binding_name: BINDING_NAME,
            binding_finalizer: "karmada.io/binding-controller",
        }
    }
}

pub const CLAIM_LABELS: [&str; 2] = [POLICY_ID, CLUSTER_POLICY_ID];
pub const CLAIM_ANNOTATIONS: [&str; 4] = [POLICY_NAME, POLICY_NAMESPACE, CLUSTER_POLICY_NAME, AWAITING_CHANGE];

/// Every label that Regatta may set on a member object.
pub const MEMBER_OBJECT_LABELS: [&str; 6] =
    [MANAGED, POLICY_ID, CLUSTER_POLICY_ID, BINDING_ID, CLUSTER_BINDING_ID, WORK_ID];
/// Every annotation that Regatta, or a previous Karmada installation, may set on a member object.
pub const MEMBER_OBJECT_ANNOTATIONS: [&str; 20] = [
    PROVENANCE,
    RETAINED,
    POLICY_NAME,
    POLICY_NAMESPACE,
    CLUSTER_POLICY_NAME,
    BINDING_NAME,
    BINDING_NAMESPACE,
    CLUSTER_BINDING_NAME,
    WORK_NAME,
    WORK_NAMESPACE,
    CONFLICT_RESOLUTION,
    TEMPLATE_UID,
    TEMPLATE_GENERATION,
    MANAGED_LABELS,
    MANAGED_ANNOTATIONS,
    HUB_ID,
    STAMP,
    ADOPTED,
    PULL_SECRETS,
    HUB_NODE_PORTS,
];
