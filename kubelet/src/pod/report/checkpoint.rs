//! What the disk keeps of one pod: the offline copy of a cluster's pod, or the result of a static one.

use std::path::PathBuf;
use std::time::Duration;

use coracle_base::{state_file, task};
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use tokio::sync::{Mutex, watch};

use super::ActualState;
use crate::config::Config;
use crate::pod::desired::{Admission, DesiredPod};
use crate::pod::folders;
use crate::sources::offline::{self, OfflinePods};
use crate::spec::{PodExt, StatusExt};

/// Changes are gathered this long, which keeps the write off a pod's start path.
const GATHER: Duration = Duration::from_millis(250);

pub struct Checkpoint {
    file: Option<PathBuf>,
    /// Held by a write until it has ended, even if its caller has gone.
    write_lock: std::sync::Arc<Mutex<()>>,
}

impl Checkpoint {
    pub fn new(pod: &Pod, config: &Config, offline: Option<&OfflinePods>) -> Self {
        let file = if pod.is_static() {
            Some(folders::final_status(config, pod.uid()))
        } else {
            offline.map(|copy| copy.file(pod.uid()))
        };
        Self { file, write_lock: Default::default() }
    }

    /// How the pod ended, if it did so before this process began.
    pub async fn final_status(&self, pod: &Pod) -> Option<PodStatus> {
        let file = self.file.clone().filter(|_| !pod.status.as_ref().is_some_and(PodStatus::is_terminal))?;
        let kept = task::spawn_blocking(move || state_file::load::<Pod>(&file, offline::FORMAT)).await.ok()??;
        let is_current = !kept.is_replaced_by(pod);
        kept.status.filter(|status| is_current && status.is_terminal())
    }

    /// Runs until it is dropped.
    pub async fn follow(
        &self,
        mut desired_changes: watch::Receiver<DesiredPod>,
        mut actual_changes: watch::Receiver<ActualState>,
    ) {
        while self.file.is_some() {
            if !actual_changes.borrow().status.is_terminal() {
                tokio::time::sleep(GATHER).await;
            }
            let desired = desired_changes.borrow_and_update().clone();
            let actual = actual_changes.borrow_and_update().clone();
            Box::pin(self.write(&desired, &actual)).await;
            drop((desired, actual));
            tokio::select! {
                Ok(()) = desired_changes.changed() => {}
                Ok(()) = actual_changes.changed() => {}
                else => break,
            }
        }
    }

    pub async fn write(&self, desired: &DesiredPod, actual: &ActualState) {
        // A static pod that the node itself ended, as at a shutdown, is to run again.
        let worth_keeping = !desired.pod.is_static() || (actual.status.is_terminal() && actual.ended_by_itself);
        let Some(file) = self.file.clone().filter(|_| worth_keeping && desired.admission != Admission::Pending) else {
            return;
        };
        if desired.removed {
            return self.erase().await;
        }
        let claimed = desired.pod.status.as_ref().and_then(|status| status.extended_resource_claim_status.clone());
        let status = PodStatus { extended_resource_claim_status: claimed, ..lasting(&actual.status) };
        let mut pod = Pod { status: Some(status), ..Pod::clone(&desired.pod) };
        pod.metadata.resource_version = None;
        self.on_disk(move || state_file::save(&file, offline::FORMAT, &pod)).await;
    }

    pub async fn erase(&self) {
        let Some(file) = self.file.clone() else { return };
        self.on_disk(move || state_file::remove(&file)).await;
    }

    async fn on_disk(&self, change: impl FnOnce() -> std::io::Result<()> + Send + 'static) {
        let write_lock = self.write_lock.clone().lock_owned().await;
        let changed = task::spawn_blocking(move || (change(), write_lock)).await;
        if let Ok((Err(error), _)) = changed {
            tracing::warn!("a pod's record is not up to date: {error}");
        }
    }
}

/// Without what flaps, so that a failing probe wears no flash.
fn lasting(status: &PodStatus) -> PodStatus {
    let mut status = status.clone();
    if !status.is_terminal() {
        status.conditions = None;
        let lists = [&mut status.init_container_statuses, &mut status.container_statuses];
        for container in lists.into_iter().flatten().flatten() {
            container.ready = false;
            container.allocated_resources_status = None;
            container.state.iter_mut().for_each(|state| state.waiting = None);
        }
    }
    status
}
