//! `coracle describe`.

use anyhow::{Result, ensure};
use coracle_apps::Kind;
use coracle_cluster::events::Event;
use coracle_kubelet::sources::MANIFEST;
use coracle_kubelet::spec::SOURCE;
use serde_json::Value;

use super::apps::targets::Targets;
use super::apps::{self, events};
use super::client::{self, Matching, PodName, items, text, title};
use super::details;
use super::pods::summary;
use super::table::{Format, Table, age};
use crate::cli::print;

#[derive(clap::Args)]
#[command(mut_arg("words", |words| {
    words.required(true).value_name("POD|KIND[/NAME]").help("A pod's name or its start, or objects such as deployment/front")
}))]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    /// Describe those of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// A table for people, or JSON for programs
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let found = arguments.find().await;
    if found.is_err() {
        // Its manifest may be why there is no such object.
        apps::warn_of_refusals().await;
    }
    for (at, (kind, object)) in found?.into_iter().enumerate() {
        print(format_args!("{}", if at > 0 { "\n\n" } else { "" }))?;
        match kind {
            Kind::Pod => print_pod(object, arguments.output).await?,
            _ => apps::describe::print_object(kind, object, arguments.output).await?,
        }
    }
    Ok(())
}

impl Arguments {
    async fn find(&self) -> Result<Vec<(Kind, Value)>> {
        let Targets { words, namespace, selector } = &self.targets;
        let pod =
            async |name: &str| PodName { pod: name.into(), namespace: namespace.clone() }.find(Matching::Start).await;
        // A pod comes before a kind of the same spelling.
        if let ([word], None, false) = (&words[..], selector, words[0].contains('/')) {
            let found = pod(word).await;
            if found.is_ok() || self.targets.parse().is_err() {
                return Ok(vec![(Kind::Pod, found?)]);
            }
        }
        let mut found = Vec::new();
        for target in self.targets.parse()? {
            let objects = match &target.name {
                Some(name) if target.kind == Kind::Pod => vec![pod(name).await?],
                _ => self.targets.list(&target, self.all_namespaces).await?,
            };
            if let Some(name) = &target.name {
                let namespace = self.targets.namespace();
                ensure!(!objects.is_empty(), "there is no {} {name:?} in namespace {namespace}", target.kind.name());
            }
            found.extend(objects.into_iter().map(|object| (target.kind, object)));
        }
        ensure!(!found.is_empty(), "there is nothing of that kind to describe");
        Ok(found)
    }
}

async fn print_pod(pod: Value, format: Format) -> Result<()> {
    let mut history = client::get(&format!("/history/{}", title(&pod))).await?;
    history["refusals"] = refusals(&pod).await?.into();
    if format == Format::Json {
        history["pod"] = pod;
        return Ok(print(format_args!("{history:#}\n"))?);
    }
    print(format_args!("{}", overview(&pod, &history)))?;
    print_sections(&[
        ("Containers", containers(&pod)),
        ("Conditions", conditions(&pod)),
        ("Start time", rows(&history["timings"], timing)),
        ("Events", event_rows(&serde_json::from_str::<Vec<Event>>(&history["events"].to_string())?)),
    ])
}

pub fn print_sections(sections: &[(&str, Table)]) -> Result<()> {
    for (heading, table) in sections.iter().filter(|(_, table)| !table.is_empty()) {
        print(format_args!("\n{heading}:\n{table}"))?;
    }
    Ok(())
}

/// What is wrong with the object's manifest as it is now, and why an edit of a pod is held back.
pub async fn refusals(object: &Value) -> Result<Vec<String>> {
    let file = text(&object["metadata"]["annotations"][MANIFEST]);
    let own = format!("(pod {})", title(object));
    let all = client::get("/refusals").await?;
    let all = all.as_object().into_iter().flatten().filter(|(origin, _)| *origin == file || origin.ends_with(&own));
    Ok(all.flat_map(|(_, faults)| items(faults)).map(|fault| text(fault).to_owned()).collect())
}

pub fn conditions(object: &Value) -> Table {
    rows(&object["status"]["conditions"], |one| {
        ["type", "status", "reason", "message"].map(|key| text(&one[key]).into())
    })
}

fn overview(pod: &Value, history: &Value) -> Table {
    let metadata = &pod["metadata"];
    let status = &pod["status"];
    let mut table = Table::default();
    let addresses: Vec<_> = items(&status["podIPs"]).iter().map(|address| text(&address["ip"])).collect();
    let owner = items(&metadata["ownerReferences"]).first();
    let policies: Vec<_> = items(&history["networkPolicies"]).iter().map(policy).collect();
    let lines = [
        ("Name:", text(&metadata["name"])),
        ("Namespace:", text(&metadata["namespace"])),
        ("UID:", text(&metadata["uid"])),
        ("Source:", text(&metadata["annotations"][SOURCE])),
        ("File:", text(&metadata["annotations"][MANIFEST])),
        ("Controlled by:", &owner.map(|it| format!("{}/{}", text(&it["kind"]), text(&it["name"]))).unwrap_or_default()),
        ("Labels:", &details::pairs(&metadata["labels"], "=")),
        ("Status:", &summary(pod)),
        ("Message:", text(&status["message"])),
        ("Waiting for:", text(&history["obstacle"])),
        ("Age:", &age(&status["startTime"])),
        ("IP:", &addresses.join(", ")),
        ("Network policies:", &policies.join(", ")),
        ("QoS class:", text(&status["qosClass"])),
    ];
    lines.iter().filter(|(_, value)| !value.is_empty()).for_each(|(label, value)| table.row(&[label, value]));
    items(&history["refusals"]).iter().for_each(|fault| table.row(&["Refused:", text(fault)]));
    table
}

fn policy(policy: &Value) -> String {
    let types: Vec<_> = items(&policy["policyTypes"]).iter().map(text).collect();
    format!("{} ({})", text(&policy["name"]), types.join(" and "))
}

/// Of a pod, or of a workload's template.
pub fn containers(pod: &Value) -> Table {
    let mut table = Table::indented();
    let lists = ["initContainers", "containers", "ephemeralContainers"];
    for container in lists.into_iter().flat_map(|list| items(&pod["spec"][list])) {
        table.row(&[text(&container["name"]), "image", text(&container["image"])]);
        if let Some(own) = client::statuses(&pod["status"]).find(|own| own["name"] == container["name"]) {
            let readiness = if own["ready"] == true { "ready" } else { "not ready" };
            table.row(&[
                "",
                "state",
                &format!("{}; {readiness}; {} restarts", state(&own["state"]), own["restartCount"]),
            ]);
            if own["lastState"]["terminated"].is_object() {
                table.row(&["", "before", &state(&own["lastState"])]);
            }
        }
        details::of_container(pod, container).iter().for_each(|(label, line)| table.row(&["", label, line]));
    }
    table
}

pub fn state(state: &Value) -> String {
    let why = |detail: &Value| {
        [text(&detail["reason"]), text(&detail["message"]).trim()].join(": ").trim_end_matches(": ").to_owned()
    };
    match (&state["running"], &state["terminated"]) {
        (running @ Value::Object(_), _) => format!("running for {}", age(&running["startedAt"])),
        (_, ended @ Value::Object(_)) => format!("exited with {} ({})", ended["exitCode"], why(ended)),
        _ => format!("waiting ({})", why(&state["waiting"])),
    }
}

fn timing(step: &Value) -> [String; 2] {
    [text(&step["step"]).into(), format!("{:9.1} ms", step["seconds"].as_f64().unwrap_or_default() * 1000.0)]
}

pub fn event_rows(events: &[Event]) -> Table {
    let mut table = Table::indented();
    for event in events {
        table.row(&[&events::last_seen(event, " ago"), events::type_of(event), &event.reason, &event.message]);
    }
    table
}

fn rows<const N: usize>(list: &Value, cells: impl Fn(&Value) -> [String; N]) -> Table {
    let mut table = Table::indented();
    items(list).iter().for_each(|item| table.row(&cells(item).each_ref().map(String::as_str)));
    table
}
