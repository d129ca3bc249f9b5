//! Settings that upstream has no field for: `/etc/coracle/config.yaml`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coracle_base::{state_file, yaml};
use coracle_kubelet::config::Changes;
use coracle_kubelet::plugins::HostDevices;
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
    pub network: NetworkSettings,
    /// Devices offered to pods, by resource name.
    pub host_devices: BTreeMap<String, HostDevices>,
    pub images: ImageSettings,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuntimeHandler {
    pub path: PathBuf,
    /// Given before the runtime's subcommand.
    #[serde(default)]
    pub args: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkSettings {
    /// Whether the built-in bridge serves while there is no CNI configuration. Unset: on a standalone node.
    pub builtin: Option<bool>,
    /// The bridge's ranges, in place of the node's podCIDR.
    pub subnets: Vec<IpNet>,
    /// Destinations that see a pod's own address: the pod ranges of the other nodes.
    pub no_masquerade: Vec<IpNet>,
    pub mtu: Option<u32>,
    pub cni_conf_dir: Option<PathBuf>,
    pub cni_bin_dirs: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageSettings {
    pub registries_file: Option<PathBuf>,
    pub import_folder: Option<PathBuf>,
}

impl NetworkSettings {
    pub fn options(&self, standalone: bool) -> coracle_net::Options {
        let defaults = coracle_net::Options::default();
        coracle_net::Options {
            cni_conf_dir: self.cni_conf_dir.clone().unwrap_or(defaults.cni_conf_dir),
            cni_bin_dirs: if self.cni_bin_dirs.is_empty() { defaults.cni_bin_dirs } else { self.cni_bin_dirs.clone() },
            builtin: self.builtin.unwrap_or(standalone),
            subnets: self.subnets.clone(),
            await_pod_cidr: !standalone,
            no_masquerade: self.no_masquerade.clone(),
            mtu: self.mtu,
            ..defaults
        }
    }
}

impl Settings {
    /// The settings in force: the file's, the defaults without one, or the last good ones if it is invalid.
    pub fn load() -> Result<Self> {
        let saved = || state_file::load::<Self>(Path::new(LAST_GOOD), LAST_GOOD_VERSION);
        match Self::current() {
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
        let subnets = &self.network.subnets;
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
    fn settings_name_a_misspelt_or_bad_field() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}offlineStart: yes\r\nimages:\r\nnetwork: {subnet: 10.0.0.0/24}\r\n").unwrap();
        let (settings, warnings) = Settings::read(file.path()).unwrap();
        assert!(settings.offline_start && warnings[0].contains("network.subnet"), "{warnings:?}");
        std::fs::write(&file, "network: {subnets: [10.0.0.0]}").unwrap();
        assert!(format!("{:#}", Settings::read(file.path()).unwrap_err()).contains("network.subnets[0]"));
    }
}
