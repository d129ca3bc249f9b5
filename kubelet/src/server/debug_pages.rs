//! `/flagz` and `/statusz`: text for people, with no promise of its form.

use std::time::Instant;

use jiff::Timestamp;

use crate::config::{Config, KUBELET_VERSION};

const WARNING: &str = "Warning: This page is for people, and its form may change.";
const PATHS: &str = "/configz /flagz /healthz /metrics /pods /stats/summary";

pub fn flags(config: &Config) -> String {
    format!("kubelet flagz\n{WARNING}\n\n{}", config.to_flags())
}

pub fn status(started: Instant) -> String {
    let up = started.elapsed();
    let since = Timestamp::now().saturating_sub(up).unwrap_or_default();
    let seconds = up.as_secs();
    format!(
        "kubelet statusz\n{WARNING}\n\nStarted: {since:.0}\nUp: {} hr {:02} min {:02} sec\nBinary version: {KUBELET_VERSION}\nPaths: {PATHS}\n",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )
}
