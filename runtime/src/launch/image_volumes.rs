//! An image's VOLUME: a folder on the host that starts as a copy of the image's.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::path::Path;

use coracle_base::tree;
use rustix::fs::{AtFlags, Dir, FileType, Gid, Mode, OFlags, SeekFrom, Stat, Uid, XattrFlags};
use rustix::io::Errno;

use crate::error::Context;
use crate::overlay;

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Fills `host` from `inside`, a path of the image whose merged root is `root`.
pub fn seed(root: &OwnedFd, inside: &Path, host: &Path) -> io::Result<()> {
    let attempt = || {
        fs::create_dir(host)?;
        match overlay::open_beneath(root, inside, FOLDER) {
            Ok(folder) => copy_tree(folder, tree::open_folder(host)?),
            Err(Errno::NOENT) => Ok(()),
            Err(error) => Err(error.into()),
        }
    };
    attempt().context(|| format!("fill the image's volume {}", inside.display()))
}

/// Holds one folder of each side open and climbs back through `..`, so it takes any depth. Nothing else changes
/// either side meanwhile.
fn copy_tree(mut from: OwnedFd, mut to: OwnedFd) -> io::Result<()> {
    let mut waiting = vec![copy_folder(&from, &to)?];
    while let Some(folders) = waiting.last_mut() {
        let next = folders.pop();
        if next.is_none() {
            waiting.pop();
        }
        if waiting.is_empty() {
            break;
        }
        let name = next.as_deref().unwrap_or(c"..");
        from = rustix::fs::openat(&from, name, FOLDER | OFlags::NOFOLLOW, Mode::empty())?;
        to = rustix::fs::openat(&to, name, FOLDER | OFlags::NOFOLLOW, Mode::empty())?;
        if next.is_some() {
            waiting.push(copy_folder(&from, &to)?);
        }
    }
    Ok(())
}

/// Copies a folder's own properties and its files, makes its folders empty, and returns their names.
fn copy_folder(from: &OwnedFd, to: &OwnedFd) -> io::Result<Vec<CString>> {
    let mut folders = Vec::new();
    for entry in Dir::read_from(from)? {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let about = rustix::fs::statat(from, name, AtFlags::SYMLINK_NOFOLLOW)?;
        match FileType::from_raw_mode(about.st_mode) {
            FileType::Directory => {
                rustix::fs::mkdirat(to, name, Mode::RWXU)?;
                folders.push(name.to_owned());
            }
            FileType::RegularFile => copy_file(from, to, name)?,
            FileType::Symlink => {
                rustix::fs::symlinkat(rustix::fs::readlinkat(from, name, Vec::new())?, to, name)?;
                copy_owner(&about, to, name)?;
            }
            kind => {
                rustix::fs::mknodat(to, name, kind, Mode::empty(), about.st_rdev)?;
                copy_owner(&about, to, name)?;
                rustix::fs::chmodat(to, name, Mode::from_raw_mode(about.st_mode), AtFlags::empty())?;
            }
        }
    }
    copy_properties(from, to)?;
    Ok(folders)
}

/// Holes stay holes, or a small image could fill the disk.
fn copy_file(from: &OwnedFd, to: &OwnedFd, name: &CStr) -> io::Result<()> {
    let source = File::from(rustix::fs::openat(from, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?);
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut copy = File::from(rustix::fs::openat(to, name, flags, Mode::RUSR)?);
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(&source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = rustix::fs::seek(&source, SeekFrom::Hole(start))?;
        (&source).seek(io::SeekFrom::Start(start))?;
        copy.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut (&source).take(end - start), &mut copy)?;
    }
    let about = source.metadata()?;
    copy.set_len(about.len())?;
    copy.set_modified(about.modified()?)?;
    copy_properties(&source.into(), &copy.into())
}

fn copy_owner(about: &Stat, folder: &OwnedFd, name: &CStr) -> io::Result<()> {
    let owner = Uid::from_raw(about.st_uid);
    let group = Gid::from_raw(about.st_gid);
    Ok(rustix::fs::chownat(folder, name, Some(owner), Some(group), AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH)?)
}

/// The owner, the mode and the extended attributes.
fn copy_properties(from: &OwnedFd, to: &OwnedFd) -> io::Result<()> {
    let about = rustix::fs::fstat(from)?;
    copy_owner(&about, to, c"")?;
    rustix::fs::fchmod(to, Mode::from_raw_mode(about.st_mode))?;
    let mut names = [0; 4096];
    let mut value = [0; 4096];
    let listed = rustix::fs::flistxattr(from, &mut names).unwrap_or(0);
    for name in names[..listed].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        if let Ok(length) = rustix::fs::fgetxattr(from, name, &mut value) {
            // The target's file system may not take every attribute.
            let _ = rustix::fs::fsetxattr(to, name, &value[..length], XattrFlags::empty());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, PermissionsExt};

    use super::*;

    #[test]
    fn a_volume_is_copied_at_any_depth_with_its_links_modes_and_holes() {
        let root = tempfile::tempdir().unwrap();
        let [image, volume] = ["image", "volume"].map(|name| root.path().join(name));
        fs::create_dir_all(image.join("data/beside")).unwrap();
        fs::set_permissions(image.join("data/beside"), fs::Permissions::from_mode(0o2750)).unwrap();
        std::os::unix::fs::symlink("/etc", image.join("data/link")).unwrap();
        let sparse = File::create(image.join("data/beside/sparse")).unwrap();
        sparse.write_all_at(b"middle", 64 << 20).unwrap();
        sparse.set_len(128 << 20).unwrap();
        let mut here = tree::open_folder(&image.join("data")).unwrap();
        for _ in 0..3000 {
            rustix::fs::mkdirat(&here, "deep", Mode::RWXU).unwrap();
            here = rustix::fs::openat(&here, "deep", FOLDER, Mode::empty()).unwrap();
        }
        drop(here);

        seed(&overlay::handle(&image).unwrap(), Path::new("/data"), &volume).unwrap();
        let copied = tree::measure(&volume).unwrap();
        assert_eq!(copied.inodes, 3004);
        assert!(copied.bytes < 32 << 20, "{copied:?}");
        assert_eq!(fs::read_link(volume.join("link")).unwrap(), Path::new("/etc"));
        assert_eq!(fs::metadata(volume.join("beside")).unwrap().permissions().mode() & 0o7777, 0o2750);
        let sparse = File::open(volume.join("beside/sparse")).unwrap();
        let mut middle = [0; 6];
        sparse.read_exact_at(&mut middle, 64 << 20).unwrap();
        assert_eq!((&middle, sparse.metadata().unwrap().len()), (b"middle", 128 << 20));
        tree::remove_tree(root.path()).unwrap();
    }
}
