//! A sandbox's configuration.

use std::io::ErrorKind;
use std::net::IpAddr;

use anyhow::Context;
use coracle_proto::cri;
use k8s_openapi::api::core::v1::Pod;

use super::dns::{self, Warning};
use super::{hosts, pod_labels, security};
use crate::config::Config;
use crate::pod::folders;
use crate::pod::id_ranges::IdRange;
use crate::spec::{PodExt, Role, sysctl_name};

/// What the node has chosen for a pod.
#[derive(Clone, Default)]
pub struct Placement {
    pub handler: String,
    pub cgroup_parent: String,
    pub ids: Option<IdRange>,
    /// The node's own, on a box with no cluster.
    pub name_server: Option<IpAddr>,
    /// The pod's total, for a runtime that must size a virtual machine.
    pub resources: cri::LinuxContainerResources,
}

pub fn sandbox(
    pod: &Pod,
    attempt: u32,
    placement: &Placement,
    config: &Config,
) -> anyhow::Result<(cri::PodSandboxConfig, Vec<Warning>)> {
    let host_resolver = match config.resolv_conf.as_ref().map(|path| (path, std::fs::read(path))) {
        // A box that has never had a link may have no such file yet, and its pods must start all the same.
        Some((_, Err(error))) if error.kind() == ErrorKind::NotFound => Some(Vec::new()),
        Some((path, text)) => Some(text.with_context(|| format!("cannot read resolvConf {}", path.display()))?),
        None => None,
    };
    let mut warnings = Vec::new();
    let sysctls = pod.security().sysctls.iter().flatten();
    let sandbox = cri::PodSandboxConfig {
        metadata: Some(cri::PodSandboxMetadata {
            name: pod.name().to_owned(),
            namespace: pod.namespace().to_owned(),
            uid: pod.uid().to_owned(),
            attempt,
        }),
        hostname: if pod.on_host_network() { String::new() } else { hosts::kernel_name(pod, &config.cluster_domain)? },
        log_directory: folders::logs(config, pod).to_string_lossy().into_owned(),
        dns_config: Some(dns::resolver(
            pod,
            config,
            host_resolver.as_deref().map(String::from_utf8_lossy).as_deref(),
            placement.name_server,
            &mut warnings,
        )),
        port_mappings: ports(pod),
        labels: pod.metadata.labels.clone().into_iter().flatten().chain(pod_labels(pod)).collect(),
        annotations: pod.metadata.annotations.clone().unwrap_or_default(),
        linux: Some(cri::LinuxPodSandboxConfig {
            cgroup_parent: placement.cgroup_parent.clone(),
            security_context: Some(security::sandbox_security(pod, placement.ids)),
            sysctls: sysctls.map(|sysctl| (sysctl_name(&sysctl.name), sysctl.value.clone())).collect(),
            overhead: None,
            resources: Some(placement.resources.clone()),
        }),
    };
    Ok((sandbox, warnings))
}

/// The limits of the pod's cgroup, as the runtime is told of them.
pub fn sandbox_resources(limits: &coracle_runtime::cgroups::Limits) -> cri::LinuxContainerResources {
    cri::LinuxContainerResources {
        cpu_shares: limits.cpu_shares.unwrap_or(0).cast_signed(),
        cpu_period: limits.cpu_period.unwrap_or(0).cast_signed(),
        cpu_quota: limits.cpu_quota.unwrap_or(0).max(0),
        memory_limit_in_bytes: limits.memory.unwrap_or(0).max(0),
        ..Default::default()
    }
}

fn ports(pod: &Pod) -> Vec<cri::PortMapping> {
    let members = pod.members();
    let lasting = members.iter().filter(|member| member.role != Role::Init);
    let mapped = lasting.flat_map(|member| member.container.ports.iter().flatten()).map(|port| cri::PortMapping {
        protocol: match port.protocol.as_deref() {
            Some("UDP") => cri::Protocol::Udp,
            Some("SCTP") => cri::Protocol::Sctp,
            _ => cri::Protocol::Tcp,
        }
        .into(),
        container_port: port.container_port,
        host_port: port.host_port.unwrap_or(0),
        host_ip: port.host_ip.clone().unwrap_or_default(),
    });
    mapped.collect()
}
