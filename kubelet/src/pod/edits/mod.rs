//! On a box with no cluster, keeps an edit of a manifest from taking a working pod down for nothing.
//!
//! It stands between the manifests' sources and the supervisor. A change of labels or annotations reaches the running
//! pod. Any other is held back until the new version's images are here, and meanwhile the old version is listed.

mod version;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use coracle_cluster::events::Kind;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use self::version::{Key, Version, Versions, digest, key};
use super::steps::Prefetcher;
use crate::pod_table::Pods;
use crate::sources::{Listing, MANIFEST, Refusals, Source, Update};
use crate::spec::PodExt;

/// An edit whose images are all here is through within this time, and its old version is not listed again.
const HEAD_START: Duration = Duration::from_millis(300);
/// The first and the longest wait before a failed pull is tried again.
const RETRY: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(300));

pub struct EditHandles {
    pub prefetcher: Prefetcher,
    pub pods: Pods,
    pub refusals: Refusals,
    pub supervisor: mpsc::Sender<Update>,
}

pub struct Edits {
    handles: EditHandles,
    versions: Versions,
    in_force: HashMap<Key, Version>,
    held: HashMap<Key, Held>,
    /// What each source last listed, in its order, and the files that it spared.
    listed: HashMap<Source, (Vec<Key>, Vec<PathBuf>)>,
    outcomes: mpsc::UnboundedSender<Pulled>,
}

/// A version that waits for its images.
struct Held {
    pod: Pod,
    /// Where its failure is reported.
    origin: String,
    _pulling: AbortOnDropHandle<()>,
}

/// One attempt at the images of the version with this digest.
struct Pulled {
    key: Key,
    digest: String,
    outcome: Result<(), String>,
}

impl Edits {
    /// Keeps its records in `folder`, and runs until `updates` ends.
    pub async fn run(handles: EditHandles, folder: PathBuf, mut updates: mpsc::Receiver<Update>) {
        let versions = Versions(folder);
        let stored = versions.clone();
        let in_force = task::spawn_blocking(move || stored.load()).await.unwrap_or_default();
        let (outcomes, mut pulled) = mpsc::unbounded_channel();
        let mut edits = Self { handles, versions, in_force, held: HashMap::new(), listed: HashMap::new(), outcomes };
        loop {
            tokio::select! {
                update = updates.recv() => match update {
                    Some(Update::Listed(listing)) if matches!(listing.source, Source::File | Source::Http) => {
                        Box::pin(edits.list(listing, &mut pulled)).await;
                    }
                    Some(update) => edits.send(update).await,
                    None => return,
                },
                Some(pulled) = pulled.recv() => Box::pin(edits.replace_if_pulled(pulled)).await,
            }
        }
    }

    async fn send(&self, update: Update) {
        let _ = self.handles.supervisor.send(update).await;
    }

    async fn list(&mut self, mut listing: Listing, pulled: &mut mpsc::UnboundedReceiver<Pulled>) {
        let keys: Vec<Key> = listing.pods.iter().map(key).collect();
        let mut changes = self.forget_unlisted(&listing, &keys);
        let mut newly_held = Vec::new();
        for (key, pod) in keys.iter().zip(std::mem::take(&mut listing.pods)) {
            let old = self.in_force.get(key);
            let next = match old.and_then(|old| old.continued_by(&pod)) {
                Some(next) => next,
                None if old.is_some_and(|old| self.may_be_working(&old.pod)) => {
                    newly_held.extend(self.hold(key, pod).then(|| key.clone()));
                    continue;
                }
                None => Version::of(pod),
            };
            self.release(key);
            if self.in_force.get(key) != Some(&next) {
                changes.push((key.clone(), Some(next.clone())));
                self.in_force.insert(key.clone(), next);
            }
        }
        // Other sources' pulls end meanwhile too, and no listing of theirs follows.
        let deadline = tokio::time::Instant::now() + HEAD_START;
        while !newly_held.is_empty()
            && let Ok(Some(pulled)) = tokio::time::timeout_at(deadline, pulled.recv()).await
        {
            newly_held.retain(|key| *key != pulled.key);
            if pulled.key.0 == listing.source {
                self.settle(pulled).await;
            } else {
                self.replace_if_pulled(pulled).await;
            }
        }
        for old in newly_held.iter().filter_map(|key| self.in_force.get(key)) {
            let message = "The manifest has changed. This version runs on until the new one's images are here";
            self.handles.prefetcher.events.pod(&old.pod, Kind::Normal, "UpdatePending", message);
        }
        self.listed.insert(listing.source, (keys, listing.spared));
        self.send_listing(listing.source).await;
        self.versions.store(changes).await;
    }

    /// All at once, so that no other pod can take a port between the old version and the new.
    async fn send_listing(&self, source: Source) {
        let Some((keys, spared)) = self.listed.get(&source) else { return };
        let pods = keys.iter().filter_map(|key| Some(self.in_force.get(key)?.pod.clone())).collect();
        self.send(Update::Listed(Listing { source, pods, spared: spared.clone(), complete: true })).await;
    }

    /// A pod whose manifest cannot be read is not listed, and yet goes on.
    fn forget_unlisted(&mut self, listing: &Listing, listed: &[Key]) -> Vec<(Key, Option<Version>)> {
        let listed: HashSet<&Key> = listed.iter().collect();
        let is_spared = |pod: &Pod| {
            pod.annotation(MANIFEST).is_some_and(|file| listing.spared.iter().any(|path| path == Path::new(file)))
        };
        let is_gone = |key: &Key, version: &mut Version| {
            key.0 == listing.source && !listed.contains(key) && !is_spared(&version.pod)
        };
        let gone: Vec<_> = self.in_force.extract_if(is_gone).map(|(key, _)| (key, None)).collect();
        gone.iter().for_each(|(key, _)| drop(self.release(key)));
        gone
    }

    /// Of a pod that an earlier daemon ran, nothing is known yet.
    fn may_be_working(&self, pod: &Pod) -> bool {
        let phase = self.handles.pods.get(&pod.pod_uid()).and_then(|entry| entry.status.phase.clone());
        let is_starting = phase.as_deref() == Some("Pending") && self.held.contains_key(&key(pod));
        is_starting || matches!(phase.as_deref(), None | Some("Running"))
    }

    /// Returns whether this version is news.
    fn hold(&mut self, key: &Key, pod: Pod) -> bool {
        if let Some(held) = self.held.get_mut(key).filter(|held| digest(&held.pod) == digest(&pod)) {
            held.pod = pod;
            return false;
        }
        self.release(key);
        let pulling = pull(self.handles.prefetcher.clone(), Arc::new(pod.clone()), self.outcomes.clone());
        let origin = format!("{} (pod {})", pod.annotation(MANIFEST).unwrap_or("the manifest URL"), key.1);
        self.held.insert(key.clone(), Held { pod, origin, _pulling: AbortOnDropHandle::new(task::spawn(pulling)) });
        true
    }

    fn release(&mut self, key: &Key) -> Option<Pod> {
        let held = self.held.remove(key)?;
        self.handles.refusals.clear(&held.origin);
        Some(held.pod)
    }

    /// Puts the held version in force if its images are here, and then returns the old one.
    async fn settle(&mut self, Pulled { key, digest: pulled, outcome }: Pulled) -> Option<Version> {
        let held = self.held.get(&key).filter(|held| digest(&held.pod) == pulled)?;
        if let Err(cause) = outcome {
            let message = format!("the edit is held back, and the last version runs on: {cause}");
            self.handles.refusals.set(&held.origin, &[&message]);
            self.handles.prefetcher.events.pod(&self.in_force.get(&key)?.pod, Kind::Warning, "FailedUpdate", message);
            return None;
        }
        let new = Version::of(self.release(&key)?);
        // First, so that no later daemon goes back to the old version.
        self.versions.store(vec![(key.clone(), Some(new.clone()))]).await;
        self.in_force.insert(key, new)
    }

    async fn replace_if_pulled(&mut self, pulled: Pulled) {
        let source = pulled.key.0;
        if self.settle(pulled).await.is_some() {
            self.send_listing(source).await;
        }
    }
}

/// Tries until the images are here.
async fn pull(prefetcher: Prefetcher, pod: Arc<Pod>, outcomes: mpsc::UnboundedSender<Pulled>) {
    let (mut delay, longest) = RETRY;
    loop {
        let outcome = Box::pin(prefetcher.pull(pod.clone())).await;
        let is_done = outcome.is_ok();
        let _ = outcomes.send(Pulled { key: key(&pod), digest: digest(&pod).to_owned(), outcome });
        if is_done {
            return;
        }
        tokio::time::sleep(delay).await;
        delay = longest.min(delay * 2);
    }
}
