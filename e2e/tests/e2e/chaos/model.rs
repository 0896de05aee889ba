//! The desired state of the fleet, and the random edits that change it.

use fastrand::Rng;
use std::collections::BTreeMap;

pub const NAMESPACE: &str = "chaos";
pub const MEMBERS: [&str; 3] = ["member1", "member2", "member3"];

/// The policies with an index below this select templates by their `group` label, and are edited.
const EDITABLE_GROUP_COUNT: usize = 4;
/// The policy of the templates that conflict with a member's own object. It is never edited, because the conflict would
/// block a move indefinitely.
const CONFLICTING_GROUP: usize = EDITABLE_GROUP_COUNT;
/// The policy that, while it exists, takes [`PREEMPTIBLE_TEMPLATES`] from their groups.
pub const PREEMPTING_POLICY: usize = CONFLICTING_GROUP + 1;
pub const PREEMPTIBLE_TEMPLATES: [&str; 5] = ["web-2", "web-3", "job-3", "map-2", "claim-2"];

const SHARED_CONFIG_MAPS: [&str; 4] = ["config-0", "config-1", "config-2", "config-3"];
const SHARED_CLAIMS: [&str; 3] = ["claim-0", "claim-1", "claim-2"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    ConfigMap,
    Claim,
    Deployment,
    Job,
    Autoscaler,
}

/// A bit mask has one bit for each member.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    Duplicated {
        member_mask: u8,
    },
    Divided {
        member_mask: u8,
    },
    /// Selects by label: member1 is in tier 0, member2 is in tier 1, and member3 changes.
    Tier(u8),
}

impl Placement {
    fn generate(random: &mut Rng) -> Self {
        match random.u8(..3) {
            0 => Self::Duplicated { member_mask: random.u8(1..8) },
            1 => Self::Divided { member_mask: random.u8(1..8) },
            _ => Self::Tier(random.u8(..2)),
        }
    }

    pub fn selects_member(self, member_index: usize, member_tier: u8) -> bool {
        match self {
            Self::Duplicated { member_mask } | Self::Divided { member_mask } => (member_mask >> member_index) & 1 == 1,
            Self::Tier(tier) => tier == member_tier,
        }
    }

    pub fn is_divided(self) -> bool {
        matches!(self, Self::Divided { .. })
    }
}

/// Only a valid policy's placement may remove a copy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PolicyState {
    Valid,
    /// Instead of its placement, the policy names an unknown cluster and the members in the mask, which may be empty.
    NamesUnknownCluster {
        member_mask: u8,
    },
    Deleted,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rollout {
    Immediate,
    Staged,
    /// The second stage needs an approval, which is never given.
    StagedWithApproval,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suspension {
    AllMembers,
    Member(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Taint {
    Cordon,
    Drain,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub state: PolicyState,
    pub placement: Placement,
    pub propagates_dependencies: bool,
    pub rollout: Rollout,
    pub suspension: Option<Suspension>,
}

#[derive(Clone, Debug)]
pub struct Template {
    pub kind: Kind,
    pub exists: bool,
    /// Increases each time that the template is created again, so each value has one UID on the hub.
    pub incarnation: u32,
    /// `None` for a template that is propagated only as a dependency.
    pub group: Option<usize>,
    pub version: u32,
    pub replicas: i64,
    pub can_scale_to_zero: bool,
    /// Whether the pods of this version never become ready.
    pub has_broken_image: bool,
    pub config_map: Option<&'static str>,
    pub claim: Option<&'static str>,
}

impl Template {
    fn new(kind: Kind, group: Option<usize>) -> Self {
        Self {
            kind,
            exists: true,
            incarnation: 0,
            group,
            version: 0,
            replicas: 6,
            can_scale_to_zero: false,
            has_broken_image: false,
            config_map: None,
            claim: None,
        }
    }

    pub fn depends_on(&self, name: &str) -> bool {
        self.exists && (self.config_map == Some(name) || self.claim == Some(name))
    }

    fn has_editable_group(&self) -> bool {
        self.group.is_some_and(|group| group < EDITABLE_GROUP_COUNT)
    }

    fn choose_dependencies(&mut self, random: &mut Rng) {
        self.config_map = random.choice(SHARED_CONFIG_MAPS);
        self.claim = random.choice(SHARED_CLAIMS).filter(|_| random.bool());
    }

    fn recreate(&mut self) {
        self.exists = true;
        self.incarnation += 1;
        self.version += 1;
    }
}

#[derive(Clone)]
pub struct DesiredState {
    /// By name, which is unique across kinds.
    pub templates: BTreeMap<String, Template>,
    pub policies: [Policy; PREEMPTING_POLICY + 1],
    pub tiers: [u8; 3],
    pub taints: [Option<Taint>; 3],
}

impl DesiredState {
    pub fn generate(random: &mut Rng) -> Self {
        let mut templates = BTreeMap::new();
        for index in 0..10 {
            let is_conflicting = index < 2;
            let group = Some(if is_conflicting { CONFLICTING_GROUP } else { index % EDITABLE_GROUP_COUNT });
            let mut deployment = Template::new(Kind::Deployment, group);
            if !is_conflicting {
                deployment.can_scale_to_zero = index % 3 != 0;
                deployment.choose_dependencies(random);
            }
            templates.insert(format!("web-{index}"), deployment);
            if index < 6 {
                templates.insert(format!("map-{index}"), Template::new(Kind::ConfigMap, group));
            }
            if (2..6).contains(&index) {
                let mut job = Template::new(Kind::Job, group);
                job.choose_dependencies(random);
                templates.insert(format!("job-{index}"), job);
                templates.insert(format!("hpa-{index}"), Template::new(Kind::Autoscaler, group));
            }
        }
        // config-3 and claim-2 are dependencies that also have a policy. No workload uses claim-3.
        for (name, group) in SHARED_CONFIG_MAPS.into_iter().zip([None, None, None, Some(0)]) {
            templates.insert(name.into(), Template::new(Kind::ConfigMap, group));
        }
        for (name, group) in SHARED_CLAIMS.into_iter().chain(["claim-3"]).zip([None, None, Some(1), Some(2)]) {
            templates.insert(name.into(), Template::new(Kind::Claim, group));
        }

        let mut policies = std::array::from_fn(|index| Policy {
            state: if index == PREEMPTING_POLICY { PolicyState::Deleted } else { PolicyState::Valid },
            placement: Placement::generate(random),
            propagates_dependencies: true,
            rollout: if index % 2 == 1 { Rollout::Staged } else { Rollout::Immediate },
            suspension: None,
        });
        policies[CONFLICTING_GROUP].placement = Placement::Duplicated { member_mask: 0b111 };
        Self { templates, policies, tiers: [0, 1, 0], taints: [None; 3] }
    }

    /// Returns the policy that should claim the template `name`.
    pub fn get_policy(&self, name: &str) -> Option<&Policy> {
        let preempting_policy = &self.policies[PREEMPTING_POLICY];
        if PREEMPTIBLE_TEMPLATES.contains(&name) && preempting_policy.state != PolicyState::Deleted {
            return Some(preempting_policy);
        }
        self.templates[name].group.map(|group| &self.policies[group])
    }

    /// Makes one random edit, and returns a description of it.
    pub fn apply_random_edit(&mut self, random: &mut Rng) -> String {
        match random.u8(..100) {
            0..40 => self.edit_any_template(random),
            40..65 => self.edit_deployment(random),
            65..93 => self.edit_policy(random),
            _ => self.edit_cluster(random),
        }
    }

    fn edit_any_template(&mut self, random: &mut Rng) -> String {
        let (name, template) = random.choice(&mut self.templates).unwrap();
        match random.u8(..10) {
            choice if !template.exists || choice < 2 => {
                template.recreate();
                if template.kind == Kind::Job {
                    template.choose_dependencies(random);
                }
            }
            2..4 => template.exists = false,
            4..6 if template.has_editable_group() => template.group = Some(random.usize(..EDITABLE_GROUP_COUNT)),
            _ => template.version += 1,
        }
        format!("{name}: {template:?}")
    }

    fn edit_deployment(&mut self, random: &mut Rng) -> String {
        let deployments = self.templates.iter_mut().filter(|(_, template)| template.kind == Kind::Deployment);
        let (name, template) = random.choice(deployments.collect::<Vec<_>>()).unwrap();
        match random.u8(..10) {
            _ if !template.exists => template.recreate(),
            0..3 if template.has_editable_group() => template.choose_dependencies(random),
            3..5 if template.can_scale_to_zero && template.replicas > 0 => template.replicas = 0,
            // At least one for each member, so that a division leaves none out.
            3..8 => template.replicas = random.i64(3..10),
            _ => {
                template.version += 1;
                template.has_broken_image = !template.has_broken_image;
            }
        }
        format!("{name}: {template:?}")
    }

    fn edit_policy(&mut self, random: &mut Rng) -> String {
        let index = if random.u8(..5) == 0 { PREEMPTING_POLICY } else { random.usize(..EDITABLE_GROUP_COUNT) };
        let policy = &mut self.policies[index];
        match random.u8(..14) {
            choice if index == PREEMPTING_POLICY && (choice < 4 || policy.state == PolicyState::Deleted) => {
                let exists = policy.state != PolicyState::Deleted;
                policy.state = if exists { PolicyState::Deleted } else { PolicyState::Valid };
            }
            0..5 => {
                policy.state = PolicyState::Valid;
                policy.placement = Placement::generate(random);
            }
            5 => policy.state = PolicyState::NamesUnknownCluster { member_mask: 0 },
            6 => policy.state = PolicyState::NamesUnknownCluster { member_mask: random.u8(1..7) },
            7 => policy.state = PolicyState::Deleted,
            8..10 => policy.propagates_dependencies = !policy.propagates_dependencies,
            10..12 => {
                policy.rollout =
                    random.choice([Rollout::Immediate, Rollout::Staged, Rollout::StagedWithApproval]).unwrap();
            }
            _ if policy.suspension.is_some() => policy.suspension = None,
            12 => policy.suspension = Some(Suspension::AllMembers),
            _ => policy.suspension = Some(Suspension::Member(random.usize(..MEMBERS.len()))),
        }
        format!("policy-{index}: {policy:?}")
    }

    fn edit_cluster(&mut self, random: &mut Rng) -> String {
        let taint = &mut self.taints[random.usize(..MEMBERS.len())];
        match random.u8(..5) {
            0..2 => self.tiers[2] ^= 1,
            _ if taint.is_some() => *taint = None,
            2..4 => *taint = Some(Taint::Cordon),
            _ => *taint = Some(Taint::Drain),
        }
        format!("clusters: tiers {:?}, taints {:?}", self.tiers, self.taints)
    }

    /// Ends every setting that blocks delivery or allows several outcomes, so that convergence can be checked.
    pub fn remove_blockers(&mut self) {
        self.taints = [None; 3];
        for (index, policy) in self.policies.iter_mut().enumerate() {
            if index != PREEMPTING_POLICY || policy.state != PolicyState::Deleted {
                policy.state = PolicyState::Valid;
            }
            policy.propagates_dependencies = true;
            policy.suspension = None;
            if policy.rollout == Rollout::StagedWithApproval {
                policy.rollout = Rollout::Staged;
            }
        }
        for template in self.templates.values_mut().filter(|template| template.has_broken_image) {
            template.has_broken_image = false;
            template.version += 1;
        }
        // A revision without replicas is never proven, so the dependencies of the last good one would stay.
        let is_staged = |name: &&String| self.get_policy(name).is_some_and(|policy| policy.rollout == Rollout::Staged);
        let staged_names: Vec<String> = self.templates.keys().filter(is_staged).cloned().collect();
        for name in staged_names {
            let template = self.templates.get_mut(&name).unwrap();
            if template.replicas == 0 {
                template.replicas = 3;
            }
        }
        // The copy of a deleted dependency stays only where a pinned revision uses it.
        for name in SHARED_CONFIG_MAPS.into_iter().chain(SHARED_CLAIMS) {
            let is_used = self.templates.values().any(|template| template.depends_on(name));
            let dependency = self.templates.get_mut(name).unwrap();
            if is_used && !dependency.exists {
                dependency.recreate();
            }
        }
    }
}
