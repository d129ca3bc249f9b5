//! The file systems under the node's folders.

use std::path::Path;

use coracle_kubelet::config::Config;
use indicatif::HumanBytes;
use rustix::fs::{StatVfsMountFlags, statfs, statvfs};

use super::finding::Finding;
use crate::wiring::STATE;

const CHECK: &str = "disk";
const TMPFS: u32 = 0x0102_1994;
/// By their magic numbers: the file systems that cannot hold an overlay's upper folder.
const UNFIT: [(u32, &str); 5] =
    [(0x794c_7630, "an overlay"), (0x6969, "NFS"), (0x4d44, "FAT"), (0x2011_bab0, "exFAT"), (0x0102_1997, "9p")];

pub fn examine(config: &Config) -> Vec<Finding> {
    let folders = [(Path::new(STATE), "imagefs"), (&config.root_dir, "nodefs"), (&config.pod_logs_dir, "nodefs")];
    let examined = folders.map(|(folder, signal)| {
        folder_of(config, folder, signal).unwrap_or_else(|cause| {
            Finding::fault(CHECK, format!("{}: {cause}", folder.display()), "See the kernel's log: `dmesg`.")
        })
    });
    examined.into()
}

/// `signal` is the file system's name in the eviction settings.
fn folder_of(config: &Config, folder: &Path, signal: &str) -> rustix::io::Result<Finding> {
    // The node makes the folder, on the file system of the nearest one that exists.
    let name = folder.display();
    let holder = folder.ancestors().find(|path| path.exists()).unwrap_or(folder);
    let space = statvfs(holder)?;
    let kind = statfs(holder)?.f_type as u32;
    let mount = format!("Mount a writable, local file system such as ext4 at {name} or above it.");
    if space.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Ok(Finding::fault(CHECK, format!("{name} is on a read-only file system"), mount));
    }
    let holds_images = signal == "imagefs";
    if let Some((_, unfit)) = UNFIT.iter().find(|(magic, _)| holds_images && *magic == kind) {
        return Ok(Finding::fault(CHECK, format!("{name} is on {unfit}, where no container can start"), mount));
    }
    let free = space.f_bavail * space.f_frsize;
    let total = space.f_blocks * space.f_frsize;
    let room = format!("{name} has {} free of {}", HumanBytes(free), HumanBytes(total));
    let inodes = format!("{name} has {} inodes free of {}", space.f_favail, space.f_files);
    for (measure, free, total, detail) in
        [("available", free, total, &room), ("inodesFree", space.f_favail, space.f_files, &inodes)]
    {
        let key = format!("{signal}.{measure}");
        let least = config.eviction_hard.get(&key).map_or(0, |threshold| threshold.of(total.cast_signed()));
        // Some file systems count no inodes.
        if total > 0 && free.cast_signed() < least.max(1) {
            let mend = format!("Free some (`coracle images list` shows the images), or lower evictionHard's {key}.");
            return Ok(Finding::fault(CHECK, format!("{detail}, so pods are refused and evicted"), mend));
        }
    }
    Ok(match holds_images && kind == TMPFS {
        true => Finding::warning(CHECK, format!("{name} is in memory, so a reboot loses the images"), mount),
        false => Finding::ok(CHECK, room),
    })
}
