//! The signals that the node watches, and how each is read.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coracle_base::quantity::Amount;
use coracle_base::task;
use coracle_runtime::cgroups::{Name, Tree};

use crate::node::machine;
use crate::resources::Cgroups;
use crate::volumes::Figures;

/// In the order in which they are answered: memory cannot wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Memory,
    /// The memory of the cgroup that holds all pods.
    PodMemory,
    NodeFs,
    NodeInodes,
    ImageFs,
    ImageInodes,
    Pids,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Memory,
    Disk,
    Inodes,
    Pids,
}

impl Signal {
    pub const ALL: [Self; 7] =
        [Self::Memory, Self::PodMemory, Self::NodeFs, Self::NodeInodes, Self::ImageFs, Self::ImageInodes, Self::Pids];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory.available",
            Self::PodMemory => "allocatableMemory.available",
            Self::NodeFs => "nodefs.available",
            Self::NodeInodes => "nodefs.inodesFree",
            Self::ImageFs => "imagefs.available",
            Self::ImageInodes => "imagefs.inodesFree",
            Self::Pids => "pid.available",
        }
    }

    pub fn resource(self) -> Resource {
        match self {
            Self::Memory | Self::PodMemory => Resource::Memory,
            Self::NodeFs | Self::ImageFs => Resource::Disk,
            Self::NodeInodes | Self::ImageInodes => Resource::Inodes,
            Self::Pids => Resource::Pids,
        }
    }

    pub fn is_of_images(self) -> bool {
        matches!(self, Self::ImageFs | Self::ImageInodes)
    }
}

impl Resource {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Disk => "ephemeral-storage",
            Self::Inodes => "inodes",
            Self::Pids => "pids",
        }
    }

    pub fn is_on_disk(self) -> bool {
        matches!(self, Self::Disk | Self::Inodes)
    }

    pub fn show(self, count: i64) -> String {
        let amount = Amount::from_whole(count);
        if matches!(self, Self::Memory | Self::Disk) { amount.binary().0 } else { amount.decimal().0 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub available: i64,
    pub capacity: i64,
    /// Memory that a cgroup is charged for and that still counts as available: its inactive file cache.
    pub reclaimable: i64,
}

/// A signal that cannot be read is absent.
pub type Readings = BTreeMap<Signal, Reading>;

pub struct SignalReader {
    pub tree: Tree,
    kubepods: Name,
    root_dir: PathBuf,
    /// Unknown until the runtime has answered.
    pub image_dir: std::sync::OnceLock<PathBuf>,
}

fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

fn disk(folder: &Path) -> [Option<Reading>; 2] {
    let found = Figures::of(folder).unwrap_or_default();
    // Some file systems, such as btrfs, have no fixed number of inodes and report none.
    [(found.available, found.capacity), (found.inodes_free, found.inodes)].map(|(free, all)| {
        (all > 0).then_some(Reading { available: signed(free), capacity: signed(all), reclaimable: 0 })
    })
}

/// No cgroup's working set shows huge pages, yet no ordinary allocation can have them.
fn huge_page_bytes() -> Option<u64> {
    let text = machine::text("/proc/meminfo");
    Some(text.split_once("Hugetlb:")?.1.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

fn pids() -> Option<Reading> {
    let limits =
        ["pid_max", "threads-max"].map(|name| machine::text(format!("/proc/sys/kernel/{name}")).trim().parse().ok());
    let capacity: i64 = limits.into_iter().flatten().min()?;
    let tasks: i64 = machine::text("/proc/loadavg").split([' ', '/']).nth(4)?.parse().ok()?;
    Some(Reading { available: capacity - tasks, capacity, reclaimable: 0 })
}

impl SignalReader {
    pub fn new(cgroups: &Cgroups, root_dir: PathBuf) -> Arc<Self> {
        let kubepods = cgroups.kubepods().clone();
        Arc::new(Self { tree: cgroups.tree().clone(), kubepods, root_dir, image_dir: <_>::default() })
    }

    /// Runs `read` off the async threads.
    pub async fn blocking<T: Default + Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let reader = self.clone();
        task::spawn_blocking(move || read(&reader)).await.unwrap_or_default()
    }

    pub async fn read(self: &Arc<Self>) -> Readings {
        self.blocking(Self::read_all).await
    }

    /// The cgroup whose memory a signal is about.
    pub fn group(&self, signal: Signal) -> Name {
        if signal == Signal::PodMemory { self.kubepods.clone() } else { Name::default() }
    }

    fn memory(&self, signal: Signal) -> Option<Reading> {
        let stats = self.tree.stats(&self.group(signal)).ok()?;
        let machine = nix::sys::sysinfo::sysinfo().ok()?.ram_total().saturating_sub(huge_page_bytes().unwrap_or(0));
        let capacity = signed(stats.memory_limit.map_or(machine, |limit| limit.min(machine)));
        let used = signed(stats.memory_working_set);
        let charged = signed(stats.memory_usage);
        Some(Reading { available: (capacity - used).max(0), capacity, reclaimable: charged - used })
    }

    /// It blocks.
    fn read_all(&self) -> Readings {
        let [node_fs, node_inodes] = disk(&self.root_dir);
        let [image_fs, image_inodes] = self.image_dir.get().map(|folder| disk(folder)).unwrap_or_default();
        let all = [
            self.memory(Signal::Memory),
            self.memory(Signal::PodMemory),
            node_fs,
            node_inodes,
            image_fs,
            image_inodes,
            pids(),
        ];
        Signal::ALL.into_iter().zip(all).filter_map(|(signal, reading)| Some((signal, reading?))).collect()
    }

    /// Whether images and containers' own files lie on another file system than the pods' folders. It blocks.
    pub fn has_separate_images(&self) -> bool {
        let device = |folder: &Path| folder.metadata().ok().map(|found| found.dev());
        self.image_dir.get().is_some_and(|images| device(images) != device(&self.root_dir))
    }
}
