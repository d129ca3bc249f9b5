//! What is known of a container.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};

use coracle_base::id::{ContainerId, PodUid, SandboxId};
use coracle_proto::Status;
use coracle_proto::cri::{self, ContainerState};
use tokio::sync::watch;

use super::records::Stored;
use super::stream_ends::{StdioMode, StreamEnds};
use super::table::{Item, Owner};
use super::usage::{CpuRate, DiskUse};
use crate::cgroups::{Leaf, Limits};
use crate::locked;
use crate::process::Handle;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Record {
    #[prost(message, required, tag = "1")]
    pub status: cri::ContainerStatus,
    #[prost(string, tag = "2")]
    pub sandbox_id: String,
    #[prost(message, required, tag = "3")]
    pub leaf: Leaf,
    #[prost(bool, tag = "4")]
    pub stdin: bool,
    #[prost(bool, tag = "5")]
    pub stdin_once: bool,
    #[prost(bool, tag = "6")]
    pub tty: bool,
    #[prost(int32, tag = "7")]
    pub stop_signal: i32,
    /// The sandbox or container whose PID namespace it joins, if any.
    #[prost(string, tag = "8")]
    pub pids_of: String,
    /// When its start began, or 0.
    #[prost(int64, tag = "9")]
    pub attempted_at: i64,
    /// The OOM kills in its pod before it started.
    #[prost(uint64, tag = "10")]
    pub earlier_oom_kills: u64,
    /// Whether a worker has something to do after its exit.
    #[prost(bool, tag = "11")]
    pub needs_release: bool,
    /// Whether it runs in its pod's gVisor sandbox. Its process and its cgroup are then those of a stand-in.
    #[prost(bool, tag = "12")]
    pub gvisor: bool,
    /// From an NRI plugin. It is 0 if none was ever set, and -1 if that was lifted.
    #[prost(int64, tag = "13")]
    pub pids_limit: i64,
}

impl Record {
    pub fn name(&self) -> String {
        let own = self.status.metadata.clone().unwrap_or_default();
        format!("{}_{}_{}", own.name, own.attempt, self.sandbox_id)
    }

    pub fn stdio(&self) -> StdioMode {
        StdioMode { tty: self.tty, stdin: self.stdin, stdin_once: self.stdin_once }
    }

    pub fn resources(&self) -> cri::LinuxContainerResources {
        self.status.resources.as_ref().and_then(|resources| resources.linux.clone()).unwrap_or_default()
    }

    pub fn set_resources(&mut self, resources: cri::LinuxContainerResources) {
        self.status.resources.get_or_insert_default().linux = Some(resources);
    }

    /// To be called before a plugin changes the limits, so that the kubelet does not take that for a resize to undo.
    pub fn keep_requested_resources(&mut self) {
        let cri::ContainerResources { linux, requested } = self.status.resources.get_or_insert_default();
        requested.get_or_insert_with(|| linux.clone().unwrap_or_default().into());
    }

    /// Those of its own cgroup. In gVisor, only the pod's limits hold.
    pub fn limits(&self) -> Limits {
        if self.gvisor {
            return Limits::default();
        }
        Limits { pids: (self.pids_limit != 0).then_some(self.pids_limit), ..Limits::of_container(&self.resources()) }
    }
}

pub struct Container {
    pub id: ContainerId,
    pub sandbox_id: SandboxId,
    /// Its label, which the kubelet selects by at every step, to be read without the lock.
    pod_uid: Option<PodUid>,
    record: Mutex<Record>,
    /// Held while it is started, updated or removed. True once it is removed.
    pub(super) operation_lock: tokio::sync::Mutex<bool>,
    /// Held while its limits are set. True once its start has set them on its cgroup.
    pub(super) limits_lock: tokio::sync::Mutex<bool>,
    /// Present while it runs.
    pub(super) process: watch::Sender<Option<Arc<Handle>>>,
    pub(super) streams: Mutex<Option<Arc<StreamEnds>>>,
    /// True once its cgroup is gone and its last hooks have run.
    pub(super) cleaned: tokio::sync::Mutex<bool>,
    pub(super) asked_to_stop: AtomicBool,
    pub(super) killed: AtomicBool,
    pub cpu: CpuRate,
    pub disk: DiskUse,
}

impl Item for Container {
    type Id = ContainerId;
    const NOUN: &str = "container";

    fn id(&self) -> &ContainerId {
        &self.id
    }

    fn owners(&self) -> impl Iterator<Item = Owner> {
        self.pod_uid.clone().map(Owner::Pod).into_iter().chain([Owner::Sandbox(self.sandbox_id.clone())])
    }
}

impl Stored for Container {
    type Record = Record;

    fn snapshot(&self) -> Record {
        self.record().clone()
    }
}

impl Container {
    pub(super) fn new(record: Record) -> Arc<Self> {
        Arc::new(Self {
            id: record.status.id.as_str().into(),
            sandbox_id: record.sandbox_id.as_str().into(),
            pod_uid: record.status.labels.get(cri::label::POD_UID).map(|uid| uid.as_str().into()),
            record: Mutex::new(record),
            operation_lock: Default::default(),
            limits_lock: Default::default(),
            process: Default::default(),
            streams: Default::default(),
            cleaned: Default::default(),
            asked_to_stop: Default::default(),
            killed: Default::default(),
            cpu: Default::default(),
            disk: Default::default(),
        })
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        locked(&self.record)
    }

    pub fn state(&self) -> ContainerState {
        self.record().status.state()
    }

    /// Its main process, or an error if it does not run.
    pub fn running(&self) -> Result<Arc<Handle>, Status> {
        let process = self.process.borrow().clone();
        process.ok_or_else(|| Status::failed_precondition(format!("container {} is not running", self.id)))
    }

    /// Returns once its exit is published.
    pub(super) async fn stopped(&self) {
        let _ = self.process.subscribe().wait_for(Option::is_none).await;
    }
}
