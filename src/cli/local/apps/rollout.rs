//! `coracle rollout` and `coracle scale`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coracle_apps::Key;
use coracle_apps::api::{Change, Request, Revision};
use coracle_base::yaml;

use super::targets::Targets;
use super::wait::{Goal, parse_timeout, wait};
use super::{ask, print_change};
use crate::cli::local::{Table, escaped};
use crate::cli::print;

#[derive(clap::Args)]
pub struct Scale {
    #[command(flatten)]
    targets: Targets,
    /// How many pods. It holds until a manifest that states a number is applied
    #[arg(long)]
    replicas: u32,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Wait until the latest rollout, or a Job, has succeeded or failed
    #[command(
        after_help = "The exit code is 1 if it has failed.\n\nExample:\n  coracle rollout status deployment/front"
    )]
    Status {
        #[command(flatten)]
        targets: Targets,
        /// Stop waiting after this long, such as 90s. The rollout goes on
        #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
        timeout: Option<Duration>,
    },
    /// List the revisions, or show one with the logs of its failure
    #[command(after_help = "Example:\n  coracle rollout history deployment/front --revision 2")]
    History {
        #[command(flatten)]
        targets: Targets,
        /// Show this revision's template, and its logs if it failed
        #[arg(long, value_name = "NUMBER")]
        revision: Option<u32>,
    },
    /// Go back to the last revision that worked
    #[command(after_help = "Example:\n  coracle rollout undo deployment/front --to-revision 1")]
    Undo {
        #[command(flatten)]
        targets: Targets,
        /// Go to this revision
        #[arg(long, value_name = "NUMBER")]
        to_revision: Option<u32>,
    },
    /// Replace the pods, as an update would
    #[command(after_help = "Example:\n  coracle rollout restart deployment/front")]
    Restart {
        #[command(flatten)]
        targets: Targets,
    },
}

async fn workloads(targets: &Targets, whole_kinds: bool) -> Result<Vec<Key>> {
    let keys = targets.keys(whole_kinds).await?;
    ensure!(!keys.is_empty(), "there is no such workload in the namespace {}", targets.namespace());
    ensure!(keys.iter().all(|key| key.kind.is_workload()), "name a workload, such as deployment/front");
    Ok(keys)
}

async fn change_each(keys: Vec<Key>, request: &dyn Fn(Key) -> Request) -> Result<ExitCode> {
    for key in keys {
        ask::<Vec<Change>>(&request(key)).await?.iter().try_for_each(|change| print_change(change, false))?;
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn scale(Scale { targets, replicas }: Scale) -> Result<ExitCode> {
    change_each(workloads(&targets, false).await?, &|key| Request::Scale { key, replicas }).await
}

pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Status { targets, timeout } => wait(workloads(&targets, true).await?, Goal::Watched, timeout).await,
        Command::Undo { targets, to_revision } => {
            let revision = to_revision.filter(|number| *number > 0);
            change_each(workloads(&targets, false).await?, &|key| Request::Undo { key, revision }).await
        }
        Command::Restart { targets } => {
            change_each(workloads(&targets, true).await?, &|key| Request::Restart { key }).await
        }
        Command::History { targets, revision } => {
            for key in workloads(&targets, true).await? {
                history(key, revision).await?;
            }
            Ok(ExitCode::SUCCESS)
        }
    }
}

async fn history(key: Key, number: Option<u32>) -> Result<()> {
    let all: Vec<Revision> = ask(&Request::History { key: key.clone() }).await?;
    let Some(number) = number else {
        let mut table = Table::with_heading(&["REVISION", "STATUS", "IMAGES", "CHANGE-CAUSE"]);
        for Revision { number, status, images, cause, logs, .. } in &all {
            let status = if logs.is_empty() { status.clone() } else { format!("{status}, logs kept") };
            table.row(&[
                &number.to_string(),
                &status,
                &images.join(","),
                if cause.is_empty() { "<none>" } else { cause },
            ]);
        }
        return Ok(print(format_args!("{key}\n{table}"))?);
    };
    let found = all.iter().find(|it| it.number == number).with_context(|| format!("{key} has no revision {number}"))?;
    print(format_args!("{key}, revision {number}: {}\n\n{}", found.status, yaml::to_text(&found.template)))?;
    let logs: String = found.logs.lines().map(|line| format!("\n{}", escaped(&line.replace('\t', "    ")))).collect();
    Ok(print(format_args!("{logs}{}", if logs.is_empty() { "" } else { "\n" }))?)
}
