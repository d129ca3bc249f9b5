//! What the daemon, the keeper and its workers say to each other.
//!
//! `Hello`, `Upgrade` and `Quit` never change. The daemon upgrades a keeper of any other build before it sends
//! anything else.

use std::path::PathBuf;

use coracle_base::id::ContainerId;
use serde::{Deserialize, Serialize};

use crate::process::Started;

pub const VERSION: u32 = 1;

/// From the daemon to a half of the keeper.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Carries the executable to become.
    Upgrade {
        build: String,
    },
    Quit,
    /// For the reaper. Carries the socket on which the new worker gets its [`Job`].
    Fork,
    /// For the log writer, as are the rest. Carries a terminal, or both outputs and perhaps an input to hold open.
    Watch {
        id: ContainerId,
        log: Option<PathBuf>,
    },
    /// Carries a socket for the [`Reply`].
    Reopen {
        id: ContainerId,
    },
    /// Writes what is left and lets go. Carries a socket for the answer.
    Finish {
        id: ContainerId,
    },
    /// Carries a socket for the answer, and a pipe for each output. The answer carries the terminal, if any.
    Attach {
        id: ContainerId,
    },
    CloseInput {
        id: ContainerId,
    },
}

/// From a half of the keeper to the daemon.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notification {
    Hello { protocol: u32, build: String },
    Grown { id: ContainerId, size: u64 },
    Warning(String),
}

/// From the daemon to a worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// Makes and pins a sandbox's namespaces.
    Sandbox(SandboxPlan),
    /// Writes sysctls in the pinned namespaces.
    SetSysctls {
        pins: Pins,
        sysctls: Vec<(String, String)>,
    },
    /// Carries an empty mount namespace, the three standard streams, then the process whose PID namespace to join, if any.
    /// With `pause`, the worker says [`Reply::Paused`] just before the command would run.
    Start {
        folder: PathBuf,
        pause: bool,
    },
    /// Starts the gVisor sandbox of the pod that has this folder.
    BootGvisor {
        folder: PathBuf,
    },
    /// Signals a container that runs in gVisor.
    Signal {
        folder: PathBuf,
        signal: i32,
    },
    Checkpoint(Checkpoint),
    /// Carries the container's process, then the three standard streams unless there is a terminal, then, with
    /// [`OnDisconnect::Continue`], the reading ends of both outputs. After [`Reply::Exited`], the worker takes
    /// another such job.
    Exec(Exec),
    /// Runs an exited container's last hooks, or ends a gVisor sandbox.
    Release {
        folder: PathBuf,
    },
    /// The reply to [`Reply::NeedsGroup`] and [`Reply::Paused`].
    Proceed,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub folder: PathBuf,
    /// Becomes the archive. The worker removes it.
    pub scratch: PathBuf,
    pub location: PathBuf,
    /// Empty if the container has no log.
    pub log: PathBuf,
    pub criu: PathBuf,
    pub seconds: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    pub folder: PathBuf,
    pub command: Vec<String>,
    pub terminal: bool,
    pub on_disconnect: OnDisconnect,
    /// It is the container's postStart hook, which runs once. Each later job for it gets the first one's result.
    pub post_start: bool,
}

/// What becomes of a command that still runs when the daemon sends anything more, or closes the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnDisconnect {
    /// It is killed with all that it started. It adopts its orphans, so that the kill finds them.
    Kill,
    /// Its process group gets SIGHUP, as when a login's line drops.
    HangUp,
    /// It runs to its end, and the worker reads its outputs for as long as any process writes to them.
    Continue,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed(String),
    /// The worker waits for the cgroup to be made.
    NeedsGroup {
        pid: i32,
    },
    /// The container's process exists, and waits for the NRI plugins.
    Paused {
        pid: i32,
    },
    /// Carries a handle of the process, then its terminal, if any.
    Started {
        process: Started,
        oom_score_refused: bool,
    },
    /// An exec runs. Carries its terminal, if any.
    Running,
    Exited(i32),
}

/// The files on which a sandbox's own namespaces are mounted. `None` is the host's namespace.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pins {
    pub user: Option<PathBuf>,
    pub net: Option<PathBuf>,
    pub ipc: Option<PathBuf>,
    pub uts: Option<PathBuf>,
}

impl Pins {
    /// Each pin with its name in /proc/PID/ns and its clone flag, the user namespace last.
    pub fn each(&self) -> impl Iterator<Item = (&PathBuf, &'static str, libc::c_int)> {
        [
            (&self.net, "net", libc::CLONE_NEWNET),
            (&self.ipc, "ipc", libc::CLONE_NEWIPC),
            (&self.uts, "uts", libc::CLONE_NEWUTS),
            (&self.user, "user", libc::CLONE_NEWUSER),
        ]
        .into_iter()
        .filter_map(|(path, name, flag)| Some((path.as_ref()?, name, flag)))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SandboxPlan {
    pub folder: PathBuf,
    pub pins: Pins,
    pub hostname: String,
    /// As /proc/PID/uid_map and gid_map take them.
    pub id_maps: Option<[String; 2]>,
    /// The cgroup of the pod's own PID 1, if it shares its PID namespace.
    pub init_group: Option<String>,
}
