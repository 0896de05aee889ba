//! Explains why a selector that nearly matches a template does not match it.

use regatta_crds::{
    policy::{ANY, ResourceSelector},
    selector::Requirement,
    split_api_version,
};
use regatta_propagation::template::{Template, eligibility::Origin};

/// Returns the fraction of characters that two names have in common, from 0 to 1, ignoring case.
pub fn compute_similarity(first: &str, second: &str) -> f32 {
    similar::TextDiff::from_chars(first.to_lowercase(), second.to_lowercase()).ratio()
}

fn is_similar(first: &str, second: &str) -> bool {
    let first = first.to_lowercase();
    let second = second.to_lowercase();
    first.contains(&second) || second.contains(&first) || compute_similarity(&first, &second) >= 0.65
}

/// Returns the single mismatch between `template` and the `selector` of a policy in `namespace`. Returns `None` if the
/// selector matches, has several mismatches, or has a dissimilar kind or name.
pub fn diagnose_near_miss(selector: &ResourceSelector, namespace: &str, template: &Template) -> Option<String> {
    let Template { key, labels, .. } = template;
    let (group, kind) = key.kind.as_pair();
    let mut mismatches = Vec::new();
    if ![ANY, kind].contains(&selector.kind.as_str()) {
        if !is_similar(&selector.kind, kind) {
            return None;
        }
        mismatches.push(format!("it selects kind {}, not {kind}", selector.kind));
    }
    if selector.api_version != ANY && split_api_version(&selector.api_version).0 != group {
        mismatches.push(format!("it selects apiVersion {}, not {}", selector.api_version, template.api_version));
    }
    match (if namespace.is_empty() { selector.get_namespace() } else { Some(namespace) }, key.namespace.as_str()) {
        (_, "") if selector.is_wildcard() => mismatches.push("a wildcard covers namespaced kinds only".into()),
        (Some(_), "") if !namespace.is_empty() => {
            mismatches.push("a cluster-scoped object needs a ClusterPropagationPolicy".into())
        }
        // Any other namespace may have a policy for a whole kind, so that is not a near miss.
        (Some(selected_namespace), template_namespace)
            if selected_namespace != template_namespace && selector.get_specificity() == 0 =>
        {
            return None;
        }
        (Some(selected_namespace), template_namespace) if selected_namespace != template_namespace => {
            mismatches.push(format!("it sees only namespace {selected_namespace}"))
        }
        _ => {}
    }
    match (selector.get_name(), &selector.label_selector) {
        (Some(name), _) if name != key.name => {
            if !is_similar(name, &key.name) {
                return None;
            }
            mismatches.push(format!("it selects the name {name}"));
        }
        (None, Some(label_selector)) => {
            let label_requirements = label_selector.match_labels.iter().map(|(key, value)| Requirement {
                key: key.clone(),
                operator: "In".into(),
                values: vec![value.clone()],
            });
            for requirement in label_requirements
                .chain(label_selector.match_expressions.iter().cloned())
                .filter(|requirement| !requirement.matches_values(labels.get(&requirement.key)))
            {
                let actual = labels
                    .get(&requirement.key)
                    .map_or_else(|| "no such label".into(), |value| format!("{}={value}", requirement.key));
                mismatches.push(format!("it requires {requirement}, and the object has {actual}"));
            }
        }
        _ => {}
    }
    if selector
        .exclude
        .iter()
        .any(|exclusion| exclusion.matches_object([group, kind, &key.namespace, &key.name], labels))
    {
        mismatches.push("it excludes the object".into());
    }
    match template.origin {
        _ if selector.get_name().is_some() => {}
        Origin::Tool if selector.is_wildcard() => {
            mismatches.push("a wildcard excludes the internal objects of controllers and Helm".into())
        }
        Origin::Bootstrap => mismatches.push("an API server's built-in objects are selected only by name".into()),
        _ => {}
    }
    if mismatches.len() == 1 { mismatches.pop() } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use regatta_propagation::hub_identity::HubIdentity;
    use serde_json::json;

    #[test]
    fn near_miss_requires_exactly_one_similar_mismatch() {
        let object =
            json!({"metadata": {"namespace": "shop", "name": "checkout", "labels": {"app": "web"}}}).to_string();
        let template =
            Template::parse(&object, "apps/v1", "Deployment", &HubIdentity::new(String::new(), b""), None).unwrap();
        for (namespace, overrides, expected) in [
            ("shop", json!({}), None),
            ("shop", json!({"kind": "deployment"}), Some("it selects kind deployment, not Deployment")),
            ("shop", json!({"kind": "Service"}), None),
            ("shop", json!({"apiVersion": "v1"}), Some("it selects apiVersion v1, not apps/v1")),
            ("shop", json!({"name": "chekcout"}), Some("it selects the name chekcout")),
            ("shop", json!({"name": "db"}), None),
            (
                "shop",
                json!({"labelSelector": {"matchLabels": {"app": "db"}}}),
                Some("it requires app=db, and the object has app=web"),
            ),
            ("shop", json!({"exclude": [{"name": "checkout"}]}), Some("it excludes the object")),
            ("other", json!({}), None),
            ("other", json!({"name": "checkout"}), Some("it sees only namespace other")),
            ("other", json!({"name": "checkouts"}), None),
        ] {
            let mut selector = json!({"apiVersion": "apps/v1", "kind": "Deployment"});
            for (field, value) in overrides.as_object().unwrap() {
                selector[field] = value.clone();
            }
            let selector = serde_json::from_value(selector).unwrap();
            assert_eq!(diagnose_near_miss(&selector, namespace, &template).as_deref(), expected, "{overrides}");
        }
    }
}
