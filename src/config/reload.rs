//! Keeps the configuration equal to its files, and remembers the last good one.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coracle_base::state_file;
use futures::{FutureExt, StreamExt};
use inotify::{EventStream, Inotify, WatchMask};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{error, info, warn};

use super::{Config, Flags, Live, SETTINGS_FILE, Settings, document, resolve, validate};

const LAST_GOOD: &str = "/var/lib/coracle/last-good-config.json";
const LAST_GOOD_VERSION: u32 = 1;
/// Editors write a file in several steps.
const SETTLE: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize, PartialEq)]
struct LastGood {
    file: Option<PathBuf>,
    folder: Option<PathBuf>,
    document: Value,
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
    tokio::spawn(async move {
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

/// Returns once the settings file is valid and says something else than `in_force`, which it may do already.
pub async fn settings_changed(in_force: &Settings) -> Result<()> {
    let mut changes = Changes::new(Some(SETTINGS_FILE.into()), None)?;
    if Settings::current().is_ok_and(|(settings, _)| settings != *in_force) {
        return Ok(());
    }
    loop {
        changes.next().await;
        match Settings::current() {
            Ok((settings, _)) if settings != *in_force => return Ok(()),
            Ok((_, warnings)) => warnings.iter().for_each(|warning| warn!("{warning}")),
            Err(cause) => error!("the new settings are refused, and the last good ones stay: {cause:#}"),
        }
    }
}

async fn blocking(flags: &Flags, work: fn(&Flags) -> Result<Config>) -> Result<Config> {
    let flags = flags.clone();
    tokio::task::spawn_blocking(move || work(&flags)).await?
}

fn last_good(flags: &Flags) -> Option<Value> {
    let saved: LastGood = state_file::load(Path::new(LAST_GOOD), LAST_GOOD_VERSION)?;
    (saved.file == flags.path("config") && saved.folder == flags.path("config-dir")).then_some(saved.document)
}

fn first(flags: &Flags) -> Result<Config> {
    load(flags).or_else(|cause| {
        let Some(config) = last_good(flags).and_then(|saved| resolve::resolve(&saved, flags, &mut Vec::new()).ok())
        else {
            return Err(cause);
        };
        crate::host::configure_logging(&config);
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
    crate::host::configure_logging(&config);
    warnings.iter().for_each(|warning| warn!("{warning}"));
    if (file.is_some() || folder.is_some())
        && saved.as_ref() != Some(&document)
        && let Err(cause) =
            state_file::save(Path::new(LAST_GOOD), LAST_GOOD_VERSION, &LastGood { file, folder, document })
    {
        warn!("cannot remember this configuration in {LAST_GOOD}: {cause:#}");
    }
    Ok(config)
}

/// Wakes on SIGHUP, and when a configuration file may have changed.
struct Changes {
    file: Option<PathBuf>,
    folder: Option<PathBuf>,
    hangup: Signal,
    events: Option<EventStream<Vec<u8>>>,
    seen: Vec<(PathBuf, Option<Vec<u8>>)>,
}

impl Changes {
    fn new(file: Option<PathBuf>, folder: Option<PathBuf>) -> Result<Self> {
        let absolute = |path: Option<PathBuf>| path.map(std::path::absolute).transpose();
        let events = Inotify::init().and_then(|inotify| inotify.into_event_stream(vec![0; 1024]));
        let mut changes = Self {
            file: absolute(file)?,
            folder: absolute(folder)?,
            hangup: signal(SignalKind::hangup())?,
            events: events.inspect_err(|cause| warn!("cannot watch the configuration, so it is polled: {cause}")).ok(),
            seen: Vec::new(),
        };
        changes.seen = changes.look();
        Ok(changes)
    }

    /// Watches the folders that hold the files, or their nearest parents, and returns a digest of each file.
    fn look(&self) -> Vec<(PathBuf, Option<Vec<u8>>)> {
        let mut paths: Vec<_> = self.file.iter().chain(&self.folder).cloned().collect();
        paths.extend(self.file.iter().flat_map(|file| file.canonicalize()));
        paths.extend(self.folder.iter().flat_map(|folder| document::walk(folder, 0)).flatten());
        let mask = WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::CREATE | WatchMask::DELETE;
        for path in &paths {
            if let (Some(events), Some(folder)) = (&self.events, path.ancestors().find(|path| path.is_dir())) {
                let _ = events.watches().add(folder, mask);
            }
        }
        let digest = |path: &Path| {
            path.metadata().ok().filter(|file| file.is_file() && file.len() < 1 << 24)?;
            Some(ring::digest::digest(&ring::digest::SHA256, &std::fs::read(path).ok()?).as_ref().to_vec())
        };
        paths.into_iter().map(|path| (path.clone(), digest(&path))).collect()
    }

    async fn next(&mut self) {
        loop {
            let event = async {
                match &mut self.events {
                    Some(events) => drop(events.next().await),
                    None => tokio::time::sleep(Duration::from_secs(10)).await,
                }
            };
            let hangup = tokio::select! {
                _ = self.hangup.recv() => true,
                () = event => false,
            };
            tokio::time::sleep(SETTLE).await;
            while self.events.as_mut().and_then(|events| events.next().now_or_never()).is_some() {}
            let now = self.look();
            if std::mem::replace(&mut self.seen, now) != self.seen || hangup {
                return;
            }
        }
    }
}
