//! The files of one log: the live one, and before it `LIVE.YYYYMMDD-hhmmss` and `LIVE.YYYYMMDD-hhmmss.gz`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use jiff::civil::DateTime;

const STAMP: &str = "%Y%m%d-%H%M%S";

/// A rotated file, by the time in its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rotated(pub DateTime);

impl Rotated {
    /// Oldest first.
    pub fn list(live: &Path) -> io::Result<Vec<Self>> {
        let prefix = format!("{}.", live.file_name().unwrap_or_default().display());
        let mut found = Vec::new();
        for entry in std::fs::read_dir(live.parent().unwrap_or(live))? {
            let name = entry?.file_name();
            let stamp = name.to_str().and_then(|name| name.strip_prefix(&prefix));
            let time = stamp.and_then(|stamp| DateTime::strptime(STAMP, stamp.trim_end_matches(".gz")).ok());
            found.extend(time.map(Self));
        }
        found.sort();
        found.dedup();
        Ok(found)
    }

    pub fn path(self, live: &Path, ending: &str) -> PathBuf {
        let mut path = live.as_os_str().to_owned();
        path.push(format!(".{}{ending}", self.0.strftime(STAMP)));
        path.into()
    }

    /// `None` if it has been pruned.
    pub fn open(self, live: &Path) -> io::Result<Option<Box<dyn Read + Send>>> {
        if let Some(plain) = if_present(File::open(self.path(live, "")))? {
            return Ok(Some(Box::new(plain)));
        }
        let packed = if_present(File::open(self.path(live, ".gz")))?;
        Ok(packed.map(|packed| Box::new(flate2::read::GzDecoder::new(packed)) as _))
    }
}

pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
