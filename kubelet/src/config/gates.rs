//! Feature gates.

use std::collections::BTreeMap;

/// The gates that the node reads. All are beta, and on by default.
pub const GATES: [&str; 4] =
    ["GracefulNodeShutdown", "KubeletFineGrainedAuthz", "KubeletPSI", "RotateKubeletServerCertificate"];

pub fn enabled(set: &BTreeMap<String, bool>, name: &str) -> bool {
    debug_assert!(GATES.contains(&name), "{name} is not listed");
    *set.get(name).or(set.get("AllBeta")).unwrap_or(&true)
}

pub fn warnings(set: &BTreeMap<String, bool>) -> impl Iterator<Item = String> {
    let read = |name: &str| name == "AllBeta" || GATES.contains(&name);
    set.keys()
        .filter(move |name| !read(name))
        .map(|name| format!("feature gate {name} has no effect: its feature cannot be switched here"))
}
