//! Tables of upstream's choices, and random machines on which random pods come and go.

use coracle_base::id::PodUid;
use fastrand::Rng;

use super::cpus::CpuPolicy;
use super::hints::{self, Hint, Supply};
use super::memory::MemoryPolicy;
use super::plan::{Assignments, Planner, Scope};
use super::request::{Request, Unplaced, peak, requests_of};
use super::topology::{CpuSet, NodeSet, NumaNode, Topology};
use crate::config::TopologyPolicy::{self, BestEffort, Restricted, SingleNode};

const PAGES: &str = "hugepages-2Mi";

/// Two nodes share a socket. Each has 100 bytes, 10 in huge pages, and two caches. A core's threads are neighbours.
fn machine(nodes: u16, cores: u16, threads: u16) -> Topology {
    let per_node = cores * threads;
    let groups = |size: u16| -> Vec<CpuSet> {
        let all: Vec<u16> = (0..nodes * per_node).collect();
        all.chunks(size.into()).map(|chunk| chunk.iter().copied().collect()).collect()
    };
    let distance = |from: u16, to: u16| 10 + u32::from(from != to) + 10 * u32::from(from / 2 != to / 2);
    let node = |(id, cpus): (u16, CpuSet)| NumaNode {
        id: id.into(),
        cpus,
        memory: [("memory".into(), 100), (PAGES.into(), 10)].into(),
        distances: (0..nodes).map(|to| distance(id, to)).collect(),
    };
    let numa = (0..).zip(groups(per_node)).map(node).collect();
    Topology::new(numa, groups(2 * per_node), groups(per_node / 2), groups(threads))
}

fn planner(topology: Topology) -> Planner {
    let cpus = CpuPolicy { assignable: &topology.all_cpus() - &[0].into(), ..CpuPolicy::default() };
    let memory = MemoryPolicy::new(&Default::default(), &topology);
    Planner { topology, cpus: Some(cpus), memory: Some(memory), prefers_closest: false }
}

fn asks(container: &str, cpus: usize, memory: u64) -> Request {
    let is_init = container.starts_with("init");
    Request { container: container.into(), is_init, cpus, memory: [("memory".into(), memory)].into() }
}

/// Places a pod as admission does, and leaves nothing of one that is refused.
fn admit(
    planner: &Planner,
    held: &mut Assignments,
    uid: &str,
    requests: &[Request],
    devices: &[Supply],
    (policy, as_one): (TopologyPolicy, bool),
) -> Result<Option<NodeSet>, Unplaced> {
    let mut after = held.clone();
    let mut nodes = None;
    let size = if as_one { requests.len() } else { 1 };
    for (at, together) in requests.chunks(size).enumerate() {
        let scope = Scope { uid: &uid.into(), earlier: &requests[..at], requests: together, devices, policy };
        nodes = planner.place(&mut after, &scope).map_err(|failure| failure.cause)?;
    }
    *held = after;
    Ok(nodes)
}

fn device_on(free: &[i64]) -> Supply {
    let free: Vec<_> = free.iter().copied().map(NodeSet::of).collect();
    Supply { wanted: 1, all: free.clone(), free, own: Vec::new() }
}

#[test]
fn only_guaranteed_pods_are_pinned_and_only_to_whole_cpus() {
    let asks = |name: &str, cpu: &str| {
        format!(
            "{{name: {name}, resources: {{requests: &{name} {{cpu: {cpu}, memory: 1Ki, {PAGES}: 2Mi}}, limits: *{name}}}}}"
        )
    };
    let pinned = |more: &str| {
        let spec = format!("initContainers: [{}], containers: [{}{more}]", asks("i", "2"), asks("a", "1500m"));
        let requests = requests_of(&crate::spec::pod(&spec));
        requests.iter().map(|request| (request.is_init, request.cpus, request.memory.len())).collect::<Vec<_>>()
    };
    assert_eq!(pinned(""), [(true, 2, 2), (false, 0, 2)]);
    assert_eq!(pinned(", {name: b}"), [(true, 0, 0), (false, 0, 0), (false, 0, 0)]);
}

#[test]
fn each_cpu_option_changes_the_choice() {
    let topology = machine(2, 4, 2);
    let free = &topology.all_cpus() - &[0].into();
    let plain = CpuPolicy::default;
    for (policy, count, want) in [
        (plain(), 3, "{1, 2, 3}"),
        (plain(), 4, "{2, 3, 4, 5}"),
        (plain(), 10, "{2, 3, 8, 9, 10, 11, 12, 13, 14, 15}"),
        (plain(), 16, "not enough cpus available to satisfy request: requested=16, available=15"),
        (CpuPolicy { prefers_one_cache: true, ..plain() }, 4, "{4, 5, 6, 7}"),
        (CpuPolicy { prefers_one_cache: true, ..plain() }, 2, "{2, 3}"),
        (CpuPolicy { distributes: true, ..plain() }, 10, "{1, 2, 3, 4, 5, 8, 9, 10, 11, 12}"),
        (CpuPolicy { distributes: true, whole_cores: true, ..plain() }, 10, "{2, 3, 4, 5, 8, 9, 10, 11, 12, 13}"),
        (
            CpuPolicy { whole_cores: true, ..plain() },
            3,
            "SMT Alignment Error: requested 3 cpus not multiple cpus per core = 2",
        ),
    ] {
        let picked = policy.pick(&topology, count, &policy.usable(&topology, free.clone()), None);
        assert_eq!(picked.map_or_else(|cause| cause.to_string(), |cpus| format!("{cpus:?}")), want);
    }
}

#[test]
fn policies_differ_in_what_they_refuse() {
    let planner = planner(machine(2, 4, 1));
    let outcome = |cpus, memory, devices: &[Supply], policy| {
        let placed = admit(&planner, &mut <_>::default(), "u", &[asks("a", cpus, memory)], devices, (policy, false));
        placed.ok().flatten().map(|nodes| nodes.0)
    };
    for (cpus, memory, devices, want) in [
        (1, 10, vec![], [Some(0b01); 3]),
        (1, 10, vec![device_on(&[1])], [Some(0b10); 3]),
        (4, 10, vec![device_on(&[0])], [Some(0b01), None, None]),
        (5, 150, vec![], [Some(0b11), Some(0b11), None]),
        (5, 10, vec![], [Some(0b11), None, None]),
    ] {
        assert_eq!([BestEffort, Restricted, SingleNode].map(|policy| outcome(cpus, memory, &devices, policy)), want);
    }
}

#[test]
fn the_closest_nodes_are_preferred_on_request() {
    let mut planner = planner(machine(4, 4, 1));
    for (prefers_closest, want) in [(false, 0b0110), (true, 0b1100)] {
        planner.prefers_closest = prefers_closest;
        let placed = admit(&planner, &mut <_>::default(), "u", &[asks("a", 8, 150)], &[], (Restricted, false));
        assert_eq!(placed, Ok(Some(NodeSet(want))));
    }
}

#[test]
fn init_containers_lend_what_they_had_and_groups_do_not_overlap() {
    let planner = planner(machine(2, 4, 1));
    let held = &mut Assignments::default();
    let pod = [asks("init", 3, 90), asks("a", 2, 60), asks("b", 1, 40)];
    assert_eq!(admit(&planner, held, "u", &pod, &[], (SingleNode, false)), Ok(Some(NodeSet(1))));
    assert_eq!(held.taken_cpus(), [1, 2, 3].into());

    let unaligned = (TopologyPolicy::None, true);
    let held = &mut Assignments::default();
    admit(&planner, held, "small", &[asks("a", 0, 10)], &[], unaligned).unwrap();
    let refused = admit(&planner, held, "wide", &[asks("a", 0, 150)], &[], unaligned).unwrap_err();
    assert!(refused.to_string().contains("no NUMA nodes with enough memory"));
    held.memory.clear();
    admit(&planner, held, "wide", &[asks("a", 0, 150)], &[], unaligned).unwrap();
    assert_eq!(admit(&planner, held, "small", &[asks("a", 0, 10)], &[], (SingleNode, true)), Err(Unplaced::Affinity));
    admit(&planner, held, "small", &[asks("a", 0, 10)], &[], unaligned).unwrap();
    assert_eq!(held.memory_of(&"small".into(), "a").unwrap().nodes, NodeSet(0b11));
}

/// The definition: every combination of one hint from each list is merged, and the best of those wins.
fn best_of_all_combinations(topology: &Topology, lists: &[Vec<Hint>]) -> Hint {
    let all = topology.all_nodes();
    let mut combinations = vec![Vec::new()];
    for list in lists.iter().filter(|list| !list.is_empty()) {
        let longer = |start: &Vec<Hint>| list.iter().map(|hint| [&start[..], &[*hint]].concat()).collect::<Vec<_>>();
        combinations = combinations.iter().flat_map(longer).collect();
    }
    let merged = combinations.iter().map(|hints| Hint {
        nodes: hints.iter().fold(all, |nodes, hint| nodes & hint.nodes),
        is_preferred: !lists.iter().any(Vec::is_empty)
            && hints.iter().all(|hint| hint.is_preferred && hint.nodes == hints[0].nodes),
    });
    let needed = lists.iter().filter_map(|list| list.iter().map(|hint| hint.nodes.count()).min()).max().unwrap_or(0);
    let order = |hint: &Hint| match hint.nodes.count() {
        count if hint.is_preferred => (0, count, hint.nodes),
        count if count <= needed => (1, needed - count, hint.nodes),
        count => (2, count, hint.nodes),
    };
    merged.filter(|hint| hint.nodes.count() > 0).min_by_key(order).unwrap_or(Hint { nodes: all, is_preferred: false })
}

#[test]
fn merging_gives_what_trying_every_combination_would() {
    for seed in 0..1500 {
        let mut random = Rng::with_seed(seed);
        let topology = machine(random.u16(1..5), 2, 1);
        let mut lists = vec![Vec::new(); random.usize(..4)];
        for list in &mut lists {
            for nodes in &topology.candidates {
                let hint = Hint { nodes: *nodes, is_preferred: random.bool() };
                list.extend(random.bool().then_some(hint));
            }
        }
        let merged = match hints::preferred(&topology, &lists, false) {
            Some(nodes) => Hint { nodes, is_preferred: true },
            None => Hint { nodes: hints::compromise(&topology, &lists, false), is_preferred: false },
        };
        assert_eq!(merged, best_of_all_combinations(&topology, &lists), "seed {seed}");
    }
}

/// Every combination would be about 128 to the power of 24.
#[test]
fn many_nodes_and_kinds_of_device_are_merged() {
    let devices: Vec<_> = (0..24).map(|kind| device_on(&[kind % 8])).collect();
    for (nodes, candidates) in [(8, 255), (10, 1023), (16, 697), (64, 65)] {
        let planner = planner(machine(nodes, 2, 1));
        assert_eq!(planner.topology.candidates.len(), candidates);
        let place = |policy| admit(&planner, &mut <_>::default(), "u", &[asks("a", 1, 1)], &devices, (policy, true));
        assert_eq!(place(Restricted), Err(Unplaced::Affinity));
        assert!(place(BestEffort).is_ok());
    }
}

fn random_pod(random: &mut Rng) -> Vec<Request> {
    let count = random.usize(1..5);
    let container = |at: usize| {
        let name = if at + 1 < count && random.bool() { "init" } else { "lasting" };
        let most = if random.u8(..8) == 0 { 4 } else { 1 };
        let mut request = asks(&format!("{name}{at}"), random.usize(..=2 * most), random.u64(1..=40 * most as u64));
        if random.u8(..4) == 0 {
            request.memory.insert(PAGES.into(), random.u64(1..8));
        }
        request
    };
    (0..count).map(container).collect()
}

fn assert_nothing_is_given_twice(held: &Assignments) {
    let mut taken = CpuSet::new();
    for containers in held.cpus.values() {
        let own: CpuSet = containers.values().flatten().copied().collect();
        assert!(own.is_disjoint(&taken) && !own.contains(&0));
        taken.extend(own);
        // The digit in a name is its place in the order of starting.
        for (name, cpus) in containers.iter().filter(|(name, _)| name.starts_with("lasting")) {
            let mut later = containers.iter().filter(|(other, _)| other.chars().last() > name.chars().last());
            assert!(later.all(|(_, theirs)| theirs.is_disjoint(cpus)));
        }
    }
    for group in held.memory.values().flatten().map(|block| block.nodes) {
        assert!(held.memory.values().flatten().all(|block| block.nodes == group || !block.nodes.meets(group)));
        for (kind, per_node) in [("memory", 100), (PAGES, 10)] {
            let used = held.memory.values().map(|blocks| {
                let here = blocks.iter().filter(|block| block.nodes == group);
                peak(&mut here.map(|block| (block.is_init, block.bytes.get(kind).copied().unwrap_or(0))))
            });
            assert!(used.sum::<u64>() <= per_node * u64::from(group.count()));
        }
    }
}

#[test]
fn random_pods_get_what_they_ask_for_and_what_the_policy_promises() {
    let mut admitted = 0;
    for seed in 0..200 {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let nodes = random.u16(1..5);
        let mut planner = planner(machine(nodes, 4, random.u16(1..3)));
        let options = planner.cpus.as_mut().unwrap();
        options.whole_cores = random.u8(..4) == 0;
        options.distributes = random.bool();
        options.prefers_one_cache = !options.distributes && random.bool();
        let whole_cores = options.whole_cores;
        let policy = [TopologyPolicy::None, BestEffort, Restricted, SingleNode][random.usize(..4)];
        let as_one = random.bool();
        let mut held = Assignments::default();
        for number in 0..16 {
            let leaving = PodUid::from(random.u8(..16).to_string().as_str());
            held.cpus.remove(&leaving);
            held.memory.remove(&leaving);
            let name = number.to_string();
            let pod = random_pod(&mut random);
            let devices = Vec::from_iter(random.bool().then(|| device_on(&[random.i64(0..nodes.into())])));
            if admit(&planner, &mut held, &name, &pod, &devices, (policy, as_one)).is_err() {
                continue;
            }
            admitted += 1;
            assert_nothing_is_given_twice(&held);
            let uid = &PodUid::from(name.as_str());
            for request in &pod {
                let cpus = held.cpus_of(uid, &request.container).cloned().unwrap_or_default();
                let memory = held.memory_of(uid, &request.container).unwrap();
                assert_eq!((cpus.len(), &memory.bytes), (request.cpus, &request.memory));
                let is_split = |core: &CpuSet| !core.is_subset(&cpus) && !core.is_disjoint(&cpus);
                assert!(!whole_cores || !planner.topology.cores.iter().any(is_split));
                if matches!(policy, Restricted | SingleNode) {
                    assert!(cpus.is_subset(&planner.topology.cpus_in(memory.nodes)));
                    assert!(devices.iter().all(|device| device.free[0].meets(memory.nodes)));
                    assert!(!as_one || memory.nodes == held.memory[uid][0].nodes);
                    assert!(policy == Restricted || memory.nodes.count() == 1);
                }
            }
            // A restart places the pod again, and must move nothing.
            let mut again = held.clone();
            admit(&planner, &mut again, &name, &pod, &devices, (BestEffort, as_one)).unwrap();
            assert!(again == held);
        }
    }
    assert!(admitted > 500, "only {admitted} pods were admitted");
}
