//! Chooses the network for each pod, and undoes it from its record.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use futures::StreamExt;
use ipnet::{IpNet, Ipv4Net};
use tracing::warn;

use crate::bridge::Bridge;
use crate::cni::{Chain, Plugins};
use crate::record::{self, Attachment, Found, Records};
use crate::{Error, PodNetwork};

const DEFAULT_SUBNET: IpNet = IpNet::V4(Ipv4Net::new_assert(std::net::Ipv4Addr::new(10, 87, 0, 0), 16));
/// How many pods are cleared at once after a reboot.
const SWEEP_WIDTH: usize = 4;

#[derive(Clone, Debug)]
pub struct Options {
    /// Must outlive a reboot, as the plugins' address leases do.
    pub state_dir: PathBuf,
    pub cni_conf_dir: PathBuf,
    pub cni_bin_dirs: Vec<PathBuf>,
    /// Whether the built-in bridge serves while there is no CNI configuration.
    pub builtin: bool,
    /// The bridge's ranges. Without any it takes the pod CIDR, or else 10.87.0.0/16.
    pub subnets: Vec<IpNet>,
    /// Whether the bridge waits for a pod CIDR rather than take its default range.
    pub await_pod_cidr: bool,
    /// Destinations that see a pod's own address.
    pub no_masquerade: Vec<IpNet>,
    pub mtu: Option<u32>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            state_dir: "/var/lib/coracle/net".into(),
            cni_conf_dir: "/etc/cni/net.d".into(),
            cni_bin_dirs: vec!["/opt/cni/bin".into(), "/usr/lib/cni".into(), "/usr/libexec/cni".into()],
            builtin: false,
            subnets: Vec::new(),
            await_pod_cidr: false,
            no_masquerade: Vec::new(),
            mtu: None,
        }
    }
}

#[derive(Clone)]
pub struct Network(Arc<Inner>);

struct Inner {
    options: Options,
    records: Records,
    builtin: AtomicBool,
    pod_cidr: Mutex<Vec<IpNet>>,
    bridge: Bridge,
    /// The pods that an earlier process attached.
    inherited: Vec<String>,
}

enum Way {
    Cni(Chain),
    Bridge(Vec<IpNet>),
}

impl Network {
    /// Reads the records of earlier runs. Nothing on the host changes until a pod is attached.
    pub fn open(options: Options) -> Self {
        let records = Records(options.state_dir.join("pods"));
        let inherited = records.ids();
        let leases = inherited.iter().filter_map(|id| match records.read(id) {
            Ok(Found::Whole(Attachment::Bridge(lease), _)) => Some((id.clone(), lease)),
            _ => None,
        });
        let bridge = Bridge::new(&options, leases.collect());
        let builtin = options.builtin.into();
        Self(Arc::new(Inner { options, records, builtin, pod_cidr: <_>::default(), bridge, inherited }))
    }

    pub fn use_builtin(&self, builtin: bool) {
        self.0.builtin.store(builtin, Relaxed);
    }

    /// Takes the node's pod ranges, separated by commas.
    pub fn set_pod_cidr(&self, list: &str) -> Result<(), Error> {
        let ranges = list.split(',').map(str::trim).filter(|range| !range.is_empty()).map(str::parse);
        let ranges =
            ranges.collect::<Result<_, _>>().map_err(|_| Error::Invalid { what: "pod CIDR", value: list.into() })?;
        *self.0.pod_cidr.lock().unwrap_or_else(PoisonError::into_inner) = ranges;
        Ok(())
    }

    /// Whether a pod could be attached now, or why not.
    pub fn ready(&self) -> Result<(), String> {
        self.way().map(drop).map_err(|error| error.to_string())
    }

    /// Describes the network that a pod would get, or says what it lacks. Nothing on the host changes.
    pub async fn try_out(&self) -> Result<String, Error> {
        match self.way() {
            Ok(Way::Cni(chain)) => Ok(format!("CNI, with {}", self.plugins("trial").installed(&chain)?.join(", "))),
            // The cluster gives the range once the node has registered.
            Ok(Way::Bridge(_)) | Err(Error::NoSubnet) => {
                crate::bridge::trial::run(DEFAULT_SUBNET).await.map(|()| "the built-in bridge".into())
            }
            Err(error) => Err(error),
        }
    }

    /// The configuration is read at each use, so it is never stale.
    fn way(&self) -> Result<Way, Error> {
        let options = &self.0.options;
        match Chain::find(&options.cni_conf_dir) {
            Err(Error::NoConfiguration(_)) if self.0.builtin.load(Relaxed) => {
                let pod_cidr = self.0.pod_cidr.lock().unwrap_or_else(PoisonError::into_inner).clone();
                let fallback = if options.await_pod_cidr { vec![] } else { vec![DEFAULT_SUBNET] };
                let subnets = [options.subnets.clone(), pod_cidr, fallback].into_iter().find(|list| !list.is_empty());
                subnets.map(Way::Bridge).ok_or(Error::NoSubnet)
            }
            chain => chain.map(Way::Cni),
        }
    }

    fn plugins(&self, id: &str) -> Plugins<'_> {
        Plugins { folders: &self.0.options.cni_bin_dirs, log: self.0.records.path(id, "log") }
    }

    /// Gives the pod `eth0`, and returns its addresses, IPv4 first.
    ///
    /// A failure is undone before it is returned. If the call is dropped, `detach` undoes what it did.
    pub async fn attach(&self, pod: &PodNetwork) -> Result<Vec<IpAddr>, Error> {
        self.detach(&pod.id).await?;
        let mut attached = self.take(pod).await;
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

    async fn take(&self, pod: &PodNetwork) -> Result<Vec<IpAddr>, Error> {
        let Inner { records, bridge, .. } = &*self.0;
        match self.way()? {
            Way::Cni(chain) => {
                let chain = chain.for_pod(pod)?;
                // What plugins want of the annotations is in the chain by now.
                let kept = Box::new(PodNetwork { annotations: <_>::default(), ..pod.clone() });
                records.begin(&pod.id, &Attachment::Cni { pod: kept, chain: chain.clone() }).await?;
                let result = self.plugins(&pod.id).add(&chain, pod).await?;
                records.add_result(&pod.id, &result).await?;
                chain.addresses(&result)
            }
            Way::Bridge(subnets) => {
                let lease = bridge.reserve(pod, &subnets).await?;
                records.begin(&pod.id, &Attachment::Bridge(lease.clone())).await?;
                bridge.connect(pod, &lease).await?;
                Ok(lease.addresses.iter().map(IpNet::addr).collect())
            }
        }
    }

    /// Takes back all that the pod was given. It succeeds for an unknown pod, and after its namespace is gone.
    pub async fn detach(&self, id: &str) -> Result<(), Error> {
        record::check_id(id)?;
        let Inner { records, bridge, options, .. } = &*self.0;
        bridge.release(id).await?;
        match records.read(id)? {
            Found::Nothing => return Ok(()),
            Found::Whole(Attachment::Bridge(_), _) => {}
            Found::Whole(Attachment::Cni { pod, chain }, result) => {
                self.plugins(id).delete(&chain, &pod, result).await?;
                if self.0.inherited.iter().any(|inherited| inherited == id) {
                    chain.free_nameless_addresses().await;
                }
            }
            Found::Damaged => {
                warn!("{} is damaged; the pod is taken off the current network", records.path(id, "json").display());
                if let Ok(chain) = Chain::find(&options.cni_conf_dir) {
                    let pod = PodNetwork { id: id.to_owned(), ..<_>::default() };
                    if let Err(cause) = self.plugins(id).delete(&chain, &pod, None).await {
                        warn!("sandbox {id} may keep its address: {cause}");
                    }
                    chain.free_nameless_addresses().await;
                }
            }
        }
        records.remove(id).await
    }

    /// Detaches each pod that an earlier process attached, unless it is `live`.
    pub async fn retain(&self, live: &HashSet<String>) {
        let dead: Vec<_> = self.0.inherited.iter().filter(|id| !live.contains(*id)).cloned().collect();
        let detach = |id: String| async move {
            if let Err(cause) = self.detach(&id).await {
                warn!("cannot free the network of dead sandbox {id}: {cause}");
            }
        };
        futures::stream::iter(dead).for_each_concurrent(SWEEP_WIDTH, detach).await;
    }

    /// Detaches every pod, and removes the built-in bridge and its rules.
    pub async fn dismantle(&self) -> Result<(), Error> {
        let mut detached = Ok(());
        for id in self.0.records.ids() {
            detached = detached.and(self.detach(&id).await);
        }
        detached?;
        self.0.bridge.dismantle().await?;
        let _ = [&self.0.records.0, &self.0.options.state_dir].map(std::fs::remove_dir);
        Ok(())
    }
}
