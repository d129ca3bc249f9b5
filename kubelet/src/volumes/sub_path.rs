//! Pins one file or folder of a volume for a container to mount.
//!
//! The pod can write to the volume, and swap any part of the path for a link at any moment. So the kernel opens the
//! path beneath the volume, and that open file is mounted in the pod's folder, where the runtime finds it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use coracle_base::tree;
use rustix::fs::{Mode, OFlags, ResolveFlags, fstat};
use rustix::io::Errno;

use super::atomic::PATH_LIMIT;
use super::mount;

pub(super) fn validate(sub_path: &str) -> Result<()> {
    ensure!(sub_path.len() <= PATH_LIMIT, "subPath `{sub_path:.40}...` is longer than {PATH_LIMIT} bytes");
    let path = Path::new(sub_path);
    ensure!(!path.is_absolute(), "subPath `{sub_path}` must not be an absolute path");
    ensure!(path.components().all(|part| part != Component::ParentDir), "subPath `{sub_path}` must not contain '..'");
    Ok(())
}

/// Mounts what `sub_path` names now at `target`, in place of what it named at the container's last start.
pub(super) fn bind(volume: &Path, sub_path: &Path, target: &Path) -> Result<()> {
    let source = open(volume, sub_path)?;
    let wanted = fstat(&source)?;
    let is_same = |found: rustix::fs::Stat| (found.st_dev, found.st_ino) == (wanted.st_dev, wanted.st_ino);
    if rustix::fs::lstat(target).is_ok_and(is_same) {
        return Ok(());
    }
    tree::unmount_and_remove(target)?;
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    if tree::is_folder(&wanted) { fs::create_dir(target) } else { File::create_new(target).map(drop) }?;
    rustix::mount::mount_bind_recursive(mount::path_of(source.as_fd()), target).context("bind mount")
}

/// Opens `sub_path`, making the folders that are missing with the volume's own mode.
fn open(volume: &Path, sub_path: &Path) -> Result<OwnedFd> {
    let volume = volume.canonicalize().with_context(|| format!("open {}", volume.display()))?;
    let whole = volume.join(sub_path);
    let existing = whole.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&volume);
    // Links are read first, since absolute ones that stay inside the volume are allowed. Opening then follows none.
    let resolved = existing.canonicalize().context("follow its links")?;
    let inside = resolved.strip_prefix(&volume).ok().context("it leads out of the volume")?;
    let top = rustix::fs::open(&volume, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let mode = Mode::from_raw_mode(fstat(&top)?.st_mode);
    let mut here = beneath(&top, &Path::new(".").join(inside))?;
    for name in whole.strip_prefix(existing)? {
        let created = rustix::fs::mkdirat(&here, name, mode);
        if created != Err(Errno::EXIST) {
            created.with_context(|| format!("create {name:?}"))?;
        }
        here = beneath(&here, name.as_ref())?;
        if created.is_ok() {
            rustix::fs::chmod(mount::path_of(here.as_fd()), mode)?;
        }
    }
    Ok(here)
}

fn beneath(folder: &OwnedFd, path: &Path) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(rustix::fs::openat2(folder, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::sync::atomic::{AtomicBool, Ordering};

    use rustix::fs::{CWD, RenameFlags, renameat_with};

    use super::*;

    fn opened(volume: &Path, sub_path: &str) -> Result<std::path::PathBuf> {
        Ok(fs::read_link(mount::path_of(open(volume, sub_path.as_ref())?.as_fd()))?)
    }

    #[test]
    fn links_are_followed_only_inside_the_volume() {
        let root = tempfile::tempdir().unwrap();
        let volume = root.path().canonicalize().unwrap().join("volume");
        fs::create_dir_all(volume.join("real")).unwrap();
        for (name, target) in [("relative", "real".into()), ("absolute", volume.join("real"))] {
            symlink::<std::path::PathBuf, _>(target, volume.join(name)).unwrap();
            assert_eq!(opened(&volume, &format!("{name}/new/")).unwrap(), volume.join("real/new"));
        }
        for (name, target) in [("up", Path::new("..")), ("out", root.path()), ("dangling", Path::new("../made"))] {
            symlink(target, volume.join(name)).unwrap();
            assert!(opened(&volume, name).is_err() && opened(&volume, &format!("{name}/made")).is_err());
        }
        assert!(!root.path().join("made").exists());
        assert_eq!(opened(&volume, ".").unwrap(), volume);
    }

    #[test]
    fn a_folder_swapped_for_a_link_never_leads_out() {
        let root = tempfile::tempdir().unwrap();
        let volume = root.path().canonicalize().unwrap().join("volume");
        fs::create_dir_all(volume.join("a/inner")).unwrap();
        fs::create_dir_all(root.path().join("outside/inner")).unwrap();
        symlink("../outside", volume.join("b")).unwrap();
        let done = AtomicBool::new(false);
        let found: Vec<_> = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    renameat_with(CWD, volume.join("a"), CWD, volume.join("b"), RenameFlags::EXCHANGE).unwrap();
                }
            });
            let found = std::iter::repeat_with(|| opened(&volume, "a/inner")).flatten().take(500).collect();
            done.store(true, Ordering::Relaxed);
            found
        });
        assert!(found.iter().all(|path| path.starts_with(&volume)));
    }
}
