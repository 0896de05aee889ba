//! Pins each cluster of a staged template, and of the ConfigMaps and Secrets that it uses, to its rollout revision.

use super::BindingController;
use crate::state::works::VersionedWork;
use jiff::Timestamp;
use regatta_crds::{
    binding::Binding,
    cluster::Cluster,
    policy::ResourceSelector,
    rollout::{Rollout, StagedStrategy},
};
use regatta_informers::{bindings::is_open, revisions::MAX_REVISION_BYTES, templates::Lookup};
use regatta_planner::{
    claim::get_eligibility,
    revision::{ObjectWithOverrides, RevisionData, RevisionRenderer, format_used_name},
};
use regatta_propagation::{
    binding::dependencies,
    kinds::crd::Subresources,
    object_key::{GroupKind, ObjectKey},
    rollout::{self, GateResult, RolloutInputs},
    status::observed::SyncError,
    template::{Template, eligibility::Eligibility},
    work::cluster_patch::ClusterPatch,
};
use serde_json::json;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

/// The per-cluster rendering of a template under a rollout.
#[derive(Default)]
pub struct RevisionManifests {
    pub patches: BTreeMap<String, Result<ClusterPatch, SyncError>>,
    pub outdated_clusters: BTreeMap<String, String>,
    pub requeue_after: Option<Duration>,
}

impl RevisionManifests {
    /// Sets `failure` for every target cluster, so that no member object is changed.
    pub fn from_error(binding: &Binding, failure: &SyncError) -> Self {
        let names = binding.spec.collect_target_names().into_iter();
        Self { patches: names.map(|name| (name.to_owned(), Err(failure.clone()))).collect(), ..Self::default() }
    }
}

pub struct RolloutReconcile<'a> {
    pub controller: &'a BindingController,
    pub template: &'a Template,
    pub subresources: Option<&'a Subresources>,
    pub all_clusters: &'a [Arc<Cluster>],
    pub previous: Option<&'a VersionedWork>,
    /// The current dependencies of the template. `None` if no policy propagates it.
    pub dependencies: Option<&'a [ResourceSelector]>,
}

fn is_configuration(kind: &GroupKind) -> bool {
    matches!(kind.as_pair(), ("", "ConfigMap" | "Secret"))
}

fn build_missing_revision_error(number: i64) -> SyncError {
    SyncError::permanent(format!(
        "the Secret of revision {number} is missing from karmada-system, so the copy is unchanged until its stage"
    ))
}

impl RolloutReconcile<'_> {
    /// Updates `binding.spec.rollout`. Returns `None` if no rollout applies to the template.
    pub async fn reconcile_rollout(&self, binding: &mut Binding) -> kube::Result<Option<RevisionManifests>> {
        let controller = self.controller;
        let key = &self.template.key;
        let mut users: Vec<_> = controller
            .revisions
            .list_users(key)
            .iter()
            .filter_map(|user| {
                controller.bindings.list_by_template(user).into_iter().find(|candidate| is_open(candidate))
            })
            .collect();
        users.retain(|user| controller.revisions.list_dependencies_in_use(user).contains(key));
        let runs_once = key.kind.runs_to_completion() || key.kind.is_namespace();
        let strategy = match &binding.spec.rollout_strategy {
            Some(strategy) if users.is_empty() && !runs_once => strategy.get_staged_strategy(),
            _ => None,
        };
        let Some(strategy) = strategy else {
            binding.spec.rollout = None;
            return Ok(if users.is_empty() { None } else { Some(self.render_for_users(binding, &users).await) });
        };
        let mut requeue_after = None;
        if let Some(dependencies) = self.dependencies {
            match self.advance_rollout(binding, &strategy, dependencies).await? {
                Ok(time) => {
                    requeue_after =
                        time.map(|time| time.duration_since(Timestamp::now()).try_into().unwrap_or_default())
                }
                Err(failure) => return Ok(Some(RevisionManifests::from_error(binding, &failure))),
            }
        }
        let Some(rollout_status) = binding.spec.rollout.clone() else { return Ok(None) };
        let mut manifests = RevisionManifests { requeue_after, ..RevisionManifests::default() };
        let mut dependencies = dependencies::read_dependencies(binding);
        let newest = rollout_status.get_latest_revision().map_or(0, |newest| newest.number);
        for (number, clusters) in self.group_clusters(binding, |name| rollout_status.get_pinned_revision(name)) {
            let names = || clusters.iter().map(|cluster| cluster.get_name().to_owned());
            if number != newest {
                for name in names() {
                    manifests.outdated_clusters.insert(name, format!("a rollout holds it at revision {number}"));
                }
            }
            let Some(revision_data) = rollout_status
                .get_revision(number)
                .and_then(|revision| controller.revisions.get_revision_data(&self.template.key, &revision.content))
            else {
                manifests.patches.extend(names().map(|name| (name, Err(build_missing_revision_error(number)))));
                continue;
            };
            manifests.patches.extend(self.render_revision(binding, &revision_data.template, &clusters).await);
            for name in names().filter(|_| number != newest) {
                if let Some(deleted) = self.find_deleted_dependency(&revision_data, &name) {
                    let message =
                        format!("revision {number} uses {deleted}, which is deleted on the hub; create it again");
                    manifests.patches.insert(name, Err(SyncError::permanent(message)));
                }
            }
            dependencies.extend(
                revision_data
                    .dependencies
                    .into_iter()
                    .filter(|dependency| !dependencies.contains(dependency))
                    .collect::<Vec<_>>(),
            );
        }
        if binding.spec.propagate_deps == Some(true) {
            dependencies::write_dependencies(binding, &dependencies);
        }
        Ok(Some(manifests))
    }

    /// Returns a ConfigMap or Secret of the revision that has neither a template nor a member object in `cluster`.
    fn find_deleted_dependency(&self, revision_data: &RevisionData, cluster: &str) -> Option<ObjectKey> {
        revision_data.list_used_keys().into_iter().find(|key| {
            revision_data.get_used_object(key).is_some()
                && matches!(self.controller.templates.lookup_template(key), Lookup::Missing(_))
                && !self
                    .controller
                    .bindings
                    .list_by_template(key)
                    .iter()
                    .any(|binding| binding.spec.is_recorded_cluster(cluster))
        })
    }

    fn group_clusters<G: Ord>(
        &self,
        binding: &Binding,
        get_group: impl Fn(&str) -> G,
    ) -> BTreeMap<G, Vec<Arc<Cluster>>> {
        let targets = binding.spec.collect_target_names();
        let mut groups = BTreeMap::<G, Vec<_>>::new();
        for cluster in self.all_clusters {
            if targets.contains(cluster.get_name()) {
                groups.entry(get_group(cluster.get_name())).or_default().push(cluster.clone());
            }
        }
        groups
    }

    async fn render_revision(
        &self,
        binding: &Binding,
        object: &ObjectWithOverrides,
        clusters: &[Arc<Cluster>],
    ) -> BTreeMap<String, Result<ClusterPatch, SyncError>> {
        self.build_renderer(&self.controller.interpreters.get_registry(), self.template, binding)
            .render_clusters(object, clusters)
            .await
    }

    fn build_renderer<'w>(
        &'w self,
        registry: &'w regatta_interpreter::Registry,
        template: &'w Template,
        binding: &'w Binding,
    ) -> RevisionRenderer<'w> {
        RevisionRenderer {
            registry,
            template,
            subresources: self.subresources,
            spec: &binding.spec,
            hub: &self.controller.hub_identity,
        }
    }

    fn capture_object(&self, template: &Template) -> ObjectWithOverrides {
        ObjectWithOverrides::capture(
            template,
            template.to_object(),
            &self.controller.overrides.read_index(),
            self.all_clusters,
        )
    }

    /// Renders a dependency of the staged templates `users`. Each cluster gets its content in the oldest revision that
    /// one of them is pinned to there.
    async fn render_for_users(&self, binding: &Binding, users: &[Arc<Binding>]) -> RevisionManifests {
        let key = &self.template.key;
        let current = self.capture_object(self.template);
        let mut manifests = RevisionManifests::default();
        let revisions = users.iter().flat_map(|user| {
            user.spec
                .rollout
                .iter()
                .flat_map(|rollout| rollout.iter_revisions_in_use())
                .map(move |revision| (user, revision))
        });
        let objects: BTreeMap<_, _> = revisions
            .map(|(user, revision)| {
                (
                    &revision.content,
                    self.controller
                        .revisions
                        .get_revision_data(&ObjectKey::from_binding(user), &revision.content)
                        .map(|content| content.get_used_object(key).cloned()),
                )
            })
            .collect();
        let find_oldest_pin = |cluster: &str| {
            let pins = users.iter().filter(|user| user.spec.is_recorded_cluster(cluster)).filter_map(|user| {
                let rollout_status = user.spec.rollout.as_ref()?;
                rollout_status.get_revision(rollout_status.get_pinned_revision(cluster)).map(|revision| {
                    (revision.created.0, revision.number, &revision.content, ObjectKey::from_binding(user))
                })
            });
            pins.filter(|(_, _, content, _)| {
                objects.get(content).is_none_or(|object| {
                    object.as_ref().is_none_or(|object| object.as_ref().is_some_and(|object| *object != current))
                })
            })
            .min()
        };
        for (oldest_pin, clusters) in self.group_clusters(binding, find_oldest_pin) {
            let names = || clusters.iter().map(|cluster| cluster.get_name().to_owned());
            manifests.outdated_clusters.extend(oldest_pin.iter().flat_map(|(_, number, _, user)| {
                names().map(move |name| (name, format!("a rollout holds it with revision {number} of {user}")))
            }));
            let pinned_object = match oldest_pin {
                Some((_, number, content, _)) => {
                    objects.get(content).and_then(|object| object.as_ref()?.as_ref()).ok_or(number)
                }
                None => Ok(&current),
            };
            match pinned_object {
                Ok(object) => manifests.patches.extend(self.render_revision(binding, object, &clusters).await),
                Err(number) => {
                    manifests.patches.extend(names().map(|name| (name, Err(build_missing_revision_error(number)))))
                }
            }
        }
        manifests
    }

    /// Captures the content of a revision. A dependency that is missing or not propagated keeps its content from
    /// `previous`, or it could reappear changed without a rollout.
    async fn capture_revision(
        &self,
        template: &Template,
        binding: &Binding,
        dependencies: &[ResourceSelector],
        previous: Option<&RevisionData>,
    ) -> Result<RevisionData, SyncError> {
        let controller = self.controller;
        let registry = controller.interpreters.get_registry();
        let object = self.build_renderer(&registry, template, binding).normalize_replicas(template).await?;
        let named = dependencies.iter().filter_map(|dependency| {
            Some(ObjectKey::new(
                GroupKind::from_api_version(&dependency.api_version, &dependency.kind),
                &template.key.namespace,
                dependency.get_name()?,
            ))
        });
        let capture_dependency = |key: ObjectKey| {
            let is_propagated = |dependency: &Template| {
                let is_eligible = !matches!(get_eligibility(controller, dependency), Eligibility::Never(_));
                is_eligible
                    && (binding.spec.propagate_deps == Some(true)
                        || !controller.policies.list_matching(dependency).is_empty())
            };
            match controller.templates.lookup_template(&key) {
                Lookup::Found(_, dependency) if is_propagated(&dependency) => {
                    (format_used_name(&key), Some(self.capture_object(&dependency)))
                }
                _ => (format_used_name(&key), previous.and_then(|previous| previous.get_used_object(&key)).cloned()),
            }
        };
        let dependency_objects = template
            .references
            .iter()
            .cloned()
            .chain(named)
            .filter(|key| is_configuration(&key.kind) && *key != template.key)
            .map(capture_dependency)
            .collect();
        Ok(RevisionData {
            template: ObjectWithOverrides::capture(
                template,
                object,
                &controller.overrides.read_index(),
                self.all_clusters,
            ),
            used: dependency_objects,
            dependencies: dependencies.to_vec(),
        })
    }

    async fn record_revision(
        &self,
        rollout_status: &mut Rollout,
        template: &Template,
        binding: &Binding,
        dependencies: &[ResourceSelector],
    ) -> kube::Result<Result<(), SyncError>> {
        let controller = self.controller;
        let get_revision_data = |hash: &str| controller.revisions.get_revision_data(&template.key, hash);
        let newest = rollout_status.get_latest_revision().and_then(|newest| get_revision_data(&newest.content));
        let revision_data = match self.capture_revision(template, binding, dependencies, newest.as_ref()).await {
            Ok(revision_data) => revision_data,
            Err(failure) => return Ok(Err(failure)),
        };
        let json = json!(revision_data).to_string();
        if json.len() > MAX_REVISION_BYTES {
            return Ok(Err(SyncError::permanent(
                "with its overrides, ConfigMaps and Secrets it is larger than the 1 MiB that a revision can have",
            )));
        }
        let hash = controller.hub_identity.compute_hash(&json);
        controller.revisions.create_revision(&hash, json).await?;
        rollout::sync_from_content(
            rollout_status,
            &hash,
            |previous| {
                get_revision_data(&previous.content).is_some_and(|previous| previous.is_equivalent_to(&revision_data))
            },
            Timestamp::now(),
        );
        Ok(Ok(()))
    }

    async fn advance_rollout(
        &self,
        binding: &mut Binding,
        strategy: &StagedStrategy,
        dependencies: &[ResourceSelector],
    ) -> kube::Result<Result<Option<Timestamp>, SyncError>> {
        let controller = self.controller;
        let mut rollout_status = binding.spec.rollout.clone().unwrap_or_default();
        // If the strategy is added together with a template change, the first revision is the version that the clusters
        // already have.
        let delivered = self
            .previous
            .and_then(|work| work.get_template())
            .filter(|old| rollout_status.revisions.is_empty() && old.hash != self.template.hash);
        for template in delivered.map(Arc::as_ref).into_iter().chain([self.template]) {
            if let Err(failure) = self.record_revision(&mut rollout_status, template, binding, dependencies).await? {
                return Ok(Err(failure));
            }
        }
        let Some(newest) = rollout_status.get_latest_revision().cloned() else { return Ok(Ok(None)) };
        let targets = binding.spec.collect_target_names();
        let now = Timestamp::now();
        let dependency_keys = controller.revisions.list_dependencies(&self.template.key, &newest.content);
        let inputs = RolloutInputs {
            strategy,
            targets: &self
                .all_clusters
                .iter()
                .map(Arc::as_ref)
                .filter(|cluster| targets.contains(cluster.get_name()))
                .collect::<Vec<_>>(),
            get_gate_result: &|cluster| match self.find_work_with_same_replicas(binding, cluster) {
                Some(_) => self.evaluate_gate(cluster, newest.number, &dependency_keys, strategy),
                None => GateResult::Unknown,
            },
            has_replicas: &|cluster| self.has_replicas(binding, cluster),
            is_approved: &|stage| controller.revisions.is_approved(&self.template.key, &newest.name, stage),
            watching_since: controller
                .startup
                .get_start_time()
                .and_then(|started| now.checked_sub(started.elapsed()).ok())
                .unwrap_or(now),
            now,
        };
        let requeue_after = rollout::advance_rollout(&mut rollout_status, &inputs);
        binding.spec.rollout = Some(rollout_status);
        Ok(Ok(requeue_after))
    }

    /// Returns the current work, unless `binding` changes the replica count in `cluster`.
    fn find_work_with_same_replicas(&self, binding: &Binding, cluster: &str) -> Option<&VersionedWork> {
        self.previous.filter(|work| work.binding.spec.get_replicas_in(cluster) == binding.spec.get_replicas_in(cluster))
    }

    /// Returns true if `cluster` has replicas. An override or an autoscaler may change the count that it was assigned.
    fn has_replicas(&self, binding: &Binding, cluster: &str) -> bool {
        let work = self.find_work_with_same_replicas(binding, cluster);
        let Some(observed_status) = work.and_then(|work| self.controller.members.get_observed_status(cluster, work))
        else {
            return binding.spec.get_replicas_in(cluster) != Some(0);
        };
        observed_status.replicas != Some(0)
            && !(observed_status.is_healthy() && observed_status.status["desiredNumberScheduled"] == 0)
    }

    /// Evaluates the gate in `cluster`, using only a status that was observed under the work for revision `number`.
    fn evaluate_gate(
        &self,
        cluster: &str,
        number: i64,
        dependency_keys: &[ObjectKey],
        strategy: &StagedStrategy,
    ) -> GateResult {
        let controller = self.controller;
        let work = self.previous.filter(|work| {
            work.binding
                .spec
                .rollout
                .as_ref()
                .is_some_and(|rollout_status| rollout_status.get_pinned_revision(cluster) == number)
        });
        let Some((work, member)) = work.zip(controller.members.get_member(cluster)).filter(|(work, member)| {
            member.is_probed() && work.binding.spec.has_target(cluster) && !member.is_loading(work)
        }) else {
            return GateResult::Unknown;
        };
        let check_dependency = |key: &ObjectKey| {
            if controller.works.is_outdated(key) {
                return Some(GateResult::Unknown);
            }
            let dependency_work = controller.works.get(key).filter(|work| work.binding.spec.has_target(cluster))?;
            let dependency_status = member.get_observed_status(&dependency_work);
            match dependency_status.get_stall_reason() {
                Some(message) => Some(GateResult::Failed(format!("{key}: {message}"))),
                None => (dependency_status.get_current_object().is_none() && dependency_status.skip_reason.is_none())
                    .then(|| GateResult::Pending(format!("{key} is not applied"))),
            }
        };
        match rollout::evaluate_gate(&member.get_observed_status(work), &strategy.gate) {
            result @ (GateResult::Passed | GateResult::NoUpdatedPods) => {
                dependency_keys.iter().find_map(check_dependency).unwrap_or(result)
            }
            result => result,
        }
    }
}
