//! Whether a pod may run here, and whether it may grow. These are pure functions of the pod and the node.

mod fit;
mod placement;
mod preemption;
mod refusal;
mod safety;

use coracle_base::id::PodUid;
use k8s_openapi::api::core::v1::Pod;

use crate::config::Config;
use crate::node::Facts;
use crate::resources::{self, Qos};
use crate::spec::PodExt;
pub use fit::{PendingResize, Reservation, resize};
pub use placement::matches as term_matches;
pub use refusal::{Refusal, RefusalReason};

/// Admits the pod beside `others`. Returns the UIDs of those that must make room for it.
pub fn admit(pod: &Pod, others: &[&Reservation], node: &Facts, config: &Config) -> Result<Vec<PodUid>, Refusal> {
    if node.shutting_down {
        return Err(Refusal::new(RefusalReason::NodeShutdown, "Pod was rejected as the node is shutting down."));
    }
    check_pressure(pod, node)?;
    safety::check(pod, node, config)?;
    placement::check(pod, node)?;
    let reservation = Reservation::of(pod);
    if let Some((port, holder)) = others.iter().find_map(|other| Some((other.shared_port(&reservation)?, other))) {
        // A cluster's pod gets upstream's words, which tell one tenant nothing of another.
        let message = match pod.is_static() {
            true => &format!("host port {port} is taken by pod {}", holder.title),
            false => "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports",
        };
        return Err(Refusal::new(RefusalReason::NodePorts, message));
    }
    let shortages = fit::shortages(&reservation, others, node);
    match shortages.first() {
        None => Ok(Vec::new()),
        Some(first) => (reservation.critical.then(|| preemption::victims(&reservation, others, &shortages)).flatten())
            .ok_or_else(|| Refusal::new(RefusalReason::OutOf(first.name.clone()), first.to_string())),
    }
}

/// Whether the pod's selector, affinity and system allow this node, as a DaemonSet asks before it makes one.
pub fn is_for_node(pod: &Pod, node: &Facts) -> bool {
    placement::check(pod, node).is_ok()
}

fn check_pressure(pod: &Pod, node: &Facts) -> Result<(), Refusal> {
    let pressure = &node.pressure;
    let all = [(pressure.memory, "MemoryPressure"), (pressure.disk, "DiskPressure"), (pressure.pids, "PIDPressure")];
    let present: Vec<_> = all.iter().filter(|(on, _)| *on).map(|(_, name)| *name).collect();
    let tolerates_memory = || Qos::of(pod) != Qos::BestEffort || placement::tolerates_memory_pressure(pod);
    if present.is_empty() || resources::is_critical(pod) || (present == ["MemoryPressure"] && tolerates_memory()) {
        return Ok(());
    }
    Err(Refusal::new(RefusalReason::Evicted, format!("The node had condition: [{}]. ", present.join(" "))))
}

#[cfg(test)]
mod tests {
    use coracle_base::quantity::Amount;

    use super::*;
    use crate::spec::pod;

    fn node() -> Facts {
        let amounts = [("cpu", 4), ("memory", 1 << 30), ("pods", 4)];
        let mut node = Facts { name: "edge".into(), ..Facts::default() };
        node.allocatable = amounts.map(|(name, amount)| (name.to_owned(), Amount::from_whole(amount))).into();
        node.labels = [("cores".into(), "4".into()), ("site".into(), "north".into())].into();
        node
    }

    fn outcome(spec: &str, others: &[Reservation], node: &Facts) -> String {
        let mut config = Config::default();
        config.allowed_unsafe_sysctls = vec!["net.core.*".into()];
        admit(&pod(spec), &others.iter().collect::<Vec<_>>(), node, &config).map_or_else(
            |no| no.reason.to_string(),
            |uids| uids.iter().map(PodUid::as_str).collect::<Vec<_>>().join(" "),
        )
    }

    fn running(uid: &str, spec: &str) -> Reservation {
        let mut pod = pod(spec);
        pod.metadata.uid = Some(uid.into());
        Reservation::of(&pod)
    }

    #[test]
    fn each_refusal_has_upstreams_reason() {
        let term = |term: &str| {
            format!(
                "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{term}]}}}}}}"
            )
        };
        let sysctl = |name: &str| format!("securityContext: {{sysctls: [{{name: {name}, value: '1'}}]}}");
        let port =
            |more: &str| format!("containers: [{{name: a, ports: [{{containerPort: 1, hostPort: 80, {more}}}]}}]");
        let others = [running("old", &port("hostIP: 10.0.0.1"))];
        for (spec, want) in [
            ("containers: [{name: a, resources: {requests: {cpu: 5}}}]".to_owned(), "OutOfcpu"),
            ("containers: [{name: a, resources: {requests: {x.test/unknown: 5}}}]".to_owned(), ""),
            ("nodeSelector: {site: south}".to_owned(), "NodeAffinity"),
            ("containers: [{name: a, restartPolicyRules: [{action: Later}]}]".to_owned(), "PodFeatureUnsupported"),
            ("os: {name: windows}".to_owned(), "PodOSNotSupported"),
            (
                term(
                    "{matchExpressions: [{key: cores, operator: Gt, values: ['3']}, {key: gpu, operator: DoesNotExist}]}",
                ),
                "",
            ),
            (term("{matchFields: [{key: metadata.name, operator: In, values: [other]}]}, {}"), "NodeAffinity"),
            (sysctl("net/ipv4/tcp_syncookies"), ""),
            (sysctl("net.core.somaxconn"), ""),
            (sysctl("net.core.somaxconn") + ", hostNetwork: true", "SysctlForbidden"),
            (sysctl("kernel.msgmax"), "SysctlForbidden"),
            (port(""), "NodePorts"),
            (port("hostIP: 10.0.0.2"), ""),
            (port("protocol: UDP"), ""),
        ] {
            assert_eq!(outcome(&spec, &others, &node()), want, "{spec}");
        }
    }

    #[test]
    fn only_a_no_execute_taint_keeps_a_pod_out() {
        let mut node = node();
        let taint = |effect| serde_json::json!({"key": "zone", "value": "red", "effect": effect});
        node.taints = serde_json::from_value(serde_json::json!([taint("NoSchedule"), taint("NoExecute")])).unwrap();
        assert_eq!(outcome("containers: []", &[], &node), "TaintToleration");
        assert_eq!(outcome("tolerations: [{key: zone, value: blue}]", &[], &node), "TaintToleration");
        assert_eq!(outcome("tolerations: [{key: zone, value: red, effect: NoExecute}]", &[], &node), "");
        assert_eq!(outcome("tolerations: [{operator: Exists}]", &[], &node), "");
    }

    #[test]
    fn memory_pressure_refuses_only_best_effort_pods() {
        let mut node = node();
        node.pressure.memory = true;
        let burstable = "containers: [{name: a, resources: {requests: {cpu: 1}}}]";
        assert_eq!(outcome("containers: [{name: a}]", &[], &node), "Evicted");
        assert_eq!(outcome(burstable, &[], &node), "");
        node.pressure.disk = true;
        assert_eq!(outcome(burstable, &[], &node), "Evicted");
        assert_eq!(outcome("priority: 2000000000", &[], &node), "");
    }

    #[test]
    fn a_critical_pod_preempts_no_more_than_it_must() {
        let asks = |cpu: &str, more: &str| {
            format!("containers: [{{name: a, resources: {{requests: {{cpu: {cpu}}}}}}}], {more}")
        };
        let critical = "priority: 2000000000";
        let others = [
            running("small", &asks("1", "")),
            running("large", &asks("2", "")),
            running("vital", &asks("1", critical)),
        ];
        for (cpu, want) in [("1", "small"), ("2", "large"), ("3", "large small"), ("4", "OutOfcpu")] {
            assert_eq!(outcome(&asks(cpu, critical), &others, &node()), want);
        }
    }
}
