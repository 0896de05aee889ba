//! Maps each change of an input to the templates whose works it makes outdated.

use super::BindingController;
use crate::members::{MemberChange, MemberCluster, MemberEvent};
use multicluster::{cache::ObjectChange, queue::Priority};
use regatta_crds::{binding::Binding, cluster::Cluster, overrides::Override, policy::ANY};
use regatta_informers::{
    overrides::affects_rendering, policies::affects_claims, revisions::RevisionChange, templates::TemplateChange,
};
use regatta_members::clusters::affects_placement;
use regatta_propagation::{
    object_key::{GroupKind, ObjectKey},
    overrides::may_policy_change_labels,
    policy::selector_index::HasResourceSelectors,
    status::binding_status::has_observed,
    template::Template,
};
use std::sync::Arc;

impl BindingController {
    pub fn subscribe_to_inputs(self: &Arc<Self>) {
        self.works
            .invalidations
            .subscribe(self, |controller, (key, priority)| controller.queue.add(key.clone(), *priority));
        self.generated_objects
            .changes
            .subscribe(self, |controller, key| controller.works.invalidate(key.clone(), Priority::High));
        self.startup.hooks.subscribe(self, |controller, ()| controller.prioritize_changed_templates());
        self.templates.changes.subscribe(self, |controller, change| match change {
            TemplateChange::Object { old, new } => controller.handle_template_change(old.as_deref(), new.as_deref()),
            TemplateChange::Kind(kind) => controller.invalidate_kind(kind),
        });
        self.policies.subscribe(self, |controller, change| {
            if affects_claims(change) {
                for cached_policy in change.iter_versions() {
                    controller.invalidate_selected(&**cached_policy);
                }
            }
        });
        self.overrides.subscribe(self, Self::handle_override_change);
        self.bindings.subscribe(self, Self::handle_binding_change);
        self.bindings
            .dependency_changes
            .subscribe(self, |controller, dependent| controller.invalidate_selected(&**dependent));
        self.interpreters.changes.subscribe(self, |controller, change| {
            if controller.startup.is_complete() {
                controller.invalidate_bound(|key| change.affects(key));
            }
        });
        self.revisions.changes.subscribe(self, |controller, change| match change {
            RevisionChange::Content(key) => controller.works.invalidate(key.clone(), Priority::Low),
            RevisionChange::Approval(key) => controller.works.invalidate(key.clone(), Priority::High),
        });
        self.clusters.subscribe(self, Self::handle_cluster_change);
        self.priority_classes.subscribe(self, Self::handle_priority_class_change);
        self.members.subscribe(self, Self::handle_member_event);
    }

    /// Raises the priority of the templates that have changed since the last leader. They may have been listed before
    /// their bindings, when that could not be determined.
    fn prioritize_changed_templates(&self) {
        for template in self.templates.list_in_scope(&ObjectKey::new(GroupKind::new(ANY, ANY), "", "")) {
            if self.is_unobserved(&template) {
                self.works.invalidate(template.key.clone(), Priority::High);
            }
        }
    }

    /// Returns true if no binding's status has observed this version of `template`.
    fn is_unobserved(&self, template: &Template) -> bool {
        !self.bindings.list_by_template(&template.key).iter().any(|binding| has_observed(binding, template))
    }

    fn handle_template_change(&self, old: Option<&Template>, new: Option<&Template>) {
        let Some(template) = new.or(old) else { return };
        let is_edit = match (old, new) {
            (Some(old), Some(new)) => old.hash != new.hash || old.uid != new.uid || new.terminating,
            // Most templates in the initial list are already propagated.
            (None, _) => self.startup.is_complete() && self.is_unobserved(template),
            (_, None) => true,
        };
        self.works.invalidate(template.key.clone(), if is_edit { Priority::High } else { Priority::Low });
    }

    fn handle_override_change(&self, change: &ObjectChange<Override>) {
        // No template is reconciled before the initial list has finished.
        if !affects_rendering(change) || !self.startup.is_complete() {
            return;
        }
        let namespace = Some(change.name.namespace.as_str()).filter(|namespace| !namespace.is_empty());
        let may_change_labels =
            || self.overrides.list_in_namespace("").iter().any(|policy| may_policy_change_labels(policy));
        for policy in change.iter_versions() {
            if policy.spec.resource_selectors.is_empty() {
                self.works.invalidate_all(self.bindings.list_template_keys(namespace, |_, _| true), Priority::High);
            } else if namespace.is_some() && may_change_labels() {
                // A ClusterOverridePolicy may have added the labels that this policy selects to a member object.
                let templates = policy.iter_scopes().flat_map(|scope| self.templates.list_in_scope(&scope));
                self.works.invalidate_all(templates.map(|template| template.key.clone()), Priority::High);
            } else {
                self.invalidate_selected(&**policy);
            }
        }
        for cached_policy in self.policies.list_by_dependent_override(&change.name) {
            self.invalidate_selected(&*cached_policy);
        }
    }

    fn handle_binding_change(&self, change: &ObjectChange<Binding>) {
        let get_group_placement =
            |binding: &Binding| Some((binding.spec.workload_affinity_groups.clone()?, binding.spec.clusters.clone()));
        let affects_peers =
            change.old.as_deref().and_then(get_group_placement) != change.new.as_deref().and_then(get_group_placement);
        let mut keys = Vec::new();
        for binding in change.iter_versions() {
            let key = ObjectKey::from_binding(binding).into_interned();
            if affects_peers && let Some(groups) = &binding.spec.workload_affinity_groups {
                keys.extend(self.bindings.list_group_peers(&key.namespace, groups));
            }
            keys.push(key);
        }
        keys.dedup();
        // Most binding events are caused by this process's writes, so they have low priority.
        self.works.invalidate_all(keys, Priority::Low);
    }

    fn handle_cluster_change(&self, change: &ObjectChange<Cluster>) {
        if let (Some(old), Some(new)) = (&change.old, &change.new)
            && !affects_placement(old, new)
        {
            return;
        }
        self.invalidate_bound(|_| true);
        // A Secret is never propagated while a Cluster uses it.
        for secret in change.iter_versions().flat_map(|cluster| cluster.spec.iter_secret_refs()) {
            let key = ObjectKey::new(GroupKind::new("", "Secret"), &secret.namespace, &secret.name);
            self.works.invalidate(key, Priority::High);
        }
    }

    fn handle_priority_class_change(&self, change: &ObjectChange<i32>) {
        for cached_policy in self.policies.list_all() {
            let source = cached_policy.policy.spec.schedule_priority.as_ref();
            if source.is_some_and(|source| source.priority_class_name == change.name.name) {
                self.invalidate_selected(&*cached_policy);
            }
        }
    }

    fn handle_member_event(&self, MemberEvent { member, change }: &MemberEvent) {
        match change {
            MemberChange::Connection(keys) => {
                for key in keys {
                    self.invalidate_rollouts(key);
                }
            }
            MemberChange::Object(key, _) | MemberChange::SyncStatus { key, .. } => {
                self.invalidate_rollouts(key);
                let Some(work) = self.works.get(key) else { return };
                // The move is cancelled if the replacement has not started. Otherwise the finish is recorded.
                if member.work_status.has_finished(&work, &member.name) && !work.binding.spec.has_target(&member.name) {
                    self.works.invalidate(key.clone(), Priority::High);
                }
            }
            MemberChange::ProbeStatus { .. } => self.invalidate_unschedulable(member),
            _ => {}
        }
    }

    /// No event marks the end of `--unschedulable-threshold`, so it is checked after each probe.
    fn invalidate_unschedulable(&self, member: &MemberCluster) {
        for (key, _) in member.capacity.list_unschedulable_workloads(self.options.unschedulable_threshold, None) {
            if self.works.get(&key).is_some() {
                self.works.invalidate(key, Priority::Low);
            }
        }
    }

    /// Invalidates the templates whose rollouts in progress depend on the member objects of `key`.
    fn invalidate_rollouts(&self, key: &ObjectKey) {
        for staged_key in self.revisions.list_users(key).into_iter().chain([key.clone()]) {
            let Some(work) = self.works.get(&staged_key) else { continue };
            if work.binding.spec.rollout.as_ref().is_some_and(|rollout| !rollout.clusters.is_empty()) {
                self.works.invalidate(staged_key, Priority::High);
            }
        }
    }

    fn invalidate_kind(&self, kind: &GroupKind) {
        let templates = self.templates.list_in_scope(&ObjectKey::new(kind.clone(), "", ""));
        self.works.invalidate_all(templates.iter().map(|template| template.key.clone()), Priority::Low);
        self.invalidate_bound(|key| key.kind == *kind);
    }

    /// Invalidates, with low priority, the templates that have a binding and satisfy `predicate`.
    fn invalidate_bound(&self, predicate: impl Fn(&ObjectKey) -> bool) {
        self.works.invalidate_all(self.bindings.list_template_keys(None, |key, _| predicate(key)), Priority::Low);
    }

    /// Invalidates every template that a selector of `selector_owner` may match. Does nothing before the workers start,
    /// when all templates are outdated anyway.
    fn invalidate_selected(&self, selector_owner: &impl HasResourceSelectors) {
        if self.startup.is_complete() {
            let templates = self.templates.list_selected(selector_owner);
            self.works.invalidate_all(templates.map(|template| template.key.clone()), Priority::High);
        }
    }
}
