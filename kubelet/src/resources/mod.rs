//! What pods ask for, and the cgroups and CPUs that give it to them.

mod cgroups;
mod cpus;
mod requests;
mod sizing;

pub use cgroups::{Cgroups, kubepods};
pub use cpus::Cpus;
pub use requests::{Qos, has_critical_priority, is_critical, limit, limits, priority, request, requests};
pub use sizing::{Limits, container_resources, pod_limits};
