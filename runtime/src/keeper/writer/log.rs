//! A container's log file.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::fault::Context;

pub fn open(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.append(true).create(true).mode(0o640).custom_flags(libc::O_NONBLOCK);
    options.open(path).context(|| format!("open the log {}", path.display()))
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

    pub fn size(&self) -> Option<u64> {
        Some(self.file.as_ref()?.metadata().ok()?.len())
    }

    /// Records that do not fit on the disk are dropped. Only the first failure of a run of them is returned.
    pub fn append(&mut self, records: &[u8]) -> io::Result<()> {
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
