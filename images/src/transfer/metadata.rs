//! The documents of one image, from the one that its name stands for down to its configuration.

use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::limits;
use crate::manifest::{Descriptor, Manifest, check_document_size};
use crate::platform::Platform;
use crate::source::{self, Source};
use crate::store::{Image, Store};

/// An image whose documents are known and verified.
#[derive(Default)]
pub struct Metadata {
    /// From the named document down to the manifest.
    pub manifests: Vec<Descriptor>,
    pub documents: Vec<(Digest, Vec<u8>)>,
    pub config: Vec<u8>,
    /// Bottom first.
    pub layers: Vec<Descriptor>,
}

impl Metadata {
    /// Follows indexes from the verified document `data` to this machine's manifest.
    pub async fn read(source: &dyn Source, mut digest: Digest, mut data: Vec<u8>) -> Result<Self> {
        let mut metadata = Self::default();
        for _ in 0..=limits::INDEX_DEPTH {
            let manifest = Manifest::parse(&data)?;
            metadata.manifests.push(Descriptor::new(manifest.media_type(), digest.clone(), data.len() as u64));
            metadata.documents.push((digest, data));
            if let Some(config) = &manifest.config {
                let fetch = async {
                    let data = source::document(source, config).await?;
                    config.digest.verify(&data).map(|()| data)
                };
                metadata.config = fetch.await.map_err(|error| error.about("image configuration"))?;
                return Ok(Self { layers: manifest.layers, ..metadata });
            }
            let entry = manifest.entry_for(&Platform::host())?;
            digest = entry.digest.clone();
            data = read_manifest(source, entry).await?;
        }
        Err(Error::Invalid(format!("indexes are nested deeper than the limit of {}", limits::INDEX_DEPTH)))
    }

    /// The documents that a stored image came with. It has no layers if it came without a manifest.
    pub fn stored(store: &Store, image: &Image) -> Result<Self> {
        let manifests = image.content.manifests.clone();
        let documents = manifests.iter().map(|entry| Ok((entry.digest.clone(), store.document(&entry.digest)?)));
        let documents = documents.collect::<Result<Vec<_>>>()?;
        let manifest = documents.last().map(|(_, data)| Manifest::parse(data)).transpose()?;
        let layers = manifest.map(|manifest| manifest.layers).unwrap_or_default();
        Ok(Self { manifests, documents, config: store.configuration(image)?, layers })
    }

    pub fn document_bytes(&self) -> usize {
        self.config.len() + self.documents.iter().map(|(_, data)| data.len()).sum::<usize>()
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
