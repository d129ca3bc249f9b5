//! What pods ask for, and the cgroups, CPUs and memory that give it to them.

mod cgroups;
mod pinning;
mod requests;
mod sizing;

pub use cgroups::{Cgroups, ClassRequests, kubepods};
pub use pinning::{Containers, NodeSet, Pinning, Supply, Unplaced, peak};
pub use requests::{Qos, has_critical_priority, is_critical, limit, limits, priority, request, requests};
pub use sizing::{Limits, container_resources, pod_limits};
