//! A pod's life on the node.
//!
//! The `supervisor` admits pods and keeps a `worker` for each. A worker loops: `observe` the runtime into `seen`,
//! `plan`, start the `steps`, work out the `status`, and leave it to `report` to tell the API server. `plan` and
//! `status` are pure, and share `progress`. `translate` turns specs into CRI's terms. Others read `pod_table`.

mod birth;
mod failure;
pub mod folders;
mod id_ranges;
mod last_words;
mod observe;
mod plan;
mod progress;
mod report;
mod seen;
mod status;
pub mod steps;
mod supervisor;
mod translate;
mod wish;
mod worker;

pub use supervisor::{OWNER, Supervisor, SupervisorHandles, own_name};
pub use worker::WorkerHandles;
