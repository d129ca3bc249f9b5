//! A group's figures, in the same terms on both cgroup versions.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;

use coracle_proto::cri::{PsiData, PsiStats};
use rustix::fs::{Mode, OFlags};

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

/// The kernel gives each of these files whole to a read that has room for it, so no second read looks for its end.
fn text(group: &Group, controller: &str, file: &str) -> Option<String> {
    let path = group.folder(controller)?.join(file);
    let opened = rustix::fs::open(&path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut room = [MaybeUninit::uninit(); 8 << 10];
    match rustix::io::read(opened, &mut room).ok()? {
        (_, []) => group.read(controller, file),
        (read, _) => str::from_utf8(read).ok().map(String::from),
    }
}

/// A file that holds one number. v1 says "no limit" with a huge one, v2 with a word.
fn number(group: &Group, controller: &str, file: &str) -> Option<u64> {
    text(group, controller, file)?.trim().parse().ok().filter(|value| *value < 1 << 62)
}

impl Stats {
    pub(crate) fn read(group: &Group) -> io::Result<Self> {
        let mut stats = Self::read_usage(group)?;
        stats.pids = number(group, "pids", "pids.current").unwrap_or(0);
        if layout::get().is_v2() {
            stats.read_rest_v2(group);
        } else {
            stats.read_rest_v1(group);
        }
        Ok(stats)
    }

    /// CPU time, memory in use, and swap with its limit.
    pub(crate) fn read_usage(group: &Group) -> io::Result<Self> {
        let v2 = layout::get().is_v2();
        let cpu = if v2 { text(group, "", "cpu.stat") } else { text(group, "cpuacct", "cpuacct.usage") };
        let memory = text(group, "memory", "memory.stat");
        if cpu.is_none() && memory.is_none() {
            return Err(io::Error::new(ErrorKind::NotFound, "no such cgroup"));
        }
        let cpu = cpu.unwrap_or_default();
        let mut stats = Self::default();
        let inactive_files = stats.take_memory(&memory.unwrap_or_default(), v2);
        if v2 {
            stats.take_throttling(&cpu);
            stats.cpu_usage_ns = field(&cpu, "usage_usec").unwrap_or(0) * 1000;
            // The root has no memory.current.
            stats.memory_usage = number(group, "", "memory.current").unwrap_or(stats.memory_rss + stats.memory_cache);
            stats.swap_usage = number(group, "", "memory.swap.current").unwrap_or(0);
            stats.swap_limit = number(group, "", "memory.swap.max");
        } else {
            stats.cpu_usage_ns = cpu.trim().parse().unwrap_or(0);
            stats.memory_usage = number(group, "memory", "memory.usage_in_bytes").unwrap_or(0);
            stats.memory_limit = number(group, "memory", "memory.limit_in_bytes");
            let with_swap =
                |memory| Some(number(group, "memory", "memory.memsw.limit_in_bytes")?.saturating_sub(memory));
            stats.swap_limit = stats.memory_limit.and_then(with_swap);
        }
        stats.memory_working_set = stats.memory_usage.saturating_sub(inactive_files);
        Ok(stats)
    }

    /// Takes the lines of `memory.stat`, and returns the size of the inactive file cache.
    fn take_memory(&mut self, memory: &str, v2: bool) -> u64 {
        let mut inactive_files = 0;
        let mut words = memory.split_ascii_whitespace();
        while let Some((name, value)) = words.next().zip(words.next()) {
            // Without its prefix, a figure of v1 leaves out the groups beneath.
            let figure = match (v2, name) {
                (true, "anon") | (false, "total_rss") => &mut self.memory_rss,
                (true, "file") | (false, "total_cache") => &mut self.memory_cache,
                (true, "inactive_file") | (false, "total_inactive_file") => &mut inactive_files,
                (true, "pgfault") | (false, "total_pgfault") => &mut self.page_faults,
                (true, "pgmajfault") | (false, "total_pgmajfault") => &mut self.major_page_faults,
                (false, "total_swap") => &mut self.swap_usage,
                _ => continue,
            };
            *figure = value.parse().unwrap_or(0);
        }
        inactive_files
    }

    fn take_throttling(&mut self, cpu: &str) {
        self.cpu_periods = field(cpu, "nr_periods").unwrap_or(0);
        self.cpu_throttled_periods = field(cpu, "nr_throttled").unwrap_or(0);
        let of_v2 = field(cpu, "throttled_usec").map(|micros| micros * 1000);
        self.cpu_throttled_ns = of_v2.or_else(|| field(cpu, "throttled_time")).unwrap_or(0);
    }

    fn read_rest_v2(&mut self, group: &Group) {
        self.memory_limit = number(group, "", "memory.max");
        for line in text(group, "", "io.stat").unwrap_or_default().lines() {
            let [reads, writes, read_bytes, write_bytes] = ["rios", "wios", "rbytes", "wbytes"].map(|n| keyed(line, n));
            let device = line.split(' ').next().unwrap_or_default();
            self.block_io.insert(device.into(), BlockIo { reads, writes, read_bytes, write_bytes });
        }
        [self.cpu_pressure, self.memory_pressure, self.io_pressure] =
            ["cpu.pressure", "memory.pressure", "io.pressure"]
                .map(|file| text(group, "", file).as_deref().map(pressure));
    }

    fn read_rest_v1(&mut self, group: &Group) {
        self.take_throttling(&text(group, "cpu", "cpu.stat").unwrap_or_default());
        for (file, bytes) in [("blkio.throttle.io_serviced", false), ("blkio.throttle.io_service_bytes", true)] {
            for line in text(group, "blkio", file).unwrap_or_default().lines() {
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
            if self.block_io.is_empty() {
                break;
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
    fn memory_on_v1_includes_the_groups_beneath() {
        let lines = "rss 1\ninactive_file 2\npgfault 3\ntotal_rss 10\ntotal_inactive_file 20\ntotal_pgfault 30\n";
        let mut stats = Stats::default();
        assert_eq!((stats.take_memory(lines, false), stats.memory_rss, stats.page_faults), (20, 10, 30));
        assert_eq!((stats.take_memory("anon 4\nanon_thp 5\ninactive_file 6\n", true), stats.memory_rss), (6, 4));
    }

    #[test]
    fn pressure_totals_become_nanoseconds() {
        let read = pressure("some avg10=1.50 avg60=0.00 avg300=0.25 total=7\n");
        assert_eq!(read.some, Some(PsiData { total: 7000, avg10: 1.5, avg60: 0.0, avg300: 0.25 }));
        assert_eq!(read.full, None);
    }
}
