//! The conditions that the node keeps on a pod.

use k8s_openapi::api::core::v1::{PodCondition, PodStatus};

use super::{Inputs, whole_seconds};
use crate::pod::observed::StepKey;
use crate::pod::progress;
use crate::spec::{Member, PodExt, RESTART_ALL, Role, StatusExt};

/// The conditions that only the node writes. It may add `DisruptionTarget`, which others write too.
pub const OWN_CONDITIONS: [&str; 8] = [
    "PodReadyToStartContainers",
    "Initialized",
    "Ready",
    "ContainersReady",
    "PodScheduled",
    "PodResizePending",
    "PodResizeInProgress",
    "AllContainersRestarting",
];

#[derive(Clone)]
struct Finding {
    holds: bool,
    reason: &'static str,
    message: String,
}

fn finding(holds: bool, reason: &'static str, message: impl Into<String>) -> Finding {
    Finding { holds, reason, message: message.into() }
}

pub fn conditions(inputs: &Inputs, members: &[Member], status: &PodStatus) -> Vec<PodCondition> {
    let seen = inputs.seen;
    let containers_ready = containers_ready(members, status);
    let ready = if containers_ready.holds { gates(inputs) } else { containers_ready.clone() };
    let all = [
        (
            "PodResizePending",
            inputs.pending_resize.map(|resize| finding(true, resize.reason(), resize.message.clone())),
        ),
        ("PodResizeInProgress", resizing(inputs, status)),
        ("PodReadyToStartContainers", Some(finding(seen.sandbox().is_some() && !status.is_terminal(), "", ""))),
        ("Initialized", Some(initialized(inputs, members, status))),
        ("Ready", Some(ready)),
        ("ContainersReady", Some(containers_ready)),
        ("AllContainersRestarting", all_restarting(inputs, members, status)),
        ("PodScheduled", Some(finding(true, "", ""))),
        (
            "DisruptionTarget",
            (inputs.ending.filter(|ending| ending.disruption && status.is_terminal()))
                .map(|ending| finding(true, "TerminationByKubelet", ending.message.clone())),
        ),
    ];
    let stamped = |(kind, finding): (&str, Option<Finding>)| {
        let Finding { holds, reason, message } = finding?;
        let value = if holds { "True" } else { "False" };
        let before = inputs.previous.conditions.iter().flatten().find(|old| old.type_ == kind && old.status == value);
        Some(PodCondition {
            type_: kind.to_owned(),
            status: value.to_owned(),
            reason: Some(reason.to_owned()).filter(|reason| !reason.is_empty()),
            message: Some(message).filter(|message| !message.is_empty()),
            last_transition_time: (before.and_then(|before| before.last_transition_time.clone()))
                .or(Some(whole_seconds(inputs.clock))),
            observed_generation: inputs.pod.metadata.generation,
            last_probe_time: None,
        })
    };
    all.into_iter().filter_map(stamped).collect()
}

fn initialized(inputs: &Inputs, members: &[Member], status: &PodStatus) -> Finding {
    let seen = inputs.seen;
    let begun = members.iter().any(|member| member.role == Role::Main && seen.latest(member.name()).is_some());
    let left = members.iter().skip(progress::inits_passed(members, seen));
    let left: Vec<_> =
        left.filter(|member| matches!(member.role, Role::Init | Role::Sidecar)).map(Member::name).collect();
    let was = inputs.previous.conditions.iter().flatten().any(|of| of.type_ == "Initialized" && of.status == "True");
    if begun || left.is_empty() || was && seen.round > 0 {
        finding(true, if status.phase.as_deref() == Some("Succeeded") { "PodCompleted" } else { "" }, "")
    } else {
        finding(false, "ContainersNotInitialized", format!("containers with incomplete status: [{}]", left.join(" ")))
    }
}

fn containers_ready(members: &[Member], status: &PodStatus) -> Finding {
    let lasting = members.iter().filter(|member| matches!(member.role, Role::Sidecar | Role::Main)).map(Member::name);
    let unready: Vec<_> = lasting.filter(|name| !status.containers().any(|of| of.name == *name && of.ready)).collect();
    match status.phase.as_deref() {
        Some("Succeeded") => finding(false, "PodCompleted", ""),
        Some("Failed") => finding(false, "PodFailed", ""),
        _ if unready.is_empty() => finding(true, "", ""),
        _ => finding(false, "ContainersNotReady", format!("containers with unready status: [{}]", unready.join(" "))),
    }
}

fn all_restarting(inputs: &Inputs, members: &[Member], status: &PodStatus) -> Option<Finding> {
    let mut rules = members.iter().flat_map(|member| member.container.restart_policy_rules.iter().flatten());
    rules.any(|rule| rule.action == RESTART_ALL).then(|| match status.phase.as_deref() {
        Some("Succeeded") => finding(false, "PodCompleted", ""),
        Some("Failed") => finding(false, "PodFailed", ""),
        _ if progress::earlier_round_runs(members, inputs.seen) || progress::is_round_empty(members, inputs.seen) => {
            finding(true, "RestartAllContainersStarted", "container exited with restart policy rule")
        }
        _ => finding(false, "", ""),
    })
}

fn gates(inputs: &Inputs) -> Finding {
    let gates = inputs.pod.spec().readiness_gates.iter().flatten().map(|gate| &gate.condition_type);
    let published = inputs.published.and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    let shut = gates.filter_map(|gate| match published.iter().find(|condition| condition.type_ == *gate) {
        Some(condition) if condition.status == "True" => None,
        Some(condition) => {
            Some(format!("the status of pod readiness gate {gate:?} is not \"True\", but {}", condition.status))
        }
        None => Some(format!("corresponding condition of pod readiness gate {gate:?} does not exist.")),
    });
    let message = shut.collect::<Vec<_>>().join(", ");
    finding(message.is_empty(), if message.is_empty() { "" } else { "ReadinessGatesNotReady" }, message)
}

fn resizing(inputs: &Inputs, status: &PodStatus) -> Option<Finding> {
    let behind = status.containers().any(|container| {
        let granted = inputs.pod.containers().find(|granted| granted.name == container.name);
        let sizes = granted.and_then(|granted| granted.resources.as_ref()).zip(container.resources.as_ref());
        sizes.is_some_and(|(granted, applied)| {
            (&granted.requests, &granted.limits) != (&applied.requests, &applied.limits)
        })
    });
    let behind = behind || inputs.seen.pod_resize_due && inputs.pod.spec().resources.is_some();
    behind.then(|| match inputs.seen.failed_steps.get(&StepKey::Resize) {
        Some(failed_step) => finding(true, "Error", failed_step.message.clone()),
        None => finding(true, "", ""),
    })
}
