//! Gets one layer into the store: it is unpacked while it arrives.

use std::sync::Arc;
use std::time::Duration;

use super::progress::{CountingReader, ProgressCounter};
use super::spool;
use crate::digest::Digest;
use crate::error::{Error, Result, blocking};
use crate::layer;
use crate::manifest::Descriptor;
use crate::source::{Download, Source};
use crate::store::{Claim, LayerWork, Store};

/// Another process cannot be waited for without giving up a thread that nothing could cancel.
pub const BUSY_LAYER_PAUSE: Duration = Duration::from_millis(20);

pub struct LayerJob<'a> {
    pub store: &'a Store,
    pub source: &'a dyn Source,
    pub blob: &'a Descriptor,
    pub diff_id: &'a Digest,
    pub claim: &'a Arc<Claim>,
    pub progress: &'a Arc<ProgressCounter>,
}

impl LayerJob<'_> {
    pub async fn run(self) -> Result<()> {
        let Some(work) = self.wait_for_lock().await? else {
            self.progress.advance(self.blob.size);
            return Ok(());
        };
        if let Some(packed) = self.source.local(self.blob) {
            let packed = CountingReader(packed, self.progress.clone());
            let blob = self.blob.clone();
            let diff_id = self.diff_id.clone();
            return blocking(move || work.build(0, |folder| layer::unpack(packed, &blob, &diff_id, folder))).await;
        }
        let work = Arc::new(work);
        let resumed = tokio::fs::try_exists(work.download_path(&self.blob.digest)).await.unwrap_or(false);
        match self.download_and_unpack(&work).await {
            // A power cut can leave holes in what was downloaded before it.
            Err(Error::Mismatch(_) | Error::Invalid(_)) if resumed => self.download_and_unpack(&work).await,
            outcome => outcome,
        }
    }

    /// `None` if someone else has unpacked the layer meanwhile.
    async fn wait_for_lock(&self) -> Result<Option<LayerWork>> {
        loop {
            let store = self.store.clone();
            let diff_id = self.diff_id.clone();
            let claim = self.claim.clone();
            match blocking(move || Ok((store.lock_layer(&diff_id, &claim)?, store.layer(&diff_id).is_some()))).await? {
                (_, true) => return Ok(None),
                (None, false) => tokio::time::sleep(BUSY_LAYER_PAUSE).await,
                (work, false) => return Ok(work),
            }
        }
    }

    async fn download_and_unpack(&self, work: &Arc<LayerWork>) -> Result<()> {
        let path = work.download_path(&self.blob.digest);
        let size = self.blob.size;
        let (writer, reader) = blocking(move || spool::open(&path, size)).await?;
        self.progress.advance(writer.length());
        let download = async {
            let mut download = Download::new(self.source, self.blob, writer.length());
            while let Some(chunk) = download.next().await? {
                self.progress.advance(chunk.len() as u64);
                writer.append(chunk).await?;
            }
            Ok(())
        };
        let work = work.clone();
        let blob = self.blob.clone();
        let diff_id = self.diff_id.clone();
        let unpack = blocking(move || {
            let abandoned = reader.abandoned();
            let built = work.build(blob.size, |folder| layer::unpack(reader, &blob, &diff_id, folder));
            if built.is_err() && !abandoned() {
                std::fs::remove_file(work.download_path(&blob.digest)).ok();
            }
            built
        });
        futures::future::try_join(download, unpack).await.map(drop)
    }
}
