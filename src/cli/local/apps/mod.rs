//! The commands for a lone box's applications, with kubectl's spelling.

mod apply;
mod columns;
mod delete;
pub mod describe;
mod diff;
pub mod events;
mod get;
mod json_path;
mod manifests;
mod resolve;
mod rollout;
pub mod targets;
mod wait;

use std::process::ExitCode;

use anyhow::{Context, Result};
use coracle_apps::api::{Change, Request, Verb};
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;

pub use self::resolve::pods_of;
use super::client::{self, items, text};
use super::table::escaped;
use crate::cli::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run or update an application, and wait until it is ready
    #[command(after_help = "The exit code is 1 if a manifest is refused or a rollout fails.\n\n\
                            Examples:\n  coracle apply -f shop.yaml\n  coracle apply --prune --dry-run -f -")]
    Apply(apply::Arguments),
    /// Delete objects, and wait until their pods have stopped
    #[command(after_help = "A claim goes only by its name, or with --claims.\n\n\
                            Examples:\n  coracle delete -f shop.yaml\n  coracle delete pvc/data-store-0")]
    Delete(delete::Arguments),
    /// List objects, such as pods, deployments, services, jobs, pvc or all
    #[command(after_help = "Examples:\n  coracle get all -A\n  coracle get deployment/front -o yaml")]
    Get(get::Arguments),
    /// List what has happened lately to pods, workloads and the node
    #[command(after_help = "Examples:\n  coracle events -A --types Warning\n  coracle events --for pod/web -w")]
    Events(events::Arguments),
    /// Set how many pods a workload has
    #[command(after_help = "Example:\n  coracle scale deployment/front --replicas 3")]
    Scale(rollout::Scale),
    /// Follow, list, undo or repeat a workload's rollouts
    #[command(subcommand, after_help = "Example:\n  coracle rollout undo deployment/front")]
    Rollout(rollout::Command),
}

pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Apply(arguments) => apply::run(arguments).await,
        Command::Delete(arguments) => delete::run(arguments).await,
        Command::Get(arguments) => get::run(arguments).await,
        Command::Events(arguments) => events::run(&arguments).await.map(|()| ExitCode::SUCCESS),
        Command::Scale(arguments) => rollout::scale(arguments).await,
        Command::Rollout(command) => rollout::run(command).await,
    }
}

async fn send(request: &Request) -> Result<String> {
    let answer = client::send_with(http::Request::post("/apps"), serde_json::to_string(request)?).await?;
    Ok(String::from_utf8(answer.into_body().collect().await?.to_bytes().into())?)
}

async fn ask<T: DeserializeOwned>(request: &Request) -> Result<T> {
    serde_json::from_str(&send(request).await?).context("the node and this command differ in version")
}

fn print_change(Change { key, verb, .. }: &Change, dry_run: bool) -> Result<()> {
    let words = match verb {
        Verb::Created => "created",
        Verb::Configured => "configured",
        Verb::Unchanged => "unchanged",
        Verb::Deleted => "deleted",
        Verb::Pruned => "pruned",
        Verb::Outdated => "not pruned, since the new version has failed",
        Verb::Kept => "kept, with its data",
        Verb::NotFound => "not found",
        Verb::Scaled => "scaled",
        Verb::RolledBack => "rolled back",
        Verb::Restarted => "restarted",
    };
    Ok(print(format_args!("{} {words}{}\n", escaped(&key.to_string()), if dry_run { " (dry run)" } else { "" }))?)
}

/// Each fault of each manifest that the node refuses just now, after the file's name.
pub async fn refusals() -> Result<Vec<String>> {
    let all = client::get("/refusals").await?;
    let files = all.as_object().into_iter().flatten();
    let faults = files.flat_map(|(file, faults)| items(faults).iter().map(move |fault| (file, text(fault))));
    Ok(faults.map(|(file, fault)| escaped(&format!("{file} is refused: {fault}"))).collect())
}

pub async fn warn_of_refusals() {
    refusals().await.unwrap_or_default().iter().for_each(|refusal| say!("warning: {refusal}"));
}

/// In all namespaces: the latest rollouts that have failed, and the LoadBalancers' ports that are closed.
pub async fn troubles() -> Result<Vec<String>> {
    let mut failures = Vec::new();
    for kind in coracle_apps::Kind::all().filter(|kind| *kind >= coracle_apps::Kind::Service) {
        let objects: Vec<serde_json::Value> = ask(&Request::Get { kind, namespace: None, name: None }).await?;
        failures.extend(objects.iter().filter_map(columns::trouble));
    }
    Ok(failures)
}
