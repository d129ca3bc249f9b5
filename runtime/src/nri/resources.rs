//! Limits, between NRI's form and CRI's.

use std::io;

use coracle_proto::cri::LinuxContainerResources;
use coracle_proto::nri::{Cpu, Memory, Resources};

use crate::cgroups::layout;
use crate::error::invalid_request;

pub fn from_cri(given: &LinuxContainerResources) -> Resources {
    let set = |value: i64| (value != 0).then_some(value);
    Resources {
        memory: Memory {
            limit: set(given.memory_limit_in_bytes),
            swap: set(given.memory_swap_limit_in_bytes),
            ..Default::default()
        },
        cpu: Cpu {
            shares: set(given.cpu_shares).map(i64::unsigned_abs),
            quota: set(given.cpu_quota),
            period: set(given.cpu_period).map(i64::unsigned_abs),
            cpus: given.cpuset_cpus.clone(),
            mems: given.cpuset_mems.clone(),
            ..Default::default()
        },
        hugepage_limits: given.hugepage_limits.clone(),
        unified: given.unified.clone(),
        ..Default::default()
    }
}

/// The change of the `current` limits that a plugin has `asked` for, but for processes and devices.
pub fn to_cri(asked: &Resources, current: &LinuxContainerResources) -> io::Result<LinuxContainerResources> {
    let Resources { memory, cpu, .. } = asked;
    let reservation = memory.reservation.filter(|bytes| *bytes != 0);
    let is_v1 = !layout::get().is_v2();
    let unsupported = [
        ("a kernel memory limit", memory.kernel.unwrap_or(0) > 0 || memory.kernel_tcp.unwrap_or(0) > 0),
        ("swappiness", memory.swappiness.is_some()),
        ("disabling the OOM killer", memory.disable_oom_killer == Some(true)),
        ("real-time CPU time", cpu.realtime_runtime.unwrap_or(0) != 0 || cpu.realtime_period.unwrap_or(0) != 0),
        ("a block I/O class", asked.blockio_class.as_ref().is_some_and(|class| !class.is_empty())),
        ("an RDT class", asked.rdt_class.as_ref().is_some_and(|class| !class.is_empty())),
        ("a memory reservation on cgroup v1", is_v1 && reservation.is_some()),
        (
            "a cgroup v2 file on cgroup v1",
            is_v1 && asked.unified.keys().any(|file| !current.unified.contains_key(file)),
        ),
    ];
    if let Some((what, _)) = unsupported.iter().find(|(_, is_asked)| *is_asked) {
        return Err(invalid_request(format!("{what} is not supported")));
    }
    let mut unified = asked.unified.clone();
    unified.extend(
        reservation.map(|bytes| ("memory.low".into(), if bytes < 0 { "max".into() } else { bytes.to_string() })),
    );
    // CRI's list replaces the earlier one.
    let is_kept = |size: &String| {
        !asked.hugepage_limits.is_empty() && asked.hugepage_limits.iter().all(|it| it.page_size != *size)
    };
    let kept = current.hugepage_limits.iter().filter(|pages| is_kept(&pages.page_size));
    let signed = |value: Option<u64>| value.map_or(0, |value| value.try_into().unwrap_or(i64::MAX));
    Ok(LinuxContainerResources {
        cpu_period: signed(cpu.period),
        // To CRI, 0 means no change.
        cpu_quota: cpu.quota.map_or(0, |quota| if quota == 0 { -1 } else { quota }),
        cpu_shares: signed(cpu.shares),
        memory_limit_in_bytes: memory.limit.unwrap_or(0),
        memory_swap_limit_in_bytes: memory.swap.unwrap_or(0),
        oom_score_adj: 0,
        cpuset_cpus: cpu.cpus.clone(),
        cpuset_mems: cpu.mems.clone(),
        hugepage_limits: kept.chain(&asked.hugepage_limits).cloned().collect(),
        unified,
    })
}
