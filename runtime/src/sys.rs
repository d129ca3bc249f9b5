//! System calls that rustix and nix do not wrap.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub fn check(result: impl Into<i64>) -> io::Result<i64> {
    let result = result.into();
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Nanoseconds since 1970, as CRI counts time.
pub fn now() -> i64 {
    let since = std::time::SystemTime::now().duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    i64::try_from(since.as_nanos()).unwrap_or(i64::MAX).max(1)
}

pub fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the descriptor is owned by the registration, and no caller swaps it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

pub fn raise_file_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

pub struct Child {
    pub pid: i32,
    pub handle: OwnedFd,
}

/// Forks into new `namespaces` and, if given, straight into a v2 cgroup. The child gets `None`.
///
/// # Safety
/// The calling process must have a single thread.
pub unsafe fn clone(namespaces: libc::c_int, cgroup: Option<BorrowedFd>) -> io::Result<Option<Child>> {
    const INTO_CGROUP: u64 = 1 << 33;
    let mut handle: RawFd = -1;
    // The kernel's struct clone_args: flags, pidfd, two thread ids, exit signal, ..., cgroup.
    let mut arguments = [0u64; 11];
    arguments[0] = (namespaces | libc::CLONE_PIDFD) as u64 | cgroup.map_or(0, |_| INTO_CGROUP);
    arguments[1] = &raw mut handle as u64;
    arguments[4] = libc::SIGCHLD as u64;
    arguments[10] = cgroup.map_or(0, |folder| folder.as_raw_fd() as u64);
    // SAFETY: without CLONE_VM this is a fork, which the caller allows; `handle` outlives the call.
    match check(unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) })? {
        0 => Ok(None),
        // SAFETY: the kernel has just opened this descriptor for us.
        pid => Ok(Some(Child { pid: pid as i32, handle: unsafe { OwnedFd::from_raw_fd(handle) } })),
    }
}

/// Ends a forked process without running destructors or exit handlers.
pub fn exit(code: i32) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Closes every descriptor above standard error except `keep`.
///
/// # Safety
/// The owners of the closed descriptors must never be used or dropped.
pub unsafe fn close_others(keep: BorrowedFd) -> io::Result<()> {
    let keep = keep.as_raw_fd().unsigned_abs();
    for (first, last) in [(3, keep.saturating_sub(1)), (keep + 1, u32::MAX)] {
        if first <= last {
            // SAFETY: the caller has given these descriptors up.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) })?;
        }
    }
    Ok(())
}

/// Restores every signal's default action, and blocks none.
pub fn reset_signals() {
    // All zeroes is SIG_DFL in the kernel's struct sigaction. libc's wrapper would skip its own two signals.
    let default = [0u64; 4];
    for signal in 1..=64 {
        // SAFETY: the kernel reads at most 32 bytes of `default`, and refuses the signals that it reserves.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default, 0usize, 8usize) };
    }
    let _ = nix::sys::signal::SigSet::empty().thread_set_mask();
}

/// Sends any signal, the real-time ones too. A process that is gone is no error.
pub fn signal(process: impl AsFd, signal: i32) -> io::Result<()> {
    // SAFETY: no memory is passed.
    let sent = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, process.as_fd().as_raw_fd(), signal, 0usize, 0) };
    match check(sent) {
        Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error),
        _ => Ok(()),
    }
}

/// The wait status of a process that someone else has reaped. Needs Linux 6.15.
pub fn reaped_status(process: impl AsFd) -> Option<i32> {
    const GET_INFO: u32 = 0xc040_ff0b;
    const EXIT: u64 = 1 << 3;
    #[repr(C)]
    struct Info {
        mask: u64,
        other: [u32; 13],
        status: i32,
    }
    let mut info = Info { mask: EXIT, other: [0; 13], status: 0 };
    // SAFETY: `Info` has the 64 bytes that the request's number states.
    check(unsafe { libc::ioctl(process.as_fd().as_raw_fd(), GET_INFO as _, &raw mut info) }).ok()?;
    (info.mask & EXIT != 0).then_some(info.status)
}

/// The kernel's struct mount_attr.
#[repr(C)]
#[derive(Default)]
pub struct MountChange {
    pub set: u64,
    pub clear: u64,
    pub propagation: u64,
    pub user_namespace: u64,
}

impl MountChange {
    pub fn read_only() -> Self {
        Self { set: 0x1, ..Self::default() }
    }

    pub fn propagation(kind: libc::c_ulong) -> Self {
        Self { propagation: kind as _, ..Self::default() }
    }

    pub fn id_mapped(user_namespace: BorrowedFd) -> Self {
        Self { set: 0x10_0000, user_namespace: user_namespace.as_raw_fd() as u64, ..Self::default() }
    }

    pub fn apply(&self, mount: impl AsFd, recursive: bool) -> io::Result<()> {
        let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
        let mount = mount.as_fd().as_raw_fd();
        // SAFETY: the kernel reads a live value of the size given, and an empty C string.
        check(unsafe { libc::syscall(libc::SYS_mount_setattr, mount, c"".as_ptr(), flags, self, size_of::<Self>()) })
            .map(drop)
    }
}

/// The path at which this process can open `fd` again.
pub fn path_of(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}
