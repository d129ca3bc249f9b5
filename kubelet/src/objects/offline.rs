//! The copy of ConfigMaps, Secrets and tokens from which pods start when the node boots without its API server.
//!
//! It is a folder that only root can enter, with one file for each object. One task writes it, behind the pods' starts.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use coracle_base::{state_file, task};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

const FORMAT: u32 = 1;
/// How long the server gets to answer when the copy could answer in its place.
const FALLBACK_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct OfflineCopy {
    folder: Arc<Mutex<Option<PathBuf>>>,
    changes: mpsc::UnboundedSender<FileChange>,
}

enum FileChange {
    Save(PathBuf, Value),
    /// Removes the files whose names start with none of these.
    Retain(PathBuf, BTreeSet<String>),
    Remove(PathBuf),
}

/// Names can be longer than a file's, so they are hashed.
pub(super) fn file_name(prefix: &str, identity: &[&str]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, identity.join("\0").as_bytes());
    format!("{prefix}.{}", hex::encode(&digest.as_ref()[..16]))
}

impl OfflineCopy {
    pub fn new() -> Self {
        let (changes, mut queue) = mpsc::unbounded_channel::<FileChange>();
        task::spawn(async move {
            while let Some(change) = queue.recv().await {
                if let Ok(Err(error)) = task::spawn_blocking(|| change.run()).await {
                    tracing::warn!("cannot update the offline copy of the pods' objects: {error:#}");
                }
            }
        });
        Self { folder: Arc::default(), changes }
    }

    /// Turns the copy on or off. Turning it off removes it. Returns whether it has just been turned on.
    pub fn keep(&self, folder: &Path, wanted: bool) -> bool {
        let mut current = self.folder.lock().unwrap_or_else(PoisonError::into_inner);
        let before = std::mem::replace(&mut *current, wanted.then(|| folder.to_owned()));
        if !wanted {
            let _ = self.changes.send(FileChange::Remove(folder.to_owned()));
        }
        wanted && before.is_none()
    }

    /// The lock is held while the chore is queued, so that nothing is saved after the copy's removal.
    fn queue(&self, change: impl FnOnce(&Path) -> FileChange) {
        if let Some(folder) = &*self.folder.lock().unwrap_or_else(PoisonError::into_inner) {
            let _ = self.changes.send(change(folder));
        }
    }

    pub fn save(&self, name: impl FnOnce() -> String, object: &impl Serialize) {
        self.queue(|folder| FileChange::Save(folder.join(name()), json!({"object": object})));
    }

    /// Keeps the files that are named, and those whose prefix is.
    pub fn retain(&self, names: impl FnOnce() -> BTreeSet<String>) {
        self.queue(|folder| FileChange::Retain(folder.to_owned(), names()));
    }

    /// The answer to `request` and `true`, or else what the copy holds and `false`.
    pub async fn unless_answered(
        &self,
        name: &str,
        request: impl Future<Output = Result<Option<Value>>>,
    ) -> Result<(Option<Value>, bool)> {
        let mut request = std::pin::pin!(request);
        let failure = match tokio::time::timeout(FALLBACK_AFTER, &mut request).await {
            Ok(Ok(answer)) => return Ok((answer, true)),
            Ok(Err(error)) => Some(error),
            Err(_) => None,
        };
        let file = self.folder.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map(|folder| folder.join(name));
        let saved = task::spawn_blocking(move || state_file::load::<Value>(&file?, FORMAT)).await?;
        match (saved, failure) {
            (Some(mut saved), _) => Ok((saved.get_mut("object").map(Value::take).filter(Value::is_object), false)),
            (None, Some(error)) => Err(error),
            (None, None) => Ok((request.await?, true)),
        }
    }
}

impl FileChange {
    fn run(self) -> Result<()> {
        match self {
            Self::Save(file, content) => state_file::save(&file, FORMAT, &content)?,
            Self::Retain(folder, names) => {
                for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                    let name = entry.file_name().to_string_lossy().into_owned();
                    if !names.contains(&name) && !name.split_once('.').is_some_and(|(prefix, _)| names.contains(prefix))
                    {
                        fs::remove_file(entry.path())?;
                    }
                }
            }
            Self::Remove(folder) => coracle_base::tree::remove_tree(&folder)?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[tokio::test]
    async fn the_copy_answers_only_when_the_server_does_not() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("objects");
        let copy = OfflineCopy::new();
        assert!(copy.keep(&folder, true));
        FileChange::Save(folder.join("a"), json!({"object": {"old": 1}})).run().unwrap();
        assert_eq!(folder.metadata().unwrap().mode() & 0o777, 0o700);
        let away = || async { anyhow::bail!("away") };
        assert_eq!(copy.unless_answered("a", async { Ok(None) }).await.unwrap(), (None, true));
        assert_eq!(copy.unless_answered("a", away()).await.unwrap(), (Some(json!({"old": 1})), false));
        assert_eq!(copy.unless_answered("b", away()).await.unwrap_err().to_string(), "away");
    }

    #[test]
    fn files_are_written_on_change_and_kept_by_name_or_prefix() {
        let root = tempfile::tempdir().unwrap();
        let save = |name: &str| {
            FileChange::Save(root.path().join(name), json!({"object": null})).run().unwrap();
            root.path().join(name).metadata().unwrap().ino()
        };
        assert_eq!(save("secrets.1"), save("secrets.1"));
        save("secrets.2");
        save("pod.1");
        FileChange::Retain(root.path().into(), ["secrets.1".into(), "pod".into()].into()).run().unwrap();
        let left = ["secrets.1", "secrets.2", "pod.1"].map(|name| root.path().join(name).exists());
        assert_eq!(left, [true, false, true]);
    }
}
