//! What to do next for one pod, and when to look again. No I/O happens here.

mod record;
#[cfg(test)]
mod simulation;
mod start;
mod stop;

use std::time::{Duration, Instant};

use coracle_base::id::{ContainerId, SandboxId};
use k8s_openapi::api::core::v1::Pod;

use super::observed::{FailedStep, Observed, Run, State, StepKey, StopReason};
use super::progress;
use crate::spec::{Member, PodExt};

/// The runs of a container that are kept, with their logs: the current one and the one before.
const RUNS_KEPT: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Make the pod's folder and cgroup.
    Prepare,
    Mount,
    CreateSandbox {
        attempt: u32,
    },
    /// Pull, create, start and run the postStart hook. `created` is a container that a crash left unstarted.
    Start {
        name: String,
        attempt: u32,
        sandbox: SandboxId,
        created: Option<ContainerId>,
    },
    /// Wait for a postStart hook that an earlier daemon began.
    ResumePostStart {
        name: String,
        id: ContainerId,
    },
    Resize,
    PreStop {
        id: ContainerId,
    },
    Stop {
        id: ContainerId,
        grace: Duration,
    },
    StopSandbox {
        id: SandboxId,
    },
    RemoveContainer {
        id: ContainerId,
    },
    RemoveSandbox {
        id: SandboxId,
    },
    /// Give back what `Prepare` and `Mount` took.
    Release,
    /// Remove the last traces of the pod.
    Clear,
}

impl Step {
    pub fn key(&self) -> StepKey {
        match self {
            Self::Prepare | Self::CreateSandbox { .. } | Self::Release | Self::Clear => StepKey::Pod,
            Self::Mount => StepKey::Volumes,
            Self::Resize => StepKey::Resize,
            Self::Start { name, .. } | Self::ResumePostStart { name, .. } => StepKey::Start(name.clone()),
            Self::PreStop { id } | Self::Stop { id, .. } => StepKey::Stop(id.clone()),
            Self::StopSandbox { id } => StepKey::StopSandbox(id.clone()),
            Self::RemoveContainer { id } => StepKey::Remove(id.clone()),
            Self::RemoveSandbox { id } => StepKey::RemoveSandbox(id.clone()),
        }
    }
}

/// A decision that takes no time: it is noted in [`Observed`], and the pod is planned again.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Finished,
    RestartAll,
    StopContainer { id: ContainerId, why: StopReason, deadline: Instant },
}

#[derive(Debug, Default)]
pub struct Plan {
    pub decisions: Vec<Decision>,
    /// A step whose key is busy replaces the one in it.
    pub steps: Vec<Step>,
    pub wake: Option<Instant>,
}

struct Planner<'a> {
    pod: &'a Pod,
    members: &'a [Member<'a>],
    seen: &'a Observed,
    now: Instant,
    plan: Plan,
}

pub fn plan(pod: &Pod, seen: &Observed, now: Instant) -> Plan {
    let members = pod.members();
    let mut planner = Planner { pod, members: &members, seen, now, plan: Plan::default() };
    if seen.end.is_none() && progress::is_round_over(pod, &members, seen) {
        planner.plan.decisions.push(Decision::RestartAll);
    } else if seen.end.is_none() && progress::is_finished(pod, &members, seen) {
        planner.plan.decisions.push(Decision::Finished);
    } else {
        planner.decide_stops();
    }
    if planner.plan.decisions.is_empty() {
        planner.stop_containers();
        planner.stop_sandboxes();
        match seen.end {
            None => planner.bring_up(),
            Some(_) => planner.tear_down(),
        }
        for failed_step in seen.failed_steps.values() {
            planner.is_due(failed_step.at + FailedStep::SHOWN);
        }
    }
    planner.plan
}

impl<'a> Planner<'a> {
    /// Whether the time has come. If not, the plan wakes then.
    fn is_due(&mut self, time: Instant) -> bool {
        if time > self.now {
            self.plan.wake = Some(self.plan.wake.map_or(time, |wake| wake.min(time)));
        }
        time <= self.now
    }

    /// Adds the step unless its key is busy or waits to retry, and says whether it did.
    fn take(&mut self, step: Step) -> bool {
        let key = step.key();
        let free = !self.seen.busy.contains(&key)
            && self
                .seen
                .failed_steps
                .get(&key)
                .is_none_or(|failed_step| self.is_due(failed_step.at + failed_step.delay));
        if free {
            self.plan.steps.push(step);
        }
        free
    }

    fn member(&self, run: &Run) -> Option<&'a Member<'a>> {
        self.members.iter().find(|member| member.name() == run.name)
    }

    fn tear_down(&mut self) {
        let seen = self.seen;
        if !seen.has_stopped() || seen.busy.contains(&StepKey::Resize) || seen.busy.contains(&StepKey::Volumes) {
            return;
        }
        // A hook that outlasts its container may never return, and ends with the worker.
        let idle = seen.busy.iter().all(|key| matches!(key, StepKey::Stop(_) | StepKey::StopSandbox(_)));
        if !seen.released {
            self.take(Step::Release);
        } else if seen.removed && idle {
            self.take(Step::Clear);
        }
    }

    /// Removes old runs, and the old sandboxes that then hold none.
    fn collect(&mut self) {
        let seen = self.seen;
        for member in self.members {
            // Runs that are known only by their logs share the empty id, so none can be removed without the others.
            for run in seen.history(member.name()).skip(RUNS_KEPT).filter(|run| !run.is_running() && !run.id.is_empty())
            {
                self.take(Step::RemoveContainer { id: run.id.clone() });
            }
        }
        for run in seen.runs.iter().filter(|run| run.state == State::Created && !seen.is_starting(&run.name)) {
            if !self.can_start(run) {
                self.take(Step::RemoveContainer { id: run.id.clone() });
            }
        }
        for sandbox in seen.sandboxes.iter().skip(1).filter(|sandbox| sandbox.stopped) {
            if !seen.runs.iter().any(|run| run.sandbox == sandbox.id && !run.lost) {
                self.take(Step::RemoveSandbox { id: sandbox.id.clone() });
            }
        }
    }

    /// Whether a container that was created is still the one that is wanted.
    fn can_start(&self, run: &Run) -> bool {
        self.seen.sandbox().is_some_and(|sandbox| sandbox.id == run.sandbox)
            && run.round == self.seen.round
            && self.member(run).is_some_and(|member| !progress::is_outdated(member, run))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod::observed::Exit;
    use crate::spec::pod;

    #[test]
    fn old_runs_are_removed_only_by_an_id_of_their_own() {
        let pod = pod("containers: [{name: a}]");
        let now = Instant::now();
        let runs = [("a3", 3), ("a2", 2), ("a1", 1), ("", 0)].map(|(id, attempt)| {
            let state = State::Exited(Exit::unknown(None, now));
            Run { id: id.into(), name: "a".into(), attempt, state, ..Run::default() }
        });
        let seen = Observed { runs: runs.into(), ..Observed::default() };
        assert_eq!(plan(&pod, &seen, now).steps, [Step::RemoveContainer { id: "a1".into() }, Step::Prepare]);
    }

    #[test]
    fn a_sidecar_that_was_stopped_after_the_work_starts_nothing_over() {
        let rule = "{action: RestartAllContainers, exitCodes: {operator: NotIn, values: [0]}}";
        let sidecar = format!("{{name: side, restartPolicy: Always, restartPolicyRules: [{rule}]}}");
        let pod = pod(&format!("restartPolicy: Never, initContainers: [{sidecar}], containers: [{{name: main}}]"));
        let now = Instant::now();
        let decide = |exits: [(i32, &str, i64); 2]| {
            let runs = ["main", "side"].into_iter().zip(exits).map(|(name, (code, reason, second))| {
                let finished = jiff::Timestamp::from_second(second).ok();
                let exit = Exit { code, reason: reason.into(), finished, ..Exit::unknown(None, now) };
                Run { id: name.into(), name: name.into(), state: State::Exited(exit), ..Run::default() }
            });
            plan(&pod, &Observed { runs: runs.collect(), ..Observed::default() }, now).decisions
        };
        assert!(matches!(decide([(0, "Completed", 1), (143, "Error", 2)])[..], [Decision::Finished]));
        assert!(matches!(decide([(0, "Completed", 2), (1, "Error", 1)])[..], [Decision::RestartAll]));
        assert!(matches!(decide([(255, "Unknown", 1), (255, "Unknown", 2)])[..], [Decision::RestartAll]));
        assert!(crate::pod::restart_policy::outlives_its_sandbox(&pod));
    }

    #[test]
    fn an_interrupted_post_start_hook_is_resumed_and_holds_up_the_next_container() {
        let pod = pod("containers: [{name: a}, {name: b}]");
        let sandbox = crate::pod::observed::Sandbox { id: "s".into(), attempt: 0, ready: true, stopped: false };
        let state = State::Running { since: jiff::Timestamp::UNIX_EPOCH };
        let run = Run { id: "a0".into(), name: "a".into(), sandbox: "s".into(), state, ..Run::default() };
        let runs = vec![Run { post_start_interrupted: true, ..run }];
        let mut seen =
            Observed { sandboxes: vec![sandbox], runs, prepared: true, mounted: true, ..Observed::default() };
        let resume = Step::ResumePostStart { name: "a".into(), id: "a0".into() };
        assert!(!progress::has_started(&pod.members()[0], &seen.runs[0], &seen));
        assert_eq!(plan(&pod, &seen, Instant::now()).steps, std::slice::from_ref(&resume));
        seen.begin(&resume);
        assert_eq!(plan(&pod, &seen, Instant::now()).steps, []);
        seen.busy.clear();
        assert!(matches!(&plan(&pod, &seen, Instant::now()).steps[..], [Step::Start { name, .. }] if name == "b"));
    }
}
