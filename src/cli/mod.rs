//! The command line.

mod check;
mod images;
mod local;
mod run;
mod runtime;

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::config::{self, Flags};
use crate::{footprint, host, wiring};

/// A whole Kubernetes node in one binary. With no command it is the node, and takes the kubelet's flags.
#[derive(Parser)]
#[command(
    name = "coracle",
    args_conflicts_with_subcommands = true,
    after_help = "Example:\n  coracle --pod-manifest-path=/etc/coracle/manifests"
)]
struct Line {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print the version; when called as kubelet, the one of Kubernetes
    #[arg(short = 'V', long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "raw")]
    version: Option<String>,
    #[command(flatten, next_help_heading = "Kubelet flags")]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Run manifests in the foreground, print their logs, and leave nothing behind
    #[command(
        after_help = "The exit code is 0 if every pod succeeded; otherwise the first failed container's, or 1.\n\n\
                            Example:\n  coracle run examples/web.yaml"
    )]
    Run(run::Arguments),
    /// Read manifests or a configuration as the node would, and print the result or the fault
    #[command(after_help = "Example:\n  coracle check /etc/kubernetes/manifests/*.yaml")]
    Check(check::Arguments),
    #[command(flatten)]
    Local(local::Command),
    /// Work with the image store
    #[command(subcommand)]
    Images(images::Command),
    /// Serve the CRI socket alone, with no kubelet
    #[command(after_help = "Example:\n  coracle runtime & crictl --runtime-endpoint unix:///run/coracle/cri.sock ps")]
    Runtime(runtime::Arguments),
}

pub fn main() -> ExitCode {
    let line = Line::parse();
    if line.version.as_deref().is_some_and(|wanted| wanted != "false") {
        return print_version();
    }
    let is_daemon = matches!(line.command, None | Some(Command::Runtime(_)));
    host::init_logging(!is_daemon);
    #[expect(deprecated, reason = "ring has no post-quantum key exchange; the provider that has is far larger")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let outcome = footprint::runtime().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(Box::pin(dispatch(line)));
        // A read of standard input or of a stalled disk must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        if is_daemon {
            tracing::error!("{error:#}");
        } else if error.downcast_ref::<std::io::Error>().is_none_or(|error| error.kind() != ErrorKind::BrokenPipe) {
            eprintln!("error: {error:#}");
        }
        ExitCode::FAILURE
    })
}

async fn dispatch(line: Line) -> Result<ExitCode> {
    let done = |()| ExitCode::SUCCESS;
    match line.command {
        None => wiring::node::run(line.flags).await,
        Some(Command::Run(arguments)) => run::run(arguments).await,
        Some(Command::Check(arguments)) => check::run(&arguments),
        Some(Command::Local(command)) => local::run(command).await,
        Some(Command::Images(command)) => images::run(command).await.map(done),
        Some(Command::Runtime(arguments)) => runtime::run(arguments).await.map(done),
    }
}

fn print_version() -> ExitCode {
    let called_as = std::env::args_os().next().unwrap_or_default();
    let printed = if Path::new(&called_as).ends_with("kubelet") {
        print(format_args!("Kubernetes {}\n", config::KUBELET_VERSION))
    } else {
        print(format_args!("coracle {} (Kubernetes {})\n", env!("CARGO_PKG_VERSION"), config::KUBELET_VERSION))
    };
    printed.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Unlike `print!`, a closed pipe is an error and no panic.
fn print(text: std::fmt::Arguments) -> std::io::Result<()> {
    std::io::stdout().write_fmt(text)
}
