//! The types that settings have: how each is read from a file, and how it is spelt in a flag.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use coracle_base::quantity::Amount;
use k8s_openapi::api::core::v1::Taint;
use serde_json::{Map, Value, json};

use super::duration;

pub trait Setting: Sized {
    /// Whether the flag may stand without a value.
    const SWITCH: bool = false;
    /// Whether a key may stand without a value in the flag of a map of these.
    const MAY_BE_EMPTY: bool = false;

    fn read(value: &Value) -> Result<Self, String>;

    /// What a file would hold in place of these uses of the flag. The last use wins.
    fn from_flag(uses: &[String]) -> Result<Value, String> {
        Ok(json!(uses.last()))
    }
}

fn expected(what: &str, got: &Value) -> String {
    format!("expected {what}, found {got}")
}

fn items(uses: &[String]) -> impl Iterator<Item = &str> {
    uses.iter().flat_map(|text| text.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

/// As Go reads a flag: with a sign, underscores, and a prefix for the base.
fn number(uses: &[String]) -> Result<Value, String> {
    let text = uses.last().map_or("", String::as_str);
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).replace('_', "").to_ascii_lowercase();
    let prefixed = |(prefix, base)| Some((unsigned.strip_prefix(prefix).filter(|rest| !rest.is_empty())?, base));
    let (digits, base) =
        [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8)].into_iter().find_map(prefixed).unwrap_or((&unsigned, 10));
    let size = i64::from_str_radix(digits, base).ok().filter(|_| !digits.starts_with(['+', '-']));
    size.map(|size| json!(if text.starts_with('-') { -size } else { size }))
        .ok_or_else(|| format!("{text:?} is not a whole number"))
}

/// As Go reads one.
pub fn parse_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Some(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Some(false),
        _ => None,
    }
}

impl Setting for bool {
    const SWITCH: bool = true;

    fn read(value: &Value) -> Result<Self, String> {
        value.as_bool().ok_or_else(|| expected("true or false", value))
    }

    fn from_flag(uses: &[String]) -> Result<Value, String> {
        let text = uses.last().map_or("", String::as_str);
        parse_bool(text).map(Value::Bool).ok_or_else(|| format!("{text:?} is neither true nor false"))
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Setting for $type {
            fn read(value: &Value) -> Result<Self, String> {
                let range = || format!("a whole number from {} to {}", Self::MIN, Self::MAX);
                let whole = value.as_f64().filter(|n| n.fract() == 0.0 && n.abs() < 1e15).map(|n| n as i64);
                value.as_i64().or(whole).and_then(|n| n.try_into().ok()).ok_or_else(|| expected(&range(), value))
            }

            fn from_flag(uses: &[String]) -> Result<Value, String> {
                number(uses)
            }
        }
    )*};
}
integers!(u8, u16, u32, u64, i32, i64);

impl Setting for f64 {
    fn read(value: &Value) -> Result<Self, String> {
        value.as_f64().ok_or_else(|| expected("a number", value))
    }
}

impl Setting for String {
    const MAY_BE_EMPTY: bool = true;

    fn read(value: &Value) -> Result<Self, String> {
        match value {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text.clone()),
            _ => Err(expected("a string", value)),
        }
    }
}

impl Setting for PathBuf {
    fn read(value: &Value) -> Result<Self, String> {
        String::read(value).map(PathBuf::from)
    }
}

/// Kubernetes still takes the leading zeros in an IPv4 address that Go no longer does, and reads them as decimal.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    let octet = |part: &str| part.parse::<u8>().ok().filter(|_| !part.starts_with('+'));
    let padded = || <[u8; 4]>::try_from(text.split('.').map(octet).collect::<Option<Vec<_>>>()?).ok();
    text.parse().ok().or_else(|| padded().map(IpAddr::from))
}

impl Setting for IpAddr {
    fn read(value: &Value) -> Result<Self, String> {
        parse_ip(&String::read(value)?).ok_or_else(|| expected("an IP address", value))
    }
}

/// A negative duration has run out at once, like one of zero. `validate` refuses it where upstream does.
impl Setting for Duration {
    fn read(value: &Value) -> Result<Self, String> {
        let parsed = value.as_str().and_then(duration::parse_signed);
        parsed
            .map(|(length, is_negative)| if is_negative { Self::ZERO } else { length })
            .ok_or_else(|| expected("a duration such as \"1m30s\"", value))
    }
}

impl Setting for Amount {
    fn read(value: &Value) -> Result<Self, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        Amount::parse(&text).map_err(|_| expected("a quantity such as \"100Mi\"", value))
    }
}

/// Anything, for settings that are accepted and not used.
impl Setting for Value {
    fn read(value: &Value) -> Result<Self, String> {
        Ok(value.clone())
    }
}

/// Absent and empty are the same.
impl<T: Setting> Setting for Option<T> {
    const SWITCH: bool = T::SWITCH;

    fn read(value: &Value) -> Result<Self, String> {
        if value.is_null() || value == "" { Ok(None) } else { T::read(value).map(Some) }
    }

    fn from_flag(uses: &[String]) -> Result<Value, String> {
        T::from_flag(uses)
    }
}

impl<T: Setting> Setting for Vec<T> {
    fn read(value: &Value) -> Result<Self, String> {
        match value {
            Value::Null => Ok(Vec::new()),
            Value::Array(list) => list.iter().map(T::read).collect(),
            _ => Err(expected("a list", value)),
        }
    }

    fn from_flag(uses: &[String]) -> Result<Value, String> {
        items(uses).map(|item| T::from_flag(&[item.to_owned()])).collect()
    }
}

impl<T: Setting> Setting for BTreeMap<String, T> {
    fn read(value: &Value) -> Result<Self, String> {
        let entry = |(key, value): (&String, _)| Ok((key.clone(), T::read(value).map_err(|e| format!("{key}: {e}"))?));
        match value {
            Value::Null => Ok(BTreeMap::new()),
            Value::Object(map) => map.iter().map(entry).collect(),
            _ => Err(expected("a map", value)),
        }
    }

    /// Labels and gates are `key=value`, eviction thresholds `key<value`, and headers `key:value`.
    fn from_flag(uses: &[String]) -> Result<Value, String> {
        let mut values: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for item in items(uses) {
            let (key, value) = item
                .split_once(['=', '<', ':'])
                .or(T::MAY_BE_EMPTY.then_some((item, "")))
                .ok_or_else(|| format!("{item:?} has no value"))?;
            values.entry(key.trim()).or_default().push(value.trim().to_owned());
        }
        let entry = |(key, uses): (&str, Vec<String>)| Ok((key.to_owned(), T::from_flag(&uses)?));
        values.into_iter().map(entry).collect::<Result<Map<_, _>, String>>().map(Value::Object)
    }
}

impl Setting for Taint {
    fn read(value: &Value) -> Result<Self, String> {
        let key = String::read(&value["key"])?;
        let effect = String::read(&value["effect"])?;
        if key.is_empty() || !["NoSchedule", "PreferNoSchedule", "NoExecute"].contains(&effect.as_str()) {
            return Err(expected("a key, and the effect NoSchedule, PreferNoSchedule or NoExecute", value));
        }
        if !value["timeAdded"].is_null() {
            return Err(expected("no timeAdded", value));
        }
        Ok(Taint { key, effect, value: Setting::read(&value["value"])?, time_added: None })
    }

    fn from_flag(uses: &[String]) -> Result<Value, String> {
        let text = uses.last().map_or("", String::as_str);
        let (pair, effect) = text.rsplit_once(':').ok_or_else(|| format!("{text:?} is not key=value:effect"))?;
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        Ok(json!({"key": key, "value": value, "effect": effect}))
    }
}

/// An amount of a resource, or a share of its capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Threshold {
    Amount(Amount),
    Percent(f64),
}

impl Threshold {
    /// The threshold in whole units. As upstream, 100% turns it off.
    pub fn of(self, capacity: i64) -> i64 {
        match self {
            Self::Amount(amount) => amount.whole(),
            Self::Percent(100.0) => 0,
            Self::Percent(percent) => (capacity as f64 * percent / 100.0) as i64,
        }
    }
}

impl Setting for Threshold {
    fn read(value: &Value) -> Result<Self, String> {
        let Some(percent) = value.as_str().and_then(|text| text.strip_suffix('%')) else {
            let amount = Some(Amount::read(value)?).filter(|amount| *amount >= Amount::ZERO);
            return amount.map(Self::Amount).ok_or_else(|| expected("a quantity that is not negative", value));
        };
        let percent = percent.parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
        percent.map(Self::Percent).ok_or_else(|| expected("a percentage from 0% to 100%", value))
    }
}

/// The time that pods of `priority` and above get when the machine shuts down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShutdownPeriod {
    pub priority: i32,
    pub grace: Duration,
}

impl Setting for ShutdownPeriod {
    fn read(value: &Value) -> Result<Self, String> {
        let seconds = Option::<i64>::read(&value["shutdownGracePeriodSeconds"])?.unwrap_or(0).clamp(0, i32::MAX.into());
        let priority = Option::read(&value["priority"])?.unwrap_or(0);
        Ok(Self { priority, grace: Duration::from_secs(seconds.unsigned_abs()) })
    }
}

macro_rules! choices {
    ($($name:ident { $($variant:ident = $text:literal),* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant),* }

        impl Setting for $name {
            fn read(value: &Value) -> Result<Self, String> {
                match value.as_str() {
                    $(Some($text) => Ok(Self::$variant),)*
                    _ => Err(expected(&[$($text),*].join(" or "), value)),
                }
            }
        }
    )*};
}

choices! {
    AuthorizationMode { AlwaysAllow = "AlwaysAllow", Webhook = "Webhook" }
    CgroupDriver { Cgroupfs = "cgroupfs", Systemd = "systemd" }
    ChangeDetection { Watch = "Watch", Cache = "Cache", Get = "Get" }
    CpuManagerPolicy { None = "none", Static = "static" }
    HairpinMode { PromiscuousBridge = "promiscuous-bridge", HairpinVeth = "hairpin-veth", None = "none" }
    MemoryManagerPolicy { None = "None", Static = "Static" }
    TopologyPolicy { None = "none", BestEffort = "best-effort", Restricted = "restricted", SingleNode = "single-numa-node" }
    TopologyScope { Container = "container", Pod = "pod" }
    LogFormat { Text = "text", Json = "json" }
    SwapBehavior { NoSwap = "NoSwap", LimitedSwap = "LimitedSwap" }
    VerificationPolicy {
        NeverVerify = "NeverVerify",
        NeverVerifyPreloadedImages = "NeverVerifyPreloadedImages",
        NeverVerifyAllowlistedImages = "NeverVerifyAllowlistedImages",
        AlwaysVerify = "AlwaysVerify"
    }
}
