//! Makes a pod's addresses known to Services and policies, and holds the pod back until its rules are in force.

use std::net::IpAddr;

use coracle_base::id::SandboxId;
use serde_json::Value;

use super::Network;
use crate::bridge::links;
use crate::error::Error;
use crate::model::Name;
use crate::pod::PodNetwork;
use crate::policy::LocalPod;

/// How a pod's packets reach the host.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Link {
    BuiltinBridge,
    Cni,
    /// As with macvlan, they leave by the uplink and meet none of the host's rules.
    PastTheHost,
}

impl Link {
    pub(super) fn of_cni_result(result: &Value) -> Self {
        let is_in_pod = |interface: &Value| interface["sandbox"].as_str().is_some_and(|path| !path.is_empty());
        match result["interfaces"].as_array() {
            Some(interfaces) if !interfaces.is_empty() && interfaces.iter().all(is_in_pod) => Self::PastTheHost,
            _ => Self::Cni,
        }
    }
}

impl Network {
    /// Takes over a running pod that an earlier process attached.
    pub fn adopt(&self, pod: &PodNetwork, addresses: &[IpAddr]) {
        let link = if links::has_link(&links::veth_name(&pod.id)) { Link::BuiltinBridge } else { Link::Cni };
        self.announce(pod, addresses, link);
    }

    pub(super) async fn enrol(&self, pod: &PodNetwork, addresses: &[IpAddr], link: Link) -> Result<(), Error> {
        self.announce(pod, addresses, link);
        self.0.policies.protect(&pod.id, link == Link::PastTheHost).await?;
        self.0.services.serve_new_pod().await;
        Ok(())
    }

    fn announce(&self, pod: &PodNetwork, addresses: &[IpAddr], link: Link) {
        let local = LocalPod {
            name: Name::new(&pod.namespace, &pod.name),
            uid: pod.uid.clone(),
            labels: pod.labels.clone().into(),
            addresses: addresses.into(),
            bridge_port: (link == Link::BuiltinBridge).then(|| links::veth_name(&pod.id)),
        };
        self.0.policies.set_local_pod(&pod.id, Some(local));
        self.0.services.set_local_pod(&pod.id, addresses, link != Link::BuiltinBridge);
    }

    pub(super) fn forget(&self, id: &SandboxId) {
        self.0.policies.set_local_pod(id, None);
        self.0.services.set_local_pod(id, &[], false);
    }
}
