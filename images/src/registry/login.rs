//! Logins, and the answer to a registry's challenge.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderMap;
use http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;
use url::{Url, form_urlencoded};

use super::answer;
use super::settings::{Endpoint, is_loopback};
use crate::error::{Error, Result};

#[derive(Clone, Default, PartialEq, Eq)]
pub enum Login {
    #[default]
    Anonymous,
    Password {
        user: String,
        password: String,
    },
    /// An OAuth 2 refresh token, which is traded for a bearer token.
    IdentityToken(String),
    /// A bearer token, which is sent as it is.
    RegistryToken(String),
}

impl Login {
    /// From the fields of a Docker configuration, where `auth` is `user:password` in base64.
    pub fn from_fields(user: &str, password: &str, auth: &str, identity_token: &str) -> Result<Self> {
        if !identity_token.is_empty() {
            return Ok(Self::IdentityToken(identity_token.into()));
        }
        if !user.is_empty() {
            return Ok(Self::Password { user: user.into(), password: password.into() });
        }
        if auth.is_empty() {
            return Ok(Self::Anonymous);
        }
        let pair = BASE64_STANDARD.decode(auth.trim()).ok().and_then(|pair| String::from_utf8(pair).ok());
        match pair.as_deref().and_then(|pair| pair.split_once(':')) {
            Some((user, password)) => Ok(Self::Password { user: user.into(), password: password.into() }),
            None => Err(Error::Invalid("auth is not user:password in base64".into())),
        }
    }
}

/// What to send after a 401 with these headers. `None` if the login has no answer to it.
pub async fn meet(http: &reqwest::Client, endpoint: &Endpoint, headers: &HeaderMap) -> Result<Option<RegistryAuth>> {
    let offers = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
    let token = match (&endpoint.login, offers.filter_map(bearer_parameters).next()) {
        (Login::RegistryToken(token), _) => token.clone(),
        (_, Some(challenge)) => fetch_token(http, endpoint, &challenge).await?,
        (Login::Password { user, password }, None) => {
            return Ok(Some(RegistryAuth::Basic(user.clone(), password.clone())));
        }
        _ => return Ok(None),
    };
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::Denied("the bearer token is empty or malformed".into()));
    }
    Ok(Some(RegistryAuth::Bearer(token)))
}

async fn fetch_token(
    http: &reqwest::Client,
    endpoint: &Endpoint,
    challenge: &BTreeMap<String, String>,
) -> Result<String> {
    #[derive(Deserialize)]
    struct Granted {
        token: Option<String>,
        access_token: Option<String>,
    }
    let realm = challenge.get("realm").and_then(|realm| Url::parse(realm).ok());
    let mut realm = realm.ok_or_else(|| Error::Denied("the registry's challenge names no token service".into()))?;
    let downgrade = realm.scheme() != "https" && endpoint.api.scheme() == "https" && !is_loopback(realm.authority());
    if downgrade && endpoint.login != Login::Anonymous {
        return Err(Error::Denied(format!("not sending the login to {realm}, which does not use TLS")));
    }
    let own_scope = format!("repository:{}:pull", endpoint.repository);
    let mut fields: Vec<_> =
        challenge.get("service").map(|service| ("service", service.as_str())).into_iter().collect();
    fields.extend(challenge.get("scope").unwrap_or(&own_scope).split(' ').map(|scope| ("scope", scope)));
    let request = if let Login::IdentityToken(token) = &endpoint.login {
        fields.extend([("grant_type", "refresh_token"), ("client_id", "coracle"), ("refresh_token", token)]);
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        http.post(realm).header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form)
    } else {
        realm.query_pairs_mut().extend_pairs(fields);
        match &endpoint.login {
            Login::Password { user, password } => http.get(realm).basic_auth(user, Some(password)),
            _ => http.get(realm),
        }
    };
    let body = async { answer::document(answer::success(answer::send(request).await?).await?).await };
    let body = body.await.map_err(|error| error.about("token service"))?;
    // The parser's message could quote the token.
    let granted: Granted =
        serde_json::from_slice(&body).map_err(|_| Error::Denied("the token service's answer is malformed".into()))?;
    Ok(granted.token.filter(|token| !token.is_empty()).or(granted.access_token).unwrap_or_default())
}

/// The parameters of `Bearer key="value",key=value`.
fn bearer_parameters(challenge: &str) -> Option<BTreeMap<String, String>> {
    let start = challenge.to_ascii_lowercase().find("bearer ")?;
    let mut rest = &challenge[start + "bearer ".len()..];
    let mut parameters = BTreeMap::new();
    while let Some((key, after)) = rest.split_once('=') {
        let quoted = after.starts_with('"');
        let mut value = String::new();
        let mut letters = after[usize::from(quoted)..].chars();
        while let Some(letter) = letters.next().filter(|letter| *letter != if quoted { '"' } else { ',' }) {
            value.extend(if quoted && letter == '\\' { letters.next() } else { Some(letter) });
        }
        parameters.entry(key.trim_matches([' ', ',']).to_ascii_lowercase()).or_insert(value);
        rest = letters.as_str();
    }
    Some(parameters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_keeps_commas_and_escapes_inside_quotes() {
        let found =
            bearer_parameters(r#"bearer Realm="https://t.test/?a=b", service=r.test,scope="a:pull,push \"""#).unwrap();
        let found: Vec<_> = found.iter().map(|(key, value)| format!("{key} {value}")).collect();
        assert_eq!(found, ["realm https://t.test/?a=b", "scope a:pull,push \"", "service r.test"]);
        assert_eq!(bearer_parameters(r#"Basic realm="r""#), None);
    }
}
