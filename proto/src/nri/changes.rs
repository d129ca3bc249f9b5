//! What plugins may change.

use std::collections::BTreeMap;

use super::*;

/// A key that starts with a dash removes the entry of that name.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Adjustment {
    #[prost(btree_map = "string, string", tag = "2")]
    pub annotations: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "3")]
    pub mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "4")]
    pub env: Vec<KeyValue>,
    #[prost(message, required, tag = "5")]
    pub hooks: Hooks,
    #[prost(message, required, tag = "6")]
    pub linux: LinuxAdjustment,
    #[prost(message, repeated, tag = "7")]
    pub rlimits: Vec<Rlimit>,
    #[prost(message, repeated, tag = "8")]
    pub cdi_devices: Vec<CdiDevice>,
    #[prost(string, repeated, tag = "9")]
    pub args: Vec<String>,
}

/// The fields that are bytes are read only to be refused.
#[derive(Clone, PartialEq, prost::Message)]
pub struct LinuxAdjustment {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Device>,
    #[prost(message, required, tag = "2")]
    pub resources: Resources,
    #[prost(string, tag = "3")]
    pub cgroups_path: String,
    #[prost(message, optional, tag = "4")]
    pub oom_score_adj: Option<i64>,
    #[prost(message, optional, tag = "5")]
    pub io_priority: Option<IoPriority>,
    #[prost(message, optional, tag = "6")]
    pub seccomp_policy: Option<Seccomp>,
    #[prost(message, repeated, tag = "7")]
    pub namespaces: Vec<Namespace>,
    #[prost(btree_map = "string, string", tag = "8")]
    pub sysctl: BTreeMap<String, String>,
    #[prost(bytes = "vec", repeated, tag = "9")]
    pub net_devices: Vec<Vec<u8>>,
    #[prost(message, optional, tag = "10")]
    pub scheduler: Option<Scheduler>,
    #[prost(bytes = "vec", tag = "11")]
    pub rdt: Vec<u8>,
    #[prost(message, optional, tag = "12")]
    pub memory_policy: Option<MemoryPolicy>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Resources {
    #[prost(message, required, tag = "1")]
    pub memory: Memory,
    #[prost(message, required, tag = "2")]
    pub cpu: Cpu,
    #[prost(message, repeated, tag = "3")]
    pub hugepage_limits: Vec<HugepageLimit>,
    #[prost(message, optional, tag = "4")]
    pub blockio_class: Option<String>,
    #[prost(message, optional, tag = "5")]
    pub rdt_class: Option<String>,
    #[prost(btree_map = "string, string", tag = "6")]
    pub unified: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "7")]
    pub devices: Vec<DeviceRule>,
    #[prost(message, optional, tag = "8")]
    pub pids: Option<i64>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Memory {
    #[prost(message, optional, tag = "1")]
    pub limit: Option<i64>,
    #[prost(message, optional, tag = "2")]
    pub reservation: Option<i64>,
    #[prost(message, optional, tag = "3")]
    pub swap: Option<i64>,
    #[prost(message, optional, tag = "4")]
    pub kernel: Option<i64>,
    #[prost(message, optional, tag = "5")]
    pub kernel_tcp: Option<i64>,
    #[prost(message, optional, tag = "6")]
    pub swappiness: Option<u64>,
    #[prost(message, optional, tag = "7")]
    pub disable_oom_killer: Option<bool>,
    #[prost(message, optional, tag = "8")]
    pub use_hierarchy: Option<bool>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Cpu {
    #[prost(message, optional, tag = "1")]
    pub shares: Option<u64>,
    #[prost(message, optional, tag = "2")]
    pub quota: Option<i64>,
    #[prost(message, optional, tag = "3")]
    pub period: Option<u64>,
    #[prost(message, optional, tag = "4")]
    pub realtime_runtime: Option<i64>,
    #[prost(message, optional, tag = "5")]
    pub realtime_period: Option<u64>,
    #[prost(string, tag = "6")]
    pub cpus: String,
    #[prost(string, tag = "7")]
    pub mems: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct DeviceRule {
    #[prost(bool, tag = "1")]
    pub allow: bool,
    #[prost(string, tag = "2")]
    pub kind: String,
    #[prost(message, optional, tag = "3")]
    pub major: Option<i64>,
    #[prost(message, optional, tag = "4")]
    pub minor: Option<i64>,
    #[prost(string, tag = "5")]
    pub access: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct MemoryPolicy {
    #[prost(int32, tag = "1")]
    pub mode: i32,
    #[prost(string, tag = "2")]
    pub nodes: String,
    #[prost(int32, repeated, tag = "3")]
    pub flags: Vec<i32>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Seccomp {
    #[prost(string, tag = "1")]
    pub default_action: String,
    #[prost(message, optional, tag = "2")]
    pub default_errno: Option<u32>,
    #[prost(string, repeated, tag = "3")]
    pub architectures: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    pub flags: Vec<String>,
    #[prost(string, tag = "5")]
    pub listener_path: String,
    #[prost(message, repeated, tag = "7")]
    pub syscalls: Vec<Syscall>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Syscall {
    #[prost(string, repeated, tag = "1")]
    pub names: Vec<String>,
    #[prost(string, tag = "2")]
    pub action: String,
    #[prost(message, optional, tag = "3")]
    pub errno_ret: Option<u32>,
    #[prost(message, repeated, tag = "4")]
    pub args: Vec<SyscallArgument>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SyscallArgument {
    #[prost(uint32, tag = "1")]
    pub index: u32,
    #[prost(uint64, tag = "2")]
    pub value: u64,
    #[prost(uint64, tag = "3")]
    pub value_two: u64,
    #[prost(string, tag = "4")]
    pub op: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Update {
    #[prost(string, tag = "1")]
    pub container_id: String,
    #[prost(message, required, tag = "2")]
    pub linux: LinuxUpdate,
    #[prost(bool, tag = "3")]
    pub ignore_failure: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LinuxUpdate {
    #[prost(message, required, tag = "1")]
    pub resources: Resources,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Eviction {
    #[prost(string, tag = "1")]
    pub container_id: String,
    #[prost(string, tag = "2")]
    pub reason: String,
}
