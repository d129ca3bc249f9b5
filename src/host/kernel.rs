//! Kernel settings and limits that the kubelet checks or sets.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use rustix::mount::MountPropagationFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::{debug, warn};

use crate::config::Config;
use crate::node::machine::text;

const SETTINGS: [(&str, &str); 6] = [
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.keys.root_maxbytes", "25000000"),
];
const HINT_CHAIN: &str = "KUBE-IPTABLES-HINT";

pub fn check(config: &Config) -> Result<()> {
    let swaps = text("/proc/swaps");
    let swaps: Vec<_> = swaps.lines().skip(1).filter_map(|line| line.split_whitespace().next()).collect();
    // A box that only runs manifests has no scheduler for swap to mislead, and many come with zram.
    ensure!(
        swaps.is_empty() || !config.fail_swap_on || config.kubeconfig.is_none(),
        "swap is on ({}): turn it off, or set failSwapOn: false",
        swaps.join(", ")
    );
    let v2 = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    ensure!(v2 || !config.fail_cgroup_v1, "this host uses cgroup v1, and failCgroupV1 is set");
    Ok(())
}

pub fn tune(config: &Config) -> Result<()> {
    for (name, wanted) in SETTINGS {
        let path = format!("/proc/sys/{}", name.replace('.', "/"));
        let found = text(&path);
        if found.is_empty() || found == wanted {
            continue;
        }
        ensure!(
            !config.protect_kernel_defaults,
            "{name} is {found}, not {wanted}, and protectKernelDefaults forbids setting it"
        );
        if let Err(cause) = std::fs::write(&path, wanted) {
            warn!("cannot set {name} to {wanted}: {cause}");
        }
    }
    if let Err(cause) = std::fs::write("/proc/self/oom_score_adj", config.oom_score_adj.to_string()) {
        warn!("cannot set oomScoreAdj to {}: {cause}", config.oom_score_adj);
    }
    let (wanted, hard) = (Some(config.max_open_files), getrlimit(Resource::Nofile).maximum);
    if let Err(cause) = setrlimit(Resource::Nofile, Rlimit { current: wanted, maximum: wanted.max(hard) }) {
        warn!("cannot raise maxOpenFiles to {}, so it is {}: {cause}", config.max_open_files, hard.unwrap_or(0));
        let _ = setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard });
    }
    if let Err(cause) = share(&config.root_dir) {
        warn!("cannot make {} a shared mount, which CSI drivers need: {cause}", config.root_dir.display());
    }
    Ok(())
}

/// Mounts that a driver's container makes under the root folder must reach the host.
fn share(folder: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let folder = folder.canonicalize()?;
    let mounts = text("/proc/self/mountinfo");
    let holder = |line: &str| {
        let point = line.split(' ').nth(4)?.replace(r"\040", " ");
        folder.starts_with(&point).then(|| (point.len(), line.contains(" shared:")))
    };
    if let Some((length, false)) = mounts.lines().filter_map(holder).max_by_key(|(length, _)| *length) {
        if length != folder.as_os_str().len() {
            rustix::mount::mount_bind_recursive(&folder, &folder)?;
        }
        rustix::mount::mount_change(&folder, MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
    }
    Ok(())
}

/// kube-proxy and network add-ons look for this chain to choose between iptables-legacy and iptables-nft.
pub fn make_hint_chains() {
    // The host's own iptables knows its mode. It fails if the chain is there already.
    let make = |program| {
        let mut command = Command::new(program);
        command.args(["-w", "5", "-t", "mangle", "-N", HINT_CHAIN]).stdin(Stdio::null()).output()
    };
    match make("iptables") {
        Ok(output) => debug!("iptables -N {HINT_CHAIN}: {output:?}; ip6tables: {:?}", make("ip6tables")),
        Err(_) => {
            if let Err(cause) = coracle_net::ensure_chain("mangle", HINT_CHAIN) {
                warn!("cannot make the chain {HINT_CHAIN}: {cause}");
            }
        }
    }
}
