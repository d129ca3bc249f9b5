//! Commands that ask the node on this machine, and need no API server.

pub mod apps;
mod client;
mod cp;
mod debug;
mod describe;
mod details;
mod exec;
mod logs;
mod pods;
mod port_forward;
mod stream;
mod table;
mod top;

use std::process::ExitCode;

use anyhow::Result;

pub use client::{Matching, PodName, get, items, pods, text};
pub use table::{Format, Table, escaped};

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Apps(apps::Command),
    /// List this node's pods
    #[command(after_help = "Example:\n  coracle pods -n kube-system")]
    Pods(pods::Arguments),
    /// Show a pod or another object in detail: its events, and why it waits
    #[command(after_help = "Examples:\n  coracle describe web\n  coracle describe deployment/front")]
    Describe(describe::Arguments),
    /// Print a container's log
    #[command(after_help = "Examples:\n  coracle logs -f --tail 20 web\n  coracle logs -l app=front --prefix")]
    Logs(logs::Arguments),
    /// Run a command in a container
    #[command(after_help = "The exit code is the command's.\n\nExample:\n  coracle exec -it web -- sh")]
    Exec(exec::Arguments),
    /// Copy files into or out of a container
    #[command(after_help = "The container needs tar.\n\nExample:\n  coracle cp web:/etc/nginx ./nginx")]
    Cp(cp::Arguments),
    /// Forward ports of this machine to a pod
    #[command(
        after_help = "Examples:\n  coracle port-forward web 8080:80\n  coracle port-forward service/front 8080:http"
    )]
    PortForward(port_forward::Arguments),
    /// Add a container with tools to a running pod
    #[command(after_help = "Example:\n  coracle debug -it web --image busybox:1.36 --target server")]
    Debug(debug::Arguments),
    /// Show the CPU and memory that pods use
    #[command(after_help = "Example:\n  coracle top --watch")]
    Top(top::Arguments),
}

pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Apps(command) => return apps::run(command).await,
        Command::Pods(arguments) => pods::run(arguments).await?,
        Command::Describe(arguments) => describe::run(arguments).await?,
        Command::Logs(arguments) => logs::run(arguments).await?,
        Command::Exec(arguments) => return exec::run(arguments).await,
        Command::Cp(arguments) => cp::run(arguments).await?,
        Command::PortForward(arguments) => port_forward::run(arguments).await?,
        Command::Debug(arguments) => return debug::run(arguments).await,
        Command::Top(arguments) => top::run(arguments).await?,
    }
    Ok(ExitCode::SUCCESS)
}
