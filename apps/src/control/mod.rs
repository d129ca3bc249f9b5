//! The controllers, as pure functions: from an object, its stored state, its pods and the time to its next state.
//!
//! The state lists the pods that the object is to have. The engine stores it, and then makes the kubelet agree.
//! `rollout` runs the kinds that keep pods up, with `revisions` for their history and `scaling` for the order of
//! replacement. `job` and `cron` run the other two.

pub mod cron;
pub mod job;
mod revisions;
pub mod rollout;
mod scaling;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_base::id::PodUid;
use coracle_kubelet::spec::StatusExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use serde::{Deserialize, Serialize};

pub use self::revisions::Rollout;
use crate::json::{self, Json};
use crate::key::{Key, Kind};

/// A clock that shows an earlier time than 2025 has not been set.
const EARLIEST_TIME: Timestamp = Timestamp::constant(1_735_689_600, 0);

#[derive(Clone, Copy)]
pub struct Now {
    pub at: Instant,
    pub wall: Timestamp,
}

impl Now {
    pub fn read() -> Self {
        Self { at: Instant::now(), wall: Timestamp::now() }
    }

    /// A moment that a clock which was not set has noted counts as the present.
    fn since(self, moment: Timestamp) -> Duration {
        let age = self.wall.duration_since(moment).try_into().ok();
        age.filter(|_| moment >= EARLIEST_TIME).unwrap_or_default()
    }
}

/// One pod that an object is to have. Its spec follows from the template of that hash.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Replica {
    pub name: String,
    pub uid: PodUid,
    pub hash: String,
    /// A StatefulSet's ordinal, or a Job's completion index.
    pub ordinal: Option<u32>,
    pub created: Timestamp,
    /// How a Job's pod ended. With it, the pod cannot run again.
    pub final_status: Option<Json>,
}

/// The object whose pods are planned.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub key: &'a Key,
    pub uid: &'a str,
}

impl Owner<'_> {
    /// Names the next pod as a cluster would. `serial` counts the pods that the object has had.
    pub fn replica(self, serial: &mut u64, hash: &str, ordinal: Option<u32>, now: Now) -> Replica {
        *serial += 1;
        let number = json::hash(&format!("{}/{serial}", self.uid));
        let own = &self.key.name;
        let generated = |base: String| format!("{base:.58}{}", json::letters(number, 5));
        let name = match (self.key.kind, ordinal) {
            (Kind::Pod, _) => own.clone(),
            (Kind::StatefulSet, Some(ordinal)) => format!("{own}-{ordinal}"),
            (_, Some(index)) => generated(format!("{own:.50}-{index}-")),
            (Kind::Deployment, _) => generated(format!("{own}-{hash}-")),
            _ => generated(format!("{own}-")),
        };
        Replica {
            name,
            uid: json::uid(number).into(),
            hash: hash.to_owned(),
            ordinal,
            created: now.wall,
            final_status: None,
        }
    }
}

/// What the kubelet says of one pod.
#[derive(Clone, Default)]
pub struct Seen {
    pub status: Arc<PodStatus>,
    pub ready_since: Option<Instant>,
}

/// An object's pods on the node. One that its state does not list is on its way out.
pub type SeenPods = BTreeMap<PodUid, Seen>;

impl Seen {
    pub fn has_run(&self) -> bool {
        self.status.containers().any(|container| container.container_id.is_some())
    }

    pub fn has_succeeded(&self) -> bool {
        self.status.phase.as_deref() == Some("Succeeded")
    }

    /// It was refused or evicted.
    pub fn was_ended_by_node(&self) -> bool {
        self.status.is_terminal() && self.status.reason.as_deref().is_some_and(|reason| reason != "DeadlineExceeded")
    }

    pub fn restarts(&self) -> u32 {
        self.status.containers().map(|container| container.restart_count.unsigned_abs()).sum()
    }
}

/// What a controller asks for beyond its new state.
#[derive(Default)]
pub struct Plan {
    pub wake: Option<Instant>,
    /// Pods to start afresh under the same name.
    pub retry: Vec<PodUid>,
    /// Pods that are ready, and are not to get traffic yet.
    pub withheld: Vec<PodUid>,
    pub events: Vec<Event>,
}

pub struct Event {
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Plan {
    fn wake_at(&mut self, time: Instant) {
        self.wake = Some(self.wake.map_or(time, |earlier| earlier.min(time)));
    }

    fn tell(&mut self, reason: &'static str, message: String) {
        self.events.push(Event { is_warning: false, reason, message });
    }

    fn warn(&mut self, reason: &'static str, message: String) {
        self.events.push(Event { is_warning: true, reason, message });
    }
}

/// Spaces out the new starts of pods that the node has refused or evicted. A scheduler would keep them pending.
#[derive(Default)]
pub struct Retries(BTreeMap<PodUid, Retry>);

struct Retry {
    delay: Duration,
    due: Instant,
    is_waiting: bool,
}

impl Retries {
    const AFTER_REFUSAL: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];
    const AFTER_EVICTION: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(300)];
    const RESET_AFTER: Duration = Duration::from_secs(600);

    fn plan(&mut self, pods: &[Replica], seen: &SeenPods, now: Now, plan: &mut Plan) {
        self.0.retain(|uid, _| pods.iter().any(|pod| pod.uid == *uid));
        for pod in pods.iter().filter(|pod| pod.final_status.is_none()) {
            let Some(seen) = seen.get(&pod.uid).filter(|seen| seen.was_ended_by_node()) else {
                self.0.get_mut(&pod.uid).into_iter().for_each(|retry| retry.is_waiting = false);
                continue;
            };
            let fresh = Retry { delay: Duration::ZERO, due: now.at, is_waiting: false };
            let retry = self.0.entry(pod.uid.clone()).or_insert(fresh);
            if !std::mem::replace(&mut retry.is_waiting, true) {
                let [first, longest] = if seen.has_run() { Self::AFTER_EVICTION } else { Self::AFTER_REFUSAL };
                let doubled = if now.at > retry.due + Self::RESET_AFTER { first } else { retry.delay * 2 };
                retry.delay = doubled.clamp(first, longest);
                retry.due = now.at + retry.delay;
            }
            if now.at < retry.due {
                plan.wake_at(retry.due);
            } else {
                retry.is_waiting = false;
                plan.retry.push(pod.uid.clone());
            }
        }
    }
}
