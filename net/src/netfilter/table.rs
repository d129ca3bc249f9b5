//! A table of the `inet` family, which is replaced whole.

use std::io;

use libc::{NFPROTO_INET, c_int};

use super::message::attributes;
use super::rule::Rule;
use super::set::{Elements, Set, decode_elements};
use super::transaction::{Step, commit, exists, in_table, list};
use super::uapi::*;

#[derive(Clone, Copy)]
pub enum ChainType {
    Filter,
    Nat,
}

/// Where the kernel calls a base chain.
pub struct Hook {
    pub chain_type: ChainType,
    /// Such as `NF_INET_PRE_ROUTING`.
    pub number: c_int,
    pub priority: c_int,
}

#[derive(Debug, PartialEq)]
pub struct Table {
    name: &'static str,
    sets: Vec<Set>,
    chains: Vec<Step>,
}

impl Table {
    pub fn new(name: &'static str) -> Self {
        Self { name, sets: Vec::new(), chains: Vec::new() }
    }

    pub fn add_set(&mut self, set: Set) {
        self.sets.push(set);
    }

    /// A chain that a rule jumps to must be added first.
    pub fn add_chain(&mut self, name: &str, hook: Option<Hook>, rules: Vec<Rule>) {
        let mut chain = in_table(self.name).text(NFTA_CHAIN_NAME, name);
        if let Some(Hook { chain_type, number, priority }) = hook {
            let hook =
                attributes().number(NFTA_HOOK_HOOKNUM, number as u32).number(NFTA_HOOK_PRIORITY, priority as u32);
            let chain_type = match chain_type {
                ChainType::Filter => "filter",
                ChainType::Nat => "nat",
            };
            chain = chain.nested(NFTA_CHAIN_HOOK, hook).text(NFTA_CHAIN_TYPE, chain_type);
        }
        self.chains.push((libc::NFT_MSG_NEWCHAIN, chain));
        for Rule(expressions) in rules {
            let rule = in_table(self.name).text(NFTA_RULE_CHAIN, name).nested(NFTA_RULE_EXPRESSIONS, expressions);
            self.chains.push((libc::NFT_MSG_NEWRULE, rule));
        }
    }

    /// One transaction, so that no packet meets half of the rules.
    pub fn write(&self) -> io::Result<()> {
        // The first step keeps the second from failing where there is no such table yet.
        let renewal = [libc::NFT_MSG_NEWTABLE, libc::NFT_MSG_DELTABLE, libc::NFT_MSG_NEWTABLE];
        let mut steps = Vec::from(renewal.map(|kind| (kind, in_table(self.name))));
        steps.extend(self.sets.iter().zip(1..).flat_map(|(set, id)| set.steps(self.name, id)));
        steps.extend_from_slice(&self.chains);
        commit(NFPROTO_INET, &steps)
    }

    /// False once the kernel's table is gone, flushed, or replaced by a saved copy that has other elements.
    pub fn is_in_kernel(&self) -> io::Result<bool> {
        let mut has_rules = false;
        list(libc::NFT_MSG_GETRULE, NFPROTO_INET, &in_table(self.name), |_| has_rules = true)?;
        for set in &self.sets {
            let mut elements = Elements::new();
            let collect = |message: &[u8]| elements.extend(decode_elements(message));
            list(libc::NFT_MSG_GETSETELEM, NFPROTO_INET, &set.element_list(self.name), collect)?;
            if elements != set.elements {
                return Ok(false);
            }
        }
        Ok(has_rules)
    }

    pub fn delete(name: &str) -> io::Result<()> {
        // A kernel that cannot be asked has no such table.
        if !exists(libc::NFT_MSG_GETTABLE, NFPROTO_INET, &in_table(name)).unwrap_or(false) {
            return Ok(());
        }
        commit(NFPROTO_INET, &[(libc::NFT_MSG_DELTABLE, in_table(name))])
    }
}
