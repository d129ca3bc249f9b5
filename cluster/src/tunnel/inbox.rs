//! What has come through a tunnel for one stream, and waits for its reader.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{mpsc, watch};

/// A stream may always have this much waiting. Above it, a server that can be is asked to pause.
pub const FAIR_SHARE: usize = 64 << 10;
/// More than TCP has in flight when a pause is asked for.
const STREAM_LIMIT: usize = 8 << 20;
const NODE_LIMIT: usize = 16 << 20;
/// A full stream holds up its tunnel until it has taken so much, which it must do within `PROGRESS_TIMEOUT`.
const PROGRESS: usize = 1 << 20;
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(2);
/// What a chunk costs beside its bytes, so that a flood of tiny ones is bounded too.
const OVERHEAD: usize = 96;

static NODE_TOTAL: AtomicUsize = AtomicUsize::new(0);

/// Counts as waiting until it is dropped.
pub struct Chunk {
    pub bytes: Vec<u8>,
    waiting: Arc<watch::Sender<usize>>,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let cost = self.bytes.len() + OVERHEAD;
        NODE_TOTAL.fetch_sub(cost, Ordering::Relaxed);
        self.waiting.send_modify(|waiting| *waiting -= cost);
    }
}

/// The stream has reached its limit, and its reader hardly moves.
pub struct Stalled;

pub struct Inbox {
    chunks: mpsc::UnboundedSender<Chunk>,
    waiting: Arc<watch::Sender<usize>>,
}

impl Inbox {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Chunk>) {
        let (chunks, received) = mpsc::unbounded_channel();
        (Self { chunks, waiting: Arc::default() }, received)
    }

    pub fn waiting(&self) -> usize {
        *self.waiting.borrow()
    }

    pub async fn push(&self, bytes: Vec<u8>) -> Result<(), Stalled> {
        let waiting = self.waiting();
        if waiting > STREAM_LIMIT || (waiting > FAIR_SHARE && NODE_TOTAL.load(Ordering::Relaxed) > NODE_LIMIT) {
            let goal = waiting.saturating_sub(PROGRESS);
            let mut changes = self.waiting.subscribe();
            let progress = changes.wait_for(|waiting| *waiting <= goal);
            tokio::time::timeout(PROGRESS_TIMEOUT, progress).await.map(drop).map_err(|_| Stalled)?;
        }
        let cost = bytes.len() + OVERHEAD;
        NODE_TOTAL.fetch_add(cost, Ordering::Relaxed);
        self.waiting.send_modify(|waiting| *waiting += cost);
        // A stream that has just ended has told the server so.
        let _ = self.chunks.send(Chunk { bytes, waiting: self.waiting.clone() });
        Ok(())
    }
}
