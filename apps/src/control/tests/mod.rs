//! The controllers, on a pretended node with a pretended clock.

mod batch;
mod rollouts;

use std::time::Duration;

use serde_json::json;

use super::{Now, Seen};

fn clock_at(time: &str) -> Now {
    Now { wall: time.parse().unwrap(), ..Now::read() }
}

fn pass(now: &mut Now, seconds: u64) {
    now.at += Duration::from_secs(seconds);
    now.wall += Duration::from_secs(seconds);
}

/// A pod whose container has started, and with `exit_code` has ended.
fn seen(exit_code: Option<i32>) -> Seen {
    let phase = exit_code.map_or("Running", |code| if code == 0 { "Succeeded" } else { "Failed" });
    let state = exit_code.map_or(json!({"running": {}}), |code| json!({"terminated": {"exitCode": code}}));
    let status = json!({"phase": phase, "containerStatuses": [{"name": "main", "containerID": "a", "state": state}]});
    Seen { status: serde_json::from_value(status).unwrap(), ready_since: None }
}
