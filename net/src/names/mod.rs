//! DNS for the pods of a box with no cluster.
//!
//! The daemon tells [`Names`] of each Service, and `zone` keeps them as files under `/run`, where they outlive it.
//! The `server` is a process of its own, which outlives it too. `process` starts it, on the sockets of `link`.
//! It answers its `clients` through `resolver`: from `records`, or by `forward`. `wire` is the format of a message.

mod clients;
mod forward;
mod link;
mod process;
mod records;
mod resolver;
mod server;
mod service;
#[cfg(test)]
mod tests;
mod wire;
mod zone;

use std::io;
use std::path::Path;

pub use self::link::{ADDRESSES, PORT};
pub use self::process::{NameServer, stop_server};
pub use self::server::{PROCESS, Settings, server_process};
pub use self::service::{Endpoint, Port, Service, Target};
use self::zone::Zone;

const FOLDER: &str = "/run/coracle/names";

/// A handle to the names that pods can look up. Its calls touch a few small files in memory, and do not wait.
#[derive(Clone)]
pub struct Names {
    zone: Zone,
}

impl Default for Names {
    /// Reads and changes nothing.
    fn default() -> Self {
        Self::in_folder(Path::new(FOLDER))
    }
}

impl Names {
    pub fn in_folder(folder: &Path) -> Self {
        Self { zone: Zone::new(folder) }
    }

    /// Adds or replaces one Service's names, in a time that does not depend on how many others there are.
    pub fn set(&self, service: &Service) -> io::Result<()> {
        self.zone.set(service)
    }

    pub fn remove(&self, namespace: &str, name: &str) -> io::Result<()> {
        self.zone.remove(namespace, name)
    }

    /// Removes each Service for whose namespace and name `keep` is false, such as those of an earlier daemon.
    pub fn retain(&self, keep: &dyn Fn(&str, &str) -> bool) -> io::Result<()> {
        self.zone.retain(keep)
    }
}
