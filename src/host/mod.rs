//! The node as a process on its host: log, lock, kernel settings, systemd, reload and shutdown.

mod kernel;
mod lock;
mod logging;
mod logind;
mod restart;
pub mod shutdown;
mod systemd;

use anyhow::Result;

pub use kernel::{check, undo};
pub use logging::{configure_logging, init_logging, set_verbosity};
pub use systemd::notify_ready;

use crate::config;

/// What a long-running node does to its host before any pod starts. It fails on a host that the configuration rules out.
pub async fn prepare(live: &config::Live) -> Result<()> {
    let config = live.borrow().clone();
    if let Some(path) = &config.lock_file {
        lock::hold(path, config.exit_on_lock_contention).await?;
    }
    check(&config)?;
    kernel::tune(&config)?;
    if config.make_iptables_util_chains {
        tokio::task::spawn_blocking(kernel::make_hint_chains);
    }
    tokio::spawn(restart::on_change(live.clone(), std::env::current_exe()?));
    Ok(())
}
