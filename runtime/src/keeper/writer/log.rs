//! A container's log file.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::error::Context;

pub fn open(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.append(true).create(true).mode(0o640).custom_flags(libc::O_NONBLOCK);
    options.open(path).context(|| format!("open the log {}", path.display()))
}

/// The end of a log file. All zeroes if the file is not open.
#[derive(Clone, Copy, Default)]
pub struct Position {
    pub inode: u64,
    pub size: u64,
}

pub struct Log {
    pub path: PathBuf,
    file: Option<File>,
    failing: bool,
}

impl Log {
    pub fn new(path: PathBuf) -> Self {
        let file = open(&path).ok();
        Self { path, file, failing: false }
    }

    pub fn reopen(&mut self) -> io::Result<()> {
        self.file = Some(open(&self.path)?);
        Ok(())
    }

    /// Begins a new file if someone has deleted or moved the open one, and tells whether it did.
    pub fn reopen_if_displaced(&mut self) -> io::Result<bool> {
        if self.path.metadata().is_ok_and(|named| named.ino() == self.position().inode) {
            return Ok(false);
        }
        // Closed first, so that a deleted file's space is freed whatever happens next.
        let was_open = self.file.take().is_some();
        let folder = self.path.with_file_name("");
        let made = std::fs::create_dir_all(&folder).context(|| format!("create {}", folder.display()));
        match made.and_then(|()| self.reopen()) {
            // The first failure has been reported.
            Err(_) if !was_open => Ok(false),
            reopened => reopened.map(|()| true),
        }
    }

    pub fn position(&self) -> Position {
        let about = self.file.as_ref().and_then(|file| file.metadata().ok());
        about.map(|about| Position { inode: about.ino(), size: about.len() }).unwrap_or_default()
    }

    /// Records that do not fit on the disk are dropped. Only the first failure of a run of them is returned.
    pub fn append(&mut self, records: &[u8]) -> io::Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let result = self.write(records).context(|| format!("write to {}; output is dropped", self.path.display()));
        let repeated = std::mem::replace(&mut self.failing, result.is_err());
        if repeated { Ok(()) } else { result }
    }

    fn write(&mut self, records: &[u8]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(open(&self.path)?),
        };
        let written = file.write(records)?;
        if written < records.len() {
            // Half a record would garble the next one.
            let torn = records[..written].iter().rev().take_while(|byte| **byte != b'\n').count();
            file.set_len(file.metadata()?.len().saturating_sub(torn as u64))?;
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_that_is_deleted_or_moved_is_begun_again() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("pod");
        std::fs::create_dir(&folder).unwrap();
        let path = folder.join("0.log");
        let mut log = Log::new(path.clone());
        let displacements: [&dyn Fn(); 3] = [
            &|| std::fs::remove_file(&path).unwrap(),
            &|| std::fs::rename(&path, folder.join("moved")).unwrap(),
            &|| coracle_base::tree::remove_tree(&folder).unwrap(),
        ];
        for displace in displacements {
            assert!(!log.reopen_if_displaced().unwrap());
            displace();
            assert!(log.reopen_if_displaced().unwrap());
            log.append(b"new\n").unwrap();
            assert_eq!(std::fs::read(&path).unwrap(), b"new\n");
        }
    }
}
