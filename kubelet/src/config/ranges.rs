//! The values that each setting may have by itself, where its type allows more.

use std::time::Duration;

use anyhow::{Result, ensure};
use coracle_base::quantity::Amount;
use serde_json::Value;

use super::duration;
use super::table::Config;
use super::value::{Threshold, parse_bool};

const CPU_MANAGER_OPTIONS: [&str; 6] = [
    "align-by-socket",
    "distribute-cpus-across-cores",
    "distribute-cpus-across-numa",
    "full-pcpus-only",
    "prefer-align-cpus-by-uncorecache",
    "strict-cpu-reservation",
];

/// The names that Go knows, by their beginnings and their ends.
const CIPHER_SUITES: [(&str, &[&str]); 4] = [
    ("TLS_", &["AES_128_GCM_SHA256", "AES_256_GCM_SHA384", "CHACHA20_POLY1305_SHA256"]),
    ("TLS_RSA_WITH_", &["3DES_EDE_CBC_SHA"]),
    ("TLS_ECDHE_RSA_WITH_", &["3DES_EDE_CBC_SHA", "CHACHA20_POLY1305", "CHACHA20_POLY1305_SHA256"]),
    ("TLS_ECDHE_ECDSA_WITH_", &["CHACHA20_POLY1305", "CHACHA20_POLY1305_SHA256"]),
];
/// The ends that go with every key exchange.
const COMMON_CIPHERS: [&str; 6] = [
    "AES_128_CBC_SHA",
    "AES_128_CBC_SHA256",
    "AES_128_GCM_SHA256",
    "AES_256_CBC_SHA",
    "AES_256_GCM_SHA384",
    "RC4_128_SHA",
];

pub fn check(config: &Config) -> Result<()> {
    numbers(config)?;
    durations(config)?;
    amounts(config)?;
    names(config)
}

fn numbers(config: &Config) -> Result<()> {
    let most = i64::from(i32::MAX);
    for (field, least, most) in [
        ("containerLogMaxFiles", 2, most),
        ("containerLogMaxWorkers", 1, most),
        ("eventBurst", 0, most),
        ("eventRecordQPS", 0, most),
        ("imageGCHighThresholdPercent", 0, 100),
        ("iptablesDropBit", 0, 31),
        ("iptablesMasqueradeBit", 0, 31),
        ("kubeAPIBurst", 0, most),
        ("kubeAPIQPS", 0, most),
        ("maxParallelImagePulls", 1, most),
        ("maxPods", 0, most),
        ("nodeLeaseDurationSeconds", 1, most),
        ("nodeStatusMaxImages", -1, most),
        ("oomScoreAdj", -1000, 1000),
        ("podsPerCore", 0, most),
        ("port", 1, 65535),
        ("registryBurst", 0, most),
        ("registryPullQPS", 0, most),
    ] {
        let is_within = config.given(field).as_f64().is_none_or(|number| (least..=most).contains(&(number as i64)));
        ensure!(is_within, "{field}: it must be from {least} to {most}");
    }
    let high = config.image_gc_high_threshold_percent;
    let low = config.image_gc_low_threshold_percent;
    ensure!(low < high, "imageGCLowThresholdPercent: {low} is not below imageGCHighThresholdPercent, {high}");
    ensure!(
        config.ids_per_pod > 0 && config.ids_per_pod.is_multiple_of(65536),
        "userNamespaces.idsPerPod: it must be a multiple of 65536"
    );
    ensure!(
        config.memory_throttling_factor > 0.0 && config.memory_throttling_factor <= 1.0,
        "memoryThrottlingFactor: it must be more than 0, and at most 1"
    );
    Ok(())
}

fn is_negative(value: &Value) -> bool {
    value.as_str().and_then(duration::parse_signed).is_some_and(|(_, is_negative)| is_negative)
}

fn durations(config: &Config) -> Result<()> {
    for (field, period) in [
        ("syncFrequency", config.sync_frequency),
        ("fileCheckFrequency", config.file_check_frequency),
        ("runtimeRequestTimeout", config.runtime_request_timeout),
    ] {
        ensure!(!period.is_zero(), "{field}: it must be more than 0s");
    }
    for (field, period) in [
        ("shutdownGracePeriod", config.shutdown_grace_period),
        ("shutdownGracePeriodCriticalPods", config.shutdown_grace_period_critical_pods),
    ] {
        let is_valid = !is_negative(config.given(field)) && (period.is_zero() || period.as_secs() >= 1);
        ensure!(is_valid, "{field}: it must be 0s, or at least 1s");
    }
    let longest = config.image_maximum_gc_age;
    ensure!(
        !is_negative(config.given("imageMaximumGCAge")) && (longest.is_zero() || longest > config.image_minimum_gc_age),
        "imageMaximumGCAge: it must be 0s, or more than imageMinimumGCAge"
    );
    for (signal, period) in config.given("evictionSoftGracePeriod").as_object().into_iter().flatten() {
        ensure!(!is_negative(period), "evictionSoftGracePeriod: {signal} must not be negative");
    }
    ensure!(
        config.container_log_monitor_interval.as_secs() >= 3,
        "containerLogMonitorInterval: it must be at least 3s"
    );
    ensure!(
        config.max_container_restart_period.is_none_or(|period| (1000..=300_000).contains(&period.as_millis())),
        "crashLoopBackOff.maxContainerRestartPeriod: it must be from 1s to 5m"
    );
    ensure!(
        (Duration::from_millis(1)..=Duration::from_secs(1)).contains(&config.cpu_cfs_quota_period),
        "cpuCFSQuotaPeriod: it must be from 1ms to 1s"
    );
    Ok(())
}

pub fn percentage(text: &str) -> Option<i64> {
    text.strip_suffix('%')?.parse().ok().filter(|percent| (0..=100).contains(percent))
}

fn amounts(config: &Config) -> Result<()> {
    for (resource, share) in &config.qos_reserved {
        ensure!(resource == "memory", "qosReserved: cannot reserve {resource:?}, only memory");
        ensure!(percentage(share).is_some(), "qosReserved: {share:?} is not a whole percentage from 0% to 100%");
    }
    for (field, reserved) in [("kubeReserved", &config.kube_reserved), ("systemReserved", &config.system_reserved)] {
        for (resource, amount) in reserved {
            ensure!(*amount >= Amount::ZERO, "{field}: {resource} must not be negative");
        }
    }
    for (field, thresholds) in [("evictionHard", &config.eviction_hard), ("evictionSoft", &config.eviction_soft)] {
        for (signal, threshold) in thresholds {
            ensure!(
                *threshold != Threshold::Amount(Amount::ZERO),
                "{field}: {signal} must be more than 0; 0% turns it off"
            );
        }
    }
    for (signal, threshold) in &config.eviction_minimum_reclaim {
        ensure!(*threshold != Threshold::Percent(0.0), "evictionMinimumReclaim: {signal} must be more than 0%");
    }
    Ok(())
}

/// A label's value, or the last part of its key.
fn is_label_text(text: &str) -> bool {
    let is_inner = |letter: char| "-_.".contains(letter);
    text.len() <= 63
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || is_inner(letter))
        && !text.starts_with(is_inner)
        && !text.ends_with(is_inner)
}

fn is_label_key(key: &str) -> bool {
    let is_domain_part = |part: &str| {
        part.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
            && !part.is_empty()
            && !part.starts_with('-')
            && !part.ends_with('-')
    };
    let (domain, name) = key.split_once('/').map_or((None, key), |(domain, name)| (Some(domain), name));
    !name.is_empty()
        && is_label_text(name)
        && domain.is_none_or(|domain| domain.len() <= 253 && domain.split('.').all(is_domain_part))
}

fn is_cipher_suite(name: &str) -> bool {
    CIPHER_SUITES.iter().any(|(start, ends)| {
        name.strip_prefix(start)
            .is_some_and(|end| ends.contains(&end) || start.ends_with("_WITH_") && COMMON_CIPHERS.contains(&end))
    })
}

fn names(config: &Config) -> Result<()> {
    let labels = config.node_labels.iter().map(|(key, value)| ("--node-labels", key, value.as_str()));
    let taints = config.register_with_taints.iter();
    let taints = taints.map(|taint| ("registerWithTaints", &taint.key, taint.value.as_deref().unwrap_or_default()));
    for (field, key, value) in labels.chain(taints) {
        ensure!(is_label_key(key), "{field}: {key:?} is not a key such as example.com/name");
        ensure!(is_label_text(value), "{field}: {value:?} is not a value of up to 63 letters, digits and inner -_.");
    }
    for (option, value) in &config.cpu_manager_policy_options {
        let known = CPU_MANAGER_OPTIONS.join(", ");
        ensure!(
            CPU_MANAGER_OPTIONS.contains(&option.as_str()),
            "cpuManagerPolicyOptions: {option:?} is none of {known}"
        );
        ensure!(parse_bool(value).is_some(), "cpuManagerPolicyOptions: {option} is neither true nor false");
    }
    for suite in &config.tls_cipher_suites {
        ensure!(is_cipher_suite(suite), "tlsCipherSuites: {suite:?} is not the name of a cipher suite");
    }
    ensure!(
        config
            .tls_min_version
            .as_deref()
            .is_none_or(|name| matches!(name.strip_prefix("VersionTLS1"), Some("0" | "1" | "2" | "3"))),
        "tlsMinVersion: expected VersionTLS12 or VersionTLS13"
    );
    ensure!(
        matches!(config.given("showHiddenMetricsForVersion").as_str(), None | Some("" | "1.33")),
        "showHiddenMetricsForVersion: it must be the previous release, 1.33"
    );
    ensure!(config.pod_logs_dir.as_os_str().is_ascii(), "podLogsDir: it must be ASCII");
    Ok(())
}
