//! Records of sandboxes and containers.
//!
//! The copy under the run root is written at once, and is the truth for this boot. The copy under the data root
//! follows in the background, so that no start waits for the disk, and tells the next boot what had run.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use prost::Message;
use tokio_util::task::TaskTracker;

use crate::fault::{Context, blocking, remove_tree, unless_missing};
use crate::folders::{Folders, Kind};
use crate::locked;

const RECORD: &str = "record";
/// The format's name and version. A protobuf message follows.
const HEADER: &[u8] = b"coracle record 1\n";

pub const VERSION: u32 = 1;

/// The format version that the record in `folder` states.
pub fn version_in(folder: &Path) -> Option<(PathBuf, u32)> {
    let path = folder.join(RECORD);
    let content = fs::read(&path).ok()?;
    let header = content.split(|byte| *byte == b'\n').next()?;
    Some((path, str::from_utf8(header.strip_prefix(b"coracle record ")?).ok()?.parse().ok()?))
}

pub struct Archive {
    folders: Folders,
    queue: Mutex<Queue>,
    background: TaskTracker,
}

#[derive(Default)]
struct Queue {
    /// The newest content for each folder.
    waiting: BTreeMap<PathBuf, Vec<u8>>,
    being_written: bool,
}

fn replace(folder: &Path, content: &[u8], durable: bool) -> io::Result<()> {
    let attempt = || -> io::Result<()> {
        let draft = folder.join("record.new");
        let mut file = File::create(&draft)?;
        file.write_all(content)?;
        if durable {
            file.sync_data()?;
        }
        fs::rename(draft, folder.join(RECORD))?;
        if durable { File::open(folder)?.sync_all() } else { Ok(()) }
    };
    attempt().context(|| format!("write the record in {}", folder.display()))
}

fn encode(record: &impl Message) -> Vec<u8> {
    [HEADER, &record.encode_to_vec()].concat()
}

/// A damaged record is set aside, and counts as missing.
fn read<T: Message + Default>(folder: &Path, whole: &dyn Fn(&T) -> bool) -> Option<T> {
    let path = folder.join(RECORD);
    let content = fs::read(&path);
    if content.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return None;
    }
    let record =
        content.ok().and_then(|content| T::decode(content.strip_prefix(HEADER)?).ok()).filter(|record| whole(record));
    if record.is_none() {
        tracing::warn!("{} is damaged, and is set aside", path.display());
        let _ = fs::rename(&path, path.with_extension("damaged"));
    }
    record
}

impl Archive {
    pub fn new(folders: Folders) -> Self {
        let background = TaskTracker::new();
        background.close();
        Self { folders, queue: Mutex::default(), background }
    }

    /// Writes to memory only, so it may be called on an async thread.
    pub fn note(&self, kind: Kind, id: &str, record: &impl Message) -> io::Result<()> {
        replace(&self.folders.run_of(kind, id), &encode(record), false)
    }

    /// Notes the record, and queues it for the disk.
    pub fn keep(self: &Arc<Self>, kind: Kind, id: &str, record: &impl Message) -> io::Result<()> {
        let mut queue = locked(&self.queue);
        queue.waiting.insert(self.folders.data_of(kind, id), encode(record));
        if !std::mem::replace(&mut queue.being_written, true) {
            let archive = self.clone();
            self.background.spawn_blocking(move || archive.write_waiting());
        }
        drop(queue);
        self.note(kind, id, record)
    }

    fn write_waiting(&self) {
        loop {
            let mut queue = locked(&self.queue);
            let Some((folder, content)) = queue.waiting.pop_first() else { return queue.being_written = false };
            drop(queue);
            if let Err(error) = unless_missing(replace(&folder, &content, true)) {
                tracing::warn!("{error}; a reboot will forget it");
            }
        }
    }

    /// This boot's record, else the disk's, and whether the disk has the same.
    pub fn load<T: Message + Default + PartialEq>(
        &self,
        kind: Kind,
        id: &str,
        whole: &dyn Fn(&T) -> bool,
    ) -> Option<(T, bool)> {
        match (read(&self.folders.run_of(kind, id), whole), read(&self.folders.data_of(kind, id), whole)) {
            (Some(live), kept) => {
                let same = kept.as_ref() == Some(&live);
                Some((live, same))
            }
            (None, kept) => kept.map(|kept| (kept, true)),
        }
    }

    /// Removes both folders, in which nothing may be mounted. The disk is freed in the background.
    pub async fn discard(&self, kind: Kind, id: &str) -> io::Result<()> {
        let data = self.folders.data_of(kind, id);
        let run = self.folders.run_of(kind, id);
        let trash = self.folders.trash().join(id);
        let moved = trash.clone();
        blocking(move || {
            // A full disk may have no room even for a rename.
            fs::rename(&data, moved).or_else(|_| remove_tree(&data))?;
            // The reaper may be writing an exit there at this moment.
            remove_tree(&run).or_else(|_| remove_tree(&run))
        })
        .await?;
        self.delete(trash);
        Ok(())
    }

    pub fn delete(&self, trash: PathBuf) {
        self.background.spawn_blocking(move || {
            // The record may be on its way into the folder at this moment.
            if let Err(error) = remove_tree(&trash).or_else(|_| remove_tree(&trash)) {
                tracing::warn!("{error}");
            }
        });
    }

    pub async fn settle(&self) {
        self.background.wait().await;
    }
}
