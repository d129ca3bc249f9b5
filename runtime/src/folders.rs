//! Where the runtime keeps its files.

use std::collections::BTreeSet;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use coracle_base::id::{ContainerId, SandboxId};

#[derive(Clone, Debug)]
pub struct Folders {
    /// What outlives a reboot.
    pub data: PathBuf,
    /// What dies with the boot.
    pub run: PathBuf,
}

/// The id of a sandbox or a container. Each has a folder under both roots.
pub trait FolderId: Deref<Target = str> + From<String> + Clone + Ord + Send + Sync + 'static {
    /// The folder that holds those of its kind.
    const PARENT: &str;
}

impl FolderId for SandboxId {
    const PARENT: &str = "sandboxes";
}

impl FolderId for ContainerId {
    const PARENT: &str = "containers";
}

/// The names in a folder. One that cannot be read has none.
pub fn names(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// 64 random hexadecimal digits.
pub fn new_id<I: FolderId>() -> io::Result<I> {
    let bytes = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    Ok(hex::encode(bytes.map_err(|_| io::Error::other("the kernel gives no random numbers"))?.expose()).into())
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
    pub fn data_of<I: FolderId>(&self, id: &I) -> PathBuf {
        self.data.join(I::PARENT).join(&**id)
    }

    pub fn run_of<I: FolderId>(&self, id: &I) -> PathBuf {
        self.run.join(I::PARENT).join(&**id)
    }

    /// The ids that have a folder under either root. Blocks.
    pub fn ids<I: FolderId>(&self) -> BTreeSet<I> {
        let all = [&self.run, &self.data].into_iter().flat_map(|root| names(&root.join(I::PARENT)));
        all.filter(|name| name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())).map(I::from).collect()
    }

    pub fn stage(&self) -> PathBuf {
        self.run.join(shared::STAGE)
    }

    pub fn trash(&self) -> PathBuf {
        self.data.join("trash")
    }
}
