//! TLS on the secure port, and client certificates.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, ResolvesServerCert, WebPkiClientVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig, SignatureScheme, version};
use tokio_rustls::TlsAcceptor;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::access::User;
use crate::config::Config;

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, and is much smaller than aws-lc")]
fn provider() -> CryptoProvider {
    crypto::ring::default_provider()
}

pub fn acceptor(config: &Config, certificate: Arc<dyn ResolvesServerCert>) -> Result<TlsAcceptor> {
    let mut provider = provider();
    if !config.tls_cipher_suites.is_empty() {
        // The list does not apply to TLS 1.3. Go also knows the ChaCha20 suites without their last part.
        provider.cipher_suites.retain(|suite| {
            let name = format!("{:?}", suite.suite());
            let listed = |asked: &String| *asked == name || format!("{asked}_SHA256") == name;
            suite.tls13().is_some() || config.tls_cipher_suites.iter().any(listed)
        });
    }
    let versions: &[_] = match config.tls_min_version.as_deref() {
        Some("VersionTLS13") => &[&version::TLS13],
        None | Some("VersionTLS10" | "VersionTLS11" | "VersionTLS12") => &[&version::TLS13, &version::TLS12],
        Some(other) => bail!("tlsMinVersion: unknown version {other:?}"),
    };
    let verifier =
        ProofOfKey { algorithms: provider.signature_verification_algorithms, ask: config.client_ca_file.is_some() };
    let builder = ServerConfig::builder_with_provider(Arc::new(provider)).with_protocol_versions(versions)?;
    let mut tls = builder.with_client_cert_verifier(Arc::new(verifier)).with_cert_resolver(certificate);
    tls.alpn_protocols = vec![b"http/1.1".to_vec()];
    tls.session_storage = Arc::new(NoServerSessionStorage {});
    Ok(TlsAcceptor::from(Arc::new(tls)))
}

/// The CAs in `path`. It is read for each use, so that a replaced file takes effect at once.
pub fn authorities(path: &Path) -> Result<Arc<dyn ClientCertVerifier>> {
    let load = || {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_file_iter(path)?.flatten());
        ensure!(!roots.is_empty(), "it holds no certificate");
        Ok(WebPkiClientVerifier::builder_with_provider(Arc::new(roots), Arc::new(provider())).build()?)
    };
    load().with_context(|| format!("client CA file {}", path.display()))
}

/// The user is the common name, and the groups are the organisations.
pub fn user_of(leaf: &CertificateDer, intermediates: &[CertificateDer], ca_file: &Path) -> Result<User> {
    authorities(ca_file)?.verify_client_cert(leaf, intermediates, UnixTime::now())?;
    let (_, certificate) = X509Certificate::from_der(leaf)?;
    let subject = certificate.subject();
    let name = subject.iter_common_name().last().and_then(|name| name.as_str().ok()).filter(|name| !name.is_empty());
    let groups = subject.iter_organization().filter_map(|group| group.as_str().ok()).chain(["system:authenticated"]);
    Ok(User::new(name.context("it has no common name")?, groups))
}

/// Checks in the handshake only that the client has its certificate's key. Trust is decided for each request by
/// [`user_of`], so that a caller with an unknown certificate gets a 401 or can use a token, and an expiry is noticed.
#[derive(Debug)]
struct ProofOfKey {
    algorithms: WebPkiSupportedAlgorithms,
    ask: bool,
}

type Verdict<T> = Result<T, rustls::Error>;

impl ClientCertVerifier for ProofOfKey {
    fn offer_client_auth(&self) -> bool {
        self.ask
    }

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(&self, _: &CertificateDer, _: &[CertificateDer], _: UnixTime) -> Verdict<ClientCertVerified> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        crypto::verify_tls12_signature(message, leaf, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        crypto::verify_tls13_signature(message, leaf, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
