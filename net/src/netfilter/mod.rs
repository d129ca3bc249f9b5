//! nftables and conntrack, over netlink. It knows nothing of pods.
//!
//! A [`Table`] of [`Set`]s and chains of [`Rule`]s is a plain value, which is written to the kernel in one
//! transaction. [`Changes`] turn parts of one table into those of another, and [`Mirror`] keeps the kernel in step with
//! a model in that way. All calls block, except those of [`Events`] and [`Mirror`].

mod changes;
pub mod conntrack;
mod element;
mod events;
mod field;
pub mod firewalls;
mod iptables;
mod message;
mod mirror;
mod name;
mod rule;
mod set;
mod statement;
mod table;
#[cfg(test)]
pub mod tests;
mod transaction;
mod uapi;

pub use changes::Changes;
pub use element::Data;
pub use events::Events;
pub use field::{Family, Field, Value};
pub use iptables::{ensure_chain, remove_chain};
pub use mirror::{FollowUp, Mirror, Model, State, Status};
pub use name::{address_name, name_for};
pub use rule::Rule;
pub use set::Set;
pub use table::{ChainType, Hook, Table};
pub use transaction::SharedConnection;
