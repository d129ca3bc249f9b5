//! One file for each attached pod, written before anything is taken.
//!
//! Its first line is the intent. CNI's result follows as a second line once there is one. Nothing is synced, since
//! that would slow every start: after a power cut the file's name alone is enough to ask for the address back.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Doing, blocking};
use crate::{Error, PodNetwork, bridge, cni};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Attachment {
    Cni { pod: Box<PodNetwork>, chain: cni::Chain },
    Bridge(bridge::Lease),
}

#[derive(Serialize, Deserialize)]
struct Intent<T> {
    version: u32,
    attachment: T,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

pub enum Found {
    Nothing,
    Damaged,
    Whole(Attachment, Option<Value>),
}

#[derive(Clone)]
pub struct Records(pub PathBuf);

pub fn check_id(id: &str) -> Result<(), Error> {
    let valid = (1..=128).contains(&id.len()) && id.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c));
    valid.then_some(()).ok_or_else(|| Error::Invalid { what: "sandbox ID", value: id.to_owned() })
}

impl Records {
    pub fn path(&self, id: &str, extension: &str) -> PathBuf {
        self.0.join(format!("{id}.{extension}"))
    }

    pub fn ids(&self) -> Vec<String> {
        let id = |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".json")?.to_owned());
        fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(id).collect()
    }

    /// A record that cannot be read now, or that a later release wrote, is an error: it is not to be taken for damaged.
    pub fn read(&self, id: &str) -> Result<Found, Error> {
        let path = self.path(id, "json");
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Found::Nothing),
            bytes => bytes.doing(format!("read {}", path.display()))?,
        };
        let text = String::from_utf8_lossy(&bytes);
        let (intent, result) = text.split_once('\n').unwrap_or_default();
        match (serde_json::from_str(intent), serde_json::from_str(intent)) {
            (Ok(Versioned { version }), _) if version > VERSION => {
                Err(io::Error::other(format!("a later release wrote it, in format {version}")))
                    .doing(format!("read {}", path.display()))
            }
            (_, Ok(Intent { version: VERSION, attachment })) => {
                Ok(Found::Whole(attachment, serde_json::from_str(result).ok()))
            }
            _ => Ok(Found::Damaged),
        }
    }

    pub async fn begin(&self, id: &str, attachment: &Attachment) -> Result<(), Error> {
        let folder = self.0.clone();
        let path = self.path(id, "json");
        let line = serde_json::to_string(&Intent { version: VERSION, attachment });
        let write = move || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            fs::write(path, line? + "\n")
        };
        blocking(write).await.doing(format!("write {}", self.path(id, "json").display()))
    }

    pub async fn add_result(&self, id: &str, result: &Value) -> Result<(), Error> {
        let path = self.path(id, "json");
        let line = format!("{result}\n");
        let append = move || File::options().append(true).open(path)?.write_all(line.as_bytes());
        blocking(append).await.doing(format!("write {}", self.path(id, "json").display()))
    }

    pub async fn remove(&self, id: &str) -> Result<(), Error> {
        match tokio::fs::remove_file(self.path(id, "json")).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.doing(format!("remove {}", self.path(id, "json").display())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_record_is_not_taken_for_a_damaged_one() {
        let folder = tempfile::tempdir().unwrap();
        let records = Records(folder.path().into());
        fs::write(records.path("new", "json"), "{\"version\": 2, \"other\": 1}\n").unwrap();
        fs::write(records.path("cut", "json"), b"{\"version\": 1, \xff").unwrap();
        assert!(records.read("new").is_err_and(|error| error.to_string().contains("format 2")));
        assert!(matches!([records.read("cut"), records.read("none")], [Ok(Found::Damaged), Ok(Found::Nothing)]));
    }
}
