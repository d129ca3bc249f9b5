//! Runs a Job's pods until enough have succeeded, or too many have failed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use coracle_kubelet::spec::StatusExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use serde::{Deserialize, Serialize};

use super::{Now, Owner, Plan, Replica, Retries, SeenPods};
use crate::json::Json;
use crate::spec::{FailureAction, Job};

const FIRST_BACKOFF: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);
/// Each pod that has ended stays for its logs, and takes some memory.
const ENDED_PODS_KEPT: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct JobRun {
    pub pods: Vec<Replica>,
    pub serial: u64,
    pub succeeded: u32,
    pub failed: u32,
    pub completed_indexes: BTreeSet<u32>,
    pub started: Option<Timestamp>,
    pub end: Option<End>,
    /// Its time to live is over. While a file holds the Job, this much stays, so that it does not run again.
    pub is_expired: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub at: Timestamp,
    /// A reason and a message.
    pub failure: Option<(String, String)>,
}

#[derive(Default)]
pub struct Memory {
    /// When it had been active for how long, so that a clock which is set later moves no deadline.
    active: Option<(Instant, Duration)>,
    backoff: Duration,
    not_before: Option<Instant>,
    retries: Retries,
}

impl JobRun {
    pub fn active(&self) -> impl Iterator<Item = &Replica> {
        self.pods.iter().filter(|pod| pod.final_status.is_none())
    }
}

pub fn plan(owner: Owner, job: &Job, state: &mut JobRun, memory: &mut Memory, seen: &SeenPods, now: Now) -> Plan {
    let mut plan = Plan::default();
    if state.end.is_none() {
        let fatal = count_ended(job, state, memory, seen, now);
        let failure = fatal.or_else(|| past_a_limit(job, state, memory, seen, now, &mut plan));
        let is_done = match job.completions {
            Some(completions) => state.succeeded >= completions,
            None => state.succeeded > 0 && state.active().count() == 0,
        };
        match failure {
            _ if is_done => {
                plan.tell("Completed", "Job completed".to_owned());
                state.end = Some(End { at: now.wall, failure: None });
            }
            Some((reason, message)) => {
                plan.warn(reason, message.clone());
                state.end = Some(End { at: now.wall, failure: Some((reason.to_owned(), message)) });
            }
            None => keep_pods(owner, job, state, memory, seen, now, &mut plan),
        }
    }
    if let Some(end) = &state.end {
        state.pods.retain(|pod| pod.final_status.is_some());
        match job.ttl_seconds.map(|ttl| Duration::from_secs(ttl.into()).saturating_sub(now.since(end.at))) {
            Some(Duration::ZERO) => {
                state.is_expired = true;
                state.pods.clear();
            }
            Some(left) if !state.is_expired => plan.wake_at(now.at + left),
            _ => {}
        }
    }
    memory.retries.plan(&state.pods, seen, now, &mut plan);
    plan
}

type Failure = (&'static str, String);

/// Notes each pod that has ended. Returns a failure that its policy makes the whole Job's.
fn count_ended(job: &Job, state: &mut JobRun, memory: &mut Memory, seen: &SeenPods, now: Now) -> Option<Failure> {
    let mut fatal = None;
    for pod in state.pods.iter_mut().filter(|pod| pod.final_status.is_none()) {
        let Some(seen) = seen.get(&pod.uid).filter(|seen| seen.status.is_terminal()) else { continue };
        // A pod that the node had no room for has not had its turn.
        if seen.was_ended_by_node() && !seen.has_run() {
            continue;
        }
        pod.final_status = Some(Json::of(&serde_json::json!(seen.status)));
        if seen.has_succeeded() {
            state.succeeded += 1;
            state.completed_indexes.extend(pod.ordinal);
            memory.backoff = Duration::ZERO;
            continue;
        }
        let action = action_for(job, &seen.status);
        state.failed += u32::from(action != FailureAction::Ignore);
        if action == FailureAction::FailJob {
            fatal = Some(("PodFailurePolicy", format!("Pod {} failed, and matches a FailJob rule", pod.name)));
        }
        memory.backoff = (memory.backoff * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        memory.not_before = Some(now.at + memory.backoff);
    }
    let surplus = (state.pods.len() - state.active().count()).saturating_sub(ENDED_PODS_KEPT);
    state.pods.extract_if(.., |pod| pod.final_status.is_some()).take(surplus).for_each(drop);
    fatal
}

fn action_for(job: &Job, status: &PodStatus) -> FailureAction {
    let exits =
        || status.containers().filter_map(|it| Some((&it.name, it.state.as_ref()?.terminated.as_ref()?.exit_code)));
    let conditions = || status.conditions.iter().flatten().filter(|condition| condition.status == "True");
    let rule = job.failure_rules.iter().find(|rule| {
        let mut own = exits().filter(|(name, code)| *code != 0 && rule.container.as_ref().is_none_or(|it| it == *name));
        own.any(|(_, code)| rule.exit_codes.contains(&code.into()) != rule.inverted)
            || conditions().any(|condition| rule.conditions.contains(&condition.type_))
    });
    rule.map_or(FailureAction::Count, |rule| rule.action)
}

fn past_a_limit(
    job: &Job,
    state: &mut JobRun,
    memory: &mut Memory,
    seen: &SeenPods,
    now: Now,
    plan: &mut Plan,
) -> Option<Failure> {
    let restarts: u32 = state.active().filter_map(|pod| seen.get(&pod.uid)).map(|seen| seen.restarts()).sum();
    if state.failed > job.backoff_limit || restarts >= job.backoff_limit.max(1) {
        return Some(("BackoffLimitExceeded", "Job has reached the specified backoff limit".to_owned()));
    }
    if job.suspend {
        state.started = None;
        memory.active = None;
        return None;
    }
    let started = *state.started.get_or_insert(now.wall);
    let (noted, age) = *memory.active.get_or_insert((now.at, now.since(started)));
    let deadline = noted + Duration::from_secs(job.active_deadline_seconds?.into()).saturating_sub(age);
    if now.at < deadline {
        plan.wake_at(deadline);
        return None;
    }
    Some(("DeadlineExceeded", "Job was active longer than specified deadline".to_owned()))
}

fn keep_pods(owner: Owner, job: &Job, state: &mut JobRun, memory: &Memory, seen: &SeenPods, now: Now, plan: &mut Plan) {
    let active = state.active().count();
    let wanted = match job.completions {
        _ if job.suspend => 0,
        Some(completions) => job.parallelism.min(completions.saturating_sub(state.succeeded)) as usize,
        None if state.succeeded > 0 => active.min(job.parallelism as usize),
        None => job.parallelism as usize,
    };
    for _ in wanted..active {
        let newest = state.pods.iter().rposition(|pod| pod.final_status.is_none());
        newest.into_iter().for_each(|at| drop(state.pods.remove(at)));
    }
    if let Some(time) = memory.not_before.filter(|time| now.at < *time) {
        return plan.wake_at(time);
    }
    // An earlier run of the same work is never overtaken.
    if seen.iter().any(|(uid, seen)| !seen.status.is_terminal() && state.pods.iter().all(|pod| pod.uid != *uid)) {
        return;
    }
    let taken: BTreeSet<u32> = state.active().filter_map(|pod| pod.ordinal).collect();
    let mut free = (0..).filter(|index| !taken.contains(index) && !state.completed_indexes.contains(index));
    for _ in active..wanted {
        let index = if job.is_indexed { free.next() } else { None };
        state.pods.push(owner.replica(&mut state.serial, &job.template.hash, index, now));
    }
}
