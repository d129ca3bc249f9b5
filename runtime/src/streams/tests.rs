use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use coracle_proto::Status;
use coracle_proto::cri::{AttachRequest, ExecRequest, PortForwardRequest};
use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::{Message, Role};

use super::Server;
use super::spdy::tests::{Client, frame};
use crate::session::{Session, StreamTarget};

/// Its processes echo their input and exit with 3.
#[derive(Default)]
struct Echo {
    sizes: Arc<Mutex<Vec<(u16, u16)>>>,
}

#[async_trait::async_trait]
impl StreamTarget for Echo {
    async fn exec(&self, _: ExecRequest) -> Result<Session, Status> {
        let (stdin, stdout) = tokio::io::duplex(1024);
        let sizes = self.sizes.clone();
        let resize = Box::new(move |width, height| sizes.lock().unwrap().push((width, height)));
        Ok(Session {
            stdin: Some(Box::new(stdin)),
            stdout: Some(Box::new(stdout)),
            stderr: None,
            resize: Some(resize),
            exit: Box::pin(async { Ok(3) }),
        })
    }

    async fn attach(&self, _: AttachRequest) -> Result<Session, Status> {
        Err(Status::not_found("no such container"))
    }

    async fn dial(&self, _: &str, port: u16) -> Result<TcpStream, Status> {
        Ok(TcpStream::connect(("127.0.0.1", port)).await?)
    }
}

fn cat(tty: bool) -> ExecRequest {
    ExecRequest { stdin: true, stdout: true, tty, ..Default::default() }
}

async fn upgrade(url: &str, headers: &str) -> (String, TcpStream) {
    let (address, path) = url.trim_start_matches("http://").split_once('/').unwrap();
    let mut socket = TcpStream::connect(address).await.unwrap();
    let mut head = String::new();
    socket
        .write_all(format!("GET /{path} HTTP/1.1\r\nhost: x\r\nconnection: upgrade\r\n{headers}\r\n\r\n").as_bytes())
        .await
        .unwrap();
    while !head.ends_with("\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap().into());
    }
    (head, socket)
}

async fn websocket(url: &str, protocol: &str) -> WebSocketStream<TcpStream> {
    let (head, socket) =
        upgrade(url, &format!("upgrade: websocket\r\nsec-websocket-key: a\r\nsec-websocket-protocol: x, {protocol}"))
            .await;
    assert!(head.contains(&format!("sec-websocket-protocol: {protocol}\r\n")), "{head}");
    WebSocketStream::from_raw_socket(socket, Role::Client, None).await
}

/// What came on each channel before the server closed.
async fn transcript(mut socket: WebSocketStream<TcpStream>) -> BTreeMap<u8, Vec<u8>> {
    let mut channels = BTreeMap::<u8, Vec<u8>>::new();
    while let Some(message) = socket.next().await.map(Result::unwrap).filter(|message| !message.is_close()) {
        let data = message.into_data();
        channels.entry(data[0]).or_default().extend(&data[1..]);
    }
    channels
}

fn exit_code(status: &[u8]) -> serde_json::Value {
    serde_json::from_slice::<serde_json::Value>(status).unwrap()["details"]["causes"][0]["message"].clone()
}

#[tokio::test]
async fn a_websocket_exec_has_sizes_a_half_close_and_an_exit_code() {
    let target = Arc::new(Echo::default());
    let server = Server::new(target.clone());
    let mut socket = websocket(&server.exec_url(cat(true)).await.unwrap(), "v5.channel.k8s.io").await;
    for message in [
        &b"\x04{\"Width\":80,"[..],
        b"\x04\"Height\":24}\n{\"Width\":9,\"Height\":7}",
        b"\x09stray",
        b"\0hello",
        b"\xff\0",
    ] {
        socket.send(Message::binary(message)).await.unwrap();
    }
    let channels = transcript(socket).await;
    assert_eq!((&channels[&1][..], exit_code(&channels[&3])), (&b"hello"[..], "3".into()));
    assert_eq!(*target.sizes.lock().unwrap(), [(80, 24), (9, 7)]);
}

#[tokio::test]
async fn an_old_client_gets_a_fault_as_text_in_base64() {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let server = Server::new(Arc::new(Echo::default()));
    let url = server.attach_url(AttachRequest { stdout: true, ..Default::default() }).await.unwrap();
    let channels = transcript(websocket(&url, "base64.channel.k8s.io").await).await;
    assert!(BASE64_STANDARD.decode(&channels[&b'3']).unwrap().ends_with(b": no such container"));
}

#[tokio::test]
async fn a_spdy_exec_carries_more_than_its_queues_hold() {
    let server = Server::new(Arc::new(Echo::default()));
    let mut client = Client::new();
    let input = vec![b'x'; 3 << 20];
    let url = server.exec_url(cat(false)).await.unwrap();
    let (_, socket) = upgrade(&url, "upgrade: SPDY/3.1\r\nx-stream-protocol-version: v4.channel.k8s.io").await;
    let opening =
        [(1, "error"), (3, "stdin"), (5, "stdout")].map(|(id, kind)| client.open(id, &[("streamtype", kind)]));
    let wire = [opening.concat(), frame(3, true, &input)].concat();
    let (mut from, mut to) = socket.into_split();
    let receive = async {
        let mut streams = BTreeMap::<u32, Vec<u8>>::new();
        loop {
            let word = from.read_u32().await.unwrap();
            let rest = from.read_u32().await.unwrap();
            let mut body = vec![0; (rest & 0xff_ffff) as usize];
            from.read_exact(&mut body).await.unwrap();
            streams.entry(word).or_default().extend(body);
            if word == 1 && rest >> 24 == 1 {
                return streams;
            }
        }
    };
    let (_, streams) = tokio::join!(to.write_all(&wire), receive);
    assert!(streams[&5] == input);
    assert_eq!(exit_code(&streams[&1]), "3");
}

#[tokio::test]
async fn a_websocket_forward_opens_each_channel_with_its_port() {
    let server = Server::new(Arc::new(Echo::default()));
    let pod = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = pod.local_addr().unwrap().port();
    let url =
        server.port_forward_url(PortForwardRequest { port: vec![port.into()], ..Default::default() }).await.unwrap();
    let mut socket = websocket(&url, "v4.channel.k8s.io").await;
    socket.send(Message::binary(&b"\0?"[..])).await.unwrap();
    let (mut served, _) = pod.accept().await.unwrap();
    assert_eq!(served.read_u8().await.unwrap(), b'?');
    served.write_all(b"!").await.unwrap();
    drop(served);
    let [low, high] = port.to_le_bytes();
    assert_eq!(transcript(socket).await, [(0, vec![low, high, b'!']), (1, vec![low, high])].into());
}

#[tokio::test]
async fn a_url_works_once_and_only_so_many_wait() {
    let server = Server::new(Arc::new(Echo::default()));
    let url = server.exec_url(cat(false)).await.unwrap();
    for status in ["403", "404"] {
        let (head, _) = upgrade(&url, "upgrade: SPDY/3.1\r\nx-stream-protocol-version: v9.channel.k8s.io").await;
        assert_eq!(&head[9..12], status);
    }
    for _ in 0..1000 {
        server.exec_url(cat(false)).await.unwrap();
    }
    assert_eq!(server.exec_url(cat(false)).await.unwrap_err().code(), tonic::Code::ResourceExhausted);
}
