//! A pod's status, as a pure function of its spec and what its worker has seen.

mod conditions;
mod containers;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::Instant;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{HostIP, Pod, PodIP, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::observed::Observed;
use crate::admission::{PendingResize, Refusal};
use crate::pod_table::Termination;
use crate::resources::Qos;
use crate::spec::{PodExt, Role, StatusExt};
pub use conditions::OWN_CONDITIONS;

pub struct Inputs<'a> {
    pub pod: &'a Pod,
    pub seen: &'a Observed,
    /// The last status, whose times are kept.
    pub previous: &'a PodStatus,
    /// The API server's, which has the readiness gates and remembers when a static pod began.
    pub published: Option<&'a PodStatus>,
    pub ending: Option<&'a Termination>,
    pub pending_resize: Option<&'a PendingResize>,
    pub host_ips: &'a [IpAddr],
    pub runtime_name: &'a str,
    pub now: Instant,
    pub clock: Timestamp,
}

pub fn status(inputs: &Inputs) -> PodStatus {
    let Inputs { pod, seen, previous, ending, .. } = *inputs;
    if previous.is_terminal() {
        return previous.clone();
    }
    let members = pod.members();
    let mains = || members.iter().filter(|member| member.role == Role::Main);
    let phase = if seen.has_stopped() {
        let all_well =
            mains().all(|main| seen.latest(main.name()).is_some_and(|run| run.succeeded() && run.round == seen.round));
        if all_well && ending.is_none() { "Succeeded" } else { "Failed" }
    } else if previous.phase.as_deref() == Some("Running")
        || mains().all(|main| containers::shown_runs(main, seen).next().is_some())
    {
        "Running"
    } else {
        "Pending"
    };
    let listed = |roles: &[Role]| {
        let members_of_list = members.iter().filter(|member| roles.contains(&member.role));
        let mut list: Vec<_> = members_of_list.map(|member| containers::status(inputs, &members, member)).collect();
        // Only init containers are listed in the spec's order.
        if !roles.contains(&Role::Init) {
            list.sort_by(|a, b| a.name.cmp(&b.name));
        }
        (!list.is_empty()).then_some(list)
    };
    let host_ips: Vec<_> = inputs.host_ips.iter().map(IpAddr::to_string).collect();
    let pod_ips = if pod.on_host_network() { &host_ips } else { &seen.ips };
    let ending = ending.filter(|_| seen.has_stopped());
    let mut status = PodStatus {
        phase: Some(phase.to_owned()),
        reason: ending.map(|ending| ending.reason.clone()),
        message: ending.map(|ending| ending.message.clone()),
        host_ip: host_ips.first().cloned(),
        host_ips: host_ips.first().map(|_| host_ips.iter().map(|ip| HostIP { ip: ip.clone() }).collect()),
        pod_ip: pod_ips.first().cloned(),
        pod_ips: pod_ips.first().map(|_| pod_ips.iter().map(|ip| PodIP { ip: ip.clone() }).collect()),
        init_container_statuses: listed(&[Role::Init, Role::Sidecar]),
        container_statuses: listed(&[Role::Main]),
        ephemeral_container_statuses: listed(&[Role::Ephemeral]),
        ..basics(pod, previous, inputs.clock)
    };
    status.start_time = inputs.published.and_then(|published| published.start_time.clone()).or(status.start_time);
    status.conditions = Some(conditions::conditions(inputs, &members, &status));
    status
}

/// The status of a pod that was not admitted.
pub fn refused(pod: &Pod, previous: &PodStatus, refusal: &Refusal, clock: Timestamp) -> PodStatus {
    PodStatus {
        phase: Some("Failed".to_owned()),
        reason: Some(refusal.reason.to_string()),
        message: Some(format!("Pod was rejected: {}", refusal.message)),
        ..basics(pod, previous, clock)
    }
}

fn basics(pod: &Pod, previous: &PodStatus, clock: Timestamp) -> PodStatus {
    PodStatus {
        start_time: previous.start_time.clone().or(Some(whole_seconds(clock))),
        qos_class: previous.qos_class.clone().or_else(|| Some(Qos::of(pod).name().to_owned())),
        observed_generation: pod.metadata.generation,
        ..PodStatus::default()
    }
}

/// The API server keeps whole seconds.
fn whole_seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}
