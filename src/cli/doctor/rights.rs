//! What the built-in network must read of the cluster, asked for as the node asks for it.

use std::time::Duration;

use coracle_cluster::api::Login;
use coracle_cluster::overlay::Node;
use coracle_net::overlay::Backend;
use http::StatusCode;
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::finding::Finding;

const CHECK: &str = "rights";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const NODES: &str = "/api/v1/nodes";
const SERVICE_RANGES: &str = "/apis/networking.k8s.io/v1/servicecidrs";
const FOR_SERVICES: [&str; 2] = ["/api/v1/services", "/apis/discovery.k8s.io/v1/endpointslices"];
const FOR_POLICIES: [&str; 3] = ["/apis/networking.k8s.io/v1/networkpolicies", "/api/v1/pods", "/api/v1/namespaces"];

/// What the node's network does.
#[derive(Clone, Copy)]
pub struct Jobs {
    pub backend: Option<Backend>,
    pub services: bool,
    pub policies: bool,
}

/// The cluster, through the logins that the node's network has. A k3s agent has one for each of its jobs.
pub struct Reader(pub Vec<Login>);

enum Answer {
    Listed(String),
    Forbidden,
    /// The check of the API server says why.
    Unknown,
}

impl Reader {
    async fn get(&self, path: &str) -> Answer {
        for login in &self.0 {
            match tokio::time::timeout(ANSWER_TIMEOUT, super::cluster::route(login).get_once(path)).await {
                Ok(Ok(answer)) if answer.status() == StatusCode::FORBIDDEN => {}
                Ok(Ok(answer)) if answer.status().is_success() => {
                    return Answer::Listed(String::from_utf8_lossy(answer.body()).into());
                }
                _ => return Answer::Unknown,
            }
        }
        if self.0.is_empty() { Answer::Unknown } else { Answer::Forbidden }
    }

    /// A server before 1.33 has none, and gives nobody the right to list them.
    async fn has_service_ranges(&self) -> bool {
        !matches!(self.get("/apis/networking.k8s.io/v1").await, Answer::Listed(kinds) if !kinds.contains("servicecidrs"))
    }

    pub async fn examine(&self, jobs: Jobs) -> Option<Finding> {
        let mut needed = Vec::new();
        needed.extend(jobs.backend.is_some().then_some(NODES));
        needed.extend(FOR_SERVICES.into_iter().filter(|_| jobs.services));
        if jobs.services && self.has_service_ranges().await {
            needed.push(SERVICE_RANGES);
        }
        needed.extend(FOR_POLICIES.into_iter().filter(|_| jobs.policies));
        let mut missing = Vec::new();
        for path in &needed {
            match self.get(&format!("{path}?limit=1")).await {
                Answer::Listed(_) => {}
                Answer::Forbidden => missing.extend(path.rsplit('/').next()),
                Answer::Unknown => {
                    return Some(Finding::warning(
                        CHECK,
                        format!("cannot ask for {path}"),
                        "Mend the way to the API server, or network.kubeconfig.",
                    ));
                }
            }
        }
        if missing.is_empty() {
            return (!needed.is_empty()).then(|| Finding::ok(CHECK, "the node may read all that its network needs"));
        }
        Some(Finding::fault(
            CHECK,
            format!("the node may not list {}, which its network needs", missing.join(", ")),
            "As the cluster's admin, run `coracle join --print-manifest | kubectl apply -f -`.",
        ))
    }

    /// The node of that name, or else the first hundred. Empty if they cannot be read.
    pub async fn nodes(&self, name: Option<&str>) -> Vec<Node> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Node>,
        }
        let query = name.map_or("limit=100".into(), |name| format!("fieldSelector=metadata.name%3D{name}"));
        let Answer::Listed(text) = self.get(&format!("{NODES}?{query}")).await else { return Vec::new() };
        serde_json::from_str(&text).map_or(Vec::new(), |list: List| list.items)
    }

    pub async fn service_ranges(&self) -> Vec<IpNet> {
        let Answer::Listed(text) = self.get(SERVICE_RANGES).await else { return Vec::new() };
        let list: Value = serde_json::from_str(&text).unwrap_or_default();
        let ranges = list["items"].as_array().into_iter().flatten().filter_map(|item| item["spec"]["cidrs"].as_array());
        ranges.flatten().filter_map(|range| range.as_str()?.parse().ok()).collect()
    }
}
