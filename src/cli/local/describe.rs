//! `coracle describe`.

use anyhow::Result;
use coracle_kubelet::spec::SOURCE;
use serde_json::Value;

use super::client::{self, Matching, PodName, items, text, title};
use super::pods::summary;
use super::table::{Format, Table, age};
use crate::cli::print;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pod: PodName,
    /// A table for people, or JSON for programs
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let pod = arguments.pod.find(Matching::Start).await?;
    let mut history = client::get(&format!("/history/{}", title(&pod))).await?;
    if arguments.output == Format::Json {
        history["pod"] = pod;
        return Ok(print(format_args!("{history:#}\n"))?);
    }
    print(format_args!("{}", overview(&pod, &history)))?;
    let sections = [
        ("Containers", containers(&pod["status"])),
        (
            "Conditions",
            rows(&pod["status"]["conditions"], |one| {
                ["type", "status", "reason", "message"].map(|key| text(&one[key]).into())
            }),
        ),
        ("Start time", rows(&history["timings"], timing)),
        ("Events", rows(&history["events"], event)),
    ];
    for (heading, table) in sections.iter().filter(|(_, table)| !table.is_empty()) {
        print(format_args!("\n{heading}:\n{table}"))?;
    }
    Ok(())
}

fn overview(pod: &Value, history: &Value) -> Table {
    let metadata = &pod["metadata"];
    let status = &pod["status"];
    let mut table = Table::default();
    let addresses: Vec<_> = items(&status["podIPs"]).iter().map(|address| text(&address["ip"])).collect();
    let lines = [
        ("Name:", text(&metadata["name"])),
        ("Namespace:", text(&metadata["namespace"])),
        ("UID:", text(&metadata["uid"])),
        ("Source:", text(&metadata["annotations"][SOURCE])),
        ("Status:", &summary(pod)),
        ("Message:", text(&status["message"])),
        ("Waiting for:", text(&history["obstacle"])),
        ("Age:", &age(&status["startTime"])),
        ("IP:", &addresses.join(", ")),
        ("QoS class:", text(&status["qosClass"])),
    ];
    lines.iter().filter(|(_, value)| !value.is_empty()).for_each(|(label, value)| table.row(&[label, value]));
    table
}

fn containers(status: &Value) -> Table {
    let mut table = Table::indented();
    for own in client::statuses(status) {
        let readiness = if own["ready"] == true { "ready" } else { "not ready" };
        table.row(&[text(&own["name"]), "image", text(&own["image"])]);
        table.row(&["", "state", &format!("{}; {readiness}; {} restarts", state(&own["state"]), own["restartCount"])]);
        if own["lastState"]["terminated"].is_object() {
            table.row(&["", "before", &state(&own["lastState"])]);
        }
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

fn event(event: &Value) -> [String; 4] {
    [
        format!("{} ago", age(&event["at"])),
        text(&event["kind"]).into(),
        text(&event["reason"]).into(),
        text(&event["message"]).into(),
    ]
}

fn rows<const N: usize>(list: &Value, cells: impl Fn(&Value) -> [String; N]) -> Table {
    let mut table = Table::indented();
    items(list).iter().for_each(|item| table.row(&cells(item).each_ref().map(String::as_str)));
    table
}
