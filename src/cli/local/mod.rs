//! Commands that ask the node on this machine, and need no API server.

mod client;
mod describe;
mod exec;
mod logs;
mod pods;
mod table;
mod top;

use std::process::ExitCode;

use anyhow::Result;

pub use client::pods;
pub use table::{Format, Table, escaped};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List this node's pods
    #[command(after_help = "Example:\n  coracle pods -n kube-system")]
    Pods(pods::Arguments),
    /// Show a pod's containers and events, why it waits, and where its start time went
    #[command(after_help = "Example:\n  coracle describe web")]
    Describe(describe::Arguments),
    /// Print a container's log
    #[command(after_help = "Example:\n  coracle logs -f --tail 20 web")]
    Logs(logs::Arguments),
    /// Run a command in a container
    #[command(after_help = "The exit code is the command's.\n\nExample:\n  coracle exec -it web -- sh")]
    Exec(exec::Arguments),
    /// Show the CPU and memory that pods use
    #[command(after_help = "Example:\n  coracle top --watch")]
    Top(top::Arguments),
}

pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Pods(arguments) => pods::run(arguments).await?,
        Command::Describe(arguments) => describe::run(arguments).await?,
        Command::Logs(arguments) => logs::run(arguments).await?,
        Command::Exec(arguments) => return exec::run(arguments).await,
        Command::Top(arguments) => top::run(arguments).await?,
    }
    Ok(ExitCode::SUCCESS)
}
