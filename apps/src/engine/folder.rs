//! Applies the files of the manifests folder. A file is applied whole or not at all, and its objects go with it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use coracle_kubelet::sources::applications::{FileObjects, FolderChange};
use jiff::Timestamp;

use super::Engine;
use crate::api::Verb;
use crate::host;
use crate::key::{Key, Kind};
use crate::spec::Object;
use crate::store::{Edit, Origin, Record};

#[derive(Default)]
pub struct Files {
    /// What each file last held that was good. One that has been broken since the daemon began is not here.
    contents: BTreeMap<String, Vec<Object>>,
    broken: BTreeSet<String>,
    /// Good files that are not in force, such as one whose node port is taken.
    pending: BTreeSet<String>,
}

fn is_plain(object: &Object) -> bool {
    matches!(object.key.kind, Kind::ConfigMap | Kind::Secret)
}

impl Files {
    fn holds(&self, file: &str, key: &Key) -> bool {
        self.contents.get(file).map_or(self.broken.contains(file), |objects| objects.iter().any(|it| it.key == *key))
    }

    fn other_holder(&self, key: &Key) -> Option<&String> {
        self.contents.keys().find(|file| self.holds(file, key))
    }

    fn take(&mut self, FileObjects { file, objects, has_faults }: FileObjects, is_stored: bool) {
        let mut keys = BTreeSet::new();
        let mut objects: Vec<_> = objects.into_iter().filter_map(|object| Object::parse(object).ok()).collect();
        if has_faults {
            self.broken.insert(file.clone());
            // The good static pods of a file start all the same, and need their ConfigMaps and Secrets.
            objects.retain(is_plain);
            if is_stored || objects.is_empty() {
                return;
            }
            objects.extend(self.contents.remove(&file).unwrap_or_default());
        } else {
            self.broken.remove(&file);
        }
        objects.retain(|object| keys.insert(object.key.clone()));
        self.contents.insert(file.clone(), objects);
        self.pending.insert(file);
    }
}

impl Engine {
    pub(super) fn take_folder(&mut self, FolderChange { read, present, done }: FolderChange) {
        for file in read {
            let is_stored = file.has_faults && self.is_stored(&file.file);
            self.files.take(file, is_stored);
        }
        if let Some(present) = present {
            self.files.contents.retain(|file, _| present.contains(file));
            self.files.broken.retain(|file| present.contains(file));
            for gone in self.files.pending.extract_if(.., |file| !present.contains(file)) {
                self.handles.sink.refusals.clear(&gone);
            }
            let mut edit = Edit::default();
            self.release(&mut edit, &|record| record.origin.file().is_some_and(|file| !present.contains(file)));
            if let Err(error) = self.commit(&edit) {
                tracing::error!("the objects of a removed manifest stay for now: {error:#}");
            }
        }
        self.retry_files();
        drop(done);
    }

    fn is_stored(&self, file: &str) -> bool {
        self.store.all().any(|record| matches!(&record.origin, Origin::File { path } if path == file))
    }

    /// Deletes the objects that their file no longer holds, except those that have moved to another file.
    fn release(&mut self, edit: &mut Edit, is_dropped: &dyn Fn(&Record) -> bool) {
        for record in self.store.all().filter(|record| is_dropped(record)) {
            match self.files.other_holder(&record.key).cloned() {
                Some(file) => drop(self.files.pending.insert(file)),
                None => self.drop_object(edit, record, Verb::Deleted),
            }
        }
    }

    /// Applies the files that wait, for as long as one makes room for another.
    pub(super) fn retry_files(&mut self) {
        let mut faults = BTreeMap::new();
        while let Some(file) = self.files.pending.pop_first() {
            let objects = self.files.contents.get(&file).cloned().unwrap_or_default();
            match self.apply_file(&file, objects) {
                Ok(()) if self.files.broken.contains(&file) => {}
                Ok(()) => {
                    self.handles.sink.refusals.clear(&file);
                    self.files.pending.extend(std::mem::take(&mut faults).into_keys());
                }
                Err(fault) => drop(faults.insert(file, format!("{fault:#}"))),
            }
        }
        for (file, fault) in faults {
            if !self.files.broken.contains(&file) {
                tracing::error!(file, fault, "a manifest is refused; what it started goes on");
                self.handles.sink.refusals.set(&file, &[fault]);
            }
            // Its static pods start all the same, and need their ConfigMaps and Secrets.
            if !self.is_stored(&file) {
                let plain = self.files.contents.get(&file).into_iter().flatten().filter(|it| is_plain(it)).cloned();
                self.apply_file(&file, plain.collect()).ok();
            }
            self.files.pending.insert(file);
        }
        // A workload outlives a broken file and a boot, and so must the Secret that it has from another file.
        if self.has_workloads() {
            let mut edit = Edit::default();
            for record in self.store.of_kind(Kind::ConfigMap).chain(self.store.of_kind(Kind::Secret)) {
                if let Origin::PlainFile { path } = record.origin.clone() {
                    edit.set(Record { origin: Origin::File { path }, ..record.clone() });
                }
            }
            self.save(edit);
        }
    }

    fn has_workloads(&self) -> bool {
        self.store.all().next_back().is_some_and(|last| last.key.kind.is_workload())
    }

    fn apply_file(&mut self, file: &str, mut objects: Vec<Object>) -> Result<()> {
        let path = file.to_owned();
        let is_plain = objects.iter().all(is_plain) && !self.has_workloads();
        let origin = if is_plain { Origin::PlainFile { path } } else { Origin::File { path } };
        let own: BTreeSet<_> = objects.iter().map(|object| object.key.clone()).collect();
        let held_elsewhere = |key: &Key| {
            let record = self.store.get(key)?;
            Some((record, record.origin.file().filter(|holder| *holder != file && self.files.holds(holder, key))?))
        };
        for Object { key, manifest, .. } in objects.extract_if(.., |it| held_elsewhere(&it.key).is_some()) {
            // Files may repeat a namespace, or anything word for word. Static pods run on the first of two ConfigMaps.
            let Some((_, holder)) = held_elsewhere(&key).filter(|(held, _)| held.manifest != manifest) else {
                continue;
            };
            ensure!(key.kind <= Kind::Secret, "{key} is in {holder} already, and differs there");
            tracing::warn!(file, "{key} is ignored: {holder} holds it already");
        }
        let mut edit = Edit::default();
        self.release(&mut edit, &|record| record.origin.file() == Some(file) && !own.contains(&record.key));
        // Reading the same file again, as after a restart, undoes no `scale` and retries no failed version.
        let is_edited =
            objects.iter().any(|it| self.store.get(&it.key).is_none_or(|record| record.manifest != it.manifest));
        for object in &objects {
            match self.store.get(&object.key).filter(|_| !is_edited) {
                Some(record) if record.origin == origin => {}
                Some(record) => edit.set(Record { origin: origin.clone(), ..record.clone() }),
                None => edit.put(&self.store, object, origin.clone(), Timestamp::now())?,
            }
        }
        edit.allocate(&self.store, &self.settings.service_ranges, &host::listens_on)?;
        self.commit(&edit)?;
        edit.changes.iter().filter(|change| change.verb == Verb::Configured).for_each(|it| self.begin_afresh(&it.key));
        Ok(())
    }
}
