//! The policies' rules go by address. These, on the built-in bridge, tie each address to its pod's link. No I/O.
//!
//! Without them a pod could send from another's address, or draw an isolated one's packets to itself by ARP. It could
//! also reach that pod by its link-local address, by broadcast, or in a frame with a VLAN tag, which br_netfilter does
//! not look into.

use std::net::IpAddr;

use crate::netfilter::{ChainType, Data, Family, Field, Hook, Rule, Set, Table, Value};

const ETHER_TYPES: [(Family, libc::c_int); 2] = [(Family::Ipv4, libc::ETH_P_IP), (Family::Ipv6, libc::ETH_P_IPV6)];

/// What is checked of a frame: where it comes in, or where it goes out to a pod whose ingress is limited.
#[derive(Clone, Copy)]
enum Side {
    From,
    To,
}

impl Side {
    fn name(self) -> &'static str {
        match self {
            Self::From => "from-pods",
            Self::To => "to-isolated-pods",
        }
    }

    fn port(self) -> Field {
        match self {
            Self::From => Field::InputInterface,
            Self::To => Field::OutputInterface,
        }
    }

    /// A pod with two addresses is in both families' sets, so that each element belongs to one address.
    fn ports(self, family: Family) -> Set {
        Set::new(format!("{}-ports-{}", self.name(), family.suffix()), &[self.port()])
    }

    fn addresses(self, family: Family) -> Set {
        let address = match self {
            Self::From => Field::Source(family),
            Self::To => Field::Destination(family),
        };
        Set::new(format!("{}-{}", self.name(), family.suffix()), &[self.port(), address])
    }
}

fn isolated(family: Family) -> Set {
    Set::new(format!("isolated-{}", family.suffix()), &[Field::Destination(family)])
}

pub fn add_frame(table: &mut Table) {
    let rule = Rule::default;
    let astray = ETHER_TYPES.map(|(family, kind)| {
        rule().ether_type(kind).in_set(&isolated(family)).not_in_set(&Side::To.addresses(family)).drop()
    });
    for (name, number) in [("astray-from-pods", libc::NF_BR_FORWARD), ("astray-from-host", libc::NF_BR_LOCAL_OUT)] {
        let hook = Hook { chain_type: ChainType::Filter, number, priority: libc::NF_BR_PRI_FILTER_BRIDGED };
        table.add_chain(name, Some(hook), astray.to_vec());
    }
    Family::BOTH.into_iter().for_each(|family| table.add_set(isolated(family)));
    for (side, name, number) in
        [(Side::From, "prerouting", libc::NF_BR_PRE_ROUTING), (Side::To, "forward", libc::NF_BR_FORWARD)]
    {
        let mut allowed =
            Vec::from(ETHER_TYPES.map(|(family, kind)| rule().ether_type(kind).in_set(&side.addresses(family))));
        allowed.push(rule().ether_type(libc::ETH_P_ARP));
        allowed.push(rule().ether_type(libc::ETH_P_IPV6).neighbour_discovery());
        table.add_chain(side.name(), None, allowed.into_iter().map(Rule::accept).chain([rule().drop()]).collect());
        let hook = Hook { chain_type: ChainType::Filter, number, priority: libc::NF_BR_PRI_FILTER_BRIDGED };
        table.add_chain(
            name,
            Some(hook),
            Family::BOTH.map(|family| rule().in_set(&side.ports(family)).jump(side.name())).into(),
        );
        for family in Family::BOTH {
            table.add_set(side.ports(family));
            table.add_set(side.addresses(family));
        }
    }
}

pub fn add_address(table: &mut Table, port: &str, address: IpAddr, is_isolated: bool) {
    let family = Family::of(address);
    if is_isolated {
        table.add_element(&isolated(family), &[Value::Address(address)], Data::None);
    }
    for side in [Side::From].into_iter().chain(is_isolated.then_some(Side::To)) {
        table.add_element(&side.ports(family), &[Value::Interface(port)], Data::None);
        table.add_element(&side.addresses(family), &[Value::Interface(port), Value::Address(address)], Data::None);
    }
}
