//! A node that `coracle join` has made: its flags, and what it keeps up on its Node object.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::time::Duration;

use coracle_base::task;
use coracle_cluster::api::Client;
use coracle_cluster::join::{self, Cluster, Membership};
use coracle_cluster::k3s::{ServerConfig, previous};
use coracle_kubelet::config::{Config, Flags};
use coracle_kubelet::node::{AddressChooser, Node};
use coracle_proto::cri::Cri;
use coracle_runtime::Runtime;
use nix::sys::signal::Signal;
use tokio::sync::watch;
use tracing::{info, warn};

use super::pod_ranges::stop_sandbox;

/// The operator's changes to the cluster's kubelet configuration.
const DROP_INS: &str = "/etc/coracle/kubelet.d";
/// Exists while pods from before the join may still have the addresses and the name server of a box with no cluster.
pub const EARLIER_PODS: &str = "/var/lib/coracle/cluster/earlier-pods";
/// What was right for a port that only the box itself could reach.
const STANDALONE_FLAGS: [&str; 8] = [
    "address",
    "anonymous-auth",
    "authentication-token-webhook",
    "authorization-mode",
    "bootstrap-kubeconfig",
    "client-ca-file",
    "read-only-port",
    "pod-cidr",
];
const ADDRESS_CHECK: Duration = Duration::from_secs(10);

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

/// The service's own flags with the membership's over them, so that joining and leaving change no unit file.
pub fn flags(own: Flags, membership: Option<&Membership>) -> Flags {
    let Some(membership) = membership else { return own };
    let mut flags = STANDALONE_FLAGS
        .into_iter()
        .fold(own, Flags::without)
        .with("config", Membership::kubelet_config().to_string_lossy())
        .with("config-dir", if Path::new(DROP_INS).is_dir() { DROP_INS } else { "" })
        .with("kubeconfig", join::files().kubeconfig().to_string_lossy())
        .with("cert-dir", join::FOLDER);
    flags = node_flags(flags, &membership.node, membership.labels());
    if let Cluster::K3s(config) = &membership.cluster {
        flags = flags.with("cluster-dns", list(&config.dns)).with("cluster-domain", &config.domain);
        if config.cloud_controller {
            flags = flags.with("cloud-provider", "external");
        }
        let has_providers = Path::new(previous::CREDENTIAL_PROVIDER_CONFIG).is_file()
            && Path::new(previous::CREDENTIAL_PROVIDERS).is_dir();
        if has_providers && flags.path("image-credential-provider-config").is_none() {
            flags = flags.with("image-credential-provider-config", previous::CREDENTIAL_PROVIDER_CONFIG);
            flags = flags.with("image-credential-provider-bin-dir", previous::CREDENTIAL_PROVIDERS);
        }
    }
    flags
}

/// Adds the node's name, addresses and taints, and `labels`.
pub fn node_flags(
    mut flags: Flags,
    node: &join::NodeOptions,
    labels: impl IntoIterator<Item = (String, String)>,
) -> Flags {
    for (flag, value) in [
        ("hostname-override", node.name.clone()),
        ("node-ip", list(&node.addresses)),
        ("register-with-taints", list(&node.taints)),
        ("node-labels", list(labels.into_iter().map(|(key, value)| format!("{key}={value}")))),
    ] {
        if !value.is_empty() {
            flags = if flag == "node-labels" { flags.and(flag, value) } else { flags.with(flag, value) };
        }
    }
    flags
}

/// At the first start after a join, moves the box's own pods to the cluster's network.
pub async fn restart_earlier_pods(cri: &Cri, own: Option<&Runtime>) {
    if !Path::new(EARLIER_PODS).exists() || Membership::load().is_none() {
        return;
    }
    let stop = async {
        let sandboxes = cri.runtime.list_pod_sandbox(Default::default()).await?.items;
        futures::future::try_join_all(sandboxes.into_iter().map(|sandbox| stop_sandbox(cri, sandbox.id))).await?;
        if let Some(own) = own {
            own.stop_name_server().await?;
        }
        anyhow::Ok(std::fs::remove_file(EARLIER_PODS)?)
    };
    if let Err(cause) = stop.await {
        warn!("cannot move the box's own pods to the cluster's network: {cause:#}");
    }
}

/// The host's addresses, which a Node that a cloud controller looks after does not follow by itself.
pub struct Addresses([(AddressChooser, Config); 2]);

impl Addresses {
    pub fn new(config: &Config) -> Self {
        Self([IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()].map(|family| {
            let mut config = config.clone();
            if config.node_ips.is_empty() {
                config.node_ips = vec![family];
            }
            (AddressChooser::default(), config)
        }))
    }

    /// Those of `--node-ip`, or else the best of each family.
    pub async fn current(&mut self) -> Vec<IpAddr> {
        let mut all = Vec::new();
        for (chooser, config) in &mut self.0 {
            let further: Vec<_> = chooser.choose(config).await.into_iter().filter(|ip| !all.contains(ip)).collect();
            all.extend(further);
        }
        all
    }
}

/// Keeps the Node's labels and annotations, also on one that is registered anew. Returns the addresses that they give.
pub async fn describe(
    client: Client,
    membership: Membership,
    config: &Config,
    node: &Node,
    tunnel_offers_more: bool,
) -> watch::Receiver<Vec<IpAddr>> {
    let pod_ranges = membership.network().pod_ranges;
    let mut host = matches!(membership.cluster, Cluster::K3s(_)).then(|| Box::new(Addresses::new(config)));
    let look = async move |host: &mut Option<Box<Addresses>>| match host {
        Some(host) => join::node::of_families(&host.current().await, &pod_ranges),
        None => Vec::new(),
    };
    let (sender, addresses) = watch::channel(look(&mut host).await);
    let mut facts = node.facts();
    task::spawn(async move {
        let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let mut told = None;
        loop {
            let now = look(&mut host).await;
            // A box that is between two leases has no address to tell.
            if now.iter().any(|ip| !ip.is_loopback()) && *sender.borrow() != now {
                sender.send_replace(now);
            }
            let metadata = membership.metadata(&sender.borrow(), &host_name, tunnel_offers_more);
            let wanted = facts.borrow_and_update().uid.clone().map(|uid| (uid, metadata));
            if let Some((_, metadata)) = wanted.as_ref().filter(|_| wanted != told) {
                join::node::patch_metadata(&client, &membership.node.name, metadata).await;
                told = wanted;
            }
            tokio::select! {
                Ok(()) = facts.changed() => {}
                () = tokio::time::sleep(ADDRESS_CHECK), if host.is_some() => {}
                else => return,
            }
        }
    });
    addresses
}

/// Stores what a k3s server now says, if that is news, and has the node restart in place with it.
pub fn adopt(membership: &Membership, config: ServerConfig) {
    let mut changed = membership.clone();
    changed.cluster = Cluster::K3s(config);
    if changed != *membership {
        info!("the k3s server's settings have changed");
        if let Err(cause) = changed.save().and_then(|()| Ok(nix::sys::signal::raise(Signal::SIGHUP)?)) {
            warn!("cannot take the server's new settings: {cause:#}");
        }
    }
}
