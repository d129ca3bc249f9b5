//! A table, or some parts of one.

use std::collections::BTreeMap;
use std::io;

use libc::{NFPROTO_BRIDGE, NFPROTO_INET, c_int};

use super::changes;
use super::element::{self, Data, Elements};
use super::field::{Value, concatenate};
use super::rule::Rule;
use super::set::{Kind, Set};
use super::transaction::{Step, commit, exists, in_table, list};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChainType {
    Filter,
    Nat,
}

/// Where the kernel calls a base chain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hook {
    pub chain_type: ChainType,
    /// Such as `NF_INET_PRE_ROUTING`.
    pub number: c_int,
    pub priority: c_int,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Chain {
    pub hook: Option<Hook>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub(super) family: c_int,
    pub(super) name: &'static str,
    /// Without their elements.
    pub(super) sets: BTreeMap<String, Set>,
    pub(super) chains: BTreeMap<String, Chain>,
    /// By the name of their set. None is empty.
    pub(super) elements: BTreeMap<String, Elements>,
}

impl Table {
    /// Of the `inet` family, which sees IPv4 and IPv6 packets.
    pub fn new(name: &'static str) -> Self {
        Self { family: NFPROTO_INET, name, sets: BTreeMap::new(), chains: BTreeMap::new(), elements: BTreeMap::new() }
    }

    /// Of the `bridge` family, which sees frames and the ports that they pass.
    pub fn for_bridges(name: &'static str) -> Self {
        Self { family: NFPROTO_BRIDGE, ..Self::new(name) }
    }

    pub fn add_set(&mut self, mut set: Set) {
        if !set.is_empty() {
            self.elements.entry(set.name.clone()).or_default().append(&mut set.elements);
        }
        self.sets.insert(set.name.clone(), set);
    }

    /// The set itself may be in another part of the table.
    pub fn add_element(&mut self, set: &Set, key: &[Value], data: Data) {
        self.elements.entry(set.name.clone()).or_default().insert(concatenate(key), data);
    }

    pub fn add_chain(&mut self, name: &str, hook: Option<Hook>, rules: Vec<Rule>) {
        self.chains.insert(name.into(), Chain { hook, rules });
    }

    /// One transaction, so that no packet meets half of the rules.
    pub fn write(&self) -> io::Result<()> {
        commit(self.family, &self.replacement())
    }

    pub(super) fn replacement(&self) -> Vec<Step> {
        // The first step keeps the second from failing where there is no such table yet.
        let renewal = [libc::NFT_MSG_NEWTABLE, libc::NFT_MSG_DELTABLE, libc::NFT_MSG_NEWTABLE];
        let mut steps = Vec::from(renewal.map(|kind| (kind, in_table(self.name))));
        steps.extend(changes::steps(&self.emptied(), self));
        steps
    }

    pub(super) fn emptied(&self) -> Self {
        Self { family: self.family, ..Self::new(self.name) }
    }

    /// Takes over what packets have added to the kernel's sets, which would otherwise go with the old table.
    pub(super) fn keep_learned_keys(&mut self) -> io::Result<()> {
        for set in self.sets.values().filter(|set| set.kind == Kind::Learned) {
            self.elements.insert(set.name.clone(), element::read(self.family, self.name, &set.name)?);
        }
        Ok(())
    }

    /// False once the kernel's table is gone, flushed, or replaced by a saved copy that has other elements.
    pub fn is_in_kernel(&self) -> io::Result<bool> {
        let mut has_rules = false;
        list(libc::NFT_MSG_GETRULE, self.family, &in_table(self.name), |_| has_rules = true)?;
        for name in self.sets.keys() {
            if element::read(self.family, self.name, name)? != *self.elements.get(name).unwrap_or(&Elements::new()) {
                return Ok(false);
            }
        }
        Ok(has_rules)
    }

    /// Whether the kernel has an `inet` table of this name.
    pub fn exists(name: &str) -> bool {
        exists(libc::NFT_MSG_GETTABLE, NFPROTO_INET, &in_table(name)).unwrap_or(false)
    }

    /// Deletes the tables of this name, of either family.
    pub fn delete(name: &str) -> io::Result<()> {
        for family in [NFPROTO_INET, NFPROTO_BRIDGE] {
            // A kernel that cannot be asked has no such table.
            if exists(libc::NFT_MSG_GETTABLE, family, &in_table(name)).unwrap_or(false) {
                commit(family, &[(libc::NFT_MSG_DELTABLE, in_table(name))])?;
            }
        }
        Ok(())
    }
}
