//! Gives a pod's network namespace its addresses, and takes them back.
//!
//! [`Network`] chooses between the two ways: `cni` runs the host's plugins, and `bridge` is the built-in network,
//! made with netlink and `netfilter` alone. `record` remembers what each pod was given, so that it can be undone
//! after a restart or a reboot. The caller makes and pins the namespace.

mod bridge;
mod cni;
mod error;
mod netfilter;
mod network;
mod options;
mod pod;
mod record;

pub use bridge::links::loopback_up;
pub use error::Error;
pub use netfilter::{ensure_chain, remove_chain};
pub use network::Network;
pub use options::Options;
pub use pod::{Dns, PodNetwork, PortMapping, Protocol};
