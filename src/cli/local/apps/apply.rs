//! `coracle apply`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use coracle_apps::api::{Change, Claims, Prune, Request, Verb};
use coracle_apps::spec::{labels_of, parse_selector};

use super::manifests::Files;
use super::wait::{Goal, parse_timeout, wait};
use super::{ask, diff, print_change};
use crate::cli::print;

#[derive(clap::Args)]
#[command(mut_arg("paths", |paths| paths.required(true)))]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    /// The namespace of the objects that name none
    #[arg(short, long)]
    namespace: Option<String>,
    /// Apply, and prune, only the objects with these labels
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Delete what was applied together with these objects before, and is no longer among them. Claims stay
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    manner: Manner,
}

/// The flags that `apply` and `delete` share.
#[derive(clap::Args)]
pub struct Manner {
    /// Show what would change, and change nothing
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "server", value_name = "server",
          value_parser = ["server", "client", "none"], hide_possible_values = true)]
    dry_run: Option<String>,
    /// Fail if it is not done after this long, such as 90s
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    pub timeout: Option<Duration>,
    /// With false, return once the change is stored
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true",
          action = clap::ArgAction::Set, value_name = "false", hide_possible_values = true, hide_default_value = true)]
    wait: bool,
}

impl Manner {
    pub fn is_dry_run(&self) -> bool {
        self.dry_run.as_deref().is_some_and(|how| how != "none")
    }

    pub fn waits(&self) -> bool {
        self.wait && !self.is_dry_run()
    }
}

pub async fn run(Arguments { files, namespace, selector, prune, manner }: Arguments) -> Result<ExitCode> {
    let mut objects = files.read(namespace.as_deref())?;
    let wanted = parse_selector(selector.as_deref().unwrap_or_default())?;
    objects.retain(|object| wanted.matches(&labels_of(&object["metadata"]["labels"])));
    anyhow::ensure!(!objects.is_empty(), "no object has these labels");
    let prune = prune.then(|| selector.filter(|_| !wanted.0.is_empty()).map_or(Prune::Companions, Prune::Selected));
    let dry_run = manner.is_dry_run();
    let changes: Vec<Change> = ask(&Request::Apply { objects, prune, waits: manner.waits(), dry_run }).await?;
    let (outdated, changes): (Vec<_>, Vec<_>) = changes.into_iter().partition(|change| change.verb == Verb::Outdated);
    for change in &changes {
        print_change(change, dry_run)?;
        if dry_run && change.verb != Verb::Kept {
            print(format_args!("{}", diff::unified(change.before.clone(), change.after.clone())))?;
        }
    }
    if !manner.waits() {
        return Ok(ExitCode::SUCCESS);
    }
    let applied = changes.into_iter().filter(|change| !matches!(change.verb, Verb::Pruned | Verb::Kept));
    let code = wait(applied.map(|change| change.key).collect(), Goal::Applied, manner.timeout).await?;
    if code != ExitCode::SUCCESS {
        outdated.iter().try_for_each(|change| print_change(change, false))?;
    } else if !outdated.is_empty() {
        let keys = outdated.into_iter().map(|change| change.key).collect();
        for change in ask::<Vec<Change>>(&Request::Delete { keys, claims: Claims::None, dry_run }).await? {
            let verb = if change.verb == Verb::Deleted { Verb::Pruned } else { change.verb };
            print_change(&Change { verb, ..change }, false)?;
        }
    }
    Ok(code)
}
