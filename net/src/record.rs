//! One file for each attached pod, written before anything is taken.
//!
//! Its first line is the intent. CNI's result follows as a second line once there is one. Nothing is synced, since
//! that would slow every start: after a power cut the file's name alone is enough to ask for the address back.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use coracle_base::id::SandboxId;
use coracle_base::tree::remove_tree;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Context, Error, blocking};
use crate::pod::PodNetwork;
use crate::{bridge, cni};

const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Attachment {
    Cni { pod: Box<PodNetwork>, chain: cni::Chain },
    Bridge(bridge::Lease),
}

#[derive(Serialize, Deserialize)]
struct Intent<T> {
    version: u64,
    attachment: T,
}

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

pub enum Found {
    Nothing,
    Damaged,
    Whole(Attachment, Option<Value>),
}

#[derive(Clone)]
pub struct Records(pub PathBuf);

pub fn check_id(id: &SandboxId) -> Result<(), Error> {
    let id = id.as_str();
    let valid = (1..=128).contains(&id.len()) && id.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c));
    valid.then_some(()).ok_or_else(|| Error::Invalid { what: "sandbox ID", value: id.to_owned() })
}

impl Records {
    pub fn path(&self, id: &SandboxId, extension: &str) -> PathBuf {
        self.0.join(format!("{id}.{extension}"))
    }

    /// It blocks.
    pub fn ids(&self) -> Vec<SandboxId> {
        let id = |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".json")?.into());
        fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(id).filter(|id| check_id(id).is_ok()).collect()
    }

    /// A record that cannot be read now, or that a later release wrote, is an error: it is not to be taken for damaged.
    /// It blocks.
    pub fn read(&self, id: &SandboxId) -> Result<Found, Error> {
        let path = self.path(id, "json");
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Found::Nothing),
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::ISDIR | Errno::LOOP | Errno::IO)) => {
                return Ok(Found::Damaged);
            }
            bytes => bytes.context(format!("read {}", path.display()))?,
        };
        let text = String::from_utf8_lossy(&bytes);
        let (intent, result) = text.split_once('\n').unwrap_or((&text, ""));
        match (serde_json::from_str(intent), serde_json::from_str(intent)) {
            (Ok(Versioned { version }), _) if version > VERSION => Err(Error::NewerFormat { path, version }),
            (_, Ok(Intent { version: VERSION, attachment })) => {
                Ok(Found::Whole(attachment, serde_json::from_str(result).ok()))
            }
            _ => Ok(Found::Damaged),
        }
    }

    pub async fn begin(&self, id: &SandboxId, attachment: &Attachment) -> Result<(), Error> {
        let folder = self.0.clone();
        let path = self.path(id, "json");
        let line = serde_json::to_string(&Intent { version: VERSION, attachment });
        let write = move || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            fs::write(path, line? + "\n")
        };
        blocking(write).await.context(format!("write {}", self.path(id, "json").display()))
    }

    pub async fn add_result(&self, id: &SandboxId, result: &Value) -> Result<(), Error> {
        let path = self.path(id, "json");
        let line = format!("{result}\n");
        let append = move || File::options().append(true).open(path)?.write_all(line.as_bytes());
        blocking(append).await.context(format!("write {}", self.path(id, "json").display()))
    }

    pub async fn remove(&self, id: &SandboxId) -> Result<(), Error> {
        let path = self.path(id, "json");
        let remove = move || remove_tree(&path).map_err(|error| io::Error::other(error.root_cause().to_string()));
        blocking(remove).await.context(format!("remove {}", self.path(id, "json").display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_record_is_not_taken_for_a_damaged_one() {
        let folder = tempfile::tempdir().unwrap();
        let records = Records(folder.path().into());
        fs::write(records.path(&"new".into(), "json"), "{\"version\": 2, \"other\": 1}\n").unwrap();
        fs::write(records.path(&"cut".into(), "json"), b"{\"version\": 1, \xff").unwrap();
        assert!(records.read(&"new".into()).is_err_and(|error| error.to_string().contains("format version 2")));
        assert!(matches!(
            [records.read(&"cut".into()), records.read(&"none".into())],
            [Ok(Found::Damaged), Ok(Found::Nothing)]
        ));
    }
}
