use super::{clock_at, pass, seen};
use crate::control::cron::{self, Child, CronRun};
use crate::control::job::{self, End, JobRun};
use crate::control::{Now, Owner, SeenPods};
use crate::spec::tests::{cron_job, job};
use crate::spec::{Object, Spec};

/// Runs a Job for an hour. Its pods end with these codes in turn, and then with none. Gives the seconds of their starts.
fn run_job(spec: &str, codes: &[i32]) -> (JobRun, Vec<u64>) {
    let object = Object::parse(job(spec)).unwrap();
    let Spec::Job(job) = &*object.spec else { panic!() };
    let mut state = JobRun::default();
    let mut memory = job::Memory::default();
    let mut pods = SeenPods::new();
    let mut now = clock_at("2026-01-01T00:00:00Z");
    let mut starts = Vec::new();
    for second in 0..3600 {
        job::plan(Owner { key: &object.key, uid: "uid" }, job, &mut state, &mut memory, &pods, now);
        assert!(state.active().count() <= job.parallelism as usize);
        for pod in state.active().filter(|pod| !pods.contains_key(&pod.uid)).cloned().collect::<Vec<_>>() {
            pods.insert(pod.uid, seen(codes.get(starts.len()).copied()));
            starts.push(second);
        }
        // As after a reboot, the node knows nothing of the pods of a Job that has ended.
        if state.end.is_some() {
            pods.clear();
            memory = job::Memory::default();
        }
        pass(&mut now, 1);
    }
    (state, starts)
}

#[test]
fn a_job_runs_until_enough_pods_have_succeeded_or_too_many_have_failed() {
    let rule = |action| {
        format!("podFailurePolicy: {{rules: [{{action: {action}, onExitCodes: {{operator: In, values: [3]}}}}]}}")
    };
    for (spec, codes, starts, outcome) in [
        ("", &[0][..], &[0][..], "Complete"),
        ("backoffLimit: 2", &[1, 1, 1, 0], &[0, 11, 32], "BackoffLimitExceeded"),
        ("completions: 3, parallelism: 2", &[0, 0, 0, 0], &[0, 0, 1], "Complete"),
        ("parallelism: 2", &[0, 1, 0], &[0, 0], "Complete"),
        ("activeDeadlineSeconds: 30", &[], &[0], "DeadlineExceeded"),
        ("suspend: true", &[0], &[], "none"),
        (&rule("FailJob"), &[3, 0], &[0], "PodFailurePolicy"),
        (&format!("backoffLimit: 0, {}", rule("Ignore")), &[3, 0], &[0, 11], "Complete"),
    ] {
        let (state, started) = run_job(spec, codes);
        let ended = state.end.as_ref().map_or("none", |end| end.failure.as_ref().map_or("Complete", |it| &it.0));
        assert_eq!((&started[..], ended, state.active().count()), (starts, outcome, 0), "{spec}");
    }
}

#[test]
fn an_indexed_job_repeats_only_the_index_that_failed_and_goes_after_its_time_to_live() {
    let spec = "completionMode: Indexed, completions: 3, parallelism: 3";
    let (state, _) = run_job(spec, &[0, 1, 0, 0]);
    assert_eq!(state.pods.iter().filter_map(|pod| pod.ordinal).collect::<Vec<_>>(), [0, 1, 2, 1]);
    assert!(state.pods[1].name.starts_with("sum-1-") && !state.is_expired);
    let (state, starts) = run_job("ttlSecondsAfterFinished: 100", &[0, 0]);
    assert!(state.is_expired && state.pods.is_empty() && starts.len() == 1);
}

/// The days and hours for which a nightly CronJob starts Jobs, when it is made at the first time and sees the others.
fn nightly_runs(spec: &str, times: &[&str]) -> String {
    let object = Object::parse(cron_job("0 3 * * *", spec)).unwrap();
    let Spec::CronJob(cron) = &*object.spec else { panic!() };
    let at = |time: &&str| clock_at(&format!("{time}:00:30Z"));
    let mut state = CronRun { handled: at(&times[0]).wall, ..CronRun::default() };
    let runs = times.iter().filter_map(|time| cron::plan(cron, &mut state, &[], at(time)).start);
    runs.map(|due| due.to_string()[..13].to_owned()).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_wrong_clock_neither_repeats_a_run_nor_stops_the_schedule() {
    for (spec, times, want) in [
        ("", &["2026-05-01T10", "2026-05-02T02", "2026-05-02T03", "2026-05-02T04"][..], "2026-05-02T03"),
        // Of the runs that a box has slept through, one is made up for.
        ("", &["2026-05-01T10", "2026-05-09T12"], "2026-05-09T03"),
        ("startingDeadlineSeconds: 600", &["2026-05-01T10", "2026-05-09T12", "2026-05-10T03"], "2026-05-10T03"),
        ("suspend: true", &["2026-05-01T10", "2026-05-02T03"], ""),
        ("", &["2026-05-01T10", "2026-05-02T03", "2026-05-02T02", "2026-05-02T03"], "2026-05-02T03"),
        // A boot with no battery, before and after the first run.
        ("", &["2026-05-01T10", "1970-01-01T00", "2026-05-01T11"], ""),
        ("", &["2026-05-01T10", "2026-05-02T03", "1970-01-01T00", "2026-05-02T09"], "2026-05-02T03"),
        ("", &["2026-05-01T10", "1970-01-01T00", "2026-05-02T09"], "2026-05-02T03"),
        // The clock was years ahead.
        ("", &["2040-01-01T10", "2026-05-01T10", "2026-05-02T03"], "2026-05-02T03"),
    ] {
        assert_eq!(nightly_runs(spec, times), want, "{spec} {times:?}");
    }
}

#[test]
fn a_cron_job_follows_its_concurrency_policy_and_keeps_a_short_history() {
    let now: Now = clock_at("2026-05-02T03:00:00Z");
    let success = End { at: now.wall, failure: None };
    let failure = End { at: now.wall, failure: Some(<_>::default()) };
    let ends =
        [("a", Some(&success)), ("b", Some(&failure)), ("c", Some(&success)), ("d", Some(&failure)), ("e", None)];
    for (policy, starts, removed) in [("Allow", true, "a b"), ("Forbid", false, "a b"), ("Replace", true, "a b e")] {
        let spec = format!("concurrencyPolicy: {policy}, successfulJobsHistoryLimit: 1");
        let object = Object::parse(cron_job("0 3 * * *", &spec)).unwrap();
        let Spec::CronJob(cron) = &*object.spec else { panic!() };
        let plan = cron::plan(cron, &mut CronRun::default(), &ends.map(|(name, end)| Child { name, end }), now);
        assert_eq!((plan.start.is_some(), plan.remove.join(" ").as_str()), (starts, removed), "{policy}");
    }
}
