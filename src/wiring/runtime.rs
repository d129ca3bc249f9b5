//! The built-in runtime, as the settings describe it.

use anyhow::{Context, Result};
use coracle_net::Network;
use coracle_runtime::{Handler, Options, Runtime};

use crate::settings::Settings;

pub fn options(settings: &Settings, standalone: bool) -> Options {
    let handlers = settings.runtime_handlers.iter();
    let handlers = handlers.map(|(name, it)| (name.clone(), Handler { path: it.path.clone(), args: it.args.clone() }));
    let mut images = coracle_images::Options::default();
    images.registries_file = settings.images.registries_file.clone().unwrap_or(images.registries_file);
    images.import_folder = settings.images.import_folder.clone().unwrap_or(images.import_folder);
    Options {
        images,
        network: Network::new(settings.network.options(standalone)),
        handlers: handlers.collect(),
        ..Options::default()
    }
}

/// Takes the runtime over from a `coracle runtime`, if one serves it.
pub async fn open(settings: &Settings, standalone: bool) -> Result<Runtime> {
    Runtime::open(options(settings, standalone)).await.context("cannot open the runtime")
}
