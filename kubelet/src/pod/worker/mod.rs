//! One pod's worker: observe, plan, act, publish, and sleep until something happens.

mod acting;
mod probing;
mod publishing;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_base::id::ContainerId;
use coracle_cluster::events::{Kind, Recorder};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::acting::Underway;
use super::failure::{Failure, Reason};
use super::plan::{self, Verdict};
use super::report::{Journal, Standing};
use super::seen::{Lane, Seen, StopReason};
use super::steps::{Done, Holdings, RuntimeClient, Sizer, Steps};
use super::wish::{Gate, Wish};
use super::{folders, observe};
use crate::admission::Refusal;
use crate::config::Config;
use crate::node::Node;
use crate::objects::Objects;
use crate::pod_table::{Ending, Pods};
use crate::probes::Finding;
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
    pub sizer: Sizer,
    pub steps: Arc<Steps>,
}

pub struct Worker {
    with: Arc<WorkerHandles>,
    pods: Pods,
    wish: Wish,
    seen: Seen,
    standing: watch::Sender<Standing>,
    holdings: Holdings,
    tasks: JoinSet<Result<Done, Failure>>,
    underway: HashMap<Lane, Underway>,
    probers: HashMap<ContainerId, AbortOnDropHandle<()>>,
    findings: mpsc::UnboundedSender<(String, Finding)>,
    ending: CancellationToken,
    /// The first reason for which the node ended the pod.
    ended: Option<Ending>,
    refusal: Option<Refusal>,
    arrived: Instant,
    /// When the pod came to the node, as far as its status tells.
    started: Instant,
    /// Until the pod is first Ready: when its latest step ended. None for a pod that was found running.
    first_start: Option<Instant>,
    /// Those that the pod table has yet to get.
    timings: Vec<(String, Duration)>,
}

/// Runs until nothing of the pod is left. `nudge` says that the runtime has news of it.
pub async fn run(
    with: Arc<WorkerHandles>,
    pods: Pods,
    mut wishes: watch::Receiver<Wish>,
    standing: watch::Sender<Standing>,
    journal: &Journal,
    nudge: &Notify,
) {
    let (findings, mut found) = mpsc::unbounded_channel();
    let mut cpu_changes = with.sizer.cpus.changes();
    let wish = wishes.borrow_and_update().clone();
    if let Some(status) = journal.final_status(&wish.pod).await {
        standing.send_modify(|standing| standing.status = Arc::new(status));
    }
    let mut worker = Worker::new(with, pods, wish, standing, findings);
    Box::pin(worker.first_look()).await;
    let mut stale = false;
    loop {
        let began = Instant::now();
        stale = stale && !Box::pin(worker.look()).await;
        let wake = if stale { Some(began + RETRY) } else { worker.think() };
        POD_WORKER.observe(&["sync"], began.elapsed());
        tokio::select! {
            Ok(()) = wishes.changed() => worker.take_wish(wishes.borrow_and_update().clone()),
            Some(joined) = worker.tasks.join_next_with_id() => {
                if worker.finish(joined) {
                    return;
                }
                stale = true;
            }
            Some((id, finding)) = found.recv() => worker.take_finding(id.into(), finding),
            () = nudge.notified() => stale = true,
            Ok(()) = cpu_changes.changed() => {}
            () = tokio::time::sleep_until(wake.unwrap_or(began).into()), if wake.is_some() => {}
        }
    }
}

impl Worker {
    fn new(
        with: Arc<WorkerHandles>,
        pods: Pods,
        wish: Wish,
        standing: watch::Sender<Standing>,
        findings: mpsc::UnboundedSender<(String, Finding)>,
    ) -> Self {
        let status = standing.borrow().status.clone();
        let arrived = Instant::now();
        // A start before the pod's creation was noted by a clock that was not set.
        let created = wish.pod.metadata.creation_timestamp.as_ref().map_or(Timestamp::MIN, |time| time.0);
        Self {
            seen: observe::remember(&status, arrived),
            started: status.start_time.as_ref().map_or(arrived, |start| instant_of(start.0.max(created))),
            holdings: Holdings::default(),
            tasks: JoinSet::new(),
            underway: HashMap::new(),
            probers: HashMap::new(),
            ending: CancellationToken::new(),
            ended: None,
            refusal: None,
            first_start: None,
            timings: Vec::new(),
            with,
            pods,
            wish,
            standing,
            findings,
            arrived,
        }
    }

    fn pod(&self) -> Arc<Pod> {
        self.wish.pod.clone()
    }

    fn status(&self) -> Arc<PodStatus> {
        self.standing.borrow().status.clone()
    }

    fn began(&self) -> Instant {
        self.seen.began.unwrap_or(self.started)
    }

    async fn first_look(&mut self) {
        while !self.look().await {
            tokio::time::sleep(RETRY).await;
        }
        let pod = self.pod();
        let mut seen = std::mem::take(&mut self.seen);
        let logs = folders::logs(&self.with.config, &pod);
        let recalled = tokio::task::spawn_blocking(move || {
            observe::recall_from_logs(&pod, &logs, &mut seen, Instant::now());
            seen
        });
        self.seen = recalled.await.unwrap_or_default();
        self.first_start = self.seen.runs.is_empty().then_some(self.arrived);
        if self.status().is_terminal() {
            self.seen.end_by(Instant::now() + self.wish.pod.grace());
        }
        self.take_wish(self.wish.clone());
    }

    async fn look(&mut self) -> bool {
        let began = Instant::now();
        let node_ip = self.with.node.current().ips.first().copied();
        let looking = observe::observe(&*self.with.runtime.service, &self.wish.pod, &mut self.seen, node_ip);
        let fault = match tokio::time::timeout(self.with.runtime.timeout, looking).await {
            Ok(outcome) => outcome.err().map(|status| status.message().to_owned()),
            Err(elapsed) => Some(elapsed.to_string()),
        };
        RELIST.observe(&[], began.elapsed());
        fault
            .inspect(|cause| tracing::debug!(pod = self.wish.pod.title(), cause, "the runtime does not answer"))
            .is_none()
    }

    fn take_wish(&mut self, wish: Wish) {
        let before = std::mem::replace(&mut self.wish, wish);
        let now = Instant::now();
        let pod = self.pod();
        if !Arc::ptr_eq(&before.pod, &pod) {
            if let Some(volumes) = &self.holdings.volumes {
                volumes.update(pod.clone());
            }
            // An edit may have mended what failed; a pull waits out its back-off unless its image is another.
            let image = |pod: &Pod, name: &str| pod.containers().find(|of| of.name == name).map(|of| of.image.clone());
            if (&before.pod.spec, &before.pod.metadata.annotations) != (&pod.spec, &pod.metadata.annotations) {
                self.seen.setbacks.retain(|lane, setback| match lane {
                    Lane::Start(name) => {
                        setback.reason == Reason::ErrImagePull && image(&before.pod, name) == image(&pod, name)
                    }
                    _ => false,
                });
            }
        }
        self.seen.removed = self.wish.removed;
        if self.wish.removed || pod.metadata.deletion_timestamp.is_some() {
            // Even a forced deletion leaves a preStop hook a second.
            let grace = pod.metadata.deletion_grace_period_seconds.map_or(pod.grace(), seconds);
            self.seen.end_by(now + grace.max(Duration::from_secs(1)));
        }
        if let Some(ending) = self.wish.ending.clone() {
            self.end(ending, now);
        }
        if let Gate::Refused(refusal) = self.wish.gate.clone() {
            self.refuse(refusal);
        }
    }

    fn end(&mut self, ending: Ending, now: Instant) {
        let own = self.wish.pod.grace();
        self.seen.end_by(now + ending.grace.map_or(own, |grace| grace.min(own)));
        self.seen.abrupt |= ending.grace == Some(Duration::ZERO);
        self.ended.get_or_insert(ending);
    }

    fn refuse(&mut self, refusal: Refusal) {
        if self.refusal.is_none() {
            self.with.events.pod(&self.wish.pod, Kind::Warning, &refusal.reason, &refusal.message);
            self.refusal = Some(refusal);
            self.seen.end_by(Instant::now());
        }
    }

    /// Ends a pod that is past its active deadline; otherwise says when that is.
    fn mind_deadline(&mut self, now: Instant) -> Option<Instant> {
        let allowed = self.wish.pod.spec().active_deadline_seconds.filter(|_| self.seen.end.is_none())?;
        let deadline = self.began() + seconds(allowed);
        if now < deadline {
            return Some(deadline);
        }
        let reason = "DeadlineExceeded";
        let message = "Pod was active on the node longer than the specified deadline";
        self.with.events.pod(&self.wish.pod, Kind::Normal, reason, message);
        self.end(Ending { reason: reason.into(), message: message.into(), grace: None, disruption: false }, now);
        None
    }

    /// Plans, starts the steps and publishes the status. Returns when to do so again.
    fn think(&mut self) -> Option<Instant> {
        let pod = self.pod();
        let now = Instant::now();
        let deadline = self.mind_deadline(now);
        if self.wish.gate == Gate::Shut && self.seen.end.is_none() {
            return deadline;
        }
        self.seen.resize_due = self.holdings.pod_limits.as_deref().is_some_and(|applied| {
            let sizes = self.with.sizer.sizes(&pod, &self.seen.runs);
            *applied != sizes.pod || !sizes.containers.is_empty()
        });
        let plan = loop {
            let plan = plan::plan(&pod, &self.seen, now);
            if plan.verdicts.is_empty() {
                break plan;
            }
            plan.verdicts.into_iter().for_each(|verdict| self.accept(verdict, now));
        };
        if self.seen.end.is_some() {
            self.ending.cancel();
        }
        plan.steps.into_iter().for_each(|step| self.launch(step, now));
        self.tend_probers();
        self.publish(now);
        plan.wake.into_iter().chain(deadline).min()
    }

    fn accept(&mut self, verdict: Verdict, now: Instant) {
        if let Verdict::Condemn { id, why, .. } = &verdict
            && let Some(run) =
                self.seen.runs.iter().find(|run| run.id == *id && run.is_running() && run.stopping.is_none())
        {
            let name = &run.name;
            let message = match why {
                StopReason::PodEnding | StopReason::SandboxLost => format!("Stopping container {name}"),
                StopReason::SpecChanged => format!("Container {name} definition changed, will be restarted"),
                StopReason::Liveness => format!("Container {name} failed liveness probe, will be restarted"),
                StopReason::Startup => format!("Container {name} failed startup probe, will be restarted"),
                StopReason::PostStartFailed => "FailedPostStartHook".to_owned(),
            };
            self.with.events.container(&self.wish.pod, name, Kind::Normal, "Killing", message);
        }
        self.seen.accept(&self.wish.pod, verdict, now);
    }
}

/// For a past moment that only the wall clock has noted. A clock that has been set back makes it the present.
fn instant_of(moment: Timestamp) -> Instant {
    let now = Instant::now();
    let age = Timestamp::now().duration_since(moment).try_into().unwrap_or_default();
    now.checked_sub(age).unwrap_or(now)
}
