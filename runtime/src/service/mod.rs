//! CRI's RuntimeService, on the engine.

mod info;
mod metrics;
mod stats;
mod target;

use std::collections::BTreeMap;
use std::sync::Arc;

use coracle_base::task;
use coracle_proto::cri::*;
use coracle_proto::{Status, grpc};
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::watch;
use tokio_stream::wrappers::BroadcastStream;

pub use self::stats::Disk;
pub use self::target::Target;
use crate::cgroups::Driver;
use crate::engine::{
    self, Checkpointer, ContainerCreator, ContainerRemover, ContainerStarter, Executor, Inventory, Owner, Plugins,
    Records, SandboxRemover, SandboxRunner, Settings, Stdio,
};
use crate::error::{blocking, status};
use crate::image_service::Images;
use crate::{streams, sys};

/// Each call goes to one of these.
pub struct Service {
    pub settings: Arc<Settings>,
    pub inventory: Arc<Inventory>,
    pub records: Arc<Records>,
    pub disk: Arc<Disk>,
    pub network: coracle_net::Network,
    pub images: Images,
    pub sandbox_runner: Arc<SandboxRunner>,
    pub sandbox_remover: Arc<SandboxRemover>,
    pub creator: Arc<ContainerCreator>,
    pub starter: Arc<ContainerStarter>,
    pub remover: Arc<ContainerRemover>,
    pub checkpointer: Checkpointer,
    pub plugins: Arc<Plugins>,
    pub executor: Arc<Executor>,
    pub stdio: Arc<Stdio>,
    pub streams: streams::Server,
}

/// Runs a change to its end, even if the caller stops waiting.
async fn run_to_completion<T: Send + 'static>(
    change: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Result<T, Status> {
    let change: futures::future::BoxFuture<_> = Box::pin(change);
    task::spawn(change).await.map_err(|error| Status::internal(error.to_string()))?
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
    fn sandboxes(&self, id: &str, labels: &BTreeMap<String, String>) -> Vec<Arc<engine::Sandbox>> {
        let table = &self.inventory.sandboxes;
        let mut found =
            labels.get(label::POD_UID).map_or_else(|| table.all(), |pod| table.of(&Owner::Pod(pod.as_str().into())));
        found.retain(|it| it.id.starts_with(id) && has_labels(&it.record().status.labels, labels));
        found
    }

    fn containers(&self, id: &str, sandbox_id: &str, labels: &BTreeMap<String, String>) -> Vec<Arc<engine::Container>> {
        let table = &self.inventory.containers;
        let mut found =
            labels.get(label::POD_UID).map_or_else(|| table.all(), |pod| table.of(&Owner::Pod(pod.as_str().into())));
        found.retain(|it| {
            it.id.starts_with(id)
                && it.sandbox_id.starts_with(sandbox_id)
                && has_labels(&it.record().status.labels, labels)
        });
        found
    }

    /// Runs `read`, which looks at many small files, off the async threads.
    async fn measure<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Inventory, &Disk) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let inventory = self.inventory.clone();
        let disk = self.disk.clone();
        blocking(move || Ok(read(&inventory, &disk))).await.map_err(status)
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
        self.executor.post_start(&*self.inventory.containers.get(&request.container_id)?, request.cmd).await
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
        BroadcastStream::new(self.stdio.growth.subscribe()).filter_map(|report| async { report.ok() }).boxed()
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
        // It starts while the sandbox is made, so that the first container does not wait for it.
        self.stdio.writer.ensure_started();
        let run = self.sandbox_runner.clone().run_sandbox(required(request.config, "config")?, request.runtime_handler);
        Ok(RunPodSandboxResponse { pod_sandbox_id: run_to_completion(run).await?.into() })
    }

    async fn stop_pod_sandbox(&self, request: StopPodSandboxRequest) -> Result<StopPodSandboxResponse, Status> {
        if let Some(sandbox) = self.inventory.sandboxes.find(&request.pod_sandbox_id)? {
            let remover = self.sandbox_remover.clone();
            run_to_completion(async move { remover.stop_sandbox(&sandbox).await }).await?;
        }
        Ok(StopPodSandboxResponse {})
    }

    async fn remove_pod_sandbox(&self, request: RemovePodSandboxRequest) -> Result<RemovePodSandboxResponse, Status> {
        if let Some(sandbox) = self.inventory.sandboxes.find(&request.pod_sandbox_id)? {
            let remover = self.sandbox_remover.clone();
            run_to_completion(async move { remover.remove_sandbox(&sandbox).await }).await?;
        }
        Ok(RemovePodSandboxResponse {})
    }

    async fn pod_sandbox_status(&self, request: PodSandboxStatusRequest) -> Result<PodSandboxStatusResponse, Status> {
        let sandbox = self.inventory.sandboxes.get(&request.pod_sandbox_id)?;
        let timestamp = sys::now();
        let status = Some(sandbox.record().status.clone());
        Ok(PodSandboxStatusResponse {
            status,
            info: if request.verbose { info::of_sandbox(&sandbox) } else { BTreeMap::new() },
            containers_statuses: self
                .inventory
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
        let sandbox = self.inventory.sandboxes.get(&request.pod_sandbox_id)?;
        let create = self.creator.clone().create_container(sandbox, required(request.config, "config")?);
        Ok(CreateContainerResponse { container_id: run_to_completion(create).await?.into() })
    }

    async fn start_container(&self, request: StartContainerRequest) -> Result<StartContainerResponse, Status> {
        run_to_completion(self.starter.clone().start_container(self.inventory.containers.get(&request.container_id)?))
            .await?;
        Ok(StartContainerResponse {})
    }

    async fn stop_container(&self, request: StopContainerRequest) -> Result<StopContainerResponse, Status> {
        if let Some(container) = self.inventory.containers.find(&request.container_id)? {
            self.remover.stop_container(&container, request.timeout).await?;
        }
        Ok(StopContainerResponse {})
    }

    async fn remove_container(&self, request: RemoveContainerRequest) -> Result<RemoveContainerResponse, Status> {
        if let Some(container) = self.inventory.containers.find(&request.container_id)? {
            let remover = self.remover.clone();
            run_to_completion(async move { remover.remove_container(&container).await }).await?;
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
        let container = self.inventory.containers.get(&request.container_id)?;
        let status = Some(container.record().status.clone());
        let info = if request.verbose {
            self.measure(move |_, disk| info::of_container(&disk.folders, &container)).await?
        } else {
            BTreeMap::new()
        };
        Ok(ContainerStatusResponse { status, info })
    }

    async fn update_container_resources(
        &self,
        request: UpdateContainerResourcesRequest,
    ) -> Result<UpdateContainerResourcesResponse, Status> {
        let container = self.inventory.containers.get(&request.container_id)?;
        let plugins = self.plugins.clone();
        let change = request.linux.unwrap_or_default();
        run_to_completion(async move { plugins.update_container(&container, change).await.map_err(status) }).await?;
        Ok(UpdateContainerResourcesResponse {})
    }

    /// A notice: the kubelet has changed the pod's cgroup itself.
    async fn update_pod_sandbox_resources(
        &self,
        request: UpdatePodSandboxResourcesRequest,
    ) -> Result<UpdatePodSandboxResourcesResponse, Status> {
        let sandbox = self.inventory.sandboxes.get(&request.pod_sandbox_id)?;
        let plugins = self.plugins.clone();
        run_to_completion(async move {
            plugins.update_pod(&sandbox, request.overhead, request.resources).await.map_err(status)
        })
        .await?;
        Ok(UpdatePodSandboxResourcesResponse {})
    }

    async fn reopen_container_log(
        &self,
        request: ReopenContainerLogRequest,
    ) -> Result<ReopenContainerLogResponse, Status> {
        self.stdio.reopen_log(&*self.inventory.containers.get(&request.container_id)?).await?;
        Ok(ReopenContainerLogResponse {})
    }

    async fn exec_sync(&self, request: ExecSyncRequest) -> Result<ExecSyncResponse, Status> {
        self.executor
            .exec_sync(&*self.inventory.containers.get(&request.container_id)?, request.cmd, request.timeout)
            .await
    }

    async fn exec(&self, request: ExecRequest) -> Result<ExecResponse, Status> {
        check_streams(request.stdin, request.stdout, request.stderr, request.tty)?;
        self.inventory.containers.get(&request.container_id)?.running()?;
        Ok(ExecResponse { url: self.streams.exec_url(request).await? })
    }

    async fn attach(&self, request: AttachRequest) -> Result<AttachResponse, Status> {
        check_streams(request.stdin, request.stdout, request.stderr, request.tty)?;
        self.inventory.containers.get(&request.container_id)?.running()?;
        Ok(AttachResponse { url: self.streams.attach_url(request).await? })
    }

    async fn port_forward(&self, request: PortForwardRequest) -> Result<PortForwardResponse, Status> {
        self.inventory.sandboxes.get(&request.pod_sandbox_id)?.check_ready()?;
        Ok(PortForwardResponse { url: self.streams.port_forward_url(request).await? })
    }

    async fn container_stats(&self, request: ContainerStatsRequest) -> Result<ContainerStatsResponse, Status> {
        let container = self.inventory.containers.get(&request.container_id)?;
        Ok(ContainerStatsResponse {
            stats: self.measure(move |_, disk| stats::of_containers(disk, &[container])).await?.pop(),
        })
    }

    async fn list_container_stats(
        &self,
        request: ListContainerStatsRequest,
    ) -> Result<ListContainerStatsResponse, Status> {
        let filter = request.filter.unwrap_or_default();
        let all = self.containers(&filter.id, &filter.pod_sandbox_id, &filter.label_selector);
        Ok(ListContainerStatsResponse { stats: self.measure(move |_, disk| stats::of_containers(disk, &all)).await? })
    }

    async fn pod_sandbox_stats(&self, request: PodSandboxStatsRequest) -> Result<PodSandboxStatsResponse, Status> {
        let sandbox = self.inventory.sandboxes.get(&request.pod_sandbox_id)?;
        sandbox.check_ready()?;
        Ok(PodSandboxStatsResponse {
            stats: self.measure(move |inventory, disk| stats::of_sandboxes(inventory, disk, &[sandbox])).await?.pop(),
        })
    }

    async fn list_pod_sandbox_stats(
        &self,
        request: ListPodSandboxStatsRequest,
    ) -> Result<ListPodSandboxStatsResponse, Status> {
        let filter = request.filter.unwrap_or_default();
        let all = self.sandboxes(&filter.id, &filter.label_selector);
        Ok(ListPodSandboxStatsResponse {
            stats: self.measure(move |inventory, disk| stats::of_sandboxes(inventory, disk, &all)).await?,
        })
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
            self.network
                .set_pod_cidr(&network.pod_cidr)
                .map_err(|error| Status::invalid_argument(error.to_string()))?;
        }
        Ok(UpdateRuntimeConfigResponse {})
    }

    async fn status(&self, request: StatusRequest) -> Result<StatusResponse, Status> {
        Ok(info::of_runtime(&self.settings, &self.disk.folders, &self.network, request.verbose).await)
    }

    async fn checkpoint_container(
        &self,
        request: CheckpointContainerRequest,
    ) -> Result<CheckpointContainerResponse, Status> {
        self.checkpointer.checkpoint(request).await.map(|()| CheckpointContainerResponse {})
    }

    async fn get_container_events(&self, _: GetEventsRequest) -> Result<grpc::Stream<ContainerEventResponse>, Status> {
        Ok(self.inventory.events.subscribe())
    }

    async fn runtime_config(&self, _: RuntimeConfigRequest) -> Result<RuntimeConfigResponse, Status> {
        let driver = match self.settings.driver() {
            Driver::Cgroupfs => CgroupDriver::Cgroupfs,
            Driver::Systemd => CgroupDriver::Systemd,
        };
        Ok(RuntimeConfigResponse { linux: Some(LinuxRuntimeConfiguration { cgroup_driver: driver.into() }) })
    }
}
