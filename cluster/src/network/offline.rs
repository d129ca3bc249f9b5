//! A copy on disk of what was last read, from which a node that boots without the API server makes its rules.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use coracle_base::{state_file, task};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tracing::warn;

const FORMAT: u32 = 1;
/// How long after its start the node waits for the API server before it takes the copies.
pub const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(3);
/// Changes come in bursts, which are written once.
const SETTLE: Duration = Duration::from_millis(300);
/// A cluster may change all day, and flash wears. A copy rests after each write for as long as this rate asks.
const BYTES_PER_SECOND: u64 = 2 << 10;

/// Where the copies are kept.
#[derive(Clone)]
pub struct OfflineFolders {
    pub lasting: PathBuf,
    /// It ends with the boot, and has a file for each copy that is behind the kernel's rules.
    pub of_this_boot: PathBuf,
}

#[derive(Clone)]
struct Files {
    copy: PathBuf,
    outdated: PathBuf,
    /// How many times `outdated` has been made. A write that has been overtaken must not remove it.
    changes: Arc<Mutex<u64>>,
}

pub struct OfflineCopy {
    /// None if no copy is wanted.
    files: Option<Files>,
    due: Option<Instant>,
    rests_until: Instant,
}

impl OfflineCopy {
    pub fn new(folders: Option<&OfflineFolders>, name: &str) -> Self {
        let files = folders.map(|folders| Files {
            copy: folders.lasting.join(format!("{name}.json")),
            outdated: folders.of_this_boot.join(format!("{name}.outdated")),
            changes: Arc::default(),
        });
        Self { files, due: None, rests_until: Instant::now() }
    }

    pub async fn load<T: DeserializeOwned + Send + 'static>(&self) -> Option<T> {
        let file = self.files.clone()?.copy;
        task::spawn_blocking(move || state_file::load(&file, FORMAT)).await.ok()?
    }

    /// Whether a process of this boot has heard of a change that the copy lacks.
    pub fn is_outdated(&self) -> bool {
        self.files.as_ref().is_some_and(|files| files.outdated.exists())
    }

    /// The API server has told of a change.
    pub fn note_change(&mut self) {
        let Some(files) = self.files.as_ref().filter(|_| self.due.is_none()) else { return };
        self.due = Some(self.rests_until.max(Instant::now() + SETTLE));
        let mut changes = files.changes.lock().unwrap_or_else(PoisonError::into_inner);
        *changes += 1;
        if let Err(cause) = fs::write(&files.outdated, "") {
            warn!("cannot write {}: {cause}", files.outdated.display());
        }
    }

    /// Returns when `save` is to be called.
    pub async fn due(&self) {
        match self.due {
            Some(due) => tokio::time::sleep_until(due).await,
            None => std::future::pending().await,
        }
    }

    /// It is written in the background, so that a slow disk holds up no change of the rules.
    pub fn save(&mut self, data: impl Serialize + Send + 'static) {
        self.due = None;
        let Some(Files { copy, outdated, changes }) = self.files.clone() else { return };
        let bytes = fs::metadata(&copy).map_or(0, |last| last.len());
        self.rests_until = Instant::now() + Duration::from_secs(1 + bytes / BYTES_PER_SECOND);
        let included = *changes.lock().unwrap_or_else(PoisonError::into_inner);
        task::spawn_blocking(move || {
            if let Err(cause) = state_file::save(&copy, FORMAT, &data) {
                return warn!("the offline copy is not up to date: {cause}");
            }
            let changes = changes.lock().unwrap_or_else(PoisonError::into_inner);
            if *changes == included {
                fs::remove_file(outdated).ok();
            }
        });
    }
}
