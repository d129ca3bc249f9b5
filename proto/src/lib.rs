//! Wire types of the protocols that a node speaks, and the gRPC plumbing under them.
//!
//! - [`cri`]: the Container Runtime Interface, as messages and as two traits.
//! - [`plugins`]: CSI, device plugins, DRA, plugin registration and pod resources.
//! - [`nri`]: the Node Resource Interface, and the ttrpc under it.
//! - [`containerd`]: what it takes to copy a containerd's images.
//! - [`health`]: gRPC's health check, which probes call.
//! - [`grpc`]: serves such a trait on a Unix socket, or implements it by calling one.

pub mod containerd;
pub mod cri;
pub mod grpc;
pub mod health;
pub mod nri;
pub mod plugins;

pub use tonic::{Code, Status};
