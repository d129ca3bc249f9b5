//! Control groups: v2, hybrid and v1 hosts, with the cgroupfs and systemd drivers.
//!
//! [`Tree`] is the kubelet's side, the QoS and pod groups. A container's own group is a `Leaf`.

mod bpf;
pub(crate) mod devices;
mod group;
pub(crate) mod layout;
mod leaf;
mod limits;
mod pressure;
mod stats;
mod systemd;

use std::io;
use std::path::Path;

use crate::error::blocking;
pub(crate) use group::Group;
pub(crate) use leaf::Leaf;
pub use limits::Limits;
pub use pressure::MemoryWatch;
pub use stats::{BlockIo, Stats};

/// Who makes the groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Driver {
    #[default]
    Cgroupfs,
    Systemd,
}

impl Driver {
    /// systemd where it is the host's init, otherwise cgroupfs.
    pub fn of_host() -> Self {
        if Path::new("/run/systemd/system").is_dir() { Self::Systemd } else { Self::Cgroupfs }
    }

    /// This driver, or cgroupfs with a warning if it needs a systemd that is not there.
    pub(crate) fn usable(self) -> Self {
        if self == Self::Systemd && Self::of_host() != Self::Systemd {
            tracing::warn!("the cgroup driver is systemd, but systemd does not run here; using cgroupfs");
            return Self::Cgroupfs;
        }
        self
    }
}

/// A group's place in the tree, such as `["kubepods", "burstable", "pod<uid>"]`. No components is the root.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(pub Vec<String>);

impl Name {
    pub fn new<S: Into<String>>(components: impl IntoIterator<Item = S>) -> Self {
        Self(components.into_iter().map(Into::into).collect())
    }

    pub fn child(&self, component: impl Into<String>) -> Self {
        Self(self.0.iter().cloned().chain([component.into()]).collect())
    }

    /// The last component.
    pub fn leaf(&self) -> &str {
        self.0.last().map_or("", String::as_str)
    }

    fn slice(components: &[String]) -> String {
        components.iter().map(|part| part.replace('-', "_")).collect::<Vec<_>>().join("-") + ".slice"
    }

    fn path(&self, driver: Driver) -> String {
        let parts = match driver {
            Driver::Cgroupfs => self.0.clone(),
            Driver::Systemd => (1..=self.0.len()).map(|depth| Self::slice(&self.0[..depth])).collect(),
        };
        format!("/{}", parts.join("/"))
    }
}

/// The groups above containers.
#[derive(Clone, Debug)]
pub struct Tree {
    driver: Driver,
}

impl Tree {
    /// Fails on a host with no cgroups mounted. Without a running systemd, that driver becomes cgroupfs.
    pub fn open(driver: Driver) -> io::Result<Self> {
        layout::get().check()?;
        Ok(Self { driver: driver.usable() })
    }

    /// Whether the controllers are on cgroup v2.
    pub fn is_v2(&self) -> bool {
        layout::get().is_v2()
    }

    /// Whether the host offers the controller, such as `memory`.
    pub fn has_controller(&self, controller: &str) -> bool {
        layout::get().of(controller).is_some_and(|hierarchy| {
            let offered = || std::fs::read_to_string(hierarchy.mount.join("cgroup.controllers")).unwrap_or_default();
            !hierarchy.is_v2() || offered().split_whitespace().any(|name| name == controller)
        })
    }

    pub fn is_read_only(&self) -> bool {
        let refuses = |mount| rustix::fs::access(mount, rustix::fs::Access::WRITE_OK) == Err(rustix::io::Errno::ROFS);
        layout::get().hierarchies.iter().any(|hierarchy| refuses(&hierarchy.mount))
    }

    /// Whether a process runs in the group or beneath it.
    pub fn has_processes(&self, name: &Name) -> bool {
        self.group(name).is_ok_and(|group| !group.processes().is_empty())
    }

    /// The group's path, as CRI's `cgroup_parent` wants it.
    pub fn cgroup_parent(&self, name: &Name) -> String {
        name.path(self.driver)
    }

    fn group(&self, name: &Name) -> io::Result<Group> {
        Group::new(&name.path(self.driver))
    }

    /// Makes the group and its parents if they are missing, and sets the limits that are given.
    pub async fn ensure(&self, name: &Name, limits: &Limits) -> io::Result<()> {
        let group = self.group(name)?;
        let limits = limits.clone();
        if self.driver == Driver::Systemd {
            systemd::ensure_slice(&Name::slice(&name.0), &limits).await?;
        }
        blocking(move || group.create().and_then(|()| limits.apply(&group))).await
    }

    /// Kills what is left in the group and removes it with its children. A missing group is no error.
    pub async fn remove(&self, name: &Name) -> io::Result<()> {
        let group = self.group(name)?;
        if self.driver == Driver::Cgroupfs && !group.folders().any(|(_, folder)| folder.exists()) {
            return Ok(());
        }
        group.empty().await?;
        if self.driver == Driver::Systemd {
            systemd::stop(&Name::slice(&name.0)).await?;
        }
        group.remove().await
    }

    /// The groups directly beneath `name`.
    pub fn children(&self, name: &Name) -> Vec<Name> {
        let folders = self.group(name).map(|group| group.children()).unwrap_or_default();
        let component = |folder: String| match self.driver {
            Driver::Cgroupfs => Some(folder),
            Driver::Systemd => Some(folder.strip_suffix(".slice")?.rsplit('-').next()?.replace('_', "-")),
        };
        folders.into_iter().filter_map(component).map(|child| name.child(child)).collect()
    }

    /// Reads the group's figures now. Fails with `NotFound` if there is no such group.
    pub fn stats(&self, name: &Name) -> io::Result<Stats> {
        Stats::read(&self.group(name)?)
    }

    /// Reads the figures of the group at `path`, such as `/system.slice`.
    pub fn stats_at(&self, path: &str) -> io::Result<Stats> {
        Stats::read(&Group::new(path)?)
    }

    /// Like [`Tree::stats_at`], but only CPU time, memory in use and swap, which take half the files.
    pub fn usage_at(&self, path: &str) -> io::Result<Stats> {
        Stats::read_usage(&Group::new(path)?)
    }

    /// Wakes when the kernel reclaims or stalls for the group's memory and, on v1, when usage crosses `threshold`.
    pub fn watch_memory(&self, name: &Name, threshold: Option<u64>) -> io::Result<MemoryWatch> {
        MemoryWatch::open(&self.group(name)?, threshold)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_follow_each_drivers_layout() {
        let pod = Name::new(["kubepods", "burstable", "pod1-2"]);
        assert_eq!(pod.path(Driver::Cgroupfs), "/kubepods/burstable/pod1-2");
        assert_eq!(
            pod.path(Driver::Systemd),
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice"
        );
        assert_eq!(Name::default().path(Driver::Systemd), "/");
    }
}
