//! nftables and conntrack, over netlink. It knows nothing of pods.
//!
//! A [`Table`] of [`Set`]s and chains of [`Rule`]s is a plain value, which is written to the kernel in one
//! transaction. All calls block, except those of [`Events`].

pub mod conntrack;
mod events;
mod iptables;
mod message;
mod rule;
mod set;
mod table;
#[cfg(test)]
pub mod tests;
mod transaction;
mod uapi;

pub use events::Events;
pub use iptables::{ensure_chain, remove_chain};
pub use rule::Rule;
pub use set::{Family, Field, Set, Value};
pub use table::{ChainType, Hook, Table};
