//! One pod's worker: observe, plan, act, publish, and sleep until something happens.

mod acting;
mod probing;
mod publishing;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_base::id::ContainerId;
use coracle_base::task;
use coracle_cluster::events::{Kind, Recorder};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::acting::RunningStep;
use super::desired::{Admission, DesiredPod};
use super::failure::{Failure, Reason};
use super::observed::{Observed, StepKey, StopReason};
use super::plan::{self, Decision};
use super::report::{ActualState, Checkpoint};
use super::steps::{Acquired, Done, RuntimeClient, Sizer, Steps};
use super::{folders, observe};
use crate::admission::Refusal;
use crate::config::Config;
use crate::node::Node;
use crate::objects::Objects;
use crate::plugins::Devices;
use crate::pod_table::Restart;
use crate::pod_table::{Pods, Termination};
use crate::probes::ProbeChange;
use crate::series::{POD_WORKER, RELIST};
use crate::spec::{PodExt, StatusExt, seconds};

/// The wait before a runtime that gave no answer is asked again.
const RETRY: Duration = Duration::from_secs(1);

/// What the workers of all pods share.
pub struct WorkerHandles {
    pub config: Arc<Config>,
    pub runtime: RuntimeClient,
    pub node: Node,
    pub events: Recorder,
    pub objects: Objects,
    pub devices: Devices,
    pub sizer: Sizer,
    pub steps: Arc<Steps>,
}

pub struct Worker {
    handles: Arc<WorkerHandles>,
    pods: Pods,
    desired: DesiredPod,
    seen: Observed,
    actual: watch::Sender<ActualState>,
    acquired: Acquired,
    tasks: JoinSet<Result<Done, Failure>>,
    running: HashMap<StepKey, RunningStep>,
    probers: HashMap<ContainerId, AbortOnDropHandle<()>>,
    probe_changes: mpsc::UnboundedSender<(ContainerId, ProbeChange)>,
    ending: CancellationToken,
    /// The first reason for which the node ended the pod.
    ended: Option<Termination>,
    refusal: Option<Refusal>,
    arrived: Instant,
    /// When the pod came to the node, as far as its status tells.
    started: Instant,
    /// Until the pod is first Ready: when its latest step ended. None for a pod that was found running.
    first_start: Option<Instant>,
    /// Those that the pod table has yet to get.
    timings: Vec<(String, Duration)>,
}

/// Runs until nothing of the pod is left. `runtime_changed` says that the runtime has news of it.
pub async fn run(
    handles: Arc<WorkerHandles>,
    pods: Pods,
    mut desired_changes: watch::Receiver<DesiredPod>,
    actual: watch::Sender<ActualState>,
    checkpoint: &Checkpoint,
    runtime_changed: &Notify,
) {
    let (probe_changes, mut found) = mpsc::unbounded_channel();
    let mut pinning_changes = handles.sizer.pinning.changes();
    let desired = desired_changes.borrow_and_update().clone();
    if let Some(status) = checkpoint.final_status(&desired.pod).await {
        actual.send_modify(|actual| actual.status = Arc::new(status));
    }
    let mut worker = Worker::new(handles, pods, desired, actual, probe_changes);
    Box::pin(worker.first_refresh()).await;
    let mut stale = false;
    loop {
        let began = Instant::now();
        stale = stale && !Box::pin(worker.refresh()).await;
        let wake = if stale { Some(began + RETRY) } else { worker.sync() };
        POD_WORKER.observe(&["sync"], began.elapsed());
        tokio::select! {
            Ok(()) = desired_changes.changed() => worker.set_desired(desired_changes.borrow_and_update().clone()),
            Some(joined) = worker.tasks.join_next_with_id() => {
                if worker.finish_step(joined) {
                    return;
                }
                stale = true;
            }
            Some((id, change)) = found.recv() => worker.apply_probe_change(id, change),
            () = runtime_changed.notified() => stale = true,
            Ok(()) = pinning_changes.changed() => {}
            () = tokio::time::sleep_until(wake.unwrap_or(began).into()), if wake.is_some() => {}
        }
    }
}

impl Worker {
    fn new(
        handles: Arc<WorkerHandles>,
        pods: Pods,
        desired: DesiredPod,
        actual: watch::Sender<ActualState>,
        probe_changes: mpsc::UnboundedSender<(ContainerId, ProbeChange)>,
    ) -> Self {
        let status = actual.borrow().status.clone();
        let arrived = Instant::now();
        // A start before the pod's creation was noted by a clock that was not set.
        let created = desired.pod.metadata.creation_timestamp.as_ref().map_or(Timestamp::MIN, |time| time.0);
        Self {
            seen: observe::from_status(&status, arrived),
            started: status.start_time.as_ref().map_or(arrived, |start| instant_of(start.0.max(created))),
            acquired: Acquired::default(),
            tasks: JoinSet::new(),
            running: HashMap::new(),
            probers: HashMap::new(),
            ending: CancellationToken::new(),
            ended: None,
            refusal: None,
            first_start: None,
            timings: Vec::new(),
            handles,
            pods,
            desired,
            actual,
            probe_changes,
            arrived,
        }
    }

    fn pod(&self) -> Arc<Pod> {
        self.desired.pod.clone()
    }

    fn status(&self) -> Arc<PodStatus> {
        self.actual.borrow().status.clone()
    }

    fn began(&self) -> Instant {
        self.seen.began.unwrap_or(self.started)
    }

    async fn first_refresh(&mut self) {
        while !self.refresh().await {
            tokio::time::sleep(RETRY).await;
        }
        let pod = self.pod();
        let mut seen = std::mem::take(&mut self.seen);
        let config = self.handles.config.clone();
        let logs = folders::logs(&config, &pod);
        let recalled = task::spawn_blocking(move || {
            observe::find_interrupted_hooks(&config, &pod, &mut seen);
            observe::add_runs_from_logs(&pod, &logs, &mut seen, Instant::now());
            seen
        });
        self.seen = recalled.await.unwrap_or_default();
        if let Some(began) = self.seen.began.filter(|_| self.status().start_time.is_none()) {
            // No API server remembers when a manifest's pod began, but its sandbox does.
            let start = Timestamp::now().checked_sub(began.elapsed()).map(|start| start.as_second());
            let start = start.and_then(Timestamp::from_second).ok().map(Time);
            self.actual.send_modify(|actual| Arc::make_mut(&mut actual.status).start_time = start);
        }
        self.first_start = self.seen.runs.is_empty().then_some(self.arrived);
        if self.status().is_terminal() {
            self.seen.end_by(Instant::now() + self.desired.pod.grace());
        }
        self.set_desired(self.desired.clone());
    }

    async fn refresh(&mut self) -> bool {
        let began = Instant::now();
        let node_ip = self.handles.node.current().ips.first().copied();
        let observing = observe::observe(&*self.handles.runtime.service, &self.desired.pod, &mut self.seen, node_ip);
        let fault = match tokio::time::timeout(self.handles.runtime.timeout, observing).await {
            Ok(outcome) => outcome.err().map(|status| status.message().to_owned()),
            Err(elapsed) => Some(elapsed.to_string()),
        };
        RELIST.observe(&[], began.elapsed());
        fault
            .inspect(|cause| tracing::debug!(pod = self.desired.pod.title(), cause, "the runtime does not answer"))
            .is_none()
    }

    fn set_desired(&mut self, desired: DesiredPod) {
        let before = std::mem::replace(&mut self.desired, desired);
        let now = Instant::now();
        let pod = self.pod();
        if !Arc::ptr_eq(&before.pod, &pod) {
            if let Some(volumes) = &self.acquired.volumes {
                volumes.update(pod.clone());
            }
            // An edit may have mended what failed; a pull waits out its back-off unless its image is another.
            let image = |pod: &Pod, name: &str| pod.containers().find(|of| of.name == name).map(|of| of.image.clone());
            if (&before.pod.spec, &before.pod.metadata.annotations) != (&pod.spec, &pod.metadata.annotations) {
                self.seen.failed_steps.retain(|key, failed_step| match key {
                    StepKey::Start(name) => {
                        failed_step.reason == Reason::ErrImagePull && image(&before.pod, name) == image(&pod, name)
                    }
                    _ => false,
                });
            }
        }
        self.seen.removed = self.desired.removed;
        if self.desired.removed || pod.metadata.deletion_timestamp.is_some() {
            // Even a forced deletion leaves a preStop hook a second.
            let grace = pod.metadata.deletion_grace_period_seconds.map_or(pod.grace(), seconds);
            self.seen.end_by(now + grace.max(Duration::from_secs(1)));
        }
        if let Some(ending) = self.desired.ending.clone() {
            self.end(ending, now);
        }
        if let Admission::Refused(refusal) = self.desired.admission.clone() {
            self.refuse(refusal);
        }
    }

    fn end(&mut self, ending: Termination, now: Instant) {
        let own = self.desired.pod.grace();
        self.seen.end_by(now + ending.grace.map_or(own, |grace| grace.min(own)));
        self.seen.kill_at_once |= ending.grace == Some(Duration::ZERO);
        self.ended.get_or_insert(ending);
    }

    fn refuse(&mut self, refusal: Refusal) {
        if self.refusal.is_none() {
            self.handles.events.pod(&self.desired.pod, Kind::Warning, &refusal.reason.to_string(), &refusal.message);
            self.refusal = Some(refusal);
            self.seen.end_by(Instant::now());
        }
    }

    /// Ends a pod that is past its active deadline; otherwise says when that is.
    fn enforce_deadline(&mut self, now: Instant) -> Option<Instant> {
        let allowed = self.desired.pod.spec().active_deadline_seconds.filter(|_| self.seen.end.is_none())?;
        let deadline = self.began() + seconds(allowed);
        if now < deadline {
            return Some(deadline);
        }
        let reason = "DeadlineExceeded";
        let message = "Pod was active on the node longer than the specified deadline";
        self.handles.events.pod(&self.desired.pod, Kind::Normal, reason, message);
        self.end(
            Termination {
                reason: reason.into(),
                message: message.into(),
                grace: None,
                disruption: false,
                restart: Restart::No,
            },
            now,
        );
        None
    }

    /// Plans, starts the steps and publishes the status. Returns when to do so again.
    fn sync(&mut self) -> Option<Instant> {
        let pod = self.pod();
        let now = Instant::now();
        let deadline = self.enforce_deadline(now);
        if self.desired.admission == Admission::Pending && self.seen.end.is_none() {
            return deadline;
        }
        let sizes =
            self.acquired.pod_limits.as_deref().map(|now| (now, self.handles.sizer.sizes(&pod, &self.seen.runs)));
        let differing = sizes.as_ref().filter(|(applied, sizes)| **applied != sizes.pod).map(|(applied, _)| *applied);
        // The limits of a pod that was found running are not known. Writing them again is no resize, unless that fails.
        self.seen.pod_resize_due = differing.is_some_and(|applied| {
            *applied != Default::default() || self.seen.failed_steps.contains_key(&StepKey::Resize)
        });
        self.seen.resize_due = differing.is_some() || sizes.is_some_and(|(_, sizes)| !sizes.containers.is_empty());
        let plan = loop {
            let plan = plan::plan(&pod, &self.seen, now);
            if plan.decisions.is_empty() {
                break plan;
            }
            plan.decisions.into_iter().for_each(|decision| self.apply_decision(decision, now));
        };
        if self.seen.end.is_some() {
            self.ending.cancel();
        }
        plan.steps.into_iter().for_each(|step| self.start_step(step, now));
        self.sync_probers();
        self.publish(now);
        plan.wake.into_iter().chain(deadline).min()
    }

    fn apply_decision(&mut self, decision: Decision, now: Instant) {
        if let Decision::StopContainer { id, why, .. } = &decision
            && let Some(run) =
                self.seen.runs.iter().find(|run| run.id == *id && run.is_running() && run.stopping.is_none())
        {
            let name = &run.name;
            let message = match why {
                StopReason::PodEnding | StopReason::SandboxLost | StopReason::RestartAll => {
                    format!("Stopping container {name}")
                }
                StopReason::SpecChanged => format!("Container {name} definition changed, will be restarted"),
                StopReason::Liveness => format!("Container {name} failed liveness probe, will be restarted"),
                StopReason::Startup => format!("Container {name} failed startup probe, will be restarted"),
                StopReason::PostStartFailed => "FailedPostStartHook".to_owned(),
            };
            self.handles.events.container(&self.desired.pod, name, Kind::Normal, "Killing", message);
        }
        self.seen.apply_decision(&self.desired.pod, decision, now);
    }
}

/// For a past moment that only the wall clock has noted. A clock that has been set back makes it the present.
fn instant_of(moment: Timestamp) -> Instant {
    let now = Instant::now();
    let age = Timestamp::now().duration_since(moment).try_into().unwrap_or_default();
    now.checked_sub(age).unwrap_or(now)
}
