//! The kernel switches that the bridge needs.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use super::links::{BRIDGE, is_pod_link};

const IPV4: &str = "/proc/sys/net/ipv4/ip_forward";
const IPV6: &str = "/proc/sys/net/ipv6/conf/all/forwarding";
const INTERFACES: &str = "/proc/sys/net/ipv6/conf";

fn is(path: impl AsRef<Path>, value: &str) -> bool {
    fs::read_to_string(path).is_ok_and(|text| text.trim() == value)
}

/// Turns forwarding on, and notes each switch that it changes in the file `changes`.
pub fn enable(ipv6: bool, changes: &Path) -> io::Result<()> {
    let switch = if ipv6 { IPV6 } else { IPV4 };
    if is(switch, "1") {
        return Ok(());
    }
    let mut changes = fs::File::options().create(true).append(true).open(changes)?;
    writeln!(changes, "{switch}")?;
    if ipv6 {
        // At 1, a host that forwards ignores router advertisements, and would lose its own default route.
        for entry in fs::read_dir(INTERFACES)?.flatten().filter(|entry| entry.file_name() != "default") {
            let accept = entry.path().join("accept_ra");
            if !is_pod_link(&entry.file_name().to_string_lossy()) && is(&accept, "1") {
                writeln!(changes, "{}", accept.display())?;
                fs::write(accept, "2")?;
            }
        }
    }
    fs::write(switch, "1")
}

pub fn restore(changes: &Path) -> io::Result<()> {
    let Ok(text) = fs::read_to_string(changes) else { return Ok(()) };
    [IPV4, IPV6].into_iter().filter(|switch| text.contains(switch)).try_for_each(|switch| fs::write(switch, "0"))?;
    for accept in text.lines().filter(|path| path.starts_with(INTERFACES) && is(path, "2")) {
        fs::write(accept, "1")?;
    }
    fs::remove_file(changes)
}

/// Lets 127.0.0.1 reach a host port. Call it only once the rules keep pods away from the host's loopback.
pub fn route_localhost() -> io::Result<()> {
    match fs::write(format!("/proc/sys/net/ipv4/conf/{BRIDGE}/route_localnet"), "1") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        written => written,
    }
}
