//! Tries the way to each other node's pods.

use coracle_base::task;
use coracle_cluster::overlay::{Node, peers};
use coracle_net::diagnosis::answering;
use coracle_net::overlay::{Backend, Peer, Tunnel};
use ipnet::IpNet;

use super::finding::Finding;

const CHECK: &str = "tunnel";

pub async fn examine(backend: Backend, subnets: &[IpNet], others: &[Node]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut tried = Vec::new();
    for node in others {
        if peers(node).next().is_none() {
            let detail = format!("node {} has announced no way to its pods", node.name());
            findings.push(Finding::warning(CHECK, detail, "Give it a podCIDR, and network.backend or flannel."));
        }
        for peer in peers(node) {
            match peer {
                Err(cause) => findings.push(Finding::warning(CHECK, format!("{cause:#}"), "Correct that node.")),
                Ok(peer) if peer.endpoint.tunnel.backend() != backend => {
                    let detail =
                        format!("node {} uses {}, and this one {backend}", peer.name, peer.endpoint.tunnel.backend());
                    findings.push(Finding::warning(CHECK, detail, "Use one backend on all nodes."));
                }
                Ok(peer) if subnets.iter().any(|own| own.addr().is_ipv4() == peer.subnet.addr().is_ipv4()) => {
                    tried.push(peer)
                }
                Ok(_) => {}
            }
        }
    }
    let addresses = tried.iter().flat_map(|peer| [peer.endpoint.address, far_end(peer)]).collect();
    match task::spawn_blocking(move || answering(&addresses)).await.map_err(Into::into).flatten() {
        Ok(answers) => {
            let silent = tried.iter().filter(|peer| !answers.contains(&far_end(peer)));
            findings.extend(silent.map(|peer| silence(peer, answers.contains(&peer.endpoint.address))));
        }
        Err(cause) => {
            findings.push(Finding::warning(CHECK, format!("cannot send a ping: {cause}"), "It needs CAP_NET_RAW."))
        }
    }
    if findings.is_empty() && !subnets.is_empty() {
        findings.push(Finding::ok(CHECK, format!("{backend}, with {} other nodes that answer", others.len())));
    }
    findings
}

/// An address that the peer has even while it has no pod.
fn far_end(peer: &Peer) -> std::net::IpAddr {
    if peer.endpoint.tunnel == Tunnel::HostGw { peer.endpoint.address } else { peer.subnet.network() }
}

fn silence(Peer { name, subnet, endpoint, .. }: &Peer, answers_outside: bool) -> Finding {
    let address = endpoint.address;
    let port = match endpoint.tunnel {
        Tunnel::Wireguard { port, .. } => Some(port),
        tunnel => tunnel.backend().port(address),
    };
    match port.filter(|_| answers_outside) {
        Some(port) => Finding::warning(
            CHECK,
            format!(
                "node {name} answers at {address}, but not through the tunnel to {subnet}: UDP port {port} seems blocked"
            ),
            "Open that port between the nodes in both directions, and see that both have started.",
        ),
        None => Finding::warning(
            CHECK,
            format!("node {name} answers no ping, at {address} or on the way to {subnet}"),
            "See that it is up, and that a firewall between the nodes lets the tunnel through.",
        ),
    }
}
