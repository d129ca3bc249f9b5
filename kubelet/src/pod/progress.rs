//! How far a pod has come, and which of its containers are to run. The plan and the status both go by this.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Pod};

use super::observed::{Exit, Observed, Run, StopReason};
use super::restart_policy::{outlives_its_sandbox, restarts, restarts_all};
use crate::resources;
use crate::spec::{Member, Role};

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

/// Whether a rule has started the pod over since this run was created. Ephemeral containers are spared.
pub fn is_superseded(member: &Member, run: &Run, seen: &Observed) -> bool {
    run.round < seen.round && member.role != Role::Ephemeral
}

fn asks_restart_of_all(member: &Member, run: &Run) -> bool {
    run.exit().is_some_and(|exit| restarts_all(&member.container, exit.code))
}

/// Whether an exit of this round calls for the next.
pub fn is_round_over(pod: &Pod, members: &[Member], seen: &Observed) -> bool {
    let latest = |member: &Member| seen.latest(member.name()).filter(|run| run.round == seen.round);
    let asking = members.iter().filter_map(|member| Some((member, latest(member)?)));
    asking.filter(|(member, run)| asks_restart_of_all(member, run)).any(|(member, run)| {
        // The node itself stops sidecars when the work is done, which a new daemon can tell only by the order of the exits.
        let finished = run.exit().and_then(|exit| exit.finished);
        let ended_sooner = |exit: &Exit| !exit.was_unseen() && exit.finished <= finished;
        let work = members.iter().filter(|other| matches!(other.role, Role::Init | Role::Main));
        let outlived_work = work.filter_map(|other| latest(other)?.exit()).all(ended_sooner);
        !(member.role == Role::Sidecar && outlived_work && work_is_done(pod, members, seen))
    })
}

/// Whether a container of an earlier round still runs.
pub fn earlier_round_runs(members: &[Member], seen: &Observed) -> bool {
    members.iter().any(|member| {
        seen.latest(member.name()).is_some_and(|run| run.is_running() && is_superseded(member, run, seen))
    })
}

/// Whether a new round has yet to create a container.
pub fn is_round_empty(members: &[Member], seen: &Observed) -> bool {
    let is_ephemeral = |run: &Run| members.iter().any(|of| of.role == Role::Ephemeral && of.name() == run.name);
    seen.round > 0 && seen.runs.iter().all(|run| run.round < seen.round || is_ephemeral(run))
}

/// Whether the container runs and is past its postStart hook and its startup probe.
pub fn has_started(member: &Member, run: &Run, seen: &Observed) -> bool {
    run.is_running()
        && !seen.is_starting(member.name())
        && run.stopping.as_ref().is_none_or(|stopping| stopping.why != StopReason::PostStartFailed)
        && (member.container.startup_probe.is_none() || run.startup_passed)
}

/// Whether a run that has exited is to be followed by another.
pub fn runs_again(pod: &Pod, member: &Member, run: &Run, seen: &Observed) -> bool {
    let Some(exit) = run.exit().filter(|_| seen.end.is_none()) else { return false };
    let why = run.stopping.as_ref().map(|stopping| stopping.why);
    let cut_short = matches!(why, Some(StopReason::Liveness | StopReason::Startup | StopReason::SandboxLost));
    match member.role {
        Role::Ephemeral => false,
        Role::Sidecar => true,
        _ if is_superseded(member, run, seen) => true,
        Role::Init if run.succeeded() => !in_sandbox(run, seen) && outlives_its_sandbox(pod),
        Role::Main if why == Some(StopReason::SpecChanged) => true,
        Role::Init | Role::Main => restarts(pod, &member.container, exit.code, cut_short),
    }
}

/// Whether the run belongs to the newest sandbox.
fn in_sandbox(run: &Run, seen: &Observed) -> bool {
    seen.sandboxes.first().is_some_and(|sandbox| sandbox.id == run.sandbox)
}

/// How many of the init containers are behind the pod, in its newest sandbox.
pub fn inits_passed(members: &[Member], seen: &Observed) -> usize {
    let inits = members.iter().take_while(|member| matches!(member.role, Role::Init | Role::Sidecar)).count();
    let current =
        |member: &Member| seen.latest(member.name()).filter(|run| in_sandbox(run, seen) && run.round == seen.round);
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

/// Whether every main container has ended for good, or an init container has failed for good.
fn work_is_done(pod: &Pod, members: &[Member], seen: &Observed) -> bool {
    let over = |member: &Member| {
        seen.latest(member.name()).filter(|run| run.exit().is_some() && !runs_again(pod, member, run, seen))
    };
    let of = |role| members.iter().filter(move |member| member.role == role);
    of(Role::Main).all(|main| over(main).is_some()) || of(Role::Init).filter_map(over).any(|run| !run.succeeded())
}

/// Whether the pod has done all that it ever will.
pub fn is_finished(pod: &Pod, members: &[Member], seen: &Observed) -> bool {
    // A new sandbox would mean running containers a second time.
    let stranded = seen.sandbox().is_none() && members.iter().any(|member| seen.latest(member.name()).is_some());
    work_is_done(pod, members, seen) || stranded && !outlives_its_sandbox(pod)
}

/// The back-off between this run's exit and the next run. A new image gets a fresh chance, and when all start over,
/// only the container that asked for it waits.
pub fn wait(member: &Member, run: &Run, seen: &Observed) -> Duration {
    let blameless = if is_superseded(member, run, seen) {
        !asks_restart_of_all(member, run) || run.stopping.as_ref().is_some_and(|it| it.why == StopReason::RestartAll)
    } else {
        member.role == Role::Init && run.succeeded()
    };
    let blameless = blameless || is_outdated(member, run);
    run.exit().filter(|_| !blameless).map_or(Duration::ZERO, |exit| seen.wait_after(&run.name, exit))
}
