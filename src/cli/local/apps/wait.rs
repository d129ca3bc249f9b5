//! Waits until objects are ready or gone, and shows how they get on.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use coracle_apps::api::{Progress, Request, Stage};
use coracle_apps::{Key, Kind};
use coracle_kubelet::config::duration;

use super::ask;
use crate::cli::local::escaped;
use crate::cli::print;

/// For what has no deadline of its own: a Job's start, and the rules of a Service or a policy.
const START_TIMEOUT: Duration = Duration::from_secs(600);
/// After a timeout, the last good version gets this long to come back before the command ends.
const UNDO_TIMEOUT: Duration = Duration::from_secs(30);
/// A node that restarts is waited for.
const NODE_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LOG_LINES: usize = 10;

pub fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    duration::parse(text).ok_or("not a duration such as 90s or 5m")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    /// At the timeout, the rollouts that are under way fail.
    Applied,
    Watched,
    Gone,
}

/// Waits for the node's next change. A node that cannot say, as in a cluster, is asked every second.
pub async fn next_change(since: &mut u64, longest: Duration) {
    tokio::time::sleep(SHORTEST_PAUSE).await;
    match tokio::time::timeout(longest, ask(&Request::Changes { since: *since })).await {
        Ok(Ok(version)) => *since = version,
        Ok(Err(_)) => tokio::time::sleep(longest.min(Duration::from_secs(1))).await,
        Err(_) => {}
    }
}

/// A timeout of zero is none.
pub async fn wait(mut keys: Vec<Key>, goal: Goal, timeout: Option<Duration>) -> Result<ExitCode> {
    let began = Instant::now();
    let timeout = timeout.filter(|timeout| !timeout.is_zero());
    let mut told = BTreeSet::new();
    let mut version = 0;
    let mut heard = began;
    let mut code = ExitCode::SUCCESS;
    loop {
        let waited = began.elapsed();
        let is_late = timeout.is_some_and(|timeout| waited >= timeout);
        let request = Request::Progress { keys: keys.clone(), give_up: is_late && goal == Goal::Applied };
        let all: Vec<Progress> = match ask(&request).await {
            Ok(all) => {
                heard = Instant::now();
                keys.clear();
                all
            }
            Err(error) if is_late || heard.elapsed() > NODE_TIMEOUT => return Err(error),
            Err(_) => Vec::new(),
        };
        for Progress { key, stage, message, logs } in all {
            let limit = match stage {
                Stage::Undoing => timeout.map(|timeout| timeout + UNDO_TIMEOUT),
                Stage::Waiting if key.kind == Kind::Job || !key.kind.is_workload() => timeout.or(Some(START_TIMEOUT)),
                _ => timeout,
            };
            // A Job may run for hours, so only `rollout status` waits for its end and answers for it.
            let stage = match (stage, goal) {
                (Stage::Started, Goal::Applied) => Stage::Ready,
                // Its time to live may be over between two looks.
                (Stage::Absent, Goal::Applied) if key.kind == Kind::Job => continue,
                (Stage::Ended, Goal::Applied) => Stage::Warning,
                _ => stage,
            };
            let line = |words: &str| escaped(&format!("{key}: {words}"));
            let failure = match stage {
                _ if goal == Goal::Gone && stage != Stage::Leaving => continue,
                Stage::Waiting | Stage::Started | Stage::Undoing | Stage::Leaving
                    if limit.is_none_or(|limit| waited < limit) =>
                {
                    if told.insert(line(&message)) {
                        say!("{}", line(&message));
                    }
                    keys.push(key);
                    continue;
                }
                Stage::Ready if message.is_empty() => continue,
                Stage::Ready => {
                    print(format_args!("{}\n", line(&format!("ready; {message}"))))?;
                    continue;
                }
                Stage::Warning => {
                    say!("warning: {}", line(&message));
                    continue;
                }
                Stage::Waiting | Stage::Started | Stage::Leaving => format!("timed out; {message}"),
                Stage::Undoing | Stage::Failed | Stage::Ended => message,
                Stage::Absent => "it is not found".to_owned(),
            };
            say!("error: {}", line(&failure));
            let lines: Vec<_> = logs.lines().collect();
            lines[lines.len().saturating_sub(LOG_LINES)..].iter().for_each(|line| say!("  | {}", escaped(line)));
            code = ExitCode::FAILURE;
        }
        if keys.is_empty() {
            return Ok(code);
        }
        let left = timeout.and_then(|timeout| timeout.checked_sub(began.elapsed()));
        next_change(&mut version, left.unwrap_or(NODE_TIMEOUT).min(NODE_TIMEOUT)).await;
    }
}
