//! Why a pod is not admitted.

use std::fmt;

use crate::resources::Unplaced;

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub reason: RefusalReason,
    pub message: String,
    /// The pod did not fit beside the others, whichever reason is shown. It may fit once one of them has gone.
    pub found_no_room: bool,
}

/// The names are upstream's, and show as they are in a pod's status and events.
#[derive(Clone, Debug, PartialEq)]
pub enum RefusalReason {
    NodeShutdown,
    Evicted,
    SysctlForbidden,
    AppArmor,
    SupplementalGroupsPolicyNotSupported,
    PodFeatureUnsupported,
    PodOSNotSupported,
    PodOSSelectorNodeLabelDoesNotMatch,
    NodeAffinity,
    TaintToleration,
    NodePorts,
    /// With the name of the resource.
    OutOf(String),
    UnexpectedAdmissionError,
    TopologyAffinityError,
    SMTAlignmentError,
}

impl fmt::Display for RefusalReason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::OutOf(resource) => write!(formatter, "OutOf{resource}"),
            reason => fmt::Debug::fmt(reason, formatter),
        }
    }
}

impl From<Unplaced> for Refusal {
    fn from(cause: Unplaced) -> Self {
        match cause {
            Unplaced::Affinity => Self::new(RefusalReason::TopologyAffinityError, cause.to_string()),
            Unplaced::Smt(_) => Self::new(RefusalReason::SMTAlignmentError, cause.to_string()),
            Unplaced::Shortage(_) => Self::allocation_failed(cause),
        }
    }
}

impl Refusal {
    pub fn new(reason: RefusalReason, message: impl Into<String>) -> Self {
        let found_no_room = matches!(reason, RefusalReason::NodePorts | RefusalReason::OutOf(_));
        Self { reason, message: message.into(), found_no_room }
    }

    /// For a pod that cannot have its devices, or its own CPUs or memory.
    pub fn allocation_failed(cause: impl fmt::Display) -> Self {
        let message = format!("Allocate failed due to {cause}, which is unexpected");
        Self::new(RefusalReason::UnexpectedAdmissionError, message)
    }

    /// Whether the refusal may rest on a view of the Node that is a moment old.
    pub fn may_be_stale(&self) -> bool {
        match &self.reason {
            RefusalReason::NodeAffinity | RefusalReason::TaintToleration => true,
            RefusalReason::OutOf(resource) => super::fit::is_extended(resource),
            _ => false,
        }
    }
}
