//! The steps that bring a pod up and keep it up.

use coracle_base::id::SandboxId;
use k8s_openapi::api::core::v1::Pod;

use super::{Planner, Step};
use crate::pod::observed::{Run, State, StepKey};
use crate::pod::progress;
use crate::spec::{Member, PodExt, Role};

/// A pod that may wait long for a volume takes no address meanwhile. Any other gets its network and its volumes at once.
fn volumes_may_hold_up(pod: &Pod) -> bool {
    pod.spec().volumes.iter().flatten().any(|volume| {
        let api_access = volume.projected.is_some() && volume.name.starts_with("kube-api-access-");
        !(api_access || volume.empty_dir.is_some() || volume.downward_api.is_some())
    })
}

impl Planner<'_> {
    pub(super) fn bring_up(&mut self) {
        let seen = self.seen;
        self.collect();
        for run in seen.runs.iter().filter(|run| run.awaits_post_start()) {
            self.take(Step::ResumePostStart { name: run.name.clone(), id: run.id.clone() });
        }
        if !seen.prepared {
            self.take(Step::Prepare);
            return;
        }
        if !seen.mounted {
            self.take(Step::Mount);
        }
        // A container that restarts for a resize must be down before the pod's cgroup shrinks.
        if seen.resize_due && !seen.runs.iter().any(|run| run.is_running() && run.stopping.is_some()) {
            self.take(Step::Resize);
        }
        if seen.busy.contains(&StepKey::Resize) || self.plan.steps.contains(&Step::Resize) {
            return;
        }
        match seen.sandbox() {
            Some(_) if seen.busy.contains(&StepKey::Pod) || !seen.mounted => {}
            Some(sandbox) => self.start_containers(&sandbox.id),
            None if !seen.mounted && volumes_may_hold_up(self.pod) => {}
            None if seen.is_quiet() && seen.sandboxes.iter().all(|sandbox| sandbox.stopped) => {
                self.take(Step::CreateSandbox { attempt: seen.sandboxes.first().map_or(0, |last| last.attempt + 1) });
            }
            None => {}
        }
    }

    fn start_containers(&mut self, sandbox: &SandboxId) {
        let members = self.members;
        let seen = self.seen;
        // A start that is still in flight belongs to the round before.
        if progress::earlier_round_runs(members, seen)
            || progress::is_round_empty(members, seen) && seen.is_starting_any()
        {
            return;
        }
        let passed = progress::inits_passed(members, seen);
        let initialized = members.get(passed).is_none_or(|next| !matches!(next.role, Role::Init | Role::Sidecar));
        // Main containers start one at a time, so that a postStart hook holds up those after it.
        let mut main_starting = members.iter().any(|main| main.role == Role::Main && seen.is_starting(main.name()));
        for (at, member) in members.iter().enumerate() {
            let its_turn = match member.role {
                Role::Init => at == passed,
                Role::Sidecar => at <= passed,
                Role::Main => initialized && !main_starting,
                Role::Ephemeral => true,
            };
            if its_turn && self.start(member, sandbox) {
                main_starting |= member.role == Role::Main;
            }
        }
    }

    fn start(&mut self, member: &Member, sandbox: &SandboxId) -> bool {
        let seen = self.seen;
        let name = member.name();
        let latest = seen.latest(name);
        let created = seen.runs.iter().find(|run| run.name == name && run.state == State::Created);
        if created.is_some_and(|run| !self.can_start(run)) || latest.is_some_and(|run| !self.may_follow(member, run)) {
            return false;
        }
        self.take(Step::Start {
            name: name.to_owned(),
            attempt: latest.map_or(0, |run| run.attempt + 1),
            sandbox: sandbox.to_owned(),
            created: created.map(|run| run.id.clone()),
        })
    }

    fn may_follow(&mut self, member: &Member, run: &Run) -> bool {
        let wait = progress::wait(member, run, self.seen);
        progress::runs_again(self.pod, member, run, self.seen)
            && run.exit().is_some_and(|exit| self.is_due(exit.noticed + wait))
    }
}
