//! The node, from its flags to its last task.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use coracle_base::task;
use coracle_kubelet::config::{self, Config, Flags};
use coracle_kubelet::metrics::Metrics;
use coracle_kubelet::pod_table::{Outcome, Pods};
use coracle_kubelet::pressure::{self, PressureHandles, StaticPods};
use coracle_kubelet::sources::applications::Applications;
use coracle_kubelet::sources::files::{self, Folder};
use coracle_kubelet::sources::manifest::{Contents, Reader};
use coracle_kubelet::sources::{Source, url};
use coracle_kubelet::spec::PodExt;
use coracle_kubelet::{logs, server, shutdown};
use coracle_proto::cri::Cri;
use coracle_runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info};

use super::kubelet::{self, Kubelet};
use super::network::{self, NodeNetwork};
use super::{apps, cluster, joined, overlay, runtime, storage};
use crate::host::{self, footprint};
use crate::settings::Settings;

/// Runs until a signal, which ends this process and no container.
pub async fn run(flags: Flags) -> Result<ExitCode> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut runtime = None;
    let outcome = tokio::select! {
        outcome = Box::pin(serve(flags, &mut runtime)) => outcome,
        _ = terminate.recv() => Ok(ExitCode::SUCCESS),
        _ = interrupt.recv() => Ok(ExitCode::SUCCESS),
    };
    if let Some(runtime) = runtime {
        let _ = tokio::time::timeout(Duration::from_secs(2), runtime.flush()).await;
    }
    outcome
}

async fn serve(flags: Flags, runtime: &mut Option<Runtime>) -> Result<ExitCode> {
    let settings = Settings::load()?;
    let flags = joined::flags(flags, settings.membership.as_ref());
    // kubeadm calls the CRI socket before it writes the configuration.
    if flags.path("config").is_some_and(|file| !file.exists()) {
        *runtime = Some(runtime::open(&settings, flags.path("kubeconfig").is_none()).await?);
        host::notify_ready();
    }
    let waited = runtime.is_some();
    let live = config::watch(flags).await?;
    let config = live.borrow().clone();
    ensure!(
        !config.run_once || config.kubeconfig.is_none(),
        "--runonce runs manifests, and cannot go with --kubeconfig"
    );
    host::prepare(&live, &config, &settings).await?;
    let cri = open_cri(&config, &settings, runtime).await?;
    if !waited {
        host::notify_ready();
    }

    joined::restart_earlier_pods(&cri, runtime.as_ref()).await;
    let control_plane = cluster::connect(&config, settings.membership.as_ref()).await?;
    let client = control_plane.as_ref().map(|control_plane| control_plane.client.clone());
    let network = NodeNetwork::prepare(&config, &settings, runtime.as_ref())?;
    let is_alone = client.is_none();
    let manifests =
        [Some(Source::File), config.static_pod_url.as_ref().map(|_| Source::Http), is_alone.then_some(Source::Apps)];
    let name_server = runtime::name_server(runtime.as_ref(), &config)?;
    let kubelet = kubelet::start(
        &live,
        &settings,
        &cri,
        client.clone(),
        &manifests.into_iter().flatten().collect::<Vec<_>>(),
        name_server,
    )
    .await?;
    let clients = network::Clients::of(&config, &settings, control_plane.as_ref())?;
    network.start(&settings, clients.as_ref(), &kubelet);
    let own_network = runtime.as_ref().filter(|_| config.external_runtime().is_none()).map(Runtime::network);
    let logins =
        client.clone().zip(clients.as_ref()).map(|(own, it)| overlay::Clients { own, watching: it.nodes.clone() });
    if let Some(network) = own_network.clone().filter(|_| !is_alone) {
        task::spawn(super::pod_ranges::follow(kubelet.node.clone(), network, cri.clone()));
    }
    overlay::start(&settings.network, own_network, logins, &kubelet.node);
    let (commands, applications) =
        if is_alone { Some(apps::start(&config, &settings, &kubelet, &network).await?) } else { None }.unzip();
    follow_manifests(&config, &kubelet, applications).await;
    if config.run_once {
        return Ok(run_once(&kubelet.pods).await);
    }

    let Kubelet { pods, events, node, cgroups, pinning, storage, manifest_sink, .. } = kubelet;
    storage::serve_plugins(&storage.devices, &live, &pods, pinning).await;
    pressure::start(PressureHandles {
        config: config.clone(),
        cri: cri.clone(),
        node: node.clone(),
        pods: pods.clone(),
        events: events.clone(),
        volumes: storage.volumes.clone(),
        cgroups: cgroups.clone(),
        static_pods: StaticPods::of(settings.evict_static_pods, config.kubeconfig.is_none()),
    });
    let certificate = cluster::serving_certificate(&config, client.clone(), &node)?;
    let metrics = Metrics::new(live.clone(), cri.clone(), node.clone(), pods.clone(), cgroups, storage.volumes.clone());
    let figures: server::Figures = Box::new(move |path, query| {
        let metrics = metrics.clone();
        Box::pin(async move { metrics.serve(&path, &query).await })
    });
    server::Server {
        config: live.clone(),
        cri: cri.clone(),
        pods: pods.clone(),
        events: events.clone(),
        figures,
        started: std::time::Instant::now(),
        metrics_token_file: settings.metrics_token_file.clone(),
        network_policies: network.policies.clone(),
        refusals: manifest_sink.refusals,
        applications: commands,
    }
    .start(client, certificate)
    .await?;
    if let Some(control_plane) = &control_plane {
        control_plane.serve(&config, &settings, &node).await;
    }
    shutdown::watch(live.clone(), node, pods.clone());
    task::spawn(footprint::trim_when_idle(pods.changes()));
    info!(node = config.node_name, version = config::KUBELET_VERSION, "the node has started");
    logs::rotate(live, cri).await;
    std::future::pending().await
}

async fn open_cri(config: &Config, settings: &Settings, runtime: &mut Option<Runtime>) -> Result<Cri> {
    if let Some((runtime, images)) = config.external_runtime() {
        info!("containers are run by {}, and the built-in runtime is unused", runtime.display());
        return Ok(Cri::remote(&runtime, &images));
    }
    let runtime = match runtime {
        Some(runtime) => runtime,
        None => runtime.insert(runtime::open(settings, config.kubeconfig.is_none()).await?),
    };
    runtime.use_builtin_network(settings.network.options(config.kubeconfig.is_none()).builtin);
    runtime.set_cgroup_driver(kubelet::configured_driver(config));
    Ok(runtime.cri())
}

async fn follow_manifests(config: &std::sync::Arc<Config>, kubelet: &Kubelet, applications: Option<Applications>) {
    let reader = Reader { node: config.node_name.clone(), standalone: config.kubeconfig.is_none() };
    if let Some(address) = config.static_pod_url.clone() {
        task::spawn(url::follow(address, config.clone(), reader.clone(), kubelet.manifest_sink.clone()));
    }
    match config.static_pod_path.clone() {
        Some(path) => drop(task::spawn(files::follow(
            Folder::new(path, reader).with_applications(applications),
            config.file_check_frequency,
            kubelet.manifest_sink.clone(),
        ))),
        None => kubelet.manifest_sink.list(Source::File, Contents::default(), Vec::new()).await,
    }
}

/// Waits until each pod has ended, cannot start or, if it is to run for ever, runs. Those that run go on.
async fn run_once(pods: &Pods) -> ExitCode {
    let mut changes = pods.changes();
    pods.synced().await;
    loop {
        let entries = pods.list();
        let outcomes: Option<Vec<_>> = entries.iter().map(|entry| entry.outcome().filter(|_| !entry.removed)).collect();
        if let Some(outcomes) = outcomes {
            let mut code = ExitCode::SUCCESS;
            for (entry, outcome) in entries.iter().zip(outcomes) {
                if let Outcome::Failed { cause, .. } = outcome {
                    error!(pod = entry.pod.title(), cause, "a pod failed");
                    code = ExitCode::FAILURE;
                }
            }
            return code;
        }
        let _ = changes.changed().await;
    }
}
