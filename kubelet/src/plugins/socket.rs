//! What the plugin protocols share: sockets, deadlines and folder watches.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use coracle_proto::{Code, Status};
use futures::{FutureExt, StreamExt};
use inotify::{EventStream, Inotify, WatchMask};
use tokio::net::UnixListener;

/// Listens at `path`, for root alone, in place of whatever an earlier run left there.
pub fn listen(path: &Path) -> Result<UnixListener> {
    let listen = || {
        DirBuilder::new().recursive(true).mode(0o750).create(path.parent().unwrap_or(path))?;
        // A pod that mounted the socket's path while it was missing has made a folder of it. What stays fails the bind.
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
    };
    listen().with_context(|| format!("listen on {}", path.display()))
}

/// An error that a plugin, or the connection to it, gave.
#[derive(Debug, thiserror::Error)]
#[error("{call}: rpc error: code = {code:?} desc = {message}")]
pub struct RpcError {
    call: String,
    code: Code,
    message: String,
    /// The connection broke, and the code is not the plugin's.
    is_from_transport: bool,
}

impl RpcError {
    fn new(call: &str, status: &Status) -> Self {
        let is_from_transport = std::error::Error::source(status).is_some();
        Self { call: call.to_owned(), code: status.code(), message: status.message().to_owned(), is_from_transport }
    }

    /// Whether the plugin has refused the call and is done with it. After any other error it may still be at work.
    pub fn is_final(&self) -> bool {
        let unfinished =
            [Code::Cancelled, Code::DeadlineExceeded, Code::Unavailable, Code::ResourceExhausted, Code::Aborted];
        !self.is_from_transport && !unfinished.contains(&self.code)
    }
}

/// Awaits a plugin's answer. An error names the call.
pub async fn call<T>(name: &str, timeout: Duration, answer: impl Future<Output = Result<T, Status>>) -> Result<T> {
    let answer = tokio::time::timeout(timeout, answer).await;
    let answer = answer.map_err(|_| anyhow!("{name}: the plugin gave no answer in {timeout:?}"))?;
    answer.map_err(|status| RpcError::new(name, &status).into())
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
