//! `coracle images remove`. A pod that loses its image cannot start again while its registry is away.

use anyhow::{Result, bail};
use coracle_images::{Reference, Removal, Store};
use coracle_kubelet::spec::{PodExt, StatusExt};
use k8s_openapi::api::core::v1::Pod;

use super::{announce, find, title};
use crate::cli::{local, print};

pub async fn run(store: &Store, names: &[String], force: bool) -> Result<()> {
    // Nothing goes unless all can.
    let removals = plan(store, names)?;
    if !force {
        // A node that is stopped names no pod, and one that has not reached its cluster yet names too few.
        let pods = typed(&local::pods(None).await.unwrap_or_default())?;
        for removal in &removals {
            let users = users(store, removal, &pods)?;
            if !users.is_empty() {
                bail!("image {} is in use by {}; --force removes it all the same", label(removal), users.join(", "));
            }
        }
    }
    for removal in &removals {
        store.remove(removal)?;
        match store.get(&removal.image.id) {
            None => announce("removed", &removal.image)?,
            Some(left) => print(format_args!("removed {}; its image stays as {}\n", label(removal), title(&left)))?,
        }
    }
    Ok(())
}

/// From text, since a parser of pods from values would be a second large one.
pub fn typed(pods: &[serde_json::Value]) -> Result<Vec<Pod>> {
    Ok(pods.iter().map(|pod| serde_json::from_str(&pod.to_string())).collect::<Result<_, _>>()?)
}

/// One removal for each image, since several of the names may be those of one.
fn plan(store: &Store, names: &[String]) -> Result<Vec<Removal>> {
    let mut removals: Vec<Removal> = Vec::new();
    for name in names {
        let image = find(store, name)?;
        match removals.iter_mut().find(|removal| removal.image.id == image.id) {
            Some(removal) => removal.add(name),
            None => removals.push(Removal::of(image, name)),
        }
    }
    Ok(removals)
}

fn users(store: &Store, removal: &Removal, pods: &[Pod]) -> Result<Vec<String>> {
    let is_its_name = |name: &String| store.resolve(name).is_some_and(|image| image.id == removal.image.id);
    if !pods.iter().any(|pod| pod.images().iter().any(is_its_name)) {
        // It is unknown by which name these were made.
        return Ok(store.holders(&removal.image)?.iter().map(|id| format!("container {id:.13}")).collect());
    }
    let is_lost = |name: &String| {
        Reference::parse(name).is_ok_and(|name| removal.names.contains(&name.key()))
            || removal.takes_image() && is_its_name(name)
    };
    let unfinished = pods.iter().filter(|pod| !pod.status.as_ref().is_some_and(|status| status.is_terminal()));
    Ok(unfinished.filter(|pod| pod.images().iter().any(is_lost)).map(|pod| format!("pod {}", pod.title())).collect())
}

fn label(removal: &Removal) -> String {
    let tags: Vec<_> = removal.names.iter().filter(|name| removal.image.tags.contains(name)).cloned().collect();
    match removal.names.first() {
        None => removal.image.id.to_string(),
        Some(digest) if tags.is_empty() => digest.clone(),
        Some(_) => tags.join(", "),
    }
}
