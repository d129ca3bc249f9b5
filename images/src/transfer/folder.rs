//! The import folder: archives that are put there are loaded, and their images are pinned while they stay.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use inotify::{Inotify, WatchMask, Watches};

use super::progress::Report;
use crate::error::{At, Error, Result, blocking};
use crate::store::{Archive, Store};

const ENDINGS: [&str; 5] = [".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst"];

impl Store {
    /// Follows the import folder for good. `caught_up` is called whenever all that it holds has been dealt with.
    pub async fn watch_import_folder(&self, caught_up: impl Fn()) {
        let folder = &self.options().import_folder;
        let further = &self.options().further_import_folders;
        if folder.as_os_str().is_empty() {
            return caught_up();
        }
        // Archives that failed are tried again only when they change.
        let mut failed = BTreeMap::new();
        let mut events = Inotify::init().and_then(|inotify| inotify.into_event_stream([0; 1024]));
        loop {
            let watched = match &events {
                Ok(events) => watch(events.watches(), [folder].into_iter().chain(further).cloned().collect()).await,
                Err(error) => Err(Error::unavailable(error)),
            };
            if let Err(error) = self.load_folder(&mut failed).await {
                tracing::warn!(%error, "cannot load the import folder");
            }
            caught_up();
            if let Err(error) = watched {
                return tracing::warn!(%error, "cannot watch the import folder; it is read only at start-up");
            }
            if let Ok(events) = &mut events {
                events.next().await;
                while let Some(Some(Ok(_))) = events.next().now_or_never() {}
            }
        }
    }

    async fn load_folder(&self, failed: &mut BTreeMap<String, Archive>) -> Result<()> {
        let folder = self.options().import_folder.clone();
        let further = self.options().further_import_folders.clone();
        let quiet = Arc::new(|_: &str, _| ()) as Report;
        let store = self.clone();
        let (present, index) = blocking(move || Ok((list_all(&folder, &further)?, store.index()))).await?;
        failed.retain(|name, _| present.contains_key(name));
        for (name, found) in &present {
            let same = |known: &&Archive| (known.size, known.modified) == (found.size, found.modified);
            let whole = |known: &Archive| known.images.iter().all(|id| index.get(id).is_some());
            if index.archives.get(name).filter(same).is_some_and(whole) || failed.get(name).filter(same).is_some() {
                continue;
            }
            match self.import(&self.options().import_folder.join(name), false, &quiet).await {
                Ok(images) => {
                    let tags: Vec<_> = images.iter().flat_map(|image| &image.tags).collect();
                    tracing::info!(archive = ?name, ?tags, "imported images");
                    let loaded = Archive { images: images.iter().map(|image| image.id.clone()).collect(), ..*found };
                    let store = self.clone();
                    let name = name.clone();
                    blocking(move || store.change(|index| drop(index.archives.insert(name, loaded)))).await?;
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot import an archive");
                    failed.insert(name.clone(), found.clone());
                }
            }
        }
        let store = self.clone();
        blocking(move || store.change(|index| index.archives.retain(|name, _| present.contains_key(name))))
            .await
            .map(drop)
    }
}

/// Also makes the folder again after it was removed. A plain file counts once it is closed, and not when it is made.
async fn watch(mut watches: Watches, folders: Vec<PathBuf>) -> Result<()> {
    let mask =
        WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::DELETE | WatchMask::DELETE_SELF | WatchMask::MOVE_SELF;
    let add = move |folder: &PathBuf| {
        std::fs::create_dir_all(folder).and_then(|()| watches.add(folder, mask)).map(drop).at(folder)
    };
    blocking(move || folders.iter().try_for_each(add)).await
}

/// An archive of a further folder goes by its whole path.
fn list_all(folder: &Path, further: &[PathBuf]) -> Result<BTreeMap<String, Archive>> {
    let mut archives = list(folder)?;
    for folder in further.iter().filter(|folder| folder.exists()) {
        archives.extend(list(folder)?.into_iter().map(|(name, it)| (folder.join(name).display().to_string(), it)));
    }
    Ok(archives)
}

fn list(folder: &Path) -> Result<BTreeMap<String, Archive>> {
    let mut archives = BTreeMap::new();
    for entry in std::fs::read_dir(folder).at(folder)? {
        let path = entry.at(folder)?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        match std::fs::metadata(&path) {
            _ if name.starts_with('.') => {}
            Ok(file) if file.is_file() && ENDINGS.iter().any(|ending| name.ends_with(ending)) => {
                let modified = (file.mtime(), file.mtime_nsec());
                archives.insert(name, Archive { size: file.size(), modified, images: Vec::new() });
            }
            _ => tracing::warn!(?path, endings = ?ENDINGS, "ignoring what is not an archive in the import folder"),
        }
    }
    Ok(archives)
}
