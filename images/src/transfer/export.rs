//! Exporting images as one archive, which is both an OCI layout and what `docker load` reads.
//!
//! The store keeps layers only unpacked. So they are fetched again, or else packed anew, which changes the digests.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::sync::Arc;

use serde_json::{Value, json};

use super::import::{CONTAINERD_NAME, DockerManifest, OCI_NAME};
use super::metadata::Metadata;
use super::progress::{ProgressCounter, Report};
use crate::digest::{Digest, Hashing, ImageId};
use crate::error::{At, Error, Result, blocking};
use crate::layer;
use crate::manifest::{self, Descriptor, OCI_CONFIG, OCI_INDEX, OCI_LAYER, OCI_MANIFEST};
use crate::reference::Reference;
use crate::registry::{Login, Repository};
use crate::source::Download;
use crate::store::{Image, Store};

/// How an image got into the archive.
#[derive(Debug)]
pub enum Exported {
    /// With its original layers, and so its original digests.
    Fetched,
    /// With the same files under new digests.
    Repacked { why: String, new_id: ImageId },
}

/// Gives the login for a name. One image may have names in several registries.
type Logins = dyn Fn(&Reference) -> Result<Login> + Sync;

struct Output {
    tar: tar::Builder<BufWriter<File>>,
    written: HashSet<Digest>,
}

impl Store {
    /// Writes `images` to `output`. With `logins`, each is first looked for in the registries that it came from.
    pub async fn export(
        &self,
        images: &[Arc<Image>],
        logins: Option<&Logins>,
        output: File,
        report: &Report,
    ) -> Result<Vec<Exported>> {
        let mut output = Output { tar: tar::Builder::new(BufWriter::new(output)), written: HashSet::new() };
        let mut index = Vec::new();
        let mut saved = Vec::new();
        let mut outcomes = Vec::new();
        for image in images {
            let fetched = match logins {
                Some(logins) => self.fetch_again(image, logins, report).await,
                None => Err(Error::Invalid("no registry was asked".into())),
            };
            let store = self.clone();
            let stored = image.clone();
            let report = report.clone();
            let metadata;
            let why;
            (output, metadata, why) = blocking(move || {
                let ((metadata, files), why) = match fetched {
                    Ok(fetched) => (fetched, None),
                    Err(error) => (store.repack(&stored, &report)?, Some(error.to_string())),
                };
                output.add_image(&metadata, files).map_err(unwritable)?;
                Ok((output, metadata, why))
            })
            .await?;
            let id = ImageId::of(&metadata.config);
            let layers = metadata.layers.iter().map(|layer| blob_path(&layer.digest)).collect();
            saved.push(DockerManifest { config: blob_path(id.digest()), repo_tags: image.tags.clone(), layers });
            let names = if image.tags.is_empty() && why.is_none() { &image.digests } else { &image.tags };
            index.extend(metadata.manifests.iter().take(1).flat_map(|top| index_entries(top, names)));
            outcomes.push(why.map_or(Exported::Fetched, |why| Exported::Repacked { why, new_id: id }));
        }
        let listings = [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", json!({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": index})),
            ("manifest.json", json!(saved)),
        ];
        blocking(move || output.finish(&listings).map_err(unwritable)).await?;
        Ok(outcomes)
    }

    async fn fetch_again(&self, image: &Arc<Image>, logins: &Logins, report: &Report) -> Result<(Metadata, Vec<File>)> {
        let mut fault = Error::Invalid("it did not come from a registry".into());
        let store = self.clone();
        let stored = image.clone();
        let metadata = blocking(move || Metadata::stored(&store, &stored)).await?;
        for name in image.digests.iter().filter(|_| !metadata.manifests.is_empty()) {
            let name = Reference::parse(name)?;
            for endpoint in self.endpoints(&name, &logins(&name)?).await? {
                let place = endpoint.api.to_string();
                let fetch = async {
                    let repository = Repository::new(endpoint);
                    // Unlike a layer, a manifest is not retried when nothing answers.
                    repository.manifest(metadata.manifests[0].digest.as_str()).await?;
                    let progress = ProgressCounter::new(
                        label(image),
                        metadata.layers.iter().map(|layer| layer.size).sum(),
                        report,
                    );
                    let mut files = Vec::new();
                    for layer in &metadata.layers {
                        files.push(self.fetch_layer(&repository, layer, &progress).await?);
                    }
                    Ok::<_, Error>(files)
                };
                match fetch.await {
                    Ok(files) => return Ok((metadata, files)),
                    Err(error) => fault = error.about(place),
                }
            }
        }
        Err(fault)
    }

    async fn fetch_layer(
        &self,
        repository: &Repository,
        layer: &Descriptor,
        progress: &ProgressCounter,
    ) -> Result<File> {
        let store = self.clone();
        let mut file = Hashing::like(&layer.digest, blocking(move || store.scratch_file()).await?);
        let mut download = Download::new(repository, layer, 0);
        while let Some(chunk) = download.next().await? {
            progress.advance(chunk.len() as u64);
            let root = self.options().root.clone();
            file = blocking(move || file.write_all(&chunk).at(&root).map(|()| file)).await?;
        }
        layer.digest.expect(&file.digest()).map(|()| file.inner)
    }

    fn repack(&self, image: &Image, report: &Report) -> Result<(Metadata, Vec<File>)> {
        let _claim = self.claim(&image.id, &image.content.stack)?;
        let folders = image.content.stack.iter().rev().map(|diff_id| self.whole_layer(diff_id));
        let folders = folders.collect::<Result<Vec<_>>>()?;
        let progress =
            ProgressCounter::new(label(image), folders.iter().map(|(_, summary)| summary.bytes).sum(), report);
        let mut layers = Vec::new();
        let mut diff_ids = Vec::new();
        let mut files = Vec::new();
        for (folder, summary) in folders {
            let packed = Hashing::new(self.scratch_file()?);
            let mut tar = Hashing::new(flate2::write::GzEncoder::new(packed, flate2::Compression::default()));
            layer::pack::pack(&folder, &mut tar).at(&folder)?;
            diff_ids.push(tar.digest());
            let packed = tar.inner.finish().at(&folder)?;
            layers.push(Descriptor::new(&format!("{OCI_LAYER}+gzip"), packed.digest(), packed.bytes));
            files.push(packed.inner);
            progress.advance(summary.bytes);
        }
        let mut config: serde_json::Map<String, Value> =
            manifest::parse("image configuration", &self.configuration(image)?)?;
        config.retain(|key, _| !key.eq_ignore_ascii_case("rootfs"));
        config.insert("rootfs".into(), json!({"type": "layers", "diff_ids": diff_ids}));
        // The history must have one step for each layer, and repeated layers are stored once.
        config.remove("history");
        let config = Value::Object(config).to_string().into_bytes();
        let manifest = json!({"schemaVersion": 2, "mediaType": OCI_MANIFEST, "config": Descriptor::of(OCI_CONFIG, &config), "layers": layers});
        let manifest = manifest.to_string().into_bytes();
        let top = Descriptor::of(OCI_MANIFEST, &manifest);
        Ok((Metadata { documents: vec![(top.digest.clone(), manifest)], manifests: vec![top], config, layers }, files))
    }
}

impl Output {
    fn add_image(&mut self, metadata: &Metadata, layers: Vec<File>) -> io::Result<()> {
        let config = (Digest::of(&metadata.config), metadata.config.clone());
        for (digest, data) in metadata.documents.iter().chain([&config]) {
            if self.written.insert(digest.clone()) {
                self.add(&blob_path(digest), data.len() as u64, &mut &data[..])?;
            }
        }
        for (layer, mut file) in metadata.layers.iter().zip(layers) {
            if self.written.insert(layer.digest.clone()) {
                file.rewind()?;
                self.add(&blob_path(&layer.digest), layer.size, &mut file)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, name: &str, size: u64, data: &mut dyn io::Read) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        self.tar.append_data(&mut header, name, data)
    }

    fn finish(mut self, listings: &[(&str, Value)]) -> io::Result<()> {
        for (name, listing) in listings {
            let text = listing.to_string();
            self.add(name, text.len() as u64, &mut text.as_bytes())?;
        }
        self.tar.into_inner()?.flush()
    }
}

fn index_entries(top: &Descriptor, names: &[String]) -> Vec<Descriptor> {
    let named = |name: &String| Descriptor {
        annotations: [CONTAINERD_NAME, OCI_NAME].map(|key| (key.to_owned(), name.clone())).into(),
        ..top.clone()
    };
    if names.is_empty() { vec![top.clone()] } else { names.iter().map(named).collect() }
}

fn label(image: &Image) -> &str {
    image.names().next().map_or(image.id.as_str(), String::as_str)
}

fn blob_path(digest: &Digest) -> String {
    format!("blobs/{}/{}", digest.algorithm(), digest.hex())
}

fn unwritable(cause: io::Error) -> Error {
    Error::File { path: "the archive".into(), cause }
}
