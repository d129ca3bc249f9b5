//! Gives a pod's network namespace its addresses, and takes them back.
//!
//! [`Network`] chooses between the two ways: `cni` runs the host's plugins, and `bridge` is the built-in network,
//! made with netlink and `netfilter` alone. `record` remembers what each pod was given, so that it can be undone
//! after a restart or a reboot. The caller makes and pins the namespace.
//!
//! `overlay` carries the bridge's traffic between nodes, and `diagnosis` finds what stands in its way.
//!
//! [`Services`] and [`Policies`] are told a `model`, and keep the kernel's rules equal to it.

mod bandwidth;
mod bridge;
pub mod bridge_filter;
mod cni;
pub mod diagnosis;
mod error;
pub mod model;
pub mod names;
mod netfilter;
mod network;
mod options;
pub mod overlay;
mod pod;
mod policy;
mod record;
pub mod series;
pub mod services;

pub use bridge::links::loopback_up;
pub use error::Error;
pub use netfilter::{State, Status, ensure_chain, remove_chain};
pub use network::Network;
pub use options::Options;
pub use pod::{Dns, PodNetwork, PortMapping, Protocol};
pub use policy::Policies;
pub use services::Services;
