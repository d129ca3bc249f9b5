//! NetworkPolicies, for the pods of this node.
//!
//! `state` holds the policies and pods, and finds what a change touches. `rules` turns that into nftables, and `guard`
//! keeps pods on the built-in bridge from getting round those rules.

mod guard;
mod rules;
mod state;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use coracle_base::id::SandboxId;
use coracle_base::task;
use tokio::sync::watch;
use tracing::warn;

pub(crate) use self::state::LocalPod;
use self::state::PolicyState;
use crate::bridge::links;
use crate::bridge_filter;
use crate::error::{Context, Error, blocking};
use crate::model::{Labels, Name, Pod, Policy};
use crate::netfilter::{Mirror, Model, SharedConnection, State, Table, conntrack};

const TABLE: &str = "coracle-policy";
/// How long one attempt to start a pod waits for the policies to be read.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// A handle to the node's NetworkPolicies. The kernel is left alone until `synced` is called.
#[derive(Clone)]
pub struct Policies {
    mirror: Arc<Mirror<PolicyState>>,
    reading: watch::Sender<Reading>,
}

/// How far the source of the policies has come.
#[derive(Clone, Default, PartialEq)]
enum Reading {
    /// The node enforces none.
    #[default]
    Off,
    /// With the reason, if one is known.
    Behind(String),
    Current,
}

impl Policies {
    pub(crate) fn new(connection: SharedConnection) -> Self {
        Self { mirror: Mirror::new(connection), reading: watch::Sender::default() }
    }

    /// New pods wait for the next call of `synced`, and then for their rules.
    pub fn await_sync(&self) {
        self.reading.send_replace(Reading::Behind(String::new()));
    }

    /// Whether the kernel has rules, which before `synced` are those of an earlier process.
    pub async fn has_rules(&self) -> bool {
        blocking(|| Ok(Table::exists(TABLE))).await.unwrap_or(false)
    }

    /// Removes the rules that an earlier process left. For a node that does not call `synced`.
    pub async fn turn_off(&self) -> Result<(), Error> {
        blocking(|| Table::delete(TABLE)).await.context("remove the NetworkPolicies' rules")
    }

    /// Gives the pods that wait for `synced` a reason.
    pub fn explain_wait(&self, cause: &str) {
        self.reading.send_modify(|reading| {
            if let Reading::Behind(known) = reading {
                *known = format!(": {cause}");
            }
        });
    }

    pub fn set_policy(&self, name: Name, policy: Option<Arc<Policy>>) {
        self.mirror.edit(|state, changes| state.set_policy(name, policy, changes));
    }

    /// Until a pod of this node is set, the labels of its sandbox count.
    pub fn set_pod(&self, name: Name, pod: Option<Arc<Pod>>) {
        if self.mirror.read(|state| state.pod(&name) != pod.as_deref()) {
            self.mirror.edit(|state, changes| {
                state.keep_labels(&name);
                state.set_pod(name, pod, changes);
            });
        }
    }

    pub fn set_namespace(&self, name: &str, labels: Option<Labels>) {
        self.mirror.edit(|state, changes| state.set_namespace(name, labels, changes));
    }

    /// No policy can name a name server that is not a pod, so every pod may ask these.
    pub fn allow_name_server(&self, addresses: Vec<SocketAddr>) {
        self.mirror.edit(|state, changes| state.set_name_servers(addresses, changes));
    }

    /// Every policy, pod and namespace has been set.
    pub fn synced(&self) {
        self.reading.send_replace(Reading::Current);
        if !self.mirror.is_started() {
            task::spawn(links::filter_bridge());
            self.mirror.start();
        }
    }

    /// Returns once the changes so far are in the kernel. It waits for `synced`.
    pub async fn applied(&self) -> Result<(), Error> {
        match self.mirror.settled().await {
            State::Failed(cause) => Err(std::io::Error::other(cause)).context("write the NetworkPolicies' rules"),
            _ => Ok(()),
        }
    }

    /// The policies that select a running pod of this node, each with the directions that it limits.
    pub fn selecting(&self, pod: &Name) -> Vec<(Name, &'static [&'static str])> {
        let directions = |policy: &Policy| match (&policy.ingress, &policy.egress) {
            (Some(_), Some(_)) => &["Ingress", "Egress"][..],
            (Some(_), None) => &["Ingress"],
            (None, Some(_)) => &["Egress"],
            (None, None) => &[],
        };
        self.mirror.read(|state| {
            let policies = state.local_pods().find(|local| local.name == *pod).map(|local| state.selecting(local));
            policies.into_iter().flatten().map(|(name, policy)| (name.clone(), directions(policy))).collect()
        })
    }

    pub(crate) fn set_local_pod(&self, id: &SandboxId, pod: Option<LocalPod>) {
        if pod.is_some() || self.mirror.read(|state| state.local_pod(id).is_some()) {
            self.mirror.edit(|state, changes| state.set_local_pod(id, pod, changes));
        }
    }

    /// Returns once the rules for a new pod are in force, or says why a policy that selects it cannot be.
    pub(crate) async fn protect(&self, id: &SandboxId, passes_by_the_host: bool) -> Result<(), Error> {
        let mut reading = self.reading.subscribe();
        let caught_up = async { reading.wait_for(|reading| !matches!(reading, Reading::Behind(_))).await.is_ok() };
        tokio::time::timeout(FIRST_LIST_TIMEOUT, caught_up).await.ok();
        let reading = self.reading.borrow().clone();
        let state = match reading {
            Reading::Off => return Ok(()),
            Reading::Behind(cause) => return Err(Error::PoliciesUnknown(cause)),
            Reading::Current => self.mirror.settled().await,
        };
        // An earlier pod with the same address may have left connections, which would count as allowed.
        if let Some(pod) = self.mirror.read(|state| state.local_pod(id).filter(|_| state.needs_tables()).cloned())
            && let Err(cause) = blocking(move || conntrack::forget_addresses(&pod.addresses)).await
        {
            warn!("sandbox {id} may inherit the connections of an earlier pod: {cause}");
        }
        let selected = self.mirror.read(|state| {
            let pod = state.local_pod(id)?;
            Some((state.selecting(pod).next()?.0.clone(), pod.bridge_port.is_none()))
        });
        let Some((policy, is_on_cni)) = selected else { return Ok(()) };
        let cause = match state {
            State::Failed(cause) => format!("the kernel refuses the nftables table {TABLE}: {cause}"),
            _ if passes_by_the_host => "the CNI plugin takes the pod's packets past the host's rules".into(),
            _ => match blocking(move || bridge_filter::enable(is_on_cni)).await {
                Ok(()) => return Ok(()),
                Err(cause) => cause.to_string(),
            },
        };
        Err(Error::Unenforceable { policy, cause })
    }
}
