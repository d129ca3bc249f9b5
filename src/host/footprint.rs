//! Keeps the daemon small: few threads, one heap, and memory given back after a burst.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use tokio::sync::watch;

/// A burst is over when nothing has changed for this long.
const IDLE_AFTER: Duration = Duration::from_secs(3);

/// Executes the program afresh with glibc's caches of free memory turned off, which only its environment can do.
///
/// Each thread would keep up to 448 free blocks. After a burst these lie all over the heap, and each holds on to its
/// page: 2.5 MiB on a full node. An operator's own `GLIBC_TUNABLES` is left as it is.
pub fn restart_without_malloc_caches() {
    const VARIABLE: &str = "GLIBC_TUNABLES";
    // SAFETY: getauxval only reads what the kernel gave the process.
    let is_secure_mode = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    // In that mode glibc removes the variable, and this would never end.
    if is_secure_mode || std::env::var_os(VARIABLE).is_some() {
        return;
    }
    let mut arguments = std::env::args_os();
    // The path by which it was started, so that a link named `kubelet` still names the process.
    let program = std::path::Path::new(".").join(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
    let mut command = Command::new(program);
    command.arg0(arguments.next().unwrap_or_default()).args(arguments);
    // If this fails, the daemon only takes that much more memory.
    let _ = command.env(VARIABLE, "glibc.malloc.tcache_count=0").exec();
}

pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    // SAFETY: mallopt only sets the allocator's parameters, and no other thread exists yet.
    #[cfg(target_env = "gnu")]
    unsafe {
        // Each thread would get a heap of its own, which is never given back.
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // Left to itself, this threshold rises with each large buffer that is freed.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_keep_alive(Duration::from_secs(2))
        .enable_all()
        .build()
}

pub async fn trim_when_idle(mut changes: watch::Receiver<()>) {
    loop {
        // A node that is never calm is trimmed all the same.
        for _ in 0..20 {
            changes.mark_unchanged();
            tokio::time::sleep(IDLE_AFTER).await;
            if !changes.has_changed().unwrap_or(false) {
                break;
            }
        }
        // SAFETY: malloc_trim releases only memory that is free, under the allocator's own lock.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::malloc_trim(0);
        }
        if changes.changed().await.is_err() {
            return;
        }
    }
}
