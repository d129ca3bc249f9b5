//! Calls to the container runtime, each counted and with a time limit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use coracle_base::id::ContainerId;
use coracle_proto::Status;
use coracle_proto::cri::RuntimeService;
use k8s_openapi::api::core::v1::{Container, Pod};

use crate::node::Node;
use crate::probes::Target;
use crate::series::{RUNTIME_DURATION, RUNTIME_ERRORS, RUNTIME_OPERATIONS};
use crate::spec::PodExt;

#[derive(Clone)]
pub struct RuntimeClient {
    pub service: Arc<dyn RuntimeService>,
    /// `runtimeRequestTimeout`.
    pub timeout: Duration,
}

impl RuntimeClient {
    /// A call that may take `extra` on top of the configured limit.
    pub(super) async fn call<T>(
        &self,
        name: &str,
        extra: Duration,
        request: impl Future<Output = Result<T, Status>>,
    ) -> anyhow::Result<T> {
        call(name, self.timeout + extra, request).await
    }

    /// Where a container's probes and hooks go.
    pub(in crate::pod) fn target(
        &self,
        node: &Node,
        pod: &Pod,
        ips: &[String],
        container: &Container,
        id: &ContainerId,
    ) -> Target {
        let ip = if pod.on_host_network() {
            node.current().ips.first().map(ToString::to_string)
        } else {
            ips.first().cloned()
        };
        Target {
            runtime: self.service.clone(),
            id: id.clone(),
            name: container.name.clone(),
            ports: container.ports.clone().unwrap_or_default(),
            env: container.env.clone().unwrap_or_default(),
            ip: ip.unwrap_or_default(),
        }
    }
}

pub(super) async fn call<T>(
    name: &str,
    limit: Duration,
    request: impl Future<Output = Result<T, Status>>,
) -> anyhow::Result<T> {
    let began = Instant::now();
    let answer = tokio::time::timeout(limit, request).await;
    RUNTIME_OPERATIONS.count(&[name]);
    RUNTIME_DURATION.observe(&[name], began.elapsed());
    let answer =
        answer.unwrap_or_else(|_| Err(Status::deadline_exceeded(format!("the runtime gave no answer in {limit:?}"))));
    answer.inspect_err(|_| RUNTIME_ERRORS.count(&[name])).map_err(|status| anyhow!("{}", status.message()))
}

/// A call whose object is already gone has done its work.
pub(super) async fn unless_gone<T>(request: impl Future<Output = Result<T, Status>>) -> Result<(), Status> {
    match request.await {
        Err(status) if status.code() != coracle_proto::Code::NotFound => Err(status),
        _ => Ok(()),
    }
}
