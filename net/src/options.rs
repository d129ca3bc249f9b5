//! The settings of the pod network.

use std::path::PathBuf;

use ipnet::IpNet;

#[derive(Clone, Debug)]
pub struct Options {
    /// Must outlive a reboot, as the plugins' address leases do.
    pub state_dir: PathBuf,
    pub cni_conf_dir: PathBuf,
    pub cni_bin_dirs: Vec<PathBuf>,
    /// Whether the built-in bridge serves while there is no CNI configuration.
    pub builtin: bool,
    /// The bridge's ranges. Without any it takes the pod CIDR, or else 10.87.0.0/16.
    pub subnets: Vec<IpNet>,
    /// Whether the bridge waits for a pod CIDR rather than take its default range.
    pub await_pod_cidr: bool,
    /// Destinations that see a pod's own address.
    pub no_masquerade: Vec<IpNet>,
    /// The ranges from which every node's pod range is taken, if they are known.
    pub cluster_subnets: Vec<IpNet>,
    pub mtu: Option<u32>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            state_dir: "/var/lib/coracle/net".into(),
            cni_conf_dir: "/etc/cni/net.d".into(),
            cni_bin_dirs: vec!["/opt/cni/bin".into(), "/usr/lib/cni".into(), "/usr/libexec/cni".into()],
            builtin: false,
            subnets: Vec::new(),
            await_pod_cidr: false,
            no_masquerade: Vec::new(),
            cluster_subnets: Vec::new(),
            mtu: None,
        }
    }
}
