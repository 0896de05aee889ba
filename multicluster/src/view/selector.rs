//! Parses the `labelSelector` query parameter.

use kube::core::{Expression, Selector};

/// A label selector has a `requirement` that cannot be parsed.
#[derive(Debug, thiserror::Error)]
#[error("{requirement:?} is not a valid label requirement")]
pub struct InvalidSelector {
    requirement: String,
}

fn is_label_token(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
}

fn parse_requirement(text: &str) -> Option<Expression> {
    let equality = [("!=", false), ("==", true), ("=", true)]
        .into_iter()
        .find_map(|(operator, is_in)| text.split_once(operator).map(|(key, value)| (key, is_in, vec![value])));
    let parse_set = || {
        let (start, values) = text.strip_suffix(')')?.split_once('(')?;
        let (key, operator) = start.trim().rsplit_once(char::is_whitespace)?;
        ["in", "notin"].contains(&operator).then(|| (key, operator == "in", values.split(',').collect()))
    };
    let parse_existence = || text.strip_prefix('!').map_or((text, true, Vec::new()), |key| (key, false, Vec::new()));
    let (key, is_in, values) = equality.or_else(parse_set).unwrap_or_else(parse_existence);
    let key = key.trim().to_owned();
    let values: std::collections::BTreeSet<_> = values.into_iter().map(|value| value.trim().to_owned()).collect();
    if key.is_empty() || !is_label_token(&key) || !values.iter().all(|value| is_label_token(value)) {
        return None;
    }
    Some(match (values.is_empty(), is_in) {
        (true, true) => Expression::Exists(key),
        (true, false) => Expression::DoesNotExist(key),
        (false, true) => Expression::In(key, values),
        (false, false) => Expression::NotIn(key, values),
    })
}

pub fn parse_selector(text: &str) -> Result<Selector, InvalidSelector> {
    let mut is_in_list = false;
    let parts = text.split(|c| {
        is_in_list = c == '(' || (is_in_list && c != ')');
        c == ',' && !is_in_list
    });
    parts
        .filter(|_| !text.trim().is_empty())
        .map(|part| parse_requirement(part.trim()).ok_or_else(|| InvalidSelector { requirement: part.into() }))
        .collect()
}

#[cfg(test)]
mod tests {
    use kube::core::SelectorExt;

    #[test]
    fn selectors_are_parsed_like_kubernetes() {
        let labels =
            [("example.com/a", "b"), ("empty", "")].map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        for (text, expected) in [
            ("", Some(true)),
            ("example.com/a==b, c != d,!e,empty,empty=", Some(true)),
            ("example.com/a in (x, b),c notin (z)", Some(true)),
            ("example.com/a notin (x, b)", Some(false)),
            ("c", Some(false)),
            ("a b", None),
            ("a in (x", None),
            ("a=b,", None),
        ] {
            assert_eq!(super::parse_selector(text).ok().map(|selector| selector.matches(&labels)), expected, "{text}");
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]
        #[test]
        fn fuzz_selectors(text in "([ab]|x\\.io/|[=!,() ]|==|!=| in \\(| notin \\(|\\PC){0,10}") {
            if let Ok(selector) = super::parse_selector(&text) {
                let reparsed = super::parse_selector(&selector.to_string()).unwrap();
                let mut labels = crate::Labels::new();
                for (key, value) in [("c", "c"), ("a", "a"), ("b", ""), ("a", "b")] {
                    labels.insert(key.into(), value.into());
                    proptest::prop_assert_eq!(selector.matches(&labels), reparsed.matches(&labels));
                }
            }
        }
    }
}
