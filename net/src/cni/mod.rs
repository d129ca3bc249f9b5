//! The calling side of the Container Network Interface.
//!
//! `config` reads a network's files into a `chain`, `plugins` calls its plugins in order, and `process` runs one.

mod chain;
mod concurrency;
pub mod config;
mod host_local;
mod plugins;
mod process;
#[cfg(test)]
mod tests;

pub use chain::Chain;
pub use plugins::Plugins;
