//! `coracle describe`, for an object that is no pod.

use anyhow::Result;
use coracle_apps::Kind;
use coracle_base::yaml;
use coracle_kubelet::sources::MANIFEST;
use serde_json::{Value, json};

use super::targets::{Target, Targets};
use super::{columns, events, pods_of};
use crate::cli::local::client::text;
use crate::cli::local::describe::{conditions, containers, event_rows, print_sections, refusals};
use crate::cli::local::{Format, Table, details, pods};
use crate::cli::print;

pub async fn print_object(kind: Kind, mut object: Value, format: Format) -> Result<()> {
    let sizes = take_data(&mut object);
    let mut events = events::recent().await?;
    events.retain(|event| object["metadata"]["uid"] == *event.subject.uid);
    let refusals = refusals(&object).await?;
    if format == Format::Json {
        return Ok(print(format_args!("{:#}\n", json!({"object": object, "events": events, "refusals": refusals})))?);
    }
    let metadata = &object["metadata"];
    let spec = &object["spec"];
    let name = text(&metadata["name"]);
    let namespace = metadata["namespace"].as_str();
    let mut lines = vec![
        ("NAME", name.to_owned()),
        ("NAMESPACE", namespace.unwrap_or_default().to_owned()),
        ("KIND", kind.name().to_owned()),
        ("FILE", text(&metadata["annotations"][MANIFEST]).to_owned()),
        ("REVISION", text(&metadata["annotations"]["deployment.kubernetes.io/revision"]).to_owned()),
        ("LABELS", details::pairs(&metadata["labels"], "=")),
    ];
    lines.extend(columns::of(kind, &object, true));
    lines.retain(|(heading, _)| !["CONTAINERS", "IMAGES", "DATA"].contains(heading));
    if kind == Kind::Service {
        let nearby = Targets { words: Vec::new(), namespace: namespace.map(str::to_owned), selector: None };
        for endpoints in nearby.list(&Target { kind: Kind::Endpoints, name: Some(name.into()) }, false).await? {
            let (heading, ready) = columns::of(Kind::Endpoints, &endpoints, false).swap_remove(0);
            lines.push((heading, if ready.is_empty() { "<none>".into() } else { ready }));
        }
    }
    lines.extend(refusals.into_iter().map(|fault| ("REFUSED", fault)));
    let mut overview = Table::default();
    for (heading, value) in lines.iter().filter(|(_, value)| !value.is_empty()) {
        overview.row(&[&format!("{}{}:", &heading[..1], heading[1..].to_lowercase().replace("ip", "IP")), value]);
    }
    print(format_args!("{overview}"))?;

    let mut own_pods = Table::indented();
    for pod in pods_of(&format!("{}/{name}", kind.name()), namespace).await.ok().flatten().unwrap_or_default() {
        let [ready, state, restarts] = pods::state(&pod);
        own_pods.row(&[text(&pod["metadata"]["name"]), &ready, &state, &format!("{restarts} restarts")]);
    }
    let mut rest = Table::indented();
    if !kind.is_workload() && kind != Kind::Service && spec.is_object() {
        yaml::to_text(spec).lines().for_each(|line| rest.row(&[line]));
    }
    let template = if kind == Kind::CronJob { &spec["jobTemplate"]["spec"]["template"] } else { &spec["template"] };
    print_sections(&[
        ("Containers", containers(template)),
        ("Pods", own_pods),
        ("Data", sizes),
        ("Spec", rest),
        ("Conditions", conditions(&object)),
        ("Events", event_rows(&events)),
    ])
}

/// Leaves a row for each key of a ConfigMap or a Secret. The values are for `get -o yaml` to show.
fn take_data(object: &mut Value) -> Table {
    let mut table = Table::indented();
    let is_secret = object["kind"] == "Secret";
    for (field, is_encoded) in [("data", is_secret), ("binaryData", true)] {
        let data = object.as_object_mut().and_then(|fields| fields.remove(field)).unwrap_or_default();
        for (key, value) in data.as_object().into_iter().flatten() {
            let digits = || text(value).bytes().filter(|byte| *byte != b'=' && !byte.is_ascii_whitespace()).count();
            table.row(&[key, &format!("{} bytes", if is_encoded { digits() * 3 / 4 } else { text(value).len() })]);
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_a_secret_only_the_keys_and_sizes_show() {
        let mut secret = json!({"kind": "Secret", "data": {"word": "c2VjcmV0IQ=="}});
        assert_eq!(take_data(&mut secret).to_string(), "  word  7 bytes\n");
        assert_eq!(secret, json!({"kind": "Secret"}));
    }
}
