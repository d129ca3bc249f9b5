//! The tar files of a checkpoint.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use coracle_base::tree::{self, Mounts};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tar::{Builder, EntryType, Header};

use crate::error::unless_missing;
use crate::{process, sys};

/// Fails once nobody waits for the checkpoint.
pub type Awaited<'a> = &'a dyn Fn() -> io::Result<()>;

/// A file whose writing ends with the request, since the container may be stopped meanwhile.
struct Output<'a>(&'a File, Awaited<'a>);

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.1)()?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Writes all that is beneath `top` as a tar file. It follows no link, even one that appears meanwhile.
///
/// overlayfs's marks for what was deleted become those of an image's layer. Returns the deleted paths.
fn pack(top: &Path, output: Output) -> io::Result<Vec<String>> {
    let mut builder = Builder::new(output);
    let mut deleted = Vec::new();
    let mut first_names = BTreeMap::new();
    let top = tree::open_folder(top)?;
    let top_path = fs::read_link(sys::path_of(&top))?;
    tree::walk(top, Mounts::Skip, &mut |entry| {
        let folder = fs::read_link(sys::path_of(entry.parent))?;
        let folder = folder.strip_prefix(&top_path).map_err(io::Error::other)?;
        let name = OsStr::from_bytes(entry.name.to_bytes());
        let path = folder.join(name);
        let source = sys::path_of(entry.file);
        let about = File::from(entry.file.try_clone_to_owned()?).metadata()?;
        let mut header = Header::new_gnu();
        header.set_metadata(&about);
        let mut mark = |path: PathBuf| {
            let mut header = header.clone();
            header.set_entry_type(EntryType::Regular);
            builder.append_data(&mut header, path, &mut io::empty() as &mut dyn Read)
        };
        let kind = about.file_type();
        if kind.is_char_device() && about.rdev() == 0 {
            deleted.push(format!("/{}", path.display()));
            return mark(folder.join(OsStr::from_bytes(&[b".wh.", name.as_bytes()].concat())));
        }
        let mut opaque = [0];
        if kind.is_dir()
            && rustix::fs::getxattr(&source, "trusted.overlay.opaque", &mut opaque).is_ok()
            && opaque == *b"y"
        {
            mark(path.join(".wh..wh..opq"))?;
        }
        let has_names = kind.is_file() && about.nlink() > 1;
        let first_name = has_names.then(|| first_names.entry(about.ino()).or_insert_with(|| path.clone()));
        if let Some(first_name) = first_name.filter(|first_name| **first_name != path) {
            header.set_entry_type(EntryType::Link);
            header.set_size(0);
            builder.append_link(&mut header, path, first_name)
        } else if kind.is_symlink() {
            let target = rustix::fs::readlinkat(entry.file, "", Vec::new())?;
            builder.append_link(&mut header, path, OsStr::from_bytes(target.as_bytes()))
        } else if kind.is_file() && about.blocks() * 512 < about.len() {
            // This way leaves the holes out.
            builder.append_file(path, &mut File::open(source)?)
        } else if kind.is_file() {
            // An exec is not stopped with the container, and may change the length.
            let mut content = File::open(source)?.chain(io::repeat(0)).take(about.len());
            builder.append_data(&mut header, path, &mut content as &mut dyn Read)
        } else if kind.is_socket() {
            Ok(())
        } else {
            header.set_device_major(rustix::fs::major(about.rdev()))?;
            header.set_device_minor(rustix::fs::minor(about.rdev()))?;
            builder.append_data(&mut header, path, &mut io::empty() as &mut dyn Read)
        }
    })?;
    builder.finish().map(|()| deleted)
}

/// Writes what the overlay's `upper` folder holds into `folder`.
pub fn changes(upper: &Path, folder: &Path, awaited: Awaited) -> io::Result<()> {
    let deleted = pack(upper, Output(&File::create(folder.join("rootfs-diff.tar"))?, awaited))?;
    if deleted.is_empty() { Ok(()) } else { process::store(&folder.join("deleted.files"), &deleted) }
}

/// An archive that has no name until it is whole, so that neither a kill nor a power cut leaves a part of one.
pub struct Draft<'a> {
    file: File,
    location: &'a Path,
    /// On a file system that has no nameless files.
    hidden_name: Option<PathBuf>,
}

impl<'a> Draft<'a> {
    pub fn beside(location: &'a Path) -> io::Result<Self> {
        let folder = location.parent().ok_or(io::ErrorKind::IsADirectory)?;
        match rustix::fs::open(folder, OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::from_raw_mode(0o600)) {
            Err(rustix::io::Errno::OPNOTSUPP) => {
                let name = folder.join(format!(".checkpoint-{}.part", sys::now()));
                let file = File::options().write(true).create_new(true).mode(0o600).open(&name)?;
                Ok(Self { file, location, hidden_name: Some(name) })
            }
            opened => Ok(Self { file: opened?.into(), location, hidden_name: None }),
        }
    }

    pub fn fill(&self, folder: &Path, awaited: Awaited) -> io::Result<()> {
        pack(folder, Output(&self.file, awaited))?;
        self.file.sync_all()
    }

    pub fn publish(&self) -> io::Result<()> {
        if let Some(name) = &self.hidden_name {
            return fs::rename(name, self.location);
        }
        unless_missing(fs::remove_file(self.location))?;
        Ok(rustix::fs::linkat(CWD, sys::path_of(&self.file), CWD, self.location, AtFlags::SYMLINK_FOLLOW)?)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        // A published one has lost that name already.
        let _ = self.hidden_name.as_ref().map(fs::remove_file);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_with_many_names_is_stored_once_and_only_while_somebody_waits() {
        let folder = std::env::temp_dir().join(format!("coracle-changes-{}", std::process::id()));
        let upper = folder.join("upper");
        fs::create_dir_all(&upper).unwrap();
        fs::write(upper.join("a"), "content").unwrap();
        fs::hard_link(upper.join("a"), upper.join("b")).unwrap();
        assert!(changes(&upper, &folder, &|| Err(io::ErrorKind::TimedOut.into())).is_err());
        changes(&upper, &folder, &|| Ok(())).unwrap();
        let mut archive = tar::Archive::new(File::open(folder.join("rootfs-diff.tar")).unwrap());
        let kinds: Vec<_> = archive.entries().unwrap().map(|entry| entry.unwrap().header().entry_type()).collect();
        assert_eq!(kinds, [EntryType::Regular, EntryType::Link]);
        tree::remove_tree(&folder).unwrap();
    }
}
