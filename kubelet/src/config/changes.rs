//! Notices that a configuration file or its drop-ins have changed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use futures::{FutureExt, StreamExt};
use inotify::{EventStream, Inotify, WatchMask};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::warn;

use super::document;

/// Editors write a file in several steps.
const SETTLE: Duration = Duration::from_millis(100);

/// Wakes on SIGHUP, and when a configuration file may have changed.
pub struct Changes {
    file: Option<PathBuf>,
    folder: Option<PathBuf>,
    hangup: Signal,
    events: Option<EventStream<Vec<u8>>>,
    seen: Vec<(PathBuf, Option<Vec<u8>>)>,
}

impl Changes {
    pub fn new(file: Option<PathBuf>, folder: Option<PathBuf>) -> Result<Self> {
        let absolute = |path: Option<PathBuf>| path.map(std::path::absolute).transpose();
        let events = Inotify::init().and_then(|inotify| inotify.into_event_stream(vec![0; 1024]));
        let mut changes = Self {
            file: absolute(file)?,
            folder: absolute(folder)?,
            hangup: signal(SignalKind::hangup())?,
            events: events.inspect_err(|cause| warn!("cannot watch the configuration, so it is polled: {cause}")).ok(),
            seen: Vec::new(),
        };
        changes.seen = changes.look();
        Ok(changes)
    }

    /// Watches the folders that hold the files, or their nearest parents, and returns a digest of each file.
    fn look(&self) -> Vec<(PathBuf, Option<Vec<u8>>)> {
        let mut paths: Vec<_> = self.file.iter().chain(&self.folder).cloned().collect();
        paths.extend(self.file.iter().flat_map(|file| file.canonicalize()));
        paths.extend(self.folder.iter().flat_map(|folder| document::walk(folder, 0)).flatten());
        let mask = WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::CREATE | WatchMask::DELETE;
        for path in &paths {
            if let (Some(events), Some(folder)) = (&self.events, path.ancestors().find(|path| path.is_dir())) {
                let _ = events.watches().add(folder, mask);
            }
        }
        let digest = |path: &Path| {
            path.metadata().ok().filter(|file| file.is_file() && file.len() < 1 << 24)?;
            Some(ring::digest::digest(&ring::digest::SHA256, &std::fs::read(path).ok()?).as_ref().to_vec())
        };
        paths.into_iter().map(|path| (path.clone(), digest(&path))).collect()
    }

    pub async fn next(&mut self) {
        loop {
            let event = async {
                match &mut self.events {
                    Some(events) => drop(events.next().await),
                    None => tokio::time::sleep(Duration::from_secs(10)).await,
                }
            };
            let hangup = tokio::select! {
                _ = self.hangup.recv() => true,
                () = event => false,
            };
            tokio::time::sleep(SETTLE).await;
            while self.events.as_mut().and_then(|events| events.next().now_or_never()).is_some() {}
            let now = self.look();
            if std::mem::replace(&mut self.seen, now) != self.seen || hangup {
                return;
            }
        }
    }
}
