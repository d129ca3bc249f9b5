//! Reads a cluster's Services and NetworkPolicies, and hands them to the network as its plain model.
//!
//! `object` is what a watch delivers, and `read_service` and `read_policy` turn one into the model. `store` keeps one
//! kind, `services` and `policies` follow the kinds that each needs, `offline` keeps copies for a boot without the API
//! server, and `health` serves kube-proxy's ports.

mod health;
mod object;
mod offline;
pub mod policies;
mod read_policy;
mod read_service;
pub mod services;
mod store;
#[cfg(test)]
mod tests;

pub use self::offline::OfflineFolders;
pub use self::read_policy::read_policy;
pub use self::read_service::read_service;

/// The least rights that the built-in network needs, beside a node's own. A cluster's admin applies it once.
pub const RIGHTS_MANIFEST: &str = include_str!("rights.yaml");

/// Follows the server's words when it refuses a watch.
pub(crate) const RIGHTS_ADVICE: &str =
    "`coracle join --print-manifest` prints the rights that the cluster's admin must grant";
