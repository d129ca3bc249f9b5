use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::*;

struct Tunnel {
    streams: Streams,
    outbound: Outbound,
    port: TcpListener,
}

impl Tunnel {
    async fn new() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let names = watch::channel(<_>::default()).1;
        let (streams, outbound) =
            Streams::new(Destinations { own: port.local_addr().unwrap(), names, allowed: vec![] });
        Self { streams, outbound, port }
    }

    async fn send(&mut self, id: i64, message: Incoming) {
        self.streams.receive(StreamId(id), message).await.unwrap();
    }

    async fn open(&mut self, id: i64) -> TcpStream {
        let address = self.port.local_addr().unwrap().to_string();
        self.send(id, Incoming::Dial { network: "tcp".into(), address }).await;
        assert_eq!(self.next().await, (id, Outgoing::Dialed));
        self.port.accept().await.unwrap().0
    }

    async fn next(&mut self) -> (i64, Outgoing) {
        let (id, message) = self.outbound.next().await.unwrap();
        (id.0, message)
    }
}

#[tokio::test]
async fn what_was_sent_before_a_close_arrives_in_both_directions() {
    let mut tunnel = Tunnel::new().await;
    let mut first = tunnel.open(1).await;
    tunnel.send(1, Incoming::Data(b"request".into())).await;
    tunnel.send(1, Incoming::Close).await;
    let mut read = String::new();
    first.read_to_string(&mut read).await.unwrap();
    assert_eq!((read.as_str(), tunnel.next().await), ("request", (1, Outgoing::Closed(None))));

    tunnel.open(2).await.write_all(b"answer").await.unwrap();
    assert_eq!(tunnel.next().await, (2, Outgoing::Data(b"answer".into())));
    assert_eq!(tunnel.next().await, (2, Outgoing::Closed(None)));
}

#[tokio::test]
async fn another_port_is_refused_and_the_tunnel_goes_on() {
    let mut tunnel = Tunnel::new().await;
    tunnel.send(1, Incoming::Dial { network: "tcp".into(), address: "127.0.0.1:1".into() }).await;
    assert_eq!(tunnel.next().await, (1, Outgoing::Refused("the node's tunnel may not reach 127.0.0.1:1".into())));
    tunnel.open(2).await;
}

#[tokio::test]
async fn a_paused_stream_sends_nothing_while_others_do() {
    let mut tunnel = Tunnel::new().await;
    let mut paused = tunnel.open(1).await;
    let mut other = tunnel.open(2).await;
    tunnel.send(1, Incoming::Pause).await;
    paused.write_all(b"later").await.unwrap();
    other.write_all(b"now").await.unwrap();
    assert_eq!(tunnel.next().await, (2, Outgoing::Data(b"now".into())));
    assert!(tokio::time::timeout(Duration::from_millis(100), tunnel.next()).await.is_err());
    tunnel.send(1, Incoming::Resume).await;
    assert_eq!(tunnel.next().await, (1, Outgoing::Resume), "it wakes the server's writer");
    assert_eq!(tunnel.next().await, (1, Outgoing::Data(b"later".into())));
}

#[tokio::test]
async fn a_stream_that_nobody_reads_is_paused_then_closed_and_holds_up_no_other() {
    let mut tunnel = Tunnel::new().await;
    let _unread = tunnel.open(1).await;
    let mut other = tunnel.open(2).await;
    let mut said = Vec::new();
    for _ in 0..1024 {
        tunnel.send(1, Incoming::Data(vec![0; 32 << 10])).await;
        tunnel.send(2, Incoming::Data(vec![7])).await;
        assert_eq!(other.read_u8().await.unwrap(), 7);
        said.extend(std::iter::from_fn(|| tunnel.outbound.urgent.try_recv().ok()));
    }
    assert_eq!(said.first(), Some(&(StreamId(1), Outgoing::Pause)));
    assert!(matches!(said.last(), Some((StreamId(1), Outgoing::Closed(Some(_))))), "{:?}", said.last());
}

#[tokio::test]
async fn a_stream_that_catches_up_is_resumed_and_loses_nothing() {
    let mut tunnel = Tunnel::new().await;
    let mut reader = tunnel.open(1).await;
    let mut random = fastrand::Rng::with_seed(1);
    let sent: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(1 << 20).collect();
    for chunk in sent.chunks(100_000) {
        tunnel.send(1, Incoming::Data(chunk.into())).await;
    }
    let mut read = vec![0; sent.len()];
    reader.read_exact(&mut read).await.unwrap();
    assert!(read == sent);
    assert_eq!(tunnel.next().await, (1, Outgoing::Pause));
    while tunnel.next().await != (1, Outgoing::Resume) {}
}

#[tokio::test]
async fn a_pause_that_may_have_crossed_a_resume_is_repeated_to_the_server() {
    let mut tunnel = Tunnel::new().await;
    let mut socket = tunnel.open(1).await;
    let length = 2 * FAIR_SHARE;
    for _ in 0..2 {
        tunnel.send(1, Incoming::Data(vec![0; length])).await;
    }
    socket.read_exact(&mut vec![0; 2 * length]).await.unwrap();
    assert_eq!([tunnel.next().await, tunnel.next().await], [(1, Outgoing::Pause), (1, Outgoing::Resume)]);

    tunnel.send(1, Incoming::Pause).await;
    socket.write_all(b"once").await.unwrap();
    assert_eq!([tunnel.next().await, tunnel.next().await], [(1, Outgoing::Pause), (1, Outgoing::Data(b"once".into()))]);
    socket.write_all(b"later").await.unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(100), tunnel.next()).await.is_err());
}
