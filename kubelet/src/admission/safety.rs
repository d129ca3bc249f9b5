//! Refuses a pod whose isolation this node cannot give, or whose sysctls would reach past the pod.

use k8s_openapi::api::core::v1::Pod;

use super::{Refusal, RefusalReason};
use crate::config::Config;
use crate::node::Facts;
use crate::spec::{PodExt, app_armor, confines, sysctl_name};

const SAFE_SYSCTLS: [&str; 12] = [
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];

pub fn check(pod: &Pod, node: &Facts, config: &Config) -> Result<(), Refusal> {
    let unsupported =
        |what| Refusal::new(RefusalReason::PodFeatureUnsupported, format!("this node does not know {what}"));
    if let Some(field) = pod.unknown_fields().find(|field| confines(field)) {
        return Err(unsupported(format!("the field {field}, and does not run a pod less confined than it asks")));
    }
    let mut rules = pod.containers().flat_map(|container| container.restart_policy_rules.iter().flatten());
    if let Some(rule) = rules.find(|rule| !crate::spec::RESTART_ACTIONS.contains(&rule.action.as_str())) {
        return Err(unsupported(format!("the action {} in restartPolicyRules", rule.action)));
    }
    for sysctl in pod.security().sysctls.iter().flatten() {
        if let Some(why) = sysctl_fault(pod, &sysctl_name(&sysctl.name), config) {
            return Err(Refusal::new(
                RefusalReason::SysctlForbidden,
                format!("forbidden sysctl: {:?} {why}", sysctl.name),
            ));
        }
    }
    let confined = |container| app_armor(pod, container).is_some_and(|profile| profile.type_ != "Unconfined");
    let enabled = || std::fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|flag| flag.starts_with(b"Y"));
    if pod.containers().any(confined) && !enabled() {
        return Err(Refusal::new(
            RefusalReason::AppArmor,
            "Cannot enforce AppArmor: AppArmor is not enabled on the host",
        ));
    }
    if pod.security().supplemental_groups_policy.as_deref() == Some("Strict") && !node.supplemental_groups_policy {
        let message = "SupplementalGroupsPolicy=Strict is not supported in this node";
        return Err(Refusal::new(RefusalReason::SupplementalGroupsPolicyNotSupported, message));
    }
    Ok(())
}

fn sysctl_fault(pod: &Pod, name: &str, config: &Config) -> Option<&'static str> {
    let allowed = config
        .allowed_unsafe_sysctls
        .iter()
        .map(|pattern| sysctl_name(pattern))
        .any(|pattern| pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix)));
    let of_ipc = ["kernel.shm", "kernel.msg", "kernel.sem", "fs.mqueue."].iter().any(|prefix| name.starts_with(prefix));
    let of_network = name.starts_with("net.");
    if !(allowed || SAFE_SYSCTLS.contains(&name)) || !(of_ipc || of_network) {
        Some("not allowlisted")
    } else if of_network && pod.on_host_network() {
        Some("not allowed with host net enabled")
    } else if of_ipc && pod.spec().host_ipc == Some(true) {
        Some("not allowed with host ipc enabled")
    } else {
        None
    }
}
