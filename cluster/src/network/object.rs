//! An object of any kind, whose body is read later and on its own, so that a malformed one cannot stop its watch.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, bail};
use coracle_net::Protocol;
use coracle_net::model::Name;
use ipnet::IpNet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::api::Versioned;

type Part = Option<Box<RawValue>>;

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object {
    pub metadata: Metadata,
    pub spec: Part,
    pub status: Part,
    pub address_type: Part,
    pub endpoints: Part,
    pub ports: Part,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    #[serde(deserialize_with = "or_default")]
    pub namespace: String,
    #[serde(deserialize_with = "or_default")]
    pub uid: String,
    resource_version: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub annotations: Annotations,
}

#[derive(Clone, Default, Deserialize)]
pub struct Annotations {
    /// On a mirror pod, the UID by which its node runs it.
    #[serde(rename = "kubernetes.io/config.mirror")]
    pub mirror_of: Option<String>,
    #[serde(rename = "endpoints.kubernetes.io/last-change-trigger-time")]
    pub changed_at: Option<String>,
}

impl Versioned for Object {
    fn version(&self) -> Option<&str> {
        self.metadata.resource_version.as_deref()
    }
}

impl Object {
    pub fn of(object: &Value) -> Result<Self> {
        Ok(serde_json::from_str(&object.to_string())?)
    }

    pub fn name(&self) -> Name {
        Name::new(&self.metadata.namespace, &self.metadata.name)
    }
}

/// Go writes an empty list or map as null.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// `field` is the part's name, for the error.
pub fn read<T: DeserializeOwned + Default>(part: &Part, field: &str) -> Result<T> {
    part.as_ref().map_or(Ok(T::default()), |part| serde_json::from_str(part.get()).with_context(|| field.to_owned()))
}

pub fn address(text: &str, field: &str) -> Result<IpAddr> {
    let address: IpAddr = text.parse().map_err(|_| anyhow!("{field}: {text:?} is not an IP address"))?;
    Ok(address.to_canonical())
}

pub fn range(text: &str, field: &str) -> Result<IpNet> {
    text.trim().parse().map(|range: IpNet| range.trunc()).map_err(|_| anyhow!("{field}: {text:?} is not a CIDR range"))
}

pub fn protocol(text: Option<&str>) -> Result<Protocol> {
    Ok(match text.unwrap_or_default() {
        "" | "TCP" => Protocol::Tcp,
        "UDP" => Protocol::Udp,
        "SCTP" => Protocol::Sctp,
        other => bail!("protocol: {other:?} is not TCP, UDP or SCTP"),
    })
}
