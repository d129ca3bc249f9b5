//! The columns that `get` shows of each kind, after its name. They are kubectl's.

use coracle_apps::Kind;
use coracle_apps::spec::key_of;
use serde_json::Value;

use crate::cli::local::client::{items, text};
use crate::cli::local::table::age;
use crate::cli::local::{escaped, pods};

/// The headings of the columns that change as time passes.
pub const TIMES: [&str; 2] = ["AGE", "LAST SCHEDULE"];

type Cells = Vec<(&'static str, String)>;

fn word(value: &Value) -> String {
    if value.is_null() { String::new() } else { value.as_str().map_or_else(|| value.to_string(), str::to_owned) }
}

fn count(value: &Value) -> String {
    value.as_u64().unwrap_or_default().to_string()
}

fn list(values: &Value, show: &dyn Fn(&Value) -> String) -> String {
    items(values).iter().map(show).collect::<Vec<_>>().join(",")
}

pub fn pairs(map: &Value) -> String {
    let pairs = map.as_object().into_iter().flatten().map(|(key, value)| format!("{key}={}", text(value)));
    pairs.collect::<Vec<_>>().join(",")
}

/// A failed rollout, or a LoadBalancer's closed port.
pub fn trouble(object: &Value) -> Option<String> {
    let is_bad =
        |it: &&Value| it["status"] == "False" && ["Progressing", "LoadBalancerPortsOpen"].contains(&text(&it["type"]));
    let condition = items(&object["status"]["conditions"]).iter().find(is_bad)?;
    Some(escaped(&format!("{}: {}", key_of(object)?.argument(), text(&condition["message"]))))
}

pub fn of(kind: Kind, object: &Value, wide: bool) -> Cells {
    let spec = &object["spec"];
    let status = &object["status"];
    let mut cells = usual(kind, object);
    let created = &object["metadata"]["creationTimestamp"];
    cells.push(("AGE", age(if created.is_null() { &status["startTime"] } else { created })));
    let template = if kind == Kind::CronJob { &spec["jobTemplate"]["spec"]["template"] } else { &spec["template"] };
    let containers = |field: &'static str| list(&template["spec"]["containers"], &|container| word(&container[field]));
    match kind {
        _ if !wide => {}
        Kind::Pod => cells.extend([("IP", word(&status["podIP"])), ("NODE", word(&spec["nodeName"]))]),
        Kind::Service => cells.push(("SELECTOR", pairs(&spec["selector"]))),
        Kind::PersistentVolumeClaim => {
            cells.push(("FOLDER", word(&object["metadata"]["annotations"]["coracle.io/folder"])))
        }
        _ if kind.is_workload() => cells.extend([("CONTAINERS", containers("name")), ("IMAGES", containers("image"))]),
        _ => {}
    }
    cells
}

fn usual(kind: Kind, object: &Value) -> Cells {
    let spec = &object["spec"];
    let status = &object["status"];
    let counts = |columns: &[(&'static str, &str)]| -> Cells {
        columns.iter().map(|(heading, field)| (*heading, count(&status[field]))).collect()
    };
    let ready = || vec![("READY", format!("{}/{}", count(&status["readyReplicas"]), count(&spec["replicas"])))];
    let keys = |field: &str| object[field].as_object().map_or(0, |map| map.len());
    match kind {
        Kind::Pod => ["READY", "STATUS", "RESTARTS"].into_iter().zip(pods::state(object)).collect(),
        Kind::Deployment => {
            [ready(), counts(&[("UP-TO-DATE", "updatedReplicas"), ("AVAILABLE", "availableReplicas")])].concat()
        }
        Kind::StatefulSet => ready(),
        Kind::ReplicaSet => [
            vec![("DESIRED", count(&spec["replicas"]))],
            counts(&[("CURRENT", "replicas"), ("READY", "readyReplicas")]),
        ]
        .concat(),
        Kind::DaemonSet => counts(&[
            ("DESIRED", "desiredNumberScheduled"),
            ("CURRENT", "currentNumberScheduled"),
            ("READY", "numberReady"),
            ("UP-TO-DATE", "updatedNumberScheduled"),
            ("AVAILABLE", "numberAvailable"),
        ]),
        Kind::Job => {
            let running = if spec["suspend"] == true { "Suspended" } else { "Running" };
            vec![
                ("STATUS", status["conditions"][0]["type"].as_str().unwrap_or(running).to_owned()),
                (
                    "COMPLETIONS",
                    format!("{}/{}", count(&status["succeeded"]), spec["completions"].as_u64().unwrap_or(1)),
                ),
            ]
        }
        Kind::CronJob => vec![
            ("SCHEDULE", word(&spec["schedule"])),
            ("TIMEZONE", word(&spec["timeZone"])),
            ("SUSPEND", if spec["suspend"] == true { "True" } else { "False" }.to_owned()),
            ("ACTIVE", items(&status["active"]).len().to_string()),
            ("LAST SCHEDULE", age(&status["lastScheduleTime"])),
        ],
        Kind::Service => service(spec, status),
        Kind::Endpoints => {
            let with_ports =
                |subset: &Value, ip: &Value| list(&subset["ports"], &|port| format!("{}:{}", text(ip), port["port"]));
            let each = |subset: &Value| list(&subset["addresses"], &|address| with_ports(subset, &address["ip"]));
            let all = items(&object["subsets"]).iter().map(each).filter(|some| !some.is_empty());
            vec![("ENDPOINTS", all.collect::<Vec<_>>().join(","))]
        }
        Kind::PersistentVolumeClaim => vec![
            ("STATUS", word(&status["phase"])),
            ("VOLUME", word(&spec["volumeName"])),
            ("CAPACITY", word(&status["capacity"]["storage"])),
            ("ACCESS MODES", access_modes(spec)),
            ("STORAGECLASS", word(&spec["storageClassName"])),
        ],
        Kind::PersistentVolume => vec![
            ("CAPACITY", word(&spec["capacity"]["storage"])),
            ("ACCESS MODES", access_modes(spec)),
            ("STATUS", word(&status["phase"])),
            (
                "CLAIM",
                [&spec["claimRef"]["namespace"], &spec["claimRef"]["name"]]
                    .map(text)
                    .join("/")
                    .trim_matches('/')
                    .into(),
            ),
            ("STORAGECLASS", word(&spec["storageClassName"])),
        ],
        Kind::ConfigMap => vec![("DATA", (keys("data") + keys("binaryData")).to_string())],
        Kind::Secret => vec![("TYPE", word(&object["type"])), ("DATA", keys("data").to_string())],
        Kind::Namespace => vec![("STATUS", word(&status["phase"]))],
        Kind::NetworkPolicy => vec![("POD-SELECTOR", pairs(&spec["podSelector"]["matchLabels"]))],
        _ => Vec::new(),
    }
}

fn service(spec: &Value, status: &Value) -> Cells {
    let outside = match text(&spec["type"]) {
        "ExternalName" => word(&spec["externalName"]),
        "LoadBalancer" if status["loadBalancer"]["ingress"].is_null() => "<pending>".to_owned(),
        "LoadBalancer" => list(&status["loadBalancer"]["ingress"], &|ingress| word(&ingress["ip"])),
        _ => list(&spec["externalIPs"], &word),
    };
    let port = |port: &Value| {
        let node_port = port["nodePort"].as_u64().map(|number| format!(":{number}")).unwrap_or_default();
        format!("{}{node_port}/{}", port["port"], text(&port["protocol"]))
    };
    vec![
        ("TYPE", word(&spec["type"])),
        ("CLUSTER-IP", word(&spec["clusterIP"])),
        ("EXTERNAL-IP", outside),
        ("PORT(S)", list(&spec["ports"], &port)),
    ]
}

fn access_modes(spec: &Value) -> String {
    list(&spec["accessModes"], &|mode| {
        text(mode).replace("Many", "X").chars().filter(char::is_ascii_uppercase).collect()
    })
}
