//! The HTTP clients of one endpoint. They live for one pull, so an idle node holds no certificate or connection.

use std::path::Path;
use std::time::Duration;

use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};

use super::settings::{Endpoint, read_file};
use crate::error::{At, Error, Result, with_sources};

const USER_AGENT: &str = concat!("coracle/", env!("CARGO_PKG_VERSION"));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Counted from the last byte, so a slow link is never cut off.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Clients {
    pub http: reqwest::Client,
    /// Whether oci-client can talk to the endpoint. It takes no client certificate and no path before the
    /// repository, and it panics on a host that has no CA certificates.
    pub suits_oci_client: bool,
}

/// Reads the host's CA certificates, so it blocks.
pub fn open(endpoint: &Endpoint) -> Result<Clients> {
    // An error says that a provider is installed already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, and is much smaller than aws-lc")]
    rustls::crypto::ring::default_provider().install_default().ok();
    let tls = &endpoint.tls;
    let roots = match &tls.ca_file {
        Some(path) => match reqwest::Certificate::from_pem_bundle(&read_file(path).at(path)?) {
            Ok(roots) if !roots.is_empty() => roots,
            _ => return Err(unusable(path, "a CA certificate")),
        },
        None => Vec::new(),
    };
    let identity = match (&tls.cert_file, &tls.key_file) {
        (Some(cert), Some(key)) => {
            let pem = [read_file(cert).at(cert)?, read_file(key).at(key)?].join(&b'\n');
            Some(reqwest::Identity::from_pem(&pem).map_err(|_| unusable(cert, "a certificate for key_file"))?)
        }
        (None, None) => None,
        _ => return Err(Error::Invalid("tls.cert_file and tls.key_file must be given together".into())),
    };
    let builder = || {
        let builder = reqwest::Client::builder().user_agent(USER_AGENT);
        let builder = builder.connect_timeout(CONNECT_TIMEOUT).read_timeout(SILENCE_TIMEOUT);
        identity.iter().cloned().fold(builder, reqwest::ClientBuilder::identity)
    };
    let with_host_roots = builder().build();
    let suits_oci_client = with_host_roots.is_ok() && identity.is_none() && endpoint.api.path() == "/v2";
    let http = match with_host_roots {
        _ if tls.insecure_skip_verify => builder().tls_danger_accept_invalid_certs(true).build(),
        Ok(_) if !roots.is_empty() => builder().tls_certs_merge(roots).build(),
        Ok(http) => Ok(http),
        Err(_) if endpoint.api.scheme() == "http" || !roots.is_empty() => builder().tls_certs_only(roots).build(),
        Err(error) => Err(error),
    };
    Ok(Clients { http: http.map_err(|error| Error::Invalid(with_sources(&error)))?, suits_oci_client })
}

/// Blocks, as [`open`] does.
pub fn oci_client(endpoint: &Endpoint) -> Result<oci_client::Client> {
    let mut extra_root_certificates = Vec::new();
    if let Some(path) = &endpoint.tls.ca_file {
        let bundle = String::from_utf8_lossy(&read_file(path).at(path)?).into_owned();
        let each = bundle.split_inclusive("-----END CERTIFICATE-----").filter(|pem| pem.contains("BEGIN CERTIFICATE"));
        extra_root_certificates
            .extend(each.map(|pem| Certificate { encoding: CertificateEncoding::Pem, data: pem.into() }));
    }
    Ok(oci_client::Client::try_from(ClientConfig {
        protocol: if endpoint.api.scheme() == "http" { ClientProtocol::Http } else { ClientProtocol::Https },
        accept_invalid_certificates: endpoint.tls.insecure_skip_verify,
        extra_root_certificates,
        connect_timeout: Some(CONNECT_TIMEOUT),
        read_timeout: Some(SILENCE_TIMEOUT),
        user_agent: USER_AGENT,
        ..ClientConfig::default()
    })?)
}

fn unusable(path: &Path, wanted: &str) -> Error {
    Error::Invalid(format!("{}: does not hold {wanted} in PEM", path.display()))
}
