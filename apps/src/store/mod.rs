//! The box's objects. An [`Edit`] works out a change of several, and [`Store::commit`] makes it whole and lasting.

mod addresses;
mod disk;
mod edit;
mod record;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coracle_base::tree::remove_tree;
use coracle_kubelet::sources::manifest::Rules;

use self::disk::Disk;
pub use self::disk::make_folder;
pub use self::edit::Edit;
pub use self::record::{Allocation, Binding, Grant, Origin, Place, Record, State};
use crate::key::{Key, Kind};
use crate::spec::Object;

pub struct Store {
    /// Boxed, since a tree's nodes are half empty.
    records: BTreeMap<Key, Box<Record>>,
    disk: Disk,
}

impl Store {
    /// Reads, and changes nothing. It blocks.
    pub fn open(folder: &Path) -> Self {
        let (disk, entries) = Disk::open(folder);
        let mut records = BTreeMap::new();
        for mut record in entries.into_iter().filter_map(|(_, record)| record) {
            let mut rules = Rules::default();
            match Object::read(record.manifest.value(), &mut rules) {
                Some(object) => record.spec = object.spec,
                None => tracing::error!("{} stands still until it is applied again: {:?}", record.key, rules.faults),
            }
            records.insert(record.key.clone(), Box::new(record));
        }
        Self { records, disk }
    }

    /// Completes a change that a crash has interrupted. It blocks.
    pub fn recover(&mut self) -> io::Result<()> {
        self.disk.finish()
    }

    pub fn get(&self, key: &Key) -> Option<&Record> {
        self.records.get(key).map(Box::as_ref)
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Record> {
        self.records.values().map(Box::as_ref)
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Record> {
        let from = self.records.range(Key::new(kind, "", "")..);
        from.take_while(move |(key, _)| key.kind == kind).map(|(_, record)| record.as_ref())
    }

    /// With an error nothing has changed. It blocks.
    pub fn commit(&mut self, records: &BTreeMap<Key, Option<Record>>) -> io::Result<()> {
        let is_lasting = |record: &&Record| !matches!(record.origin, Origin::PlainFile { .. });
        let entry = |(key, record): (&Key, &Option<Record>)| {
            let record = record.as_ref().filter(is_lasting);
            record.or(self.get(key).filter(is_lasting)).map(|_| (key.clone(), record.cloned()))
        };
        self.disk.write(records.iter().filter_map(entry).collect())?;
        self.remember(records);
        Ok(())
    }

    /// Changes the records in memory alone.
    pub fn remember(&mut self, records: &BTreeMap<Key, Option<Record>>) {
        for (key, record) in records {
            match record {
                Some(record) => self.records.insert(key.clone(), Box::new(record.clone())),
                None => self.records.remove(key),
            };
        }
    }
}

/// What a box holds, for commands that do not ask a running node.
pub struct Inventory {
    pub workloads: Vec<Key>,
    /// The claims that have a folder of their own.
    pub claims: Vec<(Key, PathBuf)>,
}

impl Inventory {
    pub fn read(folder: &Path) -> Self {
        let store = Store::open(folder);
        let keys = store.all().map(|record| record.key.clone());
        let claims = store.all().filter_map(|record| Some((record.key.clone(), record.folder()?.clone())));
        Self { workloads: keys.filter(|key| key.kind.is_workload()).collect(), claims: claims.collect() }
    }
}

/// Forgets the applications of a stopped node. Claims and their volumes stay known, unless they are to go too.
pub fn reset(folder: &Path, with_claims: bool) -> Result<()> {
    Store::open(folder).recover().context("cannot complete the last change to the applications")?;
    for (key, path) in Inventory::read(folder).claims.into_iter().filter(|_| with_claims) {
        remove_tree(&path).with_context(|| format!("cannot delete the data of {key}"))?;
        path.ancestors().nth(1).into_iter().for_each(|namespace| drop(std::fs::remove_dir(namespace)));
    }
    let kept = [Kind::PersistentVolumeClaim, Kind::PersistentVolume].map(|kind| folder.join(kind.plural()));
    for path in std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if with_claims || !kept.contains(&path) {
            remove_tree(&path)?;
        }
    }
    kept.iter().map(PathBuf::as_path).chain([folder]).for_each(|empty| drop(std::fs::remove_dir(empty)));
    Ok(())
}
