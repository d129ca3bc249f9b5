//! Image garbage collection: by the disk's fullness, and by how long an image has gone unused.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coracle_base::task;
use coracle_cluster::events::{Kind, Recorder};
use coracle_proto::Status;
use coracle_proto::cri::{self, Cri};
use futures::FutureExt;
use tokio::sync::{Mutex, Notify};

use super::signals::{Readings, Resource, Signal, SignalReader};
use super::thresholds::LONGEST_INTERVAL;
use crate::config::Config;
use crate::pod_table::Pods;
use crate::spec::{PodExt, StatusExt};

const PERIOD: Duration = Duration::from_secs(300);
/// While the disk is above the high threshold, images soon come of age or fall out of use.
const PERIOD_WHEN_FULL: Duration = Duration::from_secs(20);

/// When each image was seen and used, since the node started.
#[derive(Default)]
struct History {
    /// `None` until the first list of images.
    records: Option<BTreeMap<String, Record>>,
    /// The latest pass spared an unused image only for its age.
    has_young_images: bool,
}

#[derive(Clone, Copy)]
struct Record {
    first_seen: Instant,
    /// Its age is unknown, and taken to be enough.
    was_there_at_start: bool,
    last_used: Option<Instant>,
}

#[derive(Debug, PartialEq)]
struct Unused {
    id: String,
    idle_for: Duration,
}

impl History {
    /// The images that may go, least recently used first. `in_use` holds IDs and digests.
    fn update(
        &mut self,
        images: Vec<cri::Image>,
        in_use: &BTreeSet<String>,
        min_age: Duration,
        now: Instant,
    ) -> Vec<Unused> {
        self.has_young_images = false;
        let before = self.records.take();
        let new = Record { first_seen: now, was_there_at_start: before.is_none(), last_used: None };
        let records = self.records.insert(BTreeMap::new());
        let mut unused = Vec::new();
        for image in images {
            let mut record = before.as_ref().and_then(|before| before.get(&image.id)).copied().unwrap_or(new);
            if image.repo_digests.iter().chain([&image.id]).any(|name| in_use.contains(name)) {
                record.last_used = Some(now);
            } else if !image.pinned && (record.was_there_at_start || now - record.first_seen >= min_age) {
                unused.push((record, image.id.clone()));
            } else {
                self.has_young_images |= !image.pinned;
            }
            records.insert(image.id, record);
        }
        unused.sort_by_key(|(record, _)| (record.last_used, record.first_seen));
        unused
            .into_iter()
            .map(|(it, id)| Unused { id, idle_for: now - it.last_used.unwrap_or(it.first_seen) })
            .collect()
    }
}

async fn on_unfinished_pulls<T: Default>(call: impl Future<Output = Result<T, Status>>) -> T {
    let answer = tokio::time::timeout(PERIOD, call).await;
    answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("the runtime did not answer in time"))).unwrap_or_else(
        |status| {
            tracing::warn!("cannot remove unfinished pulls: {}", status.message());
            T::default()
        },
    )
}

fn percent_used(readings: &Readings) -> Option<i64> {
    let disk = readings.get(&Signal::ImageFs)?;
    Some(100 - (i128::from(disk.available) * 100 / i128::from(disk.capacity)) as i64)
}

pub struct ImageCollector {
    config: Arc<Config>,
    cri: Cri,
    pods: Pods,
    events: Recorder,
    signals: Arc<SignalReader>,
    history: Mutex<History>,
    image_disk_filled: Notify,
}

impl ImageCollector {
    pub(super) fn start(
        config: Arc<Config>,
        cri: Cri,
        pods: Pods,
        events: Recorder,
        signals: Arc<SignalReader>,
    ) -> Arc<Self> {
        let collector = Arc::new(Self {
            config,
            cri,
            pods,
            events,
            signals,
            history: <_>::default(),
            image_disk_filled: Notify::new(),
        });
        let task = collector.clone();
        task::spawn(async move {
            task.find_image_disk().await;
            // Until every pod is known, an image that looks unused may not be.
            task.pods.synced().await;
            task.collect_images().await;
        });
        collector
    }

    async fn find_image_disk(&self) {
        loop {
            let answer = self.cri.images.image_fs_info(cri::ImageFsInfoRequest {}).await;
            if let Some(disk) = answer.ok().and_then(|answer| answer.image_filesystems.into_iter().next()?.fs_id) {
                self.signals.image_dir.get_or_init(|| disk.mountpoint.into());
                return;
            }
            tokio::time::sleep(LONGEST_INTERVAL).await;
        }
    }

    pub(super) fn wake_if_full(&self, readings: &Readings) {
        if self.is_image_disk_full(readings) {
            self.image_disk_filled.notify_waiters();
        }
    }

    /// The images of all containers, and those that pods name and have yet to start, or to start again.
    async fn images_in_use(&self) -> Result<BTreeSet<String>> {
        let containers = self.cri.runtime.list_containers(cri::ListContainersRequest::default()).await?.containers;
        let mut in_use: BTreeSet<String> = containers.into_iter().flat_map(|it| [it.image_id, it.image_ref]).collect();
        let mut names = BTreeSet::from_iter(self.pods.kept_images());
        for entry in self.pods.list().iter().filter(|entry| !entry.status.is_terminal()) {
            names.extend(entry.pod.images());
        }
        for image in names {
            let request =
                cri::ImageStatusRequest { image: Some(cri::ImageSpec { image, ..Default::default() }), verbose: false };
            // A name that is not valid stands for no image.
            in_use.extend(self.cri.images.image_status(request).await.ok().and_then(|it| Some(it.image?.id)));
        }
        Ok(in_use)
    }

    /// Removes, least recently used first, the unused images that are `wanted` gone at their turn.
    async fn remove_images(&self, wanted: impl Fn(&Unused, &Readings) -> bool) -> Result<()> {
        let mut history = self.history.lock().await;
        let images =
            self.cri.images.list_images(cri::ListImagesRequest::default()).await.context("list images")?.images;
        let in_use = self.images_in_use().await.context("list containers")?;
        let mut readings = self.signals.read().await;
        for unused in history.update(images, &in_use, self.config.image_minimum_gc_age, Instant::now()) {
            // Removals take time, in which a new pod may have come to need this image.
            if wanted(&unused, &readings) && !self.images_in_use().await?.contains(&unused.id) {
                let image = Some(cri::ImageSpec { image: unused.id.clone(), ..Default::default() });
                match self.cri.images.remove_image(cri::RemoveImageRequest { image }).await {
                    Ok(_) => {
                        tracing::info!("image {} is removed, unused for {}s", unused.id, unused.idle_for.as_secs())
                    }
                    Err(status) => tracing::warn!("cannot remove image {}: {}", unused.id, status.message()),
                }
                readings = self.signals.read().await;
            }
        }
        Ok(())
    }

    async fn collect(&self, wanted: impl Fn(&Unused, &Readings) -> bool) {
        match tokio::time::timeout(PERIOD, self.remove_images(wanted)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.events.node(Kind::Warning, "ImageGCFailed", format!("{error:#}")),
            Err(_) => self.events.node(Kind::Warning, "ImageGCFailed", "the runtime did not answer in time"),
        }
    }

    /// No pod can run from them, so they go before any image or pod does. Returns the bytes of the pulls that still run.
    async fn discard_unfinished_pulls(&self) -> u64 {
        let Some(extras) = &self.cri.extras else { return 0 };
        on_unfinished_pulls(extras.discard_unfinished_pulls()).await
    }

    /// Spares them in a shortage that they did not cause, where their end would help nobody.
    async fn cancel_pulls_if_that_ends(&self, is_short: impl Fn(&Readings) -> bool) {
        let Some(extras) = &self.cri.extras else { return };
        let held = self.discard_unfinished_pulls().await;
        let now = self.signals.read().await;
        let mut without = now.clone();
        for (_, disk) in without.iter_mut().filter(|(signal, _)| signal.resource() == Resource::Disk) {
            disk.available = disk.available.saturating_add_unsigned(held);
        }
        if is_short(&now) && !is_short(&without) {
            tracing::warn!("stopping the pulls that run, since their {held} bytes leave too little of the disk free");
            on_unfinished_pulls(extras.cancel_pulls()).await;
        }
    }

    /// The unused images' share of the store. CRI gives only an image's packed size, so this is an estimate.
    async fn removable_bytes(&self) -> Option<u64> {
        let info = self.cri.images.image_fs_info(cri::ImageFsInfoRequest {}).await.ok()?;
        let stored = info.image_filesystems.first()?.used_bytes.as_ref()?.value;
        let images = self.cri.images.list_images(cri::ListImagesRequest::default()).await.ok()?.images;
        let in_use = self.images_in_use().await.ok()?;
        let can_go = |image: &&cri::Image| {
            !image.pinned && !image.repo_digests.iter().chain([&image.id]).any(|name| in_use.contains(name))
        };
        let removable: u128 = images.iter().filter(can_go).map(|image| u128::from(image.size)).sum();
        let all: u128 = images.iter().map(|image| u128::from(image.size)).sum();
        u128::from(stored).saturating_mul(removable).checked_div(all)?.try_into().ok()
    }

    /// A pull that is refused never fills the disk to the high threshold, so it has to ask for its room.
    async fn make_room_for_pull(&self, shortfall: u64) {
        // An image that could not fit even in place of all unused ones must not cost them.
        if self.config.image_gc_high_threshold_percent == 100 || self.removable_bytes().await < Some(shortfall) {
            return;
        }
        let available = |readings: &Readings| readings.get(&Signal::ImageFs).map(|disk| disk.available);
        let goal = available(&self.signals.read().await).map(|before| before.saturating_add_unsigned(shortfall));
        self.collect(|_, readings| available(readings) < goal).await;
    }

    pub(super) async fn remove_images_while(&self, is_short: impl Fn(&Readings) -> bool) {
        self.discard_unfinished_pulls().await;
        // With the API server away since the start, an image that no known pod names may still be needed.
        if self.pods.synced().now_or_never().is_some() {
            self.collect(|_, readings| is_short(readings)).await;
        }
        self.cancel_pulls_if_that_ends(is_short).await;
    }

    fn is_image_disk_full(&self, readings: &Readings) -> bool {
        let high = self.config.image_gc_high_threshold_percent;
        high < 100 && percent_used(readings).is_some_and(|used| used >= high.into())
    }

    async fn collect_images(self: Arc<Self>) {
        let low = i64::from(self.config.image_gc_low_threshold_percent);
        let max_age = self.config.image_maximum_gc_age;
        let period = if max_age.is_zero() { PERIOD } else { (max_age / 2).clamp(Duration::from_secs(1), PERIOD) };
        let is_above_low = |readings: &Readings| percent_used(readings).is_some_and(|used| used > low);
        let mut has_warned = false;
        let mut is_unfinished = false;
        let mut pod_changes = self.pods.changes();
        let mut shortfalls = self.cri.extras.as_ref().map(|extras| extras.pull_shortfalls());
        loop {
            pod_changes.mark_unchanged();
            if self.is_image_disk_full(&self.signals.read().await) {
                self.discard_unfinished_pulls().await;
            }
            let was_full = is_unfinished || self.is_image_disk_full(&self.signals.read().await);
            let is_old = |unused: &Unused| !max_age.is_zero() && unused.idle_for > max_age;
            self.collect(|unused, readings| is_old(unused) || was_full && is_above_low(readings)).await;
            let readings = self.signals.read().await;
            let is_full = self.is_image_disk_full(&readings);
            // The way down to the low threshold goes on when more images have come of age.
            is_unfinished = was_full && is_above_low(&readings) && self.history.lock().await.has_young_images;
            if is_full && !has_warned {
                let used = percent_used(&readings).unwrap_or_default();
                let message = format!("The image file system is {used}% full, and no more images can be removed.");
                self.events.node(Kind::Warning, "FreeDiskSpaceFailed", message);
            }
            has_warned = is_full;
            // Images come and fall out of use with pods, and an image's age counts from the pass that first sees it.
            let pods_changed = async {
                let _ = pod_changes.changed().await;
                tokio::time::sleep(LONGEST_INTERVAL).await;
            };
            let refused_pull = async {
                let shortfalls = shortfalls.as_mut()?;
                shortfalls.changed().await.ok()?;
                Some(*shortfalls.borrow_and_update())
            };
            tokio::select! {
                Some(shortfall) = refused_pull => self.make_room_for_pull(shortfall).await,
                () = pods_changed => {}
                () = tokio::time::sleep(if is_full || is_unfinished { period.min(PERIOD_WHEN_FULL) } else { period }) => {}
                () = self.image_disk_filled.notified(), if !is_full => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_goes_first_and_used_pinned_or_new_images_never() {
        let mut history = History::default();
        let start = Instant::now();
        let mut pass = |second, present: &str, used: &str| {
            let image = |id: char| cri::Image { id: id.into(), pinned: id == 'p', ..Default::default() };
            let images = present.chars().map(image).collect();
            let used = used.chars().map(String::from).collect();
            let unused = history.update(images, &used, Duration::from_secs(120), start + Duration::from_secs(second));
            unused.into_iter().map(|it| format!("{}{} ", it.id, it.idle_for.as_secs())).collect::<String>()
        };
        assert_eq!(pass(0, "abcp", "ab"), "c0 ");
        assert_eq!(pass(100, "abcpn", "a"), "c100 b100 ");
        assert_eq!(pass(200, "abcpn", ""), "c200 b200 a100 ");
        assert_eq!(pass(220, "abpn", "b"), "n120 a120 ");
    }

    #[test]
    fn an_image_that_is_spared_for_its_age_is_waited_for() {
        let mut history = History::default();
        let start = Instant::now();
        let young = [(0, 0), (1, 1), (200, 1)].map(|(second, count)| {
            let now = start + Duration::from_secs(second);
            history.update(vec![cri::Image::default(); count], &BTreeSet::new(), Duration::from_secs(120), now);
            history.has_young_images
        });
        assert_eq!(young, [false, true, false]);
    }
}
