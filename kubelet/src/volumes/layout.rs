//! Where volumes lie under the node's root folder. The paths in a pod's folder are upstream's.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coracle_base::id::PodUid;

pub(super) const EMPTY_DIR: &str = "kubernetes.io~empty-dir";
pub(super) const CONFIG_MAP: &str = "kubernetes.io~configmap";
pub(super) const LOCAL: &str = "kubernetes.io~local-volume";
pub(super) const CSI: &str = "kubernetes.io~csi";

/// The one tmpfs that holds the ConfigMap, Secret, downwardAPI and projected volumes of all pods.
pub(super) fn memory(root: &Path) -> PathBuf {
    root.join("pod-memory")
}

#[derive(Clone)]
pub(super) struct PodFolder {
    pub root: PathBuf,
    pub uid: PodUid,
}

/// Refuses a name that would be more, or less, than one step of a path.
pub(super) fn check_name(what: &str, name: &str) -> Result<()> {
    ensure!(!matches!(name, "" | "." | "..") && !name.contains('/'), "{what} {name:?} cannot name a folder");
    Ok(())
}

pub(super) fn create(folder: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o750).create(folder);
    created.with_context(|| format!("create {}", folder.display()))
}

/// The names in a folder, which need not exist.
pub(super) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let names = match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(Vec::new()),
        entries => entries.and_then(|all| all.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()),
    };
    names.with_context(|| format!("list {}", folder.display()))
}

/// Removes a mount point that is no longer one. Files in it could be a user's data, so they make this fail.
pub(super) fn remove_mount_point(path: &Path) -> Result<()> {
    let removed = match fs::remove_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    };
    removed.with_context(|| format!("remove the mount point {}", path.display()))
}

impl PodFolder {
    pub fn new(root: &Path, uid: &PodUid) -> Result<Self> {
        check_name("pod UID", uid)?;
        Ok(Self { root: root.to_owned(), uid: uid.to_owned() })
    }

    /// The folders of all pods under `root`. It blocks.
    pub fn all(root: &Path) -> Result<Vec<Self>> {
        names_in(&root.join("pods"))?.into_iter().map(|uid| Self::new(root, &uid.into())).collect()
    }

    pub fn path(&self) -> PathBuf {
        self.root.join("pods").join(&self.uid)
    }

    pub fn volumes(&self) -> PathBuf {
        self.path().join("volumes")
    }

    pub fn volume(&self, plugin: &str, name: &str) -> PathBuf {
        self.volumes().join(plugin).join(name)
    }

    pub fn block_volumes(&self) -> PathBuf {
        self.path().join("volumeDevices")
    }

    pub fn sub_paths(&self) -> PathBuf {
        self.path().join("volume-subpaths")
    }

    pub fn records(&self) -> PathBuf {
        self.path().join("plugins/coracle")
    }

    pub fn memory(&self) -> PathBuf {
        memory(&self.root).join(&self.uid)
    }
}
