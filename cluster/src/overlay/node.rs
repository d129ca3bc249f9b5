//! A Node, with only the fields that the way to its pods needs.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer};

use crate::api::Versioned;

/// Of flannel's annotations.
pub const PREFIX: &str = "flannel.alpha.coreos.com/";

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: Option<String>,
    #[serde(deserialize_with = "only_flannels")]
    annotations: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<Address>,
    conditions: Vec<Condition>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Address {
    address: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

fn only_flannels<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    let mut annotations: BTreeMap<String, String> = Option::deserialize(from)?.unwrap_or_default();
    annotations.retain(|key, _| key.starts_with(PREFIX));
    Ok(annotations)
}

impl Node {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// One of flannel's, by its name after the prefix. An empty one counts as absent.
    pub fn annotation(&self, name: &str) -> Option<&str> {
        let value = self.metadata.annotations.get(&format!("{PREFIX}{name}"))?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }

    pub fn subnets(&self) -> Vec<IpNet> {
        self.spec.pod_cidrs.iter().flat_map(|range| range.parse::<IpNet>()).map(|range| range.trunc()).collect()
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.status.addresses.iter().flat_map(|listed| listed.address.parse())
    }

    pub fn has_network(&self) -> bool {
        self.status.conditions.iter().any(|it| it.r#type == "NetworkUnavailable" && it.status == "False")
    }
}

impl Versioned for Node {
    fn version(&self) -> Option<&str> {
        self.metadata.resource_version.as_deref()
    }
}
