//! Brings what a worker has seen up to date: from the runtime, and at first from what is remembered.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use coracle_base::id::SandboxId;
use coracle_proto::cri::{self, RuntimeService, label};
use coracle_proto::{Code, Status};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerState, LinuxContainerUser, Pod, PodStatus};

use super::observed::{Exit, Observed, Run, Sandbox, State};
use super::{folders, start_time, termination_message, translate};
use crate::config::Config;
use crate::resources::Limits;
use crate::spec::{PodExt, StatusExt};

/// Asks the runtime. Only what has changed is asked about in detail.
pub async fn observe(
    runtime: &dyn RuntimeService,
    pod: &Pod,
    seen: &mut Observed,
    node_ip: Option<IpAddr>,
) -> Result<(), Status> {
    let label_selector = [(label::POD_UID.to_owned(), pod.uid().to_owned())].into();
    let filter = cri::PodSandboxFilter { label_selector, ..Default::default() };
    let label_selector = filter.label_selector.clone();
    let mut sandboxes = runtime.list_pod_sandbox(cri::ListPodSandboxRequest { filter: Some(filter) }).await?.items;
    let filter = Some(cri::ContainerFilter { label_selector, ..Default::default() });
    let containers = runtime.list_containers(cri::ListContainersRequest { filter }).await?.containers;

    let attempt = |sandbox: &cri::PodSandbox| sandbox.metadata.as_ref().map_or(0, |metadata| metadata.attempt);
    sandboxes.sort_by_key(|sandbox| Reverse((attempt(sandbox), sandbox.created_at)));
    let ready = sandboxes.first().filter(|newest| newest.state() == cri::PodSandboxState::Ready);
    seen.began = seen.began.or_else(|| start_time::read(&ready?.annotations));
    let sandboxes = sandboxes.into_iter().map(|listed| Sandbox {
        attempt: attempt(&listed),
        ready: listed.state() == cri::PodSandboxState::Ready,
        stopped: seen.sandboxes.iter().any(|known| *known.id == listed.id && known.stopped),
        id: listed.id.into(),
    });
    let sandboxes: Vec<_> = sandboxes.collect();
    if let Some(sandbox) = sandboxes.first().filter(|newest| newest.ready && seen.sandbox() != Some(newest)) {
        seen.ips = addresses(runtime, &sandbox.id, node_ip).await?;
    }
    seen.sandboxes = sandboxes;

    let now = Instant::now();
    seen.runs.retain(|run| run.state != State::Created || containers.iter().any(|listed| listed.id == *run.id));
    for run in seen.runs.iter_mut().filter(|run| !containers.iter().any(|listed| listed.id == *run.id)) {
        run.lost = true;
        if let State::Running { since } = run.state {
            run.state = State::Exited(Exit::unknown(Some(since), now));
        }
    }
    for listed in containers {
        let unchanged = |run: &Run| match run.state {
            State::Created => listed.state() == cri::ContainerState::Created,
            State::Running { .. } => listed.state() == cri::ContainerState::Running,
            State::Exited(_) => true,
        };
        if seen.runs.iter().any(|run| *run.id == listed.id && !run.lost && unchanged(run)) {
            continue;
        }
        let request = cri::ContainerStatusRequest { container_id: listed.id.clone(), verbose: false };
        let status = match runtime.container_status(request).await {
            Err(error) if error.code() == Code::NotFound => continue,
            answer => answer?.status.unwrap_or_default(),
        };
        let mut run = describe(pod, status, listed.pod_sandbox_id.into(), now).await;
        if let Some(at) = seen.runs.iter().position(|known| known.id == run.id) {
            let known = seen.runs.remove(at);
            run.startup_passed = known.startup_passed;
            run.readiness_passed = known.readiness_passed;
            run.stopping = known.stopping;
        }
        seen.runs.retain(|known| !(known.lost && known.name == run.name && known.attempt == run.attempt));
        seen.round = seen.round.max(run.round);
        seen.runs.reserve_exact(1);
        seen.runs.push(run);
    }
    seen.runs.sort_by_key(|run| Reverse(run.attempt));
    Ok(())
}

/// A sandbox's addresses, with the node's own family first.
async fn addresses(
    runtime: &dyn RuntimeService,
    id: &SandboxId,
    node_ip: Option<IpAddr>,
) -> Result<Vec<String>, Status> {
    let request = cri::PodSandboxStatusRequest { pod_sandbox_id: id.to_string(), verbose: false };
    let network = runtime.pod_sandbox_status(request).await?.status.and_then(|of| of.network).unwrap_or_default();
    let all = [network.ip].into_iter().chain(network.additional_ips.into_iter().map(|more| more.ip));
    let mut ips: Vec<IpAddr> = all.filter_map(|ip| ip.parse().ok()).collect();
    ips.sort_by_key(|ip| node_ip.is_some_and(|node_ip| node_ip.is_ipv4() != ip.is_ipv4()));
    ips.dedup_by_key(|ip| ip.is_ipv4());
    Ok(ips.iter().map(IpAddr::to_string).collect())
}

async fn describe(pod: &Pod, status: cri::ContainerStatus, sandbox: SandboxId, now: Instant) -> Run {
    let time = |nanos: i64| Timestamp::from_nanosecond(nanos.into()).ok().filter(|_| nanos != 0);
    let state = match status.state() {
        cri::ContainerState::Created => State::Created,
        cri::ContainerState::Running => State::Running { since: time(status.started_at).unwrap_or_default() },
        cri::ContainerState::Unknown => State::Exited(Exit::unknown(time(status.started_at), now)),
        cri::ContainerState::Exited => State::Exited(Exit {
            code: status.exit_code,
            reason: status.reason.clone(),
            message: termination_message::read(&status, pod.members().len()).await,
            started: time(status.started_at),
            finished: time(status.finished_at),
            noticed: now,
        }),
    };
    let starting = Duration::from_nanos(status.started_at.saturating_sub(status.created_at).try_into().unwrap_or(0));
    let created = start_time::read(&status.annotations).filter(|_| matches!(state, State::Running { .. }));
    let metadata = status.metadata.unwrap_or_default();
    Run {
        began: created.map(|created| now.min(created + starting)),
        id: status.id.into(),
        name: metadata.name,
        attempt: metadata.attempt,
        sandbox,
        round: status.annotations.get(translate::ROUND).and_then(|round| round.parse().ok()).unwrap_or(0),
        hash: status.annotations.get(translate::HASH).cloned().unwrap_or_default(),
        state,
        image: status.image.unwrap_or_default().image,
        image_id: status.image_ref,
        user: status.user.and_then(|user| user.linux).map(|user| LinuxContainerUser {
            uid: user.uid,
            gid: user.gid,
            supplemental_groups: Some(user.supplemental_groups).filter(|groups| !groups.is_empty()),
        }),
        limits: status.resources.and_then(|of| of.requested.as_deref().or(of.linux.as_ref()).map(Limits::of)),
        ..Run::default()
    }
}

/// What an earlier status tells of a pod. The runs count as lost until the runtime shows them.
pub fn from_status(status: &PodStatus, now: Instant) -> Observed {
    let mut runs = Vec::new();
    for container in status.containers() {
        let states = [&container.state, &container.last_state].into_iter().flatten();
        let ran = states.filter_map(|state| run_state(state, container.container_id.as_deref()?, now));
        for ((id, state), attempt) in ran.zip((0..=container.restart_count.unsigned_abs()).rev()) {
            runs.push(Run {
                id: id.split_once("://").map_or(id, |(_, id)| id).into(),
                name: container.name.clone(),
                attempt,
                state,
                image: container.image.clone(),
                image_id: container.image_id.clone(),
                lost: true,
                startup_passed: container.started == Some(true),
                readiness_passed: container.ready,
                ..Run::default()
            });
        }
    }
    Observed { runs, ips: status.pod_ips.iter().flatten().map(|ip| ip.ip.clone()).collect(), ..Observed::default() }
}

fn run_state<'a>(state: &'a ContainerState, current: &'a str, now: Instant) -> Option<(&'a str, State)> {
    if let Some(running) = &state.running {
        return Some((
            current,
            State::Running { since: running.started_at.as_ref().map(|at| at.0).unwrap_or_default() },
        ));
    }
    let ended = state.terminated.as_ref()?;
    let exit = Exit {
        code: ended.exit_code,
        reason: ended.reason.clone().unwrap_or_default(),
        message: ended.message.clone().unwrap_or_default(),
        started: ended.started_at.as_ref().map(|at| at.0),
        finished: ended.finished_at.as_ref().map(|at| at.0),
        noticed: now,
    };
    Some((ended.container_id.as_deref().unwrap_or_default(), State::Exited(exit)))
}

/// Marks the runs whose postStart hook had not succeeded when the last daemon ended.
pub fn find_interrupted_hooks(config: &Config, pod: &Pod, seen: &mut Observed) {
    for run in &mut seen.runs {
        let pending = std::fs::read_to_string(folders::pending_post_start(config, pod.uid(), &run.name));
        run.post_start_interrupted = run.is_running() && pending.is_ok_and(|id| id == *run.id);
    }
}

/// Adds the runs of which nothing is left but a log, so that none is repeated and no log is overwritten.
pub fn add_runs_from_logs(pod: &Pod, logs: &Path, seen: &mut Observed, now: Instant) {
    for member in pod.members() {
        let files = std::fs::read_dir(logs.join(member.name())).into_iter().flatten().flatten();
        let attempts = files.filter_map(|file| file.file_name().to_str()?.split_once(".log")?.0.parse::<u32>().ok());
        let known = seen.runs.iter().filter(|run| run.name == member.name()).map(|run| run.attempt).max();
        if let Some(attempt) = attempts.max().filter(|attempt| Some(*attempt) > known) {
            let state = State::Exited(Exit::unknown(None, now));
            seen.runs.insert(0, Run { name: member.name().to_owned(), attempt, state, lost: true, ..Run::default() });
        }
    }
}
