//! Talking to registries. `settings` says where to ask, and `repository` asks there.
//!
//! A login goes only to the host that it is for, and to the token service that this host names.

mod answer;
mod challenge;
mod client;
mod login;
mod repository;
mod settings;
#[cfg(test)]
mod tests;

pub use login::Login;
pub use repository::Repository;
pub use settings::{Endpoint, Settings, check_registries, is_same_server};
