//! From a question to its answer: out of the zone, or from the host's resolvers.

use ipnet::IpNet;

use super::forward::{Forwarder, Transport};
use super::records::{Found, Records};
use super::wire::{self, Code, Data, Query, Record};

/// ExternalName Services may name one another, even in a circle.
const MOST_ALIASES: usize = 8;

pub struct Resolver {
    pub records: Records,
    pub forwarder: Forwarder,
}

pub enum Outcome {
    Reply(Vec<u8>),
    /// The host's resolvers must be asked: the client's question, or about the name at which these aliases end.
    Forward(Vec<Record>),
}

pub fn limit(query: &Query, transport: Transport) -> usize {
    match transport {
        Transport::Udp => query.datagram_limit(),
        Transport::Tcp => u16::MAX.into(),
    }
}

pub fn failure(query: &Query) -> Vec<u8> {
    query.reply(Code::ServerFailure, &[], None, usize::MAX)
}

impl Resolver {
    /// Never waits, so the box's own names answer whatever becomes of the others.
    pub fn look_up(&self, query: &Query, transport: Transport, pod_ranges: &[IpNet]) -> Outcome {
        let limit = limit(query, transport);
        if !query.is_look_up() {
            return Outcome::Reply(query.reply(Code::NotImplemented, &[], None, limit));
        }
        let authority = Record { name: self.records.domain.clone(), data: Data::Authority };
        let mut name = query.name.clone();
        let mut records = Vec::new();
        while records.len() <= MOST_ALIASES {
            let (code, mut found) = match self.records.of(&name, pod_ranges) {
                Found::Elsewhere => return Outcome::Forward(records),
                Found::NoSuchName => (Code::NoSuchName, Vec::new()),
                Found::Records(found) => (Code::Success, found),
            };
            if let [Data::Alias(target)] = &found[..]
                && !matches!(query.kind, wire::CNAME | wire::ANY)
            {
                records.push(Record { name: std::mem::replace(&mut name, target.clone()), data: found.remove(0) });
                continue;
            }
            found.retain(|data| query.kind == data.kind() || query.kind == wire::ANY);
            // Most clients take the first address, and a headless Service's pods are to share them.
            fastrand::shuffle(&mut found);
            let is_ours = name.ends_with(&authority.name);
            let authority = (found.is_empty() && is_ours).then_some(&authority);
            records.extend(found.into_iter().map(|data| Record { name: name.clone(), data }));
            return Outcome::Reply(query.reply(code, &records, authority, limit));
        }
        Outcome::Reply(failure(query))
    }

    /// Finishes an [`Outcome::Forward`]. `message` is the query as it came.
    pub async fn forward(&self, query: &Query, message: &[u8], aliases: Vec<Record>, transport: Transport) -> Vec<u8> {
        let answer = match aliases.last().map(|last| last.data.clone()) {
            Some(Data::Alias(target)) => self.follow(query, aliases, &target, limit(query, transport)).await,
            _ => self.forwarder.ask(message, transport).await,
        };
        answer.unwrap_or_else(|| failure(query))
    }

    /// A client's library expects the addresses in the same answer as the alias.
    async fn follow(&self, query: &Query, mut records: Vec<Record>, target: &str, limit: usize) -> Option<Vec<u8>> {
        if !matches!(query.kind, wire::A | wire::AAAA) {
            return Some(query.reply(Code::Success, &records, None, limit));
        }
        let question = query.about(target);
        let mut answer = self.forwarder.ask(&question, Transport::Udp).await?;
        if wire::is_truncated(&answer) {
            answer = self.forwarder.ask(&question, Transport::Tcp).await?;
        }
        let code = [Code::Success, Code::NoSuchName].into_iter().find(|code| wire::has_code(&answer, *code))?;
        let addresses = wire::addresses(&answer)?.into_iter();
        records.extend(addresses.map(|address| Record { name: target.to_owned(), data: Data::Address(address) }));
        Some(query.reply(code, &records, None, limit))
    }
}
