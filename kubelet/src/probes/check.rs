//! One try of one probe.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use coracle_proto::health::{Health, HealthCheckRequest, ServingStatus};
use coracle_proto::{Code, cri, grpc};
use k8s_openapi::api::core::v1::{EnvVar, ExecAction, GRPCAction, HTTPGetAction, Probe, TCPSocketAction};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use tokio::time::timeout;

use super::Target;
use super::http::Get;
use crate::downward;
use crate::spec::seconds;

const OUTPUT_LIMIT: usize = 10 << 10;

#[derive(Debug, PartialEq)]
pub enum ProbeResult {
    Passed,
    /// It passed, but the user should know this.
    Warning(String),
    Failed(String),
}

/// An error is the prober's own, and says nothing of the container.
pub async fn check(target: &Target, probe: &Probe) -> Result<ProbeResult> {
    let limit = seconds(probe.timeout_seconds.unwrap_or(1).max(1));
    match probe {
        Probe { exec: Some(action), .. } => exec(target, action, limit).await,
        Probe { http_get: Some(action), .. } => Box::pin(http(target, action, limit)).await,
        Probe { tcp_socket: Some(action), .. } => Box::pin(tcp(target, action, limit)).await,
        Probe { grpc: Some(action), .. } => Box::pin(health(target, action, limit)).await,
        _ => bail!("the probe has no handler"),
    }
}

/// `$(NAME)` stands for the value in the spec, which is empty for a variable with `valueFrom`.
fn command(env: &[EnvVar], action: &ExecAction) -> Result<Vec<String>> {
    let literal = |name: &str| {
        let variable = env.iter().rfind(|variable| variable.name == name)?;
        Some(variable.value.as_deref().unwrap_or_default())
    };
    let mut expander = downward::Expander::new("the command");
    action.command.iter().flatten().map(|word| expander.expand(word, literal)).collect()
}

async fn exec(target: &Target, action: &ExecAction, limit: Duration) -> Result<ProbeResult> {
    let cmd = command(&target.env, action)?;
    let request = cri::ExecSyncRequest {
        container_id: target.id.to_string(),
        cmd: cmd.clone(),
        timeout: limit.as_secs().cast_signed(),
    };
    match target.runtime.exec_sync(request).await {
        Ok(done) if done.exit_code == 0 => Ok(ProbeResult::Passed),
        Ok(done) => {
            let output: Vec<u8> = done.stdout.into_iter().chain(done.stderr).take(OUTPUT_LIMIT).collect();
            Ok(ProbeResult::Failed(String::from_utf8_lossy(&output).into_owned()))
        }
        Err(error) if error.code() == Code::DeadlineExceeded => {
            Ok(ProbeResult::Failed(format!("command timed out: {:?} timed out after {limit:?}", cmd.join(" "))))
        }
        Err(error) => Err(anyhow!("{}", error.message())),
    }
}

async fn http(target: &Target, action: &HTTPGetAction, limit: Duration) -> Result<ProbeResult> {
    let get = Get::new(target, action, "kube-probe/1.34")?;
    Ok(match timeout(limit, get.send()).await {
        Ok(Ok((200..300, _))) => ProbeResult::Passed,
        Ok(Ok((300..400, body))) => ProbeResult::Warning(format!("Probe terminated redirects, Response body: {body}")),
        Ok(Ok((status, _))) => ProbeResult::Failed(format!("HTTP probe failed with statuscode: {status}")),
        Ok(Err(error)) => ProbeResult::Failed(error.to_string()),
        Err(_) => ProbeResult::Failed(format!("Get {:?}: context deadline exceeded", get.url().to_string())),
    })
}

async fn tcp(target: &Target, action: &TCPSocketAction, limit: Duration) -> Result<ProbeResult> {
    let host = target.host(&action.host)?;
    let port = target.port(&action.port)?;
    Ok(match timeout(limit, tokio::net::TcpStream::connect((host, port))).await {
        Ok(Ok(_)) => ProbeResult::Passed,
        Ok(Err(error)) => ProbeResult::Failed(format!("dial tcp {host}:{port}: {error}")),
        Err(_) => ProbeResult::Failed(format!("dial tcp {host}:{port}: i/o timeout")),
    })
}

async fn health(target: &Target, action: &GRPCAction, limit: Duration) -> Result<ProbeResult> {
    let address = SocketAddr::new(target.host(&None)?.parse()?, target.port(&IntOrString::Int(action.port))?);
    let request = HealthCheckRequest { service: action.service.clone().unwrap_or_default() };
    Ok(match timeout(limit, grpc::Client::tcp(address)?.check(request)).await {
        Ok(Ok(answer)) if answer.status() == ServingStatus::Serving => ProbeResult::Passed,
        Ok(Ok(answer)) => ProbeResult::Failed(format!("service unhealthy (responded with {:?})", answer.status())),
        Ok(Err(error)) => {
            ProbeResult::Failed(format!("error: health rpc probe of {address} failed: {}", error.message()))
        }
        Err(_) => ProbeResult::Failed(format!("timeout: health rpc did not complete within {limit:?}")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::{PodExt, pod};

    #[test]
    fn a_declared_variable_with_no_value_expands_to_nothing() {
        let pod = pod("containers: [{name: a, env: [{name: SET, value: one}, {name: EMPTY}]}]");
        let action = ExecAction { command: Some(vec!["$(SET),$(EMPTY),$(UNKNOWN)".into()]) };
        assert_eq!(command(pod.spec().containers[0].env.as_ref().unwrap(), &action).unwrap(), ["one,,$(UNKNOWN)"]);
    }
}
