//! Where logins go, on servers that note what they were sent.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use super::*;
use crate::error::Result;
use crate::reference::Reference;

/// `ann:secret` in base64.
const ANNS: &str = "Basic YW5uOnNlY3JldA==";

struct Server {
    host: String,
    /// The authorization and the body of each request.
    shown: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// `answer` gets the path and the authorization, and gives a status with any header, and a body.
    fn start(answer: impl Fn(&str, &str) -> (String, &'static str) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { host: listener.local_addr().unwrap().to_string(), shown: Arc::default() };
        let shown = server.shown.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let mut reader = BufReader::new(&socket);
                let lines = reader.by_ref().lines().map_while(std::result::Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let header = |name| head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
                let mut sent = header("authorization: ").to_owned();
                reader.take(header("content-length: ").parse().unwrap_or(0)).read_to_string(&mut sent).unwrap();
                let (status, body) = answer(head[0].split(' ').nth(1).unwrap(), &sent);
                shown.lock().unwrap().push(sent);
                let length = body.len();
                write!(&socket, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}")
                    .ok();
            }
        });
        server
    }

    /// Gives `then` to those who show `wanted`, and `challenge` to the others.
    fn guarded(wanted: &'static str, challenge: String, then: (String, &'static str)) -> Self {
        Self::start(move |_, shown| match shown == wanted {
            true => then.clone(),
            false => (format!("401 No\r\nwww-authenticate: {challenge}"), ""),
        })
    }

    fn shown(&self) -> Vec<String> {
        self.shown.lock().unwrap().clone()
    }

    fn redirect(&self) -> (String, &'static str) {
        (format!("307 On\r\nlocation: http://{}/v2/other/manifests/1", self.host), "")
    }

    fn as_realm(&self) -> String {
        format!("Bearer realm=\"http://{}/token\"", self.host)
    }
}

fn ok(body: &'static str) -> (String, &'static str) {
    ("200 OK".into(), body)
}

fn ann() -> Login {
    Login::Password { user: "ann".into(), password: "secret".into() }
}

/// Asks the first endpoint.
async fn fetch(file: &str, registry: &Server, login: Login) -> Result<Vec<u8>> {
    let image = Reference::parse(&format!("{}/app:1", registry.host)).unwrap();
    let endpoint = Settings::parse(file.as_bytes()).unwrap().0.endpoints(&image, &login).unwrap().remove(0);
    Repository::new(endpoint).manifest("1").await
}

#[tokio::test]
async fn a_mirror_gets_only_its_own_login() {
    let registry = Server::start(|_, _| ok(""));
    let mirror = Server::guarded("Basic bWU6bWluZQ==", "Basic".into(), ok("manifest"));
    let file = format!("mirrors: {{'*': {{endpoint: ['{}']}}}}\n", mirror.host);
    assert!(fetch(&file, &registry, ann()).await.is_err());
    assert_eq!(mirror.shown(), [""]);
    let file = format!("{file}configs: {{'{}': {{auth: {{username: me, password: mine}}}}}}", mirror.host);
    assert_eq!(fetch(&file, &registry, ann()).await.unwrap(), b"manifest");
}

#[tokio::test]
async fn no_redirect_takes_a_token_to_another_server() {
    let storage = Server::start(|path, _| match path {
        "/end" => ok("manifest"),
        _ => ("302 On\r\nlocation: /end".into(), ""),
    });
    let tokens = Server::guarded(ANNS, "Basic".into(), ok(r#"{"token": "anns"}"#));
    let registry = Server::guarded("Bearer anns", tokens.as_realm(), storage.redirect());
    assert_eq!(fetch("", &registry, ann()).await.unwrap(), b"manifest");
    assert_eq!(storage.shown(), ["", ""]);
}

#[tokio::test]
async fn a_second_registry_gets_a_token_of_its_own_and_no_login() {
    let tokens = Server::start(|path, _| ok(if path.contains("other") { r#"{"token": "public"}"# } else { "{}" }));
    let second = Server::guarded("Bearer public", tokens.as_realm(), ok("manifest"));
    let registry = Server::guarded(ANNS, "Basic".into(), second.redirect());
    assert_eq!(fetch("", &registry, ann()).await.unwrap(), b"manifest");
    let for_all = "configs: {'*': {auth: {username: ann, password: secret}}}";
    assert_eq!(fetch(for_all, &registry, Login::Anonymous).await.unwrap(), b"manifest");
    assert_eq!(tokens.shown(), ["", ""]);
    assert_eq!(second.shown(), ["", "Bearer public", "", "Bearer public"]);
}

#[tokio::test]
async fn a_token_service_cannot_pass_the_login_on() {
    for login in [ann(), Login::IdentityToken("refresh".into())] {
        let elsewhere = Server::start(|_, _| ok(r#"{"token": "t"}"#));
        let redirect = elsewhere.redirect();
        let tokens = Server::start(move |_, _| redirect.clone());
        fetch("", &Server::guarded("Bearer t", tokens.as_realm(), ok("")), login).await.unwrap();
        assert_ne!(tokens.shown(), [""]);
        assert_eq!(elsewhere.shown(), [""]);
    }
}

#[tokio::test]
async fn endless_redirects_are_refused() {
    let registry = Server::start(|_, _| ("307 On\r\nlocation: again".into(), ""));
    assert!(fetch("", &registry, ann()).await.unwrap_err().to_string().contains("limit of 10 redirects"));
}
