//! Applications on a box with no cluster: workloads, Services and claims become pods, endpoints and folders.
//!
//! Modules point one way. From the top:
//! - `engine` is the one task that owns the objects. It answers commands, and feeds the kubelet and the network;
//! - `view` shows an object as a cluster would, and `pods` makes a workload's pod;
//! - `store` holds each object's record, and decides what an `apply` or a `delete` changes;
//! - `control` decides, with no I/O, which pods a workload has and when a CronJob runs;
//! - `spec` reads and checks manifests, and `api` is what commands send and get;
//! - `host` asks the machine about ports, mounts and its clock; `key` and `json` are what all share.

pub mod api;
mod control;
mod engine;
mod host;
mod json;
mod key;
mod pods;
pub mod spec;
mod store;
mod view;

pub use engine::{Apps, Handles, Settings};
pub use key::{Key, Kind};
pub use store::{Inventory, reset};
