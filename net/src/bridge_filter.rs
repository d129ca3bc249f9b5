//! br_netfilter, without which a packet between two pods of one bridge passes no IP rule.

use std::fs;
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

/// It exists while the module is loaded.
const SWITCHES: &str = "/proc/sys/net/bridge";

/// Loads the module if need be. No request makes the kernel load this one, so its own loader is asked. It blocks.
pub fn load() -> io::Result<()> {
    if !Path::new(SWITCHES).exists()
        && let Ok(loader) = fs::read_to_string("/proc/sys/kernel/modprobe")
    {
        Command::new(loader.trim()).args(["-q", "br_netfilter"]).stdin(Stdio::null()).status().ok();
    }
    if Path::new(SWITCHES).exists() { Ok(()) } else { Err(io::Error::other("the module br_netfilter is missing")) }
}

/// For bridges that CNI plugins have made. The built-in one has switches of its own. It blocks.
pub(crate) fn enable_on_every_bridge() -> io::Result<()> {
    load()?;
    for name in ["bridge-nf-call-iptables", "bridge-nf-call-ip6tables"] {
        let switch = Path::new(SWITCHES).join(name);
        if fs::read_to_string(&switch)?.trim() != "1" {
            fs::write(switch, "1")?;
        }
    }
    Ok(())
}

/// Makes the bridges of pods filter. It blocks.
pub(crate) fn enable(has_cni_pods: bool) -> io::Result<()> {
    if has_cni_pods { enable_on_every_bridge() } else { load() }
}
