//! Where the runtime keeps its files.

use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct Folders {
    /// What outlives a reboot.
    pub data: PathBuf,
    /// What dies with the boot.
    pub run: PathBuf,
}

/// Sandboxes and containers each have a folder under both roots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Sandbox,
    Container,
}

impl Kind {
    pub fn folder(self) -> &'static str {
        match self {
            Self::Sandbox => "sandboxes",
            Self::Container => "containers",
        }
    }
}

/// Names in a container's folder under the run root.
pub mod file {
    pub const LAUNCH: &str = "launch.json";
    /// Written by the worker once the command runs.
    pub const STARTED: &str = "started.json";
    /// Written by the reaper.
    pub const EXIT: &str = "exit.json";
    /// Written by the worker that runs the postStart hook.
    pub const POST_START: &str = "post-start.json";
}

/// Names under the run root.
pub mod shared {
    /// Links from a process number to its container's folder.
    pub const PIDS: &str = "pids";
    /// Empty on the host. Each container builds its root here, in its own mount namespace.
    pub const STAGE: &str = "stage";
    pub const LOG_JOURNAL: &str = "log-journal";
    pub const SECCOMP: &str = "seccomp";
}

impl Folders {
    pub fn data_of(&self, kind: Kind, id: &str) -> PathBuf {
        self.data.join(kind.folder()).join(id)
    }

    pub fn run_of(&self, kind: Kind, id: &str) -> PathBuf {
        self.run.join(kind.folder()).join(id)
    }

    pub fn stage(&self) -> PathBuf {
        self.run.join(shared::STAGE)
    }

    pub fn trash(&self) -> PathBuf {
        self.data.join("trash")
    }
}
