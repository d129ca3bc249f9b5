//! One object as it is stored: its manifest, and what cannot be derived from that.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::control::cron::CronRun;
use crate::control::job::JobRun;
use crate::control::{Owner, Replica, Rollout};
use crate::json::Json;
use crate::key::Key;
use crate::spec::{Spec, Template};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub key: Key,
    pub manifest: Json,
    pub origin: Origin,
    pub uid: String,
    pub created: Timestamp,
    pub generation: u64,
    pub state: State,
    #[serde(skip)]
    pub spec: Arc<Spec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    /// Objects that were applied together share a group.
    Applied {
        group: String,
    },
    /// Two applications have applied it, so neither prunes it.
    Shared,
    File {
        path: String,
    },
    /// A file that holds only ConfigMaps, Secrets and static pods, on a box with no workloads. It is not copied to disk.
    PlainFile {
        path: String,
    },
    /// A CronJob's Job, or a StatefulSet's claim.
    Owned {
        by: Key,
    },
    /// A claim whose manifest has gone, or such a ConfigMap or Secret while an old version needs it.
    Kept,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    #[default]
    None,
    Rollout(Rollout),
    Job(JobRun),
    Cron(CronRun),
    Service(Allocation),
    Claim(Binding),
    /// A PersistentVolume whose claim was deleted. It holds that data still, so no other claim gets it.
    Released,
}

/// A Service's share of the box. Ports are known by their number and protocol, as in `80/TCP`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Allocation {
    pub cluster_ips: Vec<IpAddr>,
    pub node_ports: BTreeMap<String, u16>,
    /// A LoadBalancer's port that is not listed waits for another Service to give it up.
    pub balancer_ports: BTreeMap<String, Grant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Grant {
    Open,
    /// The host listened there first. That is remembered, since after a boot its program may start after the node.
    Denied,
    /// The host has begun to listen there since, and the port comes back when it stops.
    Yielded,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Binding {
    pub place: Option<Place>,
    /// The mount that its volume's path was last seen on.
    pub mount: Option<PathBuf>,
    /// It goes with its folder once no pod uses it.
    pub is_deleted: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Place {
    /// It has been made, and is never made again: an empty one would pass for the data.
    Folder(PathBuf),
    Volume(String),
}

impl Origin {
    pub fn file(&self) -> Option<&str> {
        match self {
            Self::File { path } | Self::PlainFile { path } => Some(path),
            _ => None,
        }
    }
}

impl Record {
    pub fn owner(&self) -> Owner<'_> {
        Owner { key: &self.key, uid: &self.uid }
    }

    pub fn is_owned_by(&self, owner: &Key) -> bool {
        matches!(&self.origin, Origin::Owned { by } if by == owner)
    }

    pub fn pods(&self) -> &[Replica] {
        match &self.state {
            State::Rollout(rollout) => &rollout.pods,
            State::Job(run) => &run.pods,
            _ => &[],
        }
    }

    pub fn template(&self, hash: &str) -> Option<&Template> {
        match (&self.state, &*self.spec) {
            (State::Rollout(rollout), _) => rollout.revision(hash).map(|revision| &revision.template),
            (_, Spec::Job(job)) => Some(&job.template),
            _ => None,
        }
    }

    pub fn binding(&self) -> Option<&Binding> {
        if let State::Claim(binding) = &self.state { Some(binding) } else { None }
    }

    pub fn allocation(&self) -> Option<&Allocation> {
        if let State::Service(allocation) = &self.state { Some(allocation) } else { None }
    }

    pub fn folder(&self) -> Option<&PathBuf> {
        if let Some(Place::Folder(path)) = &self.binding()?.place { Some(path) } else { None }
    }

    pub fn volume(&self) -> Option<&str> {
        if let Some(Place::Volume(name)) = &self.binding()?.place { Some(name) } else { None }
    }

    pub fn with_state(&self, state: State) -> Self {
        Self { state, ..self.clone() }
    }
}
