//! Binds each claim to a PersistentVolume or to a folder of its own, and deletes that folder when a person says so.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coracle_base::task;
use coracle_base::tree::remove_tree;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::Engine;
use super::handle::Message;
use super::sightings::Sighting;
use crate::control::Event;
use crate::key::{Key, Kind};
use crate::spec::{Claim, Spec};
use crate::store::{Binding, Edit, Place, Record, State, make_folder};
use crate::{host, pods, view};

const REMOVE_AGAIN_AFTER: Duration = Duration::from_secs(30);

impl Engine {
    pub(super) fn tend_claim(&mut self, key: &Key) {
        let Some(record) = self.store.get(key) else { return };
        let (Some(binding), Spec::Claim(claim)) = (record.binding(), &*record.spec) else { return };
        if binding.is_deleted {
            let folder = record.folder().cloned();
            self.remove_claim(key, folder);
        } else if binding.place.is_none() && (!claim.names_a_class() || self.fitting_volume(key, claim).is_some()) {
            // One that names a class gets a folder only with its first pod, since its volume may be applied after it.
            // A failure here is met again, and told, when a pod asks.
            let _ = self.bind(key);
        }
    }

    /// The PersistentVolume that a pod is to mount, unless its data is not there.
    pub(super) fn use_claim(&mut self, key: &Key) -> Result<Value> {
        let record = self.bind(key)?;
        if let Some(folder) = record.folder() {
            ensure!(folder.is_dir(), "its folder {} is missing; is that disk mounted?", folder.display());
            return Ok(json!({"metadata": {"name": view::volume_name(&record)}, "spec": {"local": {"path": folder}}}));
        }
        let name = record.volume().unwrap_or_default();
        let volume = self.store.get(&Key::new(Kind::PersistentVolume, "", name)).cloned();
        let volume = volume.with_context(|| format!("its PersistentVolume {name} does not exist"))?;
        if let (Spec::Volume(spec), Some(binding)) = (&*volume.spec, record.binding())
            && let Some(path) = &spec.path
        {
            let is_empty = || fs::read_dir(path).map_or(!path.exists(), |mut entries| entries.next().is_none());
            let lost = binding.mount.clone().filter(|mount| !host::is_mounted(mount) && is_empty());
            if let Some(mount) = lost.or_else(|| host::missing_mount(path)) {
                bail!("its volume lies on {}, which is not mounted", mount.display());
            }
            let mount = host::mount_of(path);
            if mount != binding.mount {
                self.save(Edit::of(record.with_state(State::Claim(Binding { mount, ..binding.clone() }))));
            }
        }
        Ok(volume.manifest.value())
    }

    fn bind(&mut self, key: &Key) -> Result<Record> {
        let record = self.store.get(key).context("it does not exist")?;
        let (Some(binding), Spec::Claim(claim)) = (record.binding(), &*record.spec) else { bail!("it cannot be read") };
        ensure!(!binding.is_deleted, "it is being deleted");
        if binding.place.is_some() {
            return Ok(record.clone());
        }
        let place = match self.fitting_volume(key, claim) {
            Some(name) => Place::Volume(name),
            None if claim.takes_a_folder() => Place::Folder(block_in_place(|| self.make_claim_folder(key))?),
            None => bail!("no PersistentVolume fits it"),
        };
        let bound = record.with_state(State::Claim(Binding { place: Some(place), ..Binding::default() }));
        self.save(Edit::of(bound.clone()));
        Ok(bound)
    }

    /// The smallest that is free.
    fn fitting_volume(&self, key: &Key, claim: &Claim) -> Option<String> {
        let is_free = |name: &str| self.store.of_kind(Kind::PersistentVolumeClaim).all(|it| it.volume() != Some(name));
        let fitting = self.store.of_kind(Kind::PersistentVolume).filter_map(|record| match &*record.spec {
            Spec::Volume(volume) if record.state != State::Released && claim.accepts(key, &record.key.name, volume) => {
                Some((volume.terms.size, &record.key.name))
            }
            _ => None,
        });
        fitting.filter(|(_, name)| is_free(name)).min().map(|(_, name)| name.clone())
    }

    /// A folder that is there already, as from a backup, is taken as it is.
    fn make_claim_folder(&self, key: &Key) -> Result<PathBuf> {
        let root = &self.settings.claims_folder;
        let folder = root.join(&key.namespace).join(&key.name);
        if folder.is_dir() {
            return Ok(folder);
        }
        let others = self.store.of_kind(Kind::PersistentVolumeClaim).filter_map(Record::folder);
        let mut others = others.filter(|other| other.starts_with(root)).peekable();
        let is_present = others.peek().is_none() || others.any(|other| other.is_dir());
        ensure!(is_present, "{} holds none of the other claims; is that disk mounted?", root.display());
        let is_there = self.settings.may_make_claims_folder || root.is_dir();
        ensure!(is_there, "the folder for claims, {}, is missing; is that disk mounted?", root.display());
        if let Some(mount) = host::missing_mount(root) {
            bail!("the folder for claims lies on {}, which is not mounted", mount.display());
        }
        make_open_folder(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        Ok(folder)
    }

    pub(super) fn users_of<'a>(&'a self, claim: &'a Key) -> impl Iterator<Item = &'a Sighting> {
        self.sightings.values().filter(move |it| it.is_live() && pods::claims_of(&it.pod).any(|used| used == *claim))
    }

    fn remove_claim(&mut self, key: &Key, folder: Option<PathBuf>) {
        if self.users_of(key).next().is_some() || !self.claims_being_removed.insert(key.clone()) {
            return;
        }
        let messages = self.messages.clone();
        let key = key.clone();
        task::spawn_blocking(move || {
            let outcome = folder.as_deref().map_or(Ok(()), remove_tree);
            let _ = messages.send(Message::ClaimRemoved(key, outcome));
        });
    }

    pub(super) fn claim_removed(&mut self, key: &Key, outcome: Result<()>) {
        self.claims_being_removed.remove(key);
        let Some(record) = self.store.get(key) else { return };
        if let Err(error) = outcome {
            self.tell(record, Event { is_warning: true, reason: "VolumeFailedDelete", message: format!("{error:#}") });
            self.timers.insert(key.clone(), Instant::now() + REMOVE_AGAIN_AFTER);
            return;
        }
        if let Some(namespace) = record.folder().and_then(|folder| folder.parent()) {
            let _ = fs::remove_dir(namespace);
        }
        let volume = record.volume().and_then(|name| self.store.get(&Key::new(Kind::PersistentVolume, "", name)));
        let mut edit = volume.map(|volume| Edit::of(volume.with_state(State::Released))).unwrap_or_default();
        edit.records.insert(key.clone(), None);
        self.save(edit);
        // A StatefulSet may have come back meanwhile.
        self.dirty.extend(self.store.of_kind(Kind::StatefulSet).map(|set| set.key.clone()));
        self.version.send_modify(|version| *version += 1);
        self.retry_files();
    }
}

/// Any user of a container may write there. The folder above it keeps the host's users out.
fn make_open_folder(folder: &Path) -> std::io::Result<()> {
    let parent = folder.parent().unwrap_or(folder);
    make_folder(parent)?;
    fs::set_permissions(parent, Permissions::from_mode(0o700))?;
    // A crash must not leave a folder of the right name and the wrong mode.
    let draft = parent.join(".new");
    make_folder(&draft)?;
    fs::set_permissions(&draft, Permissions::from_mode(0o777))?;
    fs::rename(&draft, folder)?;
    fs::File::open(parent)?.sync_all()
}
