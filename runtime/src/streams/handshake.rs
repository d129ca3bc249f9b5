//! The HTTP upgrade that starts a stream.

use http::header::{self, HeaderMap, HeaderName};
use http::{Response, StatusCode};
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

const SPDY_PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");
const SPDY_ACCEPTED: HeaderName = HeaderName::from_static("x-accepted-stream-protocol-versions");

/// SPDY inside WebSocket messages, for proxies that pass only the latter.
pub const TUNNEL: &str = "SPDY/3.1+portforward.k8s.io";

/// The protocols of one kind of stream.
pub struct Protocols {
    spdy: &'static [&'static str],
    websocket: &'static [&'static str],
}

pub const COMMAND: Protocols = Protocols {
    spdy: &["v4.channel.k8s.io", "v3.channel.k8s.io", "v2.channel.k8s.io", "channel.k8s.io"],
    websocket: &[
        "v5.channel.k8s.io",
        "v4.channel.k8s.io",
        "v4.base64.channel.k8s.io",
        "channel.k8s.io",
        "base64.channel.k8s.io",
    ],
};
pub const FORWARD: Protocols =
    Protocols { spdy: &["portforward.k8s.io"], websocket: &["v4.channel.k8s.io", "v4.base64.channel.k8s.io", TUNNEL] };

#[derive(Clone, Copy)]
pub struct Negotiated {
    pub websocket: bool,
    /// Empty if the client named none.
    pub protocol: &'static str,
}

impl Negotiated {
    pub fn version(self) -> u8 {
        match self.protocol.as_bytes() {
            [b'v', digit, ..] => digit - b'0',
            _ => 1,
        }
    }

    pub fn base64(self) -> bool {
        self.protocol.contains("base64")
    }
}

/// The answer to a request, and the agreement if that answer switches protocols.
pub fn negotiate(request: &HeaderMap, protocols: &Protocols) -> (Response<String>, Option<Negotiated>) {
    let upgrades_to = |name: &str| tokens(request, &header::UPGRADE).any(|token| token.eq_ignore_ascii_case(name));
    let key = request.get(header::SEC_WEBSOCKET_KEY).filter(|_| upgrades_to("websocket"));
    let (field, known) = match key {
        Some(_) => (header::SEC_WEBSOCKET_PROTOCOL, protocols.websocket),
        None if upgrades_to("SPDY/3.1") => (SPDY_PROTOCOL, protocols.spdy),
        None => {
            return (error_response(StatusCode::BAD_REQUEST, "unable to upgrade: ask for SPDY/3.1 or WebSocket"), None);
        }
    };
    let protocol = match tokens(request, &field).find_map(|asked| known.iter().find(|known| **known == asked)) {
        Some(protocol) => *protocol,
        None if tokens(request, &field).next().is_none() => "",
        None => {
            let mut answer =
                error_response(StatusCode::FORBIDDEN, &format!("unable to upgrade: the protocols are {known:?}"));
            answer.headers_mut().extend(known.iter().map(|name| (SPDY_ACCEPTED, http::HeaderValue::from_static(name))));
            return (answer, None);
        }
    };
    let mut answer = Response::builder().status(StatusCode::SWITCHING_PROTOCOLS).header(header::CONNECTION, "Upgrade");
    answer = match key {
        Some(key) => answer
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes())),
        None => answer.header(header::UPGRADE, "SPDY/3.1"),
    };
    if !protocol.is_empty() {
        answer = answer.header(field, protocol);
    }
    match answer.body(String::new()) {
        Ok(answer) => (answer, Some(Negotiated { websocket: key.is_some(), protocol })),
        Err(error) => (error_response(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()), None),
    }
}

pub fn error_response(status: StatusCode, why: &str) -> Response<String> {
    let mut answer = Response::new(format!("{why}\n"));
    *answer.status_mut() = status;
    answer
}

fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|token| !token.is_empty())
}
