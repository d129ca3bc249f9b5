//! Everything that a worker needs to start a container or to enter it, decided when the container is created.

pub mod accounts;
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

use std::io;
use std::path::{Path, PathBuf};

use coracle_base::id::ContainerId;
use serde::{Deserialize, Serialize};

use crate::cgroups::devices::Rule;
use crate::folders::file;
use crate::protocol::Pins;
pub use environment::Variable;
pub use plan::{Inputs, plan};

pub const VERSION: u32 = 1;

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
}

/// An external OCI runtime, with runc's command line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Handler {
    pub path: PathBuf,
    /// Given before the subcommand.
    pub args: Vec<String>,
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
}

impl Launch {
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
