//! Turns a layer's folder back into a tar stream.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, Stat};
use tar::{Builder, EntryType, Header};

use super::unpack::is_portable_xattr;
use super::{OPAQUE_ENTRY, PAX_XATTR_PREFIX, WHITEOUT_PREFIX, tree};

/// Writes the entries in the order of their names, each folder before its contents, so that the same folder always
/// gives the same stream. It needs no recursion and no absolute path, so it takes any layer that could be unpacked.
pub fn pack(root: &Path, output: impl Write) -> io::Result<()> {
    let root = OwnedFd::from(File::open(root)?);
    let mut packer = Packer { tar: Builder::new(output), linked: HashMap::new() };
    // The last is the next.
    let mut pending = packer.enter(root.as_fd(), Path::new(""))?;
    while let Some(path) = pending.pop() {
        let parent = tree::open_folder(root.as_fd(), path.parent().unwrap_or(&path).as_os_str().as_bytes())?;
        let name = path.file_name().unwrap_or_default().as_bytes();
        let on_disk = tree::path_through(parent.as_fd(), name);
        let stat = fs::lstat(&on_disk)?;
        if tree::is_whiteout(&stat) {
            packer.marker(&path.with_file_name(OsStr::from_bytes(&[WHITEOUT_PREFIX, name].concat())), &stat)?;
            continue;
        }
        packer.entry(&path, &on_disk, &stat)?;
        if tree::kind(&stat) == FileType::Directory {
            pending.extend(packer.enter(tree::open_folder(parent.as_fd(), name)?.as_fd(), &path)?);
        }
    }
    packer.tar.finish()
}

struct Packer<W: Write> {
    tar: Builder<W>,
    /// The first name of each file that has several.
    linked: HashMap<u64, PathBuf>,
}

impl<W: Write> Packer<W> {
    /// Marks the folder if it is opaque, and returns the paths of its entries, last first.
    fn enter(&mut self, folder: BorrowedFd, path: &Path) -> io::Result<Vec<PathBuf>> {
        if tree::is_opaque(folder) {
            self.marker(&path.join(OsStr::from_bytes(OPAQUE_ENTRY)), &fs::fstat(folder)?)?;
        }
        let paths = std::fs::read_dir(tree::path_through(folder, b"."))?.map(|entry| Ok(path.join(entry?.file_name())));
        let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
        paths.sort_by(|one, other| other.file_name().cmp(&one.file_name()));
        Ok(paths)
    }

    fn marker(&mut self, path: &Path, stat: &Stat) -> io::Result<()> {
        self.tar.append_data(&mut header(stat, EntryType::Regular), path, io::empty())
    }

    fn entry(&mut self, path: &Path, on_disk: &Path, stat: &Stat) -> io::Result<()> {
        if tree::kind(stat) != FileType::Directory && stat.st_nlink > 1 {
            let first = self.linked.entry(stat.st_ino).or_insert_with(|| path.to_owned());
            if first != path {
                return self.tar.append_link(&mut header(stat, EntryType::Link), path, first);
            }
        }
        let xattrs = xattrs(on_disk)?;
        self.tar.append_pax_extensions(xattrs.iter().map(|(key, value)| (key.as_str(), value.as_slice())))?;
        let kind = match tree::kind(stat) {
            FileType::Directory => {
                return self.tar.append_data(&mut header(stat, EntryType::Directory), path, io::empty());
            }
            FileType::RegularFile => {
                let mut header = header(stat, EntryType::Regular);
                header.set_size(stat.st_size as u64);
                return self.tar.append_data(&mut header, path, File::open(on_disk)?);
            }
            FileType::Symlink => {
                return self.tar.append_link(&mut header(stat, EntryType::Symlink), path, std::fs::read_link(on_disk)?);
            }
            FileType::CharacterDevice => EntryType::Char,
            FileType::BlockDevice => EntryType::Block,
            _ => EntryType::Fifo,
        };
        let mut header = header(stat, kind);
        header.set_device_major(fs::major(stat.st_rdev))?;
        header.set_device_minor(fs::minor(stat.st_rdev))?;
        self.tar.append_data(&mut header, path, io::empty())
    }
}

pub(super) fn header(stat: &Stat, kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(stat.st_mode & 0o7777);
    header.set_uid(stat.st_uid.into());
    header.set_gid(stat.st_gid.into());
    header.set_mtime(stat.st_mtime.try_into().unwrap_or(0));
    header
}

fn xattrs(path: &Path) -> io::Result<Vec<(String, Vec<u8>)>> {
    let mut names = match fs::llistxattr(path, &mut [0u8; 0][..]) {
        Ok(0) | Err(rustix::io::Errno::NOTSUP) => return Ok(Vec::new()),
        size => vec![0u8; size?],
    };
    fs::llistxattr(path, &mut names[..])?;
    let mut found = Vec::new();
    for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty() && is_portable_xattr(name)) {
        let mut value = vec![0u8; fs::lgetxattr(path, name, &mut [0u8; 0][..])?];
        fs::lgetxattr(path, name, &mut value[..])?;
        found.push((format!("{PAX_XATTR_PREFIX}{}", String::from_utf8_lossy(name)), value));
    }
    found.sort();
    Ok(found)
}
