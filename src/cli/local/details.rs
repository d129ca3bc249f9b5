//! What a container's spec says, a line for each thing, for `coracle describe`.

use serde_json::Value;

use super::client::{items, text};

/// Each line with its label.
pub fn of_container(pod: &Value, container: &Value) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    lines.extend(items(&container["ports"]).iter().map(|it| ("port", port(it))));
    lines.extend(items(&container["volumeMounts"]).iter().map(|it| ("mount", mount(pod, it))));
    for label in ["requests", "limits"] {
        lines.push((label, pairs(&container["resources"][label], " ")));
    }
    for (label, field) in [("startup", "startupProbe"), ("readiness", "readinessProbe"), ("liveness", "livenessProbe")]
    {
        lines.extend(container.get(field).filter(|it| it.is_object()).map(|it| (label, probe(it))));
    }
    lines.retain(|(_, line)| !line.is_empty());
    lines
}

/// A map, such as `cpu 100m, memory 64Mi`.
pub fn pairs(map: &Value, between: &str) -> String {
    let pairs = map.as_object().into_iter().flatten().map(|(key, value)| format!("{key}{between}{}", plain(value)));
    pairs.collect::<Vec<_>>().join(", ")
}

/// A number or a text, with no quotes.
fn plain(value: &Value) -> String {
    if value.is_number() { value.to_string() } else { text(value).to_owned() }
}

fn port(port: &Value) -> String {
    let mut line = format!("{}/{}", port["containerPort"], port["protocol"].as_str().unwrap_or("TCP"));
    line.extend(port["name"].as_str().map(|name| format!(" ({name})")));
    line.extend(port["hostPort"].as_u64().filter(|number| *number != 0).map(|number| format!(", host port {number}")));
    line.extend(port["hostIP"].as_str().map(|address| format!(" on {address}")));
    line
}

fn mount(pod: &Value, mount: &Value) -> String {
    let volume = items(&pod["spec"]["volumes"]).iter().find(|volume| volume["name"] == mount["name"]);
    let source = volume.and_then(Value::as_object).and_then(|fields| fields.iter().find(|(key, _)| *key != "name"));
    let source = source.map(|(kind, source)| {
        let keys = ["path", "claimName", "secretName", "name", "reference", "driver", "medium"];
        format!("{kind} {}", keys.iter().find_map(|key| source[key].as_str()).unwrap_or_default())
    });
    let path = text(&mount["mountPath"]);
    let mut line = format!("{path} from {}", text(&mount["name"]));
    line.extend(source.map(|source| format!(" ({})", source.trim_end())));
    line.extend(mount["subPath"].as_str().or(mount["subPathExpr"].as_str()).map(|inner| format!(", subPath {inner}")));
    line.extend((mount["readOnly"] == true).then_some(", read-only"));
    line
}

fn probe(probe: &Value) -> String {
    let place = |action: &Value| {
        let host = action["host"].as_str().map(|host| format!(" of {host}"));
        format!("port {}{}", plain(&action["port"]), host.unwrap_or_default())
    };
    let action = if let Some(get) = probe.get("httpGet") {
        let scheme = get["scheme"].as_str().unwrap_or("HTTP");
        format!("{scheme} GET {} on {}", get["path"].as_str().unwrap_or("/"), place(get))
    } else if let Some(socket) = probe.get("tcpSocket") {
        format!("connect to {}", place(socket))
    } else if let Some(grpc) = probe.get("grpc") {
        format!("gRPC on {} {}", place(grpc), text(&grpc["service"]))
    } else {
        format!("run {}", items(&probe["exec"]["command"]).iter().map(text).collect::<Vec<_>>().join(" "))
    };
    // A workload's template is shown as it was written, with no defaults filled in.
    let [delay, period, timeout, failures] =
        [("initialDelaySeconds", 0), ("periodSeconds", 10), ("timeoutSeconds", 1), ("failureThreshold", 3)]
            .map(|(key, default)| probe[key].as_u64().filter(|number| *number > 0).unwrap_or(default));
    format!("{}; after {delay}s, every {period}s, within {timeout}s; fails at {failures} in a row", action.trim_end())
}
