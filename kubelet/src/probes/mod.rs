//! Probes and life-cycle hooks: asking a container something by exec, HTTP, TCP or gRPC.

mod check;
mod hooks;
mod http;
mod request_target;
mod schedule;

use std::sync::Arc;

use anyhow::Context;
use coracle_base::id::ContainerId;
use coracle_proto::cri::RuntimeService;
use k8s_openapi::api::core::v1::{ContainerPort, EnvVar};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

pub use hooks::{Hook, run_hook};
pub use schedule::{ProbeChange, Prober};

/// One running container.
#[derive(Clone)]
pub struct Target {
    pub runtime: Arc<dyn RuntimeService>,
    pub id: ContainerId,
    /// A whole `Container` takes 3 KiB for as long as it is probed, so these are only the fields that are needed.
    pub name: String,
    pub ports: Vec<ContainerPort>,
    pub env: Vec<EnvVar>,
    /// The pod's first address.
    pub ip: String,
}

impl Target {
    fn port(&self, port: &IntOrString) -> anyhow::Result<u16> {
        let number = match port {
            IntOrString::Int(number) => *number,
            IntOrString::String(name) => {
                let named = self.ports.iter().find(|port| port.name.as_ref() == Some(name));
                let number = named.map(|port| port.container_port).or_else(|| name.parse().ok());
                number.with_context(|| format!("port {name:?} not found"))?
            }
        };
        u16::try_from(number).ok().filter(|port| *port > 0).with_context(|| format!("invalid port number: {number}"))
    }

    fn host<'a>(&'a self, chosen: &'a Option<String>) -> anyhow::Result<&'a str> {
        let host = chosen.as_deref().filter(|host| !host.is_empty()).unwrap_or(&self.ip);
        anyhow::ensure!(!host.is_empty(), "the pod has no address");
        Ok(host)
    }
}
