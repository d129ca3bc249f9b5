//! Keeps the bridge's table in the kernel. A firewall's reload runs `nft flush ruleset`, which removes every table.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::forwarding;
use super::rules::TABLE;
use crate::error::blocking;
use crate::netfilter::{Events, Table};

/// The least time between two checks, so that a program that keeps removing the table cannot take a whole core.
const CHECK_PAUSE: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Firewall {
    /// The table last written. The lock is held while the kernel is changed, so that changes arrive in order.
    written: Arc<Mutex<Option<Table>>>,
    /// Runs only while there is a table, since the kernel reports every program's changes to it.
    watcher: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Firewall {
    /// `wanted` is called when it is this change's turn.
    pub async fn update(&self, wanted: impl FnOnce() -> Table) -> io::Result<()> {
        let mut watcher = self.watcher.lock().await;
        if watcher.is_none() {
            *watcher = Some(AbortOnDropHandle::new(task::spawn(watch(Events::subscribe()?, self.written.clone()))));
        }
        let mut written = self.written.clone().lock_owned().await;
        let table = wanted();
        blocking(move || {
            if written.as_ref() != Some(&table) || !table.is_in_kernel()? {
                table.write()?;
                *written = Some(table);
            }
            forwarding::route_localhost()
        })
        .await
    }

    pub async fn remove(&self) -> io::Result<()> {
        let mut watcher = self.watcher.lock().await;
        *watcher = None;
        *self.written.lock().await = None;
        blocking(|| Table::delete(TABLE)).await
    }
}

async fn watch(events: Events, written: Arc<Mutex<Option<Table>>>) {
    loop {
        if let Err(cause) = events.changed(TABLE).await {
            warn!("cannot read the changes to nftables: {cause}");
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        let mut pause = RETRY_PAUSE;
        while let Err(cause) = restore(&written).await {
            warn!("cannot put the nftables table inet {TABLE} back: {cause}");
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(RETRY_PAUSE * 60);
        }
        tokio::time::sleep(CHECK_PAUSE).await;
    }
}

async fn restore(written: &Arc<Mutex<Option<Table>>>) -> io::Result<()> {
    let written = written.clone().lock_owned().await;
    blocking(move || {
        if let Some(table) = &*written
            && !table.is_in_kernel()?
        {
            table.write()?;
            info!("another program removed or replaced the nftables table inet {TABLE}; it is back");
        }
        Ok(())
    })
    .await
}
