//! registries.yaml, in the form that k3s reads: mirrors, rewrites, logins and TLS.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use regex_lite::Regex;
use serde::Deserialize;
use url::Url;

use super::login::Login;
use crate::error::{At, Error, Result};
use crate::limits;
use crate::manifest::nullable;
use crate::reference::{DOCKER_HUB, Reference, is_repository};

const DOCKER_HUB_HOST: &str = "registry-1.docker.io";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    #[serde(deserialize_with = "nullable")]
    mirrors: BTreeMap<String, Option<Mirror>>,
    #[serde(deserialize_with = "nullable")]
    configs: BTreeMap<String, Option<Host>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mirror {
    #[serde(deserialize_with = "nullable")]
    endpoint: Vec<Address>,
    #[serde(deserialize_with = "nullable")]
    rewrite: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
struct Host {
    auth: Option<Auth>,
    tls: Option<Tls>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Auth {
    username: String,
    password: String,
    auth: String,
    #[serde(alias = "identitytoken")]
    identity_token: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Tls {
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub insecure_skip_verify: bool,
}

/// The root of a registry's API, with no slash at the end.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
struct Address(Url);

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let scheme = if is_loopback(&text) { "http" } else { "https" };
        let full = if text.contains("://") { text } else { format!("{scheme}://{text}") };
        let mut url = Url::parse(&full).map_err(|error| format!("not a URL: {error}"))?;
        if !matches!(url.scheme(), "http" | "https") || !url.username().is_empty() || url.query().is_some() {
            return Err("an endpoint is an http or https URL with no login or query".into());
        }
        let path = url.path().trim_end_matches('/').to_owned();
        url.set_path(if path.is_empty() { "/v2" } else { &path });
        Ok(Self(url))
    }
}

/// One place to ask for an image.
pub struct Endpoint {
    pub api: Url,
    pub repository: String,
    /// The registry that a mirror stands in for.
    pub mirror_of: Option<String>,
    pub login: Login,
    pub tls: Tls,
}

/// Reads a registries file as a pull would, and returns the fields that it does not know.
pub fn check_registries(path: &Path) -> Result<Vec<String>> {
    Settings::parse(&read_file(path).at(path)?).map(|(_, unknown)| unknown).map_err(|error| error.about(path.display()))
}

pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut data = Vec::new();
    if std::fs::File::open(path)?.take(limits::SETTINGS_BYTES + 1).read_to_end(&mut data)? as u64
        > limits::SETTINGS_BYTES
    {
        return Err(io::Error::other(format!("larger than the limit of {} MiB", limits::SETTINGS_BYTES >> 20)));
    }
    Ok(data)
}

impl Settings {
    pub fn load(path: &Path) -> Result<Self> {
        let data = match read_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            read => read.at(path)?,
        };
        let (settings, unknown) = Self::parse(&data).map_err(|error| error.about(path.display()))?;
        for field in unknown {
            tracing::warn!(file = %path.display(), ?field, "ignoring an unknown field");
        }
        Ok(settings)
    }

    fn parse(data: &[u8]) -> Result<(Self, Vec<String>)> {
        let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
        let documents: Vec<serde_json::Value> = serde_saphyr::from_slice_multiple_with_options(data, options)
            .map_err(|error| Error::Invalid(error.to_string()))?;
        let mut all = Self::default();
        let mut unknown = Vec::new();
        for document in documents.into_iter().filter(|document| !document.is_null()) {
            let mut note = |field: serde_ignored::Path| unknown.push(field.to_string().replace(".?", ""));
            let one: Self = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(document, &mut note))
                .map_err(|error| Error::Invalid(error.to_string()))?;
            all.mirrors.extend(one.mirrors);
            all.configs.extend(one.configs);
        }
        for (name, mirror) in &all.mirrors {
            mirror.iter().try_for_each(|mirror| mirror.rules(name).map(drop))?;
        }
        Ok((all, unknown))
    }

    /// The mirrors in order, then the registry itself.
    pub fn endpoints(&self, image: &Reference, login: &Login) -> Result<Vec<Endpoint>> {
        let registry = image.registry.as_str();
        let own_host = if registry == DOCKER_HUB { DOCKER_HUB_HOST } else { registry };
        let address = |text: String| Address::try_from(text).map_err(Error::Invalid);
        let mut own = vec![address(format!("https://{own_host}"))?];
        if is_loopback(own_host) && self.host(own_host).is_none_or(|host| host.tls.is_none()) {
            own.insert(0, address(format!("http://{own_host}"))?);
        }
        let mut endpoints = Vec::new();
        if let Some(Some(mirror)) = self.mirrors.get(registry).or_else(|| self.mirrors.get("*")) {
            let rewritten = mirror.rewrite(registry, &image.repository)?;
            for Address(api) in &mirror.endpoint {
                let mut endpoint = self.endpoint(api, &rewritten, login, api.authority() != own_host)?;
                endpoint.mirror_of = (api.authority() != own_host).then(|| registry.to_owned());
                own.retain(|Address(other)| other != api || rewritten != image.repository);
                endpoints.push(endpoint);
            }
        }
        for Address(api) in &own {
            endpoints.push(self.endpoint(api, &image.repository, login, false)?);
        }
        Ok(endpoints)
    }

    /// The caller's login is for the image's registry, so a mirror gets it only if the file has none for that mirror.
    fn endpoint(&self, api: &Url, repository: &str, login: &Login, is_mirror: bool) -> Result<Endpoint> {
        let host = self.host(api.authority());
        let login = match host.and_then(|host| host.auth.as_ref()) {
            Some(auth) if is_mirror || *login == Login::Anonymous => {
                Login::from_fields(&auth.username, &auth.password, &auth.auth, &auth.identity_token)
                    .map_err(|error| error.about(format!("configs.{}.auth", api.authority())))?
            }
            _ => login.clone(),
        };
        let tls = host.and_then(|host| host.tls.clone()).unwrap_or_default();
        Ok(Endpoint { api: api.clone(), repository: repository.to_owned(), mirror_of: None, login, tls })
    }

    fn host(&self, authority: &str) -> Option<&Host> {
        let alias = if authority == DOCKER_HUB_HOST { DOCKER_HUB.to_owned() } else { format!("{authority}:443") };
        [authority, &alias, "*"].iter().find_map(|name| self.configs.get(*name))?.as_ref()
    }
}

impl Mirror {
    fn rules(&self, registry: &str) -> Result<Vec<(Regex, &String)>> {
        let compile = |pattern: &str| {
            Regex::new(pattern)
                .map_err(|error| Error::Invalid(format!("mirrors.{registry}.rewrite: {pattern:?}: {error}")))
        };
        self.rewrite.iter().map(|(pattern, replacement)| Ok((compile(pattern)?, replacement))).collect()
    }

    fn rewrite(&self, registry: &str, repository: &str) -> Result<String> {
        let rules = self.rules(registry)?;
        let Some((pattern, replacement)) = rules.iter().find(|(pattern, _)| pattern.is_match(repository)) else {
            return Ok(repository.to_owned());
        };
        let rewritten = pattern.replace_all(repository, replacement.as_str()).into_owned();
        if !is_repository(&rewritten) {
            return Err(Error::Invalid(format!("mirrors.{registry}.rewrite: {rewritten:?} is not a repository name")));
        }
        Ok(rewritten)
    }
}

pub fn is_loopback(authority: &str) -> bool {
    Url::parse(&format!("http://{authority}")).is_ok_and(|url| match url.host() {
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(url::Host::Domain("localhost")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(file: &str, image: &str) -> Vec<String> {
        let (settings, _) = Settings::parse(file.as_bytes()).unwrap();
        let endpoints = settings.endpoints(&Reference::parse(image).unwrap(), &Login::Anonymous).unwrap();
        endpoints.iter().map(|endpoint| format!("{}/{}", endpoint.api, endpoint.repository)).collect()
    }

    #[test]
    fn mirrors_come_first_and_only_they_are_rewritten() {
        let file = "\u{feff}mirrors:\r\n  r.test:\r\n    endpoint: [m.test:5000, 'http://n.test/v2/cache/']\r\n    \
                    rewrite: {'^team/(.*)': 'copy/$1'}\r\n  '*': {endpoint: [all.test]}\r\nconfigs:\r\n";
        let want = ["https://m.test:5000/v2/copy/a", "http://n.test/v2/cache/copy/a", "https://r.test/v2/team/a"];
        assert_eq!(places(file, "r.test/team/a"), want);
        assert_eq!(places(file, "other.test/a"), ["https://all.test/v2/a", "https://other.test/v2/a"]);
    }

    #[test]
    fn only_loopback_is_tried_without_tls() {
        assert_eq!(places("", "localhost:5000/a"), ["http://localhost:5000/v2/a", "https://localhost:5000/v2/a"]);
        assert_eq!(places("", "localhost.test:5000/a"), ["https://localhost.test:5000/v2/a"]);
    }

    #[test]
    fn faults_and_unknown_fields_are_named() {
        let fault = |file: &str| Settings::parse(file.as_bytes()).err().unwrap().to_string();
        assert!(fault("mirrors: {r.test: {endpoint: ['ftp://m']}}").starts_with("mirrors.r.test.endpoint[0]: "));
        assert!(fault("mirrors: {r.test: {rewrite: {'(': x}}}").starts_with("mirrors.r.test.rewrite: "));
        let (_, unknown) = Settings::parse(b"mirrors: {r.test: {endpoints: []}}").unwrap();
        assert_eq!(unknown, ["mirrors.r.test.endpoints"]);
    }
}
