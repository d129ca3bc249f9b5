//! The one task that owns the objects. It wakes on a command, a file, a pod's change or a timer, and does a round.
//!
//! A change marks the objects that it concerns, and a round looks only at those. `commands`, `apply` and `folder` bring
//! changes, and `sightings` the pods' states. `workloads`, `pulls`, `services`, `balancers`, `claims` and `dropped`
//! act on them. `progress`, `listing` and `logs` say how things stand.

mod apply;
mod balancers;
mod claims;
mod commands;
mod dropped;
mod folder;
mod handle;
mod handover;
mod listing;
mod logs;
mod progress;
mod pulls;
mod services;
mod sightings;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coracle_base::id::PodUid;
use coracle_cluster::events::{self, Subject};
use coracle_kubelet::ROLLOUTS_FAILED;
use coracle_kubelet::sources::applications::FolderChange;
use coracle_kubelet::sources::{Listing, Source, Update};
use futures::FutureExt;
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use self::folder::Files;
use self::handle::Message;
pub use self::handle::{Apps, Handles, Settings};
use self::sightings::Sighting;
use self::workloads::Running;
use crate::control::Event;
use crate::key::{Key, Kind};
use crate::store::{Edit, Record, Store};

/// After a restart, the pods that ran get this long to pass their probes again, before anything is decided from them.
const LONGEST_SETTLING: Duration = Duration::from_secs(5);
const SAVE_AGAIN_AFTER: Duration = Duration::from_secs(10);

struct Engine {
    handles: Handles,
    settings: Settings,
    store: Store,
    messages: mpsc::UnboundedSender<Message>,
    /// Counts the rounds, for commands that wait for a change.
    version: watch::Sender<u64>,
    files: Files,
    running: BTreeMap<Key, Running>,
    /// The workloads whose latest rollout has failed.
    failed: BTreeSet<Key>,
    sightings: BTreeMap<PodUid, Sighting>,
    /// The objects that the next round looks at.
    dirty: BTreeSet<Key>,
    timers: BTreeMap<Key, Instant>,
    /// The pods that get no more traffic, and when each is to stop.
    draining: BTreeMap<PodUid, Instant>,
    /// For the kubelet.
    updates: Vec<Update>,
    /// The records that a full or failing disk has not taken, and when to try again.
    unsaved: (BTreeSet<Key>, Option<Instant>),
    check_balancers_at: Option<Instant>,
    claims_being_removed: BTreeSet<Key>,
    /// Those whose labels the policies have, for their pods' sake.
    namespaces: BTreeSet<String>,
    clock_watch: Option<AbortOnDropHandle<()>>,
    started: Timestamp,
    settling_until: Option<Instant>,
    has_synced_policies: bool,
}

impl Engine {
    async fn run(mut self, mut messages: mpsc::UnboundedReceiver<Message>, mut folder: mpsc::Receiver<FolderChange>) {
        let mut pod_changes = self.handles.pods.changes();
        Box::pin(self.start(&mut folder)).await;
        loop {
            self.round();
            self.flush().await;
            let own = [self.settling_until, self.unsaved.1, self.check_balancers_at].into_iter().flatten();
            let wake = own.chain(self.timers.values().copied()).chain(self.draining.values().copied()).min();
            tokio::select! {
                Some(message) = messages.recv() => self.receive(message),
                Some(change) = folder.recv() => self.take_folder(change),
                Ok(()) = pod_changes.changed() => self.version.send_modify(|version| *version += 1),
                () = tokio::time::sleep_until(wake.unwrap_or_else(Instant::now).into()), if wake.is_some() => {}
            }
        }
    }

    /// No pod is listed before the folder has been read, since its file may be gone and its ConfigMap may be there.
    async fn start(&mut self, folder: &mut mpsc::Receiver<FolderChange>) {
        if let Err(error) = block_in_place(|| self.store.recover()) {
            tracing::warn!("cannot complete the last change to the applications: {error}");
        }
        self.follow_service_ranges();
        let keys: Vec<_> = self.store.all().map(|record| record.key.clone()).collect();
        keys.iter().for_each(|key| self.changed(key));
        // A node that has no manifests folder has no files.
        let no_files = || FolderChange { read: Vec::new(), present: Some(<_>::default()), done: oneshot::channel().0 };
        self.take_folder(folder.recv().await.unwrap_or_else(no_files));
        if self.store.of_kind(Kind::NetworkPolicy).next().is_none() {
            self.policies_are_synced();
        }
        let pods = self.first_pods();
        self.updates.push(Update::Listed(Listing { source: Source::Apps, pods, spared: Vec::new(), complete: true }));
        self.settling_until = Some(Instant::now() + LONGEST_SETTLING);
        self.flush().await;
    }

    fn round(&mut self) {
        let now = Instant::now();
        let is_listed = self.handles.pods.synced().now_or_never().is_some();
        self.observe(now);
        self.dirty.extend(self.timers.extract_if(.., |_, due| *due <= now).map(|(key, _)| key));
        let is_overdue = self.settling_until.is_some_and(|until| until <= now);
        // The rules that the last daemon left stay until the new ones can name every pod's ports and namespace.
        if is_listed || is_overdue {
            self.policies_are_synced();
        }
        if self.settling_until.is_some() && !is_overdue && !(is_listed && self.has_settled()) {
            return;
        }
        let is_first = self.settling_until.take().is_some();
        if self.unsaved.1.take_if(|due| *due <= now).is_some() {
            self.save(Edit::default());
        }
        if self.check_balancers_at.take_if(|due| *due <= now).is_some() {
            self.check_balancers(now);
        }
        // Workloads sort last, and what they do concerns Services and claims.
        while let Some(key) = self.dirty.pop_last() {
            match key.kind {
                Kind::Service => self.publish_service(&key),
                Kind::PersistentVolumeClaim => self.tend_claim(&key),
                _ => self.reconcile(&key),
            }
            self.version.send_modify(|version| *version += 1);
        }
        self.clear_dropped();
        ROLLOUTS_FAILED.set(&[], self.failed.len() as f64);
        if is_first {
            self.services_are_synced();
        }
    }

    async fn flush(&mut self) {
        let now = Instant::now();
        let drained: Vec<_> = self.draining.extract_if(.., |_, due| *due <= now).map(|(uid, _)| uid).collect();
        if !drained.is_empty() {
            self.await_services().await;
        }
        for uid in &drained {
            self.sightings.get_mut(uid).into_iter().for_each(|sighting| sighting.is_leaving = true);
        }
        for update in drained.into_iter().map(Update::Removed).chain(std::mem::take(&mut self.updates)) {
            self.handles.sink.send(update).await;
        }
    }

    /// A change that someone has asked for. It is lasting, or it is refused.
    fn commit(&mut self, edit: &Edit) -> Result<()> {
        let gone = edit.records.keys().filter(|key| key.kind.is_workload()).filter_map(|key| self.store.get(key));
        let stays = |old: &&Record| edit.records[&old.key].as_ref().is_some_and(|new| new.uid == old.uid);
        let gone: Vec<_> = gone.filter(|old| !stays(old)).map(|old| old.uid.clone()).collect();
        if !edit.records.is_empty() {
            block_in_place(|| self.store.commit(&edit.records)).context("cannot store the change")?;
        }
        gone.iter().for_each(|uid| self.forget_workload(uid));
        edit.records.keys().for_each(|key| self.changed(key));
        self.version.send_modify(|version| *version += 1);
        Ok(())
    }

    /// A change of the node's own. It holds even if the disk is full, since applications must run on.
    fn save(&mut self, mut edit: Edit) {
        for key in std::mem::take(&mut self.unsaved).0 {
            edit.records.entry(key).or_insert_with_key(|key| self.store.get(key).cloned());
        }
        if !edit.records.is_empty()
            && let Err(error) = block_in_place(|| self.store.commit(&edit.records))
        {
            tracing::warn!("the state of the applications is not stored, and is tried again: {error}");
            self.store.remember(&edit.records);
            self.unsaved = (edit.records.into_keys().collect(), Some(Instant::now() + SAVE_AGAIN_AFTER));
        }
    }

    /// Passes an object's new manifest, or its absence, to whoever uses it.
    fn changed(&mut self, key: &Key) {
        let Key { namespace, name, .. } = key;
        let manifest = self.store.get(key).map(|record| record.manifest.text());
        match key.kind {
            Kind::ConfigMap => self.handles.objects.put_config_map(
                namespace,
                name,
                manifest.and_then(|it| serde_json::from_str(it).ok()),
            ),
            Kind::Secret => {
                self.handles.objects.put_secret(namespace, name, manifest.and_then(|it| serde_json::from_str(it).ok()))
            }
            Kind::Namespace | Kind::NetworkPolicy => self.publish_policy(key),
            Kind::Endpoints => drop(self.dirty.insert(Key::new(Kind::Service, namespace, name))),
            Kind::EndpointSlice => self.endpoints_changed(namespace),
            Kind::Service => self.service_changed(key),
            Kind::PersistentVolume => {
                let claims = self.store.of_kind(Kind::PersistentVolumeClaim);
                let unbound = claims.filter(|claim| claim.binding().is_some_and(|binding| binding.place.is_none()));
                self.dirty.extend(unbound.map(|claim| claim.key.clone()));
            }
            kind if kind.is_only_accepted() => {}
            _ => {
                self.running.get_mut(key).into_iter().for_each(|running| running.is_edited = true);
                self.dirty.insert(key.clone());
            }
        }
    }

    fn tell(&self, record: &Record, Event { is_warning, reason, message }: Event) {
        let Key { kind, namespace, name } = record.key.clone();
        let subject =
            Subject { kind: kind.name().into(), namespace, name, uid: record.uid.clone(), field_path: "".into() };
        let kind = if is_warning { events::Kind::Warning } else { events::Kind::Normal };
        self.handles.events.record(subject, kind, reason, message);
    }

    fn facts(&self) -> Arc<coracle_kubelet::node::Facts> {
        self.handles.node.current()
    }
}
