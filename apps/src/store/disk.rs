//! The records on disk: one file each, so that a change costs the same however many there are. All calls block.
//!
//! A change of several records is first written whole to a journal. That rename is the moment at which it happens:
//! after a power cut, the journal is carried out again.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use coracle_base::state_file;

use super::Record;
use crate::json;
use crate::key::{Key, Kind};

const FORMAT: u32 = 1;
const JOURNAL: &str = "journal.json";

/// A record's next content, or None if it goes.
pub type Entry = (Key, Option<Record>);

pub struct Disk {
    folder: PathBuf,
    /// What the journal holds, while that has not been carried out.
    unfinished: Vec<Entry>,
}

impl Disk {
    /// Changes nothing. Also gives the records, followed by what the journal does to them.
    pub fn open(folder: &Path) -> (Self, Vec<Entry>) {
        let unfinished: Vec<Entry> = state_file::load(&folder.join(JOURNAL), FORMAT).unwrap_or_default();
        let disk = Self { folder: folder.to_owned(), unfinished };
        let journaled: BTreeSet<_> = disk.unfinished.iter().map(|(key, _)| disk.file(key)).collect();
        let files = Kind::all().filter_map(|kind| fs::read_dir(folder.join(kind.plural())).ok()).flatten().flatten();
        let files = files.map(|entry| entry.path()).filter(|file| file.extension() == Some("json".as_ref()));
        let records =
            files.filter(|file| !journaled.contains(file)).filter_map(|it| state_file::load::<Record>(&it, FORMAT));
        let entries = records.map(|record| (record.key.clone(), Some(record))).chain(disk.unfinished.clone()).collect();
        (disk, entries)
    }

    /// Names can be longer than a file's, so they are hashed.
    fn file(&self, key: &Key) -> PathBuf {
        let name = json::hash(&format!("{}/{}", key.namespace, key.name));
        self.folder.join(key.kind.plural()).join(format!("{name:032x}.json"))
    }

    /// All of it happens, or with an error none.
    pub fn write(&mut self, entries: Vec<Entry>) -> io::Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        self.finish()?;
        for (key, _) in &entries {
            make_folder(&self.folder.join(key.kind.plural()))?;
        }
        match &entries[..] {
            [(key, Some(record))] => state_file::save(&self.file(key), FORMAT, record),
            [(key, None)] => {
                state_file::remove(&self.file(key)).and_then(|()| sync(&self.folder.join(key.kind.plural())))
            }
            _ => {
                state_file::save(&self.folder.join(JOURNAL), FORMAT, &entries)?;
                self.unfinished = entries;
                self.finish().or_else(|error| {
                    tracing::warn!("a change to the applications stays in its journal for now: {error}");
                    Ok(())
                })
            }
        }
    }

    /// Carries out the journal. The files are written in place and synced together, since it stands in for them.
    pub fn finish(&mut self) -> io::Result<()> {
        if self.unfinished.is_empty() {
            return Ok(());
        }
        let mut touched = BTreeSet::new();
        for (key, record) in &self.unfinished {
            let file = self.file(key);
            touched.insert(self.folder.join(key.kind.plural()));
            let Some(record) = record else {
                state_file::remove(&file)?;
                continue;
            };
            let text = format!(r#"{{"version":{FORMAT},"data":{}}}"#, serde_json::to_string(record)?);
            File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&file)?
                .write_all(text.as_bytes())?;
            touched.insert(file);
        }
        touched.iter().try_for_each(|path| sync(path))?;
        state_file::remove(&self.folder.join(JOURNAL))?;
        sync(&self.folder)?;
        self.unfinished = Vec::new();
        Ok(())
    }
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Makes a folder that only root can enter, and those above it, so that they outlive a power cut.
pub fn make_folder(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    make_folder(parent)?;
    DirBuilder::new().mode(0o700).create(path)?;
    sync(parent)
}
