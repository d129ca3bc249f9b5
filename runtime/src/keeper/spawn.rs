//! Starting a half of the keeper, outside the daemon's session and cgroup.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use coracle_base::task;
use rustix::fs::{CWD, MemfdFlags, SealFlags};
use rustix::mount::OpenTreeFlags;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::Role;
use crate::cgroups::{Driver, Leaf};
use crate::error::{Context, blocking, remove_tree};
use crate::folders::shared;
use crate::sys::{self, MountChange};

const OWN_BINARY: &str = "/proc/self/exe";

/// Tells this binary from any other that has stood in its place.
pub fn build() -> io::Result<String> {
    let file = fs::metadata(OWN_BINARY).context(|| "read the running binary")?;
    Ok(format!("{:x}-{:x}-{:x}.{:x}", file.ino(), file.size(), file.mtime(), file.mtime_nsec()))
}

/// This binary in a form that nobody can write to, not even a container that reaches a worker's /proc/PID/exe.
pub fn executable() -> io::Result<OwnedFd> {
    let read_only_mount = || -> io::Result<OwnedFd> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let mount = rustix::mount::open_tree(CWD, OWN_BINARY, flags)?;
        MountChange::read_only().apply(&mount, false)?;
        Ok(File::open(sys::path_of(&mount))?.into())
    };
    // A binary that has been deleted since it started cannot be mounted.
    let sealed_copy = |_| -> io::Result<OwnedFd> {
        let mut copy =
            File::from(rustix::fs::memfd_create(c"coracle", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        io::copy(&mut File::open(OWN_BINARY)?, &mut copy)?;
        rustix::fs::fcntl_add_seals(&copy, SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE)?;
        Ok(File::open(sys::path_of(&copy))?.into())
    };
    read_only_mount().or_else(sealed_copy).context(|| "make a read-only view of the binary")
}

fn address(role: Role, run_root: &Path) -> PathBuf {
    run_root.join(format!("{}.sock", role.name()))
}

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC | flags, None)?)
}

pub fn connect(role: Role, run_root: &Path) -> io::Result<OwnedFd> {
    let socket = socket(SocketFlags::NONBLOCK)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(address(role, run_root))?)?;
    Ok(socket)
}

fn listen(role: Role, run_root: &Path) -> io::Result<OwnedFd> {
    let socket = socket(SocketFlags::NONBLOCK)?;
    let path = address(role, run_root);
    remove_tree(&path)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(&path)?).context(|| format!("bind {}", path.display()))?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    rustix::net::listen(&socket, 8)?;
    Ok(socket)
}

/// The group without systemd. With it, each process gets a scope that ends with it.
pub fn plain_group(name: &str) -> io::Result<Leaf> {
    Leaf::new(Driver::Cgroupfs, "", name)
}

/// Gives the process `name` a cgroup of its own.
pub async fn leave_daemons_group(name: &str, pid: i32) {
    let moved = async {
        let leaf = match Driver::of_host() {
            Driver::Cgroupfs => plain_group(name)?,
            Driver::Systemd => Leaf::new(Driver::Systemd, "", &format!("{}-{pid}", &name["coracle-".len()..]))?,
        };
        let group = leaf.create(pid, false).await?;
        blocking(move || group.add(pid)).await
    };
    if let Err(error) = moved.await {
        tracing::warn!("{name} stays in the daemon's cgroup, and ends if that is stopped: {error}");
    }
}

pub async fn start(role: Role, run_root: &Path) -> io::Result<()> {
    let run_root = run_root.to_owned();
    let mut child = blocking(move || {
        if role == Role::Reaper {
            // These processes were another reaper's children, so their numbers can be reused unseen.
            let folder = run_root.join(shared::PIDS);
            for link in fs::read_dir(&folder).context(|| format!("read {}", folder.display()))? {
                if let Err(error) = remove_tree(&link?.path()) {
                    tracing::warn!("{error}");
                }
            }
        }
        let executable = executable()?;
        let mut command = tokio::process::Command::new(sys::path_of(&executable));
        command.arg0(role.name()).arg(&run_root).arg(build()?).current_dir("/");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.stdin(listen(role, &run_root)?).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: setsid is safe to call between fork and exec.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        command.spawn().context(|| format!("start {}", role.name()))
    })
    .await?;
    leave_daemons_group(role.name(), child.id().unwrap_or_default() as i32).await;
    task::spawn(async move {
        if let Some(status) = child.wait().await.ok().filter(|status| !status.success()) {
            tracing::warn!("{} has ended: {status}", role.name());
        }
    });
    Ok(())
}
