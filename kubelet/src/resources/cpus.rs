//! The static CPU policy: a Guaranteed container that asks for whole CPUs has them to itself.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use coracle_base::id::PodUid;
use coracle_base::quantity::Amount;
use k8s_openapi::api::core::v1::{Container, Pod};
use tokio::sync::watch;

use super::requests::{Qos, request};
use crate::config::{Config, CpuManagerPolicy, cpu_list, parse_bool};
use crate::saved_state::SavedState;
use crate::spec::{PodExt, Role};

const FORMAT: u32 = 1;
const UNSAVED: &str = "a restart may move containers to other CPUs";
const TOPOLOGY: &str = "/sys/devices/system/cpu";

type Set = BTreeSet<u16>;
/// By pod UID and container name.
type Assignments = BTreeMap<PodUid, BTreeMap<String, Set>>;

pub struct Cpus {
    /// None when the policy is `none`.
    policy: Option<Policy>,
    changes: watch::Sender<()>,
    /// None when the policy is `none`.
    assigned: Option<SavedState<Assignments>>,
}

struct Policy {
    /// The threads of each core.
    cores: BTreeSet<Set>,
    reserved: Set,
    /// No pod runs on the reserved CPUs.
    strict: bool,
    whole_cores: bool,
}

impl Cpus {
    /// It blocks.
    pub fn open(config: &Config, file: PathBuf) -> anyhow::Result<Self> {
        if config.cpu_manager_policy != CpuManagerPolicy::Static {
            return Ok(Self { policy: None, changes: <_>::default(), assigned: None });
        }
        let read = |path: String| cpu_list(&std::fs::read_to_string(format!("{TOPOLOGY}/{path}")).ok()?);
        let online = read("online".into()).with_context(|| format!("cannot read {TOPOLOGY}/online"))?;
        let core =
            |cpu: &u16| &read(format!("cpu{cpu}/topology/thread_siblings_list")).unwrap_or([*cpu].into()) & &online;
        let cores: BTreeSet<Set> = online.iter().map(core).collect();
        let reserved = config.reserved_system_cpus.as_deref().and_then(cpu_list).unwrap_or_else(|| {
            let reservations = [&config.kube_reserved, &config.system_reserved];
            let count = reservations.iter().filter_map(|of| of.get("cpu")).copied().sum::<Amount>().whole();
            cores.iter().flatten().take(count as usize).copied().collect()
        });
        ensure!(
            !reserved.is_empty(),
            "cpuManagerPolicy static needs reservedSystemCPUs, or cpu in kubeReserved or systemReserved"
        );
        let mut options = config.cpu_manager_policy_options.clone();
        let mut option = |name| options.remove(name).is_some_and(|value| parse_bool(&value) == Some(true));
        let strict = option("strict-cpu-reservation");
        let whole_cores = option("full-pcpus-only");
        for name in options.keys() {
            tracing::warn!("cpuManagerPolicyOptions.{name} is not implemented, and has no effect");
        }
        let assigned = SavedState::<Assignments>::load(file, FORMAT);
        let usable = &online - &reserved;
        assigned.lock().retain(|_, containers| containers.values().all(|cpus| cpus.is_subset(&usable)));
        Ok(Self {
            policy: Some(Policy { cores, reserved, strict, whole_cores }),
            changes: <_>::default(),
            assigned: Some(assigned),
        })
    }

    /// Changes when the CPUs that are left for sharing do.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn has_exclusive(&self, uid: &PodUid) -> bool {
        self.assigned.as_ref().is_some_and(|assigned| assigned.lock().contains_key(uid))
    }

    pub fn is_static(&self) -> bool {
        self.policy.is_some()
    }

    /// The CPUs that are a container's own.
    pub fn exclusive(&self, uid: &PodUid, container: &str) -> Option<Set> {
        self.assigned.as_ref()?.lock().get(uid)?.get(container).cloned()
    }

    /// The CPUs that containers can be given for their own.
    pub fn assignable(&self) -> Set {
        self.policy.as_ref().map(|policy| &policy.all() - &policy.reserved).unwrap_or_default()
    }

    /// The CPUs that a container may run on, as the kernel lists them, and whether they are its own.
    pub fn of(&self, uid: &PodUid, container: &str) -> (String, bool) {
        let (Some(policy), Some(assigned)) = (&self.policy, &self.assigned) else { return (String::new(), false) };
        let own = self.exclusive(uid, container);
        let exclusive = own.is_some();
        let pool = if policy.strict { self.assignable() } else { policy.all() };
        let cpus = own.unwrap_or_else(|| &pool - &taken(&assigned.lock()));
        (cpus.iter().map(u16::to_string).collect::<Vec<_>>().join(","), exclusive)
    }

    /// Sets CPUs aside for each container of the pod that is due some. It fails only if too few are free.
    pub async fn assign(&self, pod: &Pod) -> Result<(), String> {
        let (Some(policy), Some(state)) = (&self.policy, &self.assigned) else { return Ok(()) };
        {
            let mut assigned = state.lock();
            if assigned.contains_key(&pod.pod_uid()) {
                return Ok(());
            }
            let chosen = policy.choose(pod, &self.assignable() - &taken(&assigned))?;
            if chosen.is_empty() {
                return Ok(());
            }
            assigned.insert(pod.pod_uid(), chosen);
        }
        self.changes.send_replace(());
        // The task only logs, so it has no result.
        let _ = state.save_or_warn(UNSAVED).await;
        Ok(())
    }

    /// The UIDs of the pods that have CPUs of their own.
    pub fn holders(&self) -> Vec<PodUid> {
        self.assigned.as_ref().map(|assigned| assigned.lock().keys().cloned().collect()).unwrap_or_default()
    }

    /// Frees the CPUs of the pods that are not to be kept.
    pub fn retain(&self, keep: impl Fn(&PodUid) -> bool) {
        let Some(state) = &self.assigned else { return };
        if state.lock().extract_if(.., |uid, _| !keep(uid)).count() > 0 {
            self.changes.send_replace(());
            state.save_or_warn(UNSAVED);
        }
    }
}

fn taken(assigned: &Assignments) -> Set {
    assigned.values().flat_map(BTreeMap::values).flatten().copied().collect()
}

impl Policy {
    fn all(&self) -> Set {
        self.cores.iter().flatten().copied().collect()
    }

    fn choose(&self, pod: &Pod, mut free: Set) -> Result<BTreeMap<String, Set>, String> {
        let whole = |container: &Container| {
            let milli = request(&container.resources, "cpu").milli();
            let due =
                milli > 0 && milli % 1000 == 0 && Qos::of(pod) == Qos::Guaranteed && pod.spec().resources.is_none();
            due.then_some(milli as usize / 1000)
        };
        let mut chosen = BTreeMap::new();
        for member in pod.members() {
            let Some(count) = whole(&member.container) else { continue };
            let cpus = self.pick(count, &free)?;
            // An init container has ended by the time the later ones need its CPUs.
            if member.role != Role::Init {
                free = &free - &cpus;
            }
            chosen.insert(member.name().to_owned(), cpus);
        }
        if self.strict && !chosen.is_empty() && free.is_empty() {
            return Err("no CPU would be left for the other containers".to_owned());
        }
        Ok(chosen)
    }

    /// Whole cores first; then single threads, from cores that are already broken into.
    fn pick(&self, count: usize, free: &Set) -> Result<Set, String> {
        let mut picked = Set::new();
        for core in self.cores.iter().filter(|core| core.is_subset(free)) {
            if picked.len() + core.len() <= count {
                picked.extend(core);
            }
        }
        if self.whole_cores && picked.len() < count {
            return Err(format!("SMT Alignment Error: {count} cpus cannot be made of whole free cores"));
        }
        let mut rest: Vec<Set> = self.cores.iter().map(|core| &(core & free) - &picked).collect();
        rest.sort_by_key(Set::len);
        picked.extend(rest.iter().flatten().take(count - picked.len()));
        if picked.len() < count {
            return Err(format!(
                "not enough cpus available to satisfy request: requested={count}, available={}",
                free.len()
            ));
        }
        Ok(picked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::pod;

    #[test]
    fn whole_cores_come_first_and_init_containers_lend_their_cpus() {
        let cores = [[0, 4], [1, 5], [2, 6], [3, 7]].map(Set::from).into();
        let policy = Policy { cores, reserved: [0].into(), strict: false, whole_cores: false };
        let asks = |name: &str, cpu: &str| {
            format!("{{name: {name}, resources: {{requests: &{name} {{cpu: {cpu}, memory: 1Gi}}, limits: *{name}}}}}")
        };
        let init = asks("init", "2");
        let a = asks("a", "3");
        let b = asks("b", "2");
        let c = asks("c", "1500m");
        let pod = pod(&format!("initContainers: [{init}], containers: [{a}, {b}, {c}]"));
        let chosen = policy.choose(&pod, &policy.all() - &policy.reserved).unwrap();
        let listed: Vec<_> = chosen.iter().map(|(name, cpus)| format!("{name} {cpus:?}")).collect();
        assert_eq!(listed, ["a {1, 4, 5}", "b {2, 6}", "init {1, 5}"]);
        assert!(policy.choose(&pod, [1, 2, 3, 4].into()).unwrap_err().contains("requested=2, available=1"));
    }
}
