//! `coracle doctor`: what this host lacks for a node, and how to mend it.

mod applications;
mod clock;
mod cluster;
mod disk;
mod finding;
mod kernel;
mod network;
mod rights;
mod traffic;
mod tunnel;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use coracle_cluster::join::NetworkPlan;
use coracle_kubelet::config::{Config, Flags};

use self::finding::{Finding, Status};
use super::local::Format;
use super::node_flags::{NodeFlags, Origin, node_is_running};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// A table for people, or JSON for programs
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
    #[command(flatten)]
    node: NodeFlags,
}

pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    ensure!(rustix::process::geteuid().is_root(), "only root can try what the node will do: run it with sudo");
    let (flags, origin) = arguments.node.resolve()?;
    let mut findings = Vec::new();
    let config = configuration(&flags, origin, &mut findings);
    let settings = settings(&mut findings);
    findings.extend(kernel::examine(&config));
    findings.extend(disk::examine(&config));
    findings.extend(network::examine(&config, &settings, node_is_running()).await);
    findings.push(clock::examine());
    findings.extend(cluster::examine(&config).await);
    findings.extend(applications::examine().await);
    let reader = rights::Reader(cluster::network_logins(&config, &settings));
    findings.extend(traffic::examine(&config, &settings, reader).await);
    finding::report(&findings, arguments.output)
}

/// The checks that need no cluster, of a node with `config`. It shows what is not in order, and fails on a fault.
/// `ports_come_free` says that the join will stop the program which has the node's ports.
pub async fn before_join(config: &Config, ports_come_free: bool) -> Result<()> {
    let mut findings = Vec::new();
    let settings = settings(&mut findings);
    findings.extend(kernel::examine(config));
    // How full the disk may be is the cluster's to say.
    let mut with_no_thresholds = config.clone();
    with_no_thresholds.eviction_hard.clear();
    findings.extend(disk::examine(&with_no_thresholds));
    // Which network the pods get is not known yet.
    let of_network = network::examine(config, &settings, ports_come_free || node_is_running()).await;
    findings.extend(of_network.into_iter().map(|finding| finding.at_most_a_warning_unless("ports")));
    findings.push(clock::examine());
    finding::refuse_faults(&findings)
}

/// The checks of the network that a join has chosen. It shows what is not in order, and fails on a fault.
pub async fn before_network(plan: &NetworkPlan) -> Result<()> {
    finding::refuse_faults(&traffic::examine_plan(plan).await)
}

/// What the cluster's `config` adds to the checks before a join.
pub fn disk_warnings(config: &Config) -> Vec<String> {
    disk::examine(config).iter().filter(|finding| finding.status == Status::Fault).map(Finding::sentence).collect()
}

/// A configuration that is refused leaves the flags and the defaults for the other checks.
fn configuration(flags: &Flags, origin: Origin, findings: &mut Vec<Finding>) -> Config {
    const CHECK: &str = "configuration";
    let file = flags.path("config");
    let cause = match Config::load(flags) {
        Ok((config, warnings)) => {
            let kind = if config.kubeconfig.is_some() { "a cluster's node" } else { "a standalone node" };
            let file = file.map_or(String::new(), |file| format!(" and {}", file.display()));
            let source = match origin {
                Origin::Given => "the given flags",
                Origin::LastStart => "the flags of its last start",
                Origin::Assumed => "the defaults",
            };
            findings.push(Finding::ok(CHECK, format!("{kind}, by {source}{file}")));
            findings.extend(warnings.into_iter().map(|said| Finding::warning(CHECK, said, "Remove or correct it.")));
            return config;
        }
        Err(cause) => format!("{cause:#}"),
    };
    let mend = match file {
        Some(file) if !file.exists() => "Write the file. In a cluster, `kubeadm init` or `kubeadm join` does.",
        _ => "Correct it; `coracle check FILE` reads a file as the node would.",
    };
    findings.push(Finding::fault(CHECK, cause, mend));
    let flags = flags.clone().with("config", "").with("config-dir", "");
    let mut config = Config::load(&flags).map_or_else(|_| Config::default(), |(config, _)| config);
    // Only a node that is given no file is this open.
    config.anonymous_auth = false;
    config.read_only_port = 0;
    config
}

fn settings(findings: &mut Vec<Finding>) -> Settings {
    const CHECK: &str = "settings";
    match Settings::current() {
        Ok((settings, warnings)) => {
            findings.extend(warnings.into_iter().map(|said| Finding::warning(CHECK, said, "Remove or correct it.")));
            settings
        }
        Err(cause) => {
            findings.push(Finding::fault(CHECK, format!("{cause:#}"), "Correct the file, or remove it."));
            Settings::default()
        }
    }
}
