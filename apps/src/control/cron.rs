//! When a CronJob starts a Job, and which of its old Jobs go.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::job::End;
use super::{EARLIEST_TIME, Now, Plan};
use crate::spec::{Concurrency, CronJob};

/// A clock that is set back by less repeats no run. One that is set back by more was wrong before, or is wrong now,
/// and the schedule goes on from what it shows. Classic cron draws the same line.
const CLOCK_CORRECTION: SignedDuration = SignedDuration::from_hours(3);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CronRun {
    /// No time up to this one is due. At first it is the CronJob's creation.
    pub handled: Timestamp,
    pub last_schedule: Option<Timestamp>,
    /// What was handled before the clock was set back, and must not repeat when the clock returns.
    pub before_correction: Option<Timestamp>,
    pub last_success: Option<Timestamp>,
}

/// One of the CronJob's Jobs.
pub struct Child<'a> {
    pub name: &'a str,
    pub end: Option<&'a End>,
}

#[derive(Default)]
pub struct CronPlan {
    /// The scheduled time for which to start a Job.
    pub start: Option<Timestamp>,
    /// The names of Jobs.
    pub remove: Vec<String>,
    pub rest: Plan,
}

/// `children` come oldest first.
pub fn plan(cron: &CronJob, state: &mut CronRun, children: &[Child], now: Now) -> CronPlan {
    let mut plan = CronPlan::default();
    for (has_failed, kept) in [(false, cron.successes_kept), (true, cron.failures_kept)] {
        let ended = children.iter().rev().filter(|job| job.end.is_some_and(|end| end.failure.is_some() == has_failed));
        plan.remove.extend(ended.skip(kept).map(|job| job.name.to_owned()));
    }
    let success = children.iter().rev().filter_map(|job| job.end).find(|end| end.failure.is_none());
    state.last_success = success.map(|end| end.at).or(state.last_success);
    if cron.suspend {
        return plan;
    }
    if state.handled.duration_since(now.wall) > CLOCK_CORRECTION {
        plan.rest.warn("ClockSetBack", format!("The clock has gone back from {} to {}", state.handled, now.wall));
        state.before_correction = Some(state.handled).filter(|at| *at >= EARLIEST_TIME).or(state.before_correction);
        state.handled = now.wall;
    }
    if let Some(before) = state.before_correction.take_if(|before| *before <= now.wall) {
        state.handled = state.handled.max(before);
    }
    if let Some(next) = cron.schedule.next(now.wall, &cron.zone) {
        plan.rest.wake_at(now.at + next.duration_since(now.wall).try_into().unwrap_or(Duration::ZERO));
    }
    // Of the runs that were missed, only the latest is made up for.
    let Some(due) = cron.schedule.last(now.wall, &cron.zone).filter(|due| *due > state.handled) else { return plan };
    let lateness = now.wall.duration_since(due).as_secs();
    if cron.starting_deadline_seconds.is_some_and(|deadline| lateness > deadline.into()) {
        plan.rest.warn("MissSchedule", format!("Missed scheduled time to start a job: {due}"));
        state.handled = due;
        return plan;
    }
    let mut active = children.iter().filter(|job| job.end.is_none());
    match cron.concurrency {
        Concurrency::Forbid if active.next().is_some() => return plan,
        Concurrency::Replace => plan.remove.extend(active.map(|job| job.name.to_owned())),
        Concurrency::Allow | Concurrency::Forbid => {}
    }
    state.handled = due;
    state.last_schedule = Some(due);
    plan.start = Some(due);
    plan
}
