//! Grants a running pod new requests and limits once they fit. Until then its worker sees the old ones.

use std::cmp::Reverse;
use std::sync::Arc;

use coracle_cluster::events::Kind;
use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};

use super::Supervisor;
use crate::admission::{self, Claim, PendingResize};
use crate::resources::{self, Qos};
use crate::spec::{PodExt, StatusExt};

/// `wanted` itself if it has those sizes already.
fn resized(wanted: &Arc<Pod>, size_of: impl Fn(&Container) -> Option<ResourceRequirements>) -> Arc<Pod> {
    let differs = |container: &Container| {
        let own = container.resources.clone().unwrap_or_default();
        size_of(container).filter(|size| (&size.requests, &size.limits) != (&own.requests, &own.limits))
    };
    if wanted.containers().all(|container| differs(container).is_none()) {
        return wanted.clone();
    }
    let mut pod = Pod::clone(wanted);
    let lists =
        pod.spec.iter_mut().flat_map(|spec| spec.init_containers.iter_mut().flatten().chain(&mut spec.containers));
    for container in lists {
        if let Some(size) = differs(container) {
            let own = container.resources.get_or_insert_default();
            (own.requests, own.limits) = (size.requests, size.limits);
        }
    }
    Arc::new(pod)
}

pub fn with_sizes_of(wanted: &Arc<Pod>, granted: &Pod) -> Arc<Pod> {
    resized(wanted, |container| {
        Some(granted.containers().find(|old| old.name == container.name)?.resources.clone().unwrap_or_default())
    })
}

/// After a restart, the pod's own status tells what it had been granted.
pub fn as_last_granted(wanted: &Arc<Pod>) -> Arc<Pod> {
    resized(wanted, |container| {
        let status = wanted.status.as_ref()?.containers().find(|status| status.name == container.name)?;
        Some(ResourceRequirements { requests: status.allocated_resources.clone(), ..status.resources.clone()? })
    })
}

impl Supervisor {
    pub(super) fn resize(&mut self) {
        let mut asking = Vec::new();
        for (uid, slot) in self.slots.iter().filter(|(_, slot)| slot.claim.is_some()) {
            let wish = slot.wish.borrow();
            if !Arc::ptr_eq(&wish.pod, &slot.wanted) || wish.pending_resize.is_some() {
                asking.push((
                    Reverse((resources::priority(&slot.wanted), Qos::of(&slot.wanted))),
                    slot.arrived,
                    uid.clone(),
                ));
            }
        }
        asking.sort();
        for (_, _, uid) in asking {
            self.weigh_resize(&uid);
        }
    }

    fn weigh_resize(&mut self, uid: &str) {
        let Some(slot) = self.slots.get(uid) else { return };
        let wanted = slot.wanted.clone();
        let claim = Claim::of(&slot.wanted);
        let verdict = if Arc::ptr_eq(&wanted, &slot.wish.borrow().pod) {
            Ok(())
        } else if self.with.cpus.is_static() && claim.qos == Qos::Guaranteed {
            let message = "Resize is infeasible for Guaranteed Pods alongside CPU Manager static policy".to_owned();
            Err(PendingResize { infeasible: true, message })
        } else {
            admission::resize(&claim, &self.claims_beside(uid), &self.with.node.current())
        };
        match verdict {
            Ok(()) => {
                self.edit(uid, |wish| (wish.pod, wish.pending_resize) = (wanted, None));
                self.slots.get_mut(uid).into_iter().for_each(|slot| slot.claim = Some(claim.clone()));
            }
            Err(pending) if slot.wish.borrow().pending_resize.as_ref() != Some(&pending) => {
                self.with.events.pod(&wanted, Kind::Warning, &format!("Resize{}", pending.reason()), &pending.message);
                self.edit(uid, |wish| wish.pending_resize = Some(pending));
            }
            Err(_) => {}
        }
    }
}
