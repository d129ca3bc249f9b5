//! A network's configuration: its plugins in order, and what each is told.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::host_local;
use crate::bandwidth::Bandwidth;
use crate::error::{Error, blocking};
use crate::pod::{INTERFACE, PodNetwork};

/// A version of the specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version([u16; 3]);

impl Version {
    const OLDEST: Self = Self([0, 1, 0]);
    /// DEL is given ADD's result from here on.
    pub const RESULT_IN_DEL: Self = Self([0, 4, 0]);
    pub const STATUS_AND_GC: Self = Self([1, 1, 0]);
    pub const NEWEST: Self = Self([1, 1, 0]);
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.is_empty() {
            return Ok(Self::OLDEST);
        }
        let numbers = text.split('.').map(str::parse).collect::<Result<Vec<u16>, _>>();
        match numbers.as_deref() {
            Ok(&[major, minor, patch]) => Ok(Self([major, minor, patch])),
            _ => Err(format!("cniVersion: {text:?} is not a version such as 1.0.0")),
        }
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

/// One plugin's settings, which reach it as they were written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plugin(pub Map<String, Value>);

impl Plugin {
    /// Finds a field as Go does, where letter case counts only between two keys that both match.
    fn field<'a>(&'a self, path: &[&str]) -> Option<&'a Value> {
        let find = |object: &'a Map<String, Value>, name: &str| {
            object.get(name).or_else(|| Some(object.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?.1))
        };
        let (last, parents) = path.split_last()?;
        find(parents.iter().try_fold(&self.0, |object, name| find(object, name)?.as_object())?, last)
    }

    pub fn program(&self) -> &str {
        self.field(&["type"]).and_then(Value::as_str).unwrap_or_default()
    }

    /// The program that it calls for addresses.
    pub fn ipam_program(&self) -> Option<&str> {
        self.field(&["ipam", "type"])?.as_str().filter(|name| !name.is_empty())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chain {
    name: String,
    pub(super) version: Version,
    pub(super) plugins: Vec<Plugin>,
    /// Those that the configuration also allows, oldest first.
    #[serde(skip)]
    pub(super) older_versions: Vec<Version>,
    #[serde(skip)]
    pub(super) allows_gc: bool,
}

impl Chain {
    /// `versions` has the oldest first.
    pub(super) fn new(name: String, mut versions: Vec<Version>, plugins: Vec<Plugin>, allows_gc: bool) -> Self {
        Self { name, version: versions.pop().unwrap_or(Version::OLDEST), plugins, older_versions: versions, allows_gc }
    }

    /// Whether any of its plugins may be asked for its status, or to collect garbage.
    pub fn has_status_and_gc(&self) -> bool {
        self.version >= Version::STATUS_AND_GC
    }

    /// This chain's settings for the program of `old`, with what `old` was told of its pod.
    pub(super) fn successor(&self, old: &Plugin) -> Option<Plugin> {
        let mut new = self.plugins.iter().find(|plugin| plugin.program() == old.program())?.clone();
        new.0.extend(old.0.get_key_value("runtimeConfig").map(|(key, value)| (key.clone(), value.clone())));
        Some(new)
    }

    /// Gives each plugin the pod's values for the capabilities that it declares.
    pub fn for_pod(mut self, pod: &PodNetwork) -> Result<Self, Error> {
        let ports = pod.published_ports().map(|port| {
            let host_ip = port.host_ip.map(|ip| ip.to_string()).unwrap_or_default();
            json!({"hostPort": port.host_port, "containerPort": port.container_port, "protocol": port.protocol, "hostIP": host_ip})
        });
        let offers = [
            ("portMappings", Some(ports.collect::<Value>()).filter(|ports| ports[0].is_object())),
            ("bandwidth", bandwidth(pod)?),
            ("dns", Some(json!(pod.dns))),
            ("cgroupPath", Some(json!(pod.cgroup)).filter(|path| path != "")),
            ("io.kubernetes.cri.pod-annotations", Some(json!(pod.annotations))),
        ];
        for plugin in &mut self.plugins {
            for (capability, offer) in &offers {
                let is_declared = plugin.field(&["capabilities", capability]).is_some_and(|value| *value == true);
                if let Some(offer) = offer.as_ref().filter(|_| is_declared) {
                    let settings = plugin.0.entry("runtimeConfig").or_insert(Value::Null);
                    if !settings.is_object() {
                        *settings = json!({});
                    }
                    settings[capability] = offer.clone();
                }
            }
        }
        Ok(self)
    }

    /// What `plugin` reads on its standard input.
    pub(super) fn input(&self, plugin: &Plugin, previous: Option<&Value>) -> Value {
        let mut input = Value::Object(plugin.0.clone());
        input["name"] = json!(self.name);
        input["cniVersion"] = json!(self.version);
        if let Some(previous) = previous {
            input["prevResult"] = previous.clone();
        }
        input
    }

    /// Frees the addresses that no DEL can, after a power cut.
    pub async fn free_empty_leases(&self) {
        let named = self.plugins.iter().find_map(|plugin| plugin.field(&["ipam", "dataDir"])?.as_str());
        let folder = Path::new(named.unwrap_or(host_local::DEFAULT_FOLDER)).join(&self.name);
        if let Err(cause) = blocking(move || host_local::free_empty_leases(&folder)).await {
            tracing::warn!("cannot free the emptied address leases of network {}: {cause}", self.name);
        }
    }

    /// The addresses that `result` gives the pod's interface.
    pub fn addresses(&self, result: &Value) -> Result<Vec<IpAddr>, Error> {
        let ours = |ip: &&Value| {
            let interface = ip["interface"].as_u64().and_then(|index| result["interfaces"].get(index as usize));
            interface.is_none_or(|interface| interface["name"] == INTERFACE)
        };
        let listed = result["ips"].as_array().into_iter().flatten().filter(ours).map(|ip| &ip["address"]);
        let texts = listed.chain([&result["ip4"]["ip"], &result["ip6"]["ip"]]).filter_map(Value::as_str);
        let addresses: Vec<_> = texts.flat_map(str::parse::<IpNet>).map(|net| net.addr()).collect();
        if addresses.is_empty() { Err(Error::NoAddress(self.name.clone())) } else { Ok(addresses) }
    }
}

fn bandwidth(pod: &PodNetwork) -> Result<Option<Value>, Error> {
    let mut limits = Value::Null;
    let Bandwidth { ingress, egress } = Bandwidth::of(pod)?;
    for (way, rate) in [("ingress", ingress), ("egress", egress)] {
        if let Some(rate) = rate {
            limits[format!("{way}Rate")] = json!(rate);
            limits[format!("{way}Burst")] = json!(u32::MAX);
        }
    }
    Ok(Some(limits).filter(Value::is_object))
}
