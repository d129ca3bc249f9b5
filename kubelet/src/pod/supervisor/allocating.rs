//! The last stage of admission: gives each container of a pod its own CPUs and memory, and its devices.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use coracle_base::id::PodUid;
use k8s_openapi::api::core::v1::Pod;

use crate::admission::{Refusal, RefusalReason};
use crate::plugins::{Devices, TooFewDevices};
use crate::pod_table::Pods;
use crate::resources::{Containers, Pinning, Supply};
use crate::spec::{PodExt, StatusExt};

#[derive(Clone)]
pub struct Allocator {
    pub pinning: Arc<Pinning>,
    pub devices: Devices,
    pub pods: Pods,
}

struct NotAllocated {
    refusal: Refusal,
    /// Other pods hold what is needed.
    is_shortage: bool,
}

impl Allocator {
    pub fn is_needed_by(&self, pod: &Pod) -> bool {
        self.pinning.is_on() || pod.containers().any(|container| self.devices.are_wanted_by(container))
    }

    /// The scheduler counts a pod as gone once it is deleted or has ended, which is before it lets go of its CPUs,
    /// memory and devices. So a new pod waits for those.
    pub async fn allocate_new(&self, pod: &Pod) -> Result<(), Refusal> {
        let uid = pod.pod_uid();
        let mut pinning_changed = self.pinning.changes();
        let mut devices_freed = self.devices.freed();
        let mut pods_changed = self.pods.changes();
        if self.pinning.aligns() {
            // An earlier process may have got half way, and what it chose need not suit the rest any more.
            self.free(&uid);
        }
        loop {
            let began = Instant::now();
            let mut leaving = self.leaving_holders(&uid);
            let Err(failure) = self.allocate(pod, true).await else {
                self.pinning.count_admission(began.elapsed(), false);
                self.pinning.commit(Some(&uid)).await;
                return Ok(());
            };
            self.free(&uid);
            leaving.extend(self.leaving_holders(&uid));
            if !failure.is_shortage || leaving.is_empty() {
                self.pinning.count_admission(began.elapsed(), true);
                return Err(failure.refusal);
            }
            // Two waiting pods would wake each other without end if any change led to another try.
            while leaving.is_subset(&self.leaving_holders(&uid)) {
                tokio::select! {
                    _ = pinning_changed.changed() => {}
                    _ = devices_freed.changed() => {}
                    _ = pods_changed.changed() => {}
                }
            }
        }
    }

    /// A pod that ran before is never refused. A device that it lacks is asked for again when its container starts.
    pub async fn allocate_resumed(&self, pod: &Pod) {
        if let Err(NotAllocated { refusal, .. }) = self.allocate(pod, false).await {
            let cause = refusal.message;
            tracing::warn!(pod = pod.title(), "a pod that ran before lacks its own CPUs, memory or devices: {cause}");
        }
        self.pinning.commit(None).await;
    }

    /// What a container holds already stays as it is.
    async fn allocate(&self, pod: &Pod, is_new: bool) -> Result<(), NotAllocated> {
        let _turns = if is_new && self.pinning.aligns() { self.devices.take_turns(pod).await } else { Vec::new() };
        let mut outcome = Ok(());
        for scope in self.pinning.scopes(pod) {
            outcome = outcome.and(self.allocate_scope(pod, scope, is_new).await);
            if is_new && outcome.is_err() {
                break;
            }
        }
        outcome
    }

    async fn allocate_scope(&self, pod: &Pod, scope: Containers, is_new: bool) -> Result<(), NotAllocated> {
        let containers: Vec<_> = pod.containers().collect();
        let placed = self.pinning.assign(pod, scope.clone(), &self.supplies(pod, scope.clone()), is_new);
        let near = placed.map_err(|cause| NotAllocated { refusal: cause.into(), is_shortage: true })?;
        for container in &containers[scope] {
            let assigned = self.devices.assign(pod, container, near.unwrap_or_default()).await;
            assigned.map_err(|error| NotAllocated {
                refusal: Refusal::allocation_failed(format!("{error:#}")),
                is_shortage: error.is::<TooFewDevices>(),
            })?;
        }
        Ok(())
    }

    fn supplies(&self, pod: &Pod, scope: Containers) -> Vec<Supply> {
        if self.pinning.aligns() { self.devices.supplies(pod, scope) } else { Vec::new() }
    }

    /// Upstream allocates before it checks the fit, so a pod that fails both is refused for the allocation.
    pub fn explain(&self, pod: &Pod, refusal: Refusal) -> Refusal {
        let RefusalReason::OutOf(resource) = &refusal.reason else { return refusal };
        let began = Instant::now();
        let unplaced = self.pinning.rehearse(pod, &|scope| self.supplies(pod, scope)).err().map(Refusal::from);
        let failure = unplaced.or_else(|| self.devices.shortage(pod, resource).map(Refusal::allocation_failed));
        self.pinning.count_admission(began.elapsed(), failure.is_some());
        failure.map_or(refusal, |failure| Refusal { found_no_room: true, ..failure })
    }

    /// For a pod of which nothing runs.
    pub fn free(&self, uid: &PodUid) {
        self.pinning.retain(|holder| holder != uid);
        self.devices.unassign(uid);
    }

    fn leaving_holders(&self, own_uid: &PodUid) -> BTreeSet<PodUid> {
        let holders = [self.pinning.holders(), self.devices.holders()].concat();
        let table = self.pods.table.borrow();
        // What an unknown pod holds is freed once every source has listed its pods, unless that pod is to stay.
        let is_leaving = |uid: &PodUid| {
            table.entries.get(uid).map_or(!table.synced, |entry| entry.removed || entry.status.is_terminal())
        };
        holders.into_iter().filter(|uid| uid != own_uid && is_leaving(uid)).collect()
    }
}
