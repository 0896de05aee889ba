//! Parses and edits container image references without normalization: `docker.io` and `latest` are never added.

use regatta_crds::overrides::{ImageComponent, Operator};
use std::fmt;

/// An omitted component is an empty string.
#[derive(Debug, PartialEq)]
pub struct Image {
    registry: String,
    repository: String,
    tag: String,
    digest: String,
}

fn is_tag(value: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    (1..=128).contains(&value.len()) && !value.starts_with(['.', '-']) && value.chars().all(is_allowed)
}

fn is_digest(value: &str) -> bool {
    value.split_once(':').is_some_and(|(algorithm, hex)| {
        algorithm.starts_with(|c: char| c.is_ascii_alphabetic())
            && algorithm.chars().all(|c| c.is_ascii_alphanumeric() || "-_+.".contains(c))
            && hex.len() >= 32
            && hex.chars().all(|c| c.is_ascii_hexdigit())
    })
}

/// Parses `TAG`, `DIGEST` or `TAG@DIGEST`.
fn parse_tag_and_digest(value: &str) -> Option<(&str, &str)> {
    match value.split_once('@') {
        Some((tag, digest)) => (is_tag(tag) && is_digest(digest)).then_some((tag, digest)),
        None if is_tag(value) => Some((value, "")),
        None => is_digest(value).then_some(("", value)),
    }
}

/// Returns true if `value` is valid for the `Tag` component. A `replace` with any other value has no effect.
pub fn is_tag_or_digest(value: &str) -> bool {
    parse_tag_and_digest(value).is_some()
}

impl Image {
    pub fn parse(reference: &str) -> Option<Self> {
        let (name, digest) = reference.split_once('@').map_or((reference, None), |(name, digest)| (name, Some(digest)));
        let is_host = |(first, _): &(&str, &str)| first.contains(['.', ':']) || *first == "localhost";
        let (registry, path) = name.split_once('/').filter(is_host).unwrap_or(("", name));
        let (repository, tag) = path.split_once(':').map_or((path, None), |(repository, tag)| (repository, Some(tag)));
        let is_lowercase_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_segment = |segment: &str| {
            segment.starts_with(is_lowercase_alphanumeric)
                && segment.ends_with(is_lowercase_alphanumeric)
                && segment.chars().all(|c| is_lowercase_alphanumeric(c) || "_.-".contains(c))
        };
        let is_valid = registry.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
            && repository.split('/').all(is_segment)
            && tag.is_none_or(is_tag)
            && digest.is_none_or(is_digest);
        let [registry, repository, tag, digest] =
            [registry, repository, tag.unwrap_or(""), digest.unwrap_or("")].map(str::to_owned);
        is_valid.then_some(Self { registry, repository, tag, digest })
    }

    /// Applies `operator` with `value` to `component`. A new tag removes the digest, which would otherwise still
    /// determine the pulled image.
    pub fn edit_component(&mut self, component: ImageComponent, operator: Operator, value: &str) {
        let apply_operator = |old: &str| match operator {
            Operator::Add => format!("{old}{value}"),
            Operator::Replace => value.to_owned(),
            Operator::Remove => String::new(),
        };
        match component {
            ImageComponent::Registry => self.registry = apply_operator(&self.registry),
            ImageComponent::Repository => self.repository = apply_operator(&self.repository),
            ImageComponent::Tag => {
                let new_version = apply_operator(if self.tag.is_empty() { &self.digest } else { &self.tag });
                if let Some((tag, digest)) = parse_tag_and_digest(&new_version) {
                    self.tag = tag.into();
                    self.digest = digest.into();
                } else if operator == Operator::Remove {
                    self.tag.clear();
                    self.digest.clear();
                }
            }
        }
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let get_separator = |component: &str, separator| if component.is_empty() { "" } else { separator };
        let Self { registry, repository, tag, digest } = self;
        write!(
            f,
            "{registry}{}{repository}{}{tag}{}{digest}",
            get_separator(registry, "/"),
            get_separator(tag, ":"),
            get_separator(digest, "@")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ImageComponent::{Registry, Repository, Tag};
    use Operator::{Add, Remove, Replace};
    use proptest::prelude::*;

    #[test]
    fn edit_changes_only_one_component() {
        let expand = |reference: &str| reference.replace('#', &format!("sha256:{}", "a".repeat(64)));
        for (image, component, operator, value, expected) in [
            ("old.io/team/web:1@#", Registry, Replace, "new.io", "new.io/team/web:1@#"),
            ("team/web", Registry, Replace, "new.io/mirror", "new.io/mirror/team/web"),
            ("localhost/web", Registry, Add, ":5000", "localhost:5000/web"),
            ("host:5000/web:1", Registry, Remove, "", "web:1"),
            ("a.io/web:1@#", Repository, Add, "-arm", "a.io/web-arm:1@#"),
            ("web", Tag, Replace, "2", "web:2"),
            ("web:1@#", Tag, Replace, "2", "web:2"),
            ("web:1", Tag, Replace, "#", "web@#"),
            ("web:1", Tag, Replace, "2@#", "web:2@#"),
            ("web:1", Tag, Add, "-slim", "web:1-slim"),
            ("web:1", Tag, Replace, "not a tag", "web:1"),
            ("web:1@#", Tag, Remove, "", "web"),
        ] {
            let mut parsed = Image::parse(&expand(image)).unwrap();
            parsed.edit_component(component, operator, &expand(value));
            assert_eq!(parsed.to_string(), expand(expected));
        }
        for invalid_reference in ["", "Web", "web:", "web@sha256:ab", "a b", "web:1:2", "a.io/", "/web"] {
            assert_eq!(Image::parse(invalid_reference), None, "{invalid_reference}");
        }
    }

    proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
            #[test]
            fn valid_reference_round_trips(reference in "(localhost/|[a-z]\\.io(:[0-9]{2})?/)?[a-z]{1,3}(/[a-z][._-][a-z])?(:[A-Z0-9_]{1,3})?(@sha256:[0-9a-f]{32})?") {
                prop_assert_eq!(Image::parse(&reference).unwrap().to_string(), reference);
            }

            #[test]
            fn any_parsed_reference_round_trips(reference in "[aZ0/:@.é -]{0,12}") {
                prop_assert!(Image::parse(&reference).is_none_or(|image| image.to_string() == reference));
            }
        }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn fuzz_images(
            reference in "([a-z0]{1,2}|[/:@._-]|localhost|a\\.io|\\[::1\\]|sha256:a{32}|\\PC){0,8}",
            value in "([a-zA-Z0:@/.-]|sha256:a{32}|\\PC){0,3}",
            operator in prop::sample::select(&[Add, Remove, Replace][..]),
        ) {
            if let Some(mut image) = Image::parse(&reference) {
                prop_assert_eq!(image.to_string(), reference);
                // Editing the tag never changes the registry or the repository.
                let name = (image.registry.clone(), image.repository.clone());
                image.edit_component(Tag, operator, &value);
                prop_assert_eq!(Image::parse(&image.to_string()).map(|reparsed| (reparsed.registry, reparsed.repository)), Some(name));
            }
        }
    }
}
