//! The node as a process on its host: log, lock, kernel settings, systemd and shutdown.

mod logging;

pub use logging::{configure_logging, init_logging, set_verbosity};
