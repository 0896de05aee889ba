//! Renders the patch for each target cluster, and records Events for the override policies that were applied.

use super::{BindingController, ClaimedTemplate};
use crate::state::works::{ReconcileDetails, VersionedWork};
use regatta_crds::{binding::Binding, cluster::Cluster};
use regatta_planner::render::{RenderResult, ReplicaVariants, collect_patches};
use regatta_propagation::{
    overrides::{self, OverrideIndex},
    status::observed::SyncError,
    work::cluster_patch::ClusterPatch,
};
use std::{collections::BTreeMap, sync::Arc};

impl BindingController {
    /// Renders the member object for each cluster. An expensive template is rendered without the override index's lock.
    fn render_member_objects<'c>(
        &self,
        namespace: &str,
        variants: &ReplicaVariants<'_>,
        details: &ReconcileDetails,
        clusters: &'c [Arc<Cluster>],
    ) -> Vec<(&'c str, RenderResult)> {
        if let Some(results) =
            variants.try_render_inline(&self.overrides.read_index(), &details.overrides, clusters, &self.hub_identity)
        {
            return results;
        }
        // Apart from the selected policies, rendering looks up only those of the template's namespace.
        let mut index = OverrideIndex::default();
        for policy in &self.overrides.list_in_namespace(namespace) {
            index.insert(policy);
        }
        variants.render_blocking(&index, &details.overrides, clusters, &self.hub_identity)
    }

    pub async fn render_cluster_patches(
        &self,
        claimed: &ClaimedTemplate,
        details: &ReconcileDetails,
        binding: &Binding,
        clusters: &[Arc<Cluster>],
        previous: Option<&VersionedWork>,
    ) -> BTreeMap<String, Result<ClusterPatch, SyncError>> {
        let template = &claimed.template;
        let variants = ReplicaVariants::new(
            &self.interpreters.get_registry(),
            template,
            details.get_subresources(&template.api_version),
            &binding.spec,
        )
        .await;
        let results = self.render_member_objects(&template.key.namespace, &variants, details, clusters);
        for (name, RenderResult { patch: result, overrides }) in &results {
            let has_changed = match previous {
                Some(previous) => previous.cluster_patches.get(*name) != result.as_ref(),
                None => claimed.is_new_version,
            };
            if !has_changed {
                continue;
            }
            let subject = || template.to_reference().into();
            match overrides {
                Ok(policies) => {
                    for policy in policies.iter() {
                        let policy = overrides::format_policy_name(policy);
                        let message = format!("{policy} is applied for {name}");
                        self.events.normal(subject(), "ApplyOverridePolicySucceed", &message);
                    }
                }
                Err(message) => {
                    self.events.warning(subject(), "ApplyOverridePolicyFailed", &format!("for {name}: {message}"))
                }
            }
        }
        collect_patches(results)
    }
}
