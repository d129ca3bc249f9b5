//! Limits, and the files that hold them on each cgroup version.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use coracle_proto::cri::LinuxContainerResources;

use super::group::{Group, write};
use super::layout;

/// What to set on a group. `None` leaves a value as it is, and -1 lifts a limit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// In v1's units, 2 to 262144.
    pub cpu_shares: Option<u64>,
    /// Microseconds in each period.
    pub cpu_quota: Option<i64>,
    pub cpu_period: Option<u64>,
    pub memory: Option<i64>,
    /// Bytes that are never reclaimed. Ignored on v1.
    pub memory_min: Option<i64>,
    /// Bytes of swap, on top of `memory`.
    pub swap: Option<i64>,
    pub pids: Option<i64>,
    /// Bytes, by the kernel's name for the page size, such as `2MB`.
    pub hugepages: BTreeMap<String, u64>,
    pub cpuset_cpus: Option<String>,
    pub cpuset_mems: Option<String>,
    /// Further cgroup v2 files, by name. Ignored on v1.
    pub unified: BTreeMap<String, String>,
}

/// One value for one controller's file.
#[derive(Debug, PartialEq, Eq)]
struct Setting {
    controller: &'static str,
    file: String,
    value: String,
}

fn max_or(value: i64) -> String {
    if value < 0 { "max".into() } else { value.to_string() }
}

/// The kubelet's linear conversion, for pod and QoS groups.
pub(super) fn group_weight(shares: u64) -> u64 {
    1 + (shares.clamp(2, 262_144) - 2) * 9999 / 262_142
}

/// runc's conversion, which takes the default of v1 (1024) to the default of v2 (100).
fn container_weight(shares: u64) -> u64 {
    let log = (shares.clamp(2, 262_144) as f64).log2();
    (10f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0) - 1e-9).ceil().clamp(1.0, 10_000.0) as u64
}

impl Limits {
    pub(crate) fn of_container(resources: &LinuxContainerResources) -> Self {
        let given = |value: i64| (value != 0).then_some(value);
        let text = |value: &String| (!value.is_empty()).then(|| value.clone());
        let memory = given(resources.memory_limit_in_bytes);
        // CRI counts memory and swap together. A memory limit alone allows no swap.
        let swap = match (memory, resources.memory_swap_limit_in_bytes) {
            (_, ..0) | (Some(..0), _) => Some(-1),
            (Some(memory), both) => Some((both - memory).max(0)),
            (None, _) => None,
        };
        let shares = u64::try_from(resources.cpu_shares).ok().filter(|shares| *shares > 0);
        let mut unified = resources.unified.clone();
        if let Some(shares) = shares {
            unified.entry("cpu.weight".into()).or_insert_with(|| container_weight(shares).to_string());
        }
        Self {
            cpu_shares: shares,
            cpu_quota: given(resources.cpu_quota),
            cpu_period: u64::try_from(resources.cpu_period).ok().filter(|period| *period > 0),
            memory,
            memory_min: None,
            swap,
            pids: None,
            hugepages: resources.hugepage_limits.iter().map(|pages| (pages.page_size.clone(), pages.limit)).collect(),
            cpuset_cpus: text(&resources.cpuset_cpus),
            cpuset_mems: text(&resources.cpuset_mems),
            unified,
        }
    }

    fn settings(&self, v2: bool) -> Vec<Setting> {
        let mut all = Vec::new();
        let mut set = |controller, file: &str, value: Option<String>| {
            all.extend(value.map(|value| Setting { controller, file: file.into(), value }));
        };
        if v2 {
            let period = self.cpu_period.unwrap_or(100_000);
            set("cpu", "cpu.weight", self.cpu_shares.map(|shares| group_weight(shares).to_string()));
            set("cpu", "cpu.max", self.cpu_quota.map(|quota| format!("{} {period}", max_or(quota))));
            set("memory", "memory.max", self.memory.map(max_or));
            set("memory", "memory.min", self.memory_min.map(max_or));
            set("memory", "memory.swap.max", self.swap.map(max_or));
        } else {
            set("cpu", "cpu.shares", self.cpu_shares.map(|shares| shares.to_string()));
            set("cpu", "cpu.cfs_period_us", self.cpu_period.map(|period| period.to_string()));
            set("cpu", "cpu.cfs_quota_us", self.cpu_quota.map(|quota| quota.max(-1).to_string()));
            let both = self.memory.zip(self.swap).map(|(memory, swap)| match memory.min(swap) {
                ..0 => -1,
                _ => memory.saturating_add(swap),
            });
            // The kernel keeps the sum at or above the memory limit at every moment, so it is lifted meanwhile.
            set("memory", "memory.memsw.limit_in_bytes", both.map(|_| "-1".into()));
            set("memory", "memory.limit_in_bytes", self.memory.map(|memory| memory.max(-1).to_string()));
            set("memory", "memory.memsw.limit_in_bytes", both.map(|both| both.to_string()));
        }
        set("pids", "pids.max", self.pids.map(max_or));
        set("cpuset", "cpuset.cpus", self.cpuset_cpus.clone());
        set("cpuset", "cpuset.mems", self.cpuset_mems.clone());
        for (size, bytes) in &self.hugepages {
            let limit = if v2 { "max" } else { "limit_in_bytes" };
            set("hugetlb", &format!("hugetlb.{size}.{limit}"), Some(bytes.to_string()));
            // A mapping reserves its pages before it touches them, and would keep them from other pods.
            set("hugetlb", &format!("hugetlb.{size}.rsvd.{limit}"), Some(bytes.to_string()));
        }
        for (file, value) in self.unified.iter().filter(|_| v2) {
            set("", file, Some(value.clone()));
        }
        all
    }

    pub(crate) fn apply(&self, group: &Group) -> io::Result<()> {
        group.delegate_to_self();
        for Setting { controller, file, value } in self.settings(layout::get().is_v2()) {
            if file.contains('/') || file.starts_with("cgroup.") && !file.starts_with("cgroup.max.") {
                return Err(io::Error::new(ErrorKind::InvalidInput, format!("{file:?} is not a cgroup limit")));
            }
            let folder = group.folder(controller).ok_or_else(|| io::Error::from(ErrorKind::NotFound));
            match folder.and_then(|folder| write(&folder.join(&file), &value)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    // Without swap accounting or huge pages there is nothing to hold back.
                    let optional = controller == "hugetlb" || file.contains("swap") || file.contains("memsw");
                    if !optional && value != "max" && value != "-1" {
                        let cause = "the cgroup is gone, or the kernel does not offer that controller here";
                        return Err(io::Error::new(ErrorKind::NotFound, format!("cannot set {file}: {cause}")));
                    }
                }
                result => result?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(resources: LinuxContainerResources, v2: bool) -> BTreeMap<String, String> {
        Limits::of_container(&resources).settings(v2).into_iter().map(|set| (set.file, set.value)).collect()
    }

    #[test]
    fn weights_keep_the_ends_and_the_default() {
        assert_eq!([2, 1024, 262_144].map(container_weight), [1, 100, 10_000]);
        assert_eq!([2, 1024, 262_144].map(group_weight), [1, 39, 10_000]);
    }

    #[test]
    fn swap_is_apart_on_v2_and_a_sum_on_v1() {
        let resources = LinuxContainerResources {
            memory_limit_in_bytes: 100,
            memory_swap_limit_in_bytes: 130,
            cpu_quota: 5000,
            ..Default::default()
        };
        let v1 = files(resources.clone(), false);
        let v2 = files(resources, true);
        assert_eq!([&v2["memory.max"], &v2["memory.swap.max"], &v2["cpu.max"]], ["100", "30", "5000 100000"]);
        assert_eq!([&v1["memory.limit_in_bytes"], &v1["memory.memsw.limit_in_bytes"]], ["100", "130"]);
    }

    #[test]
    fn nothing_asked_sets_nothing() {
        assert!(files(LinuxContainerResources::default(), true).is_empty());
    }
}
