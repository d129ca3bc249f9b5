//! What a container uses and does not own, which CRIU notes by name and does not dump.

use std::fs;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use crate::cgroups::layout;
use crate::launch::Launch;

/// What `/proc/PID/fd` shows for the three standard streams.
pub fn standard_streams(pid: i32) -> Vec<String> {
    let target = |fd| fs::read_link(format!("/proc/{pid}/fd/{fd}")).unwrap_or_default();
    (0..3).map(|fd| target(fd).to_string_lossy().into()).collect()
}

/// The values of CRIU's option `--external`. The names of the namespaces are runc's, which a restore looks for.
pub fn resources(launch: &Launch, pid: i32) -> io::Result<Vec<String>> {
    let table = fs::read(format!("/proc/{pid}/mountinfo"))?;
    let table = String::from_utf8_lossy(&table);
    let kernel_mounts = launch.kernel_mounts();
    // A masked file is covered with a /dev/null, which may be the host's.
    let masked_folders = launch.masked_paths.iter().filter(|path| Path::new(path).is_dir());
    let own = kernel_mounts.iter().map(|mount| &mount.destination).chain(masked_folders).map(String::as_str);
    let own = own.chain((!launch.binds_host_cgroups()).then_some(layout::ROOT));
    let is_volume = |path: &&str| launch.binds.iter().any(|bind| bind.target.as_os_str() == *path);
    let own: Vec<_> = own.chain(["/"]).filter(|path| !is_volume(path)).collect();
    let mut all: Vec<_> = foreign_mounts(&table, &own).iter().map(|path| format!("mnt[{path}]:{path}")).collect();

    let namespace = |name| fs::metadata(format!("/proc/{pid}/ns/{name}")).map(|file| file.ino());
    if launch.pins.net.is_some() {
        all.push(format!("net[{}]:extRootNetNS", namespace("net")?));
    }
    if !launch.own_pids {
        all.push(format!("pid[{}]:extRootPidNS", namespace("pid")?));
    }
    // The log's pipes and the host's /dev/null are on mounts that the container lacks, and may have any number by now.
    for entry in fs::read_dir(format!("/proc/{pid}/fdinfo"))?.flatten() {
        let about = fs::read_to_string(entry.path()).unwrap_or_default();
        let mount = about.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse::<u32>().ok());
        let file = fs::metadata(format!("/proc/{pid}/fd/{}", entry.file_name().display()));
        let (Some(mount), Ok(file)) = (mount, file) else { continue };
        let is_stream = file.file_type().is_fifo() || file.file_type().is_char_device();
        if is_stream && !table.lines().any(|line| line.starts_with(&format!("{mount} "))) {
            all.push(format!("file[{mount:x}:{:x}]", file.ino()));
        }
    }
    Ok(all)
}

/// The mount points in a mountinfo `table` whose file system is none of those first mounted at the `own` paths.
fn foreign_mounts(table: &str, own: &[&str]) -> Vec<String> {
    let parse = |line: &str| {
        let mut fields = line.split(' ').skip(2);
        let device = fields.next()?.to_owned();
        let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
        Some((device, escapes.iter().fold(fields.nth(1)?.to_owned(), |path, (code, plain)| path.replace(code, plain))))
    };
    let mounts: Vec<_> = table.lines().filter_map(parse).collect();
    let device_at = |path: &&str| mounts.iter().find(|(_, at)| at == path).map(|(device, _)| device);
    let own: Vec<_> = own.iter().filter_map(device_at).collect();
    mounts.iter().filter(|(device, _)| !own.contains(&device)).map(|(_, path)| path.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn volumes_are_foreign_and_parts_of_the_containers_own_mounts_are_not() {
        let table = "1 0 0:40 / / rw - overlay overlay rw\n2 1 0:41 / /proc rw - proc proc rw\n\
            3 2 0:41 /sys /proc/sys ro - proc proc rw\n4 1 8:1 /srv /my\\040data rw - ext4 /dev/sda1 rw\n\
            5 2 0:9 /meminfo /proc/meminfo rw - fuse lxcfs rw\n";
        assert_eq!(foreign_mounts(table, &["/", "/proc", "/absent"]), ["/my data", "/proc/meminfo"]);
    }
}
