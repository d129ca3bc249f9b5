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

use super::table::Item;
use crate::error::{Context, blocking, remove_tree, unless_missing};
use crate::folders::{FolderId, Folders};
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

pub trait Stored: Item {
    type Record: Message + Default + PartialEq;

    /// The record as it is now.
    fn snapshot(&self) -> Self::Record;
}

/// Which copies of a record are written.
#[derive(Clone, Copy, PartialEq)]
pub enum Copies {
    ThisBoot,
    Both,
}

pub struct Records {
    folders: Folders,
    /// Keeps an older snapshot from replacing a newer one. Only blocking threads take it.
    write_order: Mutex<()>,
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

impl Records {
    pub fn new(folders: Folders) -> Self {
        let background = TaskTracker::new();
        background.close();
        Self { folders, write_order: Mutex::default(), queue: Mutex::default(), background }
    }

    /// Returns once this boot's copy is written. The disk's follows in the background.
    pub async fn save<T: Stored>(self: &Arc<Self>, item: &Arc<T>, copies: Copies) -> io::Result<()> {
        let records = self.clone();
        let item = item.clone();
        blocking(move || {
            let _in_order = locked(&records.write_order);
            let content = encode(&item.snapshot());
            if copies == Copies::Both {
                records.enqueue(records.folders.data_of(item.id()), content.clone());
            }
            replace(&records.folders.run_of(item.id()), &content, false)
        })
        .await
    }

    fn enqueue(self: &Arc<Self>, folder: PathBuf, content: Vec<u8>) {
        let mut queue = locked(&self.queue);
        queue.waiting.insert(folder, content);
        if !std::mem::replace(&mut queue.being_written, true) {
            let records = self.clone();
            self.background.spawn_blocking(move || records.write_waiting());
        }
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

    /// This boot's record, else the disk's, and whether the disk has the same. Blocks.
    pub fn load<T: Message + Default + PartialEq>(
        &self,
        id: &impl FolderId,
        whole: &dyn Fn(&T) -> bool,
    ) -> Option<(T, bool)> {
        match (read(&self.folders.run_of(id), whole), read(&self.folders.data_of(id), whole)) {
            (Some(live), kept) => {
                let same = kept.as_ref() == Some(&live);
                Some((live, same))
            }
            (None, kept) => kept.map(|kept| (kept, true)),
        }
    }

    /// Removes both folders, in which nothing may be mounted. The disk is freed in the background.
    pub async fn discard(&self, id: &impl FolderId) -> io::Result<()> {
        let data = self.folders.data_of(id);
        let run = self.folders.run_of(id);
        let trash = self.folders.trash().join(&**id);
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

    /// Waits until every record has reached the disk and everything removed has left it.
    pub async fn flush(&self) {
        self.background.wait().await;
    }
}
