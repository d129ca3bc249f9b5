//! One group's folders, in every hierarchy.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use coracle_base::tree::{self, Mounts};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::layout::{self, Hierarchy};
use crate::error::{Context, blocking};

/// How long killed processes get to leave a group.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// Relative to each hierarchy's root.
    path: PathBuf,
}

pub(super) fn write(file: &Path, value: &str) -> io::Result<()> {
    fs::OpenOptions::new()
        .write(true)
        .open(file)
        .and_then(|mut opened| opened.write_all(value.as_bytes()))
        .context(|| format!("write {value:?} to {}", file.display()))
}

impl Group {
    pub fn new(path: &str) -> io::Result<Self> {
        if path.split('/').any(|part| part == ".." || part == ".") || path.contains(['\n', '\0']) {
            return Err(io::Error::new(ErrorKind::InvalidInput, format!("{path:?} is not a valid cgroup path")));
        }
        Ok(Self { path: path.trim_matches('/').into() })
    }

    pub fn is_root(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    pub fn parent(&self) -> Option<Self> {
        self.path.parent().map(|path| Self { path: path.into() })
    }

    pub fn folders(&self) -> impl Iterator<Item = (&'static Hierarchy, PathBuf)> {
        layout::get().hierarchies.iter().map(|hierarchy| (hierarchy, hierarchy.mount.join(&self.path)))
    }

    /// The folder that holds the files of the controller with this v1 name.
    pub fn folder(&self, controller: &str) -> Option<PathBuf> {
        layout::get().of(controller).map(|hierarchy| hierarchy.mount.join(&self.path))
    }

    pub fn read(&self, controller: &str, file: &str) -> Option<String> {
        fs::read_to_string(self.folder(controller)?.join(file)).ok()
    }

    pub fn create(&self) -> io::Result<()> {
        self.folders().try_for_each(|(hierarchy, folder)| create(hierarchy, &folder))
    }

    /// Lets this group's and its ancestors' children use every controller. A group must hold no process for that.
    pub(super) fn delegate_to_self(&self) {
        if let (true, Some(folder)) = (layout::get().is_v2(), self.folder("")) {
            let parents: Vec<_> = folder.ancestors().skip(1).take(self.path.components().count()).collect();
            parents.into_iter().rev().for_each(enable_controllers);
        }
    }

    pub fn add(&self, pid: i32) -> io::Result<()> {
        self.folders().try_for_each(|(_, folder)| write(&folder.join("cgroup.procs"), &pid.to_string()))
    }

    pub fn children(&self) -> BTreeSet<String> {
        let names = self.folders().flat_map(|(_, folder)| subfolders(&folder));
        names.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect()
    }

    /// The processes in this group and beneath it.
    pub fn processes(&self) -> BTreeSet<i32> {
        let mut found = BTreeSet::new();
        let mut add_members = |folder: BorrowedFd| {
            let list = rustix::fs::openat(folder, "cgroup.procs", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
            let listed = list.ok().and_then(|list| io::read_to_string(fs::File::from(list)).ok()).unwrap_or_default();
            found.extend(listed.lines().filter_map(|pid| pid.parse::<i32>().ok()).filter(|pid| *pid > 0));
        };
        let folder = self.folder("pids").or_else(|| self.folder("cpu"));
        if let Some(top) = folder.and_then(|folder| tree::open_folder(&folder).ok()) {
            add_members(top.as_fd());
            // Groups come and go during the walk, and callers that need all members look again.
            let _ = for_each_subgroup(top, |entry| {
                add_members(entry.file);
                Ok(())
            });
        }
        found
    }

    /// Sends SIGKILL to every member, and tells whether there was any.
    fn kill(&self) -> bool {
        let members = self.processes();
        if members.is_empty() {
            return false;
        }
        for (_, folder) in self.folders().filter(|(hierarchy, _)| hierarchy.is_v2()) {
            // Absent before Linux 5.14; the signals below cover that.
            let _ = write(&folder.join("cgroup.kill"), "1");
        }
        for batch in Vec::from_iter(members).chunks(256) {
            let open = |pid: &i32| Some((*pid, pidfd_open(Pid::from_raw(*pid)?, PidfdFlags::empty()).ok()?));
            let handles: Vec<_> = batch.iter().filter_map(open).collect();
            // A number that is still listed after its handle was taken cannot be a stranger's.
            let still = self.processes();
            for (_, handle) in handles.iter().filter(|(pid, _)| still.contains(pid)) {
                let _ = pidfd_send_signal(handle, Signal::KILL);
            }
        }
        true
    }

    /// Kills every member and waits until they are gone.
    pub async fn empty(&self) -> io::Result<()> {
        self.retry_while_busy(|group| if group.kill() { Err(ErrorKind::ResourceBusy.into()) } else { Ok(()) })
            .await
            .context(|| format!("end the processes of cgroup /{}", self.path.display()))
    }

    /// Removes an empty group and those beneath it.
    pub async fn remove(&self) -> io::Result<()> {
        self.retry_while_busy(|group| group.folders().try_for_each(|(_, folder)| remove(&folder)))
            .await
            .context(|| format!("remove cgroup /{}", self.path.display()))
    }

    /// Removes the group only if it has no members and no children.
    pub fn remove_if_unused(&self) {
        if !self.is_root() {
            self.folders().for_each(|(_, folder)| drop(fs::remove_dir(folder)));
        }
    }

    /// v1 has no event for a group that has become empty, so this retries while the kernel says busy.
    async fn retry_while_busy(&self, attempt: fn(&Self) -> io::Result<()>) -> io::Result<()> {
        if self.is_root() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is the root"));
        }
        let begun = Instant::now();
        let mut pause = Duration::from_millis(1);
        loop {
            let group = self.clone();
            match blocking(move || attempt(&group)).await {
                Err(error) if error.kind() == ErrorKind::ResourceBusy && begun.elapsed() < BUSY_TIMEOUT => {}
                result => return result,
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(200));
        }
    }

    /// How many processes the OOM killer has taken here, or nothing if the group is gone.
    pub fn oom_kills(&self) -> Option<u64> {
        let file = if layout::get().is_v2() { "memory.events" } else { "memory.oom_control" };
        super::stats::field(&self.read("memory", file)?, "oom_kill")
    }
}

/// Visits the groups beneath `top`, each after its own. A container that may write to its group can nest any number.
fn for_each_subgroup(
    top: std::os::fd::OwnedFd,
    mut visit: impl FnMut(tree::Entry) -> io::Result<()>,
) -> io::Result<()> {
    // A group's link count is two, and one for each child.
    if rustix::fs::fstat(&top)?.st_nlink <= 2 {
        return Ok(());
    }
    tree::walk(top, Mounts::Skip, &mut |entry| if tree::is_folder(entry.stat) { visit(entry) } else { Ok(()) })
}

fn subfolders(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}

fn create(hierarchy: &Hierarchy, folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| folder != hierarchy.mount) else { return Ok(()) };
    let made = match fs::create_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            create(hierarchy, parent)?;
            fs::create_dir(folder)
        }
        other => other,
    };
    match made {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            Err(error).context(|| format!("create {}", folder.display()))
        }
        _ if hierarchy.has("cpuset") => {
            ["cpuset.cpus", "cpuset.mems"].into_iter().try_for_each(|file| inherit_cpuset(folder, file).map(drop))
        }
        _ => Ok(()),
    }
}

/// A v1 cpuset starts empty, and admits no process until it is filled.
fn inherit_cpuset(folder: &Path, file: &str) -> io::Result<String> {
    let own = fs::read_to_string(folder.join(file)).context(|| format!("read {file} in {}", folder.display()))?;
    let Some(parent) = folder.parent().filter(|_| own.trim().is_empty()) else { return Ok(own) };
    let inherited = inherit_cpuset(parent, file)?;
    write(&folder.join(file), &inherited)?;
    Ok(inherited)
}

/// A controller that cannot be enabled shows later, as a missing file for the limit that needs it.
fn enable_controllers(folder: &Path) {
    let list = |file| fs::read_to_string(folder.join(file)).unwrap_or_default();
    let offered = list("cgroup.controllers");
    let enabled = list("cgroup.subtree_control");
    for controller in offered.split_whitespace().filter(|name| !enabled.split_whitespace().any(|on| on == *name)) {
        if let Err(error) = write(&folder.join("cgroup.subtree_control"), &format!("+{controller}")) {
            tracing::debug!("{error}");
        }
    }
}

fn remove(folder: &Path) -> io::Result<()> {
    let mut result = fs::remove_dir(folder);
    if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::ResourceBusy) {
        let remove_child = |child: tree::Entry| match rustix::fs::unlinkat(child.parent, child.name, AtFlags::REMOVEDIR)
        {
            Err(Errno::NOENT | Errno::NODEV) => Ok(()),
            removed => Ok(removed?),
        };
        let emptied = tree::open_folder(folder).and_then(|top| for_each_subgroup(top, remove_child));
        // What is still there shows as a busy group, which is tried again.
        result = fs::remove_dir(folder).inspect_err(|_| tracing::debug!("emptying {}: {emptied:?}", folder.display()));
    }
    // ENODEV means that someone else is removing it at this moment.
    crate::error::unless_missing(result)
        .or_else(|error| if error.raw_os_error() == Some(libc::ENODEV) { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_cannot_leave_the_hierarchy() {
        assert!(Group::new("/kubepods/../../etc").is_err());
        assert!(Group::new("/").unwrap().is_root());
    }

    #[tokio::test]
    async fn the_root_is_never_emptied() {
        let message = Group::new("/").unwrap().retry_while_busy(|_| Ok(())).await.unwrap_err();
        assert_eq!(message.kind(), ErrorKind::InvalidInput);
    }
}
