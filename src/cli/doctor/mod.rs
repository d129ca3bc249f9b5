//! `coracle doctor`: what this host lacks for a node, and how to mend it.

mod clock;
mod cluster;
mod disk;
mod finding;
mod kernel;
mod network;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use coracle_kubelet::config::{Config, Flags};

use self::finding::Finding;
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
    finding::report(&findings, arguments.output)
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
