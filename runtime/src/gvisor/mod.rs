//! What the daemon asks of gVisor's `runsc` directly. The rest is a worker's, in `worker/gvisor.rs`.

pub mod pause;

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde_json::Value;

use crate::cgroups::Stats;
use crate::error::Context;
use crate::launch::{Handler, Launch};

const VERSION_TIMEOUT: Duration = Duration::from_secs(30);
/// A sandbox that hangs must not keep the figures of other pods for long.
const STATS_TIMEOUT: Duration = Duration::from_secs(2);

/// The output of a command that prints less than a pipe holds. Blocks.
fn output(command: &mut Command, limit: Duration) -> io::Result<Vec<u8>> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let exited = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).and_then(|handle| {
        let limit = Timespec::try_from(limit).ok();
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&handle, PollFlags::IN)], limit.as_ref()))
    });
    if exited != Ok(1) {
        child.kill()?;
        child.wait()?;
        return Err(io::ErrorKind::TimedOut.into());
    }
    Ok(child.wait_with_output()?.stdout)
}

/// Asks the program, which may have any name or be a script around `runsc`. Blocks.
pub fn is_runsc(handler: &Handler) -> io::Result<bool> {
    let version = output(Command::new(&handler.path).arg("--version"), VERSION_TIMEOUT);
    Ok(version.context(|| format!("run {}", handler.path.display()))?.starts_with(b"runsc version"))
}

/// The use of the container in `folder` as gVisor counts it. The host sees only the sum of a pod. Blocks.
pub fn stats(folder: &Path) -> Option<Stats> {
    let launch = Launch::load(folder).ok()?;
    let mut events = launch.handler.as_ref()?.command(&launch.state_folder(folder));
    let event = output(events.args(["events", "--stats", &launch.id]), STATS_TIMEOUT).ok()?;
    let event: Value = serde_json::from_slice(&event).ok()?;
    let count = |path| event.pointer(path).and_then(Value::as_u64).unwrap_or(0);
    let memory = count("/data/memory/usage/usage");
    Some(Stats {
        cpu_usage_ns: count("/data/cpu/usage/total"),
        memory_usage: memory,
        memory_working_set: memory,
        pids: count("/data/pids/current"),
        ..Stats::default()
    })
}
