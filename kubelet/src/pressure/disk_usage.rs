//! What a pod takes on the node's disks.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use coracle_proto::cri;
use k8s_openapi::api::core::v1::Pod;

use crate::config::Config;
use crate::pod::folders;
use crate::spec::PodExt;
use crate::volumes::{self, Footprint, Volumes};

#[derive(Debug, Default)]
pub struct DiskUsage {
    /// By volume.
    pub volumes: BTreeMap<String, Footprint>,
    /// Its /etc/hosts and termination logs, which its containers can write to.
    pub own_files: Footprint,
    /// By container.
    pub logs: BTreeMap<String, Footprint>,
    /// By container: what it has written to its root file system. That lies with the images.
    pub layers: BTreeMap<String, Footprint>,
}

impl DiskUsage {
    pub fn total(&self) -> Footprint {
        let all = || {
            [&self.volumes, &self.logs, &self.layers].into_iter().flat_map(BTreeMap::values).chain([&self.own_files])
        };
        Footprint { bytes: all().map(|part| part.bytes).sum(), inodes: all().map(|part| part.inodes).sum() }
    }

    pub fn of_container(&self, name: &str) -> i64 {
        [&self.logs, &self.layers].iter().filter_map(|part| part.get(name)).map(|part| part.bytes.cast_signed()).sum()
    }
}

pub fn pod_selector(uid: &str) -> BTreeMap<String, String> {
    [(cri::label::POD_UID.to_owned(), uid.to_owned())].into()
}

#[derive(Clone)]
pub struct DiskMeter {
    pub config: Arc<Config>,
    pub runtime: Arc<dyn cri::RuntimeService>,
    pub volumes: Volumes,
}

impl DiskMeter {
    /// The figures of the pod's containers, by name. A runtime that does not answer gives none.
    pub(super) async fn container_stats(&self, pod: &Pod, timeout: Duration) -> BTreeMap<String, cri::ContainerStats> {
        let filter = Some(cri::ContainerStatsFilter { label_selector: pod_selector(pod.uid()), ..Default::default() });
        let asked = self.runtime.list_container_stats(cri::ListContainerStatsRequest { filter });
        let Ok(Ok(answer)) = tokio::time::timeout(timeout, asked).await else { return BTreeMap::new() };
        let name = |stats: &cri::ContainerStats| Some(stats.attributes.as_ref()?.metadata.as_ref()?.name.clone());
        answer.stats.into_iter().filter_map(|stats| Some((name(&stats)?, stats))).collect()
    }

    /// Measures now.
    pub(super) async fn disk_usage(&self, pod: &Pod) -> DiskUsage {
        let mut found = DiskUsage::default();
        for volume in self.volumes.ephemeral_usage(&pod.pod_uid()).await {
            found
                .volumes
                .insert(volume.name, Footprint { bytes: volume.figures.used, inodes: volume.figures.inodes_used });
        }
        for (name, stats) in self.container_stats(pod, self.config.runtime_request_timeout).await {
            let layer = stats.writable_layer.unwrap_or_default();
            let [bytes, inodes] =
                [layer.used_bytes, layer.inodes_used].map(|count| count.map_or(0, |count| count.value));
            found.layers.insert(name, Footprint { bytes, inodes });
        }
        let folder = folders::pod(&self.config, pod.uid());
        let own_files = move || {
            let mut own = volumes::measure(&folder.join("containers")).unwrap_or_default();
            own.bytes += folder.join("etc-hosts").metadata().map_or(0, |file| file.blocks() * 512);
            own
        };
        found.own_files = task::spawn_blocking(own_files).await.unwrap_or_default();
        let logs = folders::logs(&self.config, pod);
        let names = pod.members().iter().map(|it| it.name().to_owned()).collect::<Vec<_>>();
        let measure = move |name: String| volumes::measure(&logs.join(&name)).ok().map(|footprint| (name, footprint));
        found.logs = task::spawn_blocking(|| names.into_iter().filter_map(measure).collect()).await.unwrap_or_default();
        found
    }
}
