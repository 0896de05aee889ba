//! The errors of override policies. They hold paths and positions, but no value of the object, which may be a Secret.

use crate::{limits::LimitExceeded, work::cluster_patch::InvalidObject};
use regatta_crds::overrides::SubstitutionError;

/// Why the override policies cannot be applied to an object. `policy` is the kind and name of the policy.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum OverrideError {
    #[error("{policy} fails at {rule}: {cause}")]
    RuleFailed { policy: String, rule: String, cause: Box<RuleError> },
    #[error("{policy} {read_error}")]
    UnreadablePolicy { policy: String, read_error: String },
    #[error("/metadata/labels must map names to strings")]
    InvalidLabels,
    #[error("after the overrides: {0}")]
    InvalidResult(InvalidObject),
}

/// Why a rule of an override policy fails.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RuleError {
    #[error("{field}[{index}]: {cause}")]
    Overrider { field: &'static str, index: usize, cause: EditError },
    #[error(transparent)]
    Substitution(#[from] SubstitutionError),
    #[error("substituteClusterValues: the result {}", LimitExceeded::Bytes)]
    SubstitutionTooLarge,
    #[error("{cause}")]
    Serialization { cause: String },
    #[error("{key} is reserved for Regatta")]
    ManagedKey { key: &'static str },
    #[error(transparent)]
    InvalidObject(#[from] InvalidObject),
    #[error("the result {0}")]
    Limit(LimitExceeded),
}

/// Why an overrider cannot edit an object, or a document inside one of its strings.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum EditError {
    #[error("{path} does not exist")]
    PathNotFound { path: String },
    #[error("{path} is not a string")]
    NotString { path: String },
    #[error("{path} is not a valid image reference")]
    InvalidImage { path: String },
    #[error("{path} is not a valid index of that list")]
    InvalidIndex { path: String },
    #[error("{path} cannot be added, as there is no object or list at {parent_path}")]
    ParentNotFound { path: String, parent_path: String },
    #[error("the whole document cannot be removed")]
    RootRemoval,
    #[error("in {path}: {cause}")]
    InDocument { path: String, cause: Box<EditError> },
    #[error("not valid JSON at line {line}, column {column}")]
    InvalidJson { line: usize, column: usize },
    #[error("not valid JSON: a string has an unpaired surrogate")]
    UnpairedSurrogate,
    #[error("the document cannot be written as JSON")]
    JsonSerialization,
    #[error("not valid YAML at line {line}, column {column}")]
    InvalidYaml { line: usize, column: usize },
    #[error("not valid YAML")]
    UnbalancedCollection,
    #[error("an alias refers to a node that contains it")]
    RecursiveAlias,
    #[error("contains several YAML documents, and only one can be changed")]
    MultipleDocuments,
    #[error("a key that is tagged or is not a scalar is not supported")]
    UnsupportedKey,
    #[error("a merge key must refer to mappings")]
    InvalidMergeKey,
    #[error("the document cannot be written as YAML")]
    YamlSerialization,
    #[error("the document {0}")]
    DocumentLimit(LimitExceeded),
    #[error("the result {0}")]
    Limit(LimitExceeded),
}

impl From<LimitExceeded> for RuleError {
    fn from(exceeded: LimitExceeded) -> Self {
        Self::Limit(exceeded)
    }
}

impl From<LimitExceeded> for EditError {
    fn from(exceeded: LimitExceeded) -> Self {
        Self::Limit(exceeded)
    }
}
