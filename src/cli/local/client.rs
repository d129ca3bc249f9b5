//! Requests to the node's socket, and finding the pod that a user means.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use coracle_apps::spec::{labels_of, parse_selector};
use coracle_base::task;
use coracle_kubelet::server::LOCAL_SOCKET;
use coracle_kubelet::spec::SOURCE;
use http::header::HOST;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::UnixStream;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct PodName {
    /// A pod's name, or KIND/NAME for a pod of that workload or Service. Commands that only read also take a start of it that no other pod shares
    pub pod: String,
    /// Look only in this namespace
    #[arg(short, long)]
    pub namespace: Option<String>,
}

#[derive(clap::Args)]
pub struct ContainerName {
    #[command(flatten)]
    pub pod: PodName,
    /// The container, if not the pod's first
    #[arg(short, long)]
    pub container: Option<String>,
}

/// For a command that lists the pods of every namespace unless it is told otherwise.
#[derive(clap::Args)]
pub struct Selection {
    /// Only this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// Every namespace, which is the default
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only the pods with these labels, such as app=front
    #[arg(short = 'l', long)]
    selector: Option<String>,
}

impl Selection {
    pub async fn pods(&self) -> Result<Vec<Value>> {
        selected_pods(self.namespace.as_deref().filter(|_| !self.all_namespaces), self.selector.as_deref()).await
    }
}

pub async fn send(request: http::request::Builder) -> Result<http::Response<Incoming>> {
    send_with(request, String::new()).await
}

pub async fn send_with(request: http::request::Builder, body: String) -> Result<http::Response<Incoming>> {
    let socket = UnixStream::connect(LOCAL_SOCKET).await.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("only root may ask the node ({LOCAL_SOCKET})"),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            anyhow!("no node is running: nothing listens on {LOCAL_SOCKET}")
        }
        _ => anyhow!("{LOCAL_SOCKET}: {error}"),
    })?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    task::spawn(connection.with_upgrades());
    let answer = sender.send_request(request.header(HOST, "localhost").body(body)?);
    let answer = tokio::time::timeout(ANSWER_TIMEOUT, answer).await.context("the node does not answer")??;
    if answer.status().as_u16() >= 400 {
        bail!("{}", String::from_utf8_lossy(&answer.into_body().collect().await?.to_bytes()).trim());
    }
    Ok(answer)
}

pub async fn get(path: &str) -> Result<Value> {
    let body = send(http::Request::get(path)).await?.into_body().collect().await?;
    serde_json::from_slice(&body.to_bytes()).with_context(|| format!("the node's answer to {path}"))
}

/// In the order of namespace and name.
pub async fn pods(namespace: Option<&str>) -> Result<Vec<Value>> {
    let Value::Array(mut pods) = get("/pods").await?["items"].take() else {
        bail!("the node's list of pods is malformed")
    };
    pods.retain(|pod| namespace.is_none_or(|namespace| pod["metadata"]["namespace"] == namespace));
    pods.sort_by_cached_key(title);
    Ok(pods)
}

/// Those of them that have the labels of a `selector`, such as `app=web`.
pub async fn selected_pods(namespace: Option<&str>, selector: Option<&str>) -> Result<Vec<Value>> {
    let selector = parse_selector(selector.unwrap_or_default())?;
    let mut pods = pods(namespace).await?;
    pods.retain(|pod| selector.matches(&labels_of(&pod["metadata"]["labels"])));
    Ok(pods)
}

/// `namespace/name`, which is also the pod's part of a path.
pub fn title(pod: &Value) -> String {
    format!("{}/{}", text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Matching {
    /// For a command that acts: it must not reach `webhook` because `web` is gone.
    WholeName,
    Start,
}

impl PodName {
    pub async fn find(&self, matching: Matching) -> Result<Value> {
        if let Some(mut pods) = super::apps::pods_of(&self.pod, self.namespace.as_deref()).await? {
            return Ok(pods.swap_remove(0));
        }
        self.choose(pods(self.namespace.as_deref()).await?, matching)
    }

    fn choose(&self, mut pods: Vec<Value>, matching: Matching) -> Result<Value> {
        let name = self.pod.split_once('/').map_or(&*self.pod, |(_, name)| name);
        // A pod from a manifest has the node's name after its own.
        let closeness = |pod: &Value| {
            let rest = text(&pod["metadata"]["name"]).strip_prefix(name)?;
            let from_manifest = pod["metadata"]["annotations"][SOURCE].as_str().is_some_and(|source| source != "api");
            let as_written = from_manifest && rest.strip_prefix('-') == Some(text(&pod["spec"]["nodeName"]));
            (rest.is_empty() || as_written || matching == Matching::Start).then_some((rest.is_empty(), as_written))
        };
        let closest =
            pods.iter().filter_map(closeness).max().with_context(|| format!("this node has no pod {:?}", self.pod))?;
        pods.retain(|pod| closeness(pod) == Some(closest));
        let titles: Vec<_> = pods.iter().map(title).collect();
        ensure!(
            titles.len() == 1,
            "{:?} could be any of {}; give more of the name, or --namespace",
            self.pod,
            titles.join(", ")
        );
        Ok(pods.remove(0))
    }
}

/// Those of all the containers in a pod's `status`.
pub fn statuses(status: &Value) -> impl Iterator<Item = &Value> {
    let lists = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];
    lists.into_iter().flat_map(|list| items(&status[list]))
}

impl ContainerName {
    /// The container's `namespace/pod/container`, and its status.
    pub async fn find(&self, matching: Matching) -> Result<(String, Value)> {
        Self::within(&self.pod.find(matching).await?, self.container.as_deref())
    }

    /// The same, for the container of this name or else the usual one.
    pub fn within(pod: &Value, container: Option<&str>) -> Result<(String, Value)> {
        let lists = ["containers", "initContainers", "ephemeralContainers"];
        let names: Vec<_> =
            lists.iter().flat_map(|list| items(&pod["spec"][list])).map(|one| text(&one["name"])).collect();
        let usual = pod["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"].as_str();
        let name =
            container.or(usual.filter(|name| names.contains(name))).or(names.first().copied()).unwrap_or_default();
        ensure!(names.contains(&name), "pod {} has no container {name:?}, only {}", title(pod), names.join(", "));
        let status = statuses(&pod["status"]).find(|status| status["name"] == name);
        Ok((format!("{}/{name}", title(pod)), status.cloned().unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_command_that_acts_takes_a_whole_name() {
        let pod = |name, source| json!({"metadata": {"name": name, "annotations": {SOURCE: source}}, "spec": {"nodeName": "box"}});
        let found = |name: &str, matching| {
            let pods = vec![pod("webhook-box", "file"), pod("db-box", "api")];
            let chosen = PodName { pod: name.into(), namespace: None }.choose(pods, matching);
            chosen.ok().map(|pod| text(&pod["metadata"]["name"]).to_owned())
        };
        assert_eq!((found("web", Matching::WholeName), found("db", Matching::WholeName)), (None, None));
        for (name, matching) in
            [("webhook", Matching::WholeName), ("webhook-box", Matching::WholeName), ("web", Matching::Start)]
        {
            assert_eq!(found(name, matching).as_deref(), Some("webhook-box"));
        }
    }
}
