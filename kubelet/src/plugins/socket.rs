//! What the plugin protocols share: sockets, deadlines and folder watches.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use coracle_proto::Status;
use futures::{FutureExt, StreamExt};
use inotify::{EventStream, Inotify, WatchMask};
use tokio::net::UnixListener;

/// Listens at `path`, for root alone, in place of whatever an earlier run left there.
pub fn listen(path: &Path) -> Result<UnixListener> {
    let listen = || {
        DirBuilder::new().recursive(true).mode(0o750).create(path.parent().unwrap_or(path))?;
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
    };
    listen().with_context(|| format!("listen on {}", path.display()))
}

/// Awaits a plugin's answer. An error names the call.
pub async fn call<T>(name: &str, timeout: Duration, answer: impl Future<Output = Result<T, Status>>) -> Result<T> {
    let answer = tokio::time::timeout(timeout, answer).await;
    let answer = answer.map_err(|_| anyhow!("{name}: the plugin gave no answer in {timeout:?}"))?;
    answer.map_err(|status| anyhow!("{name}: rpc error: code = {:?} desc = {}", status.code(), status.message()))
}

/// Tells when names come and go in some folders.
pub struct FolderWatch(EventStream<[u8; 512]>);

impl FolderWatch {
    pub fn new() -> Result<Self> {
        Ok(Self(Inotify::init().and_then(|inotify| inotify.into_event_stream([0; 512])).context("start inotify")?))
    }

    pub fn add(&self, folder: &Path) -> std::io::Result<()> {
        let mask = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::DELETE_SELF;
        self.0.watches().add(folder, mask).map(drop)
    }

    /// Returns once for a burst of changes.
    pub async fn changed(&mut self) {
        if !matches!(self.0.next().await, Some(Ok(_))) {
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
        while let Some(Some(Ok(_))) = self.0.next().now_or_never() {}
    }
}
