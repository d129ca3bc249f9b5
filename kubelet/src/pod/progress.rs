//! How far a pod has come, and which of its containers are to run. The plan and the status both go by this.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Pod};

use super::observed::{Observed, Run, StopReason};
use crate::resources;
use crate::spec::{Member, PodExt, RestartPolicy, Role};

/// Stands for the parts of a container's spec that can change only by a restart.
pub fn hash(container: &Container) -> String {
    let mut text = format!("{}\n{}", container.name, container.image.as_deref().unwrap_or_default());
    for policy in container.resize_policy.iter().flatten().filter(|policy| policy.restart_policy == "RestartContainer")
    {
        let of = &container.resources;
        let name = &policy.resource_name;
        text += &format!("\n{name} {} {}", resources::request(of, name).milli(), resources::limit(of, name).milli());
    }
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, text.as_bytes()).as_ref()[..8])
}

pub fn is_outdated(member: &Member, run: &Run) -> bool {
    !run.hash.is_empty() && run.hash != hash(&member.container)
}

/// Whether the container runs and is past its postStart hook and its startup probe.
pub fn has_started(member: &Member, run: &Run, seen: &Observed) -> bool {
    run.is_running()
        && !seen.is_starting(member.name())
        && (member.container.startup_probe.is_none() || run.startup_passed)
}

/// Whether a run that has exited is to be followed by another.
pub fn runs_again(pod: &Pod, member: &Member, run: &Run, seen: &Observed) -> bool {
    let policy = pod.restart_policy();
    let why = run.stopping.as_ref().map(|stopping| stopping.why);
    let cut_short = matches!(why, Some(StopReason::Liveness | StopReason::Startup | StopReason::SandboxLost));
    match member.role {
        _ if seen.end.is_some() || run.exit().is_none() => false,
        Role::Ephemeral => false,
        Role::Sidecar => true,
        Role::Init => policy != RestartPolicy::Never && !(run.succeeded() && in_sandbox(run, seen)),
        Role::Main if why == Some(StopReason::SpecChanged) => true,
        Role::Main => match policy {
            RestartPolicy::Always => true,
            RestartPolicy::OnFailure => !run.succeeded() || cut_short,
            RestartPolicy::Never => false,
        },
    }
}

/// Whether the run belongs to the newest sandbox.
fn in_sandbox(run: &Run, seen: &Observed) -> bool {
    seen.sandboxes.first().is_some_and(|sandbox| sandbox.id == run.sandbox)
}

/// How many of the init containers are behind the pod, in its newest sandbox.
pub fn inits_passed(members: &[Member], seen: &Observed) -> usize {
    let inits = members.iter().take_while(|member| matches!(member.role, Role::Init | Role::Sidecar)).count();
    let current = |member: &Member| seen.latest(member.name()).filter(|run| in_sandbox(run, seen));
    let Some((at, member, run)) = (members.iter().enumerate().rev())
        .filter(|(_, member)| member.role != Role::Ephemeral)
        .find_map(|(at, member)| Some((at, member, current(member)?)))
    else {
        return 0;
    };
    match member.role {
        Role::Init => at + usize::from(run.succeeded()),
        Role::Sidecar => at + usize::from(has_started(member, run, seen)),
        Role::Main | Role::Ephemeral => inits,
    }
}

/// Whether the pod has done all that it ever will.
pub fn is_finished(pod: &Pod, members: &[Member], seen: &Observed) -> bool {
    let over = |member: &Member| {
        seen.latest(member.name()).filter(|run| run.exit().is_some() && !runs_again(pod, member, run, seen))
    };
    let of = |role| members.iter().filter(move |member| member.role == role);
    // A new sandbox would mean running containers a second time.
    let stranded = seen.sandbox().is_none() && members.iter().any(|member| seen.latest(member.name()).is_some());
    of(Role::Main).all(|main| over(main).is_some())
        || (pod.restart_policy() == RestartPolicy::Never
            && (stranded || of(Role::Init).filter_map(over).any(|run| !run.succeeded())))
}

/// The back-off between this run's exit and the next run. A new image gets a fresh chance.
pub fn wait(member: &Member, run: &Run, seen: &Observed) -> Duration {
    let blameless = is_outdated(member, run) || (member.role == Role::Init && run.succeeded());
    run.exit().filter(|_| !blameless).map_or(Duration::ZERO, |exit| seen.wait_after(&run.name, exit))
}
