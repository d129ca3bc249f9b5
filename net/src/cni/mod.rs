//! The calling side of the Container Network Interface.

mod chain;
mod plugins;
#[cfg(test)]
mod tests;

pub use chain::Chain;
pub use plugins::Plugins;
