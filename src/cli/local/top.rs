//! `coracle top`.

use std::collections::HashSet;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::client::{self, Selection, items, text, title};
use super::table::{Format, Table};
use crate::cli::print;

/// CPU use is the difference between two readings this far apart.
const INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Arguments {
    /// Only the pods, or only the node
    only: Option<Part>,
    #[command(flatten)]
    selection: Selection,
    /// Show it anew each second
    #[arg(short, long)]
    watch: bool,
    /// A table for people, or JSON for programs
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    #[value(aliases = ["pod", "po"])]
    Pods,
    #[value(aliases = ["nodes", "no"])]
    Node,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Use<'a> {
    #[serde(skip_serializing_if = "str::is_empty")]
    namespace: &'a str,
    name: &'a str,
    /// Unknown for a pod that has only just started.
    millicores: Option<u64>,
    working_set_bytes: Option<u64>,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let read = async || anyhow::Ok((client::get("/stats/summary?only_cpu_and_memory=true").await?, Instant::now()));
    let (mut before, mut then) = read().await?;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let (summary, now) = read().await?;
        let node = Use {
            name: text(&summary["node"]["nodeName"]),
            ..Use::between(&before["node"], &summary["node"], now - then)
        };
        let earlier = |pod: &Value| {
            items(&before["pods"]).iter().find(|old| old["podRef"] == pod["podRef"]).unwrap_or(&Value::Null)
        };
        let mut pods: Vec<_> =
            items(&summary["pods"]).iter().map(|pod| Use::between(earlier(pod), pod, now - then)).collect();
        let selected: HashSet<_> = arguments.selection.pods().await?.iter().map(title).collect();
        pods.retain(|pod| {
            arguments.only != Some(Part::Node) && selected.contains(&format!("{}/{}", pod.namespace, pod.name))
        });
        pods.sort_by_key(|pod| (std::cmp::Reverse((pod.millicores, pod.working_set_bytes)), pod.name));
        if arguments.output == Format::Json {
            print(format_args!("{}\n", json!({"node": node, "pods": pods})))?;
        } else {
            let clear = if arguments.watch && std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
            print(format_args!("{clear}{}", table((arguments.only != Some(Part::Pods)).then_some(&node), &pods)))?;
        }
        if !arguments.watch {
            return Ok(());
        }
        before = summary;
        then = now;
    }
}

impl<'a> Use<'a> {
    fn between(old: &Value, new: &'a Value, elapsed: Duration) -> Self {
        let nanoseconds = |figures: &Value| figures["cpu"]["usageCoreNanoSeconds"].as_u64();
        let spent = nanoseconds(new).zip(nanoseconds(old)).and_then(|(new, old)| new.checked_sub(old));
        Self {
            namespace: text(&new["podRef"]["namespace"]),
            name: text(&new["podRef"]["name"]),
            millicores: spent.map(|spent| spent / elapsed.as_micros().max(1) as u64),
            working_set_bytes: new["memory"]["workingSetBytes"].as_u64(),
        }
    }
}

fn table(node: Option<&Use>, pods: &[Use]) -> Table {
    let mut table = Table::with_heading(&["NAMESPACE", "NAME", "CPU", "MEMORY"]);
    for one in node.into_iter().chain(pods) {
        let cpu = one.millicores.map_or("-".into(), |millicores| format!("{millicores}m"));
        let memory =
            one.working_set_bytes.map_or("-".into(), |bytes| format!("{:.1}Mi", bytes as f64 / f64::from(1 << 20)));
        table.row(&[if one.namespace.is_empty() { "(node)" } else { one.namespace }, one.name, &cpu, &memory]);
    }
    table
}
