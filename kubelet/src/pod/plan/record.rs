//! How decisions and steps change what has been seen.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;

use super::{Decision, Step};
use crate::pod::failure::Reason;
use crate::pod::observed::{FailedStep, Observed, StepKey, Stopping};
use crate::spec::PodExt;

impl Observed {
    /// Notes a decision. A deadline only ever comes closer.
    pub fn apply_decision(&mut self, pod: &Pod, decision: Decision, now: Instant) {
        match decision {
            Decision::Finished => self.end_by(now + pod.grace()),
            Decision::RestartAll => self.round += 1,
            Decision::StopContainer { id, why, deadline } => {
                let Some(run) = self.run_mut(&id) else { return };
                let hooks = pod.containers().find(|of| of.name == run.name).and_then(|of| of.lifecycle.as_ref());
                let hook_done = hooks.is_none_or(|hooks| hooks.pre_stop.is_none());
                let fresh = Stopping { why, deadline, hook_done, signalled: None };
                let stopping = run.stopping.get_or_insert(fresh);
                stopping.deadline = stopping.deadline.min(deadline);
            }
        }
    }

    pub fn end_by(&mut self, deadline: Instant) {
        if self.end.is_none() {
            // What held up the pod's start must not hold up its end.
            self.failed_steps.remove(&StepKey::Pod);
        }
        self.end = Some(self.end.map_or(deadline, |end| end.min(deadline)));
    }

    pub fn begin(&mut self, step: &Step) {
        self.busy.insert(step.key());
        match step {
            Step::Release => (self.prepared, self.mounted) = (false, false),
            Step::ResumePostStart { id, .. } => {
                self.run_mut(id).into_iter().for_each(|run| run.post_start_interrupted = false);
            }
            Step::Stop { id, .. } => {
                if let Some(stopping) = self.run_mut(id).and_then(|run| run.stopping.as_mut()) {
                    stopping.signalled = Some(stopping.deadline);
                }
            }
            _ => {}
        }
    }

    /// Notes a step that succeeded, as far as the runtime will not show it.
    pub fn complete(&mut self, step: &Step, now: Instant) {
        self.failed_steps.remove(&step.key());
        match step {
            Step::Prepare => self.prepared = true,
            Step::Mount => self.mounted = true,
            Step::Release => self.released = true,
            Step::PreStop { id } => {
                if let Some(stopping) = self.run_mut(id).and_then(|run| run.stopping.as_mut()) {
                    stopping.hook_done = true;
                }
            }
            // A runtime that still shows the container as running is not asked again at once.
            Step::Stop { .. } => {
                let pause = FailedStep {
                    reason: Reason::StillRunning,
                    message: String::new(),
                    at: now,
                    delay: Duration::from_secs(1),
                };
                self.failed_steps.insert(step.key(), pause);
            }
            Step::StopSandbox { id } => {
                self.sandboxes
                    .iter_mut()
                    .filter(|sandbox| sandbox.id == *id)
                    .for_each(|sandbox| sandbox.stopped = true);
            }
            Step::RemoveContainer { id } => {
                self.runs.retain(|run| run.id != *id);
                self.failed_steps.remove(&StepKey::Stop(id.clone()));
            }
            Step::CreateSandbox { .. }
            | Step::Start { .. }
            | Step::ResumePostStart { .. }
            | Step::Resize
            | Step::RemoveSandbox { .. }
            | Step::Clear => {}
        }
    }
}
