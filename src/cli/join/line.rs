//! The options of `coracle join`. No message repeats what may be the token.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use coracle_base::yaml;
use coracle_cluster::join::{Invitation, Membership, NodeOptions};
use coracle_kubelet::config::{Config, Flags};

use crate::cli::node_flags::NodeFlags;
use crate::wiring;

#[derive(clap::Args)]
pub struct Arguments {
    /// The cluster's address: HOST:PORT, or https://HOST:PORT [default: $K3S_URL]
    server: Option<String>,
    /// A token that has lost its option, which clap would print.
    #[arg(hide = true)]
    stray: Vec<String>,
    /// kubeadm's or k3s's token [default: $K3S_TOKEN]
    #[arg(short, long, allow_hyphen_values = true)]
    token: Option<String>,
    /// Read the token from this file, or with - from standard input [default: $K3S_TOKEN_FILE]
    #[arg(long, value_name = "FILE", conflicts_with = "token")]
    token_file: Option<PathBuf>,
    /// The pin of a kubeadm cluster's certificate authority
    #[arg(long, value_name = "sha256:HEX", value_delimiter = ',')]
    discovery_token_ca_cert_hash: Vec<String>,
    /// With no pin, trust whoever answers at the address
    #[arg(long)]
    discovery_token_unsafe_skip_ca_verification: bool,
    /// The node's name [default: $K3S_NODE_NAME, the k3s agent's, or the host's]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// The node's address, or one of each family [default: that of the default route]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    node_ip: Vec<IpAddr>,
    /// A label for the Node; may be repeated
    #[arg(long, alias = "node-labels", value_name = "KEY=VALUE", value_delimiter = ',')]
    node_label: Vec<String>,
    /// A taint for the Node; may be repeated
    #[arg(long, alias = "node-taints", value_name = "KEY=VALUE:EFFECT", value_delimiter = ',')]
    node_taint: Vec<String>,
    /// Keep the cluster's pods on disk, and start them after a boot without it
    #[arg(long)]
    offline_start: bool,
    /// Keep a tunnel to this Konnectivity server, through which the API server reaches a node behind NAT
    #[arg(long, value_name = "HOST:PORT")]
    konnectivity: Option<String>,
    /// Run the node in this process, and start no service
    #[arg(long)]
    pub foreground: bool,
    /// How long to wait for the certificate to be approved, and again for the node to be Ready
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
    /// Print the rights that the built-in network needs in a kubeadm cluster, for its admin to apply
    #[arg(long, exclusive = true)]
    pub print_manifest: bool,
    #[command(flatten)]
    pub node: NodeFlags,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Arguments {
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    /// None if the line names no cluster, or names that of `present` and has lost its token.
    pub fn invitation(&self, token: Result<String>, present: Option<&Membership>) -> Result<Option<Invitation>> {
        ensure!(self.stray.is_empty(), "join takes one address; the token goes after --token");
        let Some(server) = self.server.clone().or_else(|| variable("K3S_URL")) else { return Ok(None) };
        let is_named = |present: &Membership| server.parse().ok().as_ref() == Some(&present.server);
        let token = match token {
            Err(_) if present.is_some_and(|present| is_named(present) && present.can_sign_in()) => return Ok(None),
            token => token?,
        };
        let trust_anyone = self.discovery_token_unsafe_skip_ca_verification;
        Invitation::parse(&server, &token, &self.discovery_token_ca_cert_hash, trust_anyone).map(Some)
    }

    pub fn token(&self) -> Result<String> {
        match (&self.token, &self.token_file) {
            (Some(token), _) => Ok(token.clone()),
            (None, Some(file)) => read_token(file),
            (None, None) => match variable("K3S_TOKEN") {
                Some(token) => Ok(token),
                None => read_token(variable("K3S_TOKEN_FILE").context("give --token or --token-file")?.as_ref()),
            },
        }
    }

    /// `known` with what this line gives, checked as the API server will check it.
    pub fn over(&self, known: NodeOptions, has_joined: bool) -> Result<NodeOptions> {
        let mut node = known.clone();
        if let Some(name) = self.node_name.clone().or_else(|| variable("K3S_NODE_NAME")) {
            node.name = name.trim().to_lowercase();
        }
        ensure!(
            !has_joined || node.name == known.name,
            "this box has joined as {}: to change its name, run `coracle leave` first",
            known.name
        );
        ensure!(is_dns_name(&node.name), "{:?} cannot be a node's name: give a DNS name with --node-name", node.name);
        let links = super::site::links();
        for ip in self.node_ip.iter().filter(|ip| !ip.is_unspecified() && !known.addresses.contains(ip)) {
            ensure!(links.iter().any(|link| link.addr() == *ip), "--node-ip: this box has no address {ip}");
        }
        if !self.node_ip.is_empty() {
            node.addresses = self.node_ip.clone();
        }
        for label in &self.node_label {
            let (key, value) = label.trim().split_once('=').unwrap_or((label.trim(), ""));
            ensure!(is_label(key, value), "--node-label: {label:?} is not a valid KEY=VALUE");
            node.labels.insert(key.to_owned(), value.to_owned());
        }
        let mut taints = HashSet::new();
        for taint in &self.node_taint {
            let (pair, effect) = taint.rsplit_once(':').unwrap_or_default();
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            ensure!(
                is_label(key, value) && ["NoSchedule", "PreferNoSchedule", "NoExecute"].contains(&effect),
                "--node-taint: {taint:?} is not KEY=VALUE:EFFECT, with NoSchedule, PreferNoSchedule or NoExecute"
            );
            ensure!(taints.insert((key, effect)), "--node-taint: {key} is given twice with the effect {effect}");
        }
        if !self.node_taint.is_empty() {
            node.taints = self.node_taint.clone();
        }
        node.offline_start |= self.offline_start;
        if let Some(address) = &self.konnectivity {
            node.konnectivity = Some(address.parse().context("--konnectivity")?);
        }
        Config::load(&wiring::joined::node_flags(Flags::default(), &node, node.labels.clone()))?;
        Ok(node)
    }
}

fn read_token(file: &Path) -> Result<String> {
    let bytes = yaml::read(if file == "-" { "/dev/stdin".as_ref() } else { file });
    // The path is left out, since it may be the token itself.
    bytes
        .and_then(|bytes| token_in(&bytes))
        .map_err(|cause| anyhow!("cannot read the token's file: {}", cause.root_cause()))
}

fn token_in(file: &[u8]) -> Result<String> {
    let (text, ..) = encoding_rs::UTF_8.decode(file);
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let token = lines.next().context("it is empty")?;
    ensure!(lines.next().is_none(), "it has more than one line");
    Ok(token.to_owned())
}

fn is_word(word: &str, inner: &[u8]) -> bool {
    let is_plain = |c: &u8| c.is_ascii_alphanumeric();
    let bytes = word.as_bytes();
    bytes.first().is_some_and(is_plain)
        && bytes.last().is_some_and(is_plain)
        && bytes.iter().all(|c| is_plain(c) || inner.contains(c))
}

fn is_dns_name(name: &str) -> bool {
    name.len() <= 253 && name == name.to_lowercase() && name.split('.').all(|part| is_word(part, b"-"))
}

fn is_label(key: &str, value: &str) -> bool {
    let is_name = |name: &str| name.len() <= 63 && is_word(name, b"-_.");
    let key_holds = key.split_once('/').map_or(is_name(key), |(domain, name)| is_dns_name(domain) && is_name(name));
    key_holds && (value.is_empty() || is_name(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tokens_file_is_read_however_it_was_saved() {
        let utf16: Vec<u8> = "\u{feff}a.b\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [&b"a.b"[..], b"\xef\xbb\xbfa.b\r\n", b"# site 7\n\n  a.b \n\n", &utf16] {
            assert_eq!(token_in(file).unwrap(), "a.b");
        }
        assert!(token_in(b"\n").is_err() && token_in(b"a\nb").is_err());
    }

    #[test]
    fn names_and_labels_that_the_api_server_would_refuse_are_refused_first() {
        assert_eq!(
            ["edge-7.site", "edge_7", "-edge", "a..b", "a/b", ""].map(is_dns_name),
            [true, false, false, false, false, false]
        );
        let labels = [("example.com/a_b", "c.d"), ("a", ""), ("a b", "c"), ("a", "b=c"), ("/a", "b")];
        assert_eq!(labels.map(|(key, value)| is_label(key, value)), [true, true, false, false, false]);
    }
}
