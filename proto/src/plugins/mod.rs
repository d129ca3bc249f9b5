//! The protocols between a node and its plugins.

pub mod csi;
pub mod device;
pub mod dra;
pub mod pod_resources;
pub mod registration;

/// Stands for every message that has no field, or none that the node reads.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Empty {}
