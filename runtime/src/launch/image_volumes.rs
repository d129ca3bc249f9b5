//! An image's VOLUME: a folder on the host that starts as a copy of the image's.

use std::fs::{self, File, FileTimes};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, XattrFlags};
use rustix::io::Errno;

use crate::fault::Context;
use crate::{overlay, sys};

/// Fills `host` from `inside`, a path of the image whose merged root is `root`.
pub fn seed(root: &OwnedFd, inside: &Path, host: &Path) -> io::Result<()> {
    let attempt = || match overlay::open_beneath(root, inside, OFlags::PATH | OFlags::DIRECTORY) {
        Ok(folder) => copy(Path::new(&sys::path_of(&folder)).join("."), host.into()),
        Err(Errno::NOENT) => fs::create_dir(host),
        Err(error) => Err(error.into()),
    };
    attempt().context(|| format!("fill the image's volume {}", inside.display()))
}

/// The source is read-only and no link in it is followed, so its paths stay inside it.
fn copy(from: PathBuf, to: PathBuf) -> io::Result<()> {
    let mut pending = vec![(from, to)];
    while let Some((from, to)) = pending.pop() {
        let about = fs::symlink_metadata(&from)?;
        if about.is_dir() {
            fs::create_dir(&to)?;
            for entry in fs::read_dir(&from)? {
                let name = entry?.file_name();
                pending.push((from.join(&name), to.join(name)));
            }
        } else if about.is_file() {
            let mut copied = File::create_new(&to)?;
            io::copy(&mut File::open(&from)?, &mut copied)?;
            copied.set_times(FileTimes::new().set_modified(about.modified()?))?;
        } else if about.is_symlink() {
            symlink(fs::read_link(&from)?, &to)?;
        } else {
            let kind = rustix::fs::FileType::from_raw_mode(about.mode());
            rustix::fs::mknodat(rustix::fs::CWD, &to, kind, rustix::fs::Mode::empty(), about.rdev())?;
        }
        lchown(&to, Some(about.uid()), Some(about.gid()))?;
        if !about.is_symlink() {
            fs::set_permissions(&to, about.permissions())?;
            copy_attributes(&from, &to);
        }
    }
    Ok(())
}

/// The target's file system may not take every attribute.
fn copy_attributes(from: &Path, to: &Path) {
    let mut names = [0; 4096];
    let mut value = [0; 4096];
    let listed = rustix::fs::llistxattr(from, &mut names).unwrap_or(0);
    for name in names[..listed].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        if let Ok(length) = rustix::fs::lgetxattr(from, name, &mut value) {
            let _ = rustix::fs::lsetxattr(to, name, &value[..length], XattrFlags::empty());
        }
    }
}
