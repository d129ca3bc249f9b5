//! NRI, apart from the pods that it is about. `engine/plugins` ties the two together.
//!
//! `connection` carries the calls, `plugin` is one that has registered, `installed` starts those that lie on the node,
//! `merge` combines the answers of several, and `resources` translates limits to and from CRI's.

mod connection;
pub mod installed;
mod merge;
mod plugin;
pub mod resources;

use std::path::PathBuf;

pub use connection::{Call, Connection};
pub use merge::{Changes, removed};
pub use plugin::Plugin;

#[derive(Clone)]
pub struct Options {
    pub socket: PathBuf,
    /// Holds the plugins that the runtime starts.
    pub plugin_folder: PathBuf,
    /// Holds their configuration.
    pub config_folder: PathBuf,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            socket: "/var/run/nri/nri.sock".into(),
            plugin_folder: "/opt/nri/plugins".into(),
            config_folder: "/etc/nri/conf.d".into(),
        }
    }
}
