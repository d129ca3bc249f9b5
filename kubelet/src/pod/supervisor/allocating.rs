//! The last stage of admission: gives each container of a pod its own CPUs and its devices.

use std::sync::Arc;

use coracle_base::id::PodUid;
use k8s_openapi::api::core::v1::Pod;

use crate::admission::Refusal;
use crate::plugins::{Devices, TooFewDevices};
use crate::pod_table::Pods;
use crate::resources::Cpus;
use crate::spec::{PodExt, StatusExt};

#[derive(Clone)]
pub struct Allocator {
    pub cpus: Arc<Cpus>,
    pub devices: Devices,
    pub pods: Pods,
}

struct NotAllocated {
    cause: String,
    /// Other pods hold what is needed.
    is_shortage: bool,
}

impl Allocator {
    pub fn is_needed_by(&self, pod: &Pod) -> bool {
        self.cpus.is_static() || pod.containers().any(|container| self.devices.are_wanted_by(container))
    }

    /// The scheduler counts a pod as gone once it is deleted or has ended, which is before it lets go of its CPUs and
    /// devices. So a new pod waits for those.
    pub async fn allocate_new(&self, pod: &Pod) -> Result<(), Refusal> {
        let mut cpus_changed = self.cpus.changes();
        let mut devices_freed = self.devices.freed();
        let mut pods_changed = self.pods.changes();
        loop {
            let may_be_freed = self.has_leaving_holder(&pod.pod_uid());
            match self.allocate(pod).await {
                Ok(()) => return Ok(()),
                Err(failure) if failure.is_shortage && (may_be_freed || self.has_leaving_holder(&pod.pod_uid())) => {}
                Err(failure) => {
                    self.free(&pod.pod_uid());
                    return Err(Refusal::allocation_failed(failure.cause));
                }
            }
            tokio::select! {
                _ = cpus_changed.changed() => {}
                _ = devices_freed.changed() => {}
                _ = pods_changed.changed() => {}
            }
        }
    }

    /// A pod that ran before is never refused. A device that it lacks is asked for again when its container starts.
    pub async fn allocate_resumed(&self, pod: &Pod) {
        if let Err(failure) = self.allocate(pod).await {
            tracing::warn!(pod = pod.title(), "a pod that ran before lacks its own CPUs or devices: {}", failure.cause);
        }
    }

    /// What a container holds already stays as it is.
    async fn allocate(&self, pod: &Pod) -> Result<(), NotAllocated> {
        self.cpus.assign(pod).await.map_err(|cause| NotAllocated { cause, is_shortage: true })?;
        for container in pod.containers().collect::<Vec<_>>() {
            let assigned = self.devices.assign(pod, container).await;
            assigned.map_err(|error| NotAllocated {
                cause: format!("{error:#}"),
                is_shortage: error.is::<TooFewDevices>(),
            })?;
        }
        Ok(())
    }

    /// For a pod of which nothing runs.
    pub fn free(&self, uid: &PodUid) {
        self.cpus.retain(|holder| holder != uid);
        self.devices.unassign(uid);
    }

    fn has_leaving_holder(&self, own_uid: &PodUid) -> bool {
        let holders = [self.cpus.holders(), self.devices.holders()].concat();
        let table = self.pods.table.borrow();
        // What an unknown pod holds is freed once every source has listed its pods, unless that pod is to stay.
        let is_leaving =
            |uid| table.entries.get(uid).map_or(!table.synced, |entry| entry.removed || entry.status.is_terminal());
        holders.iter().any(|uid| uid != own_uid && is_leaving(uid))
    }
}
