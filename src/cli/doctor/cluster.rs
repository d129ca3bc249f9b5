//! The API server, asked as the node asks it.

use std::path::PathBuf;
use std::time::Duration;

use coracle_cluster::api::{Login, Route};
use coracle_cluster::join;
use coracle_cluster::k3s::Certificate;
use coracle_kubelet::config::Config;
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::clock;
use super::finding::Finding;
use crate::settings::Settings;

const CHECK: &str = "API server";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// Certificates are backdated by five minutes, and tokens by one.
const MOST_SKEW: SignedDuration = SignedDuration::from_mins(1);
const JOIN: &str = "Join the cluster with `kubeadm join`, and a new token from `kubeadm token create`.";

pub async fn examine(config: &Config) -> Vec<Finding> {
    let Some(own) = &config.kubeconfig else { return vec![Finding::ok(CHECK, "a standalone node needs none")] };
    let Some(kubeconfig) = [Some(own), config.bootstrap_kubeconfig.as_ref()].into_iter().flatten().find(|f| f.exists())
    else {
        return vec![Finding::fault(CHECK, format!("there is no kubeconfig {}", own.display()), JOIN)];
    };
    let joined = kubeconfig == own;
    let certificate = renewed_certificate(config).filter(|_| joined);
    let login = Login { kubeconfig: kubeconfig.clone(), certificate };
    if let Err(cause) = login.read().await {
        return vec![Finding::fault(CHECK, format!("{cause:#}"), JOIN)];
    }
    let path = if joined { format!("/api/v1/nodes/{}", config.node_name) } else { "/version".to_owned() };
    let answer = tokio::time::timeout(ANSWER_TIMEOUT, route(&login).get_once(&path)).await;
    match answer.unwrap_or_else(|_| Err(anyhow::anyhow!("no answer within {ANSWER_TIMEOUT:?}"))) {
        Ok(answer) => {
            let date = answer.headers().get(http::header::DATE).and_then(|date| date.to_str().ok());
            let node = serde_json::from_slice(answer.body()).unwrap_or_default();
            let standing = standing(&config.node_name, joined, answer.status(), &node);
            [standing].into_iter().chain(date.and_then(|date| skew(date, Timestamp::now()))).collect()
        }
        Err(cause) => {
            let mend = format!(
                "Check the server and the certificate authority in {}, this host's route, firewall and \
                 HTTPS_PROXY, and its clock.",
                kubeconfig.display()
            );
            vec![Finding::fault(CHECK, format!("{cause:#}"), mend)]
        }
    }
}

/// A node that `coracle join` has made fails over to the cluster's other servers.
pub fn route(login: &Login) -> Route {
    match join::Membership::load().filter(|_| login.kubeconfig == join::files().kubeconfig()) {
        Some(membership) => membership.route_as(login.clone()),
        None => login.clone().into(),
    }
}

fn renewed_certificate(config: &Config) -> Option<PathBuf> {
    Some(config.cert_dir.join("kubelet-client-current.pem")).filter(|file| config.rotate_certificates && file.exists())
}

/// The logins with which the built-in network reads the cluster.
pub fn network_logins(config: &Config, settings: &Settings) -> Vec<Login> {
    if let Some(kubeconfig) = settings.network.kubeconfig.clone() {
        return vec![Login { kubeconfig, certificate: None }];
    }
    let Some(kubeconfig) = config.kubeconfig.clone() else { return Vec::new() };
    let of_k3s = [Certificate::Proxy, Certificate::Controller].map(|job| join::files().certificate(job));
    let certificates =
        [renewed_certificate(config)].into_iter().chain(of_k3s.into_iter().filter(|it| it.exists()).map(Some));
    certificates.map(|certificate| Login { kubeconfig: kubeconfig.clone(), certificate }).collect()
}

fn standing(name: &str, joined: bool, status: StatusCode, node: &Value) -> Finding {
    let conditions = node["status"]["conditions"].as_array();
    let ready = conditions.and_then(|all| all.iter().find(|one| one["type"] == "Ready")).unwrap_or(&Value::Null);
    let [message, refusal] = [ready, node].map(|part| part["message"].as_str().unwrap_or_default());
    let start = "Start the node, and read its log: `journalctl -u coracle`.";
    match status {
        StatusCode::UNAUTHORIZED => Finding::fault(CHECK, "it refuses the credentials, which may have expired", JOIN),
        StatusCode::FORBIDDEN => Finding::fault(
            CHECK,
            refusal,
            "The node's name must be the one in its certificate: set --hostname-override, or join again.",
        ),
        StatusCode::NOT_FOUND => Finding::warning(CHECK, format!("it answers, but has no node {name}"), start),
        _ if !status.is_success() => {
            Finding::fault(CHECK, format!("it answers {status}: {refusal}"), "See the control plane's logs.")
        }
        _ if !joined => Finding::warning(
            CHECK,
            "it answers, but the node has no certificate yet",
            "Start the node, and approve its request if `kubectl get csr` shows it as pending.",
        ),
        _ if ready["status"] == "True" => Finding::ok(CHECK, format!("it answers, and node {name} is Ready")),
        _ => Finding::warning(CHECK, format!("it answers, but node {name} is not Ready: {message}"), start),
    }
}

/// `date` is the answer's Date header.
fn skew(date: &str, now: Timestamp) -> Option<Finding> {
    let ahead = now.duration_since(jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date).ok()?);
    let way = if ahead.is_positive() { "ahead of" } else { "behind" };
    let detail = format!("it is {} s {way} the API server's", ahead.as_secs().abs());
    (ahead.abs() > MOST_SKEW).then(|| Finding::warning(clock::CHECK, detail, clock::MEND))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clock_far_from_the_servers_is_named() {
        let found = ["11:58:00", "11:59:30", "12:00:30", "12:02:00"]
            .map(|time| skew("Mon, 01 Jun 2026 12:00:00 GMT", format!("2026-06-01T{time}Z").parse().unwrap()));
        assert_eq!(found.map(|finding| finding.is_some()), [true, false, false, true]);
    }
}
