//! TLS on the secure port.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use coracle_base::tls::{self, provider};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, ResolvesServerCert};
use rustls::{DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme, version};
use tokio_rustls::TlsAcceptor;

use crate::config::Config;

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
    if !config.tls_curve_preferences.is_empty() {
        provider.kx_groups.retain(|group| config.tls_curve_preferences.contains(&group.name().into()));
        ensure!(!provider.kx_groups.is_empty(), "tlsCurvePreferences: it has none of 23, 24, 25 and 29");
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

/// Checks in the handshake only that the client has its certificate's key. Trust is decided for each request by
/// `client_certificate`, so that a caller with an unknown certificate gets a 401 or can use a token, and an expiry is noticed.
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
        tls::verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        tls::verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
