//! Volumes and the other binds: cloned from the host first, attached once the container's root is the root.
//!
//! libcontainer's own binds cannot map ids or set each mount's propagation.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags};
use rustix::io::Errno;

use crate::error::Context;
use crate::launch::{Access, Bind, Propagation, Source};
use crate::overlay::{self, Layers, Stage, open_beneath};
use crate::sys::MountChange;

/// The files of /proc that tools such as LXCFS replace.
const REPLACEABLE: [&str; 7] = ["cpuinfo", "diskstats", "loadavg", "meminfo", "stat", "swaps", "uptime"];
const LINK_LIMIT: u32 = 40;

/// Must run before the stage is mounted: until then, a clone is a peer of its source on the host.
pub fn from_host(bind: &Bind, ids: Option<BorrowedFd>) -> io::Result<Option<OwnedFd>> {
    let Source::Host(path) = &bind.source else { return Ok(None) };
    let tree = overlay::clone_tree(CWD, path).context(|| format!("open {}", path.display()))?;
    if let Some(ids) = ids.filter(|_| bind.id_mapped) {
        MountChange::id_mapped(ids)
            .apply(&tree, true)
            .context(|| format!("map the ids of {}, whose file system must support idmapped mounts", path.display()))?;
    }
    restrict(bind, tree).map(Some)
}

pub fn from_image(bind: &Bind, stage: &mut Stage, ids: Option<BorrowedFd>) -> io::Result<OwnedFd> {
    let Source::Image { layers, sub_path } = &bind.source else { return Err(io::Error::other("not an image volume")) };
    let image = overlay::handle(stage.overlay(Layers::take(layers, None, ids)?)?)?;
    let part = open_beneath(image, &Path::new("/").join(sub_path), OFlags::PATH);
    let part = part.context(|| format!("find the sub-path {sub_path:?} in the image for {}", bind.target.display()))?;
    restrict(bind, overlay::clone_tree(part, Path::new(""))?)
}

pub fn apply_access(bind: &Bind, tree: &OwnedFd) -> io::Result<()> {
    match bind.access {
        Access::Writable => Ok(()),
        access => MountChange::read_only().apply(tree, access == Access::RecursiveReadOnly),
    }
}

fn restrict(bind: &Bind, tree: OwnedFd) -> io::Result<OwnedFd> {
    if !bind.takes_mount_points {
        apply_access(bind, &tree)?;
    }
    let propagation = match bind.propagation {
        Propagation::Private => libc::MS_PRIVATE,
        Propagation::FromHost => libc::MS_SLAVE,
        Propagation::BothWays => return Ok(tree),
    };
    MountChange::propagation(propagation).apply(&tree, true)?;
    Ok(tree)
}

/// Opens `path` beneath `root`, first making what is missing of it, also where a dangling link points.
pub fn make(root: &OwnedFd, path: &Path, folder: bool) -> io::Result<OwnedFd> {
    let mut links = LINK_LIMIT;
    Ok(make_within(root, path, folder, &mut links)?)
}

fn make_within(root: &OwnedFd, path: &Path, folder: bool, links: &mut u32) -> Result<OwnedFd, Errno> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return open_beneath(root, path, OFlags::PATH);
    };
    match open_beneath(root, path, OFlags::PATH) {
        Err(Errno::NOENT) => {}
        found => return found,
    }
    let above = make_within(root, parent, true, links)?;
    if let Ok(target) = rustix::fs::readlinkat(&above, name, Vec::new()) {
        *links = links.checked_sub(1).ok_or(Errno::LOOP)?;
        let target: PathBuf =
            <std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(target.into_bytes()).into();
        return make_within(root, &parent.join(target), folder, links);
    }
    let made = if folder {
        rustix::fs::mkdirat(&above, name, Mode::from_raw_mode(0o755))
    } else {
        rustix::fs::mknodat(&above, name, rustix::fs::FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
    };
    match made {
        // Another container may share this volume.
        Ok(()) | Err(Errno::EXIST) => open_beneath(root, path, OFlags::PATH),
        Err(error) => Err(error),
    }
}

fn is_in_proc(file: &OwnedFd) -> io::Result<bool> {
    Ok(rustix::fs::fstatfs(file)?.f_type == rustix::fs::PROC_SUPER_MAGIC)
}

pub fn mount_id(file: &OwnedFd) -> io::Result<u64> {
    Ok(rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id)
}

/// Another proc, such as the host's inside a volume, is the pod's own business.
fn is_in_own_proc(root: &OwnedFd, place: &OwnedFd) -> io::Result<bool> {
    Ok(is_in_proc(place)? && mount_id(place)? == mount_id(&open_beneath(root, Path::new("/proc"), OFlags::PATH)?)?)
}

pub fn attach(root: &OwnedFd, tree: &OwnedFd, target: &Path) -> io::Result<()> {
    let attempt = || {
        let place = make(root, target, overlay::is_folder(tree)?)?;
        let replaceable = || REPLACEABLE.iter().any(|name| target == Path::new("/proc").join(name));
        // The host's own /proc may stand in for the container's.
        let is_whole_proc = target == Path::new("/proc") && is_in_proc(tree)? && rustix::fs::fstat(tree)?.st_ino == 1;
        if is_in_own_proc(root, &place)? && !replaceable() && !is_whole_proc {
            return Err(io::Error::other("it lies in /proc"));
        }
        if overlay::is_folder(tree)? != overlay::is_folder(&place)? {
            return Err(io::Error::other("one of the source and the target is a folder, and the other is not"));
        }
        overlay::attach(tree, place.as_fd())
    };
    attempt().context(|| format!("mount {}", target.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_made_beneath_the_root_wherever_its_links_point() {
        let folder = tempfile::tempdir().unwrap();
        let inside = folder.path().join("root");
        std::fs::create_dir(&inside).unwrap();
        std::os::unix::fs::symlink("../../run", inside.join("up")).unwrap();
        std::os::unix::fs::symlink("/loop", inside.join("loop")).unwrap();
        let root = overlay::handle(&inside).unwrap();
        make(&root, Path::new("/up/secrets/token"), false).unwrap();
        assert!(inside.join("run/secrets/token").is_file());
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
        assert!(make(&root, Path::new("/loop/x"), true).is_err());
    }
}
