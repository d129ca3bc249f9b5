//! Stores one image from a source.

use std::collections::HashSet;
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt};

use super::download::{self, Download};
use super::{Progress, Report, Source, spool};
use crate::digest::Digest;
use crate::error::{At, Error, Result, blocking};
use crate::manifest::{Config, Descriptor, Manifest, OCI_LAYER, check_document_size};
use crate::platform::Platform;
use crate::store::{Claim, Content, Image, Store, Workbench};
use crate::{layer, limits};

const PARALLEL_LAYERS: usize = 3;
/// Another process cannot be waited for without giving up a thread that nothing could cancel.
const BUSY_LAYER_PAUSE: Duration = Duration::from_millis(20);
/// The tar stream of a layer that changes nothing.
const EMPTY_LAYER: [u8; 1024] = [0; 1024];

/// An image whose documents are known and verified.
#[derive(Default)]
pub struct Outline {
    /// From the named document down to the manifest.
    pub manifests: Vec<Descriptor>,
    pub documents: Vec<(Digest, Vec<u8>)>,
    pub config: Vec<u8>,
    /// Bottom first.
    pub layers: Vec<Descriptor>,
}

impl Outline {
    /// Follows indexes from the verified document `data` to this machine's manifest.
    pub async fn read(source: &dyn Source, mut digest: Digest, mut data: Vec<u8>) -> Result<Self> {
        let mut outline = Self::default();
        for _ in 0..=limits::INDEX_DEPTH {
            let manifest = Manifest::parse(&data)?;
            outline.manifests.push(Descriptor::new(manifest.media_type(), digest.clone(), data.len() as u64));
            outline.documents.push((digest, data));
            if let Some(config) = &manifest.config {
                let fetch = async {
                    let data = download::document(source, config).await?;
                    config.digest.verify(&data).map(|()| data)
                };
                outline.config = fetch.await.map_err(|error| error.about("image configuration"))?;
                return Ok(Self { layers: manifest.layers, ..outline });
            }
            let entry = manifest.entry_for(&Platform::host())?;
            (digest, data) = (entry.digest.clone(), read_manifest(source, entry).await?);
        }
        Err(Error::Invalid(format!("indexes are nested deeper than the limit of {}", limits::INDEX_DEPTH)))
    }
}

pub async fn read_manifest(source: &dyn Source, entry: &Descriptor) -> Result<Vec<u8>> {
    let fetch = async {
        check_document_size(entry.size)?;
        let data = source.manifest(entry).await?;
        entry.digest.verify(&data).map(|()| data)
    };
    fetch.await.map_err(|error| error.about(format!("manifest {}", entry.digest)))
}

/// Adds up the progress of an image's layers.
pub struct Meter {
    name: String,
    done: AtomicU64,
    total: u64,
    report: Report,
}

impl Meter {
    pub fn new(name: &str, total: u64, report: &Report) -> Self {
        report(name, Progress { done: 0, total });
        Self { name: name.to_owned(), done: AtomicU64::new(0), total, report: report.clone() }
    }

    pub fn advance(&self, bytes: u64) {
        let done = (self.done.fetch_add(bytes, Ordering::Relaxed) + bytes).min(self.total);
        (self.report)(&self.name, Progress { done, total: self.total });
    }
}

struct Metered<R>(R, Arc<Meter>);

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.advance(*count as u64))
    }
}

/// How an image is to be stored.
pub struct Intake<'a> {
    /// Tags and repository digests.
    pub names: Vec<String>,
    pub pin: bool,
    pub report: &'a Report,
}

impl Store {
    pub(super) async fn ingest(&self, source: &dyn Source, outline: Outline, intake: Intake<'_>) -> Result<Arc<Image>> {
        let Outline { manifests, mut documents, config: config_data, layers } = outline;
        let (config, diff_ids) = Config::parse(&config_data)?;
        if diff_ids.len() != layers.len() {
            let listed = layers.len();
            let configured = diff_ids.len();
            return Err(Error::Invalid(format!(
                "the manifest lists {listed} layers, and the configuration {configured}"
            )));
        }
        let config_descriptor = Descriptor::of(crate::manifest::OCI_CONFIG, &config_data);
        let id = config_descriptor.digest.clone();
        documents.push((id.clone(), config_data));
        let size = config_descriptor.size + layers.iter().map(|layer| layer.size).sum::<u64>();

        // Overlayfs takes a folder only once, and of a repeated layer only the topmost use has any effect.
        let mut seen = HashSet::new();
        let stack: Vec<_> =
            diff_ids.into_iter().zip(layers).rev().filter(|(diff_id, _)| seen.insert(diff_id.clone())).collect();
        let diff_ids: Vec<_> = stack.iter().map(|(diff_id, _)| diff_id.clone()).collect();
        let claimed: Vec<_> = diff_ids.iter().chain(documents.iter().map(|(digest, _)| digest)).cloned().collect();
        let store = self.clone();
        let claimant = id.clone();
        let (claim, mut missing) = blocking(move || {
            let claim = Arc::new(store.claim(&claimant, &claimed)?);
            Ok((claim, stack.into_iter().filter(|(diff_id, _)| store.layer(diff_id).is_none()).collect::<Vec<_>>()))
        })
        .await?;

        // The largest layer takes the longest, so it starts first.
        missing.sort_by_key(|(_, blob)| std::cmp::Reverse(blob.size));
        let label = intake.names.first().map_or(id.as_str(), String::as_str);
        let meter = Arc::new(Meter::new(label, missing.iter().map(|(_, blob)| blob.size).sum(), intake.report));
        let mut jobs = Vec::new();
        for (diff_id, blob) in &missing {
            let job = LayerJob { store: self, source, blob, diff_id, claim: &claim, meter: &meter };
            jobs.push(
                async move { job.run().await.map_err(|error| error.about(format!("layer {}", blob.digest))) }.boxed(),
            );
        }
        futures::stream::iter(jobs).buffer_unordered(PARALLEL_LAYERS).boxed().try_collect::<()>().await?;

        let store = self.clone();
        let names = intake.names;
        let kept = intake.pin;
        blocking(move || {
            let content = Content { manifests, config: config_descriptor, stack: store.stack(diff_ids, &claim)?, kept };
            let image =
                Image { id: id.to_string(), tags: vec![], digests: vec![], size, pinned: kept, config, content };
            store.commit(image, &names, &documents, &claim)
        })
        .await
    }

    /// The layers to mount, given the image's own, top first.
    fn stack(&self, mut diff_ids: Vec<Digest>, claim: &Claim) -> Result<Vec<Digest>> {
        let mut layers = diff_ids.iter().map(|diff_id| self.whole_layer(diff_id)).collect::<Result<Vec<_>>>()?;
        if let Some(last) = layers.iter().position(|(_, summary)| summary.hides_lower) {
            layers.truncate(last + 1);
            diff_ids.truncate(last + 1);
        }
        let mending = layer::inherit::mending_layer(&layers).at(&self.options().root)?;
        let Some(tar) = mending.or_else(|| layers.is_empty().then(|| EMPTY_LAYER.to_vec())) else {
            return Ok(diff_ids);
        };
        let blob = Descriptor::of(OCI_LAYER, &tar);
        self.extend_claim(claim, &blob.digest)?;
        while self.layer(&blob.digest).is_none() {
            match self.workbench(&blob.digest, claim)? {
                Some(_) if self.layer(&blob.digest).is_some() => {}
                Some(bench) => bench.build(0, |folder| layer::unpack(&tar[..], &blob, &blob.digest, folder))?,
                None => std::thread::sleep(BUSY_LAYER_PAUSE),
            }
        }
        diff_ids.retain(|diff_id| *diff_id != blob.digest);
        diff_ids.insert(0, blob.digest);
        Ok(diff_ids)
    }
}

struct LayerJob<'a> {
    store: &'a Store,
    source: &'a dyn Source,
    blob: &'a Descriptor,
    diff_id: &'a Digest,
    claim: &'a Arc<Claim>,
    meter: &'a Arc<Meter>,
}

impl LayerJob<'_> {
    async fn run(self) -> Result<()> {
        let Some(bench) = self.take_turn().await? else {
            self.meter.advance(self.blob.size);
            return Ok(());
        };
        if let Some(packed) = self.source.local(self.blob) {
            let packed = Metered(packed, self.meter.clone());
            let blob = self.blob.clone();
            let diff_id = self.diff_id.clone();
            return blocking(move || bench.build(0, |folder| layer::unpack(packed, &blob, &diff_id, folder))).await;
        }
        let bench = Arc::new(bench);
        let resumed = tokio::fs::try_exists(bench.download_path(&self.blob.digest)).await.unwrap_or(false);
        match self.download_and_unpack(&bench).await {
            // A power cut can leave holes in what was downloaded before it.
            Err(Error::Mismatch(_) | Error::Invalid(_)) if resumed => self.download_and_unpack(&bench).await,
            outcome => outcome,
        }
    }

    /// `None` if someone else has unpacked the layer meanwhile.
    async fn take_turn(&self) -> Result<Option<Workbench>> {
        loop {
            let store = self.store.clone();
            let diff_id = self.diff_id.clone();
            let claim = self.claim.clone();
            match blocking(move || Ok((store.workbench(&diff_id, &claim)?, store.layer(&diff_id).is_some()))).await? {
                (_, true) => return Ok(None),
                (None, false) => tokio::time::sleep(BUSY_LAYER_PAUSE).await,
                (bench, false) => return Ok(bench),
            }
        }
    }

    async fn download_and_unpack(&self, bench: &Arc<Workbench>) -> Result<()> {
        let path = bench.download_path(&self.blob.digest);
        let size = self.blob.size;
        let (writer, reader) = blocking(move || spool::open(&path, size)).await?;
        self.meter.advance(writer.length());
        let download = async {
            let mut download = Download::new(self.source, self.blob, writer.length());
            while let Some(chunk) = download.next().await? {
                self.meter.advance(chunk.len() as u64);
                writer.append(chunk).await?;
            }
            Ok(())
        };
        let bench = bench.clone();
        let blob = self.blob.clone();
        let diff_id = self.diff_id.clone();
        let unpack = blocking(move || {
            let abandoned = reader.abandoned();
            let built = bench.build(blob.size, |folder| layer::unpack(reader, &blob, &diff_id, folder));
            if built.is_err() && !abandoned() {
                std::fs::remove_file(bench.download_path(&blob.digest)).ok();
            }
            built
        });
        futures::future::try_join(download, unpack).await.map(drop)
    }
}
