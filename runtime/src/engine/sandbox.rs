//! What is known of a sandbox: namespaces, the pod network and, only if the pod shares its processes, a PID 1.

use std::sync::{Arc, Mutex, MutexGuard};

use coracle_base::id::{PodUid, SandboxId};
use coracle_proto::Status;
use coracle_proto::cri::{self, NamespaceOption, PodSandboxState};
use tokio::sync::RwLock;

use super::records::Stored;
use super::sandbox_files::Files;
use super::table::{Item, Owner};
use super::usage::CpuRate;
use crate::cgroups::Leaf;
use crate::locked;
use crate::process::Handle;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Record {
    #[prost(message, required, tag = "1")]
    pub status: cri::PodSandboxStatus,
    #[prost(string, tag = "2")]
    pub hostname: String,
    #[prost(string, tag = "3")]
    pub log_directory: String,
    #[prost(string, tag = "4")]
    pub cgroup_parent: String,
    #[prost(bool, tag = "5")]
    pub privileged: bool,
    /// Where its PID 1 is, or would be.
    #[prost(message, required, tag = "6")]
    pub leaf: Leaf,
    /// False until RunPodSandbox has succeeded.
    #[prost(bool, tag = "7")]
    pub made: bool,
    /// Whether its containers run in a gVisor sandbox, which then takes the place of its PID 1.
    #[prost(bool, tag = "8")]
    pub gvisor: bool,
    #[prost(message, optional, boxed, tag = "9")]
    pub resources: Option<Box<cri::LinuxContainerResources>>,
    #[prost(message, optional, boxed, tag = "10")]
    pub overhead: Option<Box<cri::LinuxContainerResources>>,
}

impl Record {
    pub fn namespaces(&self) -> NamespaceOption {
        self.status.linux.as_ref().and_then(|linux| linux.namespaces.as_ref()?.options.clone()).unwrap_or_default()
    }

    /// Whether it has a process of its own, in `leaf`, and ends with that.
    pub fn has_init(&self) -> bool {
        self.gvisor || self.namespaces().pid() == cri::NamespaceMode::Pod
    }

    pub fn name(&self) -> String {
        let pod = self.status.metadata.clone().unwrap_or_default();
        format!("{}_{}_{}_{}", pod.name, pod.namespace, pod.uid, pod.attempt)
    }

    pub fn mark_stopped(&mut self) {
        self.status.set_state(PodSandboxState::NotReady);
        self.status.network = Some(Default::default());
    }
}

pub struct Sandbox {
    pub id: SandboxId,
    /// Its label, which the kubelet selects by at every step, to be read without the lock.
    pod_uid: Option<PodUid>,
    record: Mutex<Record>,
    pub(super) files: Files,
    /// Shared while a container is created or started, exclusive while the sandbox stops. True once all is released.
    pub(super) operation_lock: RwLock<bool>,
    pub(super) init: Mutex<Option<Arc<Handle>>>,
    pub cpu: CpuRate,
}

impl Item for Sandbox {
    type Id = SandboxId;
    const NOUN: &str = "sandbox";

    fn id(&self) -> &SandboxId {
        &self.id
    }

    fn owners(&self) -> impl Iterator<Item = Owner> {
        self.pod_uid.clone().map(Owner::Pod).into_iter()
    }
}

impl Stored for Sandbox {
    type Record = Record;

    fn snapshot(&self) -> Record {
        self.record().clone()
    }
}

impl Sandbox {
    pub(super) fn new(record: Record, folders: &crate::folders::Folders) -> Arc<Self> {
        let id = SandboxId::from(record.status.id.as_str());
        let pod_uid = record.status.labels.get(cri::label::POD_UID).map(|uid| uid.as_str().into());
        let files = Files::of(folders, &id);
        let record = Mutex::new(record);
        Arc::new(Self {
            id,
            pod_uid,
            record,
            files,
            operation_lock: RwLock::default(),
            init: Mutex::default(),
            cpu: Default::default(),
        })
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        locked(&self.record)
    }

    pub fn check_ready(&self) -> Result<(), Status> {
        match self.record().status.state() {
            PodSandboxState::Ready => Ok(()),
            PodSandboxState::NotReady => {
                Err(Status::failed_precondition(format!("sandbox {} is not running", self.id)))
            }
        }
    }

    /// `None` on the host's network.
    pub fn network_namespace(&self) -> Option<std::path::PathBuf> {
        self.files.pins(&self.record().namespaces()).net
    }

    pub fn init_pid(&self) -> Option<i32> {
        locked(&self.init).as_ref().map(|init| init.started.pid)
    }
}
