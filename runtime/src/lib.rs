//! The CRI runtime: sandboxes, containers, cgroups, logs and streams.
//!
//! In the daemon, `service` answers CRI's calls from `engine`, which holds the sandboxes and containers and writes a
//! `launch` for each. Processes belong to the `keeper`, which outlives the daemon: its reaper forks a `worker` to
//! make namespaces, start a container or exec in one, and its log writer carries their output. `protocol` is what
//! they all say to each other, and `wiring` builds the daemon's parts.

mod cdi;
pub mod cgroups;
mod checkpoint;
mod empty_namespace;
mod engine;
mod error;
mod folders;
mod gvisor;
mod image_service;
mod keeper;
mod launch;
mod nri;
mod overlay;
mod owner;
mod process;
mod protocol;
mod runtime;
mod service;
mod session;
mod streams;
mod sys;
mod sysctl;
mod wire;
mod wiring;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use keeper::helper_process;
pub use launch::Handler;
pub use nri::Options as NriOptions;
pub use runtime::{Error, Options, Runtime};

/// No state here is left half-changed by a panic, so a poisoned lock is as good as any.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
