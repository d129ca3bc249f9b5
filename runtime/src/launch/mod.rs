//! Everything that a worker needs to start a container or to enter it, decided when the container is created.

pub mod accounts;
mod adjust;
pub mod apparmor;
pub mod capabilities;
mod devices;
mod environment;
mod image_volumes;
mod mounts;
mod plan;
pub mod seccomp;
mod seccomp_default;
pub mod signals;
mod tuning;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use coracle_base::id::{ContainerId, SandboxId};
use serde::{Deserialize, Serialize};

use crate::cgroups::devices::Rule;
use crate::folders::file;
use crate::protocol::Pins;
pub use adjust::adjust;
pub use environment::Variable;
pub use plan::{Inputs, plan};

pub const VERSION: u32 = 1;

/// The OCI annotations that tie a container to its sandbox.
pub mod annotation {
    pub const CONTAINER_TYPE: &str = "io.kubernetes.cri.container-type";
    pub const SANDBOX_ID: &str = "io.kubernetes.cri.sandbox-id";
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    version: u32,
    pub id: ContainerId,
    pub process: Process,
    pub terminal: bool,
    /// The image's layers, top first.
    pub layers: Vec<PathBuf>,
    /// Holds the overlay's upper and work folders.
    pub data: PathBuf,
    pub read_only: bool,
    /// Parents before children.
    pub binds: Vec<Bind>,
    /// Mounts that a device needs before its hooks run.
    pub device_mounts: Vec<Mount>,
    pub nodes: Vec<Node>,
    /// `None` allows every device.
    pub device_rules: Option<Vec<Rule>>,
    pub masked_paths: Vec<String>,
    pub read_only_paths: Vec<String>,
    pub privileged: bool,
    pub pins: Pins,
    /// Otherwise it joins the namespace that comes with the job, or stays in the host's.
    pub own_pids: bool,
    /// The host's user and group ids of the container's root.
    pub root_ids: (u32, u32),
    pub cgroup: String,
    pub hooks: Vec<Hook>,
    /// The OCI runtime that runs it, if not the built-in one.
    pub handler: Option<Handler>,
    /// Present if that runtime is gVisor's.
    pub gvisor: Option<Gvisor>,
    /// For an external runtime and for hooks. A pod's own are never among them, since runtimes take orders from some.
    pub annotations: BTreeMap<String, String>,
}

/// A pod's gVisor sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Gvisor {
    pub sandbox_id: SandboxId,
    /// Where runsc keeps its notes on the sandbox and all of its containers.
    pub state: PathBuf,
    pub hostname: String,
    /// The container whose PID namespace this one is in, which may be itself. `None` is the pod's.
    pub pids_of: Option<String>,
}

impl Gvisor {
    pub fn of_pod(id: &SandboxId, folder: &Path, hostname: &str) -> Self {
        Self { sandbox_id: id.clone(), state: folder.join("state"), hostname: hostname.into(), pids_of: None }
    }
}

/// An external OCI runtime, with runc's command line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Handler {
    pub path: PathBuf,
    /// Given before the subcommand.
    pub args: Vec<String>,
}

impl Handler {
    /// The runtime's command line, up to the subcommand.
    pub fn command(&self, state: &Path) -> Command {
        let mut command = Command::new(&self.path);
        command.args(&self.args).arg("--root").arg(state);
        command
    }
}

/// What the main process and every exec have in common, and the main process's command.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub command: Vec<String>,
    /// Without a HOME, a process gets the one of its user in the container's /etc/passwd.
    pub env: Vec<Variable>,
    pub cwd: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// `uid` as the host sees it.
    pub host_uid: u32,
    /// Bit masks.
    pub capabilities: u64,
    pub ambient: u64,
    pub no_new_privileges: bool,
    /// A profile in the cache.
    pub seccomp: Option<PathBuf>,
    pub apparmor: Option<String>,
    pub oom_score_adj: i64,
    pub tuning: tuning::Tuning,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bind {
    pub source: Source,
    pub target: PathBuf,
    pub access: Access,
    pub propagation: Propagation,
    /// Shows the host's ids as the same ids of the pod's user namespace.
    pub id_mapped: bool,
    /// It is read-only only once the mount points of other binds have been made in it.
    #[serde(default)]
    pub takes_mount_points: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    Host(PathBuf),
    Image { layers: Vec<PathBuf>, sub_path: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    Writable,
    ReadOnly,
    RecursiveReadOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Propagation {
    Private,
    FromHost,
    BothWays,
}

/// A mount as the OCI runtime specification writes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    pub destination: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub source: String,
    pub options: Vec<String>,
}

/// A device node as the OCI runtime specification writes it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub path: String,
    #[serde(rename = "type")]
    pub kind: char,
    pub major: u32,
    pub minor: u32,
    pub file_mode: u32,
    pub uid: u32,
    pub gid: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hook {
    /// The OCI name of the stage, such as `createContainer`.
    #[serde(rename = "moment")]
    pub stage: String,
    pub path: String,
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub timeout: Option<i64>,
}

impl Bind {
    pub fn private(source: impl Into<PathBuf>, target: impl Into<PathBuf>, access: Access) -> Self {
        let source = Source::Host(source.into());
        let target = target.into();
        Self { source, target, access, propagation: Propagation::Private, id_mapped: false, takes_mount_points: false }
    }

    /// As the OCI runtime specification writes it.
    pub fn mount_from(&self, source: &Path) -> Mount {
        let access = if self.access == Access::Writable { "rw" } else { "ro" };
        let propagation = match self.propagation {
            Propagation::Private => "rprivate",
            Propagation::FromHost => "rslave",
            Propagation::BothWays => "rshared",
        };
        Mount {
            destination: self.target.to_string_lossy().into(),
            kind: "bind".into(),
            source: source.to_string_lossy().into(),
            options: ["rbind", access, propagation].map(String::from).into(),
        }
    }
}

impl Launch {
    /// The pause container that gVisor starts a sandbox with.
    pub fn of_gvisor_sandbox(handler: Handler, gvisor: Gvisor, cgroup: &str, network: Option<PathBuf>) -> Self {
        const NOBODY: u32 = 65535;
        let command = vec!["/pause".into()];
        Self {
            version: VERSION,
            id: gvisor.sandbox_id.as_str().into(),
            process: Process { command, cwd: "/".into(), uid: NOBODY, gid: NOBODY, ..Process::default() },
            pins: Pins { net: network, ..Pins::default() },
            cgroup: cgroup.into(),
            handler: Some(handler),
            gvisor: Some(gvisor),
            annotations: [(annotation::CONTAINER_TYPE.into(), "sandbox".into())].into(),
            ..Self::default()
        }
    }

    /// Whether a worker has something to do after the exit.
    pub fn needs_release(&self) -> bool {
        self.handler.is_some() || self.hooks.iter().any(|hook| hook.stage == "poststop")
    }

    /// Where an external runtime keeps its notes on the container that has this `folder`.
    pub fn state_folder(&self, folder: &Path) -> PathBuf {
        self.gvisor.as_ref().map_or_else(|| folder.join("state"), |gvisor| gvisor.state.clone())
    }

    /// The binds, for those who read about the container. An image volume shows as its top layer.
    pub fn bind_mounts(&self) -> Vec<Mount> {
        let mount = |bind: &Bind| match &bind.source {
            Source::Host(path) => Some(bind.mount_from(path)),
            Source::Image { layers, .. } => layers.first().map(|top| bind.mount_from(top)),
        };
        self.binds.iter().filter_map(mount).collect()
    }

    /// Refuses a newer format, in which a field that confines the process could be missed.
    pub fn load(folder: &Path) -> io::Result<Self> {
        let launch: Self = crate::process::load(&folder.join(file::LAUNCH))?;
        if launch.version != VERSION {
            return Err(io::Error::other(format!("the container was created with format {}", launch.version)));
        }
        Ok(launch)
    }

    /// The format version that the file in `folder` states, whatever else it holds.
    pub fn version_in(folder: &Path) -> Option<(PathBuf, u32)> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = folder.join(file::LAUNCH);
        crate::process::load(&path).ok().map(|Versioned { version }| (path, version))
    }

    /// cgroup v1 has no useful namespace, and a privileged container sees the host's.
    pub fn own_cgroup_namespace(&self) -> bool {
        crate::cgroups::layout::get().is_v2() && !self.privileged
    }

    /// A new cgroup2 mount in the host's cgroup namespace would reset the host's options, such as `nsdelegate`.
    pub fn binds_host_cgroups(&self) -> bool {
        crate::cgroups::layout::get().is_v2() && !self.own_cgroup_namespace()
    }

    /// The kernel's file systems, but for the cgroups.
    pub fn kernel_mounts(&self) -> Vec<Mount> {
        let sys = if self.privileged { "nosuid,noexec,nodev,rw" } else { "nosuid,noexec,nodev,ro" };
        vec![
            Mount::kernel("/proc", "proc", "nosuid,noexec,nodev"),
            Mount::kernel("/dev", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
            Mount::kernel("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
            Mount::kernel("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
            Mount::kernel("/sys", "sysfs", sys),
        ]
    }
}

impl Mount {
    pub fn kernel(destination: &str, kind: &str, options: &str) -> Self {
        let options = options.split(',').map(String::from).collect();
        Self { destination: destination.into(), kind: kind.into(), source: kind.into(), options }
    }
}
