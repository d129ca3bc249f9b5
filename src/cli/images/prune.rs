//! `coracle images prune`.

use std::collections::HashSet;

use anyhow::{Context, Result};
use coracle_images::{Removal, Store};
use coracle_kubelet::spec::PodExt;

use super::{announce, remove};
use crate::cli::{local, print};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also those that have a tag
    #[arg(short, long)]
    all: bool,
    /// Only say what would go
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(store: &Store, Arguments { all, dry_run }: &Arguments) -> Result<()> {
    // First, so that an image that arrives for a new pod meanwhile is not among them.
    let images = store.list();
    let unknown = "cannot tell which images are in use";
    let mut names: Vec<String> =
        serde_json::from_value(local::get("/keptImages").await.context(unknown)?).context(unknown)?;
    names.extend(remove::typed(&local::pods(None).await.context(unknown)?)?.iter().flat_map(PodExt::images));
    let needed: HashSet<_> = names.iter().filter_map(|name| Some(store.resolve(name)?.id.clone())).collect();
    let before = store.usage()?.bytes;
    for image in images {
        let is_kept = image.pinned || needed.contains(&image.id) || !(*all || image.tags.is_empty());
        if is_kept || !store.holders(&image)?.is_empty() {
            continue;
        }
        if !dry_run {
            store.remove(&Removal::whole(image.clone()))?;
        }
        announce(if *dry_run { "would remove" } else { "removed" }, &image)?;
    }
    if !dry_run {
        print(format_args!("freed {}\n", indicatif::HumanBytes(before.saturating_sub(store.usage()?.bytes))))?;
    }
    Ok(())
}
