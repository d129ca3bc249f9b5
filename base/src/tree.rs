//! Walks, measures and removes folders that pods write to. No link is followed and no mount is entered.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::mount;

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// A file, or a folder whose contents have been visited.
pub struct Entry<'a> {
    pub parent: BorrowedFd<'a>,
    pub name: &'a CStr,
    pub file: BorrowedFd<'a>,
    pub stat: &'a Stat,
}

#[derive(Clone, Copy)]
pub enum Mounts {
    Skip,
    Refuse,
    Unmount,
}

pub fn is_folder(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_dir()
}

pub fn open_folder(path: &Path) -> io::Result<OwnedFd> {
    Ok(fs::open(path, FOLDER, Mode::empty())?)
}

/// `None` if the entry is gone, or is a mount to be skipped.
fn open_entry(parent: BorrowedFd, name: &CStr, flags: OFlags, mounts: Mounts) -> io::Result<Option<OwnedFd>> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    loop {
        match (fs::openat2(parent, name, flags, Mode::empty(), ResolveFlags::NO_XDEV), mounts) {
            (Ok(file), _) => return Ok(Some(file)),
            (Err(Errno::NOENT), _) | (Err(Errno::XDEV | Errno::NOTDIR | Errno::LOOP), Mounts::Skip) => return Ok(None),
            (Err(Errno::XDEV), Mounts::Refuse) => return Err(io::Error::other(format!("{name:?} is a mount point"))),
            (Err(Errno::XDEV), Mounts::Unmount) => {
                mount::unmount(&mount::path_of(parent).join(std::ffi::OsStr::from_bytes(name.to_bytes())))?;
            }
            (Err(error), _) => return Err(error.into()),
        }
    }
}

type Visitor<'a> = &'a mut dyn FnMut(Entry) -> io::Result<()>;

/// Visits the files of one folder, and returns the names of the folders in it.
fn visit_files(folder: BorrowedFd, mounts: Mounts, visit: Visitor) -> io::Result<Vec<CString>> {
    let mut folders = Vec::new();
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let Some(file) = open_entry(folder, name, OFlags::PATH, mounts)? else { continue };
        let stat = fs::fstat(&file)?;
        if is_folder(&stat) {
            folders.push(name.to_owned());
        } else {
            visit(Entry { parent: folder, name, file: file.as_fd(), stat: &stat })?;
        }
    }
    Ok(folders)
}

/// Visits all that is beneath `top`, each folder after its contents.
///
/// It holds one folder open and climbs back through `..`, so no depth exhausts the stack or the descriptors.
/// With [`Mounts::Skip`], which is for trees that are in use, it goes on when a folder is moved meanwhile.
pub fn walk(top: OwnedFd, mounts: Mounts, visit: Visitor) -> io::Result<()> {
    let mut trail: Vec<Above> = Vec::new();
    let mut here = top.try_clone()?;
    let mut waiting = visit_files(here.as_fd(), mounts, visit)?;
    loop {
        if let Some(name) = waiting.pop() {
            let Some(inner) = open_entry(here.as_fd(), &name, FOLDER, mounts)? else { continue };
            trail.push(Above { stat: fs::fstat(&here)?, entered: name, waiting });
            here = inner;
            waiting = visit_files(here.as_fd(), mounts, visit)?;
        } else if let Some(mut above) = trail.pop() {
            let mut parent = fs::openat(&here, c"..", FOLDER, Mode::empty())?;
            let found = fs::fstat(&parent)?;
            if (found.st_dev, found.st_ino) != (above.stat.st_dev, above.stat.st_ino) {
                if !matches!(mounts, Mounts::Skip) {
                    return Err(io::Error::other(format!("folder {:?} was moved meanwhile", above.entered)));
                }
                let depth;
                (parent, depth) = descend(top.try_clone()?, &trail)?;
                above = trail.drain(depth..).next().unwrap_or(above);
            }
            let stat = fs::fstat(&here)?;
            visit(Entry { parent: parent.as_fd(), name: &above.entered, file: here.as_fd(), stat: &stat })?;
            here = parent;
            waiting = above.waiting;
        } else {
            return Ok(());
        }
    }
}

/// A folder that the walk has gone down from.
struct Above {
    stat: Stat,
    entered: CString,
    waiting: Vec<CString>,
}

/// The deepest folder that `trail` still leads to, and its depth.
fn descend(mut here: OwnedFd, trail: &[Above]) -> io::Result<(OwnedFd, usize)> {
    for (depth, above) in trail.iter().enumerate() {
        let Some(inner) = open_entry(here.as_fd(), &above.entered, FOLDER, Mounts::Skip)? else {
            return Ok((here, depth));
        };
        here = inner;
    }
    Ok((here, trail.len()))
}

/// Removes a file or a folder with its contents, if it exists. It fails at a mount point, and removes nothing in it.
pub fn remove_tree(path: &Path) -> Result<()> {
    remove(path, Mounts::Refuse).with_context(|| format!("remove {}", path.display()))
}

/// Like [`remove_tree`], but each mount on the way is unmounted, with its contents untouched.
pub fn unmount_and_remove(path: &Path) -> Result<()> {
    remove(path, Mounts::Unmount).with_context(|| format!("remove {}", path.display()))
}

fn remove(path: &Path, mounts: Mounts) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let name = CString::new(name.as_bytes())?;
    let parent = match open_folder(parent) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        parent => parent?,
    };
    let Some(file) = open_entry(parent.as_fd(), &name, OFlags::PATH, mounts)? else { return Ok(()) };
    let stat = fs::fstat(&file)?;
    let mut unlink = |entry: Entry| {
        let flags = if is_folder(entry.stat) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        match fs::unlinkat(entry.parent, entry.name, flags) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(error) => Err(error.into()),
        }
    };
    if is_folder(&stat) {
        walk(fs::openat(&file, c".", FOLDER, Mode::empty())?, mounts, &mut unlink)?;
    }
    unlink(Entry { parent: parent.as_fd(), name: &name, file: file.as_fd(), stat: &stat })
}

/// What a folder takes on its file system.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub bytes: u64,
    pub inodes: u64,
}

/// Counts allocated blocks, and a file with several links once.
pub fn measure(folder: &Path) -> io::Result<Footprint> {
    let top = open_folder(folder)?;
    let mut total = Footprint { bytes: fs::fstat(&top)?.st_blocks as u64 * 512, inodes: 1 };
    let mut linked = HashSet::new();
    walk(top, Mounts::Skip, &mut |Entry { stat, .. }| {
        if stat.st_nlink < 2 || is_folder(stat) || linked.insert(stat.st_ino) {
            total.bytes += stat.st_blocks as u64 * 512;
            total.inodes += 1;
        }
        Ok(())
    })?;
    Ok(total)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn removal_does_not_follow_links() {
        let root = tempfile::tempdir().unwrap();
        let kept = root.path().join("kept");
        let doomed = root.path().join("doomed");
        std::fs::create_dir_all(kept.join("inner")).unwrap();
        std::fs::create_dir_all(doomed.join("a/b")).unwrap();
        symlink(&kept, doomed.join("a/link")).unwrap();
        symlink(&kept, root.path().join("link")).unwrap();
        for path in [&doomed, &doomed, &root.path().join("link"), &doomed.join("a")] {
            remove_tree(path).unwrap();
            assert!(!path.exists());
        }
        assert!(kept.join("inner").exists());
    }

    #[test]
    fn a_tree_deeper_than_any_path_is_measured_and_removed() {
        let root = tempfile::tempdir().unwrap();
        let mut here = open_folder(root.path()).unwrap();
        for _ in 0..3000 {
            fs::mkdirat(&here, "deep", Mode::RWXU).unwrap();
            here = fs::openat(&here, "deep", FOLDER, Mode::empty()).unwrap();
        }
        drop(here);
        assert_eq!(measure(root.path()).unwrap().inodes, 3001);
        remove_tree(&root.path().join("deep")).unwrap();
        assert_eq!(measure(root.path()).unwrap().inodes, 1);
    }

    #[test]
    fn a_folder_that_moves_during_a_walk_hides_no_other() {
        let root = tempfile::tempdir().unwrap();
        for name in ["a", "b"] {
            std::fs::create_dir_all(root.path().join("top").join(name)).unwrap();
            std::fs::write(root.path().join("top").join(name).join(name), "").unwrap();
        }
        let mut files = 0;
        let mut move_away = |entry: Entry| {
            if !is_folder(entry.stat) {
                files += 1;
                let name = entry.name.to_str().unwrap();
                std::fs::rename(root.path().join("top").join(name), root.path().join(name))?;
            }
            Ok(())
        };
        walk(open_folder(root.path()).unwrap(), Mounts::Skip, &mut move_away).unwrap();
        assert_eq!(files, 2);
    }

    #[test]
    fn hard_links_count_once_and_holes_not_at_all() {
        let root = tempfile::tempdir().unwrap();
        std::fs::write(root.path().join("a"), vec![1; 1 << 20]).unwrap();
        std::fs::hard_link(root.path().join("a"), root.path().join("b")).unwrap();
        std::fs::File::create(root.path().join("sparse")).unwrap().set_len(1 << 30).unwrap();
        let found = measure(root.path()).unwrap();
        assert_eq!((found.bytes >> 20, found.inodes), (1, 3));
    }
}
