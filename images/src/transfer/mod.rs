//! Whole images, on their way into or out of the store.
//!
//! A registry, an archive and containerd are each a [`Source`], and `ingest` stores an image from any of them.

mod archive;
mod containerd;
mod download;
mod export;
mod folder;
mod import;
mod ingest;
mod pull;
mod spool;
#[cfg(test)]
mod tests;

use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::BoxStream;

use crate::error::Result;
use crate::manifest::Descriptor;
pub(crate) use download::Backoff;
pub use export::Exported;

/// How far the layers of one image have come, in packed bytes. Layers that the store has already are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

/// Is told of progress, with the name of the image. It is called often and from any thread.
pub type Report = Arc<dyn Fn(&str, Progress) + Send + Sync>;

#[async_trait::async_trait]
pub(crate) trait Source: Send + Sync {
    /// A manifest or an index. The caller verifies it.
    async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        download::document(self, descriptor).await
    }

    /// A blob from `offset` on, or from before it. The caller verifies it.
    async fn blob(&self, blob: &Descriptor, offset: u64) -> Result<Body>;

    /// The blob, if it is on this machine and so needs no copy to resume from.
    fn local(&self, _blob: &Descriptor) -> Option<Box<dyn Read + Send>> {
        None
    }
}

pub(crate) struct Body {
    /// Where in the blob the first chunk belongs.
    pub start: u64,
    pub chunks: BoxStream<'static, Result<Bytes>>,
}
