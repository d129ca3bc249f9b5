//! CRI's RuntimeService, on the engine.

mod info;
mod metrics;
mod stats;
mod target;

use std::collections::BTreeMap;
use std::sync::Arc;

use coracle_proto::cri::*;
use coracle_proto::{Status, grpc};
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::watch;
use tokio_stream::wrappers::BroadcastStream;

pub use self::stats::{CpuRate, DiskUse};
use crate::cgroups::Driver;
use crate::engine::{self, Engine, to_the_end};
use crate::fault::{blocking, status};
use crate::image_service::Images;
use crate::{locked, streams, sys};

pub struct Service {
    engine: Arc<Engine>,
    images: Images,
    streams: streams::Server,
}

fn has_labels(labels: &BTreeMap<String, String>, wanted: &BTreeMap<String, String>) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

fn check_streams(stdin: bool, stdout: bool, stderr: bool, tty: bool) -> Result<(), Status> {
    match (stdin || stdout || stderr, tty && stderr) {
        (false, _) => Err(Status::invalid_argument("one of stdin, stdout and stderr must be asked for")),
        (_, true) => Err(Status::invalid_argument("a terminal has no separate stderr")),
        _ => Ok(()),
    }
}

fn required<T>(field: Option<T>, name: &str) -> Result<T, Status> {
    field.ok_or_else(|| Status::invalid_argument(format!("the request has no {name}")))
}

impl Service {
    pub fn new(engine: Arc<Engine>, images: Images) -> Self {
        Self { streams: streams::Server::new(Arc::new(target::Target(engine.clone()))), engine, images }
    }

    fn sandboxes(&self, id: &str, labels: &BTreeMap<String, String>) -> Vec<Arc<engine::Sandbox>> {
        let table = &self.engine.sandboxes;
        let mut found = labels.get(label::POD_UID).map_or_else(|| table.all(), |pod| table.of(pod));
        found.retain(|it| it.id.starts_with(id) && has_labels(&it.record().status.labels, labels));
        found
    }

    fn containers(&self, id: &str, sandbox_id: &str, labels: &BTreeMap<String, String>) -> Vec<Arc<engine::Container>> {
        let table = &self.engine.containers;
        let mut found = labels.get(label::POD_UID).map_or_else(|| table.all(), |pod| table.of(pod));
        found.retain(|it| {
            it.id.starts_with(id)
                && it.sandbox_id.starts_with(sandbox_id)
                && has_labels(&it.record().status.labels, labels)
        });
        found
    }

    /// Runs `read`, which looks at many small files, off the async threads.
    async fn measure<T: Send + 'static>(&self, read: impl FnOnce(&Engine) -> T + Send + 'static) -> Result<T, Status> {
        let engine = self.engine.clone();
        blocking(move || Ok(read(&engine))).await.map_err(status)
    }
}

#[async_trait::async_trait]
impl Extras for Service {
    async fn pull_with_progress(
        &self,
        request: PullImageRequest,
        progress: watch::Sender<PullProgress>,
    ) -> Result<PullImageResponse, Status> {
        self.images.pull_with_progress(request, progress).await
    }

    async fn exec_post_start(&self, request: ExecSyncRequest) -> Result<ExecSyncResponse, Status> {
        self.engine.post_start(&*self.engine.containers.get(&request.container_id)?, request.cmd).await
    }

    async fn discard_unfinished_pulls(&self) -> Result<u64, Status> {
        self.images.discard_unfinished_pulls().await
    }

    async fn cancel_pulls(&self) -> Result<(), Status> {
        self.images.cancel_pulls().await
    }

    fn pull_shortfalls(&self) -> watch::Receiver<u64> {
        self.images.pull_shortfalls()
    }

    fn log_growth(&self) -> BoxStream<'static, LogGrowth> {
        BroadcastStream::new(self.engine.growth.subscribe()).filter_map(|report| async { report.ok() }).boxed()
    }
}

#[async_trait::async_trait]
impl RuntimeService for Service {
    async fn version(&self, _: VersionRequest) -> Result<VersionResponse, Status> {
        Ok(VersionResponse {
            version: "0.1.0".into(),
            runtime_name: "coracle".into(),
            runtime_version: env!("CARGO_PKG_VERSION").into(),
            runtime_api_version: "v1".into(),
        })
    }

    async fn run_pod_sandbox(&self, request: RunPodSandboxRequest) -> Result<RunPodSandboxResponse, Status> {
        let run = self.engine.clone().run_sandbox(required(request.config, "config")?, request.runtime_handler);
        Ok(RunPodSandboxResponse { pod_sandbox_id: to_the_end(run).await? })
    }

    async fn stop_pod_sandbox(&self, request: StopPodSandboxRequest) -> Result<StopPodSandboxResponse, Status> {
        if let (Some(sandbox), engine) = (self.engine.sandboxes.find(&request.pod_sandbox_id)?, self.engine.clone()) {
            to_the_end(async move { engine.stop_sandbox(&sandbox).await }).await?;
        }
        Ok(StopPodSandboxResponse {})
    }

    async fn remove_pod_sandbox(&self, request: RemovePodSandboxRequest) -> Result<RemovePodSandboxResponse, Status> {
        if let (Some(sandbox), engine) = (self.engine.sandboxes.find(&request.pod_sandbox_id)?, self.engine.clone()) {
            to_the_end(async move { engine.remove_sandbox(&sandbox).await }).await?;
        }
        Ok(RemovePodSandboxResponse {})
    }

    async fn pod_sandbox_status(&self, request: PodSandboxStatusRequest) -> Result<PodSandboxStatusResponse, Status> {
        let sandbox = self.engine.sandboxes.get(&request.pod_sandbox_id)?;
        let timestamp = sys::now();
        let status = Some(sandbox.record().status.clone());
        Ok(PodSandboxStatusResponse {
            status,
            info: if request.verbose { info::of_sandbox(&sandbox) } else { BTreeMap::new() },
            containers_statuses: self
                .engine
                .containers_of(&sandbox.id)
                .iter()
                .map(|it| it.record().status.clone())
                .collect(),
            timestamp,
        })
    }

    async fn list_pod_sandbox(&self, request: ListPodSandboxRequest) -> Result<ListPodSandboxResponse, Status> {
        let filter = request.filter.unwrap_or_default();
        let items = self
            .sandboxes(&filter.id, &filter.label_selector)
            .into_iter()
            .map(|sandbox| info::sandbox_summary(&sandbox));
        let items = items.filter(|item| filter.state.as_ref().is_none_or(|wanted| wanted.state == item.state));
        Ok(ListPodSandboxResponse { items: items.collect() })
    }

    async fn create_container(&self, request: CreateContainerRequest) -> Result<CreateContainerResponse, Status> {
        let sandbox = self.engine.sandboxes.get(&request.pod_sandbox_id)?;
        let create = self.engine.clone().create_container(sandbox, required(request.config, "config")?);
        Ok(CreateContainerResponse { container_id: to_the_end(create).await? })
    }

    async fn start_container(&self, request: StartContainerRequest) -> Result<StartContainerResponse, Status> {
        to_the_end(self.engine.clone().start_container(self.engine.containers.get(&request.container_id)?)).await?;
        Ok(StartContainerResponse {})
    }

    async fn stop_container(&self, request: StopContainerRequest) -> Result<StopContainerResponse, Status> {
        if let Some(container) = self.engine.containers.find(&request.container_id)? {
            self.engine.stop_container(&container, request.timeout).await?;
        }
        Ok(StopContainerResponse {})
    }

    async fn remove_container(&self, request: RemoveContainerRequest) -> Result<RemoveContainerResponse, Status> {
        if let (Some(container), engine) = (self.engine.containers.find(&request.container_id)?, self.engine.clone()) {
            to_the_end(async move { engine.remove_container(&container).await }).await?;
        }
        Ok(RemoveContainerResponse {})
    }

    async fn list_containers(&self, request: ListContainersRequest) -> Result<ListContainersResponse, Status> {
        let filter = request.filter.unwrap_or_default();
        let all = self.containers(&filter.id, &filter.pod_sandbox_id, &filter.label_selector);
        let all = all.iter().map(|container| info::container_summary(container));
        let containers = all.filter(|item| filter.state.as_ref().is_none_or(|wanted| wanted.state == item.state));
        Ok(ListContainersResponse { containers: containers.collect() })
    }

    async fn container_status(&self, request: ContainerStatusRequest) -> Result<ContainerStatusResponse, Status> {
        let container = self.engine.containers.get(&request.container_id)?;
        let status = Some(container.record().status.clone());
        let info = if request.verbose { info::of_container(&self.engine, &container) } else { BTreeMap::new() };
        Ok(ContainerStatusResponse { status, info })
    }

    async fn update_container_resources(
        &self,
        request: UpdateContainerResourcesRequest,
    ) -> Result<UpdateContainerResourcesResponse, Status> {
        let container = self.engine.containers.get(&request.container_id)?;
        let engine = self.engine.clone();
        to_the_end(async move { engine.update_container(&container, request.linux.unwrap_or_default()).await }).await?;
        Ok(UpdateContainerResourcesResponse {})
    }

    /// A notice: the kubelet has changed the pod's cgroup itself.
    async fn update_pod_sandbox_resources(
        &self,
        request: UpdatePodSandboxResourcesRequest,
    ) -> Result<UpdatePodSandboxResourcesResponse, Status> {
        self.engine.sandboxes.get(&request.pod_sandbox_id).map(|_| UpdatePodSandboxResourcesResponse {})
    }

    async fn reopen_container_log(
        &self,
        request: ReopenContainerLogRequest,
    ) -> Result<ReopenContainerLogResponse, Status> {
        self.engine.reopen_log(&*self.engine.containers.get(&request.container_id)?).await?;
        Ok(ReopenContainerLogResponse {})
    }

    async fn exec_sync(&self, request: ExecSyncRequest) -> Result<ExecSyncResponse, Status> {
        self.engine.exec_sync(&*self.engine.containers.get(&request.container_id)?, request.cmd, request.timeout).await
    }

    async fn exec(&self, request: ExecRequest) -> Result<ExecResponse, Status> {
        check_streams(request.stdin, request.stdout, request.stderr, request.tty)?;
        self.engine.containers.get(&request.container_id)?.running()?;
        Ok(ExecResponse { url: self.streams.exec_url(request).await? })
    }

    async fn attach(&self, request: AttachRequest) -> Result<AttachResponse, Status> {
        check_streams(request.stdin, request.stdout, request.stderr, request.tty)?;
        self.engine.containers.get(&request.container_id)?.running()?;
        Ok(AttachResponse { url: self.streams.attach_url(request).await? })
    }

    async fn port_forward(&self, request: PortForwardRequest) -> Result<PortForwardResponse, Status> {
        self.engine.sandboxes.get(&request.pod_sandbox_id)?.check_ready()?;
        Ok(PortForwardResponse { url: self.streams.port_forward_url(request).await? })
    }

    async fn container_stats(&self, request: ContainerStatsRequest) -> Result<ContainerStatsResponse, Status> {
        let container = self.engine.containers.get(&request.container_id)?;
        Ok(ContainerStatsResponse {
            stats: self.measure(move |engine| stats::of_containers(engine, &[container])).await?.pop(),
        })
    }

    async fn list_container_stats(
        &self,
        request: ListContainerStatsRequest,
    ) -> Result<ListContainerStatsResponse, Status> {
        let filter = request.filter.unwrap_or_default();
        let all = self.containers(&filter.id, &filter.pod_sandbox_id, &filter.label_selector);
        Ok(ListContainerStatsResponse { stats: self.measure(move |engine| stats::of_containers(engine, &all)).await? })
    }

    async fn pod_sandbox_stats(&self, request: PodSandboxStatsRequest) -> Result<PodSandboxStatsResponse, Status> {
        let sandbox = self.engine.sandboxes.get(&request.pod_sandbox_id)?;
        sandbox.check_ready()?;
        Ok(PodSandboxStatsResponse {
            stats: self.measure(move |engine| stats::of_sandboxes(engine, &[sandbox])).await?.pop(),
        })
    }

    async fn list_pod_sandbox_stats(
        &self,
        request: ListPodSandboxStatsRequest,
    ) -> Result<ListPodSandboxStatsResponse, Status> {
        let filter = request.filter.unwrap_or_default();
        let all = self.sandboxes(&filter.id, &filter.label_selector);
        Ok(ListPodSandboxStatsResponse { stats: self.measure(move |engine| stats::of_sandboxes(engine, &all)).await? })
    }

    async fn list_metric_descriptors(
        &self,
        _: ListMetricDescriptorsRequest,
    ) -> Result<ListMetricDescriptorsResponse, Status> {
        Ok(ListMetricDescriptorsResponse { descriptors: metrics::descriptors() })
    }

    async fn list_pod_sandbox_metrics(
        &self,
        _: ListPodSandboxMetricsRequest,
    ) -> Result<ListPodSandboxMetricsResponse, Status> {
        Ok(ListPodSandboxMetricsResponse { pod_metrics: self.measure(metrics::of_sandboxes).await? })
    }

    async fn update_runtime_config(
        &self,
        request: UpdateRuntimeConfigRequest,
    ) -> Result<UpdateRuntimeConfigResponse, Status> {
        let network = request.runtime_config.and_then(|config| config.network_config).unwrap_or_default();
        if !network.pod_cidr.is_empty() {
            self.engine
                .network
                .set_pod_cidr(&network.pod_cidr)
                .map_err(|error| Status::invalid_argument(error.to_string()))?;
        }
        Ok(UpdateRuntimeConfigResponse {})
    }

    async fn status(&self, request: StatusRequest) -> Result<StatusResponse, Status> {
        Ok(info::of_runtime(&self.engine, request.verbose).await)
    }

    async fn get_container_events(&self, _: GetEventsRequest) -> Result<grpc::Stream<ContainerEventResponse>, Status> {
        Ok(self.engine.events.subscribe())
    }

    async fn runtime_config(&self, _: RuntimeConfigRequest) -> Result<RuntimeConfigResponse, Status> {
        let driver = match *locked(&self.engine.driver) {
            Driver::Cgroupfs => CgroupDriver::Cgroupfs,
            Driver::Systemd => CgroupDriver::Systemd,
        };
        Ok(RuntimeConfigResponse { linux: Some(LinuxRuntimeConfiguration { cgroup_driver: driver.into() }) })
    }
}
