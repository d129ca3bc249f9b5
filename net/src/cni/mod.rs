//! The calling side of the Container Network Interface.

mod chain;
mod host_local;
mod plugins;
#[cfg(test)]
mod tests;
mod turns;

pub use chain::Chain;
pub use plugins::Plugins;
