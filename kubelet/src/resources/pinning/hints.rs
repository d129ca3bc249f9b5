//! Hints say on which sets of NUMA nodes a request could be met. Merging them gives the one set to use.

use std::collections::BTreeSet;

use super::topology::{NodeSet, Topology};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hint {
    pub nodes: NodeSet,
    /// Not even an idle machine could meet the request on fewer nodes.
    pub is_preferred: bool,
}

/// A request for CPUs or for one kind of device. Each unit is given by the nodes that it is near.
#[derive(Default)]
pub struct Supply {
    pub wanted: usize,
    pub all: Vec<NodeSet>,
    pub free: Vec<NodeSet>,
    /// The pod has these already, and will use them first.
    pub own: Vec<NodeSet>,
}

impl Supply {
    pub(super) fn hints(&self, topology: &Topology) -> Vec<Hint> {
        let near = |units: &[NodeSet], nodes: NodeSet| units.iter().filter(|unit| unit.meets(nodes)).count();
        let own = near(&self.own, topology.all_nodes());
        hints(topology, &|nodes| near(&self.all, nodes) >= self.wanted, &|nodes| {
            near(&self.own, nodes) == own && own + near(&self.free, nodes) >= self.wanted
        })
    }
}

/// The sets on which a request fits now, narrowest first.
pub fn hints(topology: &Topology, fits_idle: &dyn Fn(NodeSet) -> bool, fits: &dyn Fn(NodeSet) -> bool) -> Vec<Hint> {
    let candidates = || topology.candidates.iter().copied();
    let fewest = candidates().find(|nodes| fits_idle(*nodes)).map(NodeSet::count);
    let hint = |nodes: NodeSet| Hint { nodes, is_preferred: Some(nodes.count()) == fewest };
    candidates().filter(|nodes| fits(*nodes)).map(hint).collect()
}

/// Orders sets of one size.
fn rank(topology: &Topology, nodes: NodeSet, prefers_closest: bool) -> (u32, NodeSet) {
    (if prefers_closest { topology.spread(nodes) } else { 0 }, nodes)
}

/// The best of the sets that every resource prefers. Each list has the hints of one resource.
pub fn preferred(topology: &Topology, lists: &[Vec<Hint>], prefers_closest: bool) -> Option<NodeSet> {
    let Some((first, others)) = lists.split_first() else { return Some(topology.all_nodes()) };
    let shared = first.iter().filter(|hint| hint.is_preferred && others.iter().all(|list| list.contains(hint)));
    shared.map(|hint| hint.nodes).min_by_key(|nodes| (nodes.count(), rank(topology, *nodes, prefers_closest)))
}

/// For when no set is preferred by all: the overlap of one hint from each resource that is as wide as the widest
/// request needs, or else the nearest below that, or else the nearest above.
///
/// Upstream tries every combination of hints. Only distinct overlaps matter, so here each resource adds to the cost
/// and does not multiply it.
pub fn compromise(topology: &Topology, lists: &[Vec<Hint>], prefers_closest: bool) -> NodeSet {
    let mut overlaps = BTreeSet::from([topology.all_nodes()]);
    let mut needed = 0;
    for list in lists {
        let Some(narrowest) = list.iter().map(|hint| hint.nodes.count()).min() else { continue };
        needed = needed.max(narrowest);
        for overlap in std::mem::take(&mut overlaps) {
            overlaps.extend(list.iter().filter(|hint| hint.nodes.meets(overlap)).map(|hint| hint.nodes & overlap));
        }
    }
    let order = |nodes: &NodeSet| {
        (nodes.count() > needed, nodes.count().abs_diff(needed), rank(topology, *nodes, prefers_closest))
    };
    overlaps.into_iter().min_by_key(order).unwrap_or(topology.all_nodes())
}
