//! Learns a kubeadm cluster's certificate authority from the ConfigMap `cluster-info`, which the token has signed.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use coracle_base::{tls, yaml};
use ring::hmac;
use serde_json::Value;

use crate::api::{Address, Route};
use crate::join::contact::{self, text};
use crate::join::invitation::{Invitation, Pin};

const PATH: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
/// The controller manager signs for a new token a moment after it is made.
const SIGNATURE_TRIES: u32 = 10;
const SIGNATURE_WAIT: Duration = Duration::from_millis(500);
pub const NEW_TOKEN: &str = "Get a new line with `kubeadm token create --print-join-command`";

pub struct Discovered {
    /// In PEM.
    pub authority: Vec<u8>,
    pub pins: BTreeSet<Pin>,
    pub advertised: Option<Address>,
}

pub async fn discover(invitation: &Invitation, token: &str) -> Result<Discovered> {
    let server = &invitation.server;
    let (id, secret) = token.split_once('.').unwrap_or_default();
    let mut tries = 1..SIGNATURE_TRIES;
    let (kubeconfig, signature) = loop {
        let answer = contact::unverified(server, PATH).await?;
        let status = answer.status();
        ensure!(!status.is_server_error(), "the server {server} is not ready: it answers {status}");
        ensure!(
            status.is_success(),
            "{server} does not publish kubeadm's cluster-info: it answers {status}. If it is a k3s server, give its \
             whole token, which begins with K10"
        );
        let info: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
        match info["data"][format!("jws-kubeconfig-{id}")].as_str() {
            Some(signature) => break (text(&info["data"]["kubeconfig"]).to_owned(), signature.to_owned()),
            None if tries.next().is_some() => tokio::time::sleep(SIGNATURE_WAIT).await,
            None => bail!("the cluster has no token with the id {id}: it is wrong or has expired. {NEW_TOKEN}"),
        }
    };
    ensure!(is_signed(&kubeconfig, &signature, secret), "the token is wrong in the part after its dot. {NEW_TOKEN}");

    let (authority, advertised) = read_kubeconfig(&kubeconfig).context("the cluster's cluster-info")?;
    let mut pins = BTreeSet::new();
    let mut pinned = String::new();
    for certificate in tls::certificates(&authority).context("the cluster's certificate authority")? {
        let pin = Pin::of(x509_parser::parse_x509_certificate(&certificate)?.1.public_key().raw);
        if invitation.pins.is_empty() || invitation.pins.contains(&pin) {
            pinned += &contact::to_pem(&certificate);
        }
        pins.insert(pin);
    }
    ensure!(
        !pinned.is_empty(),
        "the pin does not match the certificate authority of {server}: either --discovery-token-ca-cert-hash is \
         wrong, or this is not the cluster's server. {NEW_TOKEN}"
    );
    // Anyone who has the token can sign a list of authorities, so only the pinned ones may vouch for the rest.
    let again = contact::verified(&Route::verified(server, pinned.as_bytes(), <_>::default())?, server, PATH).await?;
    let info: Value = serde_json::from_slice(again.body()).unwrap_or_default();
    ensure!(info["data"]["kubeconfig"] == kubeconfig, "{server} gave another cluster-info once it was verified");
    Ok(Discovered { authority, pins, advertised })
}

/// `signature` is a JWS with its content left out: `header..mac`.
fn is_signed(content: &str, signature: &str, secret: &str) -> bool {
    let Some((header, mac)) = signature.split_once("..") else { return false };
    let signed = format!("{header}.{}", BASE64_URL_SAFE_NO_PAD.encode(content));
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    BASE64_URL_SAFE_NO_PAD.decode(mac).is_ok_and(|mac| hmac::verify(&key, signed.as_bytes(), &mac).is_ok())
}

fn read_kubeconfig(kubeconfig: &str) -> Result<(Vec<u8>, Option<Address>)> {
    let document = yaml::documents(kubeconfig.as_bytes())?.into_iter().next().unwrap_or_default();
    let cluster = &document["clusters"][0]["cluster"];
    let authority = cluster["certificate-authority-data"].as_str().context("it has no certificate authority")?;
    Ok((BASE64_STANDARD.decode(authority)?, text(&cluster["server"]).parse().ok()))
}
