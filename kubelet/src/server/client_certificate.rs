//! Whether a client's certificate is trusted, and whom it names.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coracle_base::tls::{Role, check_directly_issued, provider};
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use x509_parser::prelude::{FromDer, X509Certificate, X509Version};

pub struct Authorities(Vec<CertificateDer<'static>>);

impl Authorities {
    /// The file is read for each use, so that a replaced one takes effect at once.
    pub fn load(path: &Path) -> Result<Self> {
        let load = || {
            let certificates: Vec<_> = CertificateDer::pem_file_iter(path)?.collect::<Result<_, _>>()?;
            ensure!(!certificates.is_empty(), "it holds no certificate");
            Ok(Self(certificates))
        };
        load().with_context(|| format!("client CA file {}", path.display()))
    }

    /// The user's name, which is the common name, and the groups, which are the organisations.
    pub fn user_of(
        &self,
        leaf: &CertificateDer,
        rest: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(String, Vec<String>)> {
        let (_, certificate) = X509Certificate::from_der(leaf)?;
        // OpenSSL's defaults make these two kinds. Kubernetes takes them, and rustls does not.
        if certificate.version() == X509Version::V1 || certificate.is_ca() {
            check_directly_issued(leaf, Role::Client, &self.0, now)?;
        } else {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(self.0.iter().cloned());
            let verifier =
                WebPkiClientVerifier::builder_with_provider(Arc::new(roots), Arc::new(provider())).build()?;
            verifier.verify_client_cert(leaf, rest, now)?;
        }
        let subject = certificate.subject();
        let name =
            subject.iter_common_name().last().and_then(|name| name.as_str().ok()).filter(|name| !name.is_empty());
        let groups = subject.iter_organization().filter_map(|group| group.as_str().ok()).map(str::to_owned);
        Ok((name.context("it has no common name")?.to_owned(), groups.collect()))
    }
}
