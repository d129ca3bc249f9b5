//! The protocols between a node and its plugins.

mod authority;
pub mod csi;
pub mod device;
pub mod dra;
pub mod pod_resources;
pub mod registration;

pub use authority::serve_any_authority;

/// Stands for every message that has no field, or none that the node reads.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Empty {}
