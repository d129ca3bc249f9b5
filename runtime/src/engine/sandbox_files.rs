//! What a sandbox holds on the host: pinned namespaces, /dev/shm, and the files that its containers share.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use coracle_base::id::SandboxId;
use coracle_proto::cri::{DnsConfig, IdMapping, NamespaceMode, NamespaceOption, PodSandboxConfig, UserNamespace};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::error::{Context, invalid_request, unless_missing};
use crate::folders::Folders;
use crate::protocol::Pins;
use crate::sysctl;

/// CNI plugins expect network namespaces here.
pub const NETWORK_PINS: &str = "/var/run/netns";
const NAMESPACE_FILE_SYSTEM: u32 = 0x6e73_6673;

pub fn own_ids(options: &NamespaceOption) -> Option<&UserNamespace> {
    options.userns_options.as_ref().filter(|ids| ids.mode() != NamespaceMode::Node)
}

pub fn id_map(ranges: &[IdMapping]) -> String {
    ranges.iter().map(|range| format!("{} {} {}\n", range.container_id, range.host_id, range.length)).collect()
}

pub fn check_ids(options: &NamespaceOption) -> io::Result<()> {
    let Some(ids) = &options.userns_options else { return Ok(()) };
    let has_root = |ranges: &[IdMapping]| ranges.iter().any(|range| range.container_id == 0 && range.length > 0);
    let on_host = [options.network(), options.pid(), options.ipc()].contains(&NamespaceMode::Node);
    Err(invalid_request(match ids.mode() {
        NamespaceMode::Node if ids.uids.is_empty() && ids.gids.is_empty() => return Ok(()),
        NamespaceMode::Node => "the host's user namespace takes no id mappings",
        NamespaceMode::Pod if ids.uids.len() != 1 || ids.gids.len() != 1 => {
            "a user namespace needs one range of user ids and one of group ids"
        }
        NamespaceMode::Pod if !has_root(&ids.uids) || !has_root(&ids.gids) => "a user namespace must map id 0",
        NamespaceMode::Pod if on_host => "a pod with its own user namespace cannot share the host's other namespaces",
        NamespaceMode::Pod => return Ok(()),
        _ => "a user namespace belongs to the pod or to the node",
    }))
}

/// Refuses a sysctl that would reach beyond the pod's own namespaces.
pub fn check_sysctl(name: &str, pins: &Pins) -> io::Result<()> {
    let path = sysctl::path(name);
    let ipc = ["kernel/shm", "kernel/msg", "kernel/sem", "fs/mqueue/"].iter().any(|start| path.starts_with(start));
    let pin = match path.as_str() {
        path if path.split('/').any(|part| part == "..") => &None,
        path if path.starts_with("net/") => &pins.net,
        "kernel/domainname" => &pins.uts,
        _ if ipc => &pins.ipc,
        _ => &None,
    };
    pin.as_ref()
        .map(drop)
        .ok_or_else(|| invalid_request(format!("the sysctl {name} is not in a namespace that the pod has to itself")))
}

/// Refuses a word that would add a line to /etc/resolv.conf or /etc/hostname.
pub fn check_names(config: &PodSandboxConfig) -> io::Result<()> {
    let dns = config.dns_config.iter();
    let lists = dns.flat_map(|dns| [("server", &dns.servers), ("search", &dns.searches), ("option", &dns.options)]);
    for (kind, words) in lists {
        if let Some(word) = words.iter().find(|word| word.contains(char::is_control)) {
            return Err(invalid_request(format!("the DNS {kind} {word:?} holds a control character")));
        }
    }
    if config.hostname.contains(char::is_control) {
        return Err(invalid_request(format!("the host name {:?} holds a control character", config.hostname)));
    }
    Ok(())
}

fn resolver(dns: Option<&DnsConfig>) -> Vec<u8> {
    let Some(dns) = dns else { return fs::read("/etc/resolv.conf").unwrap_or_default() };
    let list = |word: &str, items: &[String]| (!items.is_empty()).then(|| format!("{word} {}\n", items.join(" ")));
    let servers = dns.servers.iter().map(|server| format!("nameserver {server}\n"));
    list("search", &dns.searches)
        .into_iter()
        .chain(servers)
        .chain(list("options", &dns.options))
        .collect::<String>()
        .into()
}

pub struct Files {
    pub run: PathBuf,
    data: PathBuf,
    net: PathBuf,
}

impl Files {
    pub fn of(folders: &Folders, id: &SandboxId) -> Self {
        let net = Path::new(NETWORK_PINS).join(format!("coracle-{id}"));
        Self { run: folders.run_of(id), data: folders.data_of(id), net }
    }

    pub fn pins(&self, options: &NamespaceOption) -> Pins {
        let own_network = options.network() != NamespaceMode::Node;
        Pins {
            user: own_ids(options).map(|_| self.run.join("user")),
            net: own_network.then(|| self.net.clone()),
            ipc: (options.ipc() != NamespaceMode::Node).then(|| self.run.join("ipc")),
            uts: own_network.then(|| self.run.join("uts")),
        }
    }

    pub fn are_pinned(&self, options: &NamespaceOption) -> bool {
        let is_namespace =
            |pin| rustix::fs::statfs(pin).is_ok_and(|about| about.f_type as u32 == NAMESPACE_FILE_SYSTEM);
        self.run.join("record").exists() && self.pins(options).each().all(|(pin, ..)| is_namespace(pin))
    }

    /// What each container gets unless it mounts something else there, as host path and path inside.
    pub fn shared(&self, options: &NamespaceOption) -> Vec<(PathBuf, &'static str)> {
        let shm = if options.ipc() == NamespaceMode::Node { "/dev/shm".into() } else { self.run.join("shm") };
        let files =
            ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"].map(|inside| (self.data.join(&inside[5..]), inside));
        files.into_iter().chain([(shm, "/dev/shm")]).collect()
    }

    /// The files are on the disk, since a container may write to them without limit.
    pub fn create(&self, config: &PodSandboxConfig, hostname: &str, options: &NamespaceOption) -> io::Result<()> {
        fs::create_dir(&self.data).context(|| format!("create {}", self.data.display()))?;
        let hosts = fs::read("/etc/hosts").unwrap_or_else(|_| "127.0.0.1 localhost\n::1 localhost\n".into());
        let files = [
            ("hostname", format!("{hostname}\n").into()),
            ("hosts", hosts),
            ("resolv.conf", resolver(config.dns_config.as_ref())),
        ];
        let root = own_ids(options).and_then(|ids| Some((ids.uids.first()?.host_id, ids.gids.first()?.host_id)));
        for (name, content) in files {
            let path = self.data.join(name);
            fs::write(&path, content).context(|| format!("write {}", path.display()))?;
            fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
            root.into_iter().try_for_each(|(uid, gid)| std::os::unix::fs::chown(&path, Some(uid), Some(gid)))?;
        }
        if options.ipc() != NamespaceMode::Node {
            let shm = self.run.join("shm");
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            let (uid, gid) = root.unwrap_or_default();
            let settings = std::ffi::CString::new(format!("mode=1777,size=65536k,uid={uid},gid={gid}"))?;
            fs::create_dir(&shm)?;
            rustix::mount::mount("shm", &shm, "tmpfs", flags, settings.as_c_str())
                .context(|| "mount the pod's /dev/shm")?;
        }
        Ok(())
    }

    /// Undoes every mount that the sandbox may have.
    pub fn unmount(&self) -> io::Result<()> {
        let places = ["shm", "ipc", "uts", "user"].map(|name| self.run.join(name));
        for place in places.iter().chain([&self.net]) {
            match rustix::mount::unmount(place, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
                Ok(()) | Err(Errno::INVAL | Errno::NOENT | Errno::NOTDIR) => {}
                failed => failed.context(|| format!("unmount {}", place.display()))?,
            }
        }
        unless_missing(fs::remove_file(&self.net)).context(|| format!("remove {}", self.net.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sysctl_needs_the_pods_own_namespace() {
        let host_network = Pins { ipc: Some("ipc".into()), ..Pins::default() };
        let own = Pins { net: Some("net".into()), ..host_network.clone() };
        assert!(check_sysctl("net.ipv4.conf.eth0/1.rp_filter", &own).is_ok());
        assert!(check_sysctl("kernel/shm_rmid_forced", &host_network).is_ok());
        assert!(check_sysctl("net.core.somaxconn", &host_network).is_err());
        for name in ["vm.swappiness", "net/../vm/swappiness", "net.//.vm.swappiness"] {
            assert!(check_sysctl(name, &own).is_err(), "{name}");
        }
    }

    #[test]
    fn no_name_can_add_a_line_to_the_pods_files() {
        let with = |dns| PodSandboxConfig { dns_config: Some(dns), ..Default::default() };
        let bad = vec!["a\nnameserver 192.0.2.1".to_owned()];
        assert!(check_names(&with(DnsConfig { options: vec!["ndots:2".into()], ..Default::default() })).is_ok());
        for config in [
            with(DnsConfig { options: bad.clone(), ..Default::default() }),
            with(DnsConfig { searches: bad.clone(), ..Default::default() }),
            with(DnsConfig { servers: bad.clone(), ..Default::default() }),
            PodSandboxConfig { hostname: bad.concat(), ..Default::default() },
        ] {
            assert!(check_names(&config).unwrap_err().to_string().contains("control character"), "{config:?}");
        }
    }
}
