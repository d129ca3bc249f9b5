//! Settings of a container's processes that CRI has no field for, and that NRI plugins may give.

use std::io;

use coracle_proto::nri;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{Context, invalid_request};
use crate::sys;

/// In the order of the kernel's numbers, as are the other lists here.
const RLIMITS: &str =
    "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE NICE RTPRIO RTTIME";
/// The most NUMA nodes that a kernel can have.
const NODE_LIMIT: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    /// The kernel's number, the soft limit and the hard one.
    rlimits: Vec<[u64; 3]>,
    /// As `ioprio_set` takes it.
    io_priority: Option<u64>,
    /// The words of the kernel's `struct sched_attr`, or none.
    scheduler: Vec<u64>,
    /// The mode with its flags and then the mask of nodes, or nothing.
    memory_policy: Vec<u64>,
}

fn rlimit_name(number: u64) -> String {
    format!("RLIMIT_{}", RLIMITS.split(' ').nth(number as usize).unwrap_or_default())
}

/// `None` if one of the flags is none of the `known` many.
fn bits(flags: &[i32], known: i32, bit: fn(i32) -> u64) -> Option<u64> {
    flags.iter().try_fold(0, |all, flag| (0..known).contains(flag).then(|| all | bit(*flag)))
}

fn scheduler(asked: &nri::Scheduler) -> Option<Vec<u64>> {
    const SIZE: i32 = 48;
    let pair = |first: i32, second: i32| {
        let mut bytes = [0; 8];
        bytes[..4].copy_from_slice(&first.to_ne_bytes());
        bytes[4..].copy_from_slice(&second.to_ne_bytes());
        u64::from_ne_bytes(bytes)
    };
    // NRI counts from 1, and has 0 for none.
    let policy = (0..=7).contains(&asked.policy).then(|| (asked.policy - 1).max(0))?;
    let flags = bits(&asked.flags, 5, |flag| 1 << flag)?;
    Some(vec![pair(SIZE, policy), flags, pair(asked.nice, asked.priority), asked.runtime, asked.deadline, asked.period])
}

fn memory_policy(asked: &nri::MemoryPolicy) -> Option<Vec<u64>> {
    let mut words = vec![0; 1 + NODE_LIMIT / 64];
    words[0] = u64::try_from(asked.mode).ok()? | bits(&asked.flags, 3, |flag| 1 << (15 - flag))?;
    for range in asked.nodes.split(',').map(str::trim).filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for node in first.parse::<usize>().ok()?..=last.parse().ok()? {
            *words.get_mut(1 + node / 64)? |= 1 << (node % 64);
        }
    }
    Some(words)
}

impl Tuning {
    pub fn new(adjustment: &nri::Adjustment) -> io::Result<Self> {
        let invalid = |what: &str| invalid_request(format!("{what} is not valid"));
        let rlimit = |asked: &nri::Rlimit| {
            let number = (0..16).find(|number| rlimit_name(*number) == asked.kind).filter(|_| asked.soft <= asked.hard);
            number
                .map(|number| [number, asked.soft, asked.hard])
                .ok_or_else(|| invalid(&format!("the rlimit {:?}", asked.kind)))
        };
        let io_priority = |asked: &nri::IoPriority| match (asked.class, asked.priority) {
            (class @ 1..=3, level @ 0..=7) => Ok((class << 13 | level) as u64),
            _ => Err(invalid("the I/O priority")),
        };
        let linux = &adjustment.linux;
        let scheduler = linux.scheduler.as_ref().map_or(Some(Vec::new()), scheduler);
        let memory_policy = linux.memory_policy.as_ref().map_or(Some(Vec::new()), memory_policy);
        Ok(Self {
            rlimits: adjustment.rlimits.iter().map(rlimit).collect::<io::Result<_>>()?,
            io_priority: linux.io_priority.as_ref().filter(|asked| asked.class != 0).map(io_priority).transpose()?,
            scheduler: scheduler.ok_or_else(|| invalid("the scheduling policy"))?,
            memory_policy: memory_policy.ok_or_else(|| invalid("the memory policy"))?,
        })
    }

    /// External runtimes silently skip the other settings, unless they are recent.
    pub fn has_only_rlimits(&self) -> bool {
        self.io_priority.is_none() && self.scheduler.is_empty() && self.memory_policy.is_empty()
    }

    pub fn rlimits(&self) -> impl Iterator<Item = nri::Rlimit> {
        self.rlimits.iter().map(|&[number, soft, hard]| nri::Rlimit { kind: rlimit_name(number), soft, hard })
    }

    pub fn oci_rlimits(&self) -> Value {
        self.rlimits().map(|limit| json!({"type": limit.kind, "soft": limit.soft, "hard": limit.hard})).collect()
    }

    /// To the calling process.
    pub fn apply(&self) -> io::Result<()> {
        for [number, limits @ ..] in &self.rlimits {
            // SAFETY: the kernel reads two 64-bit numbers.
            sys::check(unsafe { libc::syscall(libc::SYS_prlimit64, 0, *number as usize, limits.as_ptr(), 0usize) })
                .context(|| format!("set {}", rlimit_name(*number)))?;
        }
        if let Some(priority) = self.io_priority {
            const PROCESS: usize = 1;
            // SAFETY: no memory is passed.
            sys::check(unsafe { libc::syscall(libc::SYS_ioprio_set, PROCESS, 0, priority as usize) })
                .context(|| "set the I/O priority")?;
        }
        if let Some(attributes) = self.scheduler.first_chunk::<6>() {
            // SAFETY: the kernel only reads, and the first field states the size of these six words.
            sys::check(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, attributes.as_ptr(), 0) })
                .context(|| "set the scheduling policy")?;
        }
        if let [mode, nodes @ ..] = &self.memory_policy[..] {
            // SAFETY: the kernel reads one bit fewer than it is told.
            sys::check(unsafe {
                libc::syscall(libc::SYS_set_mempolicy, *mode as usize, nodes.as_ptr(), nodes.len() * 64 + 1)
            })
            .context(|| "set the memory policy")?;
        }
        Ok(())
    }
}
