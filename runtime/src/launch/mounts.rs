//! A container's binds: the request's, the image's volumes and the sandbox's files.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

use coracle_proto::cri::{self, MountPropagation};
use rustix::fs::{AtFlags, CWD, StatxFlags};

use super::{Access, Bind, Inputs, Launch, Propagation, Source, image_volumes};
use crate::error::{Context, invalid_request};
use crate::overlay;

/// Each is a folder and a mount for every container of the image.
const IMAGE_VOLUME_LIMIT: usize = 256;

/// An absolute path with no `.` or `..`.
pub(super) fn clean(path: &str) -> PathBuf {
    Path::new(path).components().fold(PathBuf::from("/"), |mut clean, part| {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
        clean
    })
}

/// Mounts can only be passed on where the source's own mount takes part in propagation.
pub(super) fn check_propagation(path: &Path, propagation: Propagation) -> io::Result<()> {
    let accepted: &[&str] = match propagation {
        Propagation::Private => return Ok(()),
        Propagation::FromHost => &["shared:", "master:"],
        Propagation::BothWays => &["shared:"],
    };
    let id = format!("{} ", rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id);
    let mounts = fs::read("/proc/self/mountinfo")?;
    let mounts = String::from_utf8_lossy(&mounts);
    let mut tags = mounts.lines().filter(|line| line.starts_with(&id)).flat_map(|line| line.split(' ').skip(6));
    if tags.by_ref().take_while(|tag| *tag != "-").any(|tag| accepted.iter().any(|kind| tag.starts_with(kind))) {
        return Ok(());
    }
    Err(invalid_request(format!("{} asks for mount propagation, but is not on a shared mount", path.display())))
}

/// `generated` are the targets of volumes that the kubelet has written, and that nobody else uses.
fn bind(mount: &cri::Mount, inputs: &Inputs, generated: &BTreeSet<PathBuf>) -> io::Result<Bind> {
    let target = clean(&mount.container_path);
    let refuse = |cause: &str| Err(invalid_request(format!("the mount at {:?} {cause}", mount.container_path)));
    let propagation = match mount.propagation() {
        MountPropagation::Private => Propagation::Private,
        MountPropagation::HostToContainer => Propagation::FromHost,
        MountPropagation::Bidirectional => Propagation::BothWays,
    };
    let access = match (mount.readonly, mount.recursive_read_only) {
        (false, false) => Access::Writable,
        (true, false) => Access::ReadOnly,
        (true, true) if propagation == Propagation::Private => Access::RecursiveReadOnly,
        (_, true) => return refuse("is recursively read-only, so it must be read-only and private"),
    };
    if target == Path::new("/") {
        return refuse("would replace the root");
    }
    let id_mapped = !mount.uid_mappings.is_empty() || !mount.gid_mappings.is_empty();
    if id_mapped && inputs.ids.is_none_or(|ids| ids.uids != mount.uid_mappings || ids.gids != mount.gid_mappings) {
        return refuse("maps ids differently from the pod's user namespace");
    }
    if let Some(image) = mount.image.as_ref().filter(|image| !image.image.is_empty()) {
        if !mount.host_path.is_empty() {
            return refuse("names both an image and a host path");
        }
        let source = Source::Image { layers: (inputs.lease)(&image.image)?, sub_path: mount.image_sub_path.clone() };
        return Ok(Bind {
            source,
            target,
            access: Access::ReadOnly,
            propagation: Propagation::Private,
            id_mapped,
            takes_mount_points: false,
        });
    }
    let host = Path::new(&mount.host_path);
    if !host.is_absolute() {
        return refuse("needs an absolute host path");
    }
    if fs::symlink_metadata(host).is_err() {
        DirBuilder::new().recursive(true).mode(0o755).create(host).context(|| format!("create {}", host.display()))?;
    }
    let host = host.canonicalize().context(|| format!("resolve {}", host.display()))?;
    check_propagation(&host, propagation)?;
    // An external runtime attaches the binds itself. A recursive change would reach the binds inside this one.
    let takes_mount_points = inputs.handler.is_none() && access == Access::ReadOnly && generated.contains(&target);
    Ok(Bind { source: Source::Host(host), target, access, propagation, id_mapped, takes_mount_points })
}

pub fn add(launch: &mut Launch, inputs: &Inputs) -> io::Result<()> {
    if inputs.image.volumes.len() > IMAGE_VOLUME_LIMIT {
        return Err(invalid_request(format!("the image declares more than {IMAGE_VOLUME_LIMIT} volumes")));
    }
    let generated = inputs.config.annotations.get(cri::GENERATED_VOLUMES).map(|list| serde_json::from_str(list));
    let generated: Vec<String> = generated
        .transpose()
        .context(|| format!("read the annotation {}", cri::GENERATED_VOLUMES))?
        .unwrap_or_default();
    let generated = generated.iter().map(|path| clean(path)).collect();
    let mut binds =
        inputs.config.mounts.iter().map(|mount| bind(mount, inputs, &generated)).collect::<io::Result<Vec<_>>>()?;
    let mut offer = |bind: Bind| {
        let free = binds.iter().all(|other| other.target != bind.target);
        if free {
            binds.push(bind);
        }
        free
    };
    let mut volumes = Vec::new();
    for (index, inside) in inputs.image.volumes.iter().map(|path| clean(path)).enumerate() {
        let host = launch.data.join(format!("volume-{index}"));
        let bind = Bind { id_mapped: inputs.ids.is_some(), ..Bind::private(&host, &inside, Access::Writable) };
        if inside != Path::new("/") && offer(bind) {
            volumes.push((inside, host));
        }
    }
    if !volumes.is_empty() {
        let seed = |root| volumes.iter().try_for_each(|(inside, host)| image_volumes::seed(&root, inside, host));
        overlay::inspect(&inputs.folders.stage(), &launch.layers, seed)?;
    }
    for (host, inside) in &inputs.pod_files {
        let read_only = launch.read_only && inside.starts_with("/etc");
        offer(Bind::private(host, inside, if read_only { Access::ReadOnly } else { Access::Writable }));
    }
    launch.binds.append(&mut binds);
    launch.binds.sort_by_key(|bind| bind.target.components().count());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_compared_in_one_spelling() {
        assert_eq!(["data/", "/a/../../data", "//data/."].map(clean), [Path::new("/data"); 3]);
    }
}
