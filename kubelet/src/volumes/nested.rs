//! Mount points inside the volumes that are made from API objects. These are read-only, so no runtime can make them.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use coracle_proto::cri::Mount;

use super::atomic::PATH_LIMIT;

pub(super) struct MountPoint {
    volume: PathBuf,
    inside: PathBuf,
    /// What is to be mounted there. Empty for an image.
    source: PathBuf,
}

/// The places where one of a container's mounts lies directly in another, whose host path `is_ours`.
pub(super) fn mount_points(mounts: &[Mount], is_ours: impl Fn(&Path) -> bool) -> Vec<MountPoint> {
    // The first of two mounts at one path stands.
    let by_path: BTreeMap<&Path, &Path> =
        mounts.iter().rev().map(|mount| (mount.container_path.as_ref(), mount.host_path.as_ref())).collect();
    let point =
        |inner: &Mount| {
            let path = Path::new(&inner.container_path);
            let (outer, volume) = path.ancestors().skip(1).find_map(|outer| by_path.get_key_value(outer))?;
            let inside = path.strip_prefix(outer).ok()?;
            (is_ours(volume) && inside.components().all(|part| matches!(part, Component::Normal(_))))
                .then(|| MountPoint { volume: volume.into(), inside: inside.into(), source: (&inner.host_path).into() })
        };
    // No runtime can mount at a longer path, and looking up each of its ancestors would take long.
    mounts.iter().filter(|mount| mount.container_path.len() <= PATH_LIMIT).filter_map(point).collect()
}

impl MountPoint {
    /// It blocks.
    pub fn make(&self) -> Result<()> {
        let is_file = self.source.metadata().is_ok_and(|source| !source.is_dir());
        let mut path = self.volume.clone();
        let whole = self.volume.join(&self.inside);
        for name in &self.inside {
            path.push(name);
            let made = if is_file && path == whole { File::create_new(&path).map(drop) } else { fs::create_dir(&path) };
            match made {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                made => made.and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755))),
            }
            .with_context(|| format!("make the mount point {}", path.display()))?;
        }
        Ok(())
    }
}
