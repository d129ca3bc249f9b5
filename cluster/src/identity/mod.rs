//! The node's two certificates: the one that it signs in with, and the one that it serves.
//!
//! `store` keeps them in upstream's files, and `request` gets new ones signed by the cluster.

mod client;
mod kubeconfig;
mod pair;
mod request;
mod serving;
mod store;

pub use client::{ClientSettings, connect};
pub use serving::{NodeNames, ServingSettings, serving_certificate};
