//! Feature gates.

use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Alpha,
    Beta,
}

/// The gates that the node reads, with upstream's stage and default.
pub const GATES: &[(&str, Stage, bool)] = &[
    ("ContainerRestartRules", Stage::Alpha, false),
    ("ContainerStopSignals", Stage::Alpha, false),
    ("EnvFiles", Stage::Alpha, false),
    ("GracefulNodeShutdown", Stage::Beta, true),
    ("HostnameOverride", Stage::Alpha, false),
    ("ImageVolume", Stage::Beta, false),
    ("InPlacePodVerticalScaling", Stage::Beta, true),
    ("KubeletCrashLoopBackOffMax", Stage::Alpha, false),
    ("KubeletFineGrainedAuthz", Stage::Beta, true),
    ("KubeletPSI", Stage::Beta, true),
    ("PodLevelResources", Stage::Beta, true),
    ("ReduceDefaultCrashLoopBackOffDecay", Stage::Alpha, false),
    ("RotateKubeletServerCertificate", Stage::Beta, true),
    ("UserNamespacesSupport", Stage::Beta, true),
];

pub fn enabled(set: &BTreeMap<String, bool>, name: &str) -> bool {
    let known = GATES.iter().find(|(gate, ..)| *gate == name);
    let by_default = || {
        let (_, stage, default) = known?;
        Some(*set.get(if *stage == Stage::Alpha { "AllAlpha" } else { "AllBeta" }).unwrap_or(default))
    };
    set.get(name).copied().or_else(by_default).unwrap_or(false)
}

pub fn warnings(set: &BTreeMap<String, bool>) -> impl Iterator<Item = String> {
    let read = |name: &str| ["AllAlpha", "AllBeta"].contains(&name) || GATES.iter().any(|(gate, ..)| *gate == name);
    set.keys().filter(move |name| !read(name)).map(|name| format!("feature gate {name} has no effect"))
}
