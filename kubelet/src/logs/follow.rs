//! A log as a stream, which can follow its container until that ends.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coracle_base::id::ContainerId;
use coracle_base::task;
use coracle_proto::cri::{self, RuntimeService};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use inotify::{EventStream, Inotify, WatchMask};

use super::reader::{Options, Reader};

/// After the last output, the container's state is looked at soon, and then less and less often.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A rotation leaves the log without a live file for a moment.
const OPEN_ATTEMPTS: u32 = 5;

/// The container to follow.
pub struct Writer {
    pub runtime: Arc<dyn RuntimeService>,
    pub container_id: ContainerId,
}

impl Writer {
    async fn may_write(&self) -> bool {
        let request = cri::ContainerStatusRequest { container_id: self.container_id.to_string(), verbose: false };
        match self.runtime.container_status(request).await {
            Ok(answer) => answer
                .status
                .is_some_and(|status| status.finished_at == 0 && status.state() != cri::ContainerState::Exited),
            // The runtime may be restarting.
            Err(error) => error.code() == tonic::Code::Unavailable,
        }
    }
}

struct Follower {
    /// `None` once all has been read.
    reader: Option<Reader>,
    writer: Option<Writer>,
    following: bool,
    /// Without it, as when the host has no inotify instance left, the pauses alone pace the reading.
    changes: Option<EventStream<[u8; 512]>>,
}

/// The container's output from the log at `path`. With `follow`, the stream goes on until that container has ended.
pub async fn read(
    path: &Path,
    options: Options,
    follow: Option<Writer>,
) -> io::Result<BoxStream<'static, io::Result<Bytes>>> {
    let following = follow.is_some();
    let mut attempt = 0;
    let changes = following.then(|| watch(path).ok()).flatten();
    let reader = loop {
        attempt += 1;
        let path = path.to_owned();
        let options = options.clone();
        match task::spawn_blocking(move || Reader::open(&path, options, following)).await? {
            Err(error) if error.kind() == io::ErrorKind::NotFound && attempt < OPEN_ATTEMPTS => {
                tokio::time::sleep(FIRST_PAUSE * attempt).await;
            }
            opened => break opened?,
        }
    };
    let follower = Follower { reader: Some(reader), writer: follow, following, changes };
    let step = |mut follower: Follower| async { Ok(follower.next().await?.map(|output| (output.into(), follower))) };
    Ok(futures::stream::try_unfold(follower, step).boxed())
}

fn watch(path: &Path) -> io::Result<EventStream<[u8; 512]>> {
    let inotify = Inotify::init()?;
    inotify
        .watches()
        .add(path.parent().unwrap_or(path), WatchMask::MODIFY | WatchMask::CREATE | WatchMask::CLOSE_WRITE)?;
    inotify.into_event_stream([0; 512])
}

impl Follower {
    async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut pause = FIRST_PAUSE;
        while let Some(mut reader) = self.reader.take() {
            let advance = if self.following { Reader::next_across_files } else { Reader::next };
            let (output, mut reader) = task::spawn_blocking(move || (advance(&mut reader), reader)).await?;
            let output = match (output, &self.writer) {
                (Ok(Some(output)), _) => output,
                // The pod's folder is gone.
                (Err(error), _) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                (Err(error), _) => return Err(error),
                (Ok(None), Some(writer)) if !reader.reached_limit() => {
                    // The log is read once more after the container is seen to have ended.
                    if !writer.may_write().await {
                        self.writer = None;
                    } else {
                        pause =
                            if self.changed_within(pause).await { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
                    }
                    Vec::new()
                }
                (Ok(None), _) => return Ok(Some(reader.flush()).filter(|rest| !rest.is_empty())),
            };
            self.reader = Some(reader);
            if !output.is_empty() {
                return Ok(Some(output));
            }
        }
        Ok(None)
    }

    async fn changed_within(&mut self, pause: Duration) -> bool {
        let Some(changes) = &mut self.changes else {
            tokio::time::sleep(pause).await;
            return false;
        };
        match tokio::time::timeout(pause, changes.next()).await {
            Ok(Some(Ok(_))) => while let Some(Some(Ok(_))) = changes.next().now_or_never() {},
            Ok(_) => self.changes = None,
            Err(_) => return false,
        }
        true
    }
}
