//! Feature gates.

use std::collections::BTreeMap;

/// The gates that the node reads. All are beta, and on by default.
pub const GATES: [&str; 5] = [
    "ContainerCheckpoint",
    "GracefulNodeShutdown",
    "KubeletFineGrainedAuthz",
    "KubeletPSI",
    "RotateKubeletServerCertificate",
];

/// The gates that the node reads and that are alpha, and so off by default.
pub const ALPHA_GATES: [&str; 2] = ["MemoryQoS", "QOSReserved"];

pub fn enabled(set: &BTreeMap<String, bool>, name: &str) -> bool {
    if ALPHA_GATES.contains(&name) {
        return *set.get(name).or(set.get("AllAlpha")).unwrap_or(&false);
    }
    debug_assert!(GATES.contains(&name), "{name} is not listed");
    *set.get(name).or(set.get("AllBeta")).unwrap_or(&true)
}

pub fn warnings(set: &BTreeMap<String, bool>) -> impl Iterator<Item = String> {
    let read =
        |name: &str| name == "AllBeta" || name == "AllAlpha" || GATES.contains(&name) || ALPHA_GATES.contains(&name);
    set.keys()
        .filter(move |name| !read(name))
        .map(|name| format!("feature gate {name} has no effect: its feature cannot be switched here"))
}
