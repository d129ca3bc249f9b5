//! Keeps the daemon small: few threads, one heap, and memory given back after a burst.

use std::time::Duration;

use tokio::sync::watch;

/// A burst is over when nothing has changed for this long.
const IDLE_AFTER: Duration = Duration::from_secs(3);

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
