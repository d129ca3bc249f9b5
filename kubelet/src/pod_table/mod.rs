//! The node's pods, as the rest of the node sees them.

mod outcome;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coracle_base::id::PodUid;
use k8s_openapi::api::core::v1::{EphemeralContainer, Pod, PodStatus};
use tokio::sync::{mpsc, watch};

pub use self::outcome::Outcome;
use crate::spec::{PodExt, StatusExt};

/// One pod. It is listed from its arrival until nothing of it is left on the node.
#[derive(Clone)]
pub struct Entry {
    /// The pod as it is run, with the resources that it was granted. Its own `status` is the API server's.
    pub pod: Arc<Pod>,
    /// The node's latest view, which the API server may not have yet.
    pub status: Arc<PodStatus>,
    /// The UID of a static pod's mirror.
    pub mirror_uid: Option<String>,
    /// The pod is no longer wanted by its source, and is being cleared away.
    pub removed: bool,
    pub history: History,
}

/// What a pod's status has no place for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    /// Why its volumes or its sandbox cannot be set up, once that has failed several times.
    pub blocked_by: Option<String>,
    /// Where the time of its first start went.
    pub timings: Vec<(String, Duration)>,
    /// It has stopped, and its volumes, devices and cgroup have been given back.
    pub released: bool,
}

/// Why the node ends a pod of its own accord. The pod's phase becomes `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub struct Termination {
    /// Such as `Evicted`.
    pub reason: String,
    pub message: String,
    /// In place of the pod's own grace period, if it is shorter. Zero kills at once.
    pub grace: Option<Duration>,
    /// Whether the pod gets the condition `DisruptionTarget`.
    pub disruption: bool,
    pub restart: Restart,
}

/// Whether a static pod that the node has ended starts afresh, as no controller will see to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restart {
    No,
    AfterBackoff,
    /// After the back-off, and once the node reports no pressure.
    AfterPressure,
}

#[derive(Default)]
pub(crate) struct Table {
    pub entries: BTreeMap<PodUid, Entry>,
    pub synced: bool,
    /// By the UID of the workload that may need them again.
    kept_images: BTreeMap<String, Vec<String>>,
}

#[derive(Clone)]
pub struct Pods {
    pub(crate) table: watch::Sender<Table>,
    pub(crate) changes: watch::Sender<()>,
    requests: mpsc::UnboundedSender<(PodUid, Request)>,
}

/// What the rest of the node asks of the supervisor for one pod.
pub(crate) enum Request {
    End(Termination),
    Debug(Box<EphemeralContainer>),
}

/// The other end of [`Pods::end`] and [`Pods::debug`].
pub struct Requests(pub(crate) mpsc::UnboundedReceiver<(PodUid, Request)>);

impl Pods {
    pub fn new() -> (Self, Requests) {
        let (requests, received) = mpsc::unbounded_channel();
        (Self { table: watch::Sender::default(), changes: watch::Sender::default(), requests }, Requests(received))
    }

    pub fn list(&self) -> Vec<Entry> {
        self.table.borrow().entries.values().cloned().collect()
    }

    pub fn get(&self, uid: &PodUid) -> Option<Entry> {
        self.table.borrow().entries.get(uid).cloned()
    }

    /// The pod of this name; the newer one while its namesake is being cleared away.
    pub fn find(&self, namespace: &str, name: &str) -> Option<Entry> {
        let table = self.table.borrow();
        let named =
            table.entries.values().filter(|entry| entry.pod.name() == name && entry.pod.namespace() == namespace);
        named.min_by_key(|entry| entry.removed).cloned()
    }

    /// Keeps images that no pod uses just now, in place of those that `owner` kept before.
    pub fn keep_images(&self, owner: &str, images: Vec<String>) {
        self.table.send_if_modified(|table| {
            if images.is_empty() {
                table.kept_images.remove(owner);
            } else {
                table.kept_images.insert(owner.to_owned(), images);
            }
            false
        });
    }

    pub fn kept_images(&self) -> Vec<String> {
        self.table.borrow().kept_images.values().flatten().cloned().collect()
    }

    /// Changes whenever a pod comes or goes, or its spec or status changes.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Returns once every source has listed its pods. Until then, a pod that is not listed may still be wanted.
    pub async fn synced(&self) {
        let _ = self.table.subscribe().wait_for(|table| table.synced).await;
    }

    /// Stops a pod for good, and returns once nothing of it runs.
    pub async fn end(&self, uid: &PodUid, ending: Termination) {
        if self.requests.send((uid.to_owned(), Request::End(ending))).is_ok() {
            self.stopped(uid).await;
        }
    }

    /// Adds an ephemeral container to a pod that no API server keeps.
    pub(crate) fn debug(&self, uid: &PodUid, container: EphemeralContainer) {
        let _ = self.requests.send((uid.to_owned(), Request::Debug(Box::new(container))));
    }

    pub(crate) async fn stopped(&self, uid: &PodUid) {
        let stopped = |table: &Table| table.entries.get(uid).is_none_or(|entry| entry.status.is_terminal());
        let _ = self.table.subscribe().wait_for(stopped).await;
    }

    /// Returns once the pod has stopped, and its volumes are unmounted.
    pub(crate) async fn released(&self, uid: &PodUid) {
        let released = |table: &Table| table.entries.get(uid).is_none_or(|entry| entry.history.released);
        let _ = self.table.subscribe().wait_for(released).await;
    }

    pub(crate) fn edit(&self, edit: impl FnOnce(&mut Table)) {
        self.table.send_modify(edit);
        self.changes.send_replace(());
    }
}
