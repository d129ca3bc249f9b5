//! Where the parts of the node are built and joined.

pub mod apps;
mod cluster;
pub mod formats;
pub mod joined;
pub mod kubelet;
pub mod network;
pub mod node;
mod overlay;
mod pod_ranges;
pub mod runtime;
mod storage;

/// What must outlive a reboot.
pub const STATE: &str = "/var/lib/coracle";
/// What ends with the boot.
pub const RUN: &str = "/run/coracle";
