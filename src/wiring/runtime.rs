//! The built-in runtime, as the settings describe it.

use anyhow::{Context, Result};
use coracle_kubelet::config::Config;
use coracle_net::Network;
use coracle_net::names::NameServer;
use coracle_runtime::{Handler, Options, Runtime};

use crate::settings::Settings;

pub fn options(settings: &Settings, standalone: bool) -> Options {
    let handlers = settings.runtime_handlers.iter();
    let handlers = handlers.map(|(name, it)| (name.clone(), Handler { path: it.path.clone(), args: it.args.clone() }));
    let mut images = coracle_images::Options::default();
    images.registries_file = settings.images.registries_file.clone().unwrap_or(images.registries_file);
    images.import_folder = settings.images.import_folder.clone().unwrap_or(images.import_folder);
    images.further_import_folders = settings.images.further_import_folders.clone();
    Options {
        images,
        network: Network::new(settings.network.options(standalone)),
        handlers: handlers.collect(),
        nri: settings.nri.options(),
        ..Options::default()
    }
}

/// Takes the runtime over from a `coracle runtime`, if one serves it.
pub async fn open(settings: &Settings, standalone: bool) -> Result<Runtime> {
    Runtime::open(options(settings, standalone)).await.context("cannot open the runtime")
}

/// A box with no cluster serves its pods' names itself, unless `clusterDNS` says who does.
pub fn name_server(runtime: Option<&Runtime>, config: &Config) -> Result<Option<NameServer>> {
    let runtime = runtime.filter(|_| serves_names(config));
    let server = runtime.map(|runtime| runtime.name_server(config.cluster_domain.clone(), config.resolv_conf.clone()));
    Ok(server.transpose()?)
}

pub fn serves_names(config: &Config) -> bool {
    config.kubeconfig.is_none()
        && config.external_runtime().is_none()
        && config.cluster_dns.is_empty()
        && !config.cluster_domain.is_empty()
}
