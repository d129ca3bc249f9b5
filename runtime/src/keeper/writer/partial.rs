//! A stream's unfinished line, with a copy in a file from which a new writer picks it up.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use super::format::LINE_LIMIT;
use crate::error::{Context, unless_missing};

/// The file holds the line, a newline, and perhaps the rest of a longer, earlier one.
pub struct PartialLine {
    pub path: PathBuf,
    line: Vec<u8>,
    /// Opened at the first unfinished line, which most streams never have.
    file: Option<File>,
    failing: bool,
}

impl PartialLine {
    pub fn load(path: PathBuf) -> Self {
        let mut line = fs::read(&path).unwrap_or_default();
        line.truncate(line.iter().position(|byte| *byte == b'\n').filter(|end| *end <= LINE_LIMIT).unwrap_or(0));
        Self { path, line, file: None, failing: false }
    }

    pub fn get(&self) -> &[u8] {
        &self.line
    }

    /// After a failure the line is still held in memory. Only the first failure of a run of them is returned.
    pub fn set(&mut self, line: Vec<u8>) -> io::Result<()> {
        if line == self.line {
            return Ok(());
        }
        self.line = line;
        // The folder is missing once the container has been removed.
        let stored = unless_missing(self.store()).context(|| format!("write {}", self.path.display()));
        let repeated = std::mem::replace(&mut self.failing, stored.is_err());
        if repeated { Ok(()) } else { stored }
    }

    fn store(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.path)?),
        };
        file.write_all_at(&[&self.line[..], b"\n"].concat(), 0)
    }
}
