//! Matches the API server's mirror pods with the static pods of their names.

use std::collections::HashMap;
use std::sync::Arc;

use coracle_base::task;
use coracle_cluster::api;
use k8s_openapi::api::core::v1::Pod;
use tokio_util::task::AbortOnDropHandle;

use super::Supervisor;
use crate::pod::desired::Mirror;
use crate::pod::report;
use crate::spec::PodExt;

pub struct Mirrors {
    client: Option<api::Client>,
    /// By `namespace/name`; None until the API server has listed its pods.
    known: Option<HashMap<String, Arc<Pod>>>,
    /// By the mirror's UID.
    deleting: HashMap<String, AbortOnDropHandle<()>>,
}

impl Mirrors {
    pub fn new(client: Option<api::Client>) -> Self {
        Self { client, known: None, deleting: HashMap::new() }
    }

    pub fn reset(&mut self) {
        self.known = Some(HashMap::new());
    }

    pub fn set(&mut self, title: String, mirror: Option<Arc<Pod>>) {
        match (&mut self.known, mirror) {
            (Some(known), Some(mirror)) => drop(known.insert(title, mirror)),
            (Some(known), None) => drop(known.remove(&title)),
            (None, _) => {}
        }
    }
}

impl Supervisor {
    /// Tells each static pod what stands under its name, and deletes the mirrors of pods that are gone.
    pub(super) fn sync_mirrors(&mut self) {
        let (Some(known), Some(client)) = (&self.mirrors.known, &self.mirrors.client) else { return };
        let mut unclaimed = known.clone();
        for (uid, managed) in self.managed_pods.iter().filter(|(_, managed)| managed.wanted.is_static()) {
            let title = managed.wanted.title();
            unclaimed.remove(&title);
            let mirror = known.get(&title);
            let current = match &managed.desired.borrow().mirror {
                Mirror::Unknown => false,
                Mirror::Absent => mirror.is_none(),
                Mirror::Present(old) => mirror.is_some_and(|mirror| Arc::ptr_eq(old, mirror)),
            };
            if !current {
                self.edit(uid, |desired| desired.mirror = mirror.cloned().map_or(Mirror::Absent, Mirror::Present));
            }
        }
        unclaimed.retain(|title, _| self.unsynced.is_empty() && !self.leftovers.has_named(title));
        self.mirrors.deleting.retain(|uid, _| unclaimed.values().any(|mirror| mirror.uid() == uid));
        for mirror in unclaimed.into_values() {
            let client = client.clone();
            self.mirrors.deleting.entry(mirror.uid().to_owned()).or_insert_with(|| {
                AbortOnDropHandle::new(task::spawn(async move {
                    let mut backoff = api::Backoff::default();
                    while report::delete(&client, &mirror).await.is_err() {
                        backoff.wait().await;
                    }
                }))
            });
        }
    }
}
