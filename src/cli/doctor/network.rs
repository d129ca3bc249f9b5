//! The node's ports, the pods' network and their name servers.

use std::net::{IpAddr, SocketAddr, TcpListener};

use coracle_kubelet::config::{AuthorizationMode, Config};
use coracle_kubelet::node::machine;
use coracle_net::{Error, Network};

use super::finding::Finding;
use crate::settings::Settings;
use crate::wiring::runtime::serves_names;

pub async fn examine(config: &Config, settings: &Settings, node_is_running: bool) -> Vec<Finding> {
    let mut findings = ports(config, node_is_running);
    findings.extend(anonymous_access(config));
    let room = machine::text("/proc/sys/net/ipv4/neigh/default/gc_thresh3").parse().ok();
    findings.extend(room.and_then(|room| neighbour_table(config.max_pods.into(), room)));
    // Another runtime has its own settings for CNI.
    let network = Network::new(settings.network.options(config.kubeconfig.is_none()));
    if config.external_runtime().is_none() {
        findings.push(pod_network(&network).await);
    }
    let is_forwarded = serves_names(config) && network.bridge_subnets().await.is_some();
    findings.extend(name_servers(config, is_forwarded));
    findings
}

fn ports(config: &Config, node_is_running: bool) -> Vec<Finding> {
    const CHECK: &str = "ports";
    let wanted = [
        ("port", config.address, if config.enable_server { config.port } else { 0 }),
        ("readOnlyPort", config.address, config.read_only_port),
        ("healthzPort", config.healthz_bind_address, config.healthz_port),
    ];
    let examine = |(field, ip, port): (&str, IpAddr, u16)| {
        let address = SocketAddr::new(ip, port);
        // A node that cannot bind a port exits.
        if node_is_running {
            return Finding::ok(CHECK, format!("the node is running, and has {address}"));
        }
        match TcpListener::bind(address) {
            Ok(_) => Finding::ok(CHECK, format!("no node is running, and {address} is free")),
            Err(cause) if cause.kind() == std::io::ErrorKind::AddrInUse => Finding::fault(
                CHECK,
                format!("another program listens on {address}"),
                format!("Stop it (`ss -ltnp sport = :{port}` names it), or change the field {field}."),
            ),
            Err(cause) => Finding::fault(
                CHECK,
                format!("cannot listen on {address}: {cause}"),
                "Set address and healthzBindAddress to addresses of this host, and bring their links up.",
            ),
        }
    };
    wanted.into_iter().filter(|(_, _, port)| *port != 0).map(examine).collect()
}

/// All network namespaces share the table. A pod has an entry for its gateway, and the host one for the pod.
fn neighbour_table(max_pods: i64, room: i64) -> Option<Finding> {
    (2 * max_pods > room).then(|| {
        Finding::warning(
            "pod network",
            format!("the kernel's neighbour table holds {room} entries, too few for maxPods: {max_pods}"),
            format!("Set net.ipv4.neigh.default.gc_thresh3 and its IPv6 twin to {} or more.", 8 * max_pods),
        )
    })
}

fn anonymous_access(config: &Config) -> Option<Finding> {
    let unguarded = config.anonymous_auth && config.authorization_mode == AuthorizationMode::AlwaysAllow;
    (config.enable_server && unguarded).then(|| {
        let socket = SocketAddr::new(config.address, config.port);
        let detail = format!("whoever reaches {socket} may run commands in the containers");
        Finding::warning(
            "access",
            detail,
            "Give --anonymous-auth=false, or set authentication.anonymous.enabled: false.",
        )
    })
}

async fn pod_network(network: &Network) -> Finding {
    const CHECK: &str = "pod network";
    let cause = match network.diagnose().await {
        Ok(network) => return Finding::ok(CHECK, network),
        Err(cause) => cause,
    };
    let mend = match cause {
        Error::NoConfiguration(_) => {
            "Install the cluster's network add-on, or set network.builtin in /etc/coracle/config.yaml."
        }
        Error::Configuration { .. } => "Correct or remove the file: only the first by name is read.",
        Error::NoPlugin { .. } => "Install it (Debian: containernetworking-plugins), or set network.cniBinDirs.",
        _ => "Install the modules of the running kernel, or use CNI plugins.",
    };
    Finding::fault(CHECK, cause.to_string(), mend)
}

/// The node's own server forwards from the host, and so reaches a resolver on loopback too.
fn name_servers(config: &Config, is_forwarded: bool) -> Option<Finding> {
    const CHECK: &str = "DNS";
    let file = config.resolv_conf.as_ref()?;
    let mend = "Set resolvConf to a file that names real servers, such as /run/systemd/resolve/resolv.conf.";
    let text = match std::fs::read(file) {
        Ok(text) => String::from_utf8_lossy(&text).into_owned(),
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => String::new(),
        Err(cause) => return Some(Finding::fault(CHECK, format!("cannot read {}: {cause}", file.display()), mend)),
    };
    let servers = text.lines().filter_map(|line| line.trim().strip_prefix("nameserver")?.split_whitespace().next());
    let reachable: Vec<_> =
        servers.filter(|server| is_forwarded || !server.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())).collect();
    Some(match reachable.is_empty() {
        true => Finding::warning(CHECK, format!("{} names no server that a pod can reach", file.display()), mend),
        false => Finding::ok(CHECK, format!("{} names {}", file.display(), reachable.join(", "))),
    })
}
