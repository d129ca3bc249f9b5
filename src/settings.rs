//! Settings that upstream has no field for: `/etc/coracle/config.yaml`.

mod joined;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coracle_base::{state_file, yaml};
use coracle_cluster::join::Membership;
use coracle_kubelet::config::Changes;
use coracle_kubelet::plugins::HostDevices;
use coracle_runtime::NriOptions;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tracing::{error, warn};

pub const SETTINGS_FILE: &str = "/etc/coracle/config.yaml";
const LAST_GOOD: &str = "/var/lib/coracle/last-good-settings.json";
const LAST_GOOD_VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    /// Keep the API server's pods on disk, and start them after a boot without it.
    pub offline_start: bool,
    /// Whether eviction ranks the pods of manifests like any others. Unset: with no cluster, one that is at fault goes.
    pub evict_static_pods: Option<bool>,
    /// Outside OCI runtimes, by RuntimeClass handler.
    pub runtime_handlers: BTreeMap<String, RuntimeHandler>,
    pub nri: NriSettings,
    pub network: NetworkSettings,
    /// Devices offered to pods, by resource name.
    pub host_devices: BTreeMap<String, HostDevices>,
    pub images: ImageSettings,
    pub applications: ApplicationSettings,
    pub tunnel: joined::TunnelSettings,
    /// Not of the file. It is here so that a node restarts for a change of it as for any other.
    #[serde(skip)]
    pub membership: Option<Membership>,
    /// Holds a bearer token that opens the metrics of the HTTPS port, and nothing else.
    pub metrics_token_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuntimeHandler {
    pub path: PathBuf,
    /// Given before the runtime's subcommand.
    #[serde(default)]
    pub args: Vec<String>,
}

/// Named as containerd names them.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NriSettings {
    disable: bool,
    socket_path: Option<PathBuf>,
    plugin_path: Option<PathBuf>,
    plugin_config_path: Option<PathBuf>,
}

impl NriSettings {
    pub fn options(&self) -> Option<NriOptions> {
        let defaults = NriOptions::default();
        (!self.disable).then(|| NriOptions {
            socket: self.socket_path.clone().unwrap_or(defaults.socket),
            plugin_folder: self.plugin_path.clone().unwrap_or(defaults.plugin_folder),
            config_folder: self.plugin_config_path.clone().unwrap_or(defaults.config_folder),
        })
    }

    fn validate(&self) -> Result<()> {
        let paths = [
            ("socketPath", &self.socket_path),
            ("pluginPath", &self.plugin_path),
            ("pluginConfigPath", &self.plugin_config_path),
        ];
        for (name, path) in paths {
            ensure!(path.iter().all(|path| path.is_absolute()), "nri.{name}: not absolute");
        }
        // The runtime replaces whatever has the socket's name.
        ensure!(!self.socket_path.iter().any(|path| path.is_dir()), "nri.socketPath: it is a folder");
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkSettings {
    /// Whether the built-in bridge serves while there is no CNI configuration. Unset: standalone, or with a backend.
    pub builtin: Option<bool>,
    /// Whether the node does kube-proxy's job. Unset: on a standalone node.
    pub services: Option<bool>,
    /// Whether the node enforces NetworkPolicies. Unset: on a standalone node.
    pub policy: Option<bool>,
    /// The login with which the network reads the cluster, in place of the node's own.
    pub kubeconfig: Option<PathBuf>,
    /// Node ports answer only on the host's addresses in these ranges, if there are any.
    pub node_port_addresses: Vec<IpNet>,
    /// The bridge's ranges, in place of the node's podCIDR.
    pub subnets: Vec<IpNet>,
    /// Destinations that see a pod's own address: the pod ranges of the other nodes.
    pub no_masquerade: Vec<IpNet>,
    pub mtu: Option<u32>,
    /// How the bridge's pods reach those of other nodes. Unset: the routes between nodes are the operator's.
    pub backend: Option<coracle_net::overlay::Backend>,
    /// The ranges from which every node's podCIDR is taken, if they are known.
    pub cluster_subnets: Vec<IpNet>,
    pub cni_conf_dir: Option<PathBuf>,
    pub cni_bin_dirs: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageSettings {
    pub registries_file: Option<PathBuf>,
    pub import_folder: Option<PathBuf>,
    #[serde(skip)]
    pub further_import_folders: Vec<PathBuf>,
}

/// For a box with no cluster.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ApplicationSettings {
    /// Where Services get their addresses.
    service_ranges: Vec<IpNet>,
    /// Where new claims get their folders.
    pub claims_folder: Option<PathBuf>,
}

impl Settings {
    /// Of a box with no cluster. Unless they are set, there is one for each family of its pods.
    pub fn service_ranges(&self) -> Vec<IpNet> {
        const IPV4: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(10, 96, 0, 0)), 16);
        const IPV6: IpNet = IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfd87, 0xc0ac, 0x96, 0, 0, 0, 0, 0)), 112);
        let pods_have = |ipv6| self.network.subnets.iter().any(|subnet| subnet.addr().is_ipv6() == ipv6);
        match (&self.applications.service_ranges[..], pods_have(false), pods_have(true)) {
            ([], _, false) => vec![IPV4],
            ([], false, true) => vec![IPV6],
            ([], true, true) => vec![IPV4, IPV6],
            (chosen, ..) => chosen.iter().map(IpNet::trunc).collect(),
        }
    }
}

impl ApplicationSettings {
    fn validate(&self, pod_ranges: &[IpNet]) -> Result<()> {
        let ranges = &self.service_ranges;
        ensure!(
            ranges.len() < 2 || matches!(ranges[..], [a, b] if a.addr().is_ipv4() != b.addr().is_ipv4()),
            "applications.serviceRanges: give one range, or one IPv4 and one IPv6 range"
        );
        for range in ranges {
            let bits = range.max_prefix_len() - range.prefix_len();
            ensure!(
                (2..=64).contains(&bits) && range.prefix_len() >= 8,
                "applications.serviceRanges: {range} is too small or too large"
            );
            let overlaps =
                pod_ranges.iter().any(|pods| pods.contains(&range.network()) || range.contains(&pods.network()));
            ensure!(!overlaps, "applications.serviceRanges: {range} overlaps network.subnets");
        }
        ensure!(self.claims_folder.iter().all(|path| path.is_absolute()), "applications.claimsFolder: not absolute");
        Ok(())
    }
}

impl NetworkSettings {
    pub fn options(&self, standalone: bool) -> coracle_net::Options {
        let defaults = coracle_net::Options::default();
        // It shares itself out among the pods by their addresses.
        let name_server = coracle_net::names::ADDRESSES.into_iter().filter(|_| standalone).map(IpNet::from);
        coracle_net::Options {
            cni_conf_dir: self.cni_conf_dir.clone().unwrap_or(defaults.cni_conf_dir),
            cni_bin_dirs: if self.cni_bin_dirs.is_empty() { defaults.cni_bin_dirs } else { self.cni_bin_dirs.clone() },
            builtin: self.builtin.unwrap_or(standalone || self.backend.is_some()),
            subnets: self.subnets.clone(),
            await_pod_cidr: !standalone,
            no_masquerade: self.no_masquerade.iter().copied().chain(name_server).collect(),
            cluster_subnets: self.cluster_subnets.clone(),
            mtu: self.mtu,
            ..defaults
        }
    }
}

impl Settings {
    /// The settings in force: the file's, the defaults without one, or the last good ones if it is invalid.
    pub fn load() -> Result<Self> {
        Ok(Self::load_written()?.with_membership(Membership::load()))
    }

    fn load_written() -> Result<Self> {
        let saved = || state_file::load::<Self>(Path::new(LAST_GOOD), LAST_GOOD_VERSION);
        match Self::written() {
            Ok((settings, warnings)) => {
                warnings.iter().for_each(|warning| warn!("{warning}"));
                if saved().unwrap_or_default() != settings
                    && let Err(cause) = state_file::save(Path::new(LAST_GOOD), LAST_GOOD_VERSION, &settings)
                {
                    warn!("cannot remember these settings in {LAST_GOOD}: {cause}");
                }
                Ok(settings)
            }
            Err(cause) => match saved() {
                Some(settings) => {
                    error!("the settings are refused, and the last good ones are used: {cause:#}");
                    Ok(settings)
                }
                None => Err(cause),
            },
        }
    }

    /// What the file says now, with its warnings.
    pub fn current() -> Result<(Self, Vec<String>)> {
        Self::written().map(|(settings, warnings)| (settings.with_membership(Membership::load()), warnings))
    }

    fn written() -> Result<(Self, Vec<String>)> {
        if Path::new(SETTINGS_FILE).exists() { Self::read(Path::new(SETTINGS_FILE)) } else { Ok(<_>::default()) }
    }

    /// Reads one file. Returns warnings too.
    pub fn read(path: &Path) -> Result<(Self, Vec<String>)> {
        let mut warnings = Vec::new();
        let mut read = || {
            let mut documents = yaml::parse(&yaml::read(path)?)?;
            ensure!(documents.len() <= 1, "expected one document, found {}", documents.len());
            let Some(document) = documents.pop() else { return Ok(Self::default()) };
            let decoded = document.decode::<Self>(yaml::Dialect::GoYaml)?;
            warnings.extend(decoded.warnings().map(|warning| format!("{}: {warning}", path.display())));
            let settings = decoded.value;
            settings.validate()?;
            anyhow::Ok(settings)
        };
        Ok((read().with_context(|| path.display().to_string())?, warnings))
    }

    fn validate(&self) -> Result<()> {
        for (name, devices) in &self.host_devices {
            ensure!(name.contains('/'), "hostDevices: {name:?} needs a domain, as in example.com/serial");
            ensure!(devices.paths.iter().all(|path| path.starts_with('/')), "hostDevices.{name}.paths: not absolute");
            ensure!(devices.shares.is_none_or(|n| (1..=1000).contains(&n)), "hostDevices.{name}.shares: not 1 to 1000");
        }
        self.nri.validate()?;
        let subnets = &self.network.subnets;
        self.applications.validate(subnets)?;
        ensure!(
            subnets.len() < 2 || matches!(subnets[..], [a, b] if a.addr().is_ipv4() != b.addr().is_ipv4()),
            "network.subnets: give one range, or one IPv4 and one IPv6 range"
        );
        for subnet in subnets {
            ensure!(
                subnet.max_prefix_len() - subnet.prefix_len() >= 2,
                "network.subnets: {subnet} has no room for a pod"
            );
        }
        ensure!(self.network.mtu.is_none_or(|mtu| (576..=65535).contains(&mtu)), "network.mtu: not 576 to 65535");
        Ok(())
    }
}

/// Returns once the settings file is valid and says something else than `in_force`, which it may do already.
pub async fn changed(in_force: &Settings) -> Result<()> {
    let mut changes = Changes::new(Some(SETTINGS_FILE.into()), None)?;
    if Settings::current().is_ok_and(|(settings, _)| settings != *in_force) {
        return Ok(());
    }
    loop {
        changes.next().await;
        match Settings::current() {
            Ok((settings, _)) if settings != *in_force => return Ok(()),
            Ok((_, warnings)) => warnings.iter().for_each(|warning| warn!("{warning}")),
            Err(cause) => error!("the new settings are refused, and the last good ones stay: {cause:#}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn services_get_addresses_that_the_pods_can_reach() {
        let ranges = |subnets: &[&str]| {
            let mut settings = Settings::default();
            settings.network.subnets = subnets.iter().map(|subnet| subnet.parse().unwrap()).collect();
            settings.service_ranges().iter().map(|range| range.addr().is_ipv6()).collect::<Vec<_>>()
        };
        let found = [ranges(&[]), ranges(&["fd00::/64"]), ranges(&["fd00::/64", "10.1.0.0/24"])];
        assert_eq!(found, [vec![false], vec![true], vec![false, true]]);
    }

    #[test]
    fn settings_name_a_misspelt_or_bad_field() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}offlineStart: yes\r\nimages:\r\nnetwork: {subnet: 10.0.0.0/24}\r\n").unwrap();
        let (settings, warnings) = Settings::read(file.path()).unwrap();
        assert!(settings.offline_start && warnings[0].contains("network.subnet"), "{warnings:?}");
        std::fs::write(&file, "network: {subnets: [10.0.0.0]}").unwrap();
        assert!(format!("{:#}", Settings::read(file.path()).unwrap_err()).contains("network.subnets[0]"));
    }
}
