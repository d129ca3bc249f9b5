//! Keeps `Facts`, and the status that follows from them, up to date.

use std::sync::Arc;
use std::time::Duration;

use coracle_base::quantity::Amount;
use coracle_base::task;
use coracle_proto::cri::{self, Cri};
use k8s_openapi::api::core::v1::{ContainerImage, Node, NodeStatus, NodeSystemInfo};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::machine::{self, Machine};
use super::{Facts, Reported, addresses, capacity, status};
use crate::config::{self, Config};

/// CRI has no event for a network that comes up, so a node that waits for one asks this often.
const WHILE_UNREADY: Duration = Duration::from_secs(1);
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(10);

struct Observer {
    cri: Cri,
    in_cluster: bool,
    addresses: addresses::Chooser,
    machine: Machine,
    info: NodeSystemInfo,
    /// The facts that do not come from the Node object or from reports.
    local: Facts,
    images: Vec<ContainerImage>,
    /// What the runtime was last told.
    pod_cidr: String,
    last_pod_ranges: Option<Vec<String>>,
}

/// Returns the facts, and the status that the Node object should have. `object` is None while there is none.
pub async fn start(
    mut config: config::Live,
    cri: Cri,
    mut reported: watch::Receiver<Reported>,
    mut object: watch::Receiver<Option<Arc<Node>>>,
    in_cluster: bool,
    last_pod_ranges: Option<Vec<String>>,
) -> (watch::Receiver<Arc<Facts>>, watch::Receiver<NodeStatus>) {
    let facts = watch::Sender::<Arc<Facts>>::default();
    let wanted = watch::Sender::<NodeStatus>::default();
    let mut receivers = (facts.subscribe(), wanted.subscribe());
    let mut observer = Observer {
        cri,
        in_cluster,
        addresses: <_>::default(),
        machine: <_>::default(),
        info: machine::info(&config.borrow()),
        local: <_>::default(),
        images: Vec::new(),
        pod_cidr: String::new(),
        last_pod_ranges,
    };
    task::spawn(async move {
        let mut due = Instant::now();
        loop {
            let current = config.borrow_and_update().clone();
            let pod_cidr = observer.pod_cidr(&current, object.borrow().as_deref());
            if observer.tell_runtime(pod_cidr).await || due <= Instant::now() {
                observer.refresh(&current).await;
                let ready = observer.local.network_error.is_none() && observer.local.runtime_error.is_none();
                let period = current.node_status_update_frequency;
                due = Instant::now() + if ready { period } else { period.min(WHILE_UNREADY) };
            }
            {
                let reported = reported.borrow_and_update();
                let object = object.borrow_and_update();
                let now = observer.facts(&current, &reported, object.as_deref());
                if in_cluster {
                    let info = status::node_info(&observer.info, &now, observer.machine.swap);
                    update(&wanted, status::wanted(&current, &now, &reported, info, &observer.images));
                }
                update(&facts, Arc::new(now));
            }
            tokio::select! {
                () = tokio::time::sleep_until(due) => {}
                Ok(()) = config.changed() => due = Instant::now(),
                Ok(()) = reported.changed() => {}
                Ok(()) = object.changed() => {}
            }
        }
    });
    let _ = receivers.0.changed().await;
    receivers
}

fn update<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    if *sender.borrow() != value {
        sender.send_replace(value);
    }
}

impl Observer {
    fn pod_cidr(&self, config: &Config, object: Option<&Node>) -> String {
        let assigned = object.map_or(self.last_pod_ranges.as_ref(), |object| object.spec.as_ref()?.pod_cidrs.as_ref());
        let assigned = assigned.filter(|ranges| !ranges.is_empty());
        assigned.map_or_else(|| config.pod_cidr.clone().unwrap_or_default(), |ranges| ranges.join(","))
    }

    /// Returns whether the runtime learnt something new.
    async fn tell_runtime(&mut self, pod_cidr: String) -> bool {
        if pod_cidr.is_empty() || pod_cidr == self.pod_cidr {
            return false;
        }
        let network_config = Some(cri::NetworkConfig { pod_cidr: pod_cidr.clone() });
        let request = cri::UpdateRuntimeConfigRequest { runtime_config: Some(cri::RuntimeConfig { network_config }) };
        match timeout(RUNTIME_TIMEOUT, self.cri.runtime.update_runtime_config(request)).await {
            Ok(Ok(_)) => self.pod_cidr = pod_cidr.clone(),
            Ok(Err(status)) => warn!("the runtime does not take the pod range {pod_cidr}: {}", status.message()),
            Err(_) => warn!("the runtime does not answer when told the pod range {pod_cidr}"),
        }
        self.pod_cidr == pod_cidr
    }

    async fn refresh(&mut self, config: &Config) {
        let root_dir = config.root_dir.clone();
        self.machine = task::spawn_blocking(move || Machine::read(&root_dir)).await.unwrap_or_default();
        self.local.ips = self.addresses.choose(config).await;
        let before = (self.local.runtime_error.take(), self.local.network_error.clone());
        let cause = match timeout(RUNTIME_TIMEOUT, self.ask_runtime(config)).await {
            Ok(answer) => answer.err().map(|status| status.message().to_owned()),
            Err(_) => Some("it does not answer".to_owned()),
        };
        self.local.runtime_error = cause.map(|cause| format!("container runtime is down: {cause}"));
        if before != (self.local.runtime_error.clone(), self.local.network_error.clone()) {
            match self.local.runtime_error.as_ref().or(self.local.network_error.as_ref()) {
                Some(cause) => warn!("the node is not ready: {cause}"),
                None => info!("the runtime and its network are ready"),
            }
        }
    }

    async fn ask_runtime(&mut self, config: &Config) -> Result<(), tonic::Status> {
        let version = self.cri.runtime.version(cri::VersionRequest { version: "0.1.0".into() }).await?;
        self.local.runtime_name = version.runtime_name;
        self.local.runtime_version = version.runtime_version;
        let answer = self.cri.runtime.status(cri::StatusRequest { verbose: false }).await?;
        let handlers = answer.runtime_handlers.into_iter();
        self.local.handlers = handlers.map(|handler| (handler.name, handler.features.unwrap_or_default())).collect();
        self.local.supplemental_groups_policy =
            answer.features.is_some_and(|features| features.supplemental_groups_policy);
        let conditions = answer.status.unwrap_or_default().conditions;
        let fault = |kind: &str| match conditions.iter().find(|condition| condition.r#type == kind) {
            Some(condition) if condition.status => None,
            Some(condition) => Some(format!("{kind}=false reason:{} message:{}", condition.reason, condition.message)),
            None => Some(format!("{kind} is not reported")),
        };
        self.local.network_error =
            fault("NetworkReady").map(|fault| format!("container runtime network not ready: {fault}"));
        if self.in_cluster
            && let Ok(listed) = self.cri.images.list_images(<_>::default()).await
        {
            self.images = status::images(listed.images, config.node_status_max_images);
        }
        fault("RuntimeReady").map_or(Ok(()), |fault| Err(tonic::Status::unavailable(fault)))
    }

    fn facts(&self, config: &Config, reported: &Reported, object: Option<&Node>) -> Facts {
        let no_status = NodeStatus::default();
        let status = object.and_then(|object| object.status.as_ref()).unwrap_or(&no_status);
        let mut facts = self.local.clone();
        facts.name = config.node_name.clone();
        facts.host_names = facts.ips.iter().map(ToString::to_string).chain([facts.name.clone()]).collect();
        facts.pod_ranges = self.pod_cidr(config, object).split_terminator(',').map(Into::into).collect();
        facts.pressure = reported.pressure;
        facts.shutting_down = reported.shutting_down;
        let listed = status.capacity.iter().flatten().map(|(name, quantity)| (name.clone(), Amount::of(quantity)));
        (facts.capacity, facts.allocatable) = capacity::compute(config, &self.machine, reported, &listed.collect());
        let Some(object) = object else {
            return Facts { labels: status::labels(config), taints: config.register_with_taints.clone(), ..facts };
        };
        facts.uid = object.metadata.uid.clone();
        facts.labels = object.metadata.labels.clone().unwrap_or_default();
        facts.taints = object.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default();
        let attached = status.volumes_attached.iter().flatten();
        facts.volumes_attached = attached.map(|volume| (volume.name.clone(), volume.device_path.clone())).collect();
        facts.volumes_in_use = status.volumes_in_use.iter().flatten().cloned().collect();
        if config.cloud_provider.is_some() {
            let addresses = status.addresses.as_deref().unwrap_or_default();
            let of_type = |kind| addresses.iter().filter(move |address| address.type_ == kind);
            let mut ips =
                of_type("InternalIP").chain(of_type("ExternalIP")).flat_map(|address| address.address.parse());
            if let Some(first) = ips.next() {
                facts.host_names = addresses.iter().map(|address| address.address.clone()).collect();
                let other = ips.find(|ip: &std::net::IpAddr| ip.is_ipv4() != first.is_ipv4());
                facts.ips = [first].into_iter().chain(other).collect();
            }
        }
        facts
    }
}
