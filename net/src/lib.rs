//! Gives a pod's network namespace its addresses, and takes them back.
//!
//! [`Network`] chooses between the two ways: `cni` runs the host's plugins, and `bridge` is the built-in network,
//! made with netlink and nftables alone. `record` remembers what each pod was given, so that it can be undone
//! after a restart or a reboot. The caller makes and pins the namespace.

mod bridge;
mod cni;
mod error;
mod network;
mod pod;
mod record;

pub use bridge::links::loopback_up;
pub use bridge::nftables::{ensure_chain, remove_chain};
pub use error::Error;
pub use network::{Network, Options};
pub use pod::{Dns, PodNetwork, PortMapping, Protocol};
