//! The kubelet: pods, the Node, and the ports that show them.
//!
//! Modules point one way. From the top:
//! - `server`, `metrics`, `pressure` and `shutdown` see pods only through `pod_table`;
//! - `pod` is where a pod's life happens, and `sources` where pods come from;
//! - `volumes`, `plugins`, `probes`, `admission`, `resources`, `objects`, `credentials` and `logs` serve a pod;
//! - `node`, `pod_table`, `series`, `spec` and `config` are what all of those read.

pub mod admission;
pub mod config;
pub mod credentials;
mod downward;
mod locks;
pub mod logs;
pub mod metrics;
pub mod node;
pub mod objects;
pub mod plugins;
pub mod pod;
pub mod pod_table;
pub mod pressure;
mod probes;
pub mod resources;
mod saved_state;
mod series;
pub mod server;
pub mod shutdown;
pub mod sources;
pub mod spec;
pub mod volumes;

pub use series::ROLLOUTS_FAILED;
