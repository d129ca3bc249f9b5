//! A container's devices: those asked for by path or by CDI name, or all of the host's.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use coracle_proto::cri::ContainerConfig;

use super::{Access, Bind, Hook, Launch, Mount, Node};
use crate::cdi;
use crate::cgroups::devices::{self, Rule};
use crate::error::{Context, invalid_request};

/// What each container has of its own, and what only mirrors other entries.
const NOT_PASSED_ON: [&str; 9] = ["pts", "ptmx", "shm", "fd", "mqueue", "console", ".lxc", ".lxd-mounts", ".udev"];

/// CDI's permissions for a node that is there and cannot be opened.
const NO_ACCESS: &str = "none";

fn node(path: &Path, file: &Metadata) -> Option<Node> {
    let kind = file.file_type();
    let kind = [(kind.is_char_device(), 'c'), (kind.is_block_device(), 'b')].into_iter().find(|(is, _)| *is)?.1;
    let major = rustix::fs::major(file.rdev());
    let minor = rustix::fs::minor(file.rdev());
    Some(Node {
        path: path.to_str()?.into(),
        kind,
        major,
        minor,
        file_mode: file.mode() & 0o7777,
        uid: file.uid(),
        gid: file.gid(),
    })
}

/// Visits the devices beneath `host`, as they would be named beneath `inside`.
fn walk(host: &Path, inside: &Path, visit: &mut dyn FnMut(&Path, Node)) {
    let mut folders = vec![(host.to_owned(), inside.to_owned())];
    while let Some((host, inside)) = folders.pop() {
        for entry in fs::read_dir(host).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let Ok(file) = entry.metadata() else { continue };
            if NOT_PASSED_ON.iter().any(|skipped| name == *skipped) {
                continue;
            }
            match node(&inside.join(&name), &file) {
                Some(node) => visit(&entry.path(), node),
                None if file.is_dir() => folders.push((entry.path(), inside.join(name))),
                None => {}
            }
        }
    }
}

impl Launch {
    fn add_device(&mut self, host: &Path, node: Node, access: &str) {
        if let Some(rules) = self.device_rules.as_mut().filter(|_| node.kind != 'p' && access != NO_ACCESS) {
            let access = if access.is_empty() { "rwm" } else { access };
            rules.push(Rule {
                kind: node.kind,
                major: Some(node.major),
                minor: Some(node.minor),
                access: access.into(),
            });
        }
        self.nodes.retain(|earlier| earlier.path != node.path);
        // A user namespace may not make nodes, and libcontainer makes none outside /dev.
        if self.pins.user.is_some() || !Path::new(&node.path).starts_with("/dev") {
            self.binds.push(Bind::private(host, node.path, Access::Writable));
        } else {
            self.nodes.push(node);
        }
    }
}

pub(super) fn check_access(access: &str, path: &str) -> io::Result<()> {
    if access.len() > 3 || !access.chars().all(|letter| "rwm".contains(letter)) {
        return Err(invalid_request(format!(
            "the permissions {access:?} of the device {path} are not letters of \"rwm\""
        )));
    }
    Ok(())
}

pub fn add(launch: &mut Launch, config: &ContainerConfig) -> io::Result<()> {
    if launch.privileged {
        walk(Path::new("/dev"), Path::new("/dev"), &mut |host, node| launch.add_device(host, node, ""));
    } else {
        launch.device_rules = Some(devices::defaults());
    }
    for device in &config.devices {
        check_access(&device.permissions, &device.host_path)?;
        let host = Path::new(&device.host_path);
        let inside = Path::new("/").join(&device.container_path);
        let file = fs::metadata(host).context(|| format!("find the device {}", host.display()))?;
        match node(&inside, &file) {
            Some(node) => launch.add_device(host, node, &device.permissions),
            None if file.is_dir() => {
                walk(host, &inside, &mut |host, node| launch.add_device(host, node, &device.permissions))
            }
            None => return Err(invalid_request(format!("{} is not a device", host.display()))),
        }
    }
    let annotated = config.annotations.iter().filter(|(key, _)| key.starts_with("cdi.k8s.io/"));
    let annotated = annotated.flat_map(|(_, names)| names.split(',').map(String::from));
    let names: Vec<_> = config.cdi_devices.iter().map(|device| device.name.clone()).chain(annotated).collect();
    if names.is_empty() {
        return Ok(());
    }
    edit(launch, cdi::edits(&names).map_err(|error| invalid_request(error.to_string()))?)
}

pub(super) fn edit(launch: &mut Launch, edits: cdi::Edits) -> io::Result<()> {
    launch.process.env = super::environment::merge(
        launch.process.env.drain(..).chain(edits.env.iter().map(|entry| entry.as_str().into())),
    );
    launch.process.groups.extend(edits.additional_gids.into_iter().filter(|gid| *gid != 0));
    for device in edits.devices {
        if device.permissions != NO_ACCESS {
            check_access(&device.permissions, &device.path)?;
        }
        let host = Path::new(if device.host_path.is_empty() { &device.path } else { &device.host_path });
        let found = fs::metadata(host).ok().and_then(|file| node(Path::new(&device.path), &file));
        let number = |given: Option<i64>| given.and_then(|number| u32::try_from(number).ok());
        let (kind, major, minor) = match (device.kind.chars().next(), number(device.major), &found) {
            (Some('p'), ..) => ('p', 0, 0),
            (Some(kind), Some(major), _) => {
                (if kind == 'b' { 'b' } else { 'c' }, major, number(device.minor).unwrap_or(0))
            }
            (.., Some(found)) => (found.kind, found.major, found.minor),
            _ => return Err(invalid_request(format!("the CDI device {} is not on this host", host.display()))),
        };
        let file_mode = device.file_mode.or(found.map(|found| found.file_mode)).unwrap_or(0o666);
        let uid = device.uid.unwrap_or(launch.process.uid);
        let gid = device.gid.unwrap_or(launch.process.gid);
        let node = Node { path: device.path.clone(), kind, major, minor, file_mode, uid, gid };
        launch.add_device(host, node, &device.permissions);
    }
    launch.device_mounts.extend(edits.mounts.into_iter().map(|mount| Mount {
        destination: mount.container_path,
        kind: if mount.kind.is_empty() { "bind".into() } else { mount.kind },
        source: mount.host_path,
        options: mount.options,
    }));
    launch.device_mounts.sort_by_key(|mount| Path::new(&mount.destination).components().count());
    launch.hooks.extend(edits.hooks.into_iter().map(|hook| Hook {
        stage: hook.name,
        path: hook.path,
        args: hook.args,
        env: hook.env,
        timeout: hook.timeout,
    }));
    Ok(())
}
