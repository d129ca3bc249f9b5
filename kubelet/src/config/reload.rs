//! Keeps the configuration equal to its files, and remembers the last good one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use coracle_base::{state_file, task};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::{error, info, warn};

use super::{Changes, Config, Flags, Live, LogFormat, document, resolve, validate};

const LAST_GOOD: &str = "/var/lib/coracle/last-good-config.json";
const LAST_GOOD_VERSION: u32 = 1;

#[derive(Serialize, Deserialize, PartialEq)]
struct LastGood {
    file: Option<PathBuf>,
    folder: Option<PathBuf>,
    document: Value,
    /// False in older files, where a `document` with no `file` also holds upstream's defaults, which open the ports.
    #[serde(default)]
    as_written: bool,
}

impl LastGood {
    fn into_document(mut self) -> Value {
        if self.file.is_none()
            && !self.as_written
            && let Some(fields) = self.document.as_object_mut()
        {
            fields.retain(|name, _| !["readOnlyPort", "authentication", "authorization"].contains(&name.as_str()));
        }
        self.document
    }
}

/// Loads the configuration, waiting while its file is missing, and follows it from then on.
pub async fn watch(flags: Flags) -> Result<Live> {
    let mut changes = Changes::new(flags.path("config"), flags.path("config-dir"))?;
    if let Some(file) = flags.path("config").filter(|file| !file.exists()) {
        info!("waiting for the configuration file {}; kubeadm init or join writes it", file.display());
        while !file.exists() {
            changes.next().await;
        }
    }
    let (sender, live) = tokio::sync::watch::channel(Arc::new(blocking(&flags, first).await?));
    task::spawn(async move {
        loop {
            changes.next().await;
            match blocking(&flags, load).await {
                Ok(config) if config.values == sender.borrow().values => {}
                Ok(config) => {
                    let changed: Vec<_> = config.differences(&sender.borrow()).map(|field| field.path).collect();
                    info!("configuration reloaded: {}", changed.join(", "));
                    sender.send_replace(Arc::new(config));
                }
                Err(cause) => error!("the new configuration is refused, and the last good one stays: {cause:#}"),
            }
        }
    });
    Ok(live)
}

async fn blocking(flags: &Flags, work: fn(&Flags) -> Result<Config>) -> Result<Config> {
    let flags = flags.clone();
    task::spawn_blocking(move || work(&flags)).await?
}

fn last_good(flags: &Flags) -> Option<Value> {
    let saved: LastGood = state_file::load(Path::new(LAST_GOOD), LAST_GOOD_VERSION)?;
    (saved.file == flags.path("config") && saved.folder == flags.path("config-dir")).then(|| saved.into_document())
}

fn first(flags: &Flags) -> Result<Config> {
    load(flags).or_else(|cause| {
        let Some(config) = last_good(flags).and_then(|saved| resolve::resolve(&saved, flags, &mut Vec::new()).ok())
        else {
            return Err(cause);
        };
        configure_logging(&config);
        error!("the configuration is refused, and the last good one is used: {cause:#}");
        Ok(config)
    })
}

fn load(flags: &Flags) -> Result<Config> {
    let file = flags.path("config");
    let folder = flags.path("config-dir");
    let mut warnings = Vec::new();
    let document = document::read(flags, &mut warnings)?;
    let config = resolve::resolve(&document, flags, &mut warnings).with_context(|| match &file {
        Some(file) => format!("{} with its drop-ins and flags", file.display()),
        None => "flags".to_owned(),
    })?;
    let saved = last_good(flags);
    if let Some(before) = saved.as_ref().and_then(|saved| resolve::resolve(saved, flags, &mut Vec::new()).ok()) {
        validate::can_replace(&config, &before)?;
    }
    configure_logging(&config);
    warnings.iter().for_each(|warning| warn!("{warning}"));
    if (file.is_some() || folder.is_some())
        && saved.as_ref() != Some(&document)
        && let Err(cause) = state_file::save(
            Path::new(LAST_GOOD),
            LAST_GOOD_VERSION,
            &LastGood { file, folder, document, as_written: true },
        )
    {
        warn!("cannot remember this configuration in {LAST_GOOD}: {cause:#}");
    }
    Ok(config)
}

fn configure_logging(config: &Config) {
    coracle_base::logging::configure(config.log_format == LogFormat::Json, config.verbosity);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_older_last_good_configuration_does_not_open_the_ports_again() {
        let document = json!({"maxPods": 7, "readOnlyPort": 10255, "authentication": {"anonymous": {"enabled": true}}});
        let read = |saved: Value| serde_json::from_value::<LastGood>(saved).unwrap().into_document();
        assert_eq!(read(json!({"folder": "/etc/drop-ins", "document": document})), json!({"maxPods": 7}));
        assert_eq!(read(json!({"file": "/etc/kubelet.yaml", "document": document})), document);
    }
}
