//! Stores one image from a source.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{FutureExt, StreamExt, TryStreamExt};

use super::layer_job::{BUSY_LAYER_PAUSE, LayerJob};
use super::metadata::Metadata;
use super::progress::{ProgressCounter, Report};
use crate::digest::{Digest, ImageId};
use crate::error::{At, Error, Result, blocking};
use crate::layer;
use crate::manifest::{Config, Descriptor, OCI_CONFIG, OCI_LAYER};
use crate::source::Source;
use crate::store::{Claim, Content, Image, Store};

const PARALLEL_LAYERS: usize = 3;
/// The tar stream of a layer that changes nothing.
const EMPTY_LAYER: [u8; 1024] = [0; 1024];

/// How an image is to be stored.
pub struct IngestOptions<'a> {
    /// Tags and repository digests.
    pub names: Vec<String>,
    pub pin: bool,
    /// The operator brings it, and no pod.
    pub preloaded: bool,
    pub report: &'a Report,
}

/// The digest of a layer's tar stream, and the blob that holds it.
type Layer = (Digest, Descriptor);

impl Store {
    pub(super) async fn ingest(
        &self,
        source: &dyn Source,
        metadata: Metadata,
        options: IngestOptions<'_>,
    ) -> Result<Arc<Image>> {
        let Metadata { manifests, mut documents, config: config_data, layers } = metadata;
        let (config, diff_ids) = Config::parse(&config_data)?;
        if diff_ids.len() != layers.len() {
            let cause = format!("the manifest lists {} layers, and the configuration {}", layers.len(), diff_ids.len());
            return Err(Error::Invalid(cause));
        }
        let config_descriptor = Descriptor::of(OCI_CONFIG, &config_data);
        let id = ImageId::of(&config_data);
        documents.push((id.digest().clone(), config_data));
        let size = config_descriptor.size + layers.iter().map(|layer| layer.size).sum::<u64>();

        // Overlayfs takes a folder only once, and of a repeated layer only the topmost use has any effect.
        let mut seen = HashSet::new();
        let mut layers: Vec<Layer> =
            diff_ids.into_iter().zip(layers).rev().filter(|(diff_id, _)| seen.insert(diff_id.clone())).collect();
        let diff_ids: Vec<_> = layers.iter().map(|(diff_id, _)| diff_id.clone()).collect();
        let claimed: Vec<_> = diff_ids.iter().chain(documents.iter().map(|(digest, _)| digest)).cloned().collect();
        let store = self.clone();
        let claimant = id.clone();
        let (claim, missing) = blocking(move || {
            let claim = Arc::new(store.claim(&claimant, &claimed)?);
            layers.retain(|(diff_id, _)| store.layer(diff_id).is_none());
            // The largest layer takes the longest, so it starts first.
            layers.sort_by_key(|(_, blob)| std::cmp::Reverse(blob.size));
            Ok((claim, layers))
        })
        .await?;

        let label = options.names.first().map_or(id.as_str(), String::as_str);
        let progress =
            Arc::new(ProgressCounter::new(label, missing.iter().map(|(_, blob)| blob.size).sum(), options.report));
        if let Err(error) = self.fetch_layers(source, &missing, &claim, &progress).await {
            return Err(self.give_up_if_full(error, claim, &progress).await);
        }

        let store = self.clone();
        let IngestOptions { names, pin, preloaded, .. } = options;
        blocking(move || {
            let stack = store.stack(diff_ids, &claim)?;
            let content = Content { manifests, config: config_descriptor, stack, kept: pin };
            let image = Image { id, tags: vec![], digests: vec![], size, pinned: pin, preloaded, config, content };
            store.commit(image, &names, &documents, &claim)
        })
        .await
    }

    async fn fetch_layers(
        &self,
        source: &dyn Source,
        missing: &[Layer],
        claim: &Arc<Claim>,
        progress: &Arc<ProgressCounter>,
    ) -> Result<()> {
        if let Some((_, largest)) = missing.first() {
            // A layer is no smaller unpacked, and its download stays until it is whole.
            let download = if source.local(largest).is_some() { 0 } else { largest.size };
            let least = missing.iter().map(|(_, blob)| blob.size).sum::<u64>().max(largest.size + download);
            let store = self.clone();
            let diff_ids: Vec<_> = missing.iter().map(|(diff_id, _)| diff_id.clone()).collect();
            blocking(move || store.make_room(least, &diff_ids)).await?;
        }
        let mut jobs = Vec::new();
        for (diff_id, blob) in missing {
            let job = LayerJob { store: self, source, blob, diff_id, claim, progress };
            jobs.push(
                async move { job.run().await.map_err(|error| error.about(format!("layer {}", blob.digest))) }.boxed(),
            );
        }
        futures::stream::iter(jobs).buffer_unordered(PARALLEL_LAYERS).boxed().try_collect().await
    }

    /// What a failed transfer has fetched stays for the next attempt, unless it failed for lack of room.
    async fn give_up_if_full(&self, error: Error, claim: Arc<Claim>, progress: &ProgressCounter) -> Error {
        let shortfall = match error.root() {
            Error::NoSpace { shortfall, .. } => *shortfall,
            Error::File { cause, .. } if cause.kind() == std::io::ErrorKind::StorageFull => {
                progress.bytes_left().max(1)
            }
            _ => return error,
        };
        // A thread that still unpacks has a share of the claim, and ends at its next read or write.
        while Arc::strong_count(&claim) > 1 {
            tokio::time::sleep(BUSY_LAYER_PAUSE).await;
        }
        let store = self.clone();
        let discard = move || {
            drop(claim);
            store.discard_unfinished()
        };
        if let Err(error) = blocking(discard).await {
            tracing::warn!(%error, "cannot remove the layers of an image that does not fit");
        }
        Error::NoSpace { cause: error.to_string(), shortfall }
    }

    /// The layers to mount, given the image's own, top first.
    fn stack(&self, mut diff_ids: Vec<Digest>, claim: &Arc<Claim>) -> Result<Vec<Digest>> {
        let layers = diff_ids.iter().map(|diff_id| self.whole_layer(diff_id)).collect::<Result<Vec<_>>>()?;
        let parents = layer::inherit::parents_layer(&layers).at(&self.options().root)?;
        let Some(tar) = parents.or_else(|| layers.is_empty().then(|| EMPTY_LAYER.to_vec())) else {
            return Ok(diff_ids);
        };
        let blob = Descriptor::of(OCI_LAYER, &tar);
        self.extend_claim(claim, &blob.digest)?;
        while self.layer(&blob.digest).is_none() {
            match self.lock_layer(&blob.digest, claim)? {
                Some(_) if self.layer(&blob.digest).is_some() => {}
                Some(work) => work.build(0, |folder| layer::unpack(&tar[..], &blob, &blob.digest, folder))?,
                None => std::thread::sleep(BUSY_LAYER_PAUSE),
            }
        }
        diff_ids.retain(|diff_id| *diff_id != blob.digest);
        diff_ids.insert(0, blob.digest);
        Ok(diff_ids)
    }
}
