//! One reading of the node, its pods and their running containers.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coracle_base::task;
use coracle_proto::cri;
use coracle_runtime::cgroups::{Stats, Tree};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::Metrics;
use super::network::{self, Interface};
use crate::node::machine::{self, Machine};
use crate::pod_table::Entry;
use crate::spec::{PodExt, StatusExt};

/// A CPU rate over less time than this is mostly noise.
const SHORTEST_WINDOW: Duration = Duration::from_secs(1);
const FORGET_AFTER: Duration = Duration::from_secs(900);

/// How much is read. Each level includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Detail {
    /// CPU time, the working set and swap, which is all that metrics-server asks for.
    Usage,
    Cgroups,
    /// With interfaces' counters and CPU quotas.
    Network,
}

pub struct Snapshot {
    pub at: Timestamp,
    pub machine: Machine,
    pub node: Usage,
    pub network: Vec<Interface>,
    /// `pods` and `kubelet`.
    pub system: Vec<(&'static str, Usage)>,
    pub pods: Vec<PodUsage>,
}

/// One cgroup.
pub struct Usage {
    pub path: String,
    pub started: Timestamp,
    pub stats: Stats,
    pub nano_cores: u64,
}

pub struct PodUsage {
    pub pod: Arc<Pod>,
    /// The UID that the API server knows: for a static pod, its mirror's.
    pub uid: String,
    pub usage: Usage,
    pub network: Vec<Interface>,
    pub containers: Vec<ContainerUsage>,
}

pub struct ContainerUsage {
    pub id: String,
    pub name: String,
    pub image: String,
    pub usage: Usage,
    /// Quota, if there is one, and period, in microseconds.
    pub cpu_limit: (Option<u64>, Option<u64>),
}

/// Each cgroup's CPU time at an earlier reading, and the rate up to then.
#[derive(Default)]
pub struct Rates(Mutex<HashMap<String, (Instant, u64, u64)>>);

impl Rates {
    /// The rate since the last reading; at the first, the average over the group's `age`.
    fn nano_cores(&self, path: &str, cpu_ns: u64, age: Duration, now: Instant) -> u64 {
        let rate = |used: u64, over: Duration| (used as f64 / over.max(SHORTEST_WINDOW).as_secs_f64()) as u64;
        let mut rates = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let last = rates.entry(path.to_owned()).or_insert((now, cpu_ns, rate(cpu_ns, age)));
        if now - last.0 >= SHORTEST_WINDOW {
            *last = (now, cpu_ns, rate(cpu_ns.saturating_sub(last.1), now - last.0));
        }
        last.2
    }

    fn forget_old(&self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).retain(|_, (at, ..)| at.elapsed() < FORGET_AFTER);
    }
}

fn folder(tree: &Tree, controller: &str, path: &str) -> PathBuf {
    Path::new("/sys/fs/cgroup").join(if tree.is_v2() { "" } else { controller }).join(path.trim_start_matches('/'))
}

fn cpu_limit(tree: &Tree, path: &str) -> (Option<u64>, Option<u64>) {
    let files: &[&str] = if tree.is_v2() { &["cpu.max"] } else { &["cpu.cfs_quota_us", "cpu.cfs_period_us"] };
    let texts: Vec<_> = files.iter().map(|file| machine::text(folder(tree, "cpu", path).join(file))).collect();
    let mut numbers = texts.iter().flat_map(|text| text.split(' ')).map(|number| number.parse().ok());
    (numbers.next().flatten(), numbers.next().flatten())
}

fn own_cgroup(tree: &Tree) -> Option<String> {
    let controller = if tree.is_v2() { "::" } else { ":memory:" };
    machine::text("/proc/self/cgroup").lines().find_map(|line| Some(line.split_once(controller)?.1.to_owned()))
}

pub fn boot_time() -> Timestamp {
    let seconds = machine::number(&machine::text("/proc/stat"), "btime");
    seconds.and_then(|seconds| Timestamp::from_second(seconds as i64).ok()).unwrap_or_default()
}

impl Metrics {
    pub(super) async fn snapshot(&self, detail: Detail) -> Result<Snapshot> {
        let state = Some(cri::ContainerStateValue { state: cri::ContainerState::Running.into() });
        let filter = Some(cri::ContainerFilter { state, ..<_>::default() });
        let running = self.cri.runtime.list_containers(cri::ListContainersRequest { filter }).await;
        let this = self.clone();
        let running = running.context("cannot list containers")?.containers;
        let mut snapshot = task::spawn_blocking(move || this.read(&running, detail)).await??;
        let of_handlers = snapshot.pods.iter_mut().filter(|one| one.pod.spec().runtime_class_name.is_some());
        for container in of_handlers.flat_map(|one| &mut one.containers).collect::<Vec<_>>() {
            self.ask_runtime(container).await;
        }
        Ok(snapshot)
    }

    /// Under another handler, such as gVisor's, the container's work may be done outside its cgroup.
    async fn ask_runtime(&self, ContainerUsage { id, usage, .. }: &mut ContainerUsage) -> Option<()> {
        let request = cri::ContainerStatsRequest { container_id: id.clone() };
        let told = self.cri.runtime.container_stats(request).await.ok()?.stats?;
        let memory = told.memory?;
        usage.stats.cpu_usage_ns = told.cpu?.usage_core_nano_seconds?.value;
        usage.stats.memory_usage = memory.usage_bytes?.value;
        usage.stats.memory_working_set = memory.working_set_bytes?.value;
        let age = Timestamp::now().duration_since(usage.started).unsigned_abs();
        usage.nano_cores = self.rates.nano_cores(id, usage.stats.cpu_usage_ns, age, Instant::now());
        Some(())
    }

    fn usage(&self, path: String, started: Timestamp, detail: Detail) -> Option<Usage> {
        let tree = self.cgroups.tree();
        let stats = if detail == Detail::Usage { tree.usage_at(&path) } else { tree.stats_at(&path) }.ok()?;
        let age = Timestamp::now().duration_since(started).unsigned_abs();
        Some(Usage {
            nano_cores: self.rates.nano_cores(&path, stats.cpu_usage_ns, age, Instant::now()),
            path,
            started,
            stats,
        })
    }

    fn read(&self, running: &[cri::Container], detail: Detail) -> Result<Snapshot> {
        let mut by_pod = HashMap::<_, Vec<_>>::new();
        for container in running {
            by_pod.entry(container.labels.get(cri::label::POD_UID).map(String::as_str)).or_default().push(container);
        }
        let read_pod =
            |entry: &Entry| self.read_pod(entry, by_pod.get(&Some(entry.pod.uid())).unwrap_or(&Vec::new()), detail);
        let tree = self.cgroups.tree();
        let boot = boot_time();
        let config = self.config.borrow().clone();
        let machine = Machine::read(&config.root_dir);
        let mut node = self.usage("/".into(), boot, detail).context("cannot read the root cgroup")?;
        node.stats.memory_limit = Some(machine.memory as u64);
        let swap_free = machine::kibibytes(&machine::text("/proc/meminfo"), "SwapFree:").unwrap_or(0);
        node.stats.swap_limit = Some(machine.swap as u64);
        node.stats.swap_usage = (machine.swap as u64).saturating_sub(swap_free);
        let system = [
            ("pods", Some(tree.cgroup_parent(self.cgroups.kubepods()))),
            ("kubelet", own_cgroup(tree).filter(|path| path != "/")),
        ];
        let mut snapshot = Snapshot {
            at: Timestamp::now(),
            machine,
            node,
            network: if detail == Detail::Network { network::read("self") } else { Vec::new() },
            system: system
                .into_iter()
                .filter_map(|(name, path)| Some((name, self.usage(path?, boot, detail)?)))
                .collect(),
            pods: self.pods.list().iter().filter_map(read_pod).collect(),
        };
        if !config.gate("KubeletPSI") {
            let pods = snapshot.pods.iter_mut();
            let of_pods =
                pods.flat_map(|pod| pod.containers.iter_mut().map(|one| &mut one.usage).chain([&mut pod.usage]));
            for Usage { stats, .. } in
                of_pods.chain(snapshot.system.iter_mut().map(|(_, usage)| usage)).chain([&mut snapshot.node])
            {
                stats.cpu_pressure = None;
                stats.memory_pressure = None;
                stats.io_pressure = None;
            }
        }
        self.rates.forget_old();
        Ok(snapshot)
    }

    fn read_pod(&self, entry: &Entry, running: &[&cri::Container], detail: Detail) -> Option<PodUsage> {
        let tree = self.cgroups.tree();
        let pod = &entry.pod;
        let started = entry.status.start_time.as_ref().filter(|_| !entry.status.is_terminal())?.0;
        let usage = self.usage(tree.cgroup_parent(&self.cgroups.pod(pod)), started, detail)?;
        // Each runtime and driver has its own name for a container's group, and all have the ID in it.
        let groups = std::fs::read_dir(folder(tree, "memory", &usage.path)).ok()?.flatten();
        let groups = groups.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let groups: Vec<_> = groups.filter_map(|group| group.file_name().into_string().ok()).collect();
        let container = |container: &&cri::Container| {
            let path = format!("{}/{}", usage.path, groups.iter().find(|group| group.contains(&container.id))?);
            // Under systemd, the built-in runtime sets the limits on a group inside the container's scope.
            let inner = Some(format!("{path}/{}", container.id)).filter(|inner| folder(tree, "memory", inner).is_dir());
            let path = inner.unwrap_or(path);
            let name = container.metadata.as_ref()?.name.clone();
            Some(ContainerUsage {
                id: container.id.clone(),
                image: entry.status.containers().find(|status| status.name == name)?.image.clone(),
                name,
                cpu_limit: if detail == Detail::Network { cpu_limit(tree, &path) } else { (None, None) },
                usage: self.usage(path, Timestamp::from_nanosecond(container.created_at.into()).ok()?, detail)?,
            })
        };
        let containers: Vec<_> = running.iter().filter_map(container).collect();
        // Another handler keeps helpers in these groups, which are in the host's network or in none.
        let is_member = |process: &&str| {
            pod.spec().runtime_class_name.is_none() || pod.on_host_network() || !network::is_hosts(process)
        };
        let process = groups.iter().filter(|_| detail == Detail::Network).find_map(|group| {
            let processes = machine::text(folder(tree, "memory", &usage.path).join(group).join("cgroup.procs"));
            processes.lines().filter(is_member).take(8).map(network::read).find(|interfaces| !interfaces.is_empty())
        });
        let uid = entry.mirror_uid.clone().unwrap_or_else(|| pod.uid().to_owned());
        Some(PodUsage { pod: pod.clone(), uid, usage, network: process.unwrap_or_default(), containers })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_rate_covers_the_time_since_the_last_reading() {
        let rates = Rates::default();
        let start = Instant::now();
        let read = |millis, cpu_ns| {
            rates.nano_cores("/a", cpu_ns, Duration::from_secs(10), start + Duration::from_millis(millis))
        };
        assert_eq!([read(0, 1000), read(10, 1500), read(2000, 5000)], [100, 100, 2000]);
    }
}
