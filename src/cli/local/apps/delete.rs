//! `coracle delete`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use coracle_apps::api::{Change, Claims, Request, Verb};
use coracle_apps::spec::{key_of, labels_of, parse_selector};

use super::apply::Manner;
use super::manifests::Files;
use super::targets::Targets;
use super::wait::{Goal, wait};
use super::{ask, print_change};
use crate::cli::local::escaped;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    files: Files,
    /// Every object of that kind in the namespace
    #[arg(long)]
    all: bool,
    /// Also delete their claims, with all data
    #[arg(long)]
    claims: bool,
    /// Do not fail for an object that is not there
    #[arg(long)]
    ignore_not_found: bool,
    #[command(flatten)]
    manner: Manner,
}

pub async fn run(Arguments { targets, files, all, claims, ignore_not_found, manner }: Arguments) -> Result<ExitCode> {
    let (keys, least) = if files.paths.is_empty() {
        (targets.keys(all).await?, Claims::Named)
    } else {
        ensure!(targets.words.is_empty(), "give files or names, not both");
        let wanted = parse_selector(targets.selector.as_deref().unwrap_or_default())?;
        let objects = files.read(targets.namespace.as_deref())?;
        let chosen = objects.iter().filter(|object| wanted.matches(&labels_of(&object["metadata"]["labels"])));
        (chosen.filter_map(key_of).collect(), Claims::None)
    };
    let dry_run = manner.is_dry_run();
    let changes: Vec<Change> =
        ask(&Request::Delete { keys, claims: if claims { Claims::All } else { least }, dry_run }).await?;
    // `--claims` after a plain `delete` finds only the claims, and has done its job.
    let has_found_claims = claims && changes.iter().any(|change| change.verb == Verb::Deleted);
    let mut code = ExitCode::SUCCESS;
    for change in &changes {
        match change.verb {
            Verb::NotFound if ignore_not_found || has_found_claims => {}
            Verb::NotFound => {
                say!("error: {} is not found", escaped(&change.key.to_string()));
                code = ExitCode::FAILURE;
            }
            _ => print_change(change, dry_run)?,
        }
    }
    let deleted = changes.into_iter().filter(|change| change.verb == Verb::Deleted).map(|change| change.key);
    if manner.waits() && wait(deleted.collect(), Goal::Gone, manner.timeout).await? != ExitCode::SUCCESS {
        code = ExitCode::FAILURE;
    }
    Ok(code)
}
