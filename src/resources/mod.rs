//! What pods ask for, and the cgroups and CPUs that give it to them.

mod demand;

pub use demand::{Qos, is_critical, limit, limits, priority, request, requests};
