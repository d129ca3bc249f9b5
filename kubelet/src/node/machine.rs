//! What the kernel says of this machine.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::NodeSystemInfo;

use crate::config::{self, Config};

/// Sizes are in bytes.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub cpus: i64,
    pub memory: i64,
    pub swap: i64,
    /// The total by page size.
    pub huge_pages: BTreeMap<i64, i64>,
    /// Of the file system that holds the root folder.
    pub storage: i64,
}

impl Machine {
    pub fn read(root_dir: &Path) -> Self {
        let meminfo = text("/proc/meminfo");
        let online = config::cpu_list(&text("/sys/devices/system/cpu/online")).map_or(0, |cpus| cpus.len());
        let visible = || std::thread::available_parallelism().map_or(1, usize::from);
        let disk = root_dir.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
        Self {
            cpus: if online > 0 { online } else { visible() } as i64,
            memory: kibibytes(&meminfo, "MemTotal:").unwrap_or(0) as i64,
            swap: kibibytes(&meminfo, "SwapTotal:").unwrap_or(0) as i64,
            huge_pages: huge_page_pools(Path::new("/sys/kernel/mm/hugepages")),
            storage: disk.map_or(0, |disk| (disk.f_blocks * disk.f_frsize) as i64),
        }
    }
}

/// The bytes of huge pages by page size, from the machine's or a NUMA node's `hugepages` folder.
pub fn huge_page_pools(folder: &Path) -> BTreeMap<i64, i64> {
    let pool = |entry: std::fs::DirEntry| {
        let size: i64 = entry.file_name().to_str()?.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        Some((size * 1024, size * 1024 * text(entry.path().join("nr_hugepages")).parse::<i64>().ok()?))
    };
    std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(pool).collect()
}

/// A small file without its final newline; empty if it cannot be read.
pub fn text(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// The number that follows `key` at the start of a line.
pub fn number(table: &str, key: &str) -> Option<u64> {
    let mut line = table.lines().map(str::split_whitespace).find(|words| words.clone().next() == Some(key))?;
    line.nth(1)?.parse().ok()
}

/// A line of `/proc/meminfo`, in bytes.
pub fn kibibytes(table: &str, key: &str) -> Option<u64> {
    number(table, key).map(|size| size * 1024)
}

/// The processor's name in Go.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "x86" => "386",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}

/// The part of `status.nodeInfo` that lasts as long as the boot.
pub fn info(config: &Config) -> NodeSystemInfo {
    let first = |paths: &[PathBuf]| paths.iter().map(text).find(|text| !text.is_empty()).unwrap_or_default();
    let uuids = [
        "/sys/class/dmi/id/product_uuid",
        "/proc/device-tree/system-id",
        "/proc/device-tree/vm,uuid",
        "/etc/machine-id",
    ];
    let release = first(&["/etc/os-release", "/usr/lib/os-release"].map(PathBuf::from));
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    NodeSystemInfo {
        architecture: architecture().into(),
        operating_system: "linux".into(),
        os_image: system.map_or("Unknown", |name| name.trim_matches(['"', '\''])).into(),
        kernel_version: rustix::system::uname().release().to_string_lossy().into_owned(),
        kubelet_version: config::KUBELET_VERSION.into(),
        boot_id: first(&config.boot_id_file),
        machine_id: first(&config.machine_id_file),
        system_uuid: first(&uuids.map(PathBuf::from)).trim_end_matches('\0').into(),
        ..NodeSystemInfo::default()
    }
}
