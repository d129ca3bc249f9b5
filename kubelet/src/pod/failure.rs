//! Why a step failed.

/// The names are upstream's, and show as they are in a pod's status and events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The pod ended while the step waited.
    Cancelled,
    /// The runtime has stopped a container, and still lists it as running.
    StillRunning,
    FailedCleanUp,
    InvalidImageName,
    ImageInspectError,
    ErrImageNeverPull,
    ErrImagePull,
    CreateContainerConfigError,
    FailedCreatePodSandBox,
    FailedToMakePodDataDirectories,
    FailedCreatePodContainer,
    FailedMount,
    NetworkNotReady,
    FailedPrepareDynamicResources,
    ResizeError,
    FailedKillPod,
    CreateContainerError,
    RunContainerError,
    PostStartHookError,
}

impl std::fmt::Display for Reason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, formatter)
    }
}

#[derive(Debug)]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
}
