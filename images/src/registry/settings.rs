//! registries.yaml, in the form that k3s reads: mirrors, rewrites, logins and TLS.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use coracle_base::yaml::{self, Dialect};
use regex_lite::Regex;
use serde::Deserialize;
use url::Url;

use super::login::Login;
use crate::error::{At, Error, Result};
use crate::limits;
use crate::reference::{DOCKER_HUB, Reference, is_repository};

const DOCKER_HUB_HOST: &str = "registry-1.docker.io";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    mirrors: BTreeMap<String, Option<Mirror>>,
    configs: BTreeMap<String, Option<Host>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mirror {
    endpoint: Vec<Address>,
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

#[derive(Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Tls {
    pub ca_file: String,
    pub cert_file: String,
    pub key_file: String,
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
    /// The pull's own login, which is for the image's registry. A mirror has none.
    login: Login,
    settings: Arc<Settings>,
}

impl Endpoint {
    /// The same place, with no repository to ask rights for.
    pub fn for_login(self) -> Self {
        Self { repository: String::new(), ..self }
    }

    /// Where a redirect has led, only a login that the file gives for that very host counts.
    pub(super) fn login_for(&self, url: &Url) -> Result<Login> {
        let host = if !is_same_server(&self.api, url) {
            self.settings
                .named_host(url.authority())
                .filter(|_| url.scheme() == "https" || is_loopback(url.authority()))
        } else if self.login == Login::Anonymous {
            self.settings.host(self.api.authority())
        } else {
            return Ok(self.login.clone());
        };
        let Some(auth) = host.and_then(|host| host.auth.as_ref()) else { return Ok(Login::Anonymous) };
        Login::from_fields(&auth.username, &auth.password, &auth.auth, &auth.identity_token)
            .map_err(|error| error.about(format!("configs.{}.auth", url.authority())))
    }

    /// A registry's blob storage usually shares its CA, so a host with no settings of its own has the endpoint's.
    pub(super) fn tls_for(&self, url: &Url) -> Tls {
        let named = self.settings.named_host(url.authority());
        let hosts = [named, self.settings.host(self.api.authority())];
        let mut tls = hosts.into_iter().find_map(|host| host?.tls.clone()).unwrap_or_default();
        // One host's login never goes out unverified because another host is exempt.
        if !is_same_server(&self.api, url) && named.is_some_and(|host| host.auth.is_some() && host.tls.is_none()) {
            tls.insecure_skip_verify = false;
        }
        tls
    }
}

/// The same host and port by the same protocol, or the step from HTTP to HTTPS on the usual ports.
pub fn is_same_server(first: &Url, next: &Url) -> bool {
    let is_upgrade = next.scheme() == "https" && first.port().is_none() && next.port().is_none();
    first.origin() == next.origin() || is_upgrade && first.host() == next.host()
}

/// Reads a registries file as a pull would, and returns its warnings.
pub fn check_registries(path: &Path) -> Result<Vec<String>> {
    Settings::parse(&read_file(path).at(path)?)
        .map(|(_, warnings)| warnings)
        .map_err(|error| error.about(path.display()))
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
        let (settings, warnings) = Self::parse(&data).map_err(|error| error.about(path.display()))?;
        for warning in warnings {
            tracing::warn!("{}: {warning}", path.display());
        }
        Ok(settings)
    }

    pub(super) fn parse(data: &[u8]) -> Result<(Self, Vec<String>)> {
        let mut all = Self::default();
        let mut warnings = Vec::new();
        for document in yaml::parse(data).map_err(|error| Error::Invalid(error.to_string()))? {
            let decoded =
                document.decode::<Self>(Dialect::GoYaml).map_err(|error| Error::Invalid(error.to_string()))?;
            warnings.extend(decoded.warnings());
            let one = decoded.value;
            all.mirrors.extend(one.mirrors);
            all.configs.extend(one.configs);
        }
        for (name, mirror) in &all.mirrors {
            mirror.iter().try_for_each(|mirror| mirror.rules(name).map(drop))?;
        }
        Ok((all, warnings))
    }

    /// The mirrors in order, then the registry itself.
    pub fn endpoints(self, image: &Reference, login: &Login) -> Result<Vec<Endpoint>> {
        let settings = Arc::new(self);
        let registry = image.registry.as_str();
        let own_host = if registry == DOCKER_HUB { DOCKER_HUB_HOST } else { registry };
        let address = |text: String| Address::try_from(text).map(|Address(api)| api).map_err(Error::Invalid);
        let secure = address(format!("https://{own_host}"))?;
        let mut own = vec![secure.clone()];
        if is_loopback(own_host) && settings.host(own_host).is_none_or(|host| host.tls.is_none()) {
            own.insert(0, address(format!("http://{own_host}"))?);
        }
        let endpoint = |api: &Url, repository: &str, is_mirror: bool| Endpoint {
            api: api.clone(),
            repository: repository.to_owned(),
            mirror_of: is_mirror.then(|| registry.to_owned()),
            login: if is_mirror { Login::Anonymous } else { login.clone() },
            settings: settings.clone(),
        };
        let mut endpoints = Vec::new();
        if let Some(Some(mirror)) = settings.mirrors.get(registry).or_else(|| settings.mirrors.get("*")) {
            let rewritten = mirror.rewrite(registry, &image.repository)?;
            for Address(api) in &mirror.endpoint {
                let is_own = api.origin() == secure.origin() || own_host == api.authority();
                endpoints.push(endpoint(api, &rewritten, !is_own));
                own.retain(|other| other != api || rewritten != image.repository);
            }
        }
        endpoints.extend(own.iter().map(|api| endpoint(api, &image.repository, false)));
        Ok(endpoints)
    }

    fn host(&self, authority: &str) -> Option<&Host> {
        self.entry(authority).or_else(|| self.configs.get("*"))?.as_ref()
    }

    fn named_host(&self, authority: &str) -> Option<&Host> {
        self.entry(authority)?.as_ref()
    }

    fn entry(&self, authority: &str) -> Option<&Option<Host>> {
        let alias = if authority == DOCKER_HUB_HOST { DOCKER_HUB.to_owned() } else { format!("{authority}:443") };
        self.configs.get(authority).or_else(|| self.configs.get(&alias))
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
    fn a_redirect_takes_no_login_past_an_unverified_certificate() {
        let file = "configs: {r.test: {tls: {insecure_skip_verify: true}}, private.test: {auth: {username: ann}}}";
        let (settings, _) = Settings::parse(file.as_bytes()).unwrap();
        let endpoint = settings.endpoints(&Reference::parse("r.test/a").unwrap(), &Login::Anonymous).unwrap().remove(0);
        let skips = |url: &str| endpoint.tls_for(&url.parse().unwrap()).insecure_skip_verify;
        assert!(skips("https://r.test/v2") && skips("https://blobs.test/") && !skips("https://private.test/v2"));
    }

    #[test]
    fn faults_and_unknown_fields_are_named() {
        let fault = |file: &str| Settings::parse(file.as_bytes()).err().unwrap().to_string();
        assert!(fault("mirrors: {r.test: {endpoint: ['ftp://m']}}").starts_with("mirrors.r.test.endpoint[0]: "));
        assert!(fault("mirrors: {r.test: {rewrite: {'(': x}}}").starts_with("mirrors.r.test.rewrite: "));
        let (_, warnings) = Settings::parse(b"mirrors: {r.test: {endpoints: []}}").unwrap();
        assert_eq!(warnings, [r#"unknown field "mirrors.r.test.endpoints""#]);
    }

    #[test]
    fn empty_values_numbers_and_repeated_keys_are_read_as_k3s_reads_them() {
        let file = "configs: {r.test: {auth: {username: 7, password: 0123}, tls: {insecure_skip_verify: , ca_file: ''}}}\n\
                    configs: {s.test: }";
        let (settings, warnings) = Settings::parse(file.as_bytes()).unwrap();
        assert_eq!(warnings, [r#"field "configs" is written more than once"#]);
        let endpoint = settings.endpoints(&Reference::parse("r.test/a").unwrap(), &Login::Anonymous).unwrap().remove(0);
        assert!(
            endpoint.login_for(&endpoint.api).unwrap() == Login::Password { user: "7".into(), password: "0123".into() }
        );
        assert!(endpoint.tls_for(&endpoint.api) == Tls::default());
    }
}
