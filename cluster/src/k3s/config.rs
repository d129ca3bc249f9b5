//! The server's settings, from `/v1-k3s/config`.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_net::overlay::Backend;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServerConfig {
    pub pod_ranges: Vec<IpNet>,
    pub dns: Vec<IpAddr>,
    pub domain: String,
    /// None where another add-on is the pod network.
    pub backend: Option<Backend>,
    pub services: bool,
    pub policy: bool,
    pub service_lb: bool,
    /// Whether k3s's own cloud controller initialises each Node.
    pub cloud_controller: bool,
    /// Whether the API server would call pods through the tunnel of a node that offers that.
    pub tunnels_to_pods: bool,
    /// The server's options that ask for something which this node does not do.
    pub unsupported: Vec<String>,
}

impl ServerConfig {
    /// The answer is Go's `config.Control`, under the names of its fields.
    pub(super) fn read(control: &Value) -> Result<Self> {
        let is_set = |field: &str| control[field] == true;
        // Older servers have only the singular.
        let all = |field: &str| match control[format!("{field}s")].as_array() {
            Some(list) if !list.is_empty() => list.iter().collect(),
            _ => vec![&control[field]],
        };
        ensure!(
            control["SupervisorPort"] == control["HTTPSPort"],
            "the server has a supervisor port apart from its API port, as RKE2 has, which is not supported"
        );
        let backend = match control["FlannelBackend"].as_str().unwrap_or("none") {
            "none" | "" => None,
            name => match Backend::deserialize(Value::from(name)) {
                Ok(backend) => Some(backend),
                Err(_) => bail!("the cluster's flannel backend {name:?} is not supported"),
            },
        };
        let address = |text: &Value| text.as_str()?.parse().ok();
        let options = [
            ("EmbeddedRegistry", "--embedded-registry"),
            ("FlannelExternalIP", "--flannel-external-ip"),
            ("SupervisorMetrics", "--supervisor-metrics"),
        ];
        Ok(Self {
            pod_ranges: all("ClusterIPRange")
                .into_iter()
                .map(range)
                .collect::<Option<_>>()
                .context("ClusterIPRanges")?,
            dns: all("ClusterDNS").into_iter().map(address).collect::<Option<_>>().context("ClusterDNSs")?,
            domain: control["ClusterDomain"].as_str().context("ClusterDomain")?.to_owned(),
            backend,
            services: !is_set("DisableKubeProxy"),
            policy: !is_set("DisableNPC"),
            service_lb: !is_set("DisableServiceLB"),
            cloud_controller: !is_set("DisableCCM"),
            tunnels_to_pods: matches!(control["EgressSelectorMode"].as_str(), Some("cluster" | "pod")),
            unsupported: options.iter().filter(|(field, _)| is_set(field)).map(|(_, flag)| flag.to_string()).collect(),
        })
    }
}

/// Go writes a `net.IPNet` as its address in text and the bytes of its mask in base64.
fn range(network: &Value) -> Option<IpNet> {
    let ip: IpAddr = network["IP"].as_str()?.parse().ok()?;
    let mask = BASE64_STANDARD.decode(network["Mask"].as_str()?).ok()?;
    let host_bits: u32 = mask.iter().map(|byte| byte.count_zeros()).sum();
    IpNet::new(ip, IpNet::from(ip).max_prefix_len().checked_sub(host_bits.try_into().ok()?)?).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn gos_ranges_and_switches_are_read() {
        let mut control = json!({
            "ClusterIPRanges": [{"IP": "10.42.0.0", "Mask": "//8AAA=="}, {"IP": "fd00:42::", "Mask": "/////////wAAAAAAAAAAAA=="}],
            "ClusterDNSs": null, "ClusterDNS": "10.43.0.10", "ClusterDomain": "cluster.local",
            "FlannelBackend": "wireguard-native", "DisableNPC": true, "HTTPSPort": 6443, "SupervisorPort": 6443,
        });
        let config = ServerConfig::read(&control).unwrap();
        assert_eq!(json!([config.pod_ranges, config.dns]), json!([["10.42.0.0/16", "fd00:42::/56"], ["10.43.0.10"]]));
        assert_eq!((config.backend, config.services, config.policy), (Some(Backend::Wireguard), true, false));
        control["FlannelBackend"] = json!("tailscale");
        assert!(ServerConfig::read(&control).unwrap_err().to_string().contains("tailscale"));
    }
}
