//! Chooses the network for each pod, and says whether there is one. `detach` undoes it from the pod's record.

mod between_nodes;
mod detach;
mod enrol;

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use coracle_base::id::SandboxId;
use coracle_base::task;
use ipnet::{IpNet, Ipv4Net};
use tokio::sync::RwLock;
use tracing::warn;

use crate::bridge::{Bridge, links, self_test};
use crate::cni::{self, Chain, Plugins};
use crate::error::{Context, Error, locked, off_thread};
use crate::netfilter::SharedConnection;
use crate::options::Options;
use crate::overlay::Overlay;
use crate::pod::PodNetwork;
use crate::policy::Policies;
use crate::record::{Attachment, Found, Records};
use crate::services::Services;

const DEFAULT_SUBNET: IpNet = IpNet::V4(Ipv4Net::new_assert(std::net::Ipv4Addr::new(10, 87, 0, 0), 16));
/// How long the plugins' word that they are ready holds.
const STATUS_LIFETIME: Duration = Duration::from_secs(5);

/// A handle to the node's pod network.
#[derive(Clone)]
pub struct Network(Arc<Inner>);

struct Inner {
    options: Options,
    records: Records,
    plugins: Plugins,
    bridge: Bridge,
    services: Services,
    policies: Policies,
    overlay: tokio::sync::Mutex<Overlay>,
    /// Whether a new pod would get the bridge, as last seen.
    uses_bridge: tokio::sync::watch::Sender<bool>,
    builtin: AtomicBool,
    pod_cidr: Mutex<Vec<IpNet>>,
    /// The pods that an earlier process attached.
    inherited: OnceLock<Vec<SandboxId>>,
    /// The sandboxes whose removal has begun and not yet succeeded.
    detaching: Mutex<HashMap<SandboxId, detach::Progress>>,
    plugins_ready_at: Mutex<Option<Instant>>,
    /// ADD and DEL share it, and GC needs it alone.
    cni_calls: RwLock<()>,
    is_gc_due: AtomicBool,
    /// Kept until the first GC.
    live_at_start: Mutex<Vec<SandboxId>>,
}

enum Backend {
    Cni(Chain),
    Bridge(Vec<IpNet>),
}

impl Network {
    /// Reads and changes nothing.
    pub fn new(options: Options) -> Self {
        let connection = SharedConnection::default();
        Self(Arc::new(Inner {
            records: Records(options.state_dir.join("pods")),
            plugins: Plugins { folders: options.cni_bin_dirs.clone() },
            bridge: Bridge::new(&options),
            services: Services::new(connection.clone()),
            policies: Policies::new(connection),
            overlay: Overlay::new(&options).into(),
            uses_bridge: <_>::default(),
            builtin: options.builtin.into(),
            pod_cidr: Mutex::default(),
            inherited: OnceLock::new(),
            detaching: Mutex::default(),
            plugins_ready_at: Mutex::default(),
            cni_calls: RwLock::default(),
            is_gc_due: false.into(),
            live_at_start: Mutex::default(),
            options,
        }))
    }

    pub fn services(&self) -> Services {
        self.0.services.clone()
    }

    pub fn policies(&self) -> Policies {
        self.0.policies.clone()
    }

    /// Fails if a later release has written any record. It only reads, and it blocks.
    pub fn check_format(&self) -> Result<(), Error> {
        let records = &self.0.records;
        let mut errors = records.ids().into_iter().filter_map(|id| records.read(&id).err());
        errors.find(|error| matches!(error, Error::NewerFormat { .. })).map_or(Ok(()), Err)
    }

    /// Takes over the pods of earlier processes. Call it once, when no other process can attach a pod any more.
    pub async fn recover(&self) -> Result<(), Error> {
        let network = self.clone();
        let read = move || {
            network.check_format()?;
            let Inner { records, inherited, .. } = &*network.0;
            let mut leases = BTreeMap::new();
            for id in inherited.get_or_init(|| records.ids()) {
                match records.read(id) {
                    Ok(Found::Whole(Attachment::Bridge(lease), _)) => _ = leases.insert(id.clone(), lease),
                    Ok(_) => {}
                    Err(cause) => warn!("the address of sandbox {id} is unknown: {cause}"),
                }
            }
            Ok(leases)
        };
        let leases = off_thread(read).await?;
        self.0.overlay.lock().await.recover(&self.0.bridge).await;
        self.0.bridge.recover(leases).await;
        Ok(())
    }

    /// Whether the built-in bridge serves while there is no CNI configuration.
    pub fn use_builtin(&self, builtin: bool) {
        self.0.builtin.store(builtin, Relaxed);
    }

    /// Takes the node's pod ranges, separated by commas.
    pub fn set_pod_cidr(&self, list: &str) -> Result<(), Error> {
        let ranges = list.split(',').map(str::trim).filter(|range| !range.is_empty()).map(str::parse);
        let ranges =
            ranges.collect::<Result<_, _>>().map_err(|_| Error::Invalid { what: "pod CIDR", value: list.into() })?;
        *locked(&self.0.pod_cidr) = ranges;
        Ok(())
    }

    /// The node's pod ranges, if it knows them and the bridge takes its addresses from them.
    fn pod_cidr_in_use(&self) -> Option<Vec<IpNet>> {
        let ranges: Vec<_> = locked(&self.0.pod_cidr).iter().map(IpNet::trunc).collect();
        (!ranges.is_empty() && self.0.options.subnets.is_empty()).then_some(ranges)
    }

    /// The sandboxes on the bridge that have an address from an earlier pod range.
    pub fn outside_pod_cidr(&self) -> Vec<SandboxId> {
        self.pod_cidr_in_use().map(|ranges| self.0.bridge.outside(&ranges)).unwrap_or_default()
    }

    /// Takes from the bridge its own addresses in earlier pod ranges.
    pub async fn leave_old_ranges(&self) -> Result<(), Error> {
        let Some(ranges) = self.pod_cidr_in_use() else { return Ok(()) };
        links::remove_other_gateways(&ranges).await.context("remove the bridge's address in an earlier pod range")
    }

    /// Whether a pod could be attached now, or why not.
    pub async fn ready(&self) -> Result<(), Error> {
        let Inner { plugins, plugins_ready_at, .. } = &*self.0;
        let Backend::Cni(chain) = self.backend().await? else { return Ok(()) };
        if !chain.has_status_and_gc() || locked(plugins_ready_at).is_some_and(|at| at.elapsed() < STATUS_LIFETIME) {
            return Ok(());
        }
        plugins.status(&plugins.agree_on_version(chain).await?).await?;
        *locked(plugins_ready_at) = Some(Instant::now());
        // The network was missing or not ready when its garbage was first due.
        if self.0.is_gc_due.load(Relaxed) {
            let network = self.clone();
            task::spawn(async move { network.collect_garbage().await });
        }
        Ok(())
    }

    /// Describes the network that a pod would get, or says what it lacks. Nothing on the host changes.
    pub async fn diagnose(&self) -> Result<String, Error> {
        match self.backend().await {
            Ok(Backend::Cni(chain)) => Ok(format!("CNI, with {}", self.0.plugins.installed(&chain).await?.join(", "))),
            // The cluster gives the range once the node has registered.
            Ok(Backend::Bridge(_)) | Err(Error::NoSubnet) => {
                self_test::run(DEFAULT_SUBNET).await.map(|()| "the built-in bridge".into())
            }
            Err(error) => Err(error),
        }
    }

    /// The ranges from which a new pod would get its addresses, if the built-in bridge would give them.
    pub async fn bridge_subnets(&self) -> Option<Vec<IpNet>> {
        match self.backend().await {
            Ok(Backend::Bridge(subnets)) => Some(subnets),
            _ => None,
        }
    }

    /// The configuration is read at each use, so it is never stale.
    async fn current_chain(&self) -> Result<Chain, Error> {
        let folder = self.0.options.cni_conf_dir.clone();
        off_thread(move || cni::config::find(&folder)).await
    }

    async fn backend(&self) -> Result<Backend, Error> {
        let options = &self.0.options;
        let chain = self.current_chain().await;
        let uses_bridge = matches!(chain, Err(Error::NoConfiguration(_))) && self.0.builtin.load(Relaxed);
        self.0.uses_bridge.send_if_modified(|known| std::mem::replace(known, uses_bridge) != uses_bridge);
        match chain {
            _ if uses_bridge => {
                let pod_cidr = locked(&self.0.pod_cidr).clone();
                let fallback = if options.await_pod_cidr { vec![] } else { vec![DEFAULT_SUBNET] };
                let subnets = [options.subnets.clone(), pod_cidr, fallback].into_iter().find(|list| !list.is_empty());
                subnets.map(Backend::Bridge).ok_or(Error::NoSubnet)
            }
            chain => chain.map(Backend::Cni),
        }
    }

    /// Gives the pod `eth0`, and returns its addresses, IPv4 first.
    ///
    /// A failure is undone before it is returned. If the call is dropped, `detach` undoes what it did.
    pub async fn attach(&self, pod: &PodNetwork) -> Result<Vec<IpAddr>, Error> {
        self.undo(&pod.id).await?;
        let mut attached = self.connect(pod).await;
        match &mut attached {
            Ok(addresses) => addresses.sort_by_key(IpAddr::is_ipv6),
            Err(_) => {
                if let Err(cause) = self.detach(&pod.id).await {
                    warn!("cannot undo the network of pod {}/{}: {cause}", pod.namespace, pod.name);
                }
            }
        }
        attached
    }

    async fn connect(&self, pod: &PodNetwork) -> Result<Vec<IpAddr>, Error> {
        let Inner { records, bridge, plugins, cni_calls, .. } = &*self.0;
        match self.backend().await? {
            Backend::Cni(chain) => {
                let chain = plugins.agree_on_version(chain).await?.for_pod(pod)?;
                // What plugins want of the annotations is in the chain by now.
                let kept = Box::new(PodNetwork { annotations: <_>::default(), ..pod.clone() });
                let _no_gc = cni_calls.read().await;
                records.begin(&pod.id, &Attachment::Cni { pod: kept, chain: chain.clone() }).await?;
                let result = plugins.add(&chain, pod, records.path(&pod.id, "log")).await?;
                records.add_result(&pod.id, &result).await?;
                let addresses = chain.addresses(&result)?;
                self.enrol(pod, &addresses, enrol::Link::of_cni_result(&result)).await?;
                Ok(addresses)
            }
            Backend::Bridge(subnets) => {
                let lease = bridge.reserve(pod, &subnets)?;
                records.begin(&pod.id, &Attachment::Bridge(lease.clone())).await?;
                bridge.connect(pod, &lease).await?;
                let addresses: Vec<_> = lease.addresses.iter().map(IpNet::addr).collect();
                self.enrol(pod, &addresses, enrol::Link::BuiltinBridge).await?;
                Ok(addresses)
            }
        }
    }
}
