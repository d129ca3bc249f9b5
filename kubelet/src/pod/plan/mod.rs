//! What to do next for one pod, and when to look again. No I/O happens here.

mod notes;
#[cfg(test)]
mod simulation;
mod start;
mod stop;

use std::time::{Duration, Instant};

use coracle_base::id::{ContainerId, SandboxId};
use k8s_openapi::api::core::v1::Pod;

use super::progress;
use super::seen::{Lane, Run, Seen, Setback, State, StopReason};
use crate::spec::{Member, PodExt};

/// The runs of a container that are kept, with their logs: the current one and the one before.
const RUNS_KEPT: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Grant devices and make the cgroup.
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
    pub fn lane(&self) -> Lane {
        match self {
            Self::Prepare | Self::CreateSandbox { .. } | Self::Release | Self::Clear => Lane::Pod,
            Self::Mount => Lane::Volumes,
            Self::Resize => Lane::Resize,
            Self::Start { name, .. } => Lane::Start(name.clone()),
            Self::PreStop { id } | Self::Stop { id, .. } => Lane::Stop(id.clone()),
            Self::StopSandbox { id } => Lane::StopSandbox(id.clone()),
            Self::RemoveContainer { id } => Lane::Remove(id.clone()),
            Self::RemoveSandbox { id } => Lane::RemoveSandbox(id.clone()),
        }
    }
}

/// A decision that takes no time: it is noted in [`Seen`], and the pod is planned again.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Finished,
    Condemn { id: ContainerId, why: StopReason, deadline: Instant },
}

#[derive(Debug, Default)]
pub struct Plan {
    pub verdicts: Vec<Verdict>,
    /// A step whose lane is busy replaces the one in it.
    pub steps: Vec<Step>,
    pub wake: Option<Instant>,
}

struct Planner<'a> {
    pod: &'a Pod,
    members: &'a [Member<'a>],
    seen: &'a Seen,
    now: Instant,
    plan: Plan,
}

pub fn plan(pod: &Pod, seen: &Seen, now: Instant) -> Plan {
    let members = pod.members();
    let mut planner = Planner { pod, members: &members, seen, now, plan: Plan::default() };
    if seen.end.is_none() && progress::is_finished(pod, &members, seen) {
        planner.plan.verdicts.push(Verdict::Finished);
    } else {
        planner.condemn();
    }
    if planner.plan.verdicts.is_empty() {
        planner.stop_containers();
        planner.stop_sandboxes();
        match seen.end {
            None => planner.go_forward(),
            Some(_) => planner.wind_up(),
        }
        for setback in seen.setbacks.values() {
            planner.is_due(setback.at + Setback::SHOWN);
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

    /// Adds the step unless its lane is busy or waits to retry, and says whether it did.
    fn take(&mut self, step: Step) -> bool {
        let lane = step.lane();
        let free = !self.seen.busy.contains(&lane)
            && self.seen.setbacks.get(&lane).is_none_or(|setback| self.is_due(setback.at + setback.delay));
        if free {
            self.plan.steps.push(step);
        }
        free
    }

    fn member(&self, run: &Run) -> Option<&'a Member<'a>> {
        self.members.iter().find(|member| member.name() == run.name)
    }

    fn wind_up(&mut self) {
        let seen = self.seen;
        if !seen.has_stopped() || seen.busy.contains(&Lane::Resize) || seen.busy.contains(&Lane::Volumes) {
            return;
        }
        // A hook that outlasts its container may never return, and ends with the worker.
        let idle = seen.busy.iter().all(|lane| matches!(lane, Lane::Stop(_) | Lane::StopSandbox(_)));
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
            && self.member(run).is_some_and(|member| !progress::is_outdated(member, run))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod::seen::Exit;
    use crate::spec::pod;

    #[test]
    fn old_runs_are_removed_only_by_an_id_of_their_own() {
        let pod = pod("containers: [{name: a}]");
        let now = Instant::now();
        let runs = [("a3", 3), ("a2", 2), ("a1", 1), ("", 0)].map(|(id, attempt)| {
            let state = State::Exited(Exit::unknown(None, now));
            Run { id: id.into(), name: "a".into(), attempt, state, ..Run::default() }
        });
        let seen = Seen { runs: runs.into(), ..Seen::default() };
        assert_eq!(plan(&pod, &seen, now).steps, [Step::RemoveContainer { id: "a1".into() }, Step::Prepare]);
    }
}
