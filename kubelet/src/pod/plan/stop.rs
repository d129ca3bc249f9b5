//! Which containers must stop, and the order of hooks and signals.

use std::time::Duration;

use super::{Decision, Planner, Step};
use crate::pod::failure::Reason;
use crate::pod::observed::{Run, StepKey, StopReason};
use crate::pod::progress;
use crate::spec::{PodExt, Role};

/// However late its signal comes, a container gets this long before it is killed.
const LEAST_GRACE: Duration = Duration::from_secs(2);

impl Planner<'_> {
    pub(super) fn decide_stops(&mut self) {
        let seen = self.seen;
        for run in seen.runs.iter().filter(|run| run.is_running()) {
            let (why, deadline) = match seen.end {
                Some(end) if run.stopping.as_ref().is_none_or(|stopping| end < stopping.deadline) => {
                    (StopReason::PodEnding, end)
                }
                None if self.member(run).is_some_and(|member| progress::is_superseded(member, run, seen))
                    && run.stopping.as_ref().is_none_or(|stopping| self.now < stopping.deadline) =>
                {
                    (StopReason::RestartAll, self.now)
                }
                None if run.stopping.is_none() => {
                    let Some(why) = self.stop_reason(run) else { continue };
                    (why, self.now + self.pod.grace())
                }
                _ => continue,
            };
            self.plan.decisions.push(Decision::StopContainer { id: run.id.clone(), why, deadline });
        }
    }

    fn stop_reason(&self, run: &Run) -> Option<StopReason> {
        if self.seen.sandbox().is_none_or(|sandbox| sandbox.id != run.sandbox) {
            return Some(StopReason::SandboxLost);
        }
        let failed_step = self.seen.failed_steps.get(&StepKey::Start(run.name.clone()));
        if failed_step.is_some_and(|failed_step| failed_step.reason == Reason::PostStartHookError)
            && !self.seen.is_starting(&run.name)
        {
            return Some(StopReason::PostStartFailed);
        }
        // An ephemeral container may be missing from a copy of the pod that is older than it.
        let member = self.member(run)?;
        let replaceable = matches!(member.role, Role::Main | Role::Sidecar);
        (replaceable && progress::is_outdated(member, run)).then_some(StopReason::SpecChanged)
    }

    pub(super) fn stop_containers(&mut self) {
        let seen = self.seen;
        for run in seen.runs.iter().filter(|run| run.is_running()) {
            let Some(stopping) = &run.stopping else { continue };
            let id = run.id.clone();
            let waits = !stopping.hook_done || self.outlives_others(run, stopping.why);
            if waits && stopping.signalled.is_none() && !self.is_due(stopping.deadline) {
                if !stopping.hook_done {
                    self.take(Step::PreStop { id });
                }
                continue;
            }
            let least = if seen.kill_at_once { Duration::ZERO } else { LEAST_GRACE };
            let grace = stopping.deadline.saturating_duration_since(self.now).max(least);
            if stopping.signalled.is_none_or(|given| stopping.deadline < given) {
                self.plan.steps.push(Step::Stop { id, grace });
            } else {
                self.take(Step::Stop { id, grace });
            }
        }
    }

    /// When the whole pod goes down, a sidecar stays until the containers that started after it are gone.
    fn outlives_others(&self, run: &Run, why: StopReason) -> bool {
        let mut from_here = self.members.iter().skip_while(|member| member.name() != run.name);
        matches!(why, StopReason::PodEnding | StopReason::SandboxLost)
            && from_here.next().is_some_and(|member| member.role == Role::Sidecar)
            && from_here
                .filter(|later| later.role != Role::Ephemeral)
                .any(|later| self.seen.latest(later.name()).is_some_and(Run::is_running))
    }

    pub(super) fn stop_sandboxes(&mut self) {
        let seen = self.seen;
        if seen.busy.contains(&StepKey::Pod) {
            return;
        }
        for (at, sandbox) in seen.sandboxes.iter().enumerate().filter(|(_, sandbox)| !sandbox.stopped) {
            let empty = match at {
                0 => (seen.end.is_some() || !sandbox.ready) && seen.is_quiet(),
                _ => !seen.runs.iter().any(|run| run.is_running() && run.sandbox == sandbox.id),
            };
            if empty {
                self.take(Step::StopSandbox { id: sandbox.id.clone() });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::pod::observed::{FailedStep, Observed, Sandbox, State};
    use crate::pod::plan::plan;
    use crate::spec::pod;

    #[test]
    fn a_failed_post_start_hook_stops_its_own_run_and_not_the_next() {
        let pod = pod("containers: [{name: a}]");
        let now = Instant::now();
        let state = State::Running { since: jiff::Timestamp::UNIX_EPOCH };
        let mut seen = Observed {
            runs: vec![Run { id: "a0".into(), name: "a".into(), sandbox: "s".into(), state, ..Run::default() }],
            sandboxes: vec![Sandbox { id: "s".into(), attempt: 0, ready: true, stopped: false }],
            ..Observed::default()
        };
        let failed_step =
            FailedStep { reason: Reason::PostStartHookError, message: String::new(), at: now, delay: Duration::ZERO };
        seen.failed_steps.insert(StepKey::Start("a".into()), failed_step);
        let why = StopReason::PostStartFailed;
        let deadline = now + pod.grace();
        assert_eq!(plan(&pod, &seen, now).decisions, [Decision::StopContainer { id: "a0".into(), why, deadline }]);
        seen.busy.insert(StepKey::Start("a".into()));
        assert!(plan(&pod, &seen, now).decisions.is_empty());

        // While it is being stopped, it must not count as started, and so become ready.
        seen.busy.clear();
        seen.apply_decision(&pod, Decision::StopContainer { id: "a0".into(), why, deadline }, now);
        assert!(!progress::has_started(&pod.members()[0], &seen.runs[0], &seen));
    }
}
