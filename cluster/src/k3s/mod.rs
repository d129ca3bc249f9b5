//! What k3s's agent does for its servers, beside running pods.
//!
//! `supervisor` makes the requests under `/v1-k3s`, with a `token`. The `agent` keeps the `files` fresh: the server's
//! `config` and four certificates. `tunnels` follows the list of servers, and keeps a tunnel to each.

mod agent;
mod config;
pub(crate) mod files;
pub mod previous;
pub(crate) mod supervisor;
pub(crate) mod token;
mod tunnels;

pub use self::agent::Agent;
pub use self::config::ServerConfig;
pub use self::files::{Certificate, Files};
