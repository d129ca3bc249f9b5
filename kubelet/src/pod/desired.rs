//! What the supervisor wants of one pod's worker.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use crate::admission::{PendingResize, Refusal};
use crate::pod_table::Termination;
use crate::spec::{MANIFEST_HASH, MIRROR, PodExt};

#[derive(Clone)]
pub struct DesiredPod {
    /// With the resources that it has been granted.
    pub pod: Arc<Pod>,
    pub admission: Admission,
    /// Its source no longer lists it.
    pub removed: bool,
    pub ending: Option<Termination>,
    pub pending_resize: Option<PendingResize>,
    pub mirror: Mirror,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Admission {
    /// Admission is undecided, or pods that are in the way have yet to stop.
    Pending,
    Admitted,
    Refused(Refusal),
}

/// What the API server has under a static pod's name.
#[derive(Clone)]
pub enum Mirror {
    Unknown,
    Absent,
    Present(Arc<Pod>),
}

impl DesiredPod {
    /// The object in the API server that shows this pod.
    pub fn published(&self) -> Option<&Arc<Pod>> {
        match &self.mirror {
            _ if !self.pod.is_static() => Some(&self.pod),
            Mirror::Present(mirror)
                if mirror.annotation(MIRROR) == Some(self.pod.uid())
                    && mirror.annotation(MANIFEST_HASH) == self.pod.annotation(MANIFEST_HASH) =>
            {
                Some(mirror)
            }
            _ => None,
        }
    }
}
