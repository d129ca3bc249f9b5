//! The documents of an image: index, manifest and configuration, in their OCI and Docker forms.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};

use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::limits;
use crate::platform::Platform;

pub const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const OCI_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const OCI_LAYER: &str = "application/vnd.oci.image.layer.v1.tar";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "nullable", skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl Descriptor {
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self { media_type: media_type.into(), digest, size, platform: None, annotations: BTreeMap::new() }
    }

    pub fn of(media_type: &str, data: &[u8]) -> Self {
        Self::new(media_type, Digest::of(data), data.len() as u64)
    }
}

/// An index when it has no `config`, else a manifest.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    #[serde(default)]
    schema_version: u32,
    media_type: Option<String>,
    pub config: Option<Descriptor>,
    #[serde(default, deserialize_with = "nullable")]
    pub layers: Vec<Descriptor>,
    #[serde(default, deserialize_with = "nullable")]
    pub manifests: Vec<Descriptor>,
}

impl Manifest {
    pub fn parse(data: &[u8]) -> Result<Self> {
        let manifest: Self = parse("manifest", data)?;
        let fault = if manifest.schema_version != 2 {
            format!("schemaVersion is {}, and only 2 is supported", manifest.schema_version)
        } else if manifest.config.is_some() && !manifest.manifests.is_empty() {
            "it is both a manifest and an index".into()
        } else if manifest.layers.len() > limits::LAYERS {
            format!("it has {} layers, and the limit is {}", manifest.layers.len(), limits::LAYERS)
        } else if let Some(layer) = manifest.layers.iter().find(|layer| layer.size > limits::LAYER_BYTES) {
            format!("layer {} has {} bytes, and the limit is {}", layer.digest, layer.size, limits::LAYER_BYTES)
        } else {
            return Ok(manifest);
        };
        Err(Error::Invalid(format!("manifest: {fault}")))
    }

    pub fn media_type(&self) -> &str {
        self.media_type.as_deref().unwrap_or(if self.config.is_some() { OCI_MANIFEST } else { OCI_INDEX })
    }

    /// The entry of an index that suits `host` best. An entry that names no platform is the last resort.
    pub fn entry_for(&self, host: &Platform) -> Result<&Descriptor> {
        let rank = |entry: &Descriptor| entry.platform.as_ref().map_or(Some(usize::MAX), |offer| host.rank(offer));
        let ranked = self.manifests.iter().filter_map(|entry| Some((rank(entry)?, entry)));
        ranked.min_by_key(|(rank, _)| *rank).map(|(_, entry)| entry).ok_or_else(|| {
            let offers = self.manifests.iter().filter_map(|entry| entry.platform.as_ref());
            let offers: Vec<_> =
                offers.filter(|offer| offer.os != "unknown").take(16).map(Platform::to_string).collect();
            Error::Invalid(format!("no match for platform {host} in the index, which has [{}]", offers.join(", ")))
        })
    }
}

/// What an image says about its containers. An empty field is unset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub user: String,
    /// `NAME=value`.
    pub env: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub working_dir: String,
    pub volumes: Vec<String>,
    pub stop_signal: String,
    pub labels: BTreeMap<String, String>,
}

impl Config {
    /// Reads an image's configuration, and the digests of its uncompressed layers.
    pub(crate) fn parse(data: &[u8]) -> Result<(Self, Vec<Digest>)> {
        #[derive(Deserialize)]
        struct Document {
            #[serde(default, deserialize_with = "nullable")]
            config: Settings,
            rootfs: RootFs,
        }
        #[derive(Deserialize)]
        struct RootFs {
            #[serde(default, deserialize_with = "nullable")]
            diff_ids: Vec<Digest>,
        }
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Settings {
            user: Option<String>,
            env: Option<Vec<String>>,
            entrypoint: Option<Vec<String>>,
            cmd: Option<Vec<String>>,
            working_dir: Option<String>,
            volumes: Option<BTreeMap<String, IgnoredAny>>,
            stop_signal: Option<String>,
            labels: Option<BTreeMap<String, String>>,
        }
        let Document { config, rootfs } = parse("image configuration", data)?;
        let config = Self {
            user: config.user.unwrap_or_default(),
            env: config.env.unwrap_or_default(),
            entrypoint: config.entrypoint.unwrap_or_default(),
            cmd: config.cmd.unwrap_or_default(),
            working_dir: config.working_dir.unwrap_or_default(),
            volumes: config.volumes.unwrap_or_default().into_keys().collect(),
            stop_signal: config.stop_signal.unwrap_or_default(),
            labels: config.labels.unwrap_or_default(),
        };
        Ok((config, rootfs.diff_ids))
    }
}

pub fn parse<T: DeserializeOwned>(what: &str, data: &[u8]) -> Result<T> {
    serde_json::from_slice(data).map_err(|error| Error::Invalid(format!("{what}: {:.400}", error.to_string())))
}

pub fn check_document_size(size: u64) -> Result<()> {
    if size <= limits::DOCUMENT_BYTES {
        return Ok(());
    }
    Err(Error::Invalid(format!("the document is larger than the limit of {} MiB", limits::DOCUMENT_BYTES >> 20)))
}

/// Go writes an empty list or map as `null`.
pub fn nullable<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}
