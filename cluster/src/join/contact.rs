//! The requests of a join, with messages for the operator.

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{Response, StatusCode};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::api::{Address, Route};

/// Signers date a certificate back by this much, and no more.
const MOST_SKEW: SignedDuration = SignedDuration::from_mins(5);

/// The first request, which sends no secret to a server that nothing has verified yet.
pub async fn unverified(server: &Address, path: &str) -> Result<Response<Bytes>> {
    let answer = Route::unverified(server).get_once(path).await.map_err(|cause| {
        anyhow!("cannot reach the server {server}: {}. Check its address, and that it is running", cause.root_cause())
    })?;
    let date = answer.headers().get(http::header::DATE).and_then(|date| date.to_str().ok());
    date.map_or(Ok(()), |date| check_clock(date, Timestamp::now()))?;
    Ok(answer)
}

fn check_clock(date: &str, now: Timestamp) -> Result<()> {
    let Ok(theirs) = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date) else { return Ok(()) };
    ensure!(
        now.duration_since(theirs).abs() <= MOST_SKEW,
        "this box's clock says {now:.0} and the server's says {theirs:.0}, so they would refuse each other's \
         certificates. Set the clock that is wrong, for instance with `timedatectl set-ntp true`"
    );
    Ok(())
}

/// The first request with the pinned authority, which shows whether the server is who it says.
pub async fn verified(route: &Route, server: &Address, path: &str) -> Result<Response<Bytes>> {
    route.get_once(path).await.map_err(|cause| {
        anyhow!("cannot verify {server} by the cluster's certificate authority: {}", cause.root_cause())
    })
}

pub enum Found {
    Object(Value),
    Missing,
    Forbidden,
    Unauthorized,
}

pub async fn get(route: &Route, path: &str) -> Result<Found> {
    let answer = route.get_once(path).await.context("cannot reach the server")?;
    let object = serde_json::from_slice::<Value>(answer.body());
    Ok(match answer.status() {
        StatusCode::OK => Found::Object(object.with_context(|| format!("the server's answer to {path}"))?),
        StatusCode::NOT_FOUND => Found::Missing,
        StatusCode::FORBIDDEN => Found::Forbidden,
        StatusCode::UNAUTHORIZED => Found::Unauthorized,
        status => bail!("{path}: the server answers {status}: {}", object.unwrap_or_default()["message"]),
    })
}

/// None if the caller may not list them.
pub async fn list(route: &Route, path: &str) -> Result<Option<Vec<Value>>> {
    let mut all = Vec::new();
    let mut next = String::new();
    loop {
        let Found::Object(mut page) = get(route, &format!("{path}?limit=100&continue={next}")).await? else {
            return Ok(None);
        };
        all.extend(page.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default());
        next = form_urlencoded::byte_serialize(text(&page["metadata"]["continue"]).as_bytes()).collect();
        if next.is_empty() {
            return Ok(Some(all));
        }
    }
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn to_pem(certificate: &[u8]) -> String {
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(certificate))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_is_minutes_off_either_way_is_refused() {
        let passes = ["11:54:00", "11:56:00", "12:04:00", "12:06:00"].map(|time| {
            check_clock("Mon, 01 Jun 2026 12:00:00 GMT", format!("2026-06-01T{time}Z").parse().unwrap()).is_ok()
        });
        assert_eq!(passes, [false, true, true, false]);
    }
}
