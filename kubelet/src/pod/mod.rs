//! A pod's life on the node.
//!
//! The `supervisor` admits pods and keeps a `worker` for each. A worker loops: `observe` the runtime into `observed`,
//! `plan`, start the `steps`, work out the `status`, and leave it to `report` to tell the API server. `plan` and
//! `status` are pure, and share `progress`. `translate` turns specs into CRI's terms. Others read `pod_table`.

mod desired;
mod edits;
mod failure;
pub mod folders;
mod id_ranges;
mod observe;
mod observed;
mod plan;
mod progress;
mod report;
mod restart_policy;
mod start_time;
mod status;
pub mod steps;
mod supervisor;
mod termination_message;
#[cfg(test)]
mod tests;
mod translate;
mod worker;

pub use edits::{EditHandles, Edits};
pub use supervisor::{OWNER, Supervisor, SupervisorHandles, own_name};
pub use worker::WorkerHandles;
