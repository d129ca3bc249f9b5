//! The CRI runtime: sandboxes, containers, cgroups, logs and streams.

mod cdi;
mod image_service;
mod streams;
mod terminal;
