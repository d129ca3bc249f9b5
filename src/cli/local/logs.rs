//! `coracle logs`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coracle_kubelet::config::duration;
use futures::{StreamExt, stream};
use http_body_util::BodyExt;
use serde_json::Value;

use super::client::{self, ContainerName, Matching, PodName, text};
use super::{apps, escaped};

/// Of each pod that a selector finds, as kubectl has it.
const SELECTED_TAIL: i64 = 10;
/// A longer one is broken, so that it takes no more memory.
const LONGEST_LINE: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// A pod's name or its start, or KIND/NAME for a pod of that workload or Service
    #[arg(required_unless_present = "selector", conflicts_with = "selector")]
    pod: Option<String>,
    /// Look only in this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// The container, if not the pod's first
    #[arg(short, long, conflicts_with = "all_containers")]
    container: Option<String>,
    /// All pods with these labels, such as app=front
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// All pods of the workload or Service
    #[arg(long)]
    all_pods: bool,
    /// Every container that has started
    #[arg(long)]
    all_containers: bool,
    /// Start each line with its pod and container
    #[arg(long)]
    prefix: bool,
    /// Go on until the container ends
    #[arg(short, long)]
    follow: bool,
    /// The run before the current one
    #[arg(short, long)]
    previous: bool,
    /// Only the last lines; -1 is all [default: all, or 10 with --selector]
    #[arg(long, value_name = "LINES", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    tail: Option<i64>,
    /// Only what is newer than this, such as 30s or 2h
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| duration::parse(text).ok_or("not a duration such as 10m"))]
    since: Option<Duration>,
    /// Start each line with its time
    #[arg(long)]
    timestamps: bool,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let Arguments { follow, previous, timestamps, .. } = arguments;
    let mut query = format!("follow={follow}&previous={previous}&timestamps={timestamps}");
    let tail = arguments.tail.or(arguments.selector.as_ref().map(|_| SELECTED_TAIL));
    query.extend(tail.filter(|lines| *lines >= 0).map(|lines| format!("&tailLines={lines}")));
    query.extend(arguments.since.map(|since| format!("&sinceSeconds={}", since.as_secs().max(1))));
    let containers = arguments.containers().await?;
    let print = async |path: &String| {
        let name = path.split_once('/').unwrap_or_default().1;
        let prefix = if arguments.prefix || arguments.all_pods { format!("[pod/{name}] ") } else { String::new() };
        let is_shared = containers.len() > 1 || !prefix.is_empty();
        print_log(&format!("/containerLogs/{path}?{query}"), is_shared.then_some(&prefix)).await
    };
    if let [only] = &containers[..] {
        return print(only).await;
    }
    // One that has yet to start does not keep the others from being read.
    let at_once = if follow { containers.len().max(1) } else { 1 };
    let mut outcomes = stream::iter(&containers).map(&print).buffer_unordered(at_once);
    let mut failed = 0;
    while let Some(outcome) = outcomes.next().await {
        match outcome {
            Err(cause) if cause.is::<std::io::Error>() => return Err(cause),
            Err(cause) => say!("error: {}", escaped(&format!("{cause:#}"))),
            Ok(()) => continue,
        }
        failed += 1;
    }
    ensure!(failed == 0, "{failed} of {} logs could not be read", containers.len());
    Ok(())
}

impl Arguments {
    async fn pods(&self) -> Result<Vec<Value>> {
        let namespace = self.namespace.as_deref();
        let Some(pod) = self.pod.clone() else {
            let pods = client::selected_pods(namespace, self.selector.as_deref()).await?;
            ensure!(!pods.is_empty(), "no pod has those labels");
            return Ok(pods);
        };
        if self.all_pods
            && let Some(pods) = apps::pods_of(&pod, namespace).await?
        {
            return Ok(pods);
        }
        Ok(vec![PodName { pod, namespace: self.namespace.clone() }.find(Matching::Start).await?])
    }

    /// Each as `namespace/pod/container`.
    async fn containers(&self) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        for pod in self.pods().await? {
            let has_run =
                |own: &&Value| own["state"]["waiting"].is_null() || own["lastState"]["terminated"].is_object();
            let started = client::statuses(&pod["status"]).filter(has_run).filter(|_| self.all_containers);
            let mut names: Vec<_> = started.map(|own| Some(text(&own["name"]))).collect();
            names.extend(names.is_empty().then_some(self.container.as_deref()));
            for name in names {
                paths.push(ContainerName::within(&pod, name)?.0);
            }
        }
        Ok(paths)
    }
}

/// With a `prefix`, only whole lines are written, so that several logs can share the output.
pub async fn print_log(path: &str, prefix: Option<&str>) -> Result<()> {
    let mut body = client::send(http::Request::get(path)).await?.into_body();
    let mut output = std::io::stdout();
    let mut line = Vec::new();
    while let Some(frame) = body.frame().await {
        let data = frame.context("the node has broken off the log")?.into_data().unwrap_or_default();
        let Some(prefix) = prefix else {
            output.write_all(&data)?;
            output.flush()?;
            continue;
        };
        for part in data.split_inclusive(|byte| *byte == b'\n') {
            line.extend(part);
            if line.ends_with(b"\n") || line.len() > LONGEST_LINE {
                write_line(prefix, &mut line)?;
            }
        }
    }
    if line.is_empty() { Ok(()) } else { write_line(prefix.unwrap_or_default(), &mut line) }
}

fn write_line(prefix: &str, line: &mut Vec<u8>) -> Result<()> {
    let line = std::mem::take(line);
    Ok(std::io::stdout().write_all(&[prefix.as_bytes(), line.strip_suffix(b"\n").unwrap_or(&line), b"\n"].concat())?)
}
