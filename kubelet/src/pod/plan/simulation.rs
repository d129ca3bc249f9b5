//! Random pods live random lives against a make-believe runtime: exits, failed steps, failed probes, lost
//! sandboxes, restarts of the daemon and deletions. The plan and the status must keep their promises throughout.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use coracle_base::id::{ContainerId, SandboxId};
use fastrand::Rng;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus};

use super::{Decision, Step, plan};
use crate::pod::failure::Reason;
use crate::pod::observed::{Backoff, Exit, FailedStep, Observed, Run, Sandbox, State, StopReason};
use crate::pod::status::{Inputs, status};
use crate::pod::{observe, progress};
use crate::spec::{PodExt, RestartPolicy, Role, StatusExt};

const TICK: Duration = Duration::from_millis(500);
const ALL_ON_1: &str = "restartPolicyRules: [{action: RestartAllContainers, exitCodes: {operator: In, values: [1]}}]";

struct World {
    random: Rng,
    pod: Pod,
    now: Instant,
    /// The runtime's truth and the worker's notes in one, since the worker observes before each plan.
    seen: Observed,
    running: Vec<Step>,
    status: PodStatus,
    deleted: bool,
    cleared: bool,
    starts: HashMap<String, u32>,
    /// The round in which each container's latest start was planned.
    rounds: HashMap<String, u32>,
    /// When each container that ignores its signal is killed.
    kills: HashMap<ContainerId, Instant>,
}

fn random_pod(random: &mut Rng) -> Pod {
    let container = |random: &mut Rng, name: String, lasting: bool| {
        let hook = if lasting && random.bool() { "lifecycle: {preStop: {sleep: {seconds: 1}}}," } else { "" };
        let probe = if lasting && random.bool() { "startupProbe: {}," } else { "" };
        let policy = match random.u8(..12) {
            2 if lasting && name.starts_with("init") => &format!("restartPolicy: Always, {ALL_ON_1}"),
            _ if lasting && name.starts_with("init") => "restartPolicy: Always",
            2 => &format!("restartPolicy: Never, {ALL_ON_1}"),
            0 => "restartPolicy: Never",
            1 => "restartPolicy: OnFailure",
            _ => "",
        };
        format!("{{name: {name}, image: i, {hook} {probe} {policy}}}")
    };
    let inits = (0..random.usize(..4)).map(|n| (n, random.bool())).collect::<Vec<_>>();
    let inits: Vec<_> = inits.into_iter().map(|(n, lasting)| container(random, format!("init{n}"), lasting)).collect();
    let mains: Vec<_> = (0..random.usize(1..4)).map(|n| container(random, format!("main{n}"), true)).collect();
    crate::spec::pod(&format!(
        "restartPolicy: {}, terminationGracePeriodSeconds: {}, initContainers: [{}], containers: [{}], ephemeralContainers: [{}]",
        ["Always", "OnFailure", "Never"][random.usize(..3)],
        random.u32(..10),
        inits.join(", "),
        mains.join(", "),
        if random.bool() { "{name: debug, image: i}" } else { "" },
    ))
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let pod = random_pod(&mut random);
        let seen = Observed::default();
        let status = PodStatus::default();
        let starts = HashMap::new();
        let kills = HashMap::new();
        Self {
            random,
            pod,
            now: Instant::now(),
            seen,
            running: Vec::new(),
            status,
            deleted: false,
            cleared: false,
            starts,
            rounds: HashMap::new(),
            kills,
        }
    }

    fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    fn exit(&mut self, id: &ContainerId, code: i32) {
        let exit = Exit { code, ..Exit::unknown(None, self.now) };
        if let Some(run) = self.seen.run_mut(id).filter(|run| run.is_running()) {
            run.state = State::Exited(exit);
        }
    }

    fn mishaps(&mut self) {
        for run in self.seen.runs.clone().iter().filter(|run| run.is_running()) {
            if self.one_in(if run.name.starts_with("init") { 6 } else { 25 }) {
                let code = i32::from(self.one_in(4));
                self.exit(&run.id, code);
            } else if self.one_in(3) {
                self.seen.run_mut(&run.id).unwrap().startup_passed = true;
            } else if run.name.starts_with("main") && self.one_in(100) {
                let decision = Decision::StopContainer {
                    id: run.id.clone(),
                    why: StopReason::Liveness,
                    deadline: self.now + self.pod.grace(),
                };
                self.seen.apply_decision(&self.pod, decision, self.now);
            }
        }
        if self.one_in(150) {
            self.seen.sandboxes.iter_mut().for_each(|sandbox| sandbox.ready = false);
        }
        if self.one_in(40) {
            self.restart_daemon();
        }
    }

    /// The worker's notes are lost. After a reboot, so is all that the runtime had, and only the status is left.
    fn restart_daemon(&mut self) {
        let Observed { mut runs, mut sandboxes, .. } = std::mem::take(&mut self.seen);
        (self.running, self.kills) = Default::default();
        runs.iter_mut().for_each(|run| run.stopping = None);
        sandboxes.iter_mut().for_each(|sandbox| sandbox.stopped = false);
        let round = runs.iter().map(|run| run.round).max().unwrap_or(0);
        self.seen = Observed { runs, sandboxes, round, ..Observed::default() };
        if self.one_in(4) {
            self.seen = observe::from_status(&self.status, self.now);
            for run in self.seen.runs.clone() {
                self.exit(&run.id, 137);
            }
        }
        if self.status.is_terminal() {
            self.seen.end_by(self.now);
        }
    }

    /// Carries out a step, or returns false while it is still at work.
    fn carry_out(&mut self, step: &Step) -> bool {
        match step {
            Step::CreateSandbox { attempt } => {
                assert!(self.seen.is_quiet() && self.seen.sandbox().is_none());
                let id = format!("sandbox{}", self.random.u64(..));
                self.seen
                    .sandboxes
                    .insert(0, Sandbox { id: id.into(), attempt: *attempt, ready: true, stopped: false });
            }
            Step::Start { .. } if self.seen.end.is_some() => {}
            Step::Start { name, attempt, sandbox, .. } => self.start(name, *attempt, sandbox),
            // A hook may never return.
            Step::PreStop { id } => return id.ends_with(['0', '2', '4', '6', '8']),
            Step::Stop { id, grace } => {
                let killed = self.now >= *self.kills.entry(id.clone()).or_insert(self.now + *grace);
                if !killed && id.ends_with(['0', '1', '2']) {
                    return false;
                }
                self.exit(id, if killed { 137 } else { 0 });
            }
            Step::StopSandbox { id } => {
                assert!(!self.seen.runs.iter().any(|run| run.is_running() && run.sandbox == *id));
                self.seen
                    .sandboxes
                    .iter_mut()
                    .filter(|sandbox| sandbox.id == *id)
                    .for_each(|sandbox| sandbox.ready = false);
            }
            Step::RemoveSandbox { id } => self.seen.sandboxes.retain(|sandbox| sandbox.id != *id),
            Step::Release => {
                assert!(self.seen.is_quiet() && self.seen.sandbox().is_none() && self.status.is_terminal())
            }
            Step::Clear => self.cleared = true,
            Step::Prepare
            | Step::Mount
            | Step::Resize
            | Step::ResumePostStart { .. }
            | Step::RemoveContainer { .. } => {}
        }
        true
    }

    fn start(&mut self, name: &str, attempt: u32, sandbox: &SandboxId) {
        let members = self.pod.members();
        let at = members.iter().position(|member| member.name() == name).unwrap();
        let member = &members[at];
        let starts = self.starts.entry(name.to_owned()).or_default();
        assert!(!self.seen.runs.iter().any(|run| run.name == name && run.is_running()), "{name} runs twice at once");
        assert_eq!(attempt, *starts, "the restart count of {name}");
        let own_policy = member.container.restart_policy.as_deref().map(RestartPolicy::named);
        let is_for_new_sandbox = member.role == Role::Init
            && crate::pod::restart_policy::outlives_its_sandbox(&self.pod)
            && self.seen.latest(name).is_some_and(Run::succeeded);
        let round = self.rounds[name];
        let is_for_new_round = self.seen.latest(name).is_some_and(|run| run.round < round);
        let once = member.role == Role::Ephemeral
            || own_policy.unwrap_or(self.pod.restart_policy()) == RestartPolicy::Never
                && !is_for_new_sandbox
                && !is_for_new_round;
        let mut beside = self.seen.runs.iter().filter(|run| run.is_running() && run.name != "debug");
        assert!(name == "debug" || beside.all(|run| run.round == round), "{name} runs beside another round");
        assert!(!once || *starts == 0, "{name} runs a second time");
        assert!(self.seen.mounted && !self.status.is_terminal());
        *starts += 1;
        for earlier in members[..at].iter().filter(|_| member.role != Role::Ephemeral) {
            let run = self.seen.latest(earlier.name()).filter(|run| run.sandbox == *sandbox && run.round == round);
            match earlier.role {
                Role::Init => {
                    assert!(run.is_some_and(Run::succeeded), "{name} starts before {} is done", earlier.name())
                }
                Role::Sidecar => assert!(run.is_some(), "{name} starts before {}", earlier.name()),
                Role::Main | Role::Ephemeral => {}
            }
        }
        if let Some(run) = self.seen.latest(name) {
            let backoff = Backoff::after(progress::wait(member, run, &self.seen), Duration::from_secs(20), self.now);
            self.seen.backoffs.insert(name.to_owned(), backoff);
        }
        let id = self.random.u64(..).to_string();
        let state = State::Running { since: Timestamp::UNIX_EPOCH };
        self.seen.runs.insert(
            0,
            Run {
                id: id.into(),
                name: name.to_owned(),
                sandbox: sandbox.to_owned(),
                attempt,
                round,
                state,
                ..Run::default()
            },
        );
    }

    fn sync(&mut self) {
        if self.deleted && !self.seen.removed {
            self.seen.removed = true;
            self.seen.end_by(self.now + self.pod.grace());
        }
        let steps = loop {
            let plan = plan(&self.pod, &self.seen, self.now);
            if plan.decisions.is_empty() {
                let awaited = plan.wake.is_some() || !plan.steps.is_empty() || !self.running.is_empty();
                assert!(
                    awaited || self.status.is_terminal() || !self.seen.is_quiet() || self.seen.has_stopped(),
                    "the pod is stuck"
                );
                break plan.steps;
            }
            plan.decisions.into_iter().for_each(|decision| self.seen.apply_decision(&self.pod, decision, self.now));
        };
        for step in steps {
            self.check_stop_order(&step);
            if let Step::Start { name, .. } = &step {
                self.rounds.insert(name.clone(), self.seen.round);
            }
            self.seen.begin(&step);
            self.running.retain(|other| other.key() != step.key());
            self.running.push(step);
        }
        self.publish();
    }

    fn check_stop_order(&self, step: &Step) {
        let Step::Stop { id, .. } = step else { return };
        let run = self.seen.runs.iter().find(|run| run.id == *id).unwrap();
        let stopping = run.stopping.as_ref().unwrap();
        if self.now < stopping.deadline {
            assert!(stopping.hook_done, "{} is signalled during its hook", run.name);
            let sidecar =
                self.pod.members().iter().any(|member| member.name() == run.name && member.role == Role::Sidecar);
            let mains_run = self.seen.runs.iter().any(|main| main.name.starts_with("main") && main.is_running());
            assert!(
                !(sidecar && mains_run && stopping.signalled.is_none()),
                "{} stops before the main containers",
                run.name
            );
        }
    }

    fn publish(&mut self) {
        let before = &self.status;
        let clock = Timestamp::UNIX_EPOCH;
        let pod = &self.pod;
        let seen = &self.seen;
        let now = self.now;
        let after = status(&Inputs {
            pod,
            seen,
            previous: before,
            published: None,
            ending: None,
            pending_resize: None,
            host_ips: &[],
            runtime_name: "r",
            now,
            clock,
        });
        let rank = |status: &PodStatus| {
            ["Running", "Succeeded", "Failed"].iter().position(|phase| Some(*phase) == status.phase.as_deref())
        };
        assert!(rank(&after) >= rank(before) && (!before.is_terminal() || after == *before), "the phase went back");
        let ready =
            after.conditions.iter().flatten().any(|condition| condition.type_ == "Ready" && condition.status == "True");
        assert!(!after.is_terminal() || (!ready && !seen.runs.iter().any(Run::is_running)));
        for (old, new) in before.containers().zip(after.containers()) {
            assert!(new.restart_count >= old.restart_count, "the restart count of {} went back", new.name);
        }
        self.status = after;
    }

    fn tick(&mut self, troubled: bool) {
        self.now += TICK;
        if troubled {
            self.mishaps();
        }
        self.sync();
        for step in self.running.clone() {
            if !self.running.contains(&step) || (troubled && self.random.bool()) {
                continue;
            }
            if troubled && self.one_in(10) {
                self.seen.failed_steps.insert(
                    step.key(),
                    FailedStep { reason: Reason::FailedMount, message: String::new(), at: self.now, delay: TICK * 2 },
                );
            } else if self.carry_out(&step) {
                self.seen.complete(&step, self.now);
            } else {
                continue;
            }
            self.seen.busy.remove(&step.key());
            self.running.retain(|other| *other != step);
            if !self.cleared {
                self.sync();
            }
        }
    }
}

#[test]
fn pods_keep_their_promises_through_random_lives() {
    let mut restarted = 0;
    let mut finished = 0;
    let mut started_over = 0;
    for seed in 0..400 {
        println!("seed {seed}");
        let mut world = World::new(seed);
        for _ in 0..world.random.u32(..200) {
            world.tick(true);
        }
        restarted += usize::from(world.starts.values().any(|starts| *starts > 1));
        finished += usize::from(world.status.is_terminal());
        started_over += usize::from(world.rounds.values().any(|round| *round > 0));
        world.deleted = true;
        for _ in 0..world.random.u32(..6) {
            if !world.cleared {
                world.tick(true);
            }
        }
        // The grace period, the least wait for a kill, and a tick or two for each step.
        let deadline = world.now + world.pod.grace() + Duration::from_secs(9);
        while !world.cleared {
            assert!(world.now < deadline, "the deletion does not end");
            world.tick(false);
        }
    }
    assert!(started_over > 10, "too few pods started over: {started_over}");
    assert!(restarted > 100 && finished > 50, "too few lives were eventful: {restarted} and {finished}");
}
