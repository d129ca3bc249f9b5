//! The sets and maps of the Services' table, and their keys.

use super::frontend::{Callers, Frontend, Place};
use crate::netfilter::{Family, Field, Set, Value};

/// Frontends whose keys have the same form, and that so share sets and chains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub family: Family,
    /// Ports of the host, whose keys have no address.
    pub is_on_host: bool,
}

impl Callers {
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Any => "",
            Self::External => "local-",
        }
    }
}

/// A frontend with `count` endpoints has them in slots that no other count uses.
pub fn first_slot(count: u32) -> u32 {
    (u64::from(count) * u64::from(count.saturating_sub(1)) / 2) as u32
}

impl Frontend {
    pub fn group(self) -> Group {
        Group { family: self.place.family(), is_on_host: matches!(self.place, Place::Host(_)) }
    }

    pub fn key(self) -> Vec<Value<'static>> {
        let address = if let Place::Address(address) = self.place { Some(Value::Address(address)) } else { None };
        address.into_iter().chain([Value::Protocol(self.protocol as u8), Value::Port(self.port)]).collect()
    }
}

impl Group {
    pub fn all() -> impl Iterator<Item = Self> {
        Family::BOTH.into_iter().flat_map(|family| [false, true].map(|is_on_host| Self { family, is_on_host }))
    }

    pub fn name(self, what: &str) -> String {
        format!("{}{what}-{}", if self.is_on_host { "node-port-" } else { "" }, self.family.suffix())
    }

    fn key(self) -> Vec<Field> {
        [Field::Destination(self.family), Field::Protocol, Field::DestinationPort][self.is_on_host.into()..].into()
    }

    /// The frontends that have an endpoint on some node. Each has its Service's name as a comment.
    pub fn served(self) -> Set {
        Set::new(self.name("served"), &self.key())
    }

    /// The others, with the same comment.
    pub fn refused(self) -> Set {
        Set::new(self.name("refused"), &self.key())
    }

    pub fn masqueraded(self) -> Set {
        Set::new(self.name("masqueraded"), &self.key())
    }

    /// Those that have endpoints of their own for external callers.
    pub fn local_only(self) -> Set {
        Set::new(self.name("local-only"), &self.key())
    }

    pub fn source_checks(self) -> Set {
        Set::jumps(self.name("source-checks"), &self.key())
    }

    pub fn affinity(self, callers: Callers) -> Set {
        Set::jumps(self.name(&format!("{}affinity", callers.prefix())), &self.key())
    }

    /// As a rule looks it up that draws one of `count` endpoints.
    pub fn endpoints(self, callers: Callers, count: u32) -> Set {
        let key = [self.key(), vec![Field::Random { first: first_slot(count), count }]].concat();
        let target = [Field::Destination(self.family), Field::DestinationPort];
        Set::map(self.name(&format!("{}endpoints", callers.prefix())), &key, &target)
    }
}

pub fn cluster_ips(family: Family) -> Set {
    Set::new(format!("cluster-ips-{}", family.suffix()), &[Field::Destination(family)])
}

pub fn pods(family: Family) -> Set {
    Set::new(format!("pods-{}", family.suffix()), &[Field::Source(family)])
}

/// Each local address twice, since a rule cannot compare two fields.
pub fn hairpins(family: Family) -> Set {
    Set::new(format!("hairpins-{}", family.suffix()), &[Field::Source(family), Field::Destination(family)])
}

/// The ports that also answer on 127.0.0.1.
pub fn loopback_ports() -> Set {
    Set::new("loopback-ports".into(), &[Field::Protocol, Field::DestinationPort])
}
