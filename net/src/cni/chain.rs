//! A network's configuration: its plugins in order, and what each is told.

use std::io::Read;
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::host_local;
use crate::pod::INTERFACE;
use crate::{Error, PodNetwork};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chain {
    name: String,
    version: String,
    pub(super) plugins: Vec<Value>,
}

impl Chain {
    /// The first configuration file of `folder`, by name. If it is broken, no other takes its place.
    pub fn find(folder: &Path) -> Result<Self, Error> {
        let wanted = |path: &Path| {
            let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            path.extension().is_some_and(|end| end == "conf" || end == "conflist" || end == "json")
                && !hidden
                && path.is_file()
        };
        let files = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let file = files.filter(|path| wanted(path)).min().ok_or_else(|| Error::NoConfiguration(folder.into()))?;
        Self::read(&file).map_err(|cause| Error::Configuration { file, cause: cause.to_string() })
    }

    fn read(file: &Path) -> Result<Self, Box<dyn std::error::Error>> {
        let mut text = String::new();
        if std::fs::File::open(file)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)? as u64 > MAX_FILE_BYTES {
            return Err(format!("it is larger than {MAX_FILE_BYTES} bytes").into());
        }
        let document: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        let plugins = document["plugins"].as_array().cloned().unwrap_or_else(|| vec![document.clone()]);
        let named =
            |plugin: &Value| plugin["type"].as_str().is_some_and(|name| !name.is_empty() && !name.contains('/'));
        if plugins.is_empty() || !plugins.iter().all(named) {
            return Err("each plugin needs a \"type\", the name of its program".into());
        }
        let name = document["name"].as_str().ok_or("it has no \"name\"")?.to_owned();
        Ok(Self { name, version: document["cniVersion"].as_str().unwrap_or("0.1.0").to_owned(), plugins })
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
                if let Some(offer) = offer.as_ref().filter(|_| plugin["capabilities"][capability] == true) {
                    if !plugin["runtimeConfig"].is_object() {
                        plugin["runtimeConfig"] = json!({});
                    }
                    plugin["runtimeConfig"][capability] = offer.clone();
                }
            }
        }
        Ok(self)
    }

    /// What `plugin` reads on its standard input.
    pub(super) fn input(&self, plugin: &Value, previous: Option<&Value>) -> Value {
        let mut input = plugin.clone();
        (input["name"], input["cniVersion"]) = (json!(self.name), json!(self.version));
        if let Some(previous) = previous {
            input["prevResult"] = previous.clone();
        }
        input
    }

    /// Frees the addresses that no DEL can, after a power cut.
    pub async fn free_nameless_addresses(&self) {
        let named = self.plugins.iter().find_map(|plugin| plugin["ipam"]["dataDir"].as_str());
        let folder = Path::new(named.unwrap_or(host_local::DEFAULT_FOLDER)).join(&self.name);
        let _ = tokio::task::spawn_blocking(move || host_local::free_empty_leases(&folder)).await;
    }

    /// DEL is given ADD's result from version 0.4.0 on.
    pub(super) fn delete_takes_result(&self) -> bool {
        !["0.1.", "0.2.", "0.3."].iter().any(|old| self.version.starts_with(old))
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
    for (way, what) in [("ingress", "kubernetes.io/ingress-bandwidth"), ("egress", "kubernetes.io/egress-bandwidth")] {
        if let Some(text) = pod.annotations.get(what) {
            let rate = bits_per_second(text).ok_or_else(|| Error::Invalid { what, value: text.clone() })?;
            (limits[format!("{way}Rate")], limits[format!("{way}Burst")]) = (json!(rate), json!(u32::MAX));
        }
    }
    Ok(Some(limits).filter(Value::is_object))
}

/// A quantity from 1k to 1P.
fn bits_per_second(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let power = |units: [&str; 6], base: f64| Some(base.powi(units.iter().position(|known| *known == unit)? as i32));
    let scale = power(["", "k", "M", "G", "T", "P"], 1e3).or(power(["", "Ki", "Mi", "Gi", "Ti", "Pi"], 1024.0))?;
    Some(number.parse::<f64>().ok()? * scale).filter(|rate| (1e3..=1e15).contains(rate)).map(|rate| rate.ceil() as u64)
}
