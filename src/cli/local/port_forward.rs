//! `coracle port-forward`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coracle_apps::Kind;
use coracle_base::task;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::apps::targets::{self, Targets};
use super::client::{Matching, PodName, items, text, title};
use super::stream::Connection;
use super::table::escaped;
use crate::cli::print;

const DATA: u8 = 0;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pod: PodName,
    /// The port here and the pod's, by number or name; :REMOTE takes any free port here
    #[arg(required = true, value_name = "[LOCAL:]REMOTE")]
    ports: Vec<String>,
    /// Where to listen, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "localhost")]
    address: Vec<String>,
}

/// What the name and one remote port stand for. It is looked up for each connection, so it follows an update.
struct Target {
    pod: Value,
    port: u16,
    /// The number of the port as it was asked for, which is a Service's own if it is a Service's.
    asked: u16,
}

pub async fn run(Arguments { pod, ports, address }: Arguments) -> Result<()> {
    let pod = Arc::new(pod);
    let mut listeners = JoinSet::new();
    for pair in ports {
        let (local, remote) = pair.split_once(':').map_or((None, &*pair), |(local, remote)| (Some(local), remote));
        let target = Target::find(&pod, remote).await?;
        let local = match local {
            None => target.asked,
            Some("") => 0,
            Some(port) => port.parse().ok().with_context(|| format!("{port:?} is not a port's number"))?,
        };
        for listener in listen(&address, local).await? {
            print(format_args!("Forwarding from {} -> {}\n", listener.local_addr()?, target.port))?;
            listeners.spawn(serve(listener, pod.clone(), remote.to_owned()));
        }
    }
    listeners.join_next().await.context("there is no address to listen on")??
}

async fn listen(addresses: &[String], mut port: u16) -> Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for address in addresses {
        let ip: IpAddr = match address.as_str() {
            "localhost" => Ipv4Addr::LOCALHOST.into(),
            other => other.parse().ok().with_context(|| format!("{other:?} is neither an IP address nor localhost"))?,
        };
        let bind = async |ip: IpAddr, port| TcpListener::bind(std::net::SocketAddr::new(ip, port)).await;
        let listener = bind(ip, port).await.with_context(|| format!("cannot listen on port {port} of {ip}"))?;
        port = listener.local_addr()?.port();
        listeners.push(listener);
        if address == "localhost" {
            // A host may have no IPv6.
            listeners.extend(bind(Ipv6Addr::LOCALHOST.into(), port).await);
        }
    }
    Ok(listeners)
}

async fn serve(listener: TcpListener, pod: Arc<PodName>, remote: String) -> Result<()> {
    loop {
        let (client, _) = listener.accept().await?;
        let pod = pod.clone();
        let remote = remote.clone();
        task::spawn(async move {
            if let Err(cause) = forward(client, &pod, &remote).await {
                say!("error: {}", escaped(&format!("{cause:#}")));
            }
        });
    }
}

async fn forward(client: TcpStream, pod: &PodName, remote: &str) -> Result<()> {
    let Target { pod, port, .. } = Target::find(pod, remote).await?;
    let mut connection = Connection::open(&format!("/portForward/{}?port={port}", title(&pod))).await?;
    client.set_nodelay(true)?;
    let (input, mut output) = client.into_split();
    connection.feed(Box::new(input));
    // Each of the two channels begins with the port's number.
    let mut has_begun = [false; 2];
    while let Some((channel, data)) = connection.receive().await {
        if !std::mem::replace(&mut has_begun[usize::from(channel != DATA)], true) {
            continue;
        }
        if channel != DATA {
            bail!("{}", String::from_utf8_lossy(&data));
        }
        if output.write_all(&data).await.is_err() {
            break;
        }
    }
    Ok(())
}

impl Target {
    async fn find(name: &PodName, remote: &str) -> Result<Self> {
        let pod = name.find(Matching::WholeName).await?;
        let phase = text(&pod["status"]["phase"]);
        ensure!(phase == "Running", "pod {} is not running: it is {phase}", title(&pod));
        let (kind, own) = name.pod.split_once('/').unwrap_or_default();
        if Kind::typed(kind) != Some(Kind::Service) {
            let port = port_of(&pod, remote)?;
            return Ok(Self { pod, port, asked: port });
        }
        let namespace = Some(text(&pod["metadata"]["namespace"]).to_owned());
        let nearby = Targets { words: Vec::new(), namespace, selector: None };
        let services = nearby.list(&targets::Target { kind: Kind::Service, name: Some(own.into()) }, false).await?;
        let found = services.first().and_then(|service| service_port(service, remote));
        let (asked, target) = found.with_context(|| format!("Service {own} has no TCP port {remote:?}"))?;
        Ok(Self { port: port_of(&pod, &target)?, pod, asked })
    }
}

/// The number of a Service's port, and the number or name of the pod's port that it leads to.
fn service_port(service: &Value, number_or_name: &str) -> Option<(u16, String)> {
    let number = number_or_name.parse::<u16>().ok();
    let mut ports = items(&service["spec"]["ports"]).iter().filter(|port| port["protocol"] == "TCP");
    let port = ports.find(|port| port["name"] == number_or_name || number.is_some_and(|it| port["port"] == it))?;
    let target = port["targetPort"].as_str().map_or_else(|| port["targetPort"].to_string(), str::to_owned);
    Some((port["port"].as_u64()?.try_into().ok()?, target))
}

fn port_of(pod: &Value, number_or_name: &str) -> Result<u16> {
    let containers = ["containers", "initContainers"].into_iter().flat_map(|list| items(&pod["spec"][list]));
    let named = containers.flat_map(|container| items(&container["ports"])).find(|port| port["name"] == number_or_name);
    let number = named.and_then(|port| port["containerPort"].as_u64()?.try_into().ok());
    let number = number.or(number_or_name.parse().ok()).filter(|number| *number != 0);
    number
        .with_context(|| format!("{number_or_name:?} is neither a number from 1 to 65535 nor a port of {}", title(pod)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_services_port_leads_to_its_target() {
        let service = serde_json::json!({"spec": {"ports": [
            {"port": 53, "protocol": "UDP", "targetPort": 5353},
            {"name": "web", "port": 80, "protocol": "TCP", "targetPort": "http"},
            {"port": 443, "protocol": "TCP", "targetPort": 8443},
        ]}});
        let found = ["web", "443", "53", "8443"].map(|asked| service_port(&service, asked));
        assert_eq!(found, [Some((80, "http".into())), Some((443, "8443".into())), None, None]);
    }
}
