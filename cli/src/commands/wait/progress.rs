//! Evaluates the wait condition for one object. A binding's status counts only if it reflects the current object,
//! overrides and policy, so a wait that starts right after an edit is not satisfied by a stale status.

use super::{WaitCondition, targets::parse_template};
use crate::{binding_watch::BindingWatch, resource_args::get_preferred_api};
use anyhow::Context;
use k8s_openapi::api::batch::v1::Job;
use kube::core::ObjectList;
use multicluster::{
    discovery::DiscoveryCache,
    error::ignore_status_codes,
    rest::{ApiType, ObjectName, RestClient, parse_response},
};
use regatta_crds::{
    binding::Binding,
    condition::{self, Condition, ConditionStatus},
    overrides::Override,
    policy::Policy,
    split_api_version, well_known,
};
use regatta_propagation::{
    object_key::{GroupKind, ObjectKey},
    overrides::OverrideIndex,
    policy::claim::ClaimMetadata,
    status::binding_status::compute_observed_inputs,
    template::eligibility::{self, Eligibility},
};

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::{sync::OnceCell, time::Instant};

const OVERRIDES_REFRESH_INTERVAL: Duration = Duration::from_secs(5);

pub enum TargetState {
    Done,
    Pending(String),
    Stalled(String),
}

pub struct ProgressChecker {
    hub: RestClient,
    discovery: DiscoveryCache,
    wait_condition: WaitCondition,
    namespaces: BTreeSet<String>,
    binding_watch: BindingWatch,
    /// This field and those below are as of the last `refresh`.
    bindings: HashMap<ObjectKey, Arc<Binding>>,
    policies: HashMap<ObjectKey, OnceCell<Option<Policy>>>,
    /// `None` if the user may not list override policies.
    overrides: Option<OverrideIndex>,
    overrides_read_at: Option<Instant>,
}

fn get_policy_key(binding: &Binding) -> Option<ObjectKey> {
    let policy_ref = ClaimMetadata::from_metadata(&binding.metadata).get_policy_ref()?;
    Some(ObjectKey::new(
        GroupKind::new("policy.karmada.io", well_known::get_scope_keys(&policy_ref.namespace).policy_kind),
        &policy_ref.namespace,
        &policy_ref.name,
    ))
}

fn is_true(condition: &Condition) -> bool {
    condition.status == ConditionStatus::True
}

/// A Job's binding is Ready as long as the Job has not failed, so its completion is read from its aggregated status.
fn get_job_state(key: &ObjectKey, job: &Job) -> TargetState {
    let status = job.status.clone().unwrap_or_default();
    let conditions = status.conditions.unwrap_or_default();
    let find_true_condition =
        |type_: &str| conditions.iter().find(|candidate| candidate.type_ == type_ && candidate.status == "True");
    if let Some(failed) = find_true_condition("Failed") {
        return TargetState::Stalled(format!("{key} {}", failed.message.as_deref().unwrap_or("failed")));
    }
    if find_true_condition("Complete").is_some() {
        return TargetState::Done;
    }
    let [active, ready, succeeded] = [status.active, status.ready, status.succeeded].map(Option::unwrap_or_default);
    TargetState::Pending(format!(
        "{key} has not completed: {active} pods are active, {ready} ready and {succeeded} succeeded"
    ))
}

impl ProgressChecker {
    pub async fn new(
        hub: RestClient,
        discovery: DiscoveryCache,
        wait_condition: WaitCondition,
        targets: &[ObjectKey],
    ) -> Self {
        let namespaces: BTreeSet<_> = targets.iter().map(|key| key.namespace.clone()).collect();
        let watch_all_namespaces = namespaces.len() > 10
            || targets
                .iter()
                .any(|key| wait_condition == WaitCondition::Delete && key.kind.is_policy() && key.namespace.is_empty());
        let templates: Vec<_> = targets.iter().filter(|key| !key.kind.is_policy()).collect();
        // Only a watch of whole namespaces can show that no binding remains.
        let named_watch = if wait_condition == WaitCondition::Delete {
            None
        } else {
            BindingWatch::watch_templates(&hub, &templates).await
        };
        let binding_watch = named_watch
            .unwrap_or_else(|| BindingWatch::watch_namespaces(&hub, (!watch_all_namespaces).then_some(&namespaces)));
        let policies =
            targets.iter().filter(|key| key.kind.is_policy()).map(|key| (key.clone(), OnceCell::new())).collect();
        Self {
            hub,
            discovery,
            wait_condition,
            namespaces,
            binding_watch,
            bindings: HashMap::new(),
            policies,
            overrides: None,
            overrides_read_at: None,
        }
    }

    pub async fn refresh(&mut self) -> anyhow::Result<()> {
        self.bindings = self
            .binding_watch
            .list()
            .await?
            .into_iter()
            .map(|binding| (ObjectKey::from_binding(&binding), binding))
            .collect();
        let policies =
            self.bindings.values().filter_map(|binding| get_policy_key(binding)).chain(self.policies.keys().cloned());
        self.policies = policies.map(|key| (key, OnceCell::new())).collect();
        if self.wait_condition != WaitCondition::Delete
            && self.overrides_read_at.is_none_or(|read_at| read_at.elapsed() >= OVERRIDES_REFRESH_INTERVAL)
        {
            self.overrides = self.read_overrides().await?;
            self.overrides_read_at = Some(Instant::now());
        }
        Ok(())
    }

    async fn read_overrides(&self) -> anyhow::Result<Option<OverrideIndex>> {
        let mut index = OverrideIndex::default();
        let namespaced_scopes = self
            .namespaces
            .iter()
            .filter(|namespace| !namespace.is_empty())
            .map(|namespace| ("OverridePolicy", namespace.as_str()));
        for (kind, namespace) in namespaced_scopes.chain([("ClusterOverridePolicy", "")]) {
            let collection = get_preferred_api(&self.discovery, &GroupKind::new("policy.karmada.io", kind))?
                .collection_path(namespace);
            let Some(body) = ignore_status_codes(self.hub.get(&collection).await, &[403])? else {
                if self.overrides_read_at.is_none() {
                    eprintln!(
                        "warning: listing {kind} is forbidden, so the wait may end before a new override is applied"
                    );
                }
                return Ok(None);
            };
            for policy in parse_response::<ObjectList<Override>>(&body)? {
                index.insert(&Arc::new(policy));
            }
        }
        Ok(Some(index))
    }

    async fn read_object(&self, api: &ApiType, key: &ObjectKey) -> kube::Result<Option<String>> {
        ignore_status_codes(self.hub.get(&api.object_path(&ObjectName::new(&key.namespace, &key.name))).await, &[404])
    }

    /// Returns `None` if the policy does not exist, or if the user may not read it.
    async fn get_policy(&self, key: &ObjectKey) -> anyhow::Result<Option<&Policy>> {
        let Some(cell) = self.policies.get(key) else { return Ok(None) };
        let read_policy = async || {
            let json = ignore_status_codes(
                self.read_object(get_preferred_api(&self.discovery, &key.kind)?, key).await,
                &[403],
            )?
            .flatten();
            anyhow::Ok(json.as_deref().map(parse_response).transpose()?)
        };
        Ok(cell.get_or_try_init(read_policy).await?.as_ref())
    }

    pub async fn get_state(&self, key: &ObjectKey) -> anyhow::Result<TargetState> {
        match (self.wait_condition, key.kind.is_policy()) {
            (WaitCondition::Delete, true) => Ok(self.get_deletion_state(
                self.bindings.values().find(|binding| get_policy_key(binding).as_ref() == Some(key)),
            )),
            (WaitCondition::Delete, false) => Ok(self.get_deletion_state(self.bindings.get(key))),
            (_, true) => self.get_policy_state(key).await,
            (_, false) => self.get_template_state(key).await,
        }
    }

    fn get_deletion_state(&self, binding: Option<&Arc<Binding>>) -> TargetState {
        let Some(binding) = binding else { return TargetState::Done };
        match condition::find_by_type(&binding.status.conditions, condition::FULLY_APPLIED) {
            Some(applied) if !is_true(applied) => TargetState::Pending(applied.message.clone()),
            _ => TargetState::Pending(format!("{} still has copies", ObjectKey::from_binding(binding))),
        }
    }

    async fn get_policy_state(&self, key: &ObjectKey) -> anyhow::Result<TargetState> {
        let Policy { metadata, status, .. } =
            self.get_policy(key).await?.with_context(|| format!("{key} does not exist"))?;
        let ready = condition::find_by_type(&status.conditions, condition::READY)
            .filter(|_| status.observed_generation == metadata.generation);
        Ok(match ready {
            Some(ready)
                if is_true(ready)
                    || (self.wait_condition == WaitCondition::Applied && ready.reason == "NotHealthy") =>
            {
                TargetState::Done
            }
            Some(ready) => TargetState::Pending(format!("{key}: {}", ready.message)),
            None => TargetState::Pending(format!("{key} has no status for its latest change yet")),
        })
    }

    async fn get_template_state(&self, key: &ObjectKey) -> anyhow::Result<TargetState> {
        let binding = self.bindings.get(key);
        let find_current_condition = |type_| {
            binding.and_then(|binding| {
                condition::find_by_type(&binding.status.conditions, type_)
                    .filter(|candidate| candidate.observed_generation == binding.metadata.generation)
            })
        };
        let outdated_state = || TargetState::Pending(format!("{key} has no status for its latest change yet"));
        let is_applied = find_current_condition(condition::FULLY_APPLIED).is_some_and(is_true)
            && find_current_condition(condition::SCHEDULED).is_none_or(is_true);
        let state = match find_current_condition(condition::READY) {
            Some(ready) if is_true(ready) || (self.wait_condition == WaitCondition::Applied && is_applied) => {
                TargetState::Done
            }
            Some(ready) if ready.reason == condition::STALLED => TargetState::Stalled(ready.message.clone()),
            Some(ready) => return Ok(TargetState::Pending(ready.message.clone())),
            None if binding.is_some() => return Ok(outdated_state()),
            None => TargetState::Pending(format!("{key} has no binding; does a policy select it?")),
        };
        let mut api = get_preferred_api(&self.discovery, &key.kind)?.clone();
        if let Some(binding) = binding {
            api.version = split_api_version(&binding.spec.resource.api_version).1.into();
        }
        let json = self.read_object(&api, key).await?.with_context(|| format!("{key} does not exist on the hub"))?;
        let template = parse_template(&json, &api)?;
        let state = match state {
            TargetState::Done if self.wait_condition == WaitCondition::Ready && key.kind.is_job() => {
                get_job_state(key, &parse_response(&json)?)
            }
            state => state,
        };
        let Some(binding) = binding else {
            let is_built_in_namespace =
                key.kind.is_namespace() && (key.name == "default" || key.name.starts_with("kube-"));
            return Ok(match eligibility::get_eligibility(&template, false) {
                _ if is_built_in_namespace => TargetState::Done,
                Eligibility::Never(reason) => TargetState::Stalled(format!("{key} is never propagated: {reason}")),
                _ => state,
            });
        };
        let inputs = compute_observed_inputs(
            &template,
            &self.overrides.as_ref().map(|index| index.select_policies(&template)).unwrap_or_default(),
        );
        let segment_count = if self.overrides.is_some() { 2 } else { 1 };
        let observed_segments = binding.status.observed_inputs.iter().flat_map(|observed| observed.split('.'));
        let is_current = inputs.split('.').take(segment_count).eq(observed_segments.take(segment_count));
        let policy = match get_policy_key(binding) {
            Some(key) => self.get_policy(&key).await?,
            None => None,
        };
        let is_policy_current =
            policy.is_none_or(|policy| policy.status.observed_generation == policy.metadata.generation);
        Ok(if is_current && is_policy_current { state } else { outdated_state() })
    }
}
