//! The Konnectivity agent: it keeps a tunnel to each of the servers behind one address.

mod packet;
mod session;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http::{HeaderMap, HeaderValue};
use tokio::task::JoinSet;
use tracing::info;

use self::session::Session;
use super::{Allowed, CONNECT_TIMEOUT, Destinations, Outage};
use crate::api::{Address, Backoff, Route};
use crate::identity::NodeNames;

/// A server's word on how many servers there are is believed up to this number.
const MOST_SERVERS: usize = 32;
/// Between the connections that look for a further server.
const SEARCH_EVERY: Duration = Duration::from_secs(1);

pub struct Agent {
    pub server: Address,
    /// Gives the certificate authority and the client certificate, afresh for each connection.
    pub route: Route,
    /// For a server that knows its agents by a ServiceAccount's token.
    pub token_file: Option<PathBuf>,
    pub destinations: Destinations,
}

impl Agent {
    pub async fn run(self) {
        let mut names = self.destinations.names.clone();
        let announced = |names: &NodeNames| identifiers(names, &self.destinations.allowed);
        // A node that has registered has its client certificate.
        while let Ok(node) = names.wait_for(|names| names.registered).await.map(|names| names.clone()) {
            let own = announced(&node);
            // A server learns an agent's addresses only when it connects.
            tokio::select! {
                _ = self.keep_tunnels(&node.name, &own) => {}
                _ = names.wait_for(|names| announced(names) != own) => {}
            }
        }
    }

    async fn keep_tunnels(&self, name: &str, identifiers: &str) -> Infallible {
        let mut connected = BTreeSet::new();
        let mut sessions = JoinSet::new();
        let mut wanted = 1;
        let mut backoff = Backoff::default();
        let mut outage = Outage::default();
        loop {
            let ended = match connected.len() < wanted {
                true => sessions.try_join_next(),
                false => sessions.join_next().await,
            };
            if let Some(Ok((server_id, Err(cause)))) = ended {
                connected.remove::<String>(&server_id);
                outage.note(&self.server, &cause);
                backoff.wait().await;
                continue;
            }
            let opened = tokio::time::timeout(CONNECT_TIMEOUT, Box::pin(self.open(name, identifiers))).await;
            match opened.unwrap_or_else(|_| Err(anyhow!("connecting timed out"))) {
                Ok(session) => {
                    wanted = session.server_count.clamp(1, MOST_SERVERS);
                    if connected.insert(session.server_id.clone()) {
                        info!(server = session.server_id, "the Konnectivity tunnel to {} is up", self.server);
                        outage.end();
                        sessions.spawn(async move { (session.server_id.clone(), session.serve().await) });
                        continue;
                    }
                    drop(session);
                    tokio::time::sleep(SEARCH_EVERY).await;
                }
                Err(cause) => outage.note(&self.server, &cause),
            }
            backoff.wait().await;
        }
    }

    async fn open(&self, name: &str, identifiers: &str) -> Result<Session> {
        let mut metadata = HeaderMap::new();
        metadata.insert("agentid", name.parse()?);
        metadata.insert("agentidentifiers", identifiers.parse()?);
        if let Some(file) = &self.token_file {
            let token = tokio::fs::read_to_string(file).await.with_context(|| file.display().to_string())?;
            let token = token.trim_start_matches('\u{feff}').trim();
            let mut bearer = HeaderValue::try_from(format!("Bearer {token}"))?;
            bearer.set_sensitive(true);
            metadata.insert(http::header::AUTHORIZATION, bearer);
        }
        Session::open(&self.route, &self.server, metadata, self.destinations.clone()).await
    }
}

/// The destinations for which a server with the strategy `destHost` is to choose this agent. It knows no ranges.
fn identifiers(node: &NodeNames, allowed: &[Allowed]) -> String {
    let single =
        allowed.iter().map(|allowed| allowed.range).filter(|range| range.prefix_len() == range.max_prefix_len());
    let mut hosts = node.host_names.clone();
    hosts.insert(node.name.clone());
    hosts.extend(single.map(|range| range.addr().to_string()));
    let mut query = form_urlencoded::Serializer::new(String::new());
    for host in hosts {
        let kind = host.parse().map_or("host", |ip: IpAddr| if ip.is_ipv4() { "ipv4" } else { "ipv6" });
        query.append_pair(kind, &host);
    }
    query.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agent_announces_the_nodes_name_and_addresses() {
        let host_names = ["192.168.1.5".into(), "fd00::5".into()].into();
        let node = NodeNames { name: "edge".into(), host_names, registered: true };
        let allowed = ["10.0.0.0/8", "10.1.1.1:443"].map(|text| Allowed::try_from(text.to_owned()).unwrap());
        assert_eq!(identifiers(&node, &allowed), "ipv4=10.1.1.1&ipv4=192.168.1.5&host=edge&ipv6=fd00%3A%3A5");
    }
}
