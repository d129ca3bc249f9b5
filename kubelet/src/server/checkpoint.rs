//! `/checkpoint`: has the runtime write an archive of a running container.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use coracle_proto::cri::CheckpointContainerRequest;
use serde_json::json;

use super::reply::{self, Outcome, Query, Refusal};
use super::route::Target;
use super::{Server, pods};
use crate::config::Config;
use crate::pod_table::Entry;
use crate::spec::PodExt;

pub async fn take(server: &Server, config: &Config, target: Target<'_>, query: &Query) -> Outcome {
    let Target { namespace, pod, container, .. } = target;
    let entry = pods::find(&server.pods, target).map_err(|_| Refusal::missing("pod does not exist"))?;
    if !entry.pod.members().iter().any(|member| member.name() == container) {
        return Err(Refusal::missing(format!("container {container} does not exist")));
    }
    let seconds = query.all("timeout").last().map_or(Ok(0), str::parse);
    let seconds = seconds.map_err(|_| Refusal::missing("cannot parse value of timeout parameter"))?;
    let now = jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ");
    let location = config.root_dir.join(format!("checkpoints/checkpoint-{pod}_{namespace}-{container}-{now}.tar"));
    match write(server, &entry, container, &location, seconds, config.runtime_request_timeout).await {
        Ok(()) => reply::json(&json!({"items": [location]})),
        Err(cause) => {
            Err(Refusal::internal(format!("checkpointing of {namespace}/{pod}/{container} failed ({cause:#})")))
        }
    }
}

/// As upstream, the request's `seconds` can only lengthen the `usual` time limit.
async fn write(
    server: &Server,
    entry: &Entry,
    name: &str,
    location: &Path,
    seconds: i64,
    usual: Duration,
) -> Result<()> {
    ensure!(seconds >= 0, "the timeout is negative");
    let container_id = pods::container_id(&server.cri, entry, name).await.map_err(|refusal| anyhow!(refusal.why))?;
    if let Some(folder) = location.parent() {
        let made = tokio::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).await;
        made.with_context(|| format!("cannot create {}", folder.display()))?;
    }
    let limit = usual.max(Duration::from_secs(seconds.unsigned_abs()));
    let location = location.to_string_lossy().into();
    let request = CheckpointContainerRequest { container_id, location, timeout: limit.as_secs().try_into()? };
    let answer = tokio::time::timeout(limit, server.cri.runtime.checkpoint_container(request)).await;
    answer.context("the runtime did not finish in time")?.map(drop).map_err(|fault| anyhow!("{}", fault.message()))
}
