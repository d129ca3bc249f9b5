//! Requests and answers.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};

pub const TEXT: &str = "text/plain; charset=utf-8";
const BODY_LIMIT: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub type Request = http::Request<Incoming>;
pub type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;
pub type Outcome = Result<Response, Refusal>;

#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub status: StatusCode,
    pub why: String,
}

impl Refusal {
    pub fn new(status: StatusCode, why: impl Into<String>) -> Self {
        Self { status, why: why.into() }
    }

    pub fn bad(why: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, why)
    }

    pub fn missing(why: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, why)
    }

    pub fn no_such_page() -> Self {
        Self::missing("404 page not found")
    }

    pub fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{cause:#}"))
    }

    pub fn into_response(self) -> Response {
        let mut response = text(self.why);
        *response.status_mut() = self.status;
        response
    }
}

impl From<tonic::Status> for Refusal {
    fn from(fault: tonic::Status) -> Self {
        let status = match fault.code() {
            tonic::Code::NotFound => StatusCode::NOT_FOUND,
            tonic::Code::InvalidArgument => StatusCode::BAD_REQUEST,
            tonic::Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, fault.message())
    }
}

pub fn text(body: impl Into<Bytes>) -> Response {
    whole(TEXT, body)
}

pub fn json(value: &impl serde::Serialize) -> Outcome {
    Ok(whole("application/json", serde_json::to_vec(value).map_err(Refusal::internal)?))
}

pub fn whole(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    with_type(content_type, Full::new(body.into()).map_err(|never| match never {}).boxed_unsync())
}

pub fn streamed(content_type: &'static str, chunks: BoxStream<'static, io::Result<Bytes>>) -> Response {
    with_type(content_type, StreamBody::new(chunks.map_ok(Frame::data).boxed()).boxed_unsync())
}

fn with_type(content_type: &'static str, body: UnsyncBoxBody<Bytes, io::Error>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub async fn body_of(request: Request) -> Result<Bytes, Refusal> {
    body_within(request, BODY_LIMIT).await
}

pub async fn body_within(request: Request, limit: usize) -> Result<Bytes, Refusal> {
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(request.into_body(), limit).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(_)) => Err(Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is cut off, or larger than the limit of {} KiB", limit >> 10),
        )),
        Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive")),
    }
}

pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(text: &[u8]) -> Self {
        Self(form_urlencoded::parse(text).into_owned().collect())
    }

    pub fn all(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn get(&self, name: &'static str) -> Option<&str> {
        self.all(name).next()
    }

    /// As in Kubernetes' API, any value but these two is true.
    pub fn flag(&self, name: &'static str) -> bool {
        self.get(name).is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }
}
