//! Kubernetes resource quantities, in exact integer arithmetic.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use std::{borrow::Cow, collections::BTreeMap, fmt, str::FromStr};

pub type ResourceList = BTreeMap<String, Quantity>;

/// A quantity such as `250m` or `4Gi`, stored in milli-units. Finer values round up, as in the Kubernetes scheduler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity(i128);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a quantity; write a number with an optional suffix, such as 250m or 4Gi")]
pub struct InvalidQuantity(String);

const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

impl Quantity {
    pub const ZERO: Self = Self(0);
    /// The upper limit that Kubernetes applies to every quantity.
    pub const MAX: Self = Self::from_units(i64::MAX);

    pub const fn from_units(units: i64) -> Self {
        Self(units as i128 * 1000)
    }

    /// Saturates at the bounds of `i64`.
    pub fn to_milli_units(self) -> i64 {
        i64::try_from(self.0.clamp(i64::MIN.into(), i64::MAX.into())).unwrap_or_default()
    }

    pub fn from_milli_units(milli_units: i128) -> Self {
        Self::new_clamped(milli_units)
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    fn new_clamped(milli_units: i128) -> Self {
        Self(milli_units.clamp(-Self::MAX.0, Self::MAX.0))
    }
}

impl std::ops::Add for Quantity {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self::new_clamped(self.0 + other.0)
    }
}

impl std::ops::Sub for Quantity {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self::new_clamped(self.0 - other.0)
    }
}

/// Returns the base-2 and base-10 exponents that `suffix` denotes.
fn parse_suffix(suffix: &str) -> Option<(u32, i64)> {
    if let Some((position, _)) = (1..).zip(BINARY_SUFFIXES).find(|(_, candidate)| *candidate == suffix) {
        return Some((10 * position, 0));
    }
    if let Some((position, _)) = (-3..).zip(DECIMAL_SUFFIXES).find(|(_, candidate)| *candidate == suffix) {
        return Some((0, 3 * position));
    }
    let exponent: i32 = suffix.strip_prefix(['e', 'E'])?.parse().ok()?;
    Some((0, exponent.into()))
}

fn parse_quantity(input: &str) -> Option<Quantity> {
    let unsigned = input.strip_prefix(['+', '-']).unwrap_or(input);
    let number_length = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(number_length);
    let (integer, fraction) = number.split_once('.').unwrap_or((number, ""));
    let (binary_exponent, decimal_exponent) = parse_suffix(suffix)?;
    let digits = format!("{integer}{fraction}").parse::<u128>().ok()?.saturating_mul(1 << binary_exponent);
    let decimal_exponent = decimal_exponent + 3 - i64::try_from(fraction.len()).ok()?;
    let scale = 10_u128.saturating_pow(u32::try_from(decimal_exponent.abs()).unwrap_or(u32::MAX));
    let magnitude = if decimal_exponent >= 0 { digits.saturating_mul(scale) } else { digits.div_ceil(scale) };
    let magnitude = i128::try_from(magnitude).unwrap_or(i128::MAX);
    Some(Quantity::new_clamped(if input.starts_with('-') { -magnitude } else { magnitude }))
}

impl FromStr for Quantity {
    type Err = InvalidQuantity;
    fn from_str(input: &str) -> Result<Self, Self::Err> {
        parse_quantity(input).ok_or_else(|| InvalidQuantity(input.to_owned()))
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 % 1000 != 0 {
            return write!(f, "{}m", self.0);
        }
        let mut amount = self.0 / 1000;
        let mut suffix = "";
        for next_suffix in BINARY_SUFFIXES {
            if amount == 0 || amount % 1024 != 0 {
                break;
            }
            amount /= 1024;
            suffix = next_suffix;
        }
        write!(f, "{amount}{suffix}")
    }
}

impl Serialize for Quantity {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = k8s_openapi::apimachinery::pkg::api::resource::Quantity::deserialize(deserializer)?;
        raw.0.parse().map_err(serde::de::Error::custom)
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "pattern": r"^[+-]?([0-9]{1,19}(\.[0-9]{0,18})?|\.[0-9]{1,18})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,3})?$",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn parses_every_notation_exactly() {
        for (input, milli_units) in [
            ("1", 1000),
            ("250m", 250),
            ("0.1", 100),
            (".5", 500),
            ("1.", 1000),
            ("1n", 1),
            ("1.5Ki", 1_536_000),
            ("2k", 2_000_000),
            ("1e3", 1_000_000),
            ("1E-2", 10),
            ("1E", 1_000_000_000_000_000_000_000),
            ("-2", -2000),
            ("9007199254740993", 9_007_199_254_740_993_000),
            ("1e999", Quantity::MAX.0),
        ] {
            assert_eq!(input.parse(), Ok(Quantity(milli_units)), "{input}");
        }
        for input in ["", ".", "m", "1 Gi", "1GB", "1.2.3", "--1", "1e", "1K"] {
            assert!(input.parse::<Quantity>().is_err(), "{input}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn display_round_trips(amount in any::<i32>(), shift in 0..50_u32, is_integer in any::<bool>()) {
            let quantity = Quantity::new_clamped((i128::from(amount) << shift) * if is_integer { 1000 } else { 1 });
            prop_assert_eq!(quantity.to_string().parse(), Ok(quantity));
        }

        #[test]
        fn parsed_quantity_does_not_exceed_max(input in "[-+]?[0-9.]{0,45}[a-zA-Z]{0,2}[-0-9]{0,11}") {
            prop_assert!(parse_quantity(&input).is_none_or(|quantity| quantity.0.abs() <= Quantity::MAX.0));
        }

        #[test]
        fn fuzz_quantities(input in "([-+.eE]|[0-9]{1,3}|9{18}|0{20}|[KMGTPE]i|[numkMG]|2147483647|\\PC){0,7}") {
            if let Some(quantity) = parse_quantity(&input) {
                prop_assert_eq!(parse_quantity(&quantity.to_string()), Some(quantity));
                // `f64` parsing is the oracle for the inputs that it accepts.
                if let Some(number) = input.parse::<f64>().ok().filter(|number| number.abs() < 1e15) {
                    prop_assert!((quantity.as_f64() - number).abs() <= 0.001_000_1 + number.abs() * 1e-12);
                }
            }
        }
    }
}
