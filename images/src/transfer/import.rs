//! Importing OCI layouts and `docker save` archives.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::archive::Archive;
use super::ingest::IngestOptions;
use super::metadata::{Metadata, read_manifest};
use super::progress::Report;
use crate::digest::{Digest, ImageId};
use crate::error::{Error, Result, blocking};
use crate::limits;
use crate::manifest::{self, Config, Descriptor, Manifest, OCI_LAYER};
use crate::platform::Platform;
use crate::reference::Reference;
use crate::store::{Image, Store};

pub const CONTAINERD_NAME: &str = "io.containerd.image.name";
pub const OCI_NAME: &str = "org.opencontainers.image.ref.name";

/// An entry of Docker's manifest.json.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct DockerManifest {
    pub config: String,
    #[serde(default)]
    pub repo_tags: Vec<String>,
    #[serde(default)]
    pub layers: Vec<String>,
}

/// What an archive offers. Newer ones have both an OCI index and Docker's list.
struct Contents {
    archive: Archive,
    index: Option<Manifest>,
    saved: Vec<(Metadata, Vec<String>)>,
}

impl Store {
    /// Stores each image of an archive, which may be compressed with gzip or zstd.
    pub async fn import(&self, path: &Path, pin: bool, report: &Report) -> Result<Vec<Arc<Image>>> {
        let store = self.clone();
        let file = path.to_owned();
        let archive = blocking(move || Archive::open(&file, &store)).await?;
        let load = async {
            let Contents { archive, index, mut saved } = blocking(move || Contents::read(archive)).await?;
            if let Some(index) = index {
                saved = read_index(&archive, &index, &saved).await?;
            }
            let mut images: Vec<Arc<Image>> = Vec::new();
            for (metadata, names) in saved {
                let label = names.first().cloned().unwrap_or_else(|| ImageId::of(&metadata.config).to_string());
                let image =
                    self.ingest(&archive, metadata, IngestOptions { names, pin, preloaded: true, report }).await;
                let image = image.map_err(|error| error.about(label))?;
                images.retain(|earlier| earlier.id != image.id);
                images.push(image);
            }
            if images.is_empty() { Err(Error::Invalid("the archive holds no image".into())) } else { Ok(images) }
        };
        load.await.map_err(|error| error.about(path.display()))
    }
}

impl Contents {
    fn read(mut archive: Archive) -> Result<Self> {
        let optional = |name| match archive.document(name) {
            Err(Error::NotFound(_)) => Ok(None),
            read => read.map(Some).map_err(|error| error.about(name)),
        };
        let index = optional("index.json")?;
        let list = optional("manifest.json")?;
        if index.is_none() && list.is_none() {
            return Err(Error::Invalid("not an image archive: it has neither index.json nor manifest.json".into()));
        }
        let index = index.map(|data| Manifest::parse(&data).map_err(|error| error.about("index.json"))).transpose()?;
        let list: Vec<DockerManifest> =
            list.map(|data| manifest::parse("manifest.json", &data)).transpose()?.unwrap_or_default();
        let mut saved = Vec::new();
        let mut document_bytes = 0;
        for entry in list {
            let names = entry.repo_tags.iter().map(|tag| Ok(Reference::parse(tag)?.key())).collect::<Result<_>>()?;
            let mut metadata = Metadata { config: archive.document(&entry.config)?, ..Metadata::default() };
            count_documents(&mut document_bytes, &metadata)?;
            if index.is_none() {
                metadata.layers = place_layers(&mut archive, &entry, &metadata.config)?;
            }
            saved.push((metadata, names));
        }
        Ok(Self { archive, index, saved })
    }
}

/// A short list can name one large document many times.
fn count_documents(sum: &mut usize, metadata: &Metadata) -> Result<()> {
    *sum += metadata.document_bytes();
    if *sum <= limits::ARCHIVE_DOCUMENT_BYTES {
        return Ok(());
    }
    let limit = limits::ARCHIVE_DOCUMENT_BYTES >> 20;
    Err(Error::Invalid(format!("the documents of its images are larger than the limit of {limit} MiB")))
}

/// Docker's list names layers by path, and only the configuration has their digests.
fn place_layers(archive: &mut Archive, entry: &DockerManifest, config: &[u8]) -> Result<Vec<Descriptor>> {
    let stem = entry.config.rsplit(['/', ':']).next().unwrap_or_default().trim_end_matches(".json");
    if let Some(id) = Digest::parse(&format!("sha256:{stem}")) {
        id.verify(config).map_err(|error| error.about("image configuration"))?;
    }
    let (_, diff_ids) = Config::parse(config)?;
    if diff_ids.len() != entry.layers.len() || diff_ids.len() > limits::LAYERS {
        let listed = entry.layers.len();
        let configured = diff_ids.len();
        let limit = limits::LAYERS;
        return Err(Error::Invalid(format!(
            "manifest.json lists {listed} layers and the configuration {configured}; they must agree, and the limit is {limit}"
        )));
    }
    let mut layers = Vec::new();
    for (diff_id, name) in diff_ids.into_iter().zip(&entry.layers) {
        let member = archive.member(name)?;
        layers.push(Descriptor::new(OCI_LAYER, diff_id.clone(), member.size));
        archive.place(diff_id, member);
    }
    Ok(layers)
}

async fn read_index(
    archive: &Archive,
    index: &Manifest,
    saved: &[(Metadata, Vec<String>)],
) -> Result<Vec<(Metadata, Vec<String>)>> {
    let host = Platform::host();
    let rank = |entry: &Descriptor| entry.platform.as_ref().map_or(Some(0), |offer| host.rank(offer));
    let mut entries: Vec<_> = index.manifests.iter().filter(|entry| rank(entry).is_some()).collect();
    if entries.is_empty() && !index.manifests.is_empty() {
        index.entry_for(&host)?;
    }
    // Where several builds have one name, the best comes last and keeps it.
    entries.sort_by_key(|entry| std::cmp::Reverse(rank(entry)));
    let mut images = Vec::new();
    let mut document_bytes = 0;
    for entry in entries {
        let metadata = Metadata::read(archive, entry.digest.clone(), read_manifest(archive, entry).await?).await?;
        count_documents(&mut document_bytes, &metadata)?;
        // The OCI annotation is often a bare tag, which names no repository.
        let oci_name = entry.annotations.get(OCI_NAME).filter(|name| name.contains(['/', ':']));
        let tags = match entry.annotations.get(CONTAINERD_NAME).or(oci_name) {
            Some(name) => vec![name.clone()],
            None => saved
                .iter()
                .filter(|(other, _)| other.config == metadata.config)
                .flat_map(|(_, tags)| tags.clone())
                .collect(),
        };
        images.push((metadata, names_for(&tags, &entry.digest)?));
    }
    Ok(images)
}

/// Each name, and its repository with `digest`. A name of the form `sha256:…` is an ID, and is left out.
pub fn names_for(given: &[String], digest: &Digest) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for name in given.iter().filter(|name| Digest::parse(name).is_none()) {
        let name = Reference::parse(name)?;
        names.push(name.key());
        names.push(format!("{}@{digest}", name.name()));
    }
    names.dedup();
    Ok(names)
}
