//! The way to a control plane.
//!
//! `api` is the transport and its watches, `identity` keeps the node's certificates, and `events` records events.
//! `join` makes a box a member, `k3s` does the duties of k3s's agent, and `tunnel` lets a server call a node behind NAT.
//! `network` reads Services and NetworkPolicies for the built-in network, and `overlay` reads its peers.

pub mod api;
pub mod events;
pub mod identity;
pub mod join;
pub mod k3s;
pub mod network;
pub mod overlay;
pub mod series;
pub mod tunnel;
