//! The box as it is before it joins.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coracle_apps::Inventory;
use coracle_base::yaml;
use coracle_cluster::join::{Applicant, NodeOptions, Progress};
use coracle_cluster::k3s::previous;
use coracle_kubelet::config::{Config, Flags};
use ipnet::IpNet;

use crate::settings::Settings;
use crate::wiring::apps;
use crate::wiring::joined::{self, Addresses};

/// So many of the box's own applications are named.
const MOST_NAMED: usize = 10;

pub struct Site {
    /// Those of a node with no cluster.
    pub flags: Flags,
    pub config: Config,
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let visible = entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    let mut files: Vec<_> = visible.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    files.sort();
    files
}

pub fn cni_configurations(folder: &Path) -> Vec<PathBuf> {
    let is_cni =
        |file: &PathBuf| file.extension().is_some_and(|end| ["conf", "conflist", "json"].iter().any(|cni| end == *cni));
    files_in(folder).into_iter().filter(is_cni).collect()
}

impl Site {
    pub fn read(flags: &Flags) -> Result<Self> {
        if let Some(kubeconfig) = flags.path("kubeconfig").filter(|file| file.exists()) {
            bail!(
                "this box is a node of a cluster already, by {}: undo that first, for instance with `kubeadm reset`",
                kubeconfig.display()
            );
        }
        ensure!(!previous::is_server(), "this box is a k3s server, which coracle cannot replace: join another box");
        let mut flags = flags.clone().without("kubeconfig").without("bootstrap-kubeconfig");
        // With the package for kubeadm, the service waits for this file.
        if flags.path("config").is_some_and(|file| !file.exists()) {
            flags = flags.without("config");
        }
        let (config, _) = Config::load(&flags).context("this box's own configuration")?;
        Ok(Self { flags, config })
    }

    /// What holds where the line says nothing.
    pub fn node_options(&self, is_k3s: bool) -> NodeOptions {
        let name = previous::node_name().filter(|_| is_k3s).unwrap_or_else(|| self.config.node_name.clone());
        NodeOptions { name, ..NodeOptions::default() }
    }

    pub async fn applicant(&self, node: NodeOptions, approval_timeout: Duration) -> Result<Applicant> {
        let (config, _) = Config::load(&joined::node_flags(self.flags.clone(), &node, []))?;
        let network = Settings::current()?.0.network.options(false);
        Ok(Applicant {
            node,
            addresses: Addresses::new(&config).current().await,
            links: links(),
            cni_configuration: cni_configurations(&network.cni_conf_dir).into_iter().next(),
            cni_plugin_folders: network.cni_bin_dirs,
            approval_timeout,
        })
    }

    pub fn has_applications(&self) -> bool {
        !self.manifests().is_empty() || !Inventory::read(&apps::state_folder()).workloads.is_empty()
    }

    fn manifests(&self) -> Vec<PathBuf> {
        let own = self.config.static_pod_path.iter();
        own.flat_map(|path| if path.is_file() { vec![path.clone()] } else { files_in(path) }).collect()
    }

    pub fn tell_of_applications(&self, progress: &dyn Progress) {
        let documents = self.manifests().into_iter().flat_map(|file| yaml::documents(&yaml::read(&file)?));
        let objects = documents.flatten().flat_map(|it| it["items"].as_array().cloned().unwrap_or_else(|| vec![it]));
        let pods = objects.filter(|it| it["kind"] == "Pod");
        let pods: Vec<_> = pods.filter_map(|it| it["metadata"]["name"].as_str().map(String::from)).collect();
        if !pods.is_empty() {
            progress.step(&format!(
                "This box's own pods restart once and go on as static pods, unless they use a ConfigMap, a Secret or \
                 a claim: {}.",
                named(&pods)
            ));
        }
        let Inventory { workloads, claims } = Inventory::read(&apps::state_folder());
        if !workloads.is_empty() {
            progress.warn(&format!(
                "This box's own workloads stop until `coracle leave`, as do its Services and ConfigMaps: {}. To run \
                 them in the cluster, apply their files with kubectl.",
                named(&workloads)
            ));
        }
        if !claims.is_empty() {
            let claims: Vec<_> = claims.iter().map(|(key, folder)| format!("{key} in {}", folder.display())).collect();
            progress.step(&format!("This box's claims stay, with their data: {}.", named(&claims)));
        }
    }
}

fn named(all: &[impl ToString]) -> String {
    let names: Vec<_> = all.iter().take(MOST_NAMED).map(ToString::to_string).collect();
    names.join(", ") + if all.len() > MOST_NAMED { " and more" } else { "" }
}

pub fn links() -> Vec<IpNet> {
    let ip = |socket: nix::sys::socket::SockaddrStorage| {
        let v4 = socket.as_sockaddr_in().map(|v4| v4.ip().into());
        v4.or(socket.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    let network =
        |entry: nix::ifaddrs::InterfaceAddress| IpNet::with_netmask(ip(entry.address?)?, ip(entry.netmask?)?).ok();
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(network).collect()
}
