//! What the supervisor wants of one pod's worker.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use crate::admission::{PendingResize, Refusal};
use crate::pod_table::Ending;
use crate::spec::{MIRROR, PodExt};

#[derive(Clone)]
pub struct Wish {
    /// With the resources that it has been granted.
    pub pod: Arc<Pod>,
    pub gate: Gate,
    /// Its source no longer lists it.
    pub removed: bool,
    pub ending: Option<Ending>,
    pub pending_resize: Option<PendingResize>,
    pub mirror: Mirror,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Gate {
    /// Admission is undecided, or pods that are in the way have yet to stop.
    Shut,
    Open,
    Refused(Refusal),
}

/// What the API server has under a static pod's name.
#[derive(Clone)]
pub enum Mirror {
    Unknown,
    Absent,
    Present(Arc<Pod>),
}

impl Wish {
    /// The object in the API server that shows this pod.
    pub fn published(&self) -> Option<&Arc<Pod>> {
        match &self.mirror {
            _ if !self.pod.is_static() => Some(&self.pod),
            Mirror::Present(mirror) if mirror.annotation(MIRROR) == Some(self.pod.uid()) => Some(mirror),
            _ => None,
        }
    }
}
