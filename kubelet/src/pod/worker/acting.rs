//! Starting steps, and noting how they ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::{AbortHandle, Id, JoinError};

use super::Worker;
use crate::pod::failure::{Failure, Reason};
use crate::pod::observed::{Backoff, FailedStep};
use crate::pod::plan::Step;
use crate::pod::progress;
use crate::pod::steps::{Acquired, Done, Job};
use crate::resources::Limits;
use crate::spec::PodExt;

/// The first and the longest wait before a step is tried again.
const PULL_RETRY: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(300));
const RETRY: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(10));
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

pub struct RunningStep {
    step: Step,
    task: AbortHandle,
    /// For a restart: the back-off that the container has earned once it has happened.
    backoff: Option<Backoff>,
    began: Instant,
}

impl Worker {
    pub(super) fn start_step(&mut self, step: Step, now: Instant) {
        let pod = self.pod();
        let mut backoff = None;
        match &step {
            Step::Prepare => drop(self.acquired.objects.get_or_insert_with(|| self.handles.objects.for_pod(&pod))),
            Step::Release => self.acquired = Acquired::default(),
            Step::Start { name, .. } => {
                let most = self.handles.config.max_container_restart_period.unwrap_or(LONGEST_BACKOFF);
                let members = pod.members();
                let restarted = members.iter().find(|member| member.name() == name).zip(self.seen.latest(name));
                backoff =
                    restarted.map(|(member, run)| Backoff::after(progress::wait(member, run, &self.seen), most, now));
            }
            _ => {}
        }
        self.seen.begin(&step);
        let job = Job {
            events: self.handles.events.clone(),
            pod,
            acquired: self.acquired.clone(),
            sandboxes: self.seen.sandboxes.clone(),
            runs: self.seen.runs.clone(),
            round: self.seen.round,
            ips: self.seen.ips.clone(),
            began: self.began(),
            ending: self.ending.clone(),
        };
        let task = self.tasks.spawn(self.handles.steps.clone().run(step.clone(), job));
        if let Some(replaced) = self.running.insert(step.key(), RunningStep { step, task, backoff, began: now }) {
            replaced.task.abort();
        }
    }

    /// Returns whether that was the pod's last step.
    pub(super) fn finish_step(&mut self, joined: Result<(Id, Result<Done, Failure>), JoinError>) -> bool {
        let (task, outcome) = joined.unwrap_or_else(|error| {
            (error.id(), Err(Failure { reason: Reason::Cancelled, message: error.to_string() }))
        });
        let Some((key, RunningStep { step, backoff, began, .. })) =
            self.running.extract_if(|_, of| of.task.id() == task).next()
        else {
            return false;
        };
        self.running.shrink_to_fit();
        let reason = outcome.as_ref().err().map(|failure| failure.reason);
        if let (Step::Start { name, .. }, Some(backoff)) = (&step, backoff)
            && matches!(reason, None | Some(Reason::RunContainerError | Reason::PostStartHookError))
        {
            self.seen.backoffs.insert(name.clone(), backoff);
        }
        self.seen.busy.remove(&key);
        match outcome {
            Ok(done) => {
                self.seen.complete(&step, Instant::now());
                self.record_timing(&step, &done, began);
                self.record_result(done);
                step == Step::Clear
            }
            Err(failure) => {
                self.record_failure(&step, failure);
                false
            }
        }
    }

    fn record_timing(&mut self, step: &Step, done: &Done, began: Instant) {
        let (Some(latest), took) = (&mut self.first_start, began.elapsed()) else { return };
        *latest = began + took;
        match (step, done) {
            (Step::Prepare, _) => {
                self.timings.extend([("admission".to_owned(), began - self.arrived), ("cgroup".to_owned(), took)])
            }
            (Step::Mount, _) => self.timings.push(("volumes".to_owned(), took)),
            (Step::CreateSandbox { attempt: 0 }, _) => self.timings.push(("network".to_owned(), took)),
            (Step::Start { name, attempt: 0, .. }, Done::Started { pull }) => {
                self.timings
                    .extend([(format!("pull {name}"), *pull), (format!("create {name}"), took.saturating_sub(*pull))]);
            }
            _ => {}
        }
    }

    fn record_result(&mut self, done: Done) {
        match done {
            Done::Nothing | Done::Started { .. } => {}
            Done::Prepared(placement, limits) => {
                self.acquired.placement = Some(Arc::new(placement));
                self.acquired.pod_limits = Some(Arc::new(limits));
            }
            Done::Mounted(volumes) => {
                volumes.update(self.pod());
                self.acquired.volumes = Some(Arc::new(volumes));
            }
            Done::Resized(sizes) => {
                self.acquired.pod_limits = Some(Arc::new(sizes.pod));
                for (id, resources) in sizes.containers {
                    if let Some(run) = self.seen.run_mut(&id) {
                        run.limits = Some(Limits::of(&resources));
                    }
                }
            }
        }
    }

    fn record_failure(&mut self, step: &Step, Failure { reason, message }: Failure) {
        let key = step.key();
        let now = Instant::now();
        let starting = matches!(step, Step::Prepare | Step::Mount | Step::CreateSandbox { .. });
        if self.seen.end.is_some() && (starting || reason == Reason::Cancelled) {
            return;
        }
        let before = self.seen.failed_steps.get(&key).filter(|before| before.reason == reason);
        // The other failures have had their event.
        if reason == Reason::FailedCleanUp && before.is_none_or(|before| before.message != message) {
            tracing::warn!(
                pod = self.desired.pod.title(),
                cause = message,
                "a step failed, and will be tried again: {step:?}"
            );
        }
        let (first, longest) = if reason == Reason::ErrImagePull { PULL_RETRY } else { RETRY };
        let delay = before.map_or(first, |before| longest.min(before.delay * 2));
        self.seen.failed_steps.insert(key, FailedStep { reason, message, at: now, delay });
    }
}
