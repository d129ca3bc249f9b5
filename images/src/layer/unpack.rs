//! Applies the entries of a tar stream to a layer's folder.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;

use coracle_base::tree::remove_tree;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use tar::EntryType;

use super::entries::{Entries, Entry};
use super::tree::{self, Folder, Tree};
use super::{OPAQUE_ENTRY, Summary, WHITEOUT_PREFIX, invalid};
use crate::limits;
use crate::space::SpaceCheck;

/// Data goes to the disk in steps of this size while unpacking goes on, so that little is left for the final sync.
const WRITE_BACK_STEP: u64 = 4 << 20;
/// The least that a file with data, or a folder, takes on the disk.
const BLOCK_BYTES: u64 = 4096;

/// Reads `tar` to its end, so that its digest is complete.
pub fn unpack(tar: impl Read, folder: &Path) -> io::Result<Summary> {
    let too_large =
        || invalid(format!("the layer unpacks to more than the limit of {} GiB", limits::LAYER_BYTES >> 30));
    let mut entries = Entries::new(tar.take(limits::LAYER_BYTES));
    let mut layer = Layer {
        tree: Tree::open(folder)?,
        current: None,
        summary: Summary::default(),
        space: SpaceCheck::default(),
        buffer: vec![0; 128 << 10],
    };
    // Holes take no room in the stream or on the disk, but an export writes them out.
    let mut sparse_bytes = 0u64;
    while let Some(entry) = entries.next()? {
        sparse_bytes = sparse_bytes.saturating_add(entry.sparse.as_ref().map_or(0, |map| map.size));
        if entry.size > entries.input().limit() || sparse_bytes > limits::LAYER_BYTES {
            return Err(too_large());
        }
        let implied = std::mem::take(&mut layer.tree.implied_count);
        let bytes =
            entry.size.max(u64::from(entry.kind.is_dir())).next_multiple_of(BLOCK_BYTES) + implied * BLOCK_BYTES;
        layer.summary.inodes += 1 + implied;
        layer.summary.bytes += bytes;
        if layer.summary.inodes > limits::LAYER_ENTRIES {
            return Err(invalid(format!("the layer has more than the limit of {} entries", limits::LAYER_ENTRIES)));
        }
        layer.space.before_writing(&layer.tree.root, bytes.max(BLOCK_BYTES))?;
        layer.apply(&entry, &mut entries).map_err(|error| {
            let name: String = String::from_utf8_lossy(&entry.path).chars().take(200).collect();
            io::Error::new(error.kind(), format!("entry {name:?}: {error}"))
        })?;
    }
    io::copy(entries.input(), &mut io::sink())?;
    if entries.input().limit() == 0 {
        return Err(too_large());
    }
    layer.current.take().map_or(Ok(()), OpenFolder::end)?;
    Ok(Summary { implied: layer.tree.implied.into_iter().collect(), ..layer.summary })
}

struct Layer {
    tree: Tree,
    current: Option<OpenFolder>,
    summary: Summary,
    space: SpaceCheck,
    buffer: Vec<u8>,
}

/// The folder of the latest entry, which is nearly always that of the next one too.
struct OpenFolder {
    asked: Vec<u8>,
    folder: Folder,
    /// Adding entries changes a folder's time, so it is put back on leaving.
    modified: Timestamps,
}

impl OpenFolder {
    fn end(self) -> io::Result<()> {
        Ok(fs::futimens(&self.folder.fd, &self.modified)?)
    }
}

impl Layer {
    fn apply(&mut self, entry: &Entry, data: &mut impl Read) -> io::Result<()> {
        // The root's own owner and mode come from the container's writable layer.
        let (parent, Some(name)) = tree::split(&entry.path)? else { return Ok(()) };
        let current = match self.current.take() {
            // A path through a link may lead elsewhere once an entry has replaced that link.
            Some(current) if current.asked == parent && current.folder.path == parent => current,
            other => {
                other.map_or(Ok(()), OpenFolder::end)?;
                let folder = self.tree.folder(&parent)?;
                let stat = fs::fstat(&folder.fd)?;
                OpenFolder { asked: parent, folder, modified: times((stat.st_mtime as _, stat.st_mtime_nsec as _)) }
            }
        };
        match name.strip_prefix(WHITEOUT_PREFIX) {
            Some(_) if name == OPAQUE_ENTRY && current.folder.path.is_empty() => {
                self.summary.has_top_opaque_marker = true
            }
            Some(_) if name == OPAQUE_ENTRY => tree::make_opaque(current.folder.fd.as_fd())?,
            Some(hidden) => white_out(&current.folder, hidden)?,
            None => self.create(&current.folder, name, entry, data)?,
        }
        self.current = Some(current);
        Ok(())
    }

    fn create(&mut self, folder: &Folder, name: &[u8], entry: &Entry, data: &mut impl Read) -> io::Result<()> {
        let old = folder.stat(name)?;
        let was_folder = old.as_ref().is_some_and(|old| tree::kind(old) == FileType::Directory);
        if was_folder && !entry.kind.is_dir() {
            remove_tree(&tree::path_through(folder.fd.as_fd(), name)).map_err(io::Error::other)?;
        } else if old.is_some() && !was_folder {
            fs::unlinkat(&folder.fd, name, AtFlags::empty())?;
        }
        if was_folder {
            self.tree.implied.remove(&*String::from_utf8_lossy(&folder.child(name)));
        }
        match entry.kind {
            EntryType::Directory => {
                if !was_folder {
                    fs::mkdirat(&folder.fd, name, Mode::RWXU)?;
                }
                let made = tree::open_folder(folder.fd.as_fd(), name)?;
                if old.is_some() && !was_folder {
                    tree::make_opaque(made.as_fd())?;
                }
                set_metadata(made.as_fd(), entry)
            }
            EntryType::Regular | EntryType::Continuous => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(fs::openat(&folder.fd, name, flags, Mode::RUSR | Mode::WUSR)?);
                match &entry.sparse {
                    None => self.fill(&file, data)?,
                    Some(map) => {
                        for (offset, length) in &map.segments {
                            (&file).seek(SeekFrom::Start(*offset))?;
                            self.fill(&file, &mut data.by_ref().take(*length))?;
                        }
                        file.set_len(map.size)?;
                    }
                }
                set_metadata(file.as_fd(), entry)
            }
            EntryType::Link => {
                let (parent, target) = tree::split(&entry.link)?;
                let source = self.tree.folder(&parent)?;
                match fs::linkat(&source.fd, target.unwrap_or(b"."), &folder.fd, name, AtFlags::empty()) {
                    Err(Errno::NOENT) => Err(invalid("the target of the hard link is not in this layer")),
                    linked => Ok(linked?),
                }?;
                // The link's header has the last word, but a needless change of owner would clear capabilities.
                let file = fs::statat(&folder.fd, name, AtFlags::SYMLINK_NOFOLLOW)?;
                let same = (file.st_uid, file.st_gid, file.st_mode & 0o7777) == (entry.uid, entry.gid, entry.mode);
                if same || tree::kind(&file) != FileType::RegularFile {
                    return Ok(());
                }
                set_metadata_by_name(folder, name, entry)
            }
            EntryType::Symlink => {
                fs::symlinkat(&entry.link[..], &folder.fd, name)?;
                set_metadata_by_name(folder, name, entry)
            }
            EntryType::Char => make_node(folder, name, FileType::CharacterDevice, entry),
            EntryType::Block => make_node(folder, name, FileType::BlockDevice, entry),
            EntryType::Fifo => make_node(folder, name, FileType::Fifo, entry),
            other => Err(invalid(format!("unknown tar entry type {:?}", char::from(other.as_byte())))),
        }
    }

    fn fill(&mut self, mut file: &File, data: &mut impl Read) -> io::Result<()> {
        let mut unsent = 0;
        loop {
            let count = data.read(&mut self.buffer)?;
            self.space.before_writing(file, count as u64)?;
            file.write_all(&self.buffer[..count])?;
            unsent += count as u64;
            if unsent >= if count == 0 { WRITE_BACK_STEP / 16 } else { WRITE_BACK_STEP } {
                // SAFETY: the call takes no pointer, and `file` is open. It is only a hint, so a failure is harmless.
                unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
                unsent = 0;
            }
            if count == 0 {
                return Ok(());
            }
        }
    }
}

/// A whiteout hides what the layers below have. What this layer has under the same name stays.
fn white_out(folder: &Folder, hidden: &[u8]) -> io::Result<()> {
    if matches!(hidden, b"" | b"." | b"..") {
        return Err(invalid("a whiteout must name an entry of its folder"));
    }
    match folder.stat(hidden)? {
        None => Ok(fs::mknodat(&folder.fd, hidden, FileType::CharacterDevice, Mode::empty(), 0)?),
        Some(own) if tree::kind(&own) == FileType::Directory => {
            tree::make_opaque(tree::open_folder(folder.fd.as_fd(), hidden)?.as_fd())
        }
        Some(_) => Ok(()),
    }
}

fn make_node(folder: &Folder, name: &[u8], kind: FileType, entry: &Entry) -> io::Result<()> {
    match fs::mknodat(&folder.fd, name, kind, Mode::empty(), fs::makedev(entry.device.0, entry.device.1)) {
        // A node that itself runs in a container may not make devices, and its containers get their own /dev.
        Err(Errno::PERM) if kind != FileType::Fifo => {
            tracing::warn!(entry = ?String::from_utf8_lossy(&entry.path), "not permitted to make an image's device");
            Ok(())
        }
        made => made.map_err(io::Error::from).and_then(|()| set_metadata_by_name(folder, name, entry)),
    }
}

/// A change of owner clears set-ID bits and capabilities, so it comes first.
fn set_metadata(fd: BorrowedFd, entry: &Entry) -> io::Result<()> {
    let (uid, gid) = owner(entry)?;
    fs::fchown(fd, Some(uid), Some(gid))?;
    fs::fchmod(fd, Mode::from_raw_mode(entry.mode))?;
    set_xattrs(entry, |name, value| fs::fsetxattr(fd, name, value, XattrFlags::empty()))?;
    Ok(fs::futimens(fd, &times(entry.modified))?)
}

/// For links and devices, which cannot be opened.
fn set_metadata_by_name(folder: &Folder, name: &[u8], entry: &Entry) -> io::Result<()> {
    let (uid, gid) = owner(entry)?;
    fs::chownat(&folder.fd, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    if !entry.kind.is_symlink() {
        fs::chmodat(&folder.fd, name, Mode::from_raw_mode(entry.mode), AtFlags::empty())?;
    }
    set_xattrs(entry, |key, value| {
        fs::lsetxattr(tree::path_through(folder.fd.as_fd(), name), key, value, XattrFlags::empty())
    })?;
    Ok(fs::utimensat(&folder.fd, name, &times(entry.modified), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn owner(entry: &Entry) -> io::Result<(Uid, Gid)> {
    if entry.uid == u32::MAX || entry.gid == u32::MAX {
        return Err(invalid("the owner is out of range"));
    }
    Ok((Uid::from_raw(entry.uid), Gid::from_raw(entry.gid)))
}

/// Attributes that steer overlayfs, and the build machine's SELinux labels, are not the image's to set.
pub fn is_portable_xattr(name: &[u8]) -> bool {
    !name.starts_with(b"trusted.") && !name.starts_with(b"user.overlay.") && name != b"security.selinux"
}

fn set_xattrs(entry: &Entry, set: impl Fn(&[u8], &[u8]) -> Result<(), Errno>) -> io::Result<()> {
    for (name, value) in entry.xattrs.iter().filter(|(name, _)| is_portable_xattr(name)) {
        let shown = String::from_utf8_lossy(name);
        match set(name, value) {
            Ok(()) => {}
            Err(error @ (Errno::NOTSUP | Errno::PERM)) => {
                let entry = String::from_utf8_lossy(&entry.path);
                tracing::warn!(?entry, attribute = ?shown, %error, "an image's extended attribute is left out");
            }
            Err(error) => return Err(io::Error::new(error.kind(), format!("attribute {shown:?}: {error}"))),
        }
    }
    Ok(())
}

fn times((seconds, nanoseconds): (i64, u32)) -> Timestamps {
    let time = Timespec { tv_sec: seconds, tv_nsec: nanoseconds as _ };
    Timestamps { last_access: time, last_modification: time }
}
