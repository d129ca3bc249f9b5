//! A registry's answers, read within bounds and sorted by what can be done about them.

use std::time::Duration;

use http::StatusCode;
use http::header::{LOCATION, RETRY_AFTER};
use reqwest::{RequestBuilder, Response};
use url::Url;

use crate::error::{Error, Result};
use crate::limits;
use crate::manifest::check_document_size;

pub async fn send(request: RequestBuilder) -> Result<Response> {
    request.send().await.map_err(connection_error)
}

/// The URL is left out, since after a redirect it may hold a signature.
pub fn connection_error(error: reqwest::Error) -> Error {
    Error::unavailable(&error.without_url())
}

/// Where a redirect leads, if `response` is one.
pub fn redirect_target(response: &Response) -> Result<Option<Url>> {
    if !matches!(response.status().as_u16(), 301 | 302 | 303 | 307 | 308) {
        return Ok(None);
    }
    let location = response.headers().get(LOCATION).and_then(|value| str::from_utf8(value.as_bytes()).ok());
    let target = location.and_then(|location| response.url().join(location).ok());
    let target = target.filter(|target| matches!(target.scheme(), "http" | "https"));
    target.map(Some).ok_or_else(|| Error::Invalid("a redirect that names no HTTP address".into()))
}

pub fn too_many_redirects() -> Error {
    Error::Invalid(format!("more than the limit of {} redirects", limits::REDIRECTS))
}

pub async fn success(mut response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let wait = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let body = response.chunk().await.ok().flatten().unwrap_or_default();
    let detail = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
    Err(refusal(status, detail["errors"][0]["message"].as_str().unwrap_or_default(), wait.map(Duration::from_secs)))
}

fn refusal(status: StatusCode, detail: &str, wait: Option<Duration>) -> Error {
    let cause = if detail.is_empty() {
        status.to_string()
    } else {
        format!("{status} ({:.300})", detail.escape_debug().to_string())
    };
    match status.as_u16() {
        401 | 403 => Error::Denied(format!("pull access denied: {cause}")),
        404 => Error::NotFound(cause),
        408 | 429 | 500.. => Error::Unavailable { cause, retry_after: Some(wait.unwrap_or_default()) },
        status => Error::UnexpectedStatus { status, cause },
    }
}

pub async fn document(mut response: Response) -> Result<Vec<u8>> {
    check_document_size(response.content_length().unwrap_or(0))?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(connection_error)? {
        check_document_size((body.len() + chunk.len()) as u64)?;
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
