//! Logins by registry, as Docker's config.json and .dockercfg hold them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use coracle_base::yaml::{self, Dialect};
use coracle_images::Reference;
use coracle_proto::cri::AuthConfig;
use k8s_openapi::api::core::v1::Secret;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::login::{Login, Owner};
use super::pattern::Pattern;

#[derive(Clone, Default)]
pub struct Logins(Vec<(Pattern, Login)>);

#[derive(Deserialize)]
pub struct Entry {
    username: Option<String>,
    password: Option<String>,
    auth: Option<String>,
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

impl Logins {
    pub fn parse(text: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct File {
            auths: Option<BTreeMap<String, Entry>>,
        }
        Self::new(parse_redacted::<File>(text)?.auths.unwrap_or_default())
    }

    pub fn parse_legacy(text: &[u8]) -> Result<Self> {
        Self::new(parse_redacted(text)?)
    }

    pub fn of_secret(secret: &Secret) -> Result<Self> {
        let data =
            |key: &str| secret.data.as_ref().and_then(|data| data.get(key)).with_context(|| format!("it has no {key}"));
        match secret.type_.as_deref().unwrap_or("Opaque") {
            "kubernetes.io/dockerconfigjson" => Self::parse(&data(".dockerconfigjson")?.0),
            "kubernetes.io/dockercfg" => Self::parse_legacy(&data(".dockercfg")?.0),
            other => bail!("its type is {other}, and not kubernetes.io/dockerconfigjson"),
        }
    }

    pub fn new(entries: BTreeMap<String, Entry>) -> Result<Self> {
        let mut logins = Self::default();
        for (place, entry) in entries {
            let (username, password) = match entry.auth.filter(|auth| !auth.is_empty()) {
                Some(auth) => {
                    split(&auth).with_context(|| format!("auth of {place:?} is not user:password in base64"))?
                }
                None => (entry.username.unwrap_or_default(), entry.password.unwrap_or_default()),
            };
            let identity_token = entry.identitytoken.unwrap_or_default();
            let registry_token = entry.registrytoken.unwrap_or_default();
            let login = AuthConfig { username, password, identity_token, registry_token, ..AuthConfig::default() };
            // Docker writes empty entries for logins that a credential helper keeps.
            if login != AuthConfig::default() {
                logins.0.push((Pattern::new(&place), Login { auth: login, owner: Owner::Node }));
            }
        }
        Ok(logins)
    }

    pub fn owned_by(mut self, owner: &Owner) -> Self {
        self.0.iter_mut().for_each(|(_, login)| login.owner = owner.clone());
        self
    }

    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// The most specific first: longer paths before shorter ones, and names before wildcards.
    pub fn matching(mut self, image: &Reference) -> Vec<Login> {
        self.0.retain(|(pattern, _)| pattern.matches(image));
        self.0.sort_by(|(one, _), (other, _)| other.cmp(one));
        self.0.into_iter().map(|(_, login)| login).collect()
    }
}

/// The parser's own message may quote a password, so a fault is told only by its place.
pub fn parse_redacted<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    let decoded = yaml::parse_json(text)?.decode(Dialect::GoJson);
    Ok(decoded.map_err(|error| anyhow!("a missing or unexpected value at {:?}", error.field))?.value)
}

fn split(auth: &str) -> Option<(String, String)> {
    let digits: Vec<u8> = auth.bytes().filter(|byte| !byte.is_ascii_whitespace() && *byte != b'=').collect();
    let pair = String::from_utf8(BASE64_STANDARD_NO_PAD.decode(digits).ok()?).ok()?;
    pair.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))
}
