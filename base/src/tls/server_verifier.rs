//! Whether a client trusts the server that it has reached.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme};

use super::p521::WITH_P521;
use super::verify::{self, Role};

#[derive(Debug)]
pub enum Trust {
    /// Servers that these certificates vouch for, or that show one of them.
    Roots(Vec<CertificateDer<'static>>),
    /// Any server, whatever its certificate and key.
    Anyone,
}

#[derive(Debug)]
pub struct ServerVerifier {
    trust: Trust,
    anchors: RootCertStore,
}

impl ServerVerifier {
    pub fn new(trust: Trust) -> Self {
        let mut anchors = RootCertStore::empty();
        if let Trust::Roots(roots) = &trust {
            anchors.add_parsable_certificates(roots.iter().cloned());
        }
        Self { trust, anchors }
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Trust::Roots(roots) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(leaf)?;
        if verify::parse(leaf)?.is_ca() || roots.iter().any(|root| root[..] == leaf[..]) {
            verify::check_directly_issued(leaf, Role::Server, roots, now)
                .map_err(|cause| CertificateError::Other(OtherError(Arc::new(io::Error::other(cause.to_string())))))?;
        } else {
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.anchors, intermediates, now, WITH_P521.all)?;
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.trust {
            Trust::Anyone => Ok(HandshakeSignatureValid::assertion()),
            Trust::Roots(_) => verify::verify_tls12_signature(message, leaf, signed),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.trust {
            Trust::Anyone => Ok(HandshakeSignatureValid::assertion()),
            Trust::Roots(_) => verify::verify_tls13_signature(message, leaf, signed),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        WITH_P521.supported_schemes()
    }
}
