//! The steps that turn some parts of a table into others, and touch nothing else. No I/O.

use std::collections::BTreeMap;

use libc::c_int;

use super::element::{self, Elements};
use super::message::attributes;
use super::rule::Rule;
use super::table::{ChainType, Hook, Table};
use super::transaction::{Step, in_table};
use super::uapi::*;

/// For each family, the parts that have changed: as the kernel has them, and as they are to be.
#[derive(Default)]
pub struct Changes(BTreeMap<c_int, (Table, Table)>);

impl Changes {
    /// `before` and `after` are the same parts of a table. What is in the first alone is removed.
    pub fn record(&mut self, before: Table, after: Table) {
        let (old, new) = self.0.entry(before.family).or_insert_with(|| (before.emptied(), before.emptied()));
        note(&mut old.sets, &mut new.sets, before.sets);
        note(&mut old.chains, &mut new.chains, before.chains);
        for (set, elements) in before.elements {
            note(old.elements.entry(set.clone()).or_default(), new.elements.entry(set).or_default(), elements);
        }
        new.sets.extend(after.sets);
        new.chains.extend(after.chains);
        for (set, elements) in after.elements {
            new.elements.entry(set).or_default().extend(elements);
        }
    }

    /// By family.
    pub(super) fn steps(&self) -> Vec<(c_int, Vec<Step>)> {
        let steps = self.0.iter().map(|(family, (old, new))| (*family, steps(old, new)));
        steps.filter(|(_, steps)| !steps.is_empty()).collect()
    }

    #[cfg(test)]
    pub fn commit(&self, connection: &super::transaction::Connection) -> std::io::Result<()> {
        connection.commit(&self.steps())
    }

    /// The size of the transaction.
    #[cfg(test)]
    pub fn bytes(&self) -> usize {
        self.steps().iter().flat_map(|(_, steps)| steps).map(|(_, attributes)| attributes.len()).sum()
    }
}

/// A part that no earlier change has touched is as the kernel has it.
fn note<K: Ord, V>(old: &mut BTreeMap<K, V>, new: &mut BTreeMap<K, V>, before: BTreeMap<K, V>) {
    for (key, value) in before {
        if new.remove(&key).is_none() {
            old.insert(key, value);
        }
    }
}

/// The entries of `these` that `those` lacks or has otherwise.
fn differing<'a, K: Ord, V: PartialEq>(these: &'a BTreeMap<K, V>, those: &BTreeMap<K, V>) -> Vec<(&'a K, &'a V)> {
    these.iter().filter(|(key, value)| those.get(key) != Some(value)).collect()
}

/// A set's definition and a chain's hook follow from their names, and never change.
pub(super) fn steps(old: &Table, new: &Table) -> Vec<Step> {
    let table = new.name;
    let none = Elements::new();
    let is_removed = |set: &str| old.sets.contains_key(set) && !new.sets.contains_key(set);
    let mut steps = Vec::new();

    // The kernel removes a chain or a set only when nothing refers to it any more.
    for (name, _) in differing(&old.chains, &new.chains) {
        steps.push((libc::NFT_MSG_DELRULE, in_table(table).text(NFTA_RULE_CHAIN, name)));
    }
    for (set, elements) in old.elements.iter().filter(|(set, _)| !is_removed(set)) {
        let gone = differing(elements, new.elements.get(set).unwrap_or(&none));
        steps.extend(element::steps(libc::NFT_MSG_DELSETELEM, table, set, &gone));
    }
    for name in old.sets.keys().filter(|name| is_removed(name)) {
        steps.push((libc::NFT_MSG_DELSET, in_table(table).text(NFTA_SET_NAME, name)));
    }
    for name in old.chains.keys().filter(|name| !new.chains.contains_key(*name)) {
        steps.push((libc::NFT_MSG_DELCHAIN, in_table(table).text(NFTA_CHAIN_NAME, name)));
    }

    let new_sets = new.sets.values().filter(|set| !old.sets.contains_key(&set.name));
    steps.extend(new_sets.zip(1..).map(|(set, id)| set.definition(table, id)));
    for (name, chain) in new.chains.iter().filter(|(name, _)| !old.chains.contains_key(*name)) {
        steps.push(chain_definition(table, name, chain.hook));
    }
    for (name, chain) in differing(&new.chains, &old.chains) {
        for Rule(expressions) in &chain.rules {
            let rule = in_table(table).text(NFTA_RULE_CHAIN, name).nested(NFTA_RULE_EXPRESSIONS, expressions.clone());
            steps.push((libc::NFT_MSG_NEWRULE, rule));
        }
    }
    for (set, elements) in &new.elements {
        let added = differing(elements, old.elements.get(set).unwrap_or(&none));
        steps.extend(element::steps(libc::NFT_MSG_NEWSETELEM, table, set, &added));
    }
    steps
}

fn chain_definition(table: &str, name: &str, hook: Option<Hook>) -> Step {
    let mut chain = in_table(table).text(NFTA_CHAIN_NAME, name);
    if let Some(Hook { chain_type, number, priority }) = hook {
        let hook = attributes().number(NFTA_HOOK_HOOKNUM, number as u32).number(NFTA_HOOK_PRIORITY, priority as u32);
        let chain_type = match chain_type {
            ChainType::Filter => "filter",
            ChainType::Nat => "nat",
        };
        chain = chain.nested(NFTA_CHAIN_HOOK, hook).text(NFTA_CHAIN_TYPE, chain_type);
    }
    (libc::NFT_MSG_NEWCHAIN, chain)
}
