use std::time::Duration;

use super::*;
use crate::pod::failure::Reason;
use crate::pod::observed::{Backoff, Exit, FailedStep, Run, Sandbox, State, StepKey, StopReason, Stopping};
use crate::pod_table::Restart;
use crate::spec::pod;

fn run(name: &str, attempt: u32, exit_code: Option<i32>, now: Instant) -> Run {
    let exited = |code| State::Exited(Exit { code, reason: "Ended".into(), ..Exit::unknown(None, now) });
    let state = exit_code.map_or(State::Running { since: Timestamp::UNIX_EPOCH }, exited);
    Run {
        id: format!("{name}{attempt}").into(),
        name: name.into(),
        sandbox: "s".into(),
        attempt,
        state,
        ..Run::default()
    }
}

fn seen(runs: Vec<Run>) -> Observed {
    Observed {
        runs,
        sandboxes: vec![Sandbox { id: "s".into(), attempt: 0, ready: true, stopped: false }],
        ..Observed::default()
    }
}

fn stopped(runs: Vec<Run>, now: Instant) -> Observed {
    let mut seen = Observed { end: Some(now), ..seen(runs) };
    seen.sandboxes[0].ready = false;
    seen.sandboxes[0].stopped = true;
    seen
}

/// The phase, each container's state and restarts, and the conditions that hold.
fn story(spec: &str, seen: &Observed, ending: Option<&Termination>, now: Instant) -> String {
    let pod = &pod(spec);
    let previous = &PodStatus::default();
    let clock = Timestamp::UNIX_EPOCH;
    let status = status(&Inputs {
        pod,
        seen,
        previous,
        published: None,
        ending,
        pending_resize: None,
        host_ips: &[],
        runtime_name: "r",
        now,
        clock,
    });
    let containers = status.containers().map(|container| {
        let state = container.state.clone().unwrap();
        let reason = state.waiting.and_then(|of| of.reason).or(state.terminated.and_then(|of| of.reason));
        format!("{}={}/{}", container.name, reason.as_deref().unwrap_or("running"), container.restart_count)
    });
    let holding = status.conditions.iter().flatten().filter(|of| of.status == "True" && !of.type_.starts_with("Pod"));
    let words =
        status.phase.iter().chain(&status.reason).cloned().chain(containers).chain(holding.map(|of| of.type_.clone()));
    words.collect::<Vec<_>>().join(" ")
}

#[test]
fn the_status_tells_upstreams_story() {
    let now = Instant::now();
    let one = "containers: [{name: a}]";
    let with_init = "restartPolicy: Never, initContainers: [{name: i}], containers: [{name: a}]";
    let mut looping = seen(vec![run("a", 1, Some(1), now), run("a", 0, Some(1), now)]);
    looping.backoffs.insert("a".into(), Backoff::after(Duration::ZERO, Duration::MAX, now));
    let mut hooked = seen(vec![run("a", 0, None, now)]);
    hooked.busy.insert(StepKey::Start("a".into()));
    let stopping = Some(Stopping { why: StopReason::PodEnding, deadline: now, hook_done: true, signalled: None });
    let cut_short = stopped(vec![Run { stopping, ..run("i", 0, Some(0), now) }], now);
    for (spec, seen, want) in [
        (one, Observed::default(), "Pending a=ContainerCreating/0 Initialized"),
        (one, hooked, "Pending a=ContainerCreating/0 Initialized"),
        (one, seen(vec![run("a", 0, None, now)]), "Running a=running/0 Initialized Ready ContainersReady"),
        (
            "readinessGates: [{conditionType: x}], containers: [{name: a}]",
            seen(vec![run("a", 0, None, now)]),
            "Running a=running/0 Initialized ContainersReady",
        ),
        (
            "containers: [{name: a, readinessProbe: {}}]",
            seen(vec![run("a", 0, None, now)]),
            "Running a=running/0 Initialized",
        ),
        (one, looping, "Running a=CrashLoopBackOff/1 Initialized"),
        (one, stopped(vec![run("a", 0, Some(0), now)], now), "Succeeded a=Ended/0 Initialized"),
        (one, stopped(vec![], now), "Failed a=ContainerStatusUnknown/0 Initialized"),
        (with_init, seen(vec![run("i", 0, None, now)]), "Pending i=running/0 a=PodInitializing/0"),
        (with_init, stopped(vec![run("i", 0, Some(4), now)], now), "Failed i=Ended/0 a=PodInitializing/0"),
        (with_init, cut_short, "Failed i=Ended/0 a=PodInitializing/0 Initialized"),
        (with_init, stopped(vec![], now), "Failed i=ContainerStatusUnknown/0 a=PodInitializing/0"),
    ] {
        assert_eq!(story(spec, &seen, None, now), want);
    }
}

#[test]
fn an_evicted_pod_fails_once_it_has_stopped_however_its_containers_exit() {
    let now = Instant::now();
    let spec = "containers: [{name: a}]";
    let ending = Termination {
        reason: "Evicted".into(),
        message: String::new(),
        grace: None,
        disruption: true,
        restart: Restart::No,
    };
    let stopping = Observed { end: Some(now), ..seen(vec![run("a", 0, Some(0), now)]) };
    assert_eq!(story(spec, &stopping, Some(&ending), now), "Running a=Ended/0 Initialized");
    let stopped = stopped(stopping.runs, now);
    assert_eq!(story(spec, &stopped, Some(&ending), now), "Failed Evicted a=Ended/0 Initialized DisruptionTarget");
}

#[test]
fn a_failed_pull_shows_before_its_back_off() {
    let now = Instant::now();
    let spec = "containers: [{name: a}]";
    let mut seen = seen(vec![]);
    seen.failed_steps.insert(
        StepKey::Start("a".into()),
        FailedStep { reason: Reason::ErrImagePull, message: String::new(), at: now, delay: Duration::MAX },
    );
    assert_eq!(story(spec, &seen, None, now), "Pending a=ErrImagePull/0 Initialized");
    assert_eq!(story(spec, &seen, None, now + FailedStep::SHOWN), "Pending a=ImagePullBackOff/0 Initialized");
}
