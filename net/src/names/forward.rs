//! Passes a question on to the host's resolvers, from the host's own network, so that one on loopback answers too.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

use super::link::{ADDRESSES, PORT};
use super::wire::{self, Code};
use crate::bridge::links;

/// As many as the C library reads.
const MOST_RESOLVERS: usize = 3;
/// A resolver that is silent for this long is joined by the next.
const STAGGER: Duration = Duration::from_secs(1);
/// Just under the 5 seconds that a client waits, so that it hears of the failure.
const TIMEOUT: Duration = Duration::from_millis(4500);
/// No client offers room for a larger one.
pub const DATAGRAM_LIMIT: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
}

pub struct Forwarder {
    /// It is read for each question, so a change holds at once.
    resolv_conf: Option<PathBuf>,
    /// The place in that file of the resolver that answered last.
    preferred: AtomicUsize,
}

impl Forwarder {
    pub fn new(resolv_conf: Option<PathBuf>) -> Self {
        Self { resolv_conf, preferred: AtomicUsize::new(0) }
    }

    /// The first useful answer, or else the last refusal. None if no resolver answers.
    pub async fn ask(&self, question: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let text = self.resolv_conf.as_ref().and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        let resolvers = resolvers(&String::from_utf8_lossy(&text));
        let first = self.preferred.load(Relaxed);
        let mut untried = (0..resolvers.len()).map(|step| (first + step) % resolvers.len());
        let attempt = async |place: usize| (place, exchange(resolvers[place], question, transport).await);
        let mut attempts = FuturesUnordered::new();
        let mut refusal = None;
        let asking = async {
            loop {
                attempts.extend(untried.next().map(&attempt));
                let Ok(ended) = tokio::time::timeout(STAGGER, attempts.next()).await else { continue };
                let (place, Ok(answer)) = ended? else { continue };
                if wire::has_code(&answer, Code::ServerFailure) || wire::has_code(&answer, Code::Refused) {
                    refusal = Some(answer);
                    continue;
                }
                self.preferred.store(place, Relaxed);
                return Some(answer);
            }
        };
        tokio::time::timeout(TIMEOUT, asking).await.ok().flatten().or(refusal)
    }
}

/// With none in the file, the C library asks the host itself, and so does this.
pub(super) fn resolvers(resolv_conf: &str) -> Vec<SocketAddr> {
    let address = |line: &str| {
        let mut words = line.split(|letter: char| letter.is_whitespace() || "#;".contains(letter));
        let word = words.next().filter(|key| *key == "nameserver").and(words.find(|word| !word.is_empty()))?;
        Some(match word.split_once('%') {
            None => SocketAddr::new(word.parse().ok()?, PORT),
            Some((ip, link)) => {
                SocketAddrV6::new(ip.parse().ok()?, PORT, 0, link.parse().ok().or(links::index(link).ok())?).into()
            }
        })
    };
    let listed = resolv_conf.lines().map(str::trim_start).filter_map(address);
    // A host may name this server, to find Services. Asking it would never end.
    let others: Vec<_> = listed.filter(|it| !ADDRESSES.contains(&it.ip())).take(MOST_RESOLVERS).collect();
    if others.is_empty() { vec![(Ipv4Addr::LOCALHOST, PORT).into()] } else { others }
}

async fn exchange(resolver: SocketAddr, question: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    if transport == Transport::Tcp {
        let mut stream = TcpStream::connect(resolver).await?;
        write_message(&mut stream, question).await?;
        return read_message(&mut stream, u16::MAX.into()).await;
    }
    // A socket for each question gives it a port that nobody can guess.
    let any: IpAddr = if resolver.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0)).await?;
    socket.connect(resolver).await?;
    socket.send(question).await?;
    let mut answer = vec![0; DATAGRAM_LIMIT];
    loop {
        let length = socket.recv(&mut answer).await?;
        if wire::answers(&answer[..length], question) {
            answer.truncate(length);
            return Ok(answer);
        }
    }
}

pub async fn read_message(stream: &mut TcpStream, limit: usize) -> io::Result<Vec<u8>> {
    let length = usize::from(stream.read_u16().await?);
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}
