//! The command line.

/// Writes a line to standard error. Unlike with `eprintln!`, a closed pipe is no panic.
macro_rules! say {
    ($($words:tt)*) => {
        drop(std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{}\n", format_args!($($words)*))))
    };
}

mod check;
mod complete;
mod doctor;
mod help;
mod images;
mod join;
mod local;
mod login;
mod manual;
mod node_flags;
mod reset;
mod run;
mod runtime;
mod services;

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use coracle_kubelet::config::{self, Flags};

use crate::host::footprint;
use crate::wiring;

/// A whole Kubernetes node in one binary. With no command it is the node, and takes the kubelet's flags.
#[derive(Parser)]
#[command(
    name = "coracle",
    args_conflicts_with_subcommands = true,
    after_help = "The exit code is 0 for success, 1 for a failure and 2 for a wrong command line.\n\n\
                  Example:\n  coracle --config=/etc/coracle/kubelet.yaml"
)]
struct Line {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print the version; when called as kubelet, the one of Kubernetes
    #[arg(short = 'V', long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "raw")]
    version: Option<String>,
    /// Print help with every kubelet flag
    #[arg(long)]
    help_all: bool,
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
    /// List the Services and their endpoints, as the kernel has them
    #[command(after_help = "It needs no running node.\n\nExample:\n  coracle services -n shop")]
    Services(services::Arguments),
    /// Work with the image store
    #[command(subcommand, after_help = "Example:\n  coracle images list")]
    Images(images::Command),
    /// Make this box a node of a kubeadm or k3s cluster, start it, and wait until it is Ready
    #[command(after_help = "The same line again only starts the node.\n\nExamples:\n  \
                            coracle join 10.0.0.1:6443 --token TOKEN --discovery-token-ca-cert-hash sha256:HEX\n  \
                            coracle join https://server:6443 --token-file node-token\n  \
                            coracle join --print-manifest")]
    Join(Box<join::Arguments>),
    /// Undo a join: stop the node, and remove the cluster's pods, network and credentials
    #[command(
        after_help = "Drain the node first. Images, claims and the data of volumes stay.\n\nExample:\n  coracle leave"
    )]
    Leave(join::leave::Arguments),
    /// Store a registry's login for the node's pulls
    #[command(after_help = "Example:\n  coracle login -u ann --password-stdin registry.example:5000")]
    Login(login::Arguments),
    /// Remove a registry's login
    #[command(after_help = "Example:\n  coracle logout registry.example:5000")]
    Logout(login::Registry),
    /// Serve the CRI socket alone, with no kubelet
    #[command(
        after_help = "The socket is /run/coracle/cri.sock.\n\nExample:\n  coracle runtime --cgroup-driver systemd"
    )]
    Runtime(runtime::Arguments),
    /// Check the kernel, cgroups, disk, ports, network, clock and API server, and say how to mend each fault
    #[command(after_help = "The exit code is 1 if there is a fault. Warnings leave it at 0.\n\n\
                            Examples:\n  coracle doctor\n  coracle doctor -o json -- --config=/etc/coracle/kubelet.yaml")]
    Doctor(doctor::Arguments),
    /// Remove every pod and undo a stopped node: its processes, mounts, cgroups, network, state and images
    #[command(
        after_help = "Configuration, manifests, certificates and the data of hostPath and persistent volumes stay.\n\n\
                            Example:\n  coracle reset --keep-images"
    )]
    Reset(reset::Arguments),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  coracle completions bash")]
    Completions(manual::Completions),
    /// Write the manual pages into a folder
    #[command(after_help = "Example:\n  coracle man /usr/local/share/man/man1")]
    Man(manual::Pages),
}

pub fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == complete::COMMAND) {
        let words = std::env::args_os().skip(2).map(|word| word.to_string_lossy().into_owned()).collect();
        let offered = footprint::runtime().map(|runtime| runtime.block_on(complete::run(Line::command(), words)));
        return offered.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let line = Line::from_arg_matches(&help::parse(Line::command)).unwrap_or_else(|error| error.exit());
    if line.version.as_deref().is_some_and(|wanted| wanted != "false") {
        return print_version();
    }
    let is_daemon = matches!(line.command, None | Some(Command::Runtime(_)));
    if is_daemon {
        footprint::restart_without_malloc_caches();
    }
    coracle_base::logging::init(!is_daemon);
    let _ = coracle_base::tls::provider().install_default();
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
            say!("error: {error:#}");
        }
        ExitCode::FAILURE
    })
}

async fn dispatch(line: Line) -> Result<ExitCode> {
    let done = |()| ExitCode::SUCCESS;
    match line.command {
        None => {
            wiring::formats::check(&line.flags)?;
            // A second node is about to be refused.
            if !node_flags::node_is_running() && rustix::process::geteuid().is_root() {
                line.flags.remember();
            }
            wiring::node::run(line.flags).await
        }
        Some(Command::Run(arguments)) => run::run(arguments).await,
        Some(Command::Check(arguments)) => check::run(&arguments),
        Some(Command::Local(command)) => local::run(command).await,
        Some(Command::Services(arguments)) => services::run(&arguments).map(done),
        Some(Command::Images(command)) => images::run(command).await.map(done),
        Some(Command::Join(arguments)) => Box::pin(join::run(*arguments)).await.map(done),
        Some(Command::Leave(arguments)) => Box::pin(join::leave::run(arguments)).await.map(done),
        Some(Command::Login(arguments)) => login::login(arguments).await.map(done),
        Some(Command::Logout(registry)) => login::logout(&registry).map(done),
        Some(Command::Runtime(arguments)) => runtime::run(arguments).await.map(done),
        Some(Command::Doctor(arguments)) => doctor::run(arguments).await,
        Some(Command::Reset(arguments)) => reset::run(arguments).await,
        Some(Command::Completions(arguments)) => manual::completions(&arguments, Line::command()).map(done),
        Some(Command::Man(arguments)) => manual::pages(&arguments, Line::command()).map(done),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn check_examples(command: &clap::Command, name: &str) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples: Vec<_> = help.lines().skip_while(|line| !line.starts_with("Example")).skip(1).collect();
        assert!(!examples.is_empty(), "{name} has no example");
        for example in examples {
            assert!(example.trim().starts_with(name), "{example:?} is no example of {name}");
            Line::try_parse_from(example.split_whitespace()).map_err(|error| format!("{example}: {error}")).unwrap();
        }
        assert!(command.get_about().is_some(), "{name} has no summary");
        for argument in command.get_arguments().filter(|argument| !argument.is_hide_set()) {
            assert!(argument.get_help().is_some(), "{name} does not explain {}", argument.get_id());
        }
        command.get_subcommands().for_each(|inner| check_examples(inner, &format!("{name} {}", inner.get_name())));
    }

    #[test]
    fn every_command_explains_itself_with_an_example_that_parses() {
        Line::command().debug_assert();
        check_examples(&Line::command(), "coracle");
    }
}
