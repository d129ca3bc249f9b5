//! `coracle services`.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use coracle_net::services::{self, Listed};

use super::local::{Format, Table};
use super::print;

#[derive(clap::Args)]
pub struct Arguments {
    /// Show only the Services of this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// A table for people, or JSON for programs
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "only root may read the kernel's rules");
    let mut all = services::list().context("read the Services' rules")?;
    all.retain(|listed| arguments.namespace.as_deref().is_none_or(|namespace| name(listed).0 == namespace));
    if arguments.output == Format::Json {
        return Ok(print(format_args!("{:#}\n", serde_json::to_value(&all)?))?);
    }
    if all.is_empty() {
        say!("The kernel has no such Service of coracle's.");
        return Ok(());
    }
    let mut table = Table::with_heading(&["NAMESPACE", "NAME", "ADDRESS", "ENDPOINTS"]);
    for listed in &all {
        let (namespace, name) = name(listed);
        table.row(&[namespace, name, &address(listed), &endpoints(listed)]);
    }
    Ok(print(format_args!("{table}"))?)
}

fn name(listed: &Listed) -> (&str, &str) {
    listed.service.split_once('/').unwrap_or_default()
}

fn address(Listed { address, protocol, .. }: &Listed) -> String {
    match address {
        SocketAddr::V4(it) if it.ip().is_unspecified() => format!("*:{}/{protocol}", it.port()),
        _ => format!("{address}/{protocol}"),
    }
}

fn endpoints(listed: &Listed) -> String {
    let list = |endpoints: &[SocketAddr]| match endpoints {
        [] => "<none on this node: dropped>".to_owned(),
        _ => Vec::from_iter(endpoints.iter().map(SocketAddr::to_string)).join(","),
    };
    match &listed.local_endpoints {
        _ if listed.refuses => "<none: refused>".into(),
        Some(local) => format!("{}; from outside {}", list(&listed.endpoints), list(local)),
        None => list(&listed.endpoints),
    }
}
