//! Where blobs come from, and a blob as one stream over as many connections as it takes.

use std::io::Read;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;

use crate::error::{Error, Result};
use crate::manifest::{Descriptor, check_document_size};

/// Attempts in a row that may bring no new byte.
const RETRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A registry that asks for a longer pause fails the pull, which the caller repeats later.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A registry, an archive or containerd.
#[async_trait::async_trait]
pub trait Source: Send + Sync {
    /// A manifest or an index. The caller verifies it.
    async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        document(self, descriptor).await
    }

    /// A blob from `offset` on, or from before it. The caller verifies it.
    async fn blob(&self, blob: &Descriptor, offset: u64) -> Result<Body>;

    /// The blob, if it is on this machine and so needs no copy to resume from.
    fn local(&self, _blob: &Descriptor) -> Option<Box<dyn Read + Send>> {
        None
    }
}

pub struct Body {
    /// Where in the blob the first chunk belongs.
    pub start: u64,
    pub chunks: BoxStream<'static, Result<Bytes>>,
}

#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Waits for the next attempt, or returns `error` if there is to be none.
    pub async fn wait(&mut self, error: Error) -> Result<()> {
        let asked = match error.root() {
            Error::Unavailable { retry_after, .. } if self.failures < RETRIES => retry_after.unwrap_or_default(),
            _ => return Err(error),
        };
        if asked > LONGEST_PAUSE {
            return Err(error);
        }
        let pause = asked.max((FIRST_PAUSE * (1 << self.failures)).mul_f32(1.0 + fastrand::f32() / 2.0));
        tracing::debug!(%error, ?pause, "trying again");
        self.failures += 1;
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

pub struct Download<'a, S: ?Sized> {
    source: &'a S,
    blob: &'a Descriptor,
    position: u64,
    body: Option<Body>,
}

impl<'a, S: Source + ?Sized> Download<'a, S> {
    pub fn new(source: &'a S, blob: &'a Descriptor, position: u64) -> Self {
        Self { source, blob, position, body: None }
    }

    /// The next bytes, up to the size that the descriptor states.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        // A connection that has brought data is replaced without a pause.
        let mut backoff = Backoff::default();
        let mut has_brought_data = self.body.is_some();
        while self.position < self.blob.size {
            match self.read().await {
                Ok(chunk) => return Ok(Some(chunk)),
                Err(Error::Unavailable { .. }) if std::mem::take(&mut has_brought_data) => {}
                Err(error) => backoff.wait(error).await?,
            }
        }
        // Reading the end lets the connection serve the next blob.
        if let Some(mut body) = self.body.take() {
            tokio::time::timeout(Duration::from_millis(100), body.chunks.next()).await.ok();
        }
        Ok(None)
    }

    async fn read(&mut self) -> Result<Bytes> {
        let mut body = match self.body.take() {
            Some(body) => body,
            None => self.source.blob(self.blob, self.position).await?,
        };
        loop {
            let Some(chunk) = body.chunks.next().await.transpose()? else {
                let cause =
                    format!("the data ends after {} bytes, and the manifest says {}", body.start, self.blob.size);
                return Err(Error::Unavailable { cause, retry_after: None });
            };
            // A server that ignores `Range` repeats what is here already.
            let repeated = (self.position - body.start).min(chunk.len() as u64) as usize;
            body.start += chunk.len() as u64;
            if body.start > self.blob.size {
                return Err(Error::Mismatch(format!(
                    "there are more than the {} bytes that the manifest says",
                    self.blob.size
                )));
            }
            if repeated < chunk.len() {
                self.position = body.start;
                self.body = Some(body);
                return Ok(chunk.slice(repeated..));
            }
        }
    }
}

/// A small blob, in memory.
pub async fn document<S: Source + ?Sized>(source: &S, descriptor: &Descriptor) -> Result<Vec<u8>> {
    check_document_size(descriptor.size)?;
    let mut download = Download::new(source, descriptor, 0);
    let mut data = Vec::new();
    while let Some(chunk) = download.next().await? {
        data.extend_from_slice(&chunk);
    }
    Ok(data)
}
