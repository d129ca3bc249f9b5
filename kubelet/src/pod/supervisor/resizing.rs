//! Grants a running pod new requests and limits once they fit. Until then its worker sees the old ones.

use std::cmp::Reverse;
use std::sync::Arc;

use coracle_base::id::PodUid;
use coracle_cluster::events::Kind;
use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};

use super::Supervisor;
use crate::admission::{self, PendingResize, Reservation};
use crate::resources::{self, Qos};
use crate::spec::{PodExt, StatusExt};

/// `wanted` itself if it has those sizes already. `whole` is the size of the pod as a whole.
fn resized(
    wanted: &Arc<Pod>,
    whole: Option<&ResourceRequirements>,
    size_of: impl Fn(&Container) -> Option<ResourceRequirements>,
) -> Arc<Pod> {
    let differs = |container: &Container| {
        let own = container.resources.clone().unwrap_or_default();
        size_of(container).filter(|size| (&size.requests, &size.limits) != (&own.requests, &own.limits))
    };
    if whole == wanted.spec().resources.as_ref() && wanted.containers().all(|container| differs(container).is_none()) {
        return wanted.clone();
    }
    let mut pod = Pod::clone(wanted);
    pod.spec.iter_mut().for_each(|spec| spec.resources = whole.cloned());
    let lists =
        pod.spec.iter_mut().flat_map(|spec| spec.init_containers.iter_mut().flatten().chain(&mut spec.containers));
    for container in lists {
        if let Some(size) = differs(container) {
            let own = container.resources.get_or_insert_default();
            own.requests = size.requests;
            own.limits = size.limits;
        }
    }
    Arc::new(pod)
}

pub fn with_sizes_of(wanted: &Arc<Pod>, granted: &Pod) -> Arc<Pod> {
    resized(wanted, granted.spec().resources.as_ref(), |container| {
        Some(granted.containers().find(|old| old.name == container.name)?.resources.clone().unwrap_or_default())
    })
}

/// After a restart, the pod's own status tells what it had been granted.
pub fn as_last_granted(wanted: &Arc<Pod>) -> Arc<Pod> {
    let whole = serde_json::from_value(wanted.newer_field("resources")).ok();
    let mut conditions = wanted.status.iter().flat_map(|status| status.conditions.iter().flatten());
    // Resources that the status does not show may be just what the waiting resize adds.
    let is_held_back = conditions.any(|condition| condition.type_ == "PodResizePending");
    resized(wanted, whole.as_ref().or(wanted.spec().resources.as_ref().filter(|_| !is_held_back)), |container| {
        let status = wanted.status.as_ref()?.containers().find(|status| status.name == container.name)?;
        Some(ResourceRequirements { requests: status.allocated_resources.clone(), ..status.resources.clone()? })
    })
}

impl Supervisor {
    pub(super) fn resize(&mut self) {
        let mut asking = Vec::new();
        for (uid, managed) in self.managed_pods.iter().filter(|(_, managed)| managed.reservation.is_some()) {
            let desired = managed.desired.borrow();
            if !Arc::ptr_eq(&desired.pod, &managed.wanted) || desired.pending_resize.is_some() {
                asking.push((
                    Reverse((resources::priority(&managed.wanted), Qos::of(&managed.wanted))),
                    managed.arrived,
                    uid.clone(),
                ));
            }
        }
        asking.sort();
        for (_, _, uid) in asking {
            self.decide_resize(&uid);
        }
    }

    fn decide_resize(&mut self, uid: &PodUid) {
        let Some(managed) = self.managed_pods.get(uid) else { return };
        let wanted = managed.wanted.clone();
        let reservation = Reservation::of(&managed.wanted);
        let decision = if Arc::ptr_eq(&wanted, &managed.desired.borrow().pod) {
            Ok(())
        } else if let Some(message) = self.handles.pinning.resize_obstacle(&managed.desired.borrow().pod, &wanted) {
            Err(PendingResize { infeasible: true, message })
        } else {
            admission::resize(&reservation, &self.reservations_beside(uid), &self.handles.node.current())
        };
        match decision {
            Ok(()) => {
                self.edit(uid, |desired| {
                    desired.pod = wanted;
                    desired.pending_resize = None;
                });
                self.managed_pods
                    .get_mut(uid)
                    .into_iter()
                    .for_each(|managed| managed.reservation = Some(reservation.clone()));
            }
            Err(pending) if managed.desired.borrow().pending_resize.as_ref() != Some(&pending) => {
                self.handles.events.pod(
                    &wanted,
                    Kind::Warning,
                    &format!("Resize{}", pending.reason()),
                    &pending.message,
                );
                self.edit(uid, |desired| desired.pending_resize = Some(pending));
            }
            Err(_) => {}
        }
    }
}
