//! The node's two certificates: the one that it signs in with, and the one that it serves.
//!
//! `store` keeps them in upstream's files, and `request` gets new ones signed by the cluster. `pod_key` makes the keys
//! of pods' own certificates.

mod client;
pub(crate) mod kubeconfig;
pub(crate) mod pair;
mod pod_key;
pub(crate) mod request;
mod serving;
pub(crate) mod store;

pub use client::{ClientSettings, connect};
pub use pod_key::PodKey;
pub use serving::{NodeNames, ServingSettings, serving_certificate};
