//! The way to a control plane.
//!
//! `api` is the transport and its watches, `identity` keeps the node's certificates, and `events` records events.

pub mod api;
pub mod events;
pub mod identity;
pub mod series;
