//! `coracle run`: manifests in the foreground, with their logs.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coracle_base::id::PodUid;
use coracle_base::{task, yaml};
use coracle_cluster::events::{Event, Kind};
use coracle_kubelet::config::{Config, Flags};
use coracle_kubelet::pod::{self, folders};
use coracle_kubelet::pod_table::Restart;
use coracle_kubelet::pod_table::{Entry, Outcome, Termination};
use coracle_kubelet::sources::Source;
use coracle_kubelet::sources::manifest::{self, Contents, Reader, Reading};
use coracle_kubelet::spec::{PodExt, StatusExt};
use coracle_kubelet::{logs, volumes};
use coracle_proto::cri::Cri;
use coracle_runtime::cgroups::Driver;
use coracle_runtime::{Options, Runtime};
use futures::StreamExt;
use k8s_openapi::api::core::v1::ContainerStatus;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use crate::settings::Settings;
use crate::wiring;
use crate::wiring::kubelet::{self, Kubelet};

#[derive(clap::Args)]
pub struct Arguments {
    /// Manifests of Pods, and of the ConfigMaps and Secrets that they use; - is standard input
    #[arg(required = true)]
    files: Vec<PathBuf>,
}

/// The code is 0 if every pod succeeded, and otherwise that of the first container that failed, or 1.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    wiring::formats::check(&Flags::default())?;
    let config = Config::load(&Flags::default())?.0;
    let settings = Settings::load()?;
    let (contents, faulty) = read(&arguments.files, &Reader { node: config.node_name.clone(), standalone: true });
    if contents.pods.is_empty() {
        bail!("there is no pod to run");
    }
    let own_folders = [
        folders::all_pods(&config),
        config.root_dir.clone(),
        config.pod_logs_dir.clone(),
        folders::LOG_LINKS.into(),
        "/run/netns".into(),
    ];
    let made: Vec<PathBuf> = own_folders.into_iter().filter(|folder| !folder.exists()).collect();

    let options =
        Options { cgroup_driver: Driver::of_host(), take_over: false, ..wiring::runtime::options(&settings, true) };
    let socket = options.run_root.join("cri.sock");
    let (cri, runtime) = match Runtime::open(options).await {
        Ok(runtime) => (runtime.cri(), Some(runtime)),
        // A node or another run owns the runtime, and lends it.
        Err(coracle_runtime::Error::Owned { .. }) => (Cri::remote(&socket, &socket), None),
        Err(error) => return Err(error).context("cannot open the runtime"),
    };
    let live = config.fixed();
    let kubelet = kubelet::start(&live, &settings, &cri, None, &[Source::Run], None).await?;
    task::spawn(logs::rotate(live.clone(), cri.clone()));
    let config = live.borrow().clone();
    let code = Foreground {
        kubelet: &kubelet,
        cri: &cri,
        config: &config,
        contents,
        shown: HashSet::new(),
        followers: HashMap::new(),
        code: faulty.then_some(1),
    }
    .run()
    .await?;

    if let Some(runtime) = runtime
        && runtime.dismantle().await?
    {
        kubelet.cgroups.remove_if_empty().await.context("cannot remove the kubepods cgroup")?;
        volumes::unmount_shared_tmpfs(&config.root_dir)?;
        // One that something else has come to use is not empty, and stays.
        made.iter().for_each(|folder| drop(std::fs::remove_dir(folder)));
    }
    Ok(ExitCode::from(code))
}

/// The good objects of all files, and whether any file has a fault.
fn read(files: &[PathBuf], reader: &Reader) -> (Contents, bool) {
    let mut all = Contents::default();
    let mut faulty = false;
    for file in files {
        let bytes = yaml::read(if file.as_os_str() == "-" { "/dev/stdin".as_ref() } else { file });
        let reading = bytes.map_or_else(|error| Reading::failed(&error), |bytes| reader.read(&bytes, Source::Run));
        reading.warnings.iter().for_each(|warning| say!("warning: {}: {warning}", file.display()));
        reading.faults.iter().for_each(|fault| say!("error: {}: {fault}", file.display()));
        faulty |= !reading.faults.is_empty();
        all.extend(reading.contents);
    }
    for pod in &mut all.pods {
        pod.metadata.annotations.get_or_insert_default().insert(pod::OWNER.to_owned(), pod::own_name());
    }
    (manifest::first_of_each(all, |pod| say!("warning: pod {} is given twice, and runs once", pod.title())), faulty)
}

struct Foreground<'a> {
    kubelet: &'a Kubelet,
    cri: &'a Cri,
    config: &'a Config,
    /// The pods that have yet to end.
    contents: Contents,
    /// The ids of the containers whose logs are followed.
    shown: HashSet<String>,
    /// By pod UID.
    followers: HashMap<String, JoinSet<()>>,
    code: Option<u8>,
}

impl Foreground<'_> {
    async fn run(mut self) -> Result<u8> {
        let Kubelet { pods, events, manifest_sink, .. } = self.kubelet;
        let mut changes = pods.changes();
        let mut events = events.follow();
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
        let mut signals = futures::stream::SelectAll::new();
        for kind in kinds {
            let mut arrivals = signal(kind)?;
            signals.push(futures::stream::poll_fn(move |context| {
                arrivals.poll_recv(context).map(|_| Some(kind.as_raw_value()))
            }));
        }
        let mut interrupted = false;
        let mut told = HashSet::new();
        let mut given_up = HashSet::new();
        manifest_sink.list(Source::Run, self.contents.clone(), Vec::new()).await;
        pods.synced().await;
        while !pods.list().is_empty() {
            for entry in pods.list().into_iter().filter(|entry| !entry.removed) {
                self.follow_logs(&entry).await;
                let uid = entry.pod.uid().to_owned();
                if let Some(Outcome::Failed { cause, code }) = entry.outcome()
                    && !interrupted
                    && given_up.insert(uid.clone())
                {
                    say!("error: pod {}: {cause}", entry.pod.name());
                    self.code.get_or_insert(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1));
                    self.stop(&uid, None);
                }
                if entry.status.is_terminal() && self.contents.pods.extract_if(.., |pod| pod.uid() == uid).count() > 0 {
                    self.followers.remove(&uid).unwrap_or_default().join_all().await;
                    manifest_sink.list(Source::Run, self.contents.clone(), Vec::new()).await;
                }
            }
            tokio::select! {
                _ = changes.changed() => {}
                Ok(event) = events.recv() => tell(&event, &mut told),
                Some(number) = signals.next() => {
                    let grace = std::mem::replace(&mut interrupted, true).then_some(Duration::ZERO);
                    if grace.is_none() {
                        say!("stopping the pods; a second signal kills them");
                    }
                    self.code = Some(128 + number as u8);
                    self.contents.pods.iter().for_each(|pod| self.stop(pod.uid(), grace));
                }
            }
        }
        Ok(self.code.unwrap_or(0))
    }

    fn stop(&self, uid: &str, grace: Option<Duration>) {
        let pods = self.kubelet.pods.clone();
        let uid = PodUid::from(uid);
        let ending = Termination {
            reason: "Stopped".into(),
            message: "coracle run is ending".into(),
            grace,
            disruption: false,
            restart: Restart::No,
        };
        task::spawn(async move { pods.end(&uid, ending).await });
    }

    async fn follow_logs(&mut self, entry: &Entry) {
        for container in entry.status.containers() {
            for (id, attempt) in runs(container) {
                if !self.shown.insert(id.to_owned()) {
                    continue;
                }
                let path = folders::logs(self.config, &entry.pod).join(&container.name).join(format!("{attempt}.log"));
                let writer = logs::Writer { runtime: self.cri.runtime.clone(), container_id: id.into() };
                // A container that could not be started may have no log.
                let Ok(output) = logs::read(&path, logs::Options::default(), Some(writer)).await else { continue };
                let prefix = format!("[{}/{}] ", entry.pod.name(), container.name);
                self.followers.entry(entry.pod.uid().to_owned()).or_default().spawn(print_lines(prefix, output));
            }
        }
    }
}

/// The id and the number of a container's previous run, and of its current one.
fn runs(container: &ContainerStatus) -> impl Iterator<Item = (&str, i32)> {
    let previous = container.last_state.as_ref().and_then(|state| state.terminated.as_ref()?.container_id.as_deref());
    let current = container.container_id.as_deref();
    let all =
        [(previous.filter(|_| previous != current), container.restart_count - 1), (current, container.restart_count)];
    all.into_iter().filter_map(|(id, attempt)| Some((id?.split_once("://")?.1, attempt)))
}

async fn print_lines(prefix: String, output: futures::stream::BoxStream<'static, std::io::Result<bytes::Bytes>>) {
    use tokio::io::{AsyncBufReadExt, AsyncReadExt};
    let mut output = tokio_util::io::StreamReader::new(output);
    let mut line = prefix.clone().into_bytes();
    while (&mut output).take(1 << 20).read_until(b'\n', &mut line).await.is_ok_and(|length| length > 0) {
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        // With nobody reading, the pods still run to their end.
        let _ = tokio::task::block_in_place(|| std::io::Write::write_all(&mut std::io::stdout(), &line));
        line.truncate(prefix.len());
    }
}

/// Shows pulls, and each warning that does not end the pod, once.
fn tell(event: &Event, told: &mut HashSet<String>) {
    let notable = match event.reason.as_str() {
        "Pulling" => true,
        "Failed" | "InspectFailed" | "ErrImageNeverPull" => false,
        _ => event.kind == Kind::Warning,
    };
    let line = format!("pod {}: {}", event.subject.name, event.message.trim());
    if notable && told.insert(line.clone()) {
        say!("{line}");
    }
}
