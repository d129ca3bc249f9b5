//! The kernel's version, features and cgroups.

use std::path::Path;

use coracle_kubelet::config::{CgroupDriver, Config};
use coracle_kubelet::node::machine::{number, text};
use coracle_runtime::cgroups::{Driver, Tree};
use rustix::io::Errno;
use rustix::mount::{FsOpenFlags, fsopen};

use super::finding::Finding;

/// For mount_setattr.
const OLDEST: (u32, u32) = (5, 12);
/// For id-mapped layers in an overlay.
const OLDEST_FOR_USER_NAMESPACES: (u32, u32) = (5, 19);
const NAMESPACES: [(&str, &str); 5] =
    [("net", "NET_NS"), ("ipc", "IPC_NS"), ("uts", "UTS_NS"), ("pid", "PID_NS"), ("cgroup", "CGROUPS")];

pub fn examine(config: &Config) -> Vec<Finding> {
    let mut findings = vec![version(&rustix::system::uname().release().to_string_lossy()), overlay(), namespaces()];
    findings.push(match number(&text("/proc/self/status"), "Seccomp_filters:") {
        Some(_) => Finding::ok("seccomp", "filters are supported"),
        None => Finding::warning(
            "seccomp",
            "the kernel has no filters, so a pod with a seccompProfile will not start",
            "Build the kernel with CONFIG_SECCOMP_FILTER.",
        ),
    });
    findings.extend(cgroups(config));
    if let Err(cause) = coracle_kubelet::config::check_host(config) {
        let mend = "The node will not start until the host or that field changes. `swapoff -a` lasts until a reboot.";
        findings.push(Finding::fault("host", format!("{cause:#}"), mend));
    }
    findings
}

fn version(release: &str) -> Finding {
    const CHECK: &str = "kernel";
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    let found = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    let install = |(major, minor)| format!("Install Linux {major}.{minor} or later.");
    if found < OLDEST {
        Finding::fault(CHECK, format!("Linux {release} is too old to start a container"), install(OLDEST))
    } else if found < OLDEST_FOR_USER_NAMESPACES {
        let detail = format!("Linux {release} cannot run pods with hostUsers: false");
        Finding::warning(CHECK, detail, install(OLDEST_FOR_USER_NAMESPACES))
    } else {
        Finding::ok(CHECK, format!("Linux {release}"))
    }
}

fn overlay() -> Finding {
    const CHECK: &str = "overlayfs";
    // Unlike /proc/filesystems, this finds a module that is not loaded yet.
    match fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC) {
        Ok(_) => Finding::ok(CHECK, "images can be mounted"),
        Err(Errno::NODEV) => Finding::fault(
            CHECK,
            "the kernel has no overlay file system",
            "Install the modules of the running kernel, or build it with CONFIG_OVERLAY_FS.",
        ),
        Err(cause) => Finding::fault(
            CHECK,
            format!("cannot begin a mount: {cause}"),
            "Run the node as the host's root, or in a privileged container: it needs CAP_SYS_ADMIN.",
        ),
    }
}

fn namespaces() -> Finding {
    const CHECK: &str = "namespaces";
    let has = |kind: &str| Path::new("/proc/self/ns").join(kind).exists();
    let options: Vec<_> = NAMESPACES.iter().filter(|(kind, _)| !has(kind)).map(|(_, option)| *option).collect();
    if !options.is_empty() {
        let mend = format!("Build the kernel with CONFIG_{}.", options.join(" and CONFIG_"));
        Finding::fault(CHECK, "the kernel lacks namespaces that every pod needs", mend)
    } else if !has("user") || text("/proc/sys/user/max_user_namespaces") == "0" {
        Finding::warning(
            CHECK,
            "user namespaces are off, so a pod with hostUsers: false will not start",
            "Raise the sysctl user.max_user_namespaces, on a kernel with CONFIG_USER_NS.",
        )
    } else {
        Finding::ok(CHECK, "network, IPC, UTS, PID, cgroup and user")
    }
}

fn cgroups(config: &Config) -> Vec<Finding> {
    const CHECK: &str = "cgroups";
    let tree = match Tree::open(Driver::Cgroupfs) {
        Ok(tree) => tree,
        Err(cause) => {
            let mend = "Run `mount -t cgroup2 cgroup2 /sys/fs/cgroup`; under OpenRC, `rc-update add cgroups`.";
            return vec![Finding::fault(CHECK, cause.to_string(), mend)];
        }
    };
    let mut findings = Vec::new();
    if tree.is_read_only() {
        let mend = "Mount /sys/fs/cgroup writable. A container must be privileged for that.";
        findings.push(Finding::fault(CHECK, "the cgroup file system is read-only", mend));
    }
    for (controller, is_needed, loss, mend) in [
        ("memory", true, "memory limits and eviction", "Boot with cgroup_enable=memory (Raspberry Pi: cmdline.txt)."),
        ("cpu", true, "CPU requests and limits", "Build the kernel with CONFIG_CFS_BANDWIDTH."),
        ("pids", false, "limits on processes", "Build the kernel with CONFIG_CGROUP_PIDS."),
        ("cpuset", false, "exclusive CPUs", "Boot with cgroup_enable=cpuset, on a kernel with CONFIG_CPUSETS."),
    ] {
        if !tree.has_controller(controller) {
            let finding = if is_needed { Finding::fault } else { Finding::warning };
            findings.push(finding(CHECK, format!("there is no {controller} controller, and so no {loss}"), mend));
        }
    }
    if config.cgroup_driver == CgroupDriver::Systemd && Driver::of_host() != Driver::Systemd {
        let detail = "cgroupDriver is systemd, which does not run here, so cgroupfs is used";
        findings.push(Finding::warning(CHECK, detail, "Set cgroupDriver: cgroupfs."));
    }
    if findings.is_empty() {
        let version = if tree.is_v2() { "v2" } else { "v1" };
        findings.push(Finding::ok(CHECK, format!("{version}, with cpu, cpuset, memory and pids")));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::super::finding::Status;
    use super::*;

    #[test]
    fn a_release_is_compared_by_its_numbers() {
        for (release, want) in [
            ("4.19.0-27-arm64", Status::Fault),
            ("5.4.17", Status::Fault),
            ("5.11.22", Status::Fault),
            ("5.12.0-rc1", Status::Warning),
            ("5.15.148-tegra", Status::Warning),
            ("5.19+", Status::Ok),
            ("6.1.0-40-amd64", Status::Ok),
            ("10.0", Status::Ok),
        ] {
            assert_eq!(version(release).status, want, "{release}");
        }
    }
}
