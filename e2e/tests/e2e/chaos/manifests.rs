//! Renders the desired state as manifests, and keeps the hub equal to them.

use super::{
    model::{
        DesiredState, Kind, MEMBERS, NAMESPACE, PREEMPTIBLE_TEMPLATES, PREEMPTING_POLICY, Placement, PolicyState,
        Rollout, Suspension, Taint, Template,
    },
    objects::{BROKEN_IMAGE_PREFIX, get_incarnation, get_name, is_terminating},
};
use crate::harness::*;
use std::collections::BTreeMap;

const KINDS: [Kind; 5] = [Kind::ConfigMap, Kind::Claim, Kind::Deployment, Kind::Job, Kind::Autoscaler];

#[derive(PartialEq)]
struct Manifest {
    object: Value,
    exists: bool,
}

/// Sends the manifests that have changed to the hub.
#[derive(Default)]
pub struct Applier {
    /// By name, what the hub is known to have.
    applied_manifests: BTreeMap<String, Manifest>,
}

impl Applier {
    /// Returns an error for each manifest that the next call has to send again.
    pub fn apply_state(&mut self, hub: &Server, state: &DesiredState) -> Vec<String> {
        let mut errors = Vec::new();
        for manifest in render_state(state) {
            let name = get_name(&manifest.object).to_owned();
            if self.applied_manifests.get(&name) == Some(&manifest) {
                continue;
            }
            match apply_manifest(hub, &manifest) {
                Ok(()) => drop(self.applied_manifests.insert(name, manifest)),
                Err(error) => {
                    errors.push(format!("{name} could not be sent to the hub: {error}"));
                    self.applied_manifests.remove(&name);
                }
            }
        }
        errors
    }
}

fn apply_manifest(hub: &Server, manifest: &Manifest) -> anyhow::Result<()> {
    let path = hub.get_path(&manifest.object);
    RUNTIME.block_on(async {
        if let Some(stored) = hub.rest.get_opt::<Value>(&path).await?
            && (!manifest.exists || get_incarnation(&stored) != get_incarnation(&manifest.object))
        {
            hub.rest.delete(&path, get_uid(&stored), None).await?;
        }
        if manifest.exists {
            let applied: Value = serde_json::from_str(&hub.rest.apply(&path, "user", &manifest.object).await?)?;
            anyhow::ensure!(!is_terminating(&applied), "the previous object of that name is still terminating");
        }
        Ok(())
    })
}

fn render_state(state: &DesiredState) -> Vec<Manifest> {
    let clusters = (0..MEMBERS.len()).map(|index| Manifest { object: render_cluster(state, index), exists: true });
    let policies = state.policies.iter().enumerate().map(|(index, policy)| Manifest {
        object: render_policy(state, index),
        exists: policy.state != PolicyState::Deleted,
    });
    let templates = state
        .templates
        .iter()
        .map(|(name, template)| Manifest { object: render_template(name, template), exists: template.exists });
    clusters.chain(policies).chain(templates).collect()
}

fn render_cluster(state: &DesiredState, member_index: usize) -> Value {
    let taints = match state.taints[member_index] {
        None => json!([]),
        Some(Taint::Cordon) => json!([{"key": well_known::CORDON_TAINT, "effect": "NoSchedule"}]),
        Some(Taint::Drain) => json!([
            {"key": well_known::CORDON_TAINT, "effect": "NoSchedule"},
            {"key": well_known::DRAIN_TAINT, "effect": "NoExecute"},
        ]),
    };
    let labels = json!({"tier": state.tiers[member_index].to_string()});
    merge_json(
        build_cluster(MEMBERS[member_index]),
        json!({"metadata": {"labels": labels}, "spec": {"taints": taints}}),
    )
}

fn render_type(kind: Kind) -> Value {
    let (api_version, kind) = match kind {
        Kind::ConfigMap => ("v1", "ConfigMap"),
        Kind::Claim => ("v1", "PersistentVolumeClaim"),
        Kind::Deployment => ("apps/v1", "Deployment"),
        Kind::Job => ("batch/v1", "Job"),
        Kind::Autoscaler => ("autoscaling/v2", "HorizontalPodAutoscaler"),
    };
    json!({"apiVersion": api_version, "kind": kind})
}

fn list_member_names(member_mask: u8) -> Vec<&'static str> {
    (0..MEMBERS.len()).filter(|index| (member_mask >> index) & 1 == 1).map(|index| MEMBERS[index]).collect()
}

fn render_placement(placement: Placement) -> Value {
    match placement {
        Placement::Duplicated { member_mask } => {
            json!({"clusterAffinity": {"clusterNames": list_member_names(member_mask)}})
        }
        // Replicas are not divided again when a member returns, so this one tolerates members that are down.
        Placement::Divided { member_mask } => json!({
            "clusterAffinity": {"clusterNames": list_member_names(member_mask)},
            "replicaScheduling": {"replicaSchedulingType": "Divided"},
            "clusterTolerations": [{"operator": "Exists"}],
        }),
        Placement::Tier(tier) => {
            json!({"clusterAffinity": {"labelSelector": {"matchLabels": {"tier": tier.to_string()}}}})
        }
    }
}

fn render_policy(state: &DesiredState, index: usize) -> Value {
    let policy = &state.policies[index];
    let mut spec = json!({"propagateDeps": policy.propagates_dependencies});
    if index == PREEMPTING_POLICY {
        let render_selector = |name: &str| merge_json(render_type(state.templates[name].kind), json!({"name": name}));
        spec["resourceSelectors"] = json!(PREEMPTIBLE_TEMPLATES.map(render_selector));
        spec["priority"] = json!(10);
        spec["preemption"] = json!("Always");
    } else {
        let selector = json!({"labelSelector": {"matchLabels": {"group": index.to_string()}}});
        spec["resourceSelectors"] = json!(KINDS.map(|kind| merge_json(render_type(kind), selector.clone())));
    }
    spec["placement"] = match policy.state {
        PolicyState::NamesUnknownCluster { member_mask } => {
            // Only an edit that adds an unknown name is taken for a typo, so each mask has a name of its own.
            let unknown_name = format!("membr{member_mask}");
            let mut names: Vec<&str> = list_member_names(member_mask);
            names.push(&unknown_name);
            json!({"clusterAffinity": {"clusterNames": names}})
        }
        PolicyState::Valid | PolicyState::Deleted => render_placement(policy.placement),
    };
    if policy.rollout != Rollout::Immediate {
        let stages = json!([
            {"name": "canary", "clusterSelector": {"clusterNames": [MEMBERS[0]]}},
            {"name": "rest", "approval": policy.rollout == Rollout::StagedWithApproval},
        ]);
        spec["rolloutStrategy"] = json!({"staged": {"stages": stages, "onFailure": {"action": "Rollback"}}});
    }
    if let Some(suspension) = policy.suspension {
        spec["suspension"] = match suspension {
            Suspension::AllMembers => json!({"dispatching": true}),
            Suspension::Member(index) => json!({"dispatchingOnClusters": {"clusterNames": [MEMBERS[index]]}}),
        };
    }
    let name = format!("policy-{index}");
    build_object("policy.karmada.io/v1alpha1", "PropagationPolicy", NAMESPACE, &name, json!({"spec": spec}))
}

fn render_volumes(template: &Template) -> Value {
    let config_map = template.config_map.map(|name| json!({"name": "config", "configMap": {"name": name}}));
    let claim = template.claim.map(|name| json!({"name": "data", "persistentVolumeClaim": {"claimName": name}}));
    let volumes: Vec<_> = config_map.into_iter().chain(claim).collect();
    json!({"spec": {"template": {"spec": {"volumes": (!volumes.is_empty()).then_some(volumes)}}}})
}

pub fn render_template(name: &str, template: &Template) -> Value {
    let content = format!("v:{}", template.version);
    let manifest = match template.kind {
        Kind::ConfigMap => merge_json(build_config_map(NAMESPACE, name), build_value_patch(&content)),
        Kind::Claim => {
            let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
            build_object("v1", "PersistentVolumeClaim", NAMESPACE, name, json!({"spec": spec}))
        }
        Kind::Deployment => {
            let image = if template.has_broken_image { format!("{BROKEN_IMAGE_PREFIX}{content}") } else { content };
            let patches =
                [build_image_patch(&image), build_replicas_patch(template.replicas), render_volumes(template)];
            patches.into_iter().fold(build_deployment(NAMESPACE, name), merge_json)
        }
        Kind::Job => merge_json(build_job(NAMESPACE, name), render_volumes(template)),
        Kind::Autoscaler => {
            let target = build_deployment(NAMESPACE, &name.replace("hpa", "web"));
            merge_json(build_autoscaler(&target), json!({"metadata": {"name": name}}))
        }
    };
    let labels = json!({
        "group": template.group.map(|group| group.to_string()),
        "incarnation": template.incarnation.to_string(),
        "version": template.version.to_string(),
    });
    merge_json(manifest, json!({"metadata": {"labels": labels}}))
}
