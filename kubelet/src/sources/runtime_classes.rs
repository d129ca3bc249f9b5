//! The runtime handler that a pod's RuntimeClass names.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow};
use coracle_cluster::api;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

use super::offline::OfflinePods;
use crate::spec::PodExt;

const FILE: &str = "runtime-classes.json";

pub struct RuntimeClasses {
    client: Option<api::Client>,
    offline: Option<OfflinePods>,
    /// The handler of each class, as last heard.
    handlers: watch::Sender<BTreeMap<String, String>>,
}

impl RuntimeClasses {
    pub async fn open(client: Option<api::Client>, offline: Option<OfflinePods>) -> Self {
        let known = match &offline {
            Some(copy) => copy.load_beside(FILE).await,
            None => None,
        };
        Self { client, offline, handlers: watch::Sender::new(known.unwrap_or_default()) }
    }

    /// The runtime handler of a pod. With no API server, a class's name is its handler's.
    pub async fn handler(&self, pod: &Pod) -> anyhow::Result<String> {
        let class = pod.spec().runtime_class_name.clone().unwrap_or_default();
        let Some(client) = self.client.as_ref().filter(|_| !class.is_empty()) else { return Ok(class) };
        match api::get::<serde_json::Value>(
            client,
            api::Purpose::Ordinary,
            &format!("/apis/node.k8s.io/v1/runtimeclasses/{class}"),
        )
        .await
        {
            Ok(found) => {
                let handler =
                    found["handler"].as_str().with_context(|| format!("RuntimeClass {class:?} has no handler"))?;
                self.handlers.send_modify(|all| drop(all.insert(class, handler.to_owned())));
                let all = self.handlers.borrow().clone();
                if let Some(copy) = &self.offline {
                    copy.save_beside(FILE, all).await;
                }
                Ok(handler.to_owned())
            }
            Err(error) => {
                let known = self.handlers.borrow().get(&class).cloned().filter(|_| api::status(&error) != Some(404));
                known.ok_or_else(|| anyhow!("RuntimeClass {class:?}: {}", api::describe(&error)))
            }
        }
    }
}
