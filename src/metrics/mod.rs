//! What monitoring reads: `/stats/summary` and the Prometheus endpoints.

mod registry;
pub mod series;
mod text;
