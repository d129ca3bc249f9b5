//! Checks of the certificates that rustls' own parser refuses: those of version 1, and those marked as a CA.

use anyhow::{Result, ensure};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct};
use x509_parser::asn1_rs::Any;
use x509_parser::prelude::{ASN1Time, FromDer, ParsedExtension, X509Certificate};

use super::p521::WITH_P521;

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Client,
    Server,
}

pub fn parse<'a>(certificate: &'a CertificateDer) -> Result<X509Certificate<'a>, rustls::Error> {
    X509Certificate::from_der(certificate).map(|(_, parsed)| parsed).map_err(|_| CertificateError::BadEncoding.into())
}

/// Passes a certificate that is one of `roots`, or that one of them has issued. It knows no chain and no constraint,
/// and refuses a certificate that would need either.
pub fn check_directly_issued(leaf: &CertificateDer, role: Role, roots: &[CertificateDer], now: UnixTime) -> Result<()> {
    let is_root = roots.iter().any(|root| root[..] == leaf[..]);
    let leaf = parse(leaf)?;
    let now = ASN1Time::from_timestamp(now.as_secs().try_into()?)?;
    ensure!(leaf.validity().is_valid_at(now), "it has expired or is not yet valid");
    let usage = leaf.extended_key_usage()?.map(|usage| usage.value).filter(|usage| !usage.any);
    match role {
        Role::Client => ensure!(usage.is_none_or(|usage| usage.client_auth), "it is not for clients"),
        Role::Server => ensure!(usage.is_none_or(|usage| usage.server_auth), "it is not for servers"),
    }
    let understood = |extension: &ParsedExtension| {
        use ParsedExtension::{BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAlternativeName};
        matches!(extension, BasicConstraints(_) | KeyUsage(_) | ExtendedKeyUsage(_) | SubjectAlternativeName(_))
    };
    let plain =
        leaf.extensions().iter().all(|extension| !extension.critical || understood(extension.parsed_extension()));
    ensure!(plain, "it has a critical extension that is not understood");
    let has_issued = |root: X509Certificate| {
        root.subject().as_raw() == leaf.issuer().as_raw()
            && matches!(root.name_constraints(), Ok(None))
            && is_signed_by(&root, WITH_P521.all, leaf.tbs_certificate.as_ref(), &leaf.signature_value.data)
    };
    ensure!(is_root || roots.iter().flat_map(parse).any(has_issued), "none of the trusted CAs has issued it");
    Ok(())
}

/// Whether `signature` is that of the certificate's key on `message`, by one of `algorithms`.
fn is_signed_by(
    signer: &X509Certificate,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = signer.public_key();
    // rustls names a kind of key by the contents of the first field of its SubjectPublicKeyInfo.
    let Ok((_, kind)) = Any::from_der(key.raw).and_then(|(_, info)| Any::from_der(info.data)) else { return false };
    algorithms.iter().any(|algorithm| {
        *algorithm.public_key_alg_id() == *kind.data
            && algorithm.verify_signature(&key.subject_public_key.data, message, signature).is_ok()
    })
}

/// Checks that the peer has the key of `leaf`.
pub fn verify_tls12_signature(
    message: &[u8],
    leaf: &CertificateDer,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    let named = WITH_P521.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
    let algorithms = named.map_or(&[][..], |(_, algorithms)| algorithms);
    if !is_signed_by(&parse(leaf)?, algorithms, message, signed.signature()) {
        return Err(CertificateError::BadSignature.into());
    }
    Ok(HandshakeSignatureValid::assertion())
}

/// Checks that the peer has the key of `leaf`.
pub fn verify_tls13_signature(
    message: &[u8],
    leaf: &CertificateDer,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    let leaf = parse(leaf)?;
    rustls::crypto::verify_tls13_signature_with_raw_key(message, &leaf.public_key().raw.into(), signed, &WITH_P521)
}
