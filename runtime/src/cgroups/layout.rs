//! Where this host's cgroup hierarchies are mounted.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub const ROOT: &str = "/sys/fs/cgroup";

#[derive(Debug)]
pub struct Hierarchy {
    pub mount: PathBuf,
    /// The mount options of a v1 hierarchy, which name its controllers. Empty for v2.
    options: Vec<String>,
}

impl Hierarchy {
    pub fn is_v2(&self) -> bool {
        self.options.is_empty()
    }

    pub fn has(&self, controller: &str) -> bool {
        self.options.iter().any(|option| option == controller)
    }
}

#[derive(Debug)]
pub struct Layout {
    pub hierarchies: Vec<Hierarchy>,
}

pub fn get() -> &'static Layout {
    static LAYOUT: OnceLock<Layout> = OnceLock::new();
    LAYOUT.get_or_init(|| {
        Layout::parse(&String::from_utf8_lossy(&std::fs::read("/proc/self/mounts").unwrap_or_default()))
    })
}

impl Layout {
    fn parse(mounts: &str) -> Self {
        let mut hierarchies = Vec::<Hierarchy>::new();
        for line in mounts.lines() {
            let [_, mount, kind, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
            let mount = Path::new(mount);
            if mount != Path::new(ROOT) && mount.parent() != Some(Path::new(ROOT)) {
                continue;
            }
            // A later mount hides what was at or beneath its place.
            hierarchies.retain(|earlier| !earlier.mount.starts_with(mount));
            let options = match kind {
                "cgroup" => options.split(',').map(String::from).collect(),
                "cgroup2" => Vec::new(),
                _ => continue,
            };
            hierarchies.push(Hierarchy { mount: mount.into(), options });
        }
        Self { hierarchies }
    }

    pub fn check(&self) -> io::Result<()> {
        if self.hierarchies.is_empty() {
            return Err(io::Error::other(format!("no cgroup file system is mounted at {ROOT}")));
        }
        Ok(())
    }

    pub fn is_v2(&self) -> bool {
        self.hierarchies.iter().any(|hierarchy| hierarchy.mount == Path::new(ROOT) && hierarchy.is_v2())
    }

    /// The hierarchy that holds the controller with this v1 name.
    pub fn of(&self, controller: &str) -> Option<&Hierarchy> {
        let v2 = self.is_v2();
        self.hierarchies.iter().find(|hierarchy| if v2 { hierarchy.is_v2() } else { hierarchy.has(controller) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hybrid_host_keeps_its_controllers_on_v1() {
        let layout = Layout::parse(
            "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0\n\
             tmpfs /sys/fs/cgroup tmpfs rw 0 0\n\
             cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0\n\
             cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n\
             cgroup2 /run/cilium/cgroupv2 cgroup2 rw 0 0\n",
        );
        assert!(!layout.is_v2());
        assert_eq!(layout.hierarchies.len(), 2);
        assert_eq!(layout.of("cpuacct").unwrap().mount, Path::new("/sys/fs/cgroup/cpu,cpuacct"));
        assert!(layout.of("memory").is_none());
    }
}
