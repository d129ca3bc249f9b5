//! `/containerLogs`, which is what `kubectl logs` reads.

use std::path::PathBuf;

use coracle_proto::cri;
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus};

use super::reply::{self, Outcome, Query, Refusal};
use super::route::Target;
use super::{Server, pods};
use crate::logs::{self, Options, Stream};
use crate::pod::folders;
use crate::spec::{PodExt, StatusExt};

/// One run of a container.
#[derive(Debug, PartialEq)]
struct Run<'a> {
    /// As the pod's status has it, after the runtime's name.
    id: &'a str,
    number: i32,
}

pub async fn serve(server: &Server, target: Target<'_>, query: &Query) -> Outcome {
    let options = options(query, Timestamp::now())?;
    let entry = pods::find(&server.pods, target)?;
    let Target { pod, container, .. } = target;
    if !entry.pod.members().iter().any(|member| member.name() == container) {
        return Err(Refusal::missing(format!("container {container:?} not found in pod {pod:?}")));
    }
    let subject = format!("container {container:?} in pod {pod:?}");
    let status = entry.status.containers().find(|status| status.name == container);
    let status = status.ok_or_else(|| Refusal::bad(format!("{subject} is not available")))?;
    let run = choose(status, query.flag("previous"), &subject).map_err(Refusal::bad)?;

    let container_id = run.id.split_once("://").map_or(run.id, |(_, id)| id).to_owned();
    let asked = cri::ContainerStatusRequest { container_id: container_id.clone(), verbose: false };
    let path = match server.cri.runtime.container_status(asked).await.ok().and_then(|answer| answer.status) {
        Some(known) => PathBuf::from(known.log_path),
        // A log outlives the runtime's record of its container, as after a reboot.
        None => {
            let folder = folders::logs(&server.config.borrow(), &entry.pod);
            folder.join(container).join(format!("{}.log", run.number))
        }
    };
    let follow = query
        .flag("follow")
        .then(|| logs::Writer { runtime: server.cri.runtime.clone(), container_id: container_id.into() });
    let output = logs::read(&path, options, follow).await;
    let output =
        output.map_err(|error| Refusal::bad(format!("unable to retrieve container logs for {}: {error}", run.id)))?;
    Ok(reply::streamed(reply::TEXT, output))
}

fn choose<'a>(status: &'a ContainerStatus, previous: bool, subject: &str) -> Result<Run<'a>, String> {
    let ended = |state: &'a Option<ContainerState>| state.as_ref()?.terminated.as_ref()?.container_id.as_deref();
    let waiting = status.state.as_ref().and_then(|state| state.waiting.as_ref());
    // While a container waits for its restart, its count still belongs to the run that has ended.
    let last =
        ended(&status.last_state).map(|id| Run { id, number: status.restart_count - i32::from(waiting.is_none()) });
    if previous {
        return last.ok_or_else(|| format!("previous terminated {subject} not found"));
    }
    let own = ended(&status.state).or(status.container_id.as_deref()).filter(|id| waiting.is_none() && !id.is_empty());
    own.map(|id| Run { id, number: status.restart_count }).or(last).ok_or_else(|| {
        match waiting.map(|waiting| waiting.reason.as_deref().unwrap_or_default()) {
            Some("ErrImagePull") => format!("{subject} is waiting to start: image can't be pulled"),
            Some("ImagePullBackOff") => format!("{subject} is waiting to start: trying and failing to pull image"),
            Some(reason) => format!("{subject} is waiting to start: {reason}"),
            None => format!("{subject} is terminated"),
        }
    })
}

fn options(query: &Query, now: Timestamp) -> Result<Options, Refusal> {
    let invalid = |why: String| Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, why);
    let number = |name: &'static str, least: i64| match query.get(name).map(str::parse::<i64>) {
        None => Ok(None),
        Some(Ok(value)) if value >= least => Ok(Some(value)),
        Some(Ok(_)) => Err(invalid(format!("{name} must be at least {least}"))),
        Some(Err(_)) => Err(Refusal::bad(format!("{name} must be a whole number"))),
    };
    let since = match (number("sinceSeconds", 1)?, query.get("sinceTime")) {
        (Some(_), Some(_)) => return Err(invalid("at most one of sinceTime and sinceSeconds may be given".into())),
        (Some(seconds), None) => now.checked_sub(SignedDuration::from_secs(seconds)).ok(),
        (None, Some(time)) => Some(time.parse().map_err(|_| Refusal::bad("sinceTime must be an RFC 3339 time"))?),
        (None, None) => None,
    };
    let stream = match query.get("stream") {
        None | Some("All") => None,
        Some("Stdout") => Some(Stream::Stdout),
        Some("Stderr") => Some(Stream::Stderr),
        Some(_) => return Err(invalid("stream must be All, Stdout or Stderr".into())),
    };
    let old_tail = query.get("tail").is_some_and(|tail| tail != "all");
    Ok(Options {
        timestamps: query.flag("timestamps"),
        tail_lines: number(if old_tail { "tail" } else { "tailLines" }, 0)?.map(i64::unsigned_abs),
        limit_bytes: number("limitBytes", 1)?.map(i64::unsigned_abs),
        since,
        stream,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_run_to_show_follows_from_the_state() {
        let status = |state| -> ContainerStatus {
            let last = json!({"terminated": {"containerID": "old", "exitCode": 1}});
            serde_json::from_value(json!({"containerID": "new", "restartCount": 3, "state": state, "lastState": last}))
                .unwrap()
        };
        let running = status(json!({"running": {}}));
        assert_eq!(choose(&running, false, "it"), Ok(Run { id: "new", number: 3 }));
        assert_eq!(choose(&running, true, "it"), Ok(Run { id: "old", number: 2 }));
        let mut waiting = status(json!({"waiting": {"reason": "CrashLoopBackOff"}}));
        assert_eq!(choose(&waiting, false, "it"), Ok(Run { id: "old", number: 3 }));
        waiting.last_state = None;
        assert_eq!(choose(&waiting, false, "it").unwrap_err(), "it is waiting to start: CrashLoopBackOff");
        assert_eq!(choose(&waiting, true, "it").unwrap_err(), "previous terminated it not found");
    }

    #[test]
    fn options_out_of_range_are_refused_by_name() {
        for query in ["tailLines=-1", "tailLines=x", "limitBytes=0", "sinceSeconds=0", "sinceTime=noon", "stream=both"]
        {
            let refusal = options(&Query::parse(query.as_bytes()), Timestamp::UNIX_EPOCH).unwrap_err();
            assert!(
                refusal.status.is_client_error() && query.starts_with(refusal.why.split(' ').next().unwrap()),
                "{query}"
            );
        }
    }
}
