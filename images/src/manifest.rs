//! The documents of an image: index, manifest and configuration, in their OCI and Docker forms.

use std::collections::BTreeMap;

use coracle_base::yaml::{self, Dialect};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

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
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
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
    #[serde(default)]
    media_type: String,
    pub config: Option<Descriptor>,
    #[serde(default)]
    pub layers: Vec<Descriptor>,
    #[serde(default)]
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
        match &*self.media_type {
            "" if self.config.is_some() => OCI_MANIFEST,
            "" => OCI_INDEX,
            stated => stated,
        }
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
            #[serde(default)]
            config: Settings,
            #[serde(default)]
            rootfs: RootFs,
        }
        #[derive(Default, Deserialize)]
        struct RootFs {
            #[serde(default)]
            diff_ids: Vec<Digest>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        struct Settings {
            user: String,
            env: Vec<String>,
            entrypoint: Vec<String>,
            cmd: Vec<String>,
            working_dir: String,
            volumes: BTreeMap<String, IgnoredAny>,
            stop_signal: String,
            labels: BTreeMap<String, String>,
        }
        let Document { config, rootfs } = parse("image configuration", data)?;
        let Settings { user, env, entrypoint, cmd, working_dir, volumes, stop_signal, labels } = config;
        let volumes = volumes.into_keys().collect();
        let config = Self { user, env, entrypoint, cmd, working_dir, volumes, stop_signal, labels };
        Ok((config, rootfs.diff_ids))
    }
}

/// Reads JSON as Go does: keys in any letter case, null for a default, and U+FFFD for a byte that is not UTF-8.
pub fn parse<T: DeserializeOwned>(what: &str, data: &[u8]) -> Result<T> {
    let invalid = |cause: &dyn std::fmt::Display| Error::Invalid(format!("{what}: {:.400}", cause.to_string()));
    if count_values(data) > limits::DOCUMENT_VALUES {
        return Err(invalid(&format!("it has more than the limit of {} values", limits::DOCUMENT_VALUES)));
    }
    let document = yaml::parse_json(String::from_utf8_lossy(data).as_bytes()).map_err(|error| invalid(&error))?;
    Ok(document.decode(Dialect::GoJson).map_err(|error| invalid(&error))?.value)
}

/// Each value but the first follows a bracket or a comma.
fn count_values(json: &[u8]) -> usize {
    let mut count = 0;
    let mut in_text = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_text = !in_text,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' | b',' if !in_text => count += 1,
            _ => {}
        }
    }
    count
}

pub fn check_document_size(size: u64) -> Result<()> {
    if size <= limits::DOCUMENT_BYTES {
        return Ok(());
    }
    Err(Error::Invalid(format!("the document is larger than the limit of {} MiB", limits::DOCUMENT_BYTES >> 20)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_configuration_is_read_as_go_reads_it() {
        let text = b"{\"Config\": {\"User\": \"0\", \"user\": \"1000\", \"CMD\": [\"caf\xe9\"], \"Env\": null, \"Labels\": {\"a\": null}}}";
        let labels = [("a".into(), String::new())].into();
        let expected = Config { user: "1000".into(), cmd: vec!["caf\u{fffd}".into()], labels, ..Config::default() };
        assert_eq!(Config::parse(text).unwrap().0, expected);
    }

    #[test]
    fn a_null_variant_is_none() {
        let platform = json!({"os": "linux", "architecture": "amd64", "variant": null});
        let entry = json!({"digest": Digest::of(b""), "size": 1, "mediaType": null, "platform": platform});
        let index = Manifest::parse(json!({"schemaVersion": 2, "manifests": [entry]}).to_string().as_bytes()).unwrap();
        let host = Platform { os: "linux".into(), architecture: "amd64".into(), variant: String::new() };
        assert_eq!(index.entry_for(&host).unwrap().size, 1);
    }

    #[test]
    fn values_are_limited_and_commas_in_text_are_not() {
        let many = "0,".repeat(limits::DOCUMENT_VALUES);
        assert!(Config::parse(format!(r#"{{"a": "\"{many}"}}"#).as_bytes()).is_ok());
        assert!(
            Config::parse(format!(r#"{{"a": [{many}0]}}"#).as_bytes()).unwrap_err().to_string().contains("limit of")
        );
    }
}
