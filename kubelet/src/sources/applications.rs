//! What a node with no cluster hands to the part that runs its applications. The kubelet knows none of their kinds.

use std::collections::HashSet;

use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use super::manifest::Remarks;

/// Looks at each object of a manifest before the reader does.
pub type Checker = fn(&Value) -> Verdict;

#[derive(Default)]
pub struct Verdict {
    pub taker: Taker,
    pub faults: Remarks,
    pub warnings: Remarks,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Taker {
    /// It is a static pod.
    Kubelet,
    Applications,
    #[default]
    Nobody,
}

/// Where the manifests folder sends the objects that are not Pods.
#[derive(Clone)]
pub struct Applications {
    pub checker: Checker,
    pub changes: mpsc::Sender<FolderChange>,
}

/// What one look at the manifests folder has found.
pub struct FolderChange {
    pub read: Vec<FileObjects>,
    /// Every file that is there. None if the folder cannot be listed.
    pub present: Option<HashSet<String>>,
    /// Dropped once the objects are in force. The folder's pods wait for that, since they may use them.
    pub done: oneshot::Sender<()>,
}

pub struct FileObjects {
    pub file: String,
    /// The good ones.
    pub objects: Vec<Value>,
    pub has_faults: bool,
}

impl Applications {
    pub async fn tell(&self, read: Vec<FileObjects>, present: Option<HashSet<String>>) {
        let (done, taken) = oneshot::channel();
        let _ = self.changes.send(FolderChange { read, present, done }).await;
        let _ = taken.await;
    }
}
