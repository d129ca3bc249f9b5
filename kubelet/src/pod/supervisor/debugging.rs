//! The ephemeral containers of `coracle debug`, which no manifest lists.

use std::sync::Arc;

use coracle_base::id::PodUid;
use k8s_openapi::api::core::v1::{EphemeralContainer, Pod};

use super::{Supervisor, resizing};
use crate::spec::PodExt;

impl Supervisor {
    pub(super) fn add_ephemeral_container(&mut self, uid: &PodUid, container: EphemeralContainer) {
        let Some(managed) = self.managed_pods.get_mut(uid) else { return };
        if managed.wanted.members().iter().any(|member| member.name() == container.name) {
            return;
        }
        let spec = Arc::make_mut(&mut managed.wanted).spec.get_or_insert_default();
        spec.ephemeral_containers.get_or_insert_default().push(container);
        let granted = resizing::with_sizes_of(&managed.wanted, &managed.desired.borrow().pod);
        self.edit(uid, |desired| desired.pod = granted);
    }

    /// They stay when their pod is listed again, and do not pass to one that starts afresh.
    pub(super) fn keep_ephemeral_containers(&self, pod: &mut Pod) {
        if !pod.is_static() {
            return;
        }
        let containers = match self.managed_pods.get(&pod.pod_uid()) {
            Some(managed) if managed.removed() => None,
            Some(managed) => managed.wanted.spec().ephemeral_containers.clone(),
            None => Some(self.unlisted_containers(pod)).filter(|found| !found.is_empty()),
        };
        pod.spec.get_or_insert_default().ephemeral_containers = containers;
    }

    /// Those that an earlier daemon added, and that still run. None starts again, so its name and image are enough.
    fn unlisted_containers(&self, pod: &Pod) -> Vec<EphemeralContainer> {
        let running = self.leftovers.containers(&pod.pod_uid()).iter();
        let unlisted = running.filter(|found| pod.containers().all(|listed| listed.name != found.name));
        unlisted
            .map(|it| EphemeralContainer { name: it.name.clone(), image: it.image.clone(), ..Default::default() })
            .collect()
    }
}
