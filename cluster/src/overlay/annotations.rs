//! flannel's annotations, by which nodes tell one another where their tunnels end. No I/O.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_net::overlay::{Backend, Endpoint, Mac, Peer, Tunnel, VXLAN_ID};
use ipnet::IpNet;
use serde_json::{Map, Value, json};

use super::node::{Node, PREFIX};

const MANAGED: &str = "kube-subnet-manager";
const BACKEND: &str = "backend-type";

/// The names of a family's annotations for the address and for the backend's data.
fn names(family: IpAddr) -> (&'static str, &'static str) {
    if family.is_ipv4() { ("public-ip", "backend-data") } else { ("public-ipv6", "backend-v6-data") }
}

/// The node as a peer in each family that it has announced. An error says what is wrong with its annotations.
pub fn peers(node: &Node) -> impl Iterator<Item = Result<Peer>> {
    let has_announced =
        |subnet: &IpNet| node.annotation(MANAGED) == Some("true") && node.annotation(names(subnet.addr()).0).is_some();
    node.subnets().into_iter().filter(has_announced).map(|subnet| {
        let endpoint = endpoint(node, subnet.addr())
            .with_context(|| format!("the pod range {subnet} of node {} gets no route", node.name()))?;
        let is_another = |other: &IpAddr| other.is_ipv4() == subnet.addr().is_ipv4() && *other != endpoint.address;
        let other_addresses = node.addresses().filter(is_another).collect();
        Ok(Peer { name: node.name().into(), subnet, endpoint, other_addresses })
    })
}

fn endpoint(node: &Node, family: IpAddr) -> Result<Endpoint> {
    let (address_name, data_name) = names(family);
    let address = address(node, address_name, family)?.with_context(|| format!("it has no {PREFIX}{address_name}"))?;
    let named = node.annotation(BACKEND).unwrap_or_default();
    let Some(backend) = Backend::ALL.into_iter().find(|backend| backend.name() == named) else {
        bail!("{PREFIX}{BACKEND}: {named:?} is not vxlan, host-gw or wireguard");
    };
    let data = node.annotation(data_name).unwrap_or("null");
    let tunnel = tunnel(backend, data, family).with_context(|| format!("{PREFIX}{data_name}"))?;
    Ok(Endpoint { address, tunnel })
}

fn address(node: &Node, name: &str, family: IpAddr) -> Result<Option<IpAddr>> {
    let Some(text) = node.annotation(name) else { return Ok(None) };
    let is_usable = |ip: &IpAddr| {
        ip.is_ipv4() == family.is_ipv4() && !ip.is_unspecified() && !ip.is_loopback() && !ip.is_multicast()
    };
    let address = text.parse().ok().filter(is_usable);
    address.map(Some).with_context(|| format!("{PREFIX}{name}: it is no host's address of that family"))
}

fn tunnel(backend: Backend, data: &str, family: IpAddr) -> Result<Tunnel> {
    if backend == Backend::HostGw {
        return Ok(Tunnel::HostGw);
    }
    let data: Value = serde_json::from_str(data)?;
    if backend == Backend::Vxlan {
        // An old flannel does not say.
        let id = &data["VNI"];
        ensure!(id.is_null() || *id == VXLAN_ID, "VNI is not {VXLAN_ID}");
        let mac = data["VtepMAC"].as_str().and_then(parse_mac).context("VtepMAC is no device's MAC address")?;
        return Ok(Tunnel::Vxlan { mac });
    }
    let key = data["PublicKey"].as_str().and_then(|key| BASE64_STANDARD.decode(key).ok()?.try_into().ok());
    let port = match &data["Port"] {
        port if port.is_null() || *port == 0 => backend.port(family),
        port => port.as_u64().and_then(|port| port.try_into().ok()),
    };
    Ok(Tunnel::Wireguard { key: key.context("PublicKey is no key")?, port: port.context("Port is no port")? })
}

/// To the kernel, zeroes or a group address would mean every packet that has no other peer.
fn parse_mac(text: &str) -> Option<Mac> {
    let bytes: Vec<_> = text.split(':').map(|pair| u8::from_str_radix(pair, 16).ok()).collect::<Option<_>>()?;
    Mac::try_from(bytes).ok().filter(|mac| mac[0] & 1 == 0 && *mac != [0; 6])
}

/// The addresses by which an operator has chosen this node's uplink.
pub fn chosen_addresses(own: &Node) -> impl Iterator<Item = IpAddr> {
    ["node-public-ip", "node-public-ipv6"].into_iter().filter_map(|name| own.annotation(name)?.parse().ok())
}

/// The annotations that must change for this node to announce `endpoints`.
pub fn changes(own: &Node, endpoints: &[Endpoint]) -> Map<String, Value> {
    let mut changes = Map::new();
    for Endpoint { address: local, tunnel } in endpoints {
        let (address_name, data_name) = names(*local);
        let overwrite = address(own, &format!("{address_name}-overwrite"), *local).unwrap_or_else(|cause| {
            tracing::warn!("this node announces {local}, and ignores {cause}");
            None
        });
        let data = match tunnel {
            Tunnel::Vxlan { mac } => {
                json!({"VNI": VXLAN_ID, "VtepMAC": mac.map(|byte| format!("{byte:02x}")).join(":")})
            }
            Tunnel::HostGw => Value::Null,
            Tunnel::Wireguard { key, port } => json!({"PublicKey": BASE64_STANDARD.encode(key), "Port": port}),
        };
        for (name, value) in [
            (MANAGED, "true".to_owned()),
            (BACKEND, tunnel.backend().to_string()),
            (address_name, overwrite.unwrap_or(*local).to_string()),
            (data_name, data.to_string()),
        ] {
            if own.annotation(name) != Some(&value) {
                changes.insert(format!("{PREFIX}{name}"), value.into());
            }
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(annotations: impl Into<Value>) -> Node {
        let spec = json!({"podCIDRs": ["10.244.1.0/24", "fd00:1::/64"]});
        let metadata = json!({"name": "other", "annotations": annotations.into()});
        serde_json::from_str(&json!({"metadata": metadata, "spec": spec}).to_string()).unwrap()
    }

    fn announcing(backend: &str, address: &str, data: &str) -> Node {
        let pairs = [(MANAGED, "true"), (BACKEND, backend), ("public-ip", address), ("backend-data", data)];
        node(Map::from_iter(pairs.map(|(name, value)| (format!("{PREFIX}{name}"), value.into()))))
    }

    #[test]
    fn what_is_announced_is_read_back_and_needs_no_second_patch() {
        let mut random = fastrand::Rng::with_seed(16);
        for _ in 0..200 {
            let kind = random.u8(..3);
            let addresses =
                [IpAddr::from([192, 0, 2, random.u8(..)]), [0xfd77, 0, 0, 0, 0, 0, 0, random.u16(..)].into()];
            let endpoints = addresses.map(|address| {
                let tunnel = match kind {
                    0 => Tunnel::Vxlan { mac: std::array::from_fn(|_| random.u8(1..128) * 2) },
                    1 => Tunnel::HostGw,
                    _ => Tunnel::Wireguard { key: std::array::from_fn(|_| random.u8(..)), port: random.u16(1..) },
                };
                Endpoint { address, tunnel }
            });
            let endpoints = &endpoints[random.usize(..2)..];
            let annotated = node(changes(&node(Value::Null), endpoints));
            assert_eq!(Vec::from_iter(peers(&annotated).map(|peer| peer.unwrap().endpoint)), endpoints);
            assert!(changes(&annotated, endpoints).is_empty());
        }
    }

    #[test]
    fn an_older_flannels_data_has_defaults() {
        let tunnel = |node: Node| peers(&node).next().unwrap().unwrap().endpoint.tunnel;
        let vxlan = announcing("vxlan", "192.0.2.2", r#"{"VtepMAC":"AE:01:02:03:04:05"}"#);
        assert_eq!(tunnel(vxlan), Tunnel::Vxlan { mac: [0xae, 1, 2, 3, 4, 5] });
        let data = json!({"PublicKey": BASE64_STANDARD.encode([7; 32])}).to_string();
        assert_eq!(
            tunnel(announcing("wireguard", "192.0.2.2", &data)),
            Tunnel::Wireguard { key: [7; 32], port: 51820 }
        );
    }

    #[test]
    fn a_bad_annotation_is_named() {
        for (backend, address, data, cause) in [
            ("udp", "192.0.2.2", "null", "backend-type: \"udp\""),
            ("host-gw", "fd77::2", "null", "public-ip: it is no"),
            ("host-gw", "0.0.0.0", "null", "public-ip: it is no"),
            ("vxlan", "192.0.2.2", "{", "backend-data: EOF"),
            ("vxlan", "192.0.2.2", "[1]", "VtepMAC"),
            ("vxlan", "192.0.2.2", r#"{"VNI":4096,"VtepMAC":"02:00:00:00:00:01"}"#, "VNI is not 1"),
            ("vxlan", "192.0.2.2", r#"{"VNI":1,"VtepMAC":"00:00:00:00:00:00"}"#, "VtepMAC"),
            ("wireguard", "192.0.2.2", r#"{"PublicKey":"c2hvcnQ="}"#, "PublicKey"),
        ] {
            let said = format!("{:#}", peers(&announcing(backend, address, data)).next().unwrap().unwrap_err());
            assert!(said.contains("node other") && said.contains(cause), "{said}");
        }
    }

    #[test]
    fn an_operators_address_is_announced_in_place_of_ours() {
        let own = node(json!({format!("{PREFIX}public-ip-overwrite"): "203.0.113.7"}));
        let changes = changes(&own, &[Endpoint { address: [192, 168, 1, 2].into(), tunnel: Tunnel::HostGw }]);
        assert_eq!(changes[&format!("{PREFIX}public-ip")], "203.0.113.7");
    }
}
