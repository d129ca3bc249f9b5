//! The CRI runtime: sandboxes, containers, cgroups, logs and streams.

mod cdi;
pub mod cgroups;
mod fault;
mod image_service;
mod streams;
mod terminal;
