//! The answer to a host's challenge: the login itself, or a token from the service that the host names.

use std::collections::BTreeMap;

use http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use reqwest::{Client, RequestBuilder, Response};
use serde::Deserialize;
use url::{Url, form_urlencoded};

use super::answer;
use super::login::Login;
use super::settings::{is_loopback, is_same_server};
use crate::error::{Error, Result};
use crate::limits;

/// What a request carries to sign in.
#[derive(Clone)]
pub enum Authorization {
    Basic { user: String, password: String },
    Bearer(String),
}

impl Authorization {
    pub fn add_to(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Basic { user, password } => request.basic_auth(user, Some(password)),
            Self::Bearer(token) => request.bearer_auth(token),
        }
    }
}

/// What to send after the 401 `refusal`, given the login for the host that sent it. `None` if that login has no answer.
pub async fn answer_challenge(
    http: &Client,
    login: &Login,
    repository: &str,
    refusal: &Response,
) -> Result<Option<Authorization>> {
    let offers = refusal.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
    let token = match (login, offers.filter_map(bearer_parameters).next()) {
        (Login::RegistryToken(token), _) => token.clone(),
        (_, Some(challenge)) => {
            let uses_tls = refusal.url().scheme() == "https";
            fetch_token(http, login, repository, uses_tls, &challenge).await?
        }
        (Login::Password { user, password }, None) => {
            return Ok(Some(Authorization::Basic { user: user.clone(), password: password.clone() }));
        }
        _ => return Ok(None),
    };
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::Denied("the bearer token is empty or malformed".into()));
    }
    Ok(Some(Authorization::Bearer(token)))
}

async fn fetch_token(
    http: &Client,
    login: &Login,
    repository: &str,
    registry_uses_tls: bool,
    challenge: &BTreeMap<String, String>,
) -> Result<String> {
    #[derive(Deserialize)]
    struct Granted {
        token: Option<String>,
        access_token: Option<String>,
    }
    let realm = challenge.get("realm").and_then(|realm| Url::parse(realm).ok());
    let mut realm = realm.ok_or_else(|| Error::Denied("the registry's challenge names no token service".into()))?;
    let downgrade = realm.scheme() != "https" && registry_uses_tls && !is_loopback(realm.authority());
    if downgrade && *login != Login::Anonymous {
        return Err(Error::Denied(format!("not sending the login to {realm}, which does not use TLS")));
    }
    let own_scope = format!("repository:{repository}:pull");
    let mut fields: Vec<_> =
        challenge.get("service").map(|service| ("service", service.as_str())).into_iter().collect();
    if !repository.is_empty() {
        fields.extend(challenge.get("scope").unwrap_or(&own_scope).split(' ').map(|scope| ("scope", scope)));
    }
    let mut form = String::new();
    if let Login::IdentityToken(token) = login {
        fields.extend([("grant_type", "refresh_token"), ("client_id", "coracle"), ("refresh_token", token)]);
        form = form_urlencoded::Serializer::new(form).extend_pairs(fields).finish();
    } else {
        realm.query_pairs_mut().extend_pairs(fields);
    }
    let body = ask_token_service(http, login, &realm, &form).await.map_err(|error| error.about("token service"))?;
    // The parser's message could quote the token.
    let granted: Granted =
        serde_json::from_slice(&body).map_err(|_| Error::Denied("the token service's answer is malformed".into()))?;
    Ok(granted.token.filter(|token| !token.is_empty()).or(granted.access_token).unwrap_or_default())
}

/// A redirect that leaves the service is followed without the login.
async fn ask_token_service(http: &Client, login: &Login, realm: &Url, form: &str) -> Result<Vec<u8>> {
    let mut url = realm.clone();
    for _ in 0..=limits::REDIRECTS {
        let request = match login {
            _ if !is_same_server(realm, &url) => http.get(url),
            Login::IdentityToken(_) => {
                http.post(url).header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form.to_owned())
            }
            Login::Password { user, password } => http.get(url).basic_auth(user, Some(password)),
            _ => http.get(url),
        };
        let response = answer::send(request).await?;
        match answer::redirect_target(&response)? {
            Some(target) => url = target,
            None => return answer::document(answer::success(response).await?).await,
        }
    }
    Err(answer::too_many_redirects())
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
