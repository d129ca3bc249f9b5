//! Tries each part of the kernel that the network needs, in a network namespace that ends with the trial.

use rtnetlink::{LinkVxlan, LinkWireguard};

use crate::bridge::links::{errno, open};
use crate::bridge::self_test::in_new_network;
use crate::bridge_filter;
use crate::error::{Context, Error};
use crate::netfilter::{ChainType, Hook, Rule, Table, conntrack};
use crate::overlay::{Backend, VXLAN_ID};

const TRIAL: &str = "trial";

pub async fn try_backend(backend: Backend) -> Result<(), Error> {
    let device = match backend {
        Backend::HostGw => return Ok(()),
        Backend::Vxlan => LinkVxlan::new(TRIAL, VXLAN_ID).build(),
        Backend::Wireguard => LinkWireguard::new(TRIAL).build(),
    };
    let added = in_new_network(open).await?.link().add(device).execute().await;
    added.map_err(errno).context(format!("make a {backend} device (it needs the {backend} module)"))
}

/// The modules that Services need beyond the bridge's, and that the kernel lacks.
pub async fn missing_for_services() -> Result<Vec<&'static str>, Error> {
    in_new_network(|| {
        Ok(missing(&[
            ("br_netfilter", bridge_filter::load().is_ok()),
            ("nft_numgen", takes(Table::new(TRIAL), vec![Rule::default().one_in(2)])),
            ("nft_reject_inet", takes(Table::new(TRIAL), Rule::refusal())),
            ("nf_conntrack_netlink", conntrack::forget_udp(&[1]).is_ok()),
        ]))
    })
    .await
}

/// The same for NetworkPolicies.
pub async fn missing_for_policies() -> Result<Vec<&'static str>, Error> {
    in_new_network(|| {
        Ok(missing(&[
            ("br_netfilter", bridge_filter::load().is_ok()),
            ("nft_reject_inet", takes(Table::new(TRIAL), Rule::refusal())),
            ("nf_tables for bridges", takes(Table::for_bridges(TRIAL), Vec::new())),
        ]))
    })
    .await
}

fn takes(mut table: Table, rules: Vec<Rule>) -> bool {
    // The number is the same for bridges.
    let hook = Hook { chain_type: ChainType::Filter, number: libc::NF_INET_FORWARD, priority: 0 };
    table.add_chain(TRIAL, Some(hook), rules);
    table.write().is_ok()
}

fn missing(trials: &[(&'static str, bool)]) -> Vec<&'static str> {
    trials.iter().filter(|(_, works)| !works).map(|(module, _)| *module).collect()
}
