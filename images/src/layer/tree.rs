//! The folders of a layer that is being unpacked. The kernel resolves every path beneath the layer's root.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat, XattrFlags};
use rustix::io::Errno;

use super::{OPAQUE_XATTR, invalid};
use crate::limits;

const MOST_LINKS: usize = 40;
/// Past this many bytes of names, further implied folders keep the default owner and mode.
const IMPLIED_BYTES: usize = 256 << 10;

pub struct Tree {
    pub root: OwnedFd,
    pub implied: BTreeSet<String>,
    implied_bytes: usize,
    /// How many folders were made that have no entry.
    pub implied_count: u64,
}

/// An open folder, and its path in the layer with no symbolic link in it.
pub struct Folder {
    pub fd: OwnedFd,
    pub path: Vec<u8>,
}

impl Tree {
    pub fn open(path: &Path) -> io::Result<Self> {
        let root = fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { root, implied: BTreeSet::new(), implied_bytes: 0, implied_count: 0 })
    }

    /// Opens the folder at `path` as a container would find it, and makes what is missing on the way.
    pub fn folder(&mut self, path: &[u8]) -> io::Result<Folder> {
        if let Ok(fd) = open_folder(self.root.as_fd(), path) {
            return Ok(Folder { fd, path: path.to_vec() });
        }
        let mut ahead: Vec<Vec<u8>> = parts(path).rev().map(<[u8]>::to_vec).collect();
        let mut behind = Vec::<Vec<u8>>::new();
        let mut links = 0;
        loop {
            let path = behind.join(&b'/');
            check_limits(&path)?;
            let here = Folder { fd: open_folder(self.root.as_fd(), &path)?, path };
            let Some(name) = ahead.pop() else { return Ok(here) };
            if name == b".." {
                behind.pop();
                continue;
            }
            match here.stat(&name)? {
                Some(stat) if kind(&stat) == FileType::Directory => {}
                Some(stat) if kind(&stat) == FileType::Symlink => {
                    links += 1;
                    if links > MOST_LINKS {
                        return Err(invalid("too many levels of symbolic links"));
                    }
                    let target = fs::readlinkat(&here.fd, &name[..], Vec::new())?.into_bytes();
                    if target.starts_with(b"/") {
                        behind.clear();
                    }
                    ahead.extend(parts(&target).rev().map(<[u8]>::to_vec));
                    continue;
                }
                Some(stat) if !is_whiteout(&stat) => return Err(invalid("a parent of it is not a folder")),
                old => self.imply(&here, &name, old.is_some())?,
            }
            behind.push(name);
        }
    }

    fn imply(&mut self, parent: &Folder, name: &[u8], over_whiteout: bool) -> io::Result<()> {
        if over_whiteout {
            fs::unlinkat(&parent.fd, name, AtFlags::empty())?;
        }
        fs::mkdirat(&parent.fd, name, Mode::RWXU)?;
        self.implied_count += 1;
        let made = open_folder(parent.fd.as_fd(), name)?;
        fs::fchown(&made, None, Some(rustix::process::getegid()))?;
        fs::fchmod(&made, Mode::from_raw_mode(0o755))?;
        if over_whiteout {
            return make_opaque(made.as_fd());
        }
        if let Ok(path) = String::from_utf8(parent.child(name))
            && self.implied_bytes < IMPLIED_BYTES
        {
            self.implied_bytes += path.len();
            self.implied.insert(path);
        }
        Ok(())
    }
}

impl Folder {
    pub fn child(&self, name: &[u8]) -> Vec<u8> {
        if self.path.is_empty() { name.to_vec() } else { [&self.path, name].join(&b'/') }
    }

    pub fn stat(&self, name: &[u8]) -> io::Result<Option<Stat>> {
        match fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => Ok(Some(found?)),
        }
    }
}

/// The name under which calls that take only a path find `name` in `folder`, however long the folder's own path is.
pub fn path_through(folder: BorrowedFd, name: &[u8]) -> PathBuf {
    Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(OsStr::from_bytes(name))
}

/// Follows no link and never leaves `root`.
pub fn open_folder(root: BorrowedFd, path: &[u8]) -> io::Result<OwnedFd> {
    let path = if path.is_empty() { b"." } else { path };
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    Ok(fs::openat2(root, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), resolve)?)
}

/// Splits an entry's name into folder and last part. As at `/`, a `..` at the top stays at the top.
pub fn split(path: &[u8]) -> io::Result<(Vec<u8>, Option<&[u8]>)> {
    check_limits(path)?;
    let mut kept = Vec::new();
    for part in parts(path) {
        if part == b".." {
            kept.pop();
        } else {
            kept.push(part);
        }
    }
    let name = kept.pop();
    Ok((kept.join(&b'/'), name))
}

fn parts(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|part| !part.is_empty() && *part != b".")
}

fn check_limits(path: &[u8]) -> io::Result<()> {
    if path.len() <= limits::PATH_BYTES && parts(path).count() <= limits::PATH_DEPTH {
        return Ok(());
    }
    Err(invalid(format!("the path is past the limit of {} bytes or {} levels", limits::PATH_BYTES, limits::PATH_DEPTH)))
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn is_whiteout(stat: &Stat) -> bool {
    kind(stat) == FileType::CharacterDevice && stat.st_rdev == 0
}

pub fn make_opaque(folder: BorrowedFd) -> io::Result<()> {
    fs::fsetxattr(folder, OPAQUE_XATTR, b"y", XattrFlags::empty())
        .map_err(|error| io::Error::other(format!("the file system refuses {OPAQUE_XATTR}: {error}")))
}

pub fn is_opaque(folder: BorrowedFd) -> bool {
    fs::fgetxattr(folder, OPAQUE_XATTR, &mut [0u8; 1][..]).is_ok()
}
