//! A group's figures, in the same terms on both cgroup versions.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use coracle_proto::cri::{PsiData, PsiStats};

use super::{Group, layout};

/// Counters and gauges, in bytes and nanoseconds. What the kernel does not offer is zero or `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stats {
    pub cpu_usage_ns: u64,
    pub cpu_periods: u64,
    pub cpu_throttled_periods: u64,
    pub cpu_throttled_ns: u64,
    pub memory_usage: u64,
    /// Usage without the inactive file cache.
    pub memory_working_set: u64,
    pub memory_rss: u64,
    pub memory_cache: u64,
    pub memory_limit: Option<u64>,
    pub page_faults: u64,
    pub major_page_faults: u64,
    pub swap_usage: u64,
    pub swap_limit: Option<u64>,
    /// Tasks, threads included.
    pub pids: u64,
    /// By device, as `major:minor`.
    pub block_io: BTreeMap<String, BlockIo>,
    pub cpu_pressure: Option<PsiStats>,
    pub memory_pressure: Option<PsiStats>,
    pub io_pressure: Option<PsiStats>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockIo {
    pub reads: u64,
    pub writes: u64,
    pub read_bytes: u64,
    pub write_bytes: u64,
}

/// The number after `name` in a file of `name value` lines.
pub(super) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.trim().parse().ok())
}

/// The value of `name=value` in a line.
fn keyed<T: std::str::FromStr + Default>(line: &str, name: &str) -> T {
    line.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')?.parse().ok()).unwrap_or_default()
}

fn pressure(text: &str) -> PsiStats {
    let line = |kind| {
        text.lines().find(|line| line.starts_with(kind)).map(|line| PsiData {
            total: keyed::<u64>(line, "total").saturating_mul(1000),
            avg10: keyed(line, "avg10"),
            avg60: keyed(line, "avg60"),
            avg300: keyed(line, "avg300"),
        })
    };
    PsiStats { full: line("full"), some: line("some") }
}

/// A file that holds one number. v1 says "no limit" with a huge one, v2 with a word.
fn number(group: &Group, controller: &str, file: &str) -> Option<u64> {
    group.read(controller, file)?.trim().parse().ok().filter(|value| *value < 1 << 62)
}

impl Stats {
    pub(crate) fn read(group: &Group) -> io::Result<Self> {
        let cpu = group.read("cpu", "cpu.stat");
        let memory = group.read("memory", "memory.stat");
        if cpu.is_none() && memory.is_none() {
            return Err(io::Error::new(ErrorKind::NotFound, "no such cgroup"));
        }
        let cpu = cpu.unwrap_or_default();
        let memory = memory.unwrap_or_default();
        let mut stats = Self {
            cpu_periods: field(&cpu, "nr_periods").unwrap_or(0),
            cpu_throttled_periods: field(&cpu, "nr_throttled").unwrap_or(0),
            pids: number(group, "pids", "pids.current").unwrap_or(0),
            ..Self::default()
        };
        if layout::get().is_v2() {
            stats.read_v2(group, &cpu, &memory);
        } else {
            stats.read_v1(group, &cpu, &memory);
        }
        Ok(stats)
    }

    fn read_v2(&mut self, group: &Group, cpu: &str, memory: &str) {
        let of = |name| field(memory, name).unwrap_or(0);
        self.cpu_usage_ns = field(cpu, "usage_usec").unwrap_or(0) * 1000;
        self.cpu_throttled_ns = field(cpu, "throttled_usec").unwrap_or(0) * 1000;
        self.memory_rss = of("anon");
        self.memory_cache = of("file");
        // The root has no memory.current.
        self.memory_usage = number(group, "", "memory.current").unwrap_or(of("anon") + of("file"));
        self.memory_working_set = self.memory_usage.saturating_sub(of("inactive_file"));
        self.memory_limit = number(group, "", "memory.max");
        self.page_faults = of("pgfault");
        self.major_page_faults = of("pgmajfault");
        self.swap_usage = number(group, "", "memory.swap.current").unwrap_or(0);
        self.swap_limit = number(group, "", "memory.swap.max");
        for line in group.read("", "io.stat").unwrap_or_default().lines() {
            let [reads, writes, read_bytes, write_bytes] = ["rios", "wios", "rbytes", "wbytes"].map(|n| keyed(line, n));
            let device = line.split(' ').next().unwrap_or_default();
            self.block_io.insert(device.into(), BlockIo { reads, writes, read_bytes, write_bytes });
        }
        [self.cpu_pressure, self.memory_pressure, self.io_pressure] =
            ["cpu.pressure", "memory.pressure", "io.pressure"]
                .map(|file| group.read("", file).as_deref().map(pressure));
    }

    fn read_v1(&mut self, group: &Group, cpu: &str, memory: &str) {
        let of = |name| field(memory, name).unwrap_or(0);
        self.cpu_usage_ns = number(group, "cpuacct", "cpuacct.usage").unwrap_or(0);
        self.cpu_throttled_ns = field(cpu, "throttled_time").unwrap_or(0);
        self.memory_rss = of("total_rss");
        self.memory_cache = of("total_cache");
        self.memory_usage = number(group, "memory", "memory.usage_in_bytes").unwrap_or(0);
        self.memory_working_set = self.memory_usage.saturating_sub(of("total_inactive_file"));
        self.memory_limit = number(group, "memory", "memory.limit_in_bytes");
        self.page_faults = of("total_pgfault");
        self.major_page_faults = of("total_pgmajfault");
        self.swap_usage = of("total_swap");
        let both = number(group, "memory", "memory.memsw.limit_in_bytes");
        self.swap_limit = both.zip(self.memory_limit).map(|(both, memory)| both.saturating_sub(memory));
        for (file, bytes) in [("blkio.throttle.io_serviced", false), ("blkio.throttle.io_service_bytes", true)] {
            for line in group.read("blkio", file).unwrap_or_default().lines() {
                let [device, kind @ ("Read" | "Write"), count] = line.split(' ').collect::<Vec<_>>()[..] else {
                    continue;
                };
                let io = self.block_io.entry(device.into()).or_default();
                *match (kind, bytes) {
                    ("Read", false) => &mut io.reads,
                    ("Read", true) => &mut io.read_bytes,
                    (_, false) => &mut io.writes,
                    (_, true) => &mut io.write_bytes,
                } = count.parse().unwrap_or(0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_not_mistaken_for_a_longer_one() {
        assert_eq!(field("oom_kill_disable 0\nunder_oom 0\noom_kill 3\n", "oom_kill"), Some(3));
    }

    #[test]
    fn pressure_totals_become_nanoseconds() {
        let read = pressure("some avg10=1.50 avg60=0.00 avg300=0.25 total=7\n");
        assert_eq!(read.some, Some(PsiData { total: 7000, avg10: 1.5, avg60: 0.0, avg300: 0.25 }));
        assert_eq!(read.full, None);
    }
}
