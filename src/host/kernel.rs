//! Kernel settings and limits that the kubelet checks or sets.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use coracle_kubelet::config::Config;
use coracle_kubelet::node::machine::text;
use rustix::fs::{AtFlags, CWD, statat};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, OpenTreeFlags, UnmountFlags, open_tree};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::{debug, warn};

const SETTINGS: [(&str, &str); 6] = [
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.keys.root_maxbytes", "25000000"),
];
const HINT_CHAIN: &str = "KUBE-IPTABLES-HINT";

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
    let hard = getrlimit(Resource::Nofile).maximum;
    let wanted = Some(config.max_open_files).filter(|files| *files > 0).or(hard);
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

/// Takes away the mount that `share` made, which shows the very folder that it covers.
fn unshare(folder: &Path) -> std::io::Result<()> {
    let Ok(folder) = folder.canonicalize() else { return Ok(()) };
    let Some((parent, name)) = folder.parent().zip(folder.file_name()) else { return Ok(()) };
    // A copy of the parent's mount alone has nothing mounted over the folder.
    let bare = open_tree(CWD, parent, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    let covered = statat(&bare, name, AtFlags::empty())?;
    let shown = statat(CWD, &folder, AtFlags::empty())?;
    if (covered.st_dev, covered.st_ino) != (shown.st_dev, shown.st_ino) {
        return Ok(());
    }
    match rustix::mount::unmount(&folder, UnmountFlags::NOFOLLOW) {
        // It is no mount, or one that someone else still uses.
        Ok(()) | Err(Errno::INVAL | Errno::BUSY) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// The host's own iptables knows its mode. `action` fails if it has been done already. False if there is no iptables.
fn ask_iptables(action: &str) -> bool {
    let run = |program| {
        let mut command = Command::new(program);
        let output = command.args(["-w", "5", "-t", "mangle", action, HINT_CHAIN]).stdin(Stdio::null()).output();
        output.inspect(|output| debug!("{program} {action} {HINT_CHAIN}: {output:?}")).is_ok()
    };
    let found = run("iptables");
    if found {
        run("ip6tables");
    }
    found
}

/// kube-proxy and network add-ons look for this chain to choose between iptables-legacy and iptables-nft.
pub fn make_hint_chains() {
    if !ask_iptables("-N")
        && let Err(cause) = coracle_net::ensure_chain("mangle", HINT_CHAIN)
    {
        warn!("cannot make the chain {HINT_CHAIN}: {cause}");
    }
}

/// Removes the hint chains and the root folder's mount. The kernel's settings stay until the next boot.
pub fn undo(config: &Config) -> Result<()> {
    ask_iptables("-X");
    coracle_net::remove_chain("mangle", HINT_CHAIN).with_context(|| format!("cannot remove the chain {HINT_CHAIN}"))?;
    unshare(&config.root_dir).with_context(|| format!("cannot unmount {}", config.root_dir.display()))
}
