//! A new key for a pod's certificate, in the forms that a PodCertificateRequest takes.

use anyhow::{Context, Result, bail, ensure};
use coracle_base::tls::provider;
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::SignatureScheme;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateSigningRequestDer, PrivateKeyDer};

/// PKCS #8 of version 1, up to the seed. ring writes version 2, which OpenSSL 3.0 cannot read.
const ED25519_HEAD: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

pub struct PodKey {
    /// PKCS #8.
    pub pem: String,
    /// An empty PKCS #10 request that the key has signed, in DER.
    pub stub_request: Vec<u8>,
}

impl PodKey {
    /// `kind` is a projection's `keyType`.
    pub async fn generate(kind: &str) -> Result<Self> {
        let key = match kind {
            "ECDSAP256" => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
            "ECDSAP384" => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384)?,
            "ED25519" => {
                let mut seed = [0; 32];
                SystemRandom::new().fill(&mut seed).ok().context("the kernel gives no random bytes")?;
                KeyPair::try_from([&ED25519_HEAD[..], &seed].concat())?
            }
            "ECDSAP521" => return Self::by_openssl(&["ec", "-pkeyopt", "ec_paramgen_curve:P-521"]).await,
            "RSA3072" => return Self::by_openssl(&["rsa:3072"]).await,
            "RSA4096" => return Self::by_openssl(&["rsa:4096"]).await,
            _ => bail!("unknown key type {kind:?}"),
        };
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        Ok(Self { stub_request: params.serialize_request(&key)?.der().to_vec(), pem: key.serialize_pem() })
    }

    /// ring cannot make these keys.
    async fn by_openssl(kind: &[&str]) -> Result<Self> {
        let mut command = tokio::process::Command::new("openssl");
        command.args(["req", "-new", "-nodes", "-subj", "/", "-keyout", "/dev/stdout", "-newkey"]).args(kind);
        let made = command.kill_on_drop(true).output().await.context("this key type needs the program openssl")?;
        ensure!(made.status.success(), "openssl failed: {}", String::from_utf8_lossy(&made.stderr).trim());
        let text = String::from_utf8(made.stdout)?;
        let (key, request) =
            text.split_at(text.find("-----BEGIN CERTIFICATE REQUEST").context("openssl made no request")?);
        PrivateKeyDer::from_pem_slice(key.as_bytes()).context("openssl made no key")?;
        let stub_request = CertificateSigningRequestDer::from_pem_slice(request.as_bytes())?.to_vec();
        Ok(Self { pem: key.to_owned(), stub_request })
    }

    /// The public key and a signature of the pod's UID, which the API takes in place of the request before its v1.
    pub fn public_key_and_proof(&self, pod_uid: &str) -> Result<(Vec<u8>, Vec<u8>)> {
        let key = provider().key_provider.load_private_key(PrivateKeyDer::from_pem_slice(self.pem.as_bytes())?)?;
        let schemes =
            [SignatureScheme::ECDSA_NISTP256_SHA256, SignatureScheme::ED25519, SignatureScheme::RSA_PSS_SHA256];
        let signer = key.choose_scheme(&schemes).context("this key type needs a cluster of 1.36 or later")?;
        Ok((key.public_key().context("the key has no public part")?.to_vec(), signer.sign(pod_uid.as_bytes())?))
    }
}
