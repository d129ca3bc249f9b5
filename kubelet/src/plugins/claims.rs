//! Dynamic resource allocation: has drivers prepare a pod's ResourceClaims, and undo that after the last pod.
//!
//! A claim is in the state file before its drivers hear of it, and until they have all let go of it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coracle_base::id::PodUid;
use coracle_base::task;
use coracle_proto::grpc;
use coracle_proto::plugins::dra::{self, DraPlugin, DraPluginBeta};
use k8s_openapi::api::core::v1::{Container, Pod, PodResourceClaim, ResourceClaim};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::registry::{DRA_V1, Drivers, Protocol};
use super::socket::call;
use crate::locks::Locks;
use crate::objects::{Server, path};
use crate::saved_state::SavedState;
use crate::spec::PodExt;

const FORMAT: u32 = 1;
/// Before 1.34 a cluster can turn on one of the older two.
pub(super) const API_VERSIONS: [&str; 3] = ["resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1beta1"];
const TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Claim {
    pub namespace: String,
    pub name: String,
    /// The devices that each driver has prepared.
    pub drivers: BTreeMap<String, Vec<Prepared>>,
    /// The pods that use it, each with its own names for it.
    pods: BTreeMap<PodUid, BTreeSet<String>>,
    /// The boot in which all drivers prepared it; empty if they have not.
    boot_id: String,
    /// Whether they did so for this process.
    #[serde(skip)]
    is_fresh: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Prepared {
    /// The claim's requests that it serves; empty for all.
    requests: Vec<String>,
    pub pool: String,
    pub device: String,
    pub cdi_devices: Vec<String>,
    /// Tells apart the claims that share one device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share_id: Option<String>,
}

pub(super) struct Claims {
    pub server: Server,
    drivers: Drivers,
    boot_id: String,
    /// By the claim's UID.
    state: SavedState<BTreeMap<String, Claim>>,
    locks: Locks,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The claim that the scheduler has made for extended resources, under the name `CONTAINER/REQUEST` for each of its requests.
fn for_extended_resources(pod: &Pod) -> Vec<PodResourceClaim> {
    let Some(claim) = pod.status.as_ref().and_then(|status| status.extended_resource_claim_status.as_ref()) else {
        return Vec::new();
    };
    let named = claim.request_mappings.iter().map(|mapping| PodResourceClaim {
        name: format!("{}/{}", mapping.container_name, mapping.request_name),
        resource_claim_name: Some(claim.resource_claim_name.clone()),
        resource_claim_template_name: None,
    });
    named.collect()
}

impl Claim {
    /// With only the devices that are meant for `request`; with all if that is empty.
    fn narrowed(&self, request: &str) -> Self {
        // A subrequest is written `request/subrequest`.
        let serves = |name: &String| name.split('/').next() == Some(request);
        let is_meant = |it: &Prepared| request.is_empty() || it.requests.is_empty() || it.requests.iter().any(serves);
        let mut claim = self.clone();
        claim.drivers.values_mut().for_each(|devices| devices.retain(is_meant));
        claim
    }

    fn is(&self, pod_uid: &PodUid, name_in_pod: &str) -> bool {
        self.pods.get(pod_uid).is_some_and(|names| names.contains(name_in_pod))
    }

    fn request(&self, uid: &str) -> dra::Claims {
        dra::Claims {
            claims: vec![dra::Claim { namespace: self.namespace.clone(), uid: uid.into(), name: self.name.clone() }],
        }
    }
}

impl Claims {
    /// It blocks.
    pub fn load(file: PathBuf, server: Server, drivers: Drivers, boot_id: String) -> Arc<Self> {
        Arc::new(Self { server, drivers, boot_id, state: SavedState::load(file, FORMAT), locks: Locks::default() })
    }

    /// With `is_new_sandbox`, what an earlier process had prepared is prepared again: the machine may have lost it,
    /// even under the same boot ID.
    pub async fn prepare(self: &Arc<Self>, pod: &Pod, is_new_sandbox: bool) -> Result<()> {
        for wanted in pod.spec().resource_claims.iter().flatten().chain(&for_extended_resources(pod)) {
            let known = self.state.lock().clone().into_iter().find(|(_, claim)| claim.is(&pod.pod_uid(), &wanted.name));
            let found = if known.is_some() { known } else { self.fetch(pod, wanted).await? };
            let Some((uid, claim)) = found else { continue };
            let claim_lock = self.locks.of(&uid).write_owned().await;
            let mut state = self.state.lock().clone();
            let entry = state.entry(uid.clone()).or_insert(claim);
            if is_new_sandbox && !entry.is_fresh {
                entry.boot_id.clear();
            }
            entry.pods.entry(pod.pod_uid()).or_default().insert(wanted.name.clone());
            self.state.lock().insert(uid.clone(), entry.clone());
            let claims = self.clone();
            let entry = entry.clone();
            // The driver's answer is awaited and recorded even if the pod is deleted meanwhile.
            let prepared = task::spawn(async move { (claims.prepare_claim(&uid, entry).await, claim_lock).0 });
            prepared.await?.with_context(|| format!("claim {}", wanted.name))?;
        }
        Ok(())
    }

    /// `None` if the control plane found that the pod needs no claim under this name.
    async fn fetch(&self, pod: &Pod, wanted: &PodResourceClaim) -> Result<Option<(String, Claim)>> {
        let generated = || {
            let all = pod.status.as_ref()?.resource_claim_statuses.as_ref()?;
            Some(all.iter().find(|status| status.name == wanted.name)?.resource_claim_name.clone())
        };
        let name = wanted.resource_claim_name.clone().map(Some).or_else(generated);
        let Some(name) = name.with_context(|| format!("the ResourceClaim for {} is not created yet", wanted.name))?
        else {
            return Ok(None);
        };
        let rest = path("namespaces", &[pod.namespace(), "resourceclaims", &name]);
        let found = self.server.get_newest(&API_VERSIONS, &rest).await;
        let found = found
            .and_then(|found| found.context("it does not exist"))
            .with_context(|| format!("ResourceClaim {name}"))?;
        let names_pod = |list| items(list).any(|other| other["uid"] == pod.uid());
        let is_owned = wanted.resource_claim_name.is_some() || names_pod(&found["metadata"]["ownerReferences"]);
        ensure!(is_owned, "ResourceClaim {name} was not created for this pod");
        ensure!(names_pod(&found["status"]["reservedFor"]), "the pod is not allowed to use ResourceClaim {name}");
        let results = items(&found["status"]["allocation"]["devices"]["results"]);
        let drivers = results.filter_map(|result| Some((result["driver"].as_str()?.to_owned(), Vec::new()))).collect();
        let uid = found["metadata"]["uid"].as_str().with_context(|| format!("ResourceClaim {name} has no UID"))?;
        let claim = Claim { namespace: pod.namespace().to_owned(), name, drivers, ..Claim::default() };
        // Without its drivers there is nothing to record, and the pod can be deleted without them.
        for driver in claim.drivers.keys() {
            self.connect(driver).await?;
        }
        Ok(Some((uid.to_owned(), claim)))
    }

    /// Also tells whether the driver speaks v1.
    async fn connect(&self, name: &str) -> Result<(grpc::Client, bool)> {
        let driver = self
            .drivers
            .find(Protocol::Dra, name)
            .await
            .with_context(|| format!("DRA driver {name} is not registered"))?;
        Ok((grpc::Client::new(&driver.endpoint), driver.versions.iter().any(|version| version == DRA_V1)))
    }

    async fn prepare_claim(&self, uid: &str, mut claim: Claim) -> Result<()> {
        self.state.save().await?;
        if claim.boot_id == self.boot_id {
            return Ok(());
        }
        let request = claim.request(uid);
        for (driver, devices) in &mut claim.drivers {
            let answer = match self.connect(driver).await? {
                (client, true) => {
                    call(driver, TIMEOUT, DraPlugin::node_prepare_resources(&client, request.clone())).await
                }
                (client, false) => {
                    call(driver, TIMEOUT, DraPluginBeta::node_prepare_resources(&client, request.clone())).await
                }
            };
            let answer =
                answer?.claims.remove(uid).with_context(|| format!("{driver} left the claim out of its answer"))?;
            ensure!(answer.error.is_empty(), "NodePrepareResources of {driver} failed: {}", answer.error);
            let prepared = |it: dra::Device| Prepared {
                requests: it.request_names,
                pool: it.pool_name,
                device: it.device_name,
                cdi_devices: it.cdi_device_ids,
                share_id: it.share_id,
            };
            *devices = answer.devices.into_iter().map(prepared).collect();
        }
        claim.boot_id = self.boot_id.clone();
        claim.is_fresh = true;
        self.state.lock().insert(uid.to_owned(), claim);
        self.state.save().await
    }

    /// A claim that a container names, with only the devices that are meant for it.
    pub fn named(&self, pod_uid: &PodUid, wanted: &ResourceClaim) -> Option<Claim> {
        let state = self.state.lock();
        let claim = state.values().find(|claim| claim.is(pod_uid, &wanted.name))?;
        Some(claim.narrowed(wanted.request.as_deref().unwrap_or_default()))
    }

    /// Those that a container names, and those that stand for its extended resources.
    pub fn held_by(&self, pod_uid: &PodUid, container: &Container) -> Vec<Claim> {
        let named = container.resources.iter().flat_map(|it| it.claims.iter().flatten());
        let mut held: Vec<_> = named.filter_map(|wanted| self.named(pod_uid, wanted)).collect();
        for claim in self.state.lock().values() {
            let extended = claim.pods.get(pod_uid).into_iter().flatten().filter_map(|name| name.split_once('/'));
            held.extend(
                extended.filter(|(user, _)| *user == container.name).map(|(_, request)| claim.narrowed(request)),
            );
        }
        held
    }

    pub fn holders(&self) -> Vec<PodUid> {
        self.state.lock().values().flat_map(|claim| claim.pods.keys().cloned()).collect()
    }

    pub async fn release(self: &Arc<Self>, pod_uid: &PodUid) -> Result<()> {
        let held: Vec<String> = self
            .state
            .lock()
            .iter()
            .filter(|(_, it)| it.pods.contains_key(pod_uid))
            .map(|(uid, _)| uid.clone())
            .collect();
        for uid in held {
            let claims = self.clone();
            let pod_uid = pod_uid.to_owned();
            task::spawn(async move { claims.release_claim(&uid, &pod_uid).await }).await??;
        }
        Ok(())
    }

    async fn release_claim(&self, uid: &str, pod_uid: &PodUid) -> Result<()> {
        let _claim_lock = self.locks.of(uid).write_owned().await;
        let Some(mut claim) = self.state.lock().get(uid).cloned() else { return Ok(()) };
        if claim.pods.keys().any(|other| other != pod_uid) {
            claim.pods.remove(pod_uid);
            self.state.lock().insert(uid.to_owned(), claim);
            return self.state.save().await;
        }
        // From here on a new pod must have it prepared again, even after a crash.
        claim.boot_id.clear();
        self.state.lock().insert(uid.to_owned(), claim.clone());
        self.state.save().await?;
        for driver in claim.drivers.keys() {
            let request = claim.request(uid);
            let answer = match self.connect(driver).await? {
                (client, true) => call(driver, TIMEOUT, DraPlugin::node_unprepare_resources(&client, request)).await,
                (client, false) => {
                    call(driver, TIMEOUT, DraPluginBeta::node_unprepare_resources(&client, request)).await
                }
            };
            let answer =
                answer?.claims.remove(uid).with_context(|| format!("{driver} left the claim out of its answer"))?;
            ensure!(answer.error.is_empty(), "NodeUnprepareResources of {driver} failed: {}", answer.error);
        }
        self.state.lock().remove(uid);
        self.state.save().await
    }
}
