//! What a command sends to the node, and what it gets back. Both ends are the same binary.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::key::{Key, Kind};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Gives a list of [`Change`]. So do `Delete`, `Scale`, `Undo` and `Restart`.
    Apply {
        objects: Vec<Value>,
        prune: Option<Prune>,
        /// The command waits for the rollout, and then deletes what is [`Verb::Outdated`].
        waits: bool,
        dry_run: bool,
    },
    Delete {
        keys: Vec<Key>,
        claims: Claims,
        dry_run: bool,
    },
    Scale {
        key: Key,
        replicas: u32,
    },
    Undo {
        key: Key,
        revision: Option<u32>,
    },
    Restart {
        key: Key,
    },
    /// Gives a list of objects, with their status.
    Get {
        kind: Kind,
        namespace: Option<String>,
        name: Option<String>,
    },
    /// Gives a list of [`Revision`].
    History {
        key: Key,
    },
    /// Gives a list of [`Progress`]. With `give_up`, the rollouts that are under way fail now.
    Progress {
        keys: Vec<Key>,
        give_up: bool,
    },
    /// Gives the number of the node's present state, once it is another than `since` or a second has passed.
    Changes {
        since: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Prune {
    /// What was applied together with these objects before.
    Companions,
    /// What was applied, and has these labels.
    Selected(String),
}

/// Which claims a deletion takes, with their data.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Claims {
    None,
    /// Those among its keys.
    Named,
    /// Also those of its StatefulSets and namespaces.
    All,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    pub key: Key,
    pub verb: Verb,
    /// The manifests, in a dry run.
    pub before: Value,
    pub after: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verb {
    Created,
    Configured,
    Unchanged,
    Deleted,
    Pruned,
    /// It is to be pruned, and stays until the new version is ready.
    Outdated,
    /// A claim that stays although its manifest goes.
    Kept,
    NotFound,
    Scaled,
    RolledBack,
    Restarted,
}

impl Change {
    pub fn new(key: Key, verb: Verb) -> Self {
        Self { key, verb, before: Value::Null, after: Value::Null }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Progress {
    pub key: Key,
    pub stage: Stage,
    pub message: String,
    /// The end of a failed version's logs.
    pub logs: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    Waiting,
    Ready,
    /// A Job that runs.
    Started,
    /// A Job that has failed.
    Ended,
    /// It is as ready as it will get, and the message says what it lacks.
    Warning,
    /// It has failed, and the last good version is on its way back.
    Undoing,
    Failed,
    /// It is deleted, and its pods have yet to stop.
    Leaving,
    Absent,
}

#[derive(Serialize, Deserialize)]
pub struct Revision {
    pub number: u32,
    pub status: String,
    pub images: Vec<String>,
    pub cause: String,
    pub template: Value,
    pub logs: String,
}
