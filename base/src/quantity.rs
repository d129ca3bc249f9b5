//! Kubernetes quantities, such as `250m` and `64Mi`.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

const NANO: i128 = 1_000_000_000;
/// Kubernetes caps a quantity at the largest 64-bit integer.
const LARGEST: i128 = i64::MAX as i128 * NANO;
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// An exact amount of a resource. As in Kubernetes, anything finer than a billionth rounds up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Amount(i128);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a quantity such as 250m, 1.5 or 64Mi")]
pub struct NotAQuantity(String);

impl Amount {
    pub const ZERO: Self = Self(0);

    pub fn parse(text: &str) -> Result<Self, NotAQuantity> {
        Self::parse_nanos(text.trim()).map(Self).ok_or_else(|| NotAQuantity(text.to_owned()))
    }

    fn parse_nanos(text: &str) -> Option<i128> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let (number, suffix) =
            unsigned.split_at(unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: i128 = format!("{whole}{fraction}").parse().ok()?;
        let (twos, tens) = if let Some(step) = BINARY.iter().position(|known| *known == suffix) {
            (10 * (step as u32 + 1), 9)
        } else if let Some(step) = DECIMAL.iter().position(|known| *known == suffix) {
            (0, 3 * step as i64)
        } else {
            (0, 9 + i64::from(suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?))
        };
        let tens = tens - fraction.len() as i64;
        let scaled = digits.saturating_mul(1 << twos);
        let power = 10_i128.saturating_pow(tens.abs().min(99) as u32);
        let nanos = if tens >= 0 { scaled.saturating_mul(power) } else { divide_up(scaled, power) }.min(LARGEST);
        Some(if text.starts_with('-') { -nanos } else { nanos })
    }

    /// The amount of a quantity that has passed validation, by the API server or as a manifest.
    pub fn of(quantity: &Quantity) -> Self {
        Self::parse(&quantity.0).unwrap_or_default()
    }

    pub const fn from_whole(units: i64) -> Self {
        Self(units as i128 * NANO)
    }

    pub const fn from_milli(thousandths: i64) -> Self {
        Self(thousandths as i128 * 1_000_000)
    }

    /// In whole units, rounded up.
    pub fn whole(self) -> i64 {
        narrow(divide_up(self.0, NANO))
    }

    /// In thousandths, rounded up.
    pub fn milli(self) -> i64 {
        narrow(divide_up(self.0, 1_000_000))
    }

    /// The canonical spelling with powers of ten.
    pub fn decimal(self) -> Quantity {
        if self.0 == 0 {
            return Quantity("0".to_owned());
        }
        let step = (0..DECIMAL.len()).rev().find(|step| self.0 % 1000_i128.pow(*step as u32) == 0).unwrap_or(0);
        Quantity(format!("{}{}", self.0 / 1000_i128.pow(step as u32), DECIMAL[step]))
    }

    /// The canonical spelling with powers of two.
    pub fn binary(self) -> Quantity {
        let units = self.0 / NANO;
        if self.0 % NANO != 0 || units.abs() < 1024 {
            return self.decimal();
        }
        Quantity(match (1..=BINARY.len()).rev().find(|step| units % (1 << (10 * step)) == 0) {
            Some(step) => format!("{}{}", units >> (10 * step), BINARY[step - 1]),
            None => units.to_string(),
        })
    }
}

fn divide_up(value: i128, divisor: i128) -> i128 {
    value / divisor + (value % divisor).signum()
}

fn narrow(value: i128) -> i64 {
    value.clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_read_and_rounds_up() {
        for (text, milli, whole) in [
            ("1", 1000, 1),
            ("250m", 250, 1),
            ("0.1m", 1, 1),
            (".5", 500, 1),
            ("2.", 2000, 2),
            ("1.5Ki", 1_536_000, 1536),
            ("+2k", 2_000_000, 2000),
            ("12e3", 12_000_000, 12_000),
            ("12E-3", 12, 1),
            ("-1500m", -1500, -2),
            ("1e-99", 1, 1),
            ("100Ei", i64::MAX, i64::MAX),
            ("1e2000000000", i64::MAX, i64::MAX),
        ] {
            let amount = Amount::parse(text).unwrap();
            assert_eq!((amount.milli(), amount.whole()), (milli, whole), "{text}");
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "Mi", "1MB", "1 Mi", "1K", "1.2.3", "--1", "1e", "."] {
            assert!(Amount::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn spellings_are_canonical() {
        assert_eq!(Amount::from_milli(1500).decimal().0, "1500m");
        assert_eq!(Amount::from_whole(2000).decimal().0, "2k");
        assert_eq!(Amount::from_whole(3 << 20).binary().0, "3Mi");
        assert_eq!(Amount::from_whole(2000).binary().0, "2000");
    }

    #[test]
    fn a_spelling_reads_back_as_the_same_amount() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let amount = Amount::from_milli(random.i64(-9999..9999) * [1, 1000, 1_024_000, 1 << 40][random.usize(..4)]);
            assert_eq!(Amount::of(&amount.decimal()), amount);
            assert_eq!(Amount::of(&amount.binary()), amount);
        }
    }
}
