//! Where the parts of the node are built and joined.

mod cluster;
pub mod formats;
pub mod kubelet;
pub mod node;
pub mod runtime;
mod storage;

/// What must outlive a reboot.
pub const STATE: &str = "/var/lib/coracle";
