//! What monitoring reads: `/stats/summary` and the Prometheus endpoints.
//!
//! Usage is read from the cgroups when it is asked for (`snapshot`), and laid out by one module for each route.
//! The figures that other modules count as they go are in `crate::series`.

mod cadvisor;
mod kubelet;
mod network;
mod resource;
mod snapshot;
mod summary;

use std::sync::Arc;

use anyhow::Result;
use coracle_base::metrics::Text;
use coracle_proto::cri::Cri;

use self::snapshot::Detail;
use crate::config;
use crate::node::Node;
use crate::pod_table::Pods;
use crate::resources::Cgroups;
use crate::series;
use crate::volumes::Volumes;

const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A body, in the parts in which it is sent.
pub type Chunks = Box<dyn Iterator<Item = String> + Send>;

#[derive(Clone)]
pub struct Metrics {
    config: config::Live,
    cri: Cri,
    node: Node,
    pods: Pods,
    cgroups: Cgroups,
    volumes: Volumes,
    rates: Arc<snapshot::Rates>,
}

impl Metrics {
    pub fn new(config: config::Live, cri: Cri, node: Node, pods: Pods, cgroups: Cgroups, volumes: Volumes) -> Self {
        Self { config, cri, node, pods, cgroups, volumes, rates: <_>::default() }
    }

    /// The content type and body for `path`; None if it is not one of these routes.
    pub async fn serve(&self, path: &str, query: &str) -> Option<Result<(&'static str, Chunks)>> {
        let text = match path.trim_end_matches('/') {
            "/stats/summary" => {
                let brief = query.split('&').any(|pair| pair == "only_cpu_and_memory=true");
                return Some(self.summary(brief).await.map(|json| ("application/json", whole(json))));
            }
            "/metrics/cadvisor" => {
                let families = self.snapshot(Detail::Network).await.map(cadvisor::write);
                return Some(families.map(|families| (PROMETHEUS, Box::new(families.map(|text| text.0)) as Chunks)));
            }
            "/metrics" => self.kubelet_series().await,
            "/metrics/resource" => self.snapshot(Detail::Usage).await.map(|snapshot| resource::write(&snapshot)),
            "/metrics/slis" => Ok(kubelet::health(&self.node.facts().borrow())),
            "/metrics/probes" => {
                let mut text = Text::default();
                series::write_probes(&mut text);
                Ok(text)
            }
            _ => return None,
        };
        Some(text.map(|text| (PROMETHEUS, whole(text.0))))
    }
}

fn whole(text: String) -> Chunks {
    Box::new([text].into_iter())
}
