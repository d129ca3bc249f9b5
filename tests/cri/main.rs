//! `coracle runtime` through its socket, with real containers. Each test has a private machine.

#![allow(clippy::unwrap_used, reason = "the helpers are test code too")]

mod calls;
mod isolation;
#[path = "../machine/mod.rs"]
mod machine;
mod mounts;
mod node;
mod nri;
mod survival;
