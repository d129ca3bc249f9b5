//! DNS messages (RFC 1035), as far as a server that relays all else needs them: one question in, a few records out.

use std::net::IpAddr;

pub const A: u16 = 1;
pub const CNAME: u16 = 5;
pub const SOA: u16 = 6;
pub const PTR: u16 = 12;
pub const TXT: u16 = 16;
pub const AAAA: u16 = 28;
pub const SRV: u16 = 33;
const OPT: u16 = 41;
pub const ANY: u16 = 255;
const INTERNET: u16 = 1;

const HEADER: usize = 12;
const RESPONSE: u16 = 1 << 15;
const OPCODE: u16 = 0xf << 11;
const AUTHORITATIVE: u16 = 1 << 10;
const TRUNCATED: u16 = 1 << 9;
const RECURSION_DESIRED: u16 = 1 << 8;
const RECURSION_AVAILABLE: u16 = 1 << 7;
/// A name that points at the question's, and so keeps its spelling.
const ASKED_NAME: [u8; 2] = [0xc0, HEADER as u8];
const NAME_LIMIT: usize = 255;
const PLAIN_DATAGRAM: u16 = 512;
/// What fits any IPv6 link without fragments.
const LARGEST_DATAGRAM: u16 = 1232;
/// In seconds, as CoreDNS has it.
const TTL: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Success = 0,
    ServerFailure = 2,
    NoSuchName = 3,
    NotImplemented = 4,
    Refused = 5,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Data {
    Address(IpAddr),
    Alias(String),
    Pointer(String),
    Service { port: u16, host: String },
    Text(&'static str),
    Authority,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub name: String,
    pub data: Data,
}

#[derive(Debug)]
pub struct Query {
    /// In lower case, with no dot at the end. A byte that no host name has reads as `?`.
    pub name: String,
    pub kind: u16,
    /// The header and the question.
    head: Vec<u8>,
    /// The size of datagram that the client takes, if it has said so by EDNS.
    room: Option<u16>,
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes(self.take(2)?.try_into().ok()?))
    }

    /// The labels up to the name's end or its pointer, which is never followed.
    fn labels(&mut self) -> Option<Vec<&'a [u8]>> {
        let mut labels = Vec::new();
        loop {
            match self.take(1)?[0] {
                0 => return Some(labels),
                length @ ..64 => labels.push(self.take(length.into())?),
                0xc0.. => return self.take(1).map(|_| labels),
                _ => return None,
            }
        }
    }

    /// A record's type, class and data.
    fn record(&mut self) -> Option<(u16, u16, &'a [u8])> {
        self.labels()?;
        let kind = self.number()?;
        let class = self.number()?;
        self.take(size_of_val(&TTL))?;
        let length = self.number()?;
        Some((kind, class, self.take(length.into())?))
    }
}

/// The header's numbers: id, flags, and the counts of the four sections.
fn header(message: &[u8]) -> Option<[u16; 6]> {
    let header = message.get(..HEADER)?;
    Some(std::array::from_fn(|at| u16::from_be_bytes([header[2 * at], header[2 * at + 1]])))
}

fn numbers(values: &[u16]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_be_bytes()).collect()
}

fn encode_name(name: &str) -> Vec<u8> {
    let labels =
        name.split('.').filter(|label| !label.is_empty()).map(|label| &label.as_bytes()[..label.len().min(63)]);
    labels.flat_map(|label| [&[label.len() as u8], label].concat()).chain([0]).collect()
}

impl Data {
    pub fn kind(&self) -> u16 {
        match self {
            Self::Address(IpAddr::V4(_)) => A,
            Self::Address(IpAddr::V6(_)) => AAAA,
            Self::Alias(_) => CNAME,
            Self::Pointer(_) => PTR,
            Self::Service { .. } => SRV,
            Self::Text(_) => TXT,
            Self::Authority => SOA,
        }
    }

    fn encode(&self, owner: &str) -> Vec<u8> {
        match self {
            Self::Address(IpAddr::V4(address)) => address.octets().into(),
            Self::Address(IpAddr::V6(address)) => address.octets().into(),
            Self::Alias(name) | Self::Pointer(name) => encode_name(name),
            Self::Service { port, host } => [numbers(&[0, 100, *port]), encode_name(host)].concat(),
            Self::Text(text) => [&[text.len() as u8], text.as_bytes()].concat(),
            Self::Authority => {
                // Serial, refresh, retry and expiry concern no client. The last says how long an absence holds.
                let times = [1, 7200, 1800, 86400, TTL].map(u32::to_be_bytes).concat();
                [encode_name(&format!("ns.dns.{owner}")), encode_name(&format!("hostmaster.{owner}")), times].concat()
            }
        }
    }
}

impl Query {
    /// None for a message that is no well-formed question.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let [_, flags, questions, answers, authorities, others] = header(message)?;
        let mut reader = Reader(&message[HEADER..]);
        let labels = reader.labels().filter(|_| flags & RESPONSE == 0 && questions == 1)?;
        let length = labels.iter().map(|label| label.len() + 1).sum::<usize>() + 1;
        // A pointer would make the name longer on the wire than its labels are.
        if length > NAME_LIMIT || message.len() - reader.0.len() != HEADER + length {
            return None;
        }
        let kind = reader.number()?;
        reader.number()?;
        let head = message[..message.len() - reader.0.len()].to_vec();
        let count = usize::from(answers) + usize::from(authorities) + usize::from(others);
        let room = (0..count).map_while(|_| reader.record()).find(|(kind, ..)| *kind == OPT).map(|(_, size, _)| size);
        let letter = |byte: &u8| match byte.to_ascii_lowercase() {
            byte @ (b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_') => char::from(byte),
            _ => '?',
        };
        let labels: Vec<String> = labels.iter().map(|label| label.iter().map(letter).collect()).collect();
        Some(Self { name: labels.join("."), kind, head, room })
    }

    fn id_and_flags(&self) -> [u16; 2] {
        let [id, flags, ..] = header(&self.head).unwrap_or_default();
        [id, flags]
    }

    /// Whether it asks for records, and is no update or notification.
    pub fn is_look_up(&self) -> bool {
        self.id_and_flags()[1] & OPCODE == 0
    }

    pub fn datagram_limit(&self) -> usize {
        self.room.unwrap_or_default().clamp(PLAIN_DATAGRAM, LARGEST_DATAGRAM).into()
    }

    /// The same question about another name.
    pub fn about(&self, name: &str) -> Vec<u8> {
        let header = numbers(&[self.id_and_flags()[0], RECURSION_DESIRED, 1, 0, 0, 0]);
        [header, encode_name(name), numbers(&[self.kind, INTERNET])].concat()
    }

    /// An answer of at most `limit` bytes. `authority` is the zone's own record, for a name or a type that it lacks.
    pub fn reply(&self, code: Code, records: &[Record], authority: Option<&Record>, limit: usize) -> Vec<u8> {
        let [id, asked] = self.id_and_flags();
        let mut flags = RESPONSE | RECURSION_AVAILABLE | asked & (OPCODE | RECURSION_DESIRED) | code as u16;
        if matches!(code, Code::Success | Code::NoSuchName) {
            flags |= AUTHORITATIVE;
        }
        let edns =
            self.room.map(|_| [vec![0], numbers(&[OPT, LARGEST_DATAGRAM, 0, 0, 0])].concat()).unwrap_or_default();
        let mut message = self.head.clone();
        let mut counts = [0, 0];
        for (section, record) in records.iter().map(|record| (0, record)).chain(authority.map(|record| (1, record))) {
            let owner = if record.name == self.name { ASKED_NAME.into() } else { encode_name(&record.name) };
            let data = record.data.encode(&record.name);
            let fields = numbers(&[record.data.kind(), INTERNET, 0, TTL as u16, data.len() as u16]);
            let bytes = [owner, fields, data].concat();
            if message.len() + bytes.len() + edns.len() > limit {
                flags |= TRUNCATED;
                break;
            }
            message.extend(bytes);
            counts[section] += 1;
        }
        message[..HEADER].copy_from_slice(&numbers(&[id, flags, 1, counts[0], counts[1], self.room.is_some().into()]));
        message.extend(edns);
        message
    }
}

/// Whether `message` is a response with the id of `question`.
pub fn answers(message: &[u8], question: &[u8]) -> bool {
    header(message).zip(header(question)).is_some_and(|(own, asked)| own[0] == asked[0] && own[1] & RESPONSE != 0)
}

pub fn has_code(message: &[u8], code: Code) -> bool {
    header(message).is_some_and(|header| header[1] & 0xf == code as u16)
}

pub fn is_truncated(message: &[u8]) -> bool {
    header(message).is_some_and(|header| header[1] & TRUNCATED != 0)
}

/// The addresses in a response's answer section.
pub fn addresses(message: &[u8]) -> Option<Vec<IpAddr>> {
    let [_, _, questions, answers, ..] = header(message)?;
    let mut reader = Reader(&message[HEADER..]);
    for _ in 0..questions {
        reader.labels().and_then(|_| reader.take(4))?;
    }
    let address = |(kind, _, data): (u16, u16, &[u8])| match kind {
        A => <[u8; 4]>::try_from(data).ok().map(IpAddr::from),
        AAAA => <[u8; 16]>::try_from(data).ok().map(IpAddr::from),
        _ => None,
    };
    Some((0..answers).map_while(|_| reader.record()).filter_map(address).collect())
}
