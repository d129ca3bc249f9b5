//! Events about pods and the node. Recording one never waits; a task sends them to the API server.

mod correlate;
mod outbox;
mod send;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use coracle_base::task;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;

use self::outbox::Outbox;

/// Events that `coracle events` and `describe` can still show.
const RECENT: usize = 256;
/// A message may quote a pod's spec, and many are kept. This leaves room for all that a probe may print.
const MESSAGE_LIMIT: usize = 12 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    Normal,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub field_path: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub subject: Subject,
    pub kind: Kind,
    pub reason: String,
    pub message: String,
    pub at: Timestamp,
    /// How often it has happened while it was remembered, this time included.
    pub count: u32,
}

#[derive(Clone)]
pub struct Recorder {
    node: Arc<str>,
    outbox: Option<Arc<Outbox>>,
    recent: Arc<Mutex<VecDeque<Arc<Event>>>>,
    live: broadcast::Sender<Arc<Event>>,
    watched: broadcast::Sender<Arc<Event>>,
}

impl Recorder {
    /// With no client, events go only to the log and to [`Recorder::recent`]. A `per_second` of 0 is no limit.
    pub fn new(client: Option<kube::Client>, node: &str, per_second: u32, burst: u32) -> Self {
        let node: Arc<str> = node.into();
        let outbox = client.map(|client| {
            let outbox = Arc::<Outbox>::default();
            task::spawn(send::run(client, node.clone(), outbox.clone(), per_second, burst));
            outbox
        });
        Self {
            node,
            outbox,
            recent: Arc::default(),
            live: broadcast::Sender::new(64),
            watched: broadcast::Sender::new(RECENT),
        }
    }

    /// The events from now on.
    pub fn follow(&self) -> broadcast::Receiver<Arc<Event>> {
        self.live.subscribe()
    }

    /// The events that are remembered, and those from now on. Unlike a follower, a watcher does not replace the log.
    pub fn watch(&self) -> (Vec<Arc<Event>>, broadcast::Receiver<Arc<Event>>) {
        let recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        (recent.iter().cloned().collect(), self.watched.subscribe())
    }

    pub fn pod(&self, pod: &Pod, kind: Kind, reason: &str, message: impl Into<String>) {
        self.record(subject(pod, String::new()), kind, reason, message.into());
    }

    pub fn container(&self, pod: &Pod, container: &str, kind: Kind, reason: &str, message: impl Into<String>) {
        let spec = pod.spec.as_ref();
        let mut inits = spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
        let mut ephemerals = spec.iter().flat_map(|spec| spec.ephemeral_containers.iter().flatten());
        let list = if inits.any(|init| init.name == container) {
            "initContainers"
        } else if ephemerals.any(|ephemeral| ephemeral.name == container) {
            "ephemeralContainers"
        } else {
            "containers"
        };
        self.record(subject(pod, format!("spec.{list}{{{container}}}")), kind, reason, message.into());
    }

    pub fn node(&self, kind: Kind, reason: &str, message: impl Into<String>) {
        // kubectl finds a node's events by its name in place of its UID.
        let name = self.node.to_string();
        let uid = self.node.to_string();
        let subject = Subject { kind: "Node".into(), namespace: String::new(), name, uid, field_path: String::new() };
        self.record(subject, kind, reason, message.into());
    }

    /// The latest events about the object with this UID, oldest first.
    pub fn recent(&self, uid: &str) -> Vec<Event> {
        let recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        recent.iter().filter(|event| event.subject.uid == uid).map(|event| Event::clone(event)).collect()
    }

    /// Drops what is remembered of a pod that is gone. Strewn over the heap, it would keep far more than its size in use.
    /// Its warnings stay, since they may be all that tells why it went.
    pub fn forget(&self, uid: &str) {
        let stays = |event: &Arc<Event>| event.subject.uid != uid || event.kind == Kind::Warning;
        self.recent.lock().unwrap_or_else(PoisonError::into_inner).retain(stays);
        self.outbox.iter().for_each(|outbox| outbox.forget(uid));
    }

    pub fn record(&self, subject: Subject, kind: Kind, reason: &str, mut message: String) {
        if message.len() > MESSAGE_LIMIT {
            message = format!("{}…", &message[..message.floor_char_boundary(MESSAGE_LIMIT)]);
        }
        let object = format!("{}/{}", subject.namespace, subject.name);
        let object = object.trim_start_matches('/');
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        // A probe that fails for days is neither to push all other events out, nor to wear the disk that holds the log.
        let same =
            recent.iter().position(|old| old.subject == subject && old.reason == reason && old.message == message);
        let count = same.and_then(|at| recent.remove(at)).map_or(1, |old| old.count.saturating_add(1));
        // A follower shows events itself.
        if kind == Kind::Warning && self.live.receiver_count() == 0 && count == 1 {
            tracing::warn!(object, reason, detail = message.as_str(), "event");
        } else {
            tracing::debug!(object, reason, detail = message.as_str(), "event");
        }
        let event = Arc::new(Event { subject, kind, reason: reason.to_owned(), message, at: Timestamp::now(), count });
        self.outbox.iter().for_each(|outbox| outbox.put(&event));
        let _ = self.live.send(event.clone());
        let _ = self.watched.send(event.clone());
        if recent.len() == RECENT {
            recent.pop_front();
        }
        recent.push_back(event);
    }
}

fn subject(pod: &Pod, field_path: String) -> Subject {
    let namespace = pod.metadata.namespace.clone().unwrap_or_else(|| "default".into());
    let name = pod.metadata.name.clone().unwrap_or_default();
    let uid = pod.metadata.uid.clone().unwrap_or_default();
    Subject { kind: "Pod".into(), namespace, name, uid, field_path }
}

#[cfg(test)]
fn test_pod() -> Pod {
    serde_json::from_str(r#"{"metadata": {"name": "web", "namespace": "shop", "uid": "u1"}}"#).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_events_of_a_pod_that_is_gone_are_forgotten() {
        let events = Recorder::new(None, "edge", 0, 0);
        let pod = crate::events::test_pod();
        events.pod(&pod, Kind::Normal, "Started", "it runs");
        events.node(Kind::Normal, "Starting", "it runs");
        assert_eq!(events.recent("u1").len(), 1);
        events.forget("u1");
        assert_eq!((events.recent("u1").len(), events.recent("edge").len()), (0, 1));
    }

    #[test]
    fn a_repeated_warning_is_counted_and_outlives_its_pod() {
        let events = Recorder::new(None, "edge", 0, 0);
        events.node(Kind::Normal, "Starting", "it runs");
        (0..1000).for_each(|_| events.pod(&test_pod(), Kind::Warning, "Unhealthy", "it does not answer"));
        events.forget("u1");
        assert_eq!(events.watch().0.iter().map(|event| event.count).collect::<Vec<_>>(), [1, 1000]);
    }
}
