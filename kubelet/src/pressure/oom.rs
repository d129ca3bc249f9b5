//! Reports when the machine as a whole ran out of memory, which only the kernel's log tells.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

use coracle_cluster::events::{Kind, Recorder};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The victim's name and PID, if this record of /dev/kmsg is the kernel's summary of a kill that no cgroup's limit caused.
fn victim(record: &str) -> Option<(&str, u32)> {
    let (head, text) = record.lines().next()?.split_once(';')?;
    // Programs can write to the log too, but not with the kernel's facility, 0.
    let is_from_kernel = head.split(',').next()?.parse::<u32>().ok()? < 8;
    let (constraint, rest) = text.strip_prefix("oom-kill:constraint=").filter(|_| is_from_kernel)?.split_once(',')?;
    let (name, rest) =
        rest.split_once(",task=").filter(|_| constraint != "CONSTRAINT_MEMCG")?.1.rsplit_once(",pid=")?;
    Some((name, rest.split(',').next()?.parse().ok()?))
}

pub async fn report(events: Recorder) {
    if let Err(error) = follow(&events).await {
        tracing::info!("system OOM kills give no events, since /dev/kmsg cannot be read: {error}");
    }
}

async fn follow(events: &Recorder) -> io::Result<()> {
    let mut log = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
    log.seek(SeekFrom::End(0))?;
    // SAFETY: the `AsyncFd` owns the file, which stays open and is never replaced.
    let log = unsafe { AsyncFd::register_with_interest(log, Interest::READABLE) }?;
    let mut record = vec![0; 8192];
    loop {
        match log.async_io(Interest::READABLE, |mut log: &File| log.read(&mut record)).await {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(length) => {
                if let Some((name, pid)) = victim(&String::from_utf8_lossy(&record[..length])) {
                    events.node(
                        Kind::Warning,
                        "SystemOOM",
                        format!("System OOM encountered, victim process: {name}, pid: {pid}"),
                    );
                }
            }
            // Records were overwritten before they were read.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            Err(error) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_kernels_own_global_kills_count() {
        let record = |priority, constraint| {
            let scope = "nodemask=(null),cpuset=/,mems_allowed=0,global_oom,task_memcg=/a";
            format!(
                "{priority},812,5000,-;oom-kill:constraint=CONSTRAINT_{constraint},{scope},task=a,pid=1,pid=77,uid=0\n"
            )
        };
        assert_eq!(super::victim(&record(6, "NONE")), Some(("a,pid=1", 77)));
        assert_eq!(super::victim(&record(6, "MEMCG")), None);
        assert_eq!(super::victim(&record(14, "NONE")), None);
    }
}
