//! Gets a pod's images before there is such a pod, so that its predecessor serves on meanwhile.

use std::sync::Arc;
use std::time::Instant;

use coracle_cluster::events::Recorder;
use coracle_proto::cri;
use k8s_openapi::api::core::v1::Pod;
use tokio_util::sync::CancellationToken;

use super::{Acquired, Job, Steps};
use crate::objects::Objects;
use crate::spec::PodExt;

#[derive(Clone)]
pub struct Prefetcher {
    pub steps: Arc<Steps>,
    pub events: Recorder,
    pub objects: Objects,
}

impl Prefetcher {
    /// Pulls with the pod's own logins and policies. The error says which image is missing, and why.
    pub async fn pull(&self, pod: Arc<Pod>) -> Result<(), String> {
        let job = Job {
            acquired: Acquired { objects: Some(self.objects.for_pod(&pod)), ..Acquired::default() },
            pod: pod.clone(),
            events: self.events.clone(),
            sandboxes: Vec::new(),
            runs: Vec::new(),
            round: 0,
            ips: Vec::new(),
            began: Instant::now(),
            ending: CancellationToken::new(),
        };
        let of_containers = pod.containers().map(|it| (&it.name, &it.image, &it.image_pull_policy));
        let volumes = pod.spec().volumes.iter().flatten();
        let of_volumes =
            volumes.filter_map(|it| it.image.as_ref().map(|of| (&it.name, &of.reference, &of.pull_policy)));
        let wanted: Vec<_> = of_containers.chain(of_volumes).collect();
        let sandbox = cri::PodSandboxConfig::default();
        for (user, image, policy) in wanted {
            let image = image.as_deref().unwrap_or_default();
            let pulled = self.steps.starter.puller.image(&job, user, image, policy.as_deref(), &sandbox).await;
            pulled.map_err(|failure| format!("cannot get image {image}: {}", failure.message))?;
        }
        Ok(())
    }
}
