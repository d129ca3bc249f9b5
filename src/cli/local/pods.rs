//! `coracle pods`.

use anyhow::Result;
use serde_json::{Value, json};

use super::client::{Selection, items, text};
use super::table::{Format, Table, age};
use crate::cli::print;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// A table for people, or JSON for programs
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let pods = arguments.selection.pods().await?;
    if arguments.output == Format::Json {
        return Ok(print(format_args!("{:#}\n", json!({"apiVersion": "v1", "kind": "PodList", "items": pods})))?);
    }
    let mut table = Table::with_heading(&["NAMESPACE", "NAME", "READY", "STATUS", "RESTARTS", "AGE", "IP"]);
    for pod in &pods {
        let metadata = &pod["metadata"];
        let status = &pod["status"];
        let [ready, summary, restarts] = state(pod);
        table.row(&[
            text(&metadata["namespace"]),
            text(&metadata["name"]),
            &ready,
            &summary,
            &restarts,
            &age(&status["startTime"]),
            text(&status["podIP"]),
        ]);
    }
    print(format_args!("{table}"))?;
    super::apps::warn_of_refusals().await;
    Ok(())
}

/// The columns READY, STATUS and RESTARTS.
pub fn state(pod: &Value) -> [String; 3] {
    let status = &pod["status"];
    let all = || items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"]));
    let sidecars = items(&pod["spec"]["initContainers"]).iter().filter(|init| init["restartPolicy"] == "Always");
    let lasting: Vec<_> =
        sidecars.chain(items(&pod["spec"]["containers"])).map(|container| &container["name"]).collect();
    let ready = all().filter(|own| own["ready"] == true && lasting.contains(&&own["name"])).count();
    let restarts: u64 = all().filter_map(|own| own["restartCount"].as_u64()).sum();
    [format!("{ready}/{}", lasting.len()), summary(pod), restarts.to_string()]
}

/// One word for the pod's state, as in kubectl's list.
pub fn summary(pod: &Value) -> String {
    let phase = pod["status"]["phase"].as_str().unwrap_or("Pending");
    let status = &pod["status"];
    if !pod["metadata"]["deletionTimestamp"].is_null() && !matches!(phase, "Succeeded" | "Failed") {
        return "Terminating".into();
    }
    if let Some(reason) = status["reason"].as_str() {
        return reason.into();
    }
    let inits = items(&status["initContainerStatuses"]);
    let done = |(own, spec): &(&Value, &Value)| {
        own["state"]["terminated"]["exitCode"] == 0
            || spec["restartPolicy"] == "Always" && (own["started"] == true || phase != "Pending")
    };
    let finished = inits.iter().zip(items(&pod["spec"]["initContainers"])).take_while(done).count();
    if let Some(current) = inits.get(finished) {
        let trouble = reason(current).filter(|reason| *reason != "PodInitializing");
        return trouble.map_or_else(|| format!("Init:{finished}/{}", inits.len()), |reason| format!("Init:{reason}"));
    }
    let trouble = items(&status["containerStatuses"]).iter().filter_map(reason).find(|reason| *reason != "Completed");
    trouble.unwrap_or(if phase == "Succeeded" { "Completed" } else { phase }).into()
}

fn reason(container: &Value) -> Option<&str> {
    ["waiting", "terminated"].iter().find_map(|state| container["state"][state]["reason"].as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_names_what_holds_a_pod_up() {
        let waiting = |reason| json!({"state": {"waiting": {"reason": reason}}});
        let done = json!({"state": {"terminated": {"exitCode": 0, "reason": "Completed"}}});
        let running = json!({"state": {"running": {}}});
        for (phase, inits, mains, want) in [
            ("Pending", json!([done, running]), json!([waiting("PodInitializing")]), "Init:1/2"),
            ("Pending", json!([waiting("ErrImagePull"), waiting("PodInitializing")]), json!([]), "Init:ErrImagePull"),
            ("Running", json!([done, done]), json!([running, waiting("CrashLoopBackOff")]), "CrashLoopBackOff"),
            ("Running", json!([done, done]), json!([done, running]), "Running"),
            ("Succeeded", json!([done, done]), json!([done]), "Completed"),
        ] {
            let status = json!({"phase": phase, "initContainerStatuses": inits, "containerStatuses": mains});
            assert_eq!(summary(&json!({"spec": {"initContainers": [{}, {}]}, "status": status})), want);
        }
    }
}
