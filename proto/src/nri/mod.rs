//! The Node Resource Interface, v1alpha1 as of NRI 0.12.
//!
//! NRI's messages that wrap one optional value are plain `Option`s here, since prost writes those the same way.

mod calls;
mod changes;
mod objects;
pub mod ttrpc;

pub use calls::*;
pub use changes::*;
pub use objects::*;

// These are the same on the wire as CRI's.
pub use crate::cri::{CdiDevice, HugepageLimit, KeyValue, SecurityProfile};

pub const VERSION: &str = "v0.12.0";
pub const PLUGIN_SERVICE: &str = "nri.pkg.api.v1alpha1.Plugin";
pub const RUNTIME_SERVICE: &str = "nri.pkg.api.v1alpha1.Runtime";

/// Each is named as the method that tells of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    RunPodSandbox = 1,
    StopPodSandbox,
    RemovePodSandbox,
    CreateContainer,
    PostCreateContainer,
    StartContainer,
    PostStartContainer,
    UpdateContainer,
    PostUpdateContainer,
    StopContainer,
    RemoveContainer,
    UpdatePodSandbox,
    PostUpdatePodSandbox,
    ValidateContainerAdjustment,
}

impl Event {
    pub const ALL: i32 = (1 << Self::ValidateContainerAdjustment as i32) - 1;

    pub fn is_in(self, mask: i32) -> bool {
        mask & 1 << (self as i32 - 1) != 0
    }
}

/// What only one plugin may set. Each is named as NRI's messages name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Annotations = 1,
    Mounts,
    OciHooks,
    Devices,
    CdiDevices,
    Env,
    Args,
    MemLimit,
    MemReservation,
    MemSwapLimit,
    MemKernelLimit,
    MemTCPLimit,
    MemSwappiness,
    MemDisableOomKiller,
    MemUseHierarchy,
    CPUShares,
    CPUQuota,
    CPUPeriod,
    CPURealtimeRuntime,
    CPURealtimePeriod,
    CPUSetCPUs,
    CPUSetMems,
    PidsLimit,
    HugepageLimits,
    BlockioClass,
    RdtClass,
    CgroupsUnified,
    CgroupsPath,
    OomScoreAdj,
    Rlimits,
    IoPriority,
    SeccompPolicy,
    Namespace,
    Sysctl,
    LinuxSched = 36,
    MemoryPolicy = 40,
}

/// The values of a container's `state`.
pub mod state {
    pub const UNKNOWN: i32 = 0;
    pub const CREATED: i32 = 1;
    pub const RUNNING: i32 = 3;
    pub const STOPPED: i32 = 4;
}

impl Hooks {
    /// Each list, with the OCI name of its stage.
    pub fn stages(&mut self) -> [(&'static str, &mut Vec<Hook>); 6] {
        [
            ("prestart", &mut self.prestart),
            ("createRuntime", &mut self.create_runtime),
            ("createContainer", &mut self.create_container),
            ("startContainer", &mut self.start_container),
            ("poststart", &mut self.poststart),
            ("poststop", &mut self.poststop),
        ]
    }
}
