//! The group of one container, or of one of the runtime's own processes.

use std::io::{self, ErrorKind};

use super::{Driver, Group, systemd};
use crate::error::blocking;

/// Where containers go whose sandbox names no parent.
const DEFAULT_PARENT: &str = "coracle";

/// Under systemd the processes sit one level beneath a delegated scope, where a reload rewrites no limit.
/// With either driver the path ends in the id, which is where monitoring tools look for it.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Leaf {
    #[prost(string, tag = "1")]
    pub path: String,
    /// Empty with the cgroupfs driver.
    #[prost(string, tag = "2")]
    scope: String,
    #[prost(string, tag = "3")]
    slice: String,
}

/// `a-b.slice` lives at `/a.slice/a-b.slice`, and `-.slice` is the root.
fn slice_path(slice: &str) -> String {
    if slice == "-.slice" {
        return String::new();
    }
    let stem = slice.trim_end_matches(".slice");
    let ends = stem.match_indices('-').map(|(at, _)| at).chain([stem.len()]);
    ends.map(|end| format!("/{}.slice", &stem[..end])).collect()
}

impl Leaf {
    pub fn new(driver: Driver, parent: &str, id: &str) -> io::Result<Self> {
        let parent = parent.trim_matches('/');
        let leaf = match (driver, parent.rsplit('/').next().unwrap_or_default()) {
            (Driver::Systemd, "") => Self::scope("system.slice", id),
            (Driver::Systemd, slice) if slice.ends_with(".slice") => Self::scope(slice, id),
            (Driver::Systemd, _) => {
                let message = format!("the cgroup driver is systemd, but the cgroup parent /{parent} is not a slice");
                return Err(io::Error::new(ErrorKind::InvalidInput, message));
            }
            (Driver::Cgroupfs, "") => Self { path: format!("/{DEFAULT_PARENT}/{id}"), ..Self::default() },
            (Driver::Cgroupfs, _) => Self { path: format!("/{parent}/{id}"), ..Self::default() },
        };
        leaf.group()?;
        Ok(leaf)
    }

    fn scope(slice: &str, id: &str) -> Self {
        let scope = format!("coracle-{id}.scope");
        Self { path: format!("{}/{scope}/{id}", slice_path(slice)), scope, slice: slice.into() }
    }

    pub fn group(&self) -> io::Result<Group> {
        Group::new(&self.path)
    }

    /// Whether this could be the group of the sandbox or container `id`.
    pub fn belongs_to(&self, id: &str) -> bool {
        self.group().is_ok() && self.path.contains(id) && (self.scope.is_empty() || self.scope.contains(id))
    }

    /// The pod's group.
    pub fn parent(&self) -> Option<Group> {
        let above = self.group().ok()?.parent()?;
        if self.scope.is_empty() { Some(above) } else { above.parent() }
    }

    /// Makes the group. systemd makes a scope only around a process, so `first_pid` is moved in under that driver.
    ///
    /// runc takes only a group that is empty. With `keep_empty`, that process goes into a group beside this one.
    pub async fn create(&self, first_pid: i32, keep_empty: bool) -> io::Result<Group> {
        let group = self.group()?;
        let mut first_group = None;
        if !self.scope.is_empty() {
            systemd::start_scope(&self.scope, &self.slice, first_pid).await?;
            first_group = Some(if keep_empty { Group::new(&format!("{}-worker", self.path))? } else { group.clone() });
        }
        blocking(move || {
            group.create()?;
            if let Some(first_group) = first_group {
                first_group.create()?;
                first_group.add(first_pid)?;
            }
            Ok(group)
        })
        .await
    }

    /// Kills what is left and removes the group. systemd collects an empty scope by itself.
    pub async fn remove(&self) -> io::Result<()> {
        let group = self.group()?;
        group.empty().await?;
        group.remove().await?;
        if let Some(scope) = group.parent().filter(|_| !self.scope.is_empty()) {
            systemd::stop(&self.scope).await?;
            scope.remove().await?;
        }
        Ok(())
    }

    /// Removes the default parent, if nothing uses it.
    pub fn remove_default_parent() {
        Group::new(DEFAULT_PARENT).iter().for_each(Group::remove_if_unused);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_may_be_named_alone_or_by_its_path() {
        for parent in ["a-b_c.slice", "/a.slice/a-b_c.slice"] {
            let leaf = Leaf::new(Driver::Systemd, parent, "1").unwrap();
            assert_eq!(leaf.path, "/a.slice/a-b_c.slice/coracle-1.scope/1");
            assert_eq!(leaf.parent(), Group::new("/a.slice/a-b_c.slice").ok());
        }
        assert_eq!(Leaf::new(Driver::Systemd, "-.slice", "1").unwrap().path, "/coracle-1.scope/1");
        assert!(Leaf::new(Driver::Systemd, "/kubepods/pod1", "1").is_err());
    }
}
