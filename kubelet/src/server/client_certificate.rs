//! Whether a client's certificate is trusted, and whom it names.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coracle_cluster::identity::provider;
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::WebPkiClientVerifier;
use x509_parser::prelude::{ASN1Time, FromDer, ParsedExtension, X509Certificate, X509Version};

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
            self.check_directly_issued(&certificate, now)?;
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

    /// Knows no chain and no constraint, and refuses a certificate that would need either.
    fn check_directly_issued(&self, leaf: &X509Certificate, now: UnixTime) -> Result<()> {
        let now = ASN1Time::from_timestamp(now.as_secs().try_into()?)?;
        ensure!(leaf.validity().is_valid_at(now), "it has expired or is not yet valid");
        let usage = leaf.extended_key_usage()?;
        ensure!(usage.is_none_or(|usage| usage.value.client_auth || usage.value.any), "it is not for clients");
        let understood = |extension: &ParsedExtension| {
            use ParsedExtension::{BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAlternativeName};
            matches!(extension, BasicConstraints(_) | KeyUsage(_) | ExtendedKeyUsage(_) | SubjectAlternativeName(_))
        };
        let plain =
            leaf.extensions().iter().all(|extension| !extension.critical || understood(extension.parsed_extension()));
        ensure!(plain, "it has a critical extension that is not understood");
        let algorithms = provider().signature_verification_algorithms.all;
        let issued = self.0.iter().filter_map(|root| X509Certificate::from_der(root).ok()).any(|(_, root)| {
            root.subject().as_raw() == leaf.issuer().as_raw()
                && matches!(root.name_constraints(), Ok(None))
                && is_signed_by(&root, algorithms, leaf.tbs_certificate.as_ref(), &leaf.signature_value.data)
        });
        ensure!(issued, "none of the client CAs has issued it");
        Ok(())
    }
}

/// Whether `signature` is that of the certificate's key on `message`, by one of `algorithms`.
pub fn is_signed_by(
    signer: &X509Certificate,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = signer.public_key();
    let head = &key.raw[..key.raw.len().saturating_sub(key.subject_public_key.data.len())];
    algorithms.iter().any(|algorithm| {
        let kind = algorithm.public_key_alg_id();
        head.windows(kind.len()).any(|window| window == &*kind)
            && algorithm.verify_signature(&key.subject_public_key.data, message, signature).is_ok()
    })
}
