//! Starting the gVisor sandbox of a pod.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use coracle_proto::cri::{LinuxContainerResources, NamespaceMode, NamespaceOption};

use super::sandbox::{Record, Sandbox};
use crate::cgroups::Limits;
use crate::error::{blocking, invalid_request};
use crate::folders::file;
use crate::keeper::KeeperClient;
use crate::launch::{Gvisor, Handler, Launch};
use crate::locked;
use crate::process::{self, Handle};
use crate::protocol::{Job, Reply};

const BOOT_TIMEOUT: Duration = Duration::from_secs(120);

/// Refuses what the pod would silently go without.
pub fn check(options: &NamespaceOption, has_sysctls: bool) -> io::Result<()> {
    if [options.network(), options.pid(), options.ipc()].contains(&NamespaceMode::Node) {
        return Err(invalid_request("a pod in gVisor cannot have hostNetwork, hostPID or hostIPC"));
    }
    if has_sysctls {
        return Err(invalid_request("a pod in gVisor cannot have sysctls"));
    }
    Ok(())
}

/// The pod's limits with its overhead. CRI gives 0 for none.
fn pod_limits(record: &Record) -> Limits {
    let own = record.resources.as_deref().cloned().unwrap_or_default();
    let overhead = record.overhead.as_deref().cloned().unwrap_or_default();
    let sum = |own: i64, overhead: i64| if own > 0 { own.saturating_add(overhead.max(0)) } else { 0 };
    Limits::of_container(&LinuxContainerResources {
        cpu_period: own.cpu_period,
        cpu_quota: sum(own.cpu_quota, overhead.cpu_quota),
        memory_limit_in_bytes: sum(own.memory_limit_in_bytes, overhead.memory_limit_in_bytes),
        ..Default::default()
    })
}

/// The pod's network must be up.
pub async fn boot(reaper: &KeeperClient, sandbox: &Sandbox, handler: Handler) -> io::Result<()> {
    let booted = tokio::time::timeout(BOOT_TIMEOUT, start(reaper, sandbox, handler)).await;
    booted.unwrap_or_else(|_| Err(io::Error::other("gVisor did not start in two minutes")))
}

async fn start(reaper: &KeeperClient, sandbox: &Sandbox, handler: Handler) -> io::Result<()> {
    let record = sandbox.record().clone();
    let folder = sandbox.files.run.clone();
    let gvisor = Gvisor::of_pod(&sandbox.id, &folder, &record.hostname);
    let launch = Launch::of_gvisor_sandbox(handler, gvisor, &record.leaf.path, sandbox.network_namespace());
    let path = folder.join(file::LAUNCH);
    blocking(move || process::store(&path, &launch)).await?;
    let worker = reaper.start_worker(&Job::BootGvisor { folder }, &[]).await?;
    let (Reply::NeedsGroup { pid }, _) = worker.reply().await? else { return Err(io::ErrorKind::InvalidData.into()) };
    let group = record.leaf.create(pid, true).await?;
    // gVisor sizes the machine that the pod sees by the limits of its own group, not by those above it.
    let limits = pod_limits(&record);
    let lifted = Limits {
        memory: limits.memory.map(|_| -1),
        swap: limits.swap.map(|_| -1),
        cpu_quota: limits.cpu_quota.map(|_| -1),
        ..Limits::default()
    };
    let limited = group.clone();
    blocking(move || limits.apply(&limited)).await?;
    worker.send(&Job::Proceed, &[]).await?;
    let (Reply::Started { process, .. }, mut fds) = worker.reply().await? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    *locked(&sandbox.init) = fds.pop().map(|fd| Handle::new(process, fd)).transpose()?.map(Arc::new);
    if record.cgroup_parent.is_empty() {
        return Ok(());
    }
    // The pod's group holds the same limits, and follows a resize.
    blocking(move || lifted.apply(&group)).await
}
