//! Lays defaults under the files' document and flags over it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};

use super::flags::Flags;
use super::schema::Field;
use super::table::{Config, FIELDS, KEEPS_ZERO, drop_bad_addresses};
use super::{document, duration, gates, ranges, validate};

pub fn resolve(document: &Value, flags: &Flags, warnings: &mut Vec<String>) -> Result<Config> {
    let standalone = flags.path("kubeconfig").is_none().then(|| document::with_standalone_defaults(document, flags));
    let document = standalone.as_ref().unwrap_or(document);
    let mut values = Vec::with_capacity(FIELDS.len());
    for field in FIELDS {
        let value = value_of(field, document, flags, warnings).map_err(|cause| anyhow!("{}: {cause}", field.name()))?;
        if !field.ignored.is_empty() && value != field.default() && !is_zero(&value, &field.default()) {
            warnings.push(format!("{} has no effect: {}", field.name(), field.ignored));
        }
        values.push(value);
    }
    let mut config = Config::from_values(values).map_err(anyhow::Error::msg)?;

    if config.node_name.trim().is_empty() {
        config.node_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    }
    config.node_name = config.node_name.trim().to_lowercase();
    config.root_dir = std::path::absolute(&config.root_dir).context("--root-dir")?;
    config.cert_dir = std::path::absolute(&config.cert_dir).context("--cert-dir")?;
    if config.merge_default_eviction_settings {
        for (signal, threshold) in Config::default().eviction_hard {
            config.eviction_hard.entry(signal).or_insert(threshold);
        }
    }
    let unset = |path| is_zero(&document[path], &"0s".into());
    if unset("nodeStatusReportFrequency") && !unset("nodeStatusUpdateFrequency") {
        config.node_status_report_frequency = config.node_status_update_frequency;
    }
    let serial_unset = document["serializeImagePulls"].is_null() && flags.uses("serialize-image-pulls").is_none();
    if serial_unset && config.max_parallel_image_pulls.is_some_and(|pulls| pulls > 1) {
        config.serialize_image_pulls = false;
    }
    // Upstream takes these as "without a pause".
    for period in [&mut config.http_check_frequency, &mut config.node_status_update_frequency] {
        if period.is_zero() {
            *period = Duration::from_secs(1);
        }
    }
    ranges::check(&config)?;
    validate::validate(&config)?;
    warnings.extend(gates::warnings(&config.feature_gates));
    for (field, is_set, gate) in [
        ("qosReserved", !config.qos_reserved.is_empty(), "QOSReserved"),
        ("memoryThrottlingFactor", config.memory_throttling_factor != 0.9, "MemoryQoS"),
    ] {
        if is_set && !config.gate(gate) {
            warnings.push(format!("{field} has no effect: the feature gate {gate} is off"));
        }
    }
    Ok(config)
}

fn value_of(field: &Field, document: &Value, flags: &Flags, warnings: &mut Vec<String>) -> Result<Value, String> {
    let mut value = if field.path.is_empty() { Value::Null } else { document::get(document, field.path).clone() };
    let default = field.default();
    if value.is_null() || (is_zero(&value, &default) && !KEEPS_ZERO.contains(&field.path)) {
        value = default.clone();
    }
    if let Some(uses) = flags.uses(field.flag) {
        let mut given = (field.from_flag)(uses)?;
        if let ("featureGates", Some(given), Some(in_file)) = (field.path, given.as_object_mut(), value.as_object()) {
            for (gate, on) in in_file {
                given.entry(gate).or_insert(on.clone());
            }
        }
        value = given;
    }
    for dropped in drop_bad_addresses(field, &mut value) {
        warnings.push(format!("{}: {dropped} is not an IP address, and is ignored", field.name()));
    }
    (field.check)(&value)?;
    let as_duration = |value: &Value| value.as_str().filter(|text| *text != "0").and_then(duration::parse);
    Ok(match (as_duration(&default), as_duration(&value)) {
        (Some(_), Some(duration)) => json!(duration::format(duration)),
        _ => value,
    })
}

fn is_zero(value: &Value, default: &Value) -> bool {
    // "0" is no time in a duration's field, and the first CPU in another.
    let of_time = default.as_str().and_then(duration::parse).is_some();
    match value {
        Value::Null => true,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => {
            text.is_empty() || (of_time && duration::parse(text).is_some_and(|duration| duration.is_zero()))
        }
        _ => false,
    }
}
