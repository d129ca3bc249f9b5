//! The HTTP client for one host's TLS settings. It lives for one pull, so an idle node holds no certificate or connection.

use std::path::Path;
use std::time::Duration;

use coracle_base::{proxy, tls};

use super::settings::{Tls, read_file};
use crate::error::{At, Error, Result, with_sources};

const USER_AGENT: &str = concat!("coracle/", env!("CARGO_PKG_VERSION"));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Counted from the last byte, so a slow link is never cut off.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Reads certificates, so it blocks. The client follows no redirect: each step needs its own decision on the login.
pub fn open(settings: &Tls) -> Result<reqwest::Client> {
    let trust = if settings.insecure_skip_verify {
        tls::Trust::Anyone
    } else {
        let mut roots = tls::host_roots();
        if let Some(path) = named(&settings.ca_file) {
            roots.extend(tls::certificates(&read_file(path).at(path)?).map_err(|error| unusable(path, &error))?);
        }
        tls::Trust::Roots(roots)
    };
    let identity = match (named(&settings.cert_file), named(&settings.key_file)) {
        (Some(cert), Some(key)) => {
            let pem = [read_file(cert).at(cert)?, read_file(key).at(key)?].join(&b'\n');
            Some(tls::certified_key(&pem).map_err(|error| unusable(cert, &error))?)
        }
        (None, None) => None,
        _ => return Err(Error::Invalid("tls.cert_file and tls.key_file must be given together".into())),
    };
    let config = tls::client_config(trust, identity).map_err(|error| Error::Invalid(error.to_string()))?;
    reqwest::Client::builder()
        .user_agent(USER_AGENT)
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(READ_TIMEOUT)
        .redirect(reqwest::redirect::Policy::none())
        .proxy(reqwest::Proxy::custom(proxy::for_url))
        .tls_backend_preconfigured(config)
        .build()
        .map_err(|error| Error::Invalid(with_sources(&error)))
}

fn named(file: &str) -> Option<&Path> {
    (!file.is_empty()).then(|| Path::new(file))
}

fn unusable(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    Error::Invalid(format!("{}: {cause:#}", path.display()))
}
