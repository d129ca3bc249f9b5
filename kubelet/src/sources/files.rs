//! The pods in a folder of manifests, or in one file.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_base::{task, yaml};
use futures::StreamExt;
use inotify::{EventMask, EventStream, Inotify, WatchMask};
use tokio::time::Instant;

use super::applications::{Applications, FileObjects};
use super::manifest::{self, Contents, Reader};
use super::{MANIFEST, ManifestSink, Refusals, Source};
use crate::spec::PodExt;

/// The events of one save come within this time.
const SETTLE: Duration = Duration::from_millis(20);
/// Some editors move a file away before they write its successor.
const REAPPEAR: Duration = Duration::from_millis(500);
const MANIFEST_ENDINGS: [&str; 3] = [".yaml", ".yml", ".json"];
/// Such a file is switched off on purpose.
const DISABLED: &str = ".disabled";
const BACKUP_ENDINGS: [&str; 18] = [
    "~",
    "#",
    ".bak",
    "-bak",
    "_bak",
    ".backup",
    ".old",
    ".orig",
    ".rej",
    ".save",
    ".swp",
    ".swo",
    ".tmp",
    ".rpmnew",
    ".rpmsave",
    ".dpkg-old",
    ".dpkg-new",
    ".dpkg-dist",
];

/// Tells a changed file without reading it.
type Stamp = (u64, u64, i64, i64);

#[derive(Default)]
struct File {
    stamp: Option<Stamp>,
    /// What it last held that was good.
    contents: Contents,
    broken: bool,
    /// It has given objects to the applications.
    has_objects: bool,
    /// Of two files with the same pod, the one that came first has it.
    arrival: u64,
}

pub struct Folder {
    path: PathBuf,
    reader: Reader,
    files: BTreeMap<PathBuf, File>,
    /// Files that are open and half written.
    writing: HashSet<OsString>,
    /// Since when a manifest has been missing.
    missed: Option<Instant>,
    scans: u64,
    /// Until the folder has been seen, its disk may be late, and the applications keep what they have of it.
    was_seen: bool,
    refusals: Refusals,
    applications: Option<Applications>,
    /// What the applications have yet to hear of.
    read: Vec<FileObjects>,
}

/// Follows the folder by its events, and looks every `period` for what gives none, such as the target of a link.
pub async fn follow(mut folder: Folder, period: Duration, manifest_sink: ManifestSink) {
    let events = Inotify::init().and_then(|inotify| inotify.into_event_stream(vec![0; 1024]));
    let mut events =
        events.inspect_err(|error| tracing::warn!("manifests are read only every {period:?}: {error}")).ok();
    let mut last_fault = None;
    folder.refusals = manifest_sink.refusals.clone();
    loop {
        if let Some(events) = &events {
            folder.watch(events);
        }
        let Ok((outcome, scanned)) = task::spawn_blocking(move || (folder.scan(), folder)).await else { return };
        folder = scanned;
        match &outcome {
            Ok(true) => {
                folder.tell_applications(folder.was_seen).await;
                let (contents, spared) = folder.contents();
                manifest_sink.list(Source::File, contents, spared).await;
            }
            Err(error) if last_fault != Some(error.kind()) => {
                tracing::warn!("cannot list {}; its pods stay as they are: {error}", folder.path.display());
                folder.tell_applications(false).await;
            }
            _ => {}
        }
        last_fault = outcome.err().map(|error| error.kind());
        match &mut events {
            Some(events) => folder.await_change(events, period).await,
            None => tokio::time::sleep(period).await,
        }
    }
}

impl Folder {
    pub fn new(path: PathBuf, reader: Reader) -> Self {
        Self {
            path,
            reader,
            files: BTreeMap::new(),
            writing: HashSet::new(),
            missed: None,
            scans: 0,
            was_seen: false,
            refusals: Refusals::default(),
            applications: None,
            read: Vec::new(),
        }
    }

    pub fn with_applications(self, applications: Option<Applications>) -> Self {
        Self { applications, ..self }
    }

    async fn tell_applications(&mut self, is_listed: bool) {
        let Some(applications) = &self.applications else { return };
        let present = is_listed.then(|| self.files.keys().map(|path| path.to_string_lossy().into_owned()).collect());
        applications.tell(std::mem::take(&mut self.read), present).await;
    }

    /// Watches the folder or, until there is one, the nearest above it.
    fn watch(&self, events: &EventStream<Vec<u8>>) {
        let mask = WatchMask::CREATE | WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::DELETE;
        let mask = mask | WatchMask::DELETE_SELF | WatchMask::MOVE_SELF | WatchMask::ONLYDIR;
        let _ = self.path.ancestors().find(|folder| events.watches().add(folder, mask).is_ok());
    }

    async fn await_change(&mut self, events: &mut EventStream<Vec<u8>>, period: Duration) {
        let mut until = Instant::now() + period;
        let mut quiet = true;
        while let Ok(Some(Ok(event))) = tokio::time::timeout_at(until, events.next()).await {
            let name = event.name.unwrap_or_default();
            quiet = false;
            if event.mask.contains(EventMask::MODIFY) {
                self.writing.insert(name);
                continue;
            }
            self.writing.remove(&name);
            until = until.min(Instant::now() + SETTLE);
            let is_in_use = |file: &File| file.has_objects || !file.contents.pods.is_empty();
            let is_departure = event.mask.intersects(EventMask::MOVED_FROM | EventMask::DELETE | EventMask::MOVE_SELF);
            if (is_departure || self.missed.is_some())
                && self.files.iter().any(|(path, file)| is_in_use(file) && !path.exists())
            {
                until = until.max(*self.missed.get_or_insert_with(Instant::now) + REAPPEAR);
            }
        }
        self.missed = None;
        // A writer that stays silent for a whole period without closing its file is taken to be done.
        if quiet {
            self.writing.clear();
        }
    }

    /// Reads the files that have changed, and says whether any has. Blocks.
    pub fn scan(&mut self) -> io::Result<bool> {
        let present: Vec<PathBuf> = match std::fs::read_dir(&self.path) {
            Ok(entries) => entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?,
            Err(error) if error.kind() == ErrorKind::NotADirectory => vec![self.path.clone()],
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            Err(error) => return Err(error),
        };
        self.scans += 1;
        let kept: HashSet<&PathBuf> = present.iter().collect();
        let is_new = !self.was_seen && self.path.exists();
        self.was_seen |= is_new;
        let mut changed = self.scans == 1 || is_new;
        for (path, _) in self.files.extract_if(.., |path, _| !kept.contains(path)) {
            self.refusals.clear(&path.to_string_lossy());
            changed = true;
        }
        for path in present {
            let name = path.file_name().unwrap_or_default();
            let bytes = name.as_encoded_bytes();
            let is_skipped = bytes.starts_with(b".") || bytes.ends_with(DISABLED.as_bytes());
            if !self.writing.contains(name) && (path == self.path || !is_skipped) {
                changed |= self.refresh(path);
            }
        }
        Ok(changed)
    }

    fn refresh(&mut self, path: PathBuf) -> bool {
        let metadata = std::fs::metadata(&path);
        let stamp =
            Some(metadata.as_ref().map_or(Stamp::default(), |of| (of.ino(), of.len(), of.ctime(), of.ctime_nsec())));
        let file = self.files.entry(path.clone()).or_insert_with(|| File { arrival: self.scans, ..File::default() });
        if std::mem::replace(&mut file.stamp, stamp) == stamp {
            return false;
        }
        let shown = path.to_string_lossy();
        if path != self.path && BACKUP_ENDINGS.iter().any(|ending| shown.ends_with(ending)) {
            tracing::warn!(file = &*shown, "ignored: by its name it is a backup, and so a duplicate of a manifest");
            return false;
        }
        if metadata.is_ok_and(|metadata| !metadata.is_file()) {
            tracing::warn!(file = &*shown, "ignored: it is not a file");
            return false;
        }
        let checker = self.applications.as_ref().map(|applications| applications.checker);
        let mut read = match yaml::read(&path) {
            Ok(bytes) => self.reader.read_with(&bytes, Source::File, checker),
            Err(error) => manifest::Reading::failed(&error),
        };
        read.log(&shown);
        for pod in &mut read.contents.pods {
            pod.metadata.annotations.get_or_insert_default().insert(MANIFEST.to_owned(), shown.to_string());
        }
        file.broken = !read.faults.is_empty();
        self.refusals.set(&shown, &read.faults);
        if checker.is_some() {
            file.has_objects |= !read.objects.is_empty();
            let objects = std::mem::take(&mut read.objects);
            self.read.push(FileObjects { file: shown.to_string(), objects, has_faults: file.broken });
        }
        file.contents = read.replacing(std::mem::take(&mut file.contents));
        true
    }

    /// All that the files hold, and the files that are broken.
    pub fn contents(&self) -> (Contents, Vec<PathBuf>) {
        let mut files: Vec<_> = self.files.iter().collect();
        let is_plain = |path: &Path| MANIFEST_ENDINGS.iter().any(|ending| path.to_string_lossy().ends_with(ending));
        files.sort_by_key(|(path, file)| (!is_plain(path), file.arrival, path.as_os_str().len()));
        let mut all = Contents::default();
        files.iter().for_each(|(_, file)| all.extend(file.contents.clone()));
        let all = manifest::first_of_each(all, |pod| {
            tracing::warn!(
                file = pod.annotation(MANIFEST),
                pod = pod.title(),
                "ignored: a duplicate of a pod in another file"
            );
        });
        let broken = files.iter().filter(|(_, file)| file.broken);
        (all, broken.map(|(path, _)| path.to_path_buf()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn manifest(image: &str) -> String {
        format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: web}}, spec: {{containers: [{{name: a, image: {image}}}]}}}}"
        )
    }

    #[test]
    fn copies_and_broken_edits_leave_a_pod_alone() {
        let scratch = tempfile::tempdir().unwrap();
        let mut folder = Folder::new(scratch.path().into(), Reader { node: "edge".into(), standalone: true });
        let mut images_after = |name: &str, text: Option<&str>| {
            let path = scratch.path().join(name);
            text.map_or_else(|| std::fs::remove_file(&path), |text| std::fs::write(&path, text)).unwrap();
            folder.scan().unwrap();
            folder
                .contents()
                .0
                .pods
                .iter()
                .flat_map(|pod| pod.spec().containers[0].image.clone())
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(images_after("web.yaml~", Some(&manifest("backup"))), "");
        assert_eq!(images_after("web.yaml", Some(&manifest("first"))), "first");
        assert_eq!(images_after("a.yaml", Some(&manifest("copy"))), "first");
        assert_eq!(images_after("web.yaml", Some("kind: [")), "first");
        assert_eq!(images_after("web.yaml", Some("")), "first");
        assert_eq!(images_after("web.yaml", Some(&manifest("second"))), "second");
        assert_eq!(images_after("web.yaml", Some("# The shop's front\n---\n")), "second");
        assert_eq!(images_after("web.yaml", Some(&format!("# {}", manifest("second")))), "copy");
        assert_eq!(images_after("web.yaml.disabled", Some(&manifest("disabled"))), "copy");
        assert_eq!(images_after("a.yaml", None), "");
    }
}
