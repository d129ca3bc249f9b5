//! Turns a layer's folder back into a tar stream.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, Stat};
use tar::{Builder, EntryType, Header};

use super::unpack::is_portable_xattr;
use super::{OPAQUE_ENTRY, PAX_XATTR_PREFIX, WHITEOUT_PREFIX, tree};

/// Writes the entries in the order of their names, so that the same folder always gives the same stream.
pub fn pack(root: &Path, output: impl Write) -> io::Result<()> {
    let mut packer = Packer { root, tar: Builder::new(output), linked: HashMap::new() };
    packer.folder(Path::new(""))?;
    packer.tar.finish()
}

struct Packer<'a, W: Write> {
    root: &'a Path,
    tar: Builder<W>,
    /// The first name of each file that has several.
    linked: HashMap<u64, PathBuf>,
}

impl<W: Write> Packer<'_, W> {
    fn folder(&mut self, path: &Path) -> io::Result<()> {
        let on_disk = self.root.join(path);
        if tree::is_opaque(File::open(&on_disk)?.as_fd()) {
            self.marker(&path.join(OsStr::from_bytes(OPAQUE_ENTRY)), &fs::lstat(&on_disk)?)?;
        }
        let names = std::fs::read_dir(on_disk)?.map(|entry| Ok(entry?.file_name()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort();
        for name in names {
            let stat = fs::lstat(self.root.join(path).join(&name))?;
            if tree::is_whiteout(&stat) {
                self.marker(&path.join(OsStr::from_bytes(&[WHITEOUT_PREFIX, name.as_bytes()].concat())), &stat)?;
            } else {
                self.entry(&path.join(name), &stat)?;
            }
        }
        Ok(())
    }

    fn marker(&mut self, path: &Path, stat: &Stat) -> io::Result<()> {
        self.tar.append_data(&mut header(stat, EntryType::Regular), path, io::empty())
    }

    fn entry(&mut self, path: &Path, stat: &Stat) -> io::Result<()> {
        let on_disk = self.root.join(path);
        if tree::kind(stat) != FileType::Directory && stat.st_nlink > 1 {
            let first = self.linked.entry(stat.st_ino).or_insert_with(|| path.to_owned());
            if first != path {
                return self.tar.append_link(&mut header(stat, EntryType::Link), path, first);
            }
        }
        let xattrs = xattrs(&on_disk)?;
        self.tar.append_pax_extensions(xattrs.iter().map(|(key, value)| (key.as_str(), value.as_slice())))?;
        let kind = match tree::kind(stat) {
            FileType::Directory => {
                self.tar.append_data(&mut header(stat, EntryType::Directory), path, io::empty())?;
                return self.folder(path);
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
