//! Cluster taints and tolerations.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fmt;

/// A taint excludes a cluster from scheduling, unless the template's policy tolerates it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    /// The key that tolerations match.
    pub key: String,
    /// An optional value that a toleration can require.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// `NoSchedule` or `NoExecute`. Both prevent scheduling new templates; `NoExecute` also evicts existing ones.
    pub effect: TaintEffect,
    /// The time at which a `NoExecute` taint was added. Admission sets it if omitted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_added: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TaintEffect {
    NoSchedule,
    NoExecute,
    PreferNoSchedule,
}

/// A toleration allows scheduling to clusters that have a matching taint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Toleration {
    /// The taint's key. Omit it, with operator `Exists`, to tolerate all keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// `Equal` (the default) compares `value`; `Exists` matches any value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub operator: Option<String>,
    /// The value that the taint must have, for operator `Equal`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// The taint's effect. Omit it to tolerate all effects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub effect: Option<String>,
    /// The number of seconds for which a `NoExecute` taint is tolerated before eviction. Omit it for no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub toleration_seconds: Option<i64>,
}

impl Taint {
    /// Key and effect identify a taint within a cluster.
    pub fn has_same_key_and_effect(&self, other: &Self) -> bool {
        self.key == other.key && self.effect == other.effect
    }

    /// Returns the taint of a cluster that is not Ready.
    pub fn new_not_ready() -> Self {
        Self {
            key: crate::well_known::NOT_READY_TAINT.into(),
            value: None,
            effect: TaintEffect::NoSchedule,
            time_added: None,
        }
    }
}

impl TaintEffect {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoSchedule => "NoSchedule",
            Self::NoExecute => "NoExecute",
            Self::PreferNoSchedule => "PreferNoSchedule",
        }
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match as_str_or_empty(&self.value) {
            "" => write!(f, "{}:{}", self.key, self.effect.as_str()),
            value => write!(f, "{}={value}:{}", self.key, self.effect.as_str()),
        }
    }
}

/// Kubernetes treats an absent string as equal to an empty one.
pub(crate) fn as_str_or_empty(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

impl Toleration {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        let value_matches = match as_str_or_empty(&self.operator) {
            "Exists" => true,
            "" | "Equal" => as_str_or_empty(&self.value) == as_str_or_empty(&taint.value),
            _ => false,
        };
        value_matches
            && ["", taint.key.as_str()].contains(&as_str_or_empty(&self.key))
            && ["", taint.effect.as_str()].contains(&as_str_or_empty(&self.effect))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{from_value, json};

    #[test]
    fn toleration_matching_agrees_with_kubernetes() {
        let taint: Taint = from_value(json!({"key": "gpu", "value": "a100", "effect": "NoSchedule"})).unwrap();
        for (toleration, expected) in [
            (json!({"operator": "Exists"}), true),
            (json!({"key": "gpu", "operator": "Exists"}), true),
            (json!({"key": "gpu", "value": "a100", "effect": "NoSchedule"}), true),
            (json!({"key": "gpu"}), false),
            (json!({"key": "tpu", "operator": "Exists"}), false),
            (json!({"key": "gpu", "operator": "Exists", "effect": "NoExecute"}), false),
        ] {
            assert_eq!(
                from_value::<Toleration>(toleration.clone()).unwrap().tolerates(&taint),
                expected,
                "{toleration}"
            );
        }
    }
}
