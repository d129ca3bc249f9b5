//! The status of one container.

use std::time::Duration;

use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting, ContainerStatus,
    ContainerUser, ResourceRequirements, VolumeMountStatus,
};

use super::{Inputs, whole_seconds};
use crate::pod::failure::Reason;
use crate::pod::observed::{Exit, FailedStep, Observed, Run, State, StepKey};
use crate::pod::progress;
use crate::spec::{Member, PodExt, Role, StatusExt};

/// A container's runs, newest first. One whose postStart hook has not returned does not count yet.
pub fn shown_runs<'a>(member: &'a Member, seen: &'a Observed) -> impl Iterator<Item = &'a Run> {
    seen.history(member.name()).filter(|run| !(run.is_running() && seen.is_starting(member.name())))
}

pub fn status(inputs: &Inputs, members: &[Member], member: &Member) -> ContainerStatus {
    let seen = inputs.seen;
    let container = &*member.container;
    let mut runs = shown_runs(member, seen);
    let latest = runs.next();
    let earlier = runs.next();
    let id = |run: &Run| (!run.id.is_empty()).then(|| format!("{}://{}", inputs.runtime_name, run.id));
    let ended = |run: Option<&Run>| run.and_then(|run| Some(terminated(run.exit()?, id(run)))).unwrap_or_default();
    let (state, last_state) = match latest.map(|run| (run, &run.state)) {
        Some((_, State::Running { since })) => {
            let running = Some(ContainerStateRunning { started_at: Some(whole_seconds(*since)) });
            (ContainerState { running, ..ContainerState::default() }, ended(earlier))
        }
        Some((run, _)) => match between_runs(inputs, member, run) {
            Some(waiting) => (waiting, ended(latest)),
            None => (ended(latest), ended(earlier)),
        },
        None => (before_first_run(inputs, members, member), ContainerState::default()),
    };
    let started = latest.is_some_and(|run| progress::has_started(member, run, seen));
    let ready = latest.is_some_and(|run| match member.role {
        Role::Init => run.succeeded() && run.round == seen.round,
        Role::Sidecar | Role::Main => started && (container.readiness_probe.is_none() || run.readiness_passed),
        Role::Ephemeral => false,
    });
    let sized = member.role != Role::Ephemeral;
    ContainerStatus {
        name: container.name.clone(),
        state: Some(state),
        last_state: Some(last_state),
        ready,
        started: sized.then_some(started),
        restart_count: latest.map_or(0, |run| run.attempt.cast_signed()),
        container_id: latest.and_then(id),
        image: (latest.map(|run| run.image.clone()).filter(|image| !image.is_empty()))
            .unwrap_or_else(|| container.image.clone().unwrap_or_default()),
        image_id: latest.map(|run| run.image_id.clone()).unwrap_or_default(),
        user: latest.and_then(|run| run.user.clone()).map(|user| ContainerUser { linux: Some(user) }),
        allocated_resources: container.resources.as_ref().and_then(|of| of.requests.clone()).filter(|_| sized),
        resources: latest.map(|run| applied_resources(inputs, member, run)),
        volume_mounts: volume_mounts(member),
        ..ContainerStatus::default()
    }
}

/// While a resize is under way, the container still has what was last reported.
fn applied_resources(inputs: &Inputs, member: &Member, run: &Run) -> ResourceRequirements {
    let behind = run.is_running() && (inputs.seen.resize_due || progress::is_outdated(member, run));
    let before = inputs.previous.containers().find(|before| behind && before.name == run.name);
    let resources = before.and_then(|before| before.resources.as_ref()).or(member.container.resources.as_ref());
    ResourceRequirements { claims: None, ..resources.cloned().unwrap_or_default() }
}

fn volume_mounts(member: &Member) -> Option<Vec<VolumeMountStatus>> {
    let mounts = member.container.volume_mounts.as_ref()?.iter().map(|mount| {
        let read_only = mount.read_only.filter(|read_only| *read_only);
        let recursive = matches!(mount.recursive_read_only.as_deref(), Some("Enabled" | "IfPossible"));
        VolumeMountStatus {
            name: mount.name.clone(),
            mount_path: mount.mount_path.clone(),
            read_only,
            recursive_read_only: read_only.map(|_| if recursive { "Enabled" } else { "Disabled" }.to_owned()),
        }
    });
    Some(mounts.collect())
}

fn before_first_run(inputs: &Inputs, members: &[Member], member: &Member) -> ContainerState {
    let seen = inputs.seen;
    let inits = inputs.pod.spec().init_containers.as_ref().map_or(0, Vec::len);
    // An init container that the node stopped has not done its work, whatever its exit code.
    let cut_short =
        |init: &Member| init.role == Role::Init && seen.latest(init.name()).is_some_and(|run| run.stopping.is_some());
    let was_due = match member.role {
        Role::Main => progress::inits_passed(members, seen) == inits && !members.iter().any(cut_short),
        Role::Init | Role::Sidecar => members.first().is_some_and(|first| first.name() == member.name()),
        Role::Ephemeral => false,
    };
    if seen.has_stopped() && was_due {
        return terminated(&Exit::unknown(None, inputs.now), None);
    }
    failed_step(inputs, member)
        .unwrap_or_else(|| waiting(if inits > 0 { "PodInitializing" } else { "ContainerCreating" }, ""))
}

/// Why a container that has exited waits. It shows as terminated when it will not run again, or does so at once.
fn between_runs(inputs: &Inputs, member: &Member, run: &Run) -> Option<ContainerState> {
    let pod = inputs.pod;
    let seen = inputs.seen;
    if !progress::runs_again(pod, member, run, seen) {
        return None;
    }
    let wait = progress::wait(member, run, seen);
    let backing_off = (!wait.is_zero()).then(|| {
        let name = member.name();
        let whose = pod.long_name();
        let message = format!("back-off {} restarting failed container={name} pod={whose}", go_duration(wait));
        waiting("CrashLoopBackOff", &message)
    });
    // The API server refuses to see a container that ended for good run again.
    let interrupted = run.stopping.is_some().then(|| waiting("ContainerCreating", ""));
    let superseded = progress::is_superseded(member, run, seen)
        .then(|| waiting("RestartingAllContainers", "The container is removed because RestartAllContainers in place"));
    failed_step(inputs, member).or(backing_off).or(superseded).or(interrupted)
}

fn failed_step(inputs: &Inputs, member: &Member) -> Option<ContainerState> {
    let failed_step = inputs.seen.failed_steps.get(&StepKey::Start(member.name().to_owned()))?;
    let fresh = inputs.now < failed_step.at + FailedStep::SHOWN;
    match failed_step.reason {
        Reason::ErrImagePull if !fresh => {
            let image = member.container.image.as_deref().unwrap_or_default();
            Some(waiting(
                "ImagePullBackOff",
                &format!("Back-off pulling image {image:?}: ErrImagePull: {}", failed_step.message),
            ))
        }
        Reason::RunContainerError | Reason::PostStartHookError
            if !fresh && inputs.seen.latest(member.name()).is_some() =>
        {
            None
        }
        reason => Some(waiting(&reason.to_string(), &failed_step.message)),
    }
}

fn waiting(reason: &str, message: &str) -> ContainerState {
    let waiting = Some(ContainerStateWaiting { reason: Some(reason.to_owned()), message: present(message) });
    ContainerState { waiting, ..ContainerState::default() }
}

fn terminated(exit: &Exit, container_id: Option<String>) -> ContainerState {
    let terminated = Some(ContainerStateTerminated {
        container_id,
        exit_code: exit.code,
        reason: present(&exit.reason),
        message: present(&exit.message),
        started_at: exit.started.map(whole_seconds),
        finished_at: exit.finished.map(whole_seconds),
        signal: None,
    });
    ContainerState { terminated, ..ContainerState::default() }
}

fn present(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

fn go_duration(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds => format!("{}m{}s", seconds / 60, seconds % 60),
    }
}
