//! A registry's answers, read within bounds and sorted by what can be done about them.

use std::time::Duration;

use http::StatusCode;
use http::header::RETRY_AFTER;
use oci_client::errors::{OciDistributionError, OciErrorCode};
use reqwest::{RequestBuilder, Response};

use crate::error::{Error, Result};
use crate::manifest::check_document_size;

pub async fn send(request: RequestBuilder) -> Result<Response> {
    request.send().await.map_err(broken)
}

/// The URL is left out, since after a redirect it may hold a signature.
pub fn broken(error: reqwest::Error) -> Error {
    Error::unavailable(&error.without_url())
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
        _ => Error::Invalid(format!("unexpected answer {cause}")),
    }
}

pub async fn document(mut response: Response) -> Result<Vec<u8>> {
    check_document_size(response.content_length().unwrap_or(0))?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        check_document_size((body.len() + chunk.len()) as u64)?;
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

impl From<OciDistributionError> for Error {
    fn from(error: OciDistributionError) -> Self {
        match error {
            OciDistributionError::RequestError(error) => broken(error),
            OciDistributionError::UnauthorizedError { .. } => refusal(StatusCode::UNAUTHORIZED, "", None),
            OciDistributionError::ServerError { code, .. } => {
                refusal(StatusCode::from_u16(code).unwrap_or(StatusCode::BAD_GATEWAY), "", None)
            }
            OciDistributionError::RegistryError { envelope, .. } => {
                let first = envelope.errors.first();
                let status = match first.map(|error| &error.code) {
                    Some(OciErrorCode::Toomanyrequests) => StatusCode::TOO_MANY_REQUESTS,
                    Some(OciErrorCode::Unauthorized | OciErrorCode::Denied) => StatusCode::FORBIDDEN,
                    Some(OciErrorCode::BlobUnknown | OciErrorCode::NameUnknown) => StatusCode::NOT_FOUND,
                    _ => StatusCode::BAD_REQUEST,
                };
                refusal(status, first.map_or("", |error| &error.message), None)
            }
            other => Self::Invalid(other.to_string()),
        }
    }
}
