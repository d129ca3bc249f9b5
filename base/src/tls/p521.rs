//! The curve P-521, which ring lacks: signatures, private keys and key exchange.

use std::sync::{Arc, LazyLock};

use p521::ecdsa::signature::Signer as _;
use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::ecdsa::{Signature, VerifyingKey};
use p521::elliptic_curve::sec1::ToSec1Point;
use p521::pkcs8::{DecodePrivateKey, EncodePublicKey};
use p521::{PublicKey, SecretKey};
use ring::digest;
use ring::rand::{SecureRandom, SystemRandom};
use rustls::crypto::{ActiveKeyExchange, KeyProvider, SharedSecret, SupportedKxGroup, WebPkiSupportedAlgorithms};
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer,
    alg_id,
};
use rustls::sign::{Signer, SigningKey};
use rustls::{Error, NamedGroup, PeerMisbehaved, SignatureAlgorithm, SignatureScheme};

const SCALAR_BYTES: usize = 66;

static SHA256: Ecdsa = Ecdsa { hash: &digest::SHA256, id: alg_id::ECDSA_SHA256 };
static SHA384: Ecdsa = Ecdsa { hash: &digest::SHA384, id: alg_id::ECDSA_SHA384 };
static SHA512: Ecdsa = Ecdsa { hash: &digest::SHA512, id: alg_id::ECDSA_SHA512 };

/// ring's algorithms and these. rustls wants the lists for good, so they are made once and never freed.
pub static WITH_P521: LazyLock<WebPkiSupportedAlgorithms> = LazyLock::new(|| {
    let base = ring_provider().signature_verification_algorithms;
    let mut mapping = base.mapping.to_vec();
    mapping.push((SignatureScheme::ECDSA_NISTP521_SHA512, &[]));
    // In TLS 1.2 a scheme names only the hash. TLS 1.3 takes the first of each list.
    for (scheme, algorithms) in &mut mapping {
        let own = match *scheme {
            SignatureScheme::ECDSA_NISTP256_SHA256 => &SHA256,
            SignatureScheme::ECDSA_NISTP384_SHA384 => &SHA384,
            SignatureScheme::ECDSA_NISTP521_SHA512 => &SHA512,
            _ => continue,
        };
        *algorithms = [algorithms, &[own as &dyn SignatureVerificationAlgorithm][..]].concat().leak();
    }
    WebPkiSupportedAlgorithms { all: [base.all, &[&SHA256, &SHA384, &SHA512]].concat().leak(), mapping: mapping.leak() }
});

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, and is much smaller than aws-lc")]
pub fn ring_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

#[derive(Debug)]
struct Ecdsa {
    hash: &'static digest::Algorithm,
    id: AlgorithmIdentifier,
}

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(&self, public_key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let key = VerifyingKey::from_sec1_bytes(public_key).map_err(|_| InvalidSignature)?;
        let signature = Signature::from_der(signature).map_err(|_| InvalidSignature)?;
        // The crate refuses a hash of less than half the curve's size. Leading zeroes leave its value as it is.
        let mut padded = [0; digest::MAX_OUTPUT_LEN];
        padded[digest::MAX_OUTPUT_LEN - self.hash.output_len()..]
            .copy_from_slice(digest::digest(self.hash, message).as_ref());
        key.verify_prehash(&padded, &signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.id
    }
}

/// Loads P-521 keys, and leaves the others to ring.
#[derive(Debug)]
pub struct Keys;

impl KeyProvider for Keys {
    fn load_private_key(&self, der: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
        let own = match &der {
            PrivateKeyDer::Pkcs8(key) => SecretKey::from_pkcs8_der(key.secret_pkcs8_der()).ok(),
            PrivateKeyDer::Sec1(key) => SecretKey::from_sec1_der(key.secret_sec1_der()).ok(),
            _ => None,
        };
        // ring is asked first, since the crate also takes a shorter key that does not name its curve.
        ring_provider().key_provider.load_private_key(der).or_else(|error| Ok(Arc::new(Key(own.ok_or(error)?)) as _))
    }
}

#[derive(Clone, Debug)]
struct Key(SecretKey);

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme()).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(self.0.public_key().to_public_key_der().ok()?.into_vec().into())
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let signed: Result<Signature, _> = p521::ecdsa::SigningKey::from(&self.0).try_sign(message);
        Ok(signed.map_err(|error| Error::General(error.to_string()))?.to_der().as_bytes().to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ECDSA_NISTP521_SHA512
    }
}

/// In TLS 1.2, a server uses its P-521 key only with a client that lists this group.
#[derive(Debug)]
pub struct KeyExchange;

impl SupportedKxGroup for KeyExchange {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let mut bytes = [0; SCALAR_BYTES];
        SystemRandom::new().fill(&mut bytes).map_err(|_| Error::FailedToGetRandomBytes)?;
        // Of numbers with 521 bits, one in 2^260 is no key.
        bytes[0] &= 1;
        let secret = SecretKey::from_slice(&bytes).map_err(|_| Error::FailedToGetRandomBytes)?;
        Ok(Box::new(Exchange { public: secret.public_key().to_sec1_point(false).as_bytes().to_vec(), secret }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

struct Exchange {
    secret: SecretKey,
    public: Vec<u8>,
}

impl ActiveKeyExchange for Exchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, Error> {
        let peer = PublicKey::from_sec1_bytes(peer).map_err(|_| PeerMisbehaved::InvalidKeyShare)?;
        let shared = p521::ecdh::diffie_hellman(self.secret.to_nonzero_scalar(), peer.as_affine());
        Ok(SharedSecret::from(&shared.raw_secret_bytes()[..]))
    }

    fn pub_key(&self) -> &[u8] {
        &self.public
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}
