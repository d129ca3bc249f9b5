//! A CRI runtime and image service that run nothing. A test reads their calls, and makes them fail or wait.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard};

use coracle_proto::cri::*;
use coracle_proto::{Status, grpc};
use tokio::sync::{broadcast, watch};

/// The one image that cannot be pulled.
pub const MISSING_IMAGE: &str = "missing:1";

pub struct FakeRuntime {
    state: Mutex<State>,
    /// The calls that wait.
    held: watch::Sender<BTreeSet<String>>,
    changes: broadcast::Sender<()>,
}

#[derive(Default)]
pub struct State {
    pub sandboxes: BTreeMap<String, PodSandbox>,
    pub containers: BTreeMap<String, FakeContainer>,
    /// The calls that change something, each as a verb and a name, such as `start web/main`.
    pub calls: Vec<String>,
    /// The calls that fail the next time.
    pub failing: BTreeSet<String>,
    images: BTreeSet<String>,
}

pub struct FakeContainer {
    /// `pod/container`.
    pub name: String,
    pub config: ContainerConfig,
    sandbox: String,
    state: ContainerState,
    exit_code: i32,
}

fn has_labels(labels: &BTreeMap<String, String>, selector: &BTreeMap<String, String>) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

impl FakeRuntime {
    pub fn new() -> Self {
        Self { state: Mutex::default(), held: <_>::default(), changes: broadcast::Sender::new(1) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn count(&self, call: &str) -> usize {
        self.state().calls.iter().filter(|made| *made == call).count()
    }

    pub fn hold(&self, call: &str, is_held: bool) {
        self.held.send_if_modified(|held| if is_held { held.insert(call.into()) } else { held.remove(call) });
    }

    /// Ends the process of the container `pod/container`.
    pub fn exit(&self, name: &str, code: i32) {
        let mut state = self.state();
        let mut running = state.containers.values_mut().filter(|it| it.state == ContainerState::Running);
        let container = running.find(|it| it.name == name).unwrap();
        container.state = ContainerState::Exited;
        container.exit_code = code;
        let _ = self.changes.send(());
    }

    async fn call(&self, verb: &str, name: &str) -> Result<String, Status> {
        let call = format!("{verb} {name}");
        let id = {
            let mut state = self.state();
            state.calls.push(call.clone());
            format!("id{}", state.calls.len())
        };
        self.held.subscribe().wait_for(|held| !held.contains(&call)).await.unwrap();
        if self.state().failing.remove(&call) { Err(Status::internal("told to fail")) } else { Ok(id) }
    }

    fn pod_name(&self, sandbox: &str) -> Result<String, Status> {
        let name = self.state().sandboxes.get(sandbox).and_then(|it| Some(it.metadata.as_ref()?.name.clone()));
        name.ok_or_else(|| Status::not_found(sandbox))
    }

    async fn container_call(&self, verb: &str, id: &str, next: Option<ContainerState>) -> Result<(), Status> {
        let name = self.state().containers.get(id).map(|it| it.name.clone());
        self.call(verb, &name.ok_or_else(|| Status::not_found(id))?).await?;
        match next {
            Some(next) => self.state().containers.get_mut(id).unwrap().state = next,
            None => drop(self.state().containers.remove(id)),
        }
        Ok(())
    }
}

#[async_trait::async_trait]
impl RuntimeService for FakeRuntime {
    async fn version(&self, _: VersionRequest) -> Result<VersionResponse, Status> {
        Ok(VersionResponse { runtime_name: "fake".into(), ..<_>::default() })
    }

    async fn status(&self, _: StatusRequest) -> Result<StatusResponse, Status> {
        let ready = |kind: &str| RuntimeCondition { r#type: kind.into(), status: true, ..<_>::default() };
        let conditions = vec![ready("RuntimeReady"), ready("NetworkReady")];
        Ok(StatusResponse { status: Some(RuntimeStatus { conditions }), ..<_>::default() })
    }

    async fn get_container_events(&self, _: GetEventsRequest) -> Result<grpc::Stream<ContainerEventResponse>, Status> {
        Ok(Box::pin(futures::stream::unfold(self.changes.subscribe(), |mut changes| async {
            // An event that names no pod stands for all, so none is lost by lagging.
            let _ = changes.recv().await;
            Some((Ok(ContainerEventResponse::default()), changes))
        })))
    }

    async fn run_pod_sandbox(&self, request: RunPodSandboxRequest) -> Result<RunPodSandboxResponse, Status> {
        let PodSandboxConfig { metadata, labels, annotations, .. } = request.config.unwrap();
        let id = self.call("run", &metadata.as_ref().unwrap().name).await?;
        let state = PodSandboxState::Ready.into();
        let sandbox = PodSandbox { id: id.clone(), metadata, labels, annotations, state, ..<_>::default() };
        self.state().sandboxes.insert(id.clone(), sandbox);
        Ok(RunPodSandboxResponse { pod_sandbox_id: id })
    }

    async fn stop_pod_sandbox(&self, request: StopPodSandboxRequest) -> Result<StopPodSandboxResponse, Status> {
        self.call("stop", &self.pod_name(&request.pod_sandbox_id)?).await?;
        self.state().sandboxes.get_mut(&request.pod_sandbox_id).unwrap().state = PodSandboxState::NotReady.into();
        Ok(<_>::default())
    }

    async fn remove_pod_sandbox(&self, request: RemovePodSandboxRequest) -> Result<RemovePodSandboxResponse, Status> {
        self.call("remove", &self.pod_name(&request.pod_sandbox_id)?).await?;
        self.state().sandboxes.remove(&request.pod_sandbox_id);
        Ok(<_>::default())
    }

    async fn pod_sandbox_status(&self, _: PodSandboxStatusRequest) -> Result<PodSandboxStatusResponse, Status> {
        let network = Some(PodSandboxNetworkStatus { ip: "192.0.2.7".into(), ..<_>::default() });
        Ok(PodSandboxStatusResponse { status: Some(PodSandboxStatus { network, ..<_>::default() }), ..<_>::default() })
    }

    async fn list_pod_sandbox(&self, request: ListPodSandboxRequest) -> Result<ListPodSandboxResponse, Status> {
        let selector = request.filter.unwrap_or_default().label_selector;
        let items = self.state().sandboxes.values().filter(|it| has_labels(&it.labels, &selector)).cloned().collect();
        Ok(ListPodSandboxResponse { items })
    }

    async fn create_container(&self, request: CreateContainerRequest) -> Result<CreateContainerResponse, Status> {
        let config = request.config.unwrap();
        let name = format!("{}/{}", self.pod_name(&request.pod_sandbox_id)?, config.metadata.as_ref().unwrap().name);
        let id = self.call("create", &name).await?;
        let sandbox = request.pod_sandbox_id;
        let container = FakeContainer { name, config, sandbox, state: ContainerState::Created, exit_code: 0 };
        self.state().containers.insert(id.clone(), container);
        Ok(CreateContainerResponse { container_id: id })
    }

    async fn start_container(&self, request: StartContainerRequest) -> Result<StartContainerResponse, Status> {
        self.container_call("start", &request.container_id, Some(ContainerState::Running)).await?;
        Ok(<_>::default())
    }

    async fn stop_container(&self, request: StopContainerRequest) -> Result<StopContainerResponse, Status> {
        self.container_call("stop", &request.container_id, Some(ContainerState::Exited)).await?;
        Ok(<_>::default())
    }

    async fn remove_container(&self, request: RemoveContainerRequest) -> Result<RemoveContainerResponse, Status> {
        self.container_call("remove", &request.container_id, None).await?;
        Ok(<_>::default())
    }

    async fn list_containers(&self, request: ListContainersRequest) -> Result<ListContainersResponse, Status> {
        let selector = request.filter.unwrap_or_default().label_selector;
        let describe = |(id, it): (&String, &FakeContainer)| Container {
            id: id.clone(),
            pod_sandbox_id: it.sandbox.clone(),
            metadata: it.config.metadata.clone(),
            state: it.state.into(),
            labels: it.config.labels.clone(),
            annotations: it.config.annotations.clone(),
            ..<_>::default()
        };
        let state = self.state();
        let selected = state.containers.iter().filter(|(_, it)| has_labels(&it.config.labels, &selector));
        Ok(ListContainersResponse { containers: selected.map(describe).collect() })
    }

    async fn container_status(&self, request: ContainerStatusRequest) -> Result<ContainerStatusResponse, Status> {
        let state = self.state();
        let it = state.containers.get(&request.container_id).ok_or_else(|| Status::not_found("no such container"))?;
        let linux = it.config.linux.as_ref().and_then(|linux| linux.resources.clone());
        let status = ContainerStatus {
            id: request.container_id,
            metadata: it.config.metadata.clone(),
            state: it.state.into(),
            exit_code: it.exit_code,
            labels: it.config.labels.clone(),
            annotations: it.config.annotations.clone(),
            resources: Some(ContainerResources { linux, requested: None }),
            ..<_>::default()
        };
        Ok(ContainerStatusResponse { status: Some(status), ..<_>::default() })
    }
}

#[async_trait::async_trait]
impl ImageService for FakeRuntime {
    async fn image_status(&self, request: ImageStatusRequest) -> Result<ImageStatusResponse, Status> {
        let id = self.state().images.get(&request.image.unwrap().image).cloned();
        Ok(ImageStatusResponse { image: id.map(|id| Image { id, ..<_>::default() }), ..<_>::default() })
    }

    async fn pull_image(&self, request: PullImageRequest) -> Result<PullImageResponse, Status> {
        let name = request.image.unwrap().image;
        self.call("pull", &name).await?;
        if name == MISSING_IMAGE {
            return Err(Status::not_found("no such image"));
        }
        self.state().images.insert(name.clone());
        Ok(PullImageResponse { image_ref: name })
    }
}
