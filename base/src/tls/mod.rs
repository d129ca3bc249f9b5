//! TLS that takes the keys and certificates that Go takes.
//!
//! rustls on ring refuses three kinds that OpenSSL makes on request or by default: P-521 keys (`p521`), version 1
//! certificates, and a peer whose own certificate is marked as a CA (`verify`).

mod p521;
mod server_verifier;
#[cfg(test)]
mod tests;
mod verify;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::ClientConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use self::server_verifier::ServerVerifier;
pub use self::server_verifier::Trust;
pub use self::verify::{Role, check_directly_issued, verify_tls12_signature, verify_tls13_signature};

pub fn provider() -> CryptoProvider {
    let mut provider = p521::ring_provider();
    provider.kx_groups.push(&p521::KeyExchange);
    provider.signature_verification_algorithms = *p521::WITH_P521;
    provider.key_provider = &p521::Keys;
    provider
}

/// The host's CA certificates, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name. It blocks.
pub fn host_roots() -> Vec<CertificateDer<'static>> {
    let found = rustls_native_certs::load_native_certs();
    for error in found.errors {
        tracing::debug!("cannot read CA certificates of the host: {error}");
    }
    found.certs
}

/// The certificates in `pem`, of which there must be one at least.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>()?;
    ensure!(!certificates.is_empty(), "it holds no certificate in PEM");
    Ok(certificates)
}

/// A chain, and the key that belongs to its first certificate.
pub fn certified_key(pem: &[u8]) -> Result<CertifiedKey> {
    let chain = certificates(pem)?;
    let key = PrivateKeyDer::from_pem_slice(pem).context("it holds no private key")?;
    let key = provider().key_provider.load_private_key(key)?;
    let leaf = verify::parse(&chain[0])?;
    let is_its_key = key.public_key().is_none_or(|public| *public == *leaf.public_key().raw);
    ensure!(is_its_key, "the private key does not belong to the certificate");
    Ok(CertifiedKey::new(chain, key))
}

pub fn client_config(trust: Trust, identity: Option<CertifiedKey>) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(Arc::new(provider())).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(ServerVerifier::new(trust)));
    Ok(match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    })
}
