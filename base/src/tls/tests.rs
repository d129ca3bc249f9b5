//! Handshakes with certificates that OpenSSL makes on the spot.

use std::process::Command;

use rustls::pki_types::UnixTime;
use rustls::{ClientConnection, Connection, ServerConfig, ServerConnection, SupportedProtocolVersion, version};
use tempfile::TempDir;

use super::*;

const P256: &str = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1";
const P521: &str = "-newkey ec -pkeyopt ec_paramgen_curve:secp521r1";
const NAMED: &str = "-addext subjectAltName=DNS:r.test";

struct Pki(TempDir);

impl Pki {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn openssl(&self, arguments: &str) {
        let output = Command::new("openssl").args(arguments.split_whitespace()).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    /// It is marked as a CA, unless `options` say otherwise.
    fn make(&self, name: &str, options: &str) {
        self.openssl(&format!(
            "req -x509 -nodes -days 2 -subj /CN={name} -keyout {name}.key -out {name}.crt {options}"
        ));
    }

    fn read(&self, files: &[&str]) -> Vec<u8> {
        files.iter().flat_map(|file| std::fs::read(self.0.path().join(file)).unwrap()).collect()
    }

    fn roots(&self, name: &str) -> Vec<CertificateDer<'static>> {
        certificates(&self.read(&[&format!("{name}.crt")])).unwrap()
    }

    fn connect(&self, server: &str, root: &str, host: &str, version: &'static SupportedProtocolVersion) -> Result<()> {
        let key = certified_key(&self.read(&[&format!("{server}.crt"), &format!("{server}.key")]))?;
        let mut provider = provider();
        provider.kx_groups.retain(|group| group.name() == rustls::NamedGroup::secp521r1);
        let server = ServerConfig::builder_with_provider(provider.into()).with_protocol_versions(&[version])?;
        let server = server.with_no_client_auth().with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
        let client = client_config(Trust::Roots(self.roots(root)), None)?;
        let mut from: Connection = ClientConnection::new(client.into(), host.to_owned().try_into()?)?.into();
        let mut to: Connection = ServerConnection::new(server.into())?.into();
        while from.is_handshaking() || to.is_handshaking() {
            let mut wire = Vec::new();
            while from.wants_write() {
                from.write_tls(&mut wire)?;
            }
            let mut wire = &wire[..];
            while !wire.is_empty() {
                to.read_tls(&mut wire)?;
                to.process_new_packets()?;
            }
            std::mem::swap(&mut from, &mut to);
        }
        Ok(())
    }
}

#[test]
fn a_server_is_trusted_by_its_own_certificate_or_its_issuers_and_only_under_its_name() {
    let pki = Pki::new();
    pki.make("own", &format!("{P256} {NAMED}"));
    pki.make("ca", P521);
    pki.make("issued", &format!("{P521} {NAMED} -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"));
    pki.make("issued-ca", &format!("{P256} {NAMED} -CA ca.crt -CAkey ca.key -sha384"));
    pki.make("client", &format!("{P256} {NAMED} -addext extendedKeyUsage=clientAuth"));
    for (server, root, host, trusted) in [
        ("own", "own", "r.test", true),
        ("own", "own", "other.test", false),
        ("own", "ca", "r.test", false),
        ("issued", "ca", "r.test", true),
        ("issued", "issued", "r.test", true),
        ("issued", "own", "r.test", false),
        ("issued-ca", "ca", "r.test", true),
        ("client", "client", "r.test", false),
    ] {
        for version in [&version::TLS12, &version::TLS13] {
            let outcome = pki.connect(server, root, host, version);
            assert_eq!(outcome.is_ok(), trusted, "{server} by {root} as {host}, {version:?}: {outcome:?}");
        }
    }
}

#[test]
fn a_namesake_of_the_ca_and_an_expired_certificate_are_refused() {
    let pki = Pki::new();
    pki.make("ca", P256);
    let genuine = pki.roots("ca");
    pki.make("ca", P256);
    assert!(check_directly_issued(&pki.roots("ca")[0], Role::Server, &genuine, UnixTime::now()).is_err());
    let later = UnixTime::since_unix_epoch(std::time::Duration::from_secs(UnixTime::now().as_secs() + 3 * 86_400));
    assert!(check_directly_issued(&genuine[0], Role::Server, &genuine, UnixTime::now()).is_ok());
    assert!(check_directly_issued(&genuine[0], Role::Server, &genuine, later).is_err());
}

#[test]
fn a_certificate_with_no_extensions_is_loaded_only_with_its_own_key() {
    let pki = Pki::new();
    pki.make("ca", P256);
    for key in [P256, P521] {
        pki.openssl(&format!("req -new -nodes {key} -subj /CN=node -keyout node.key -out node.csr"));
        pki.openssl("x509 -req -in node.csr -CA ca.crt -CAkey ca.key -set_serial 7 -out node.crt");
        pki.openssl("ec -in node.key -out sec1.key");
        let loads = |key| certified_key(&pki.read(&["node.crt", key])).is_ok();
        assert_eq!(["node.key", "sec1.key", "ca.key"].map(loads), [true, true, false]);
    }
}
