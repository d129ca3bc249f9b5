//! A server, a token and the pins of the cluster's authority, checked for their form. No error repeats the token.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use super::Membership;
use crate::api::Address;
use crate::k3s::previous;
use crate::k3s::token::{self, Secret};

/// A SHA-256 hash in lower-case hex.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Pin(String);

impl Pin {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self(hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes)))
    }

    fn parse(text: &str) -> Result<Self> {
        let text = text.trim().to_lowercase();
        let digits =
            text.strip_prefix("sha256:").filter(|digits| hex::decode(digits).is_ok_and(|hash| hash.len() == 32));
        Ok(Self(digits.context("--discovery-token-ca-cert-hash: a pin is sha256: and 64 hex digits")?.to_owned()))
    }
}

pub(super) enum Token {
    Kubeadm(SecretString),
    K3s(Secret),
}

pub struct Invitation {
    pub server: Address,
    pub(super) token: Token,
    /// Empty only if the operator has chosen to trust whoever answers.
    pub(super) pins: BTreeSet<Pin>,
}

impl Invitation {
    pub fn parse(server: &str, token: &str, pins: &[String], trust_anyone: bool) -> Result<Self> {
        let token = token.trim();
        ensure!(!token.is_empty(), "the token is empty");
        let mut pins = pins.iter().map(|pin| Pin::parse(pin)).collect::<Result<BTreeSet<_>>>()?;
        // A bootstrap token with no pin may be either's, and only k3s's lines have a URL.
        let is_k3s = token.starts_with(token::PREFIX) || (pins.is_empty() && server.contains("://"));
        let token = if is_k3s {
            ensure!(pins.is_empty(), "a k3s token holds its own pin: leave out --discovery-token-ca-cert-hash");
            let (hash, secret) = token::parse(token)?;
            pins.extend(hash.map(|hash| Pin(hash.to_lowercase())));
            Token::K3s(secret)
        } else if token::is_bootstrap(token) {
            Token::Kubeadm(token.into())
        } else {
            bail!(
                "the token is cut short or damaged: kubeadm's are 6 letters or digits, a dot and 16 more, and k3s's \
                 begin with K10"
            )
        };
        ensure!(
            !pins.is_empty() || trust_anyone,
            "there is no pin by which to verify the cluster. For kubeadm, give the --discovery-token-ca-cert-hash that \
             `kubeadm token create --print-join-command` prints. For k3s, give the whole token, which begins with \
             K10, from the server's /var/lib/rancher/k3s/server/node-token"
        );
        Ok(Self { server: server.parse()?, token, pins })
    }

    pub fn is_k3s(&self) -> bool {
        matches!(self.token, Token::K3s(_))
    }

    /// Whether k3s's own agent has made this box a node of the same cluster.
    pub fn is_for_earlier_agent(&self) -> bool {
        let pins = super::k3s::pins_of(&std::fs::read(previous::AUTHORITY).unwrap_or_default());
        pins.is_ok_and(|pins| pins.iter().any(|(pin, _)| self.pins.contains(pin)))
    }

    pub fn is_for(&self, membership: &Membership) -> bool {
        if self.pins.is_empty() { self.server == membership.server } else { !self.pins.is_disjoint(&membership.pins) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOOTSTRAP: &str = "abcdef.0123456789secret";

    #[test]
    fn the_token_and_the_pin_tell_which_kind_of_cluster_it_is() {
        let hash = "AB".repeat(32);
        let pin = [format!("sha256:{hash}")];
        let whole = format!("K10{hash}::node:secret\r\n");
        let kind = |server, token, pins: &[String], trust| {
            Invitation::parse(server, token, pins, trust).map(|it| (it.is_k3s(), it.pins.len())).unwrap()
        };
        assert_eq!(kind("a:6443", BOOTSTRAP, &pin, false), (false, 1));
        assert_eq!(kind("https://a:6443", BOOTSTRAP, &pin, false), (false, 1));
        assert_eq!(kind("a:6443", &whole, &[], false), (true, 1));
        assert_eq!(kind("a:6443", BOOTSTRAP, &[], true), (false, 0));
        assert_eq!(kind("https://a:6443", "secret", &[], true), (true, 0));
    }

    #[test]
    fn a_refusal_never_shows_the_secret() {
        let pin = [format!("sha256:{}", "ab".repeat(32))];
        for (server, token, pins, says) in [
            ("a:6443", BOOTSTRAP, &[][..], "no pin"),
            ("https://a:6443", "secret", &[], "no pin"),
            ("https://a:6443", "K10::node:secret", &[], "no pin"),
            ("a:6443", "abcdef.secret", &pin, "cut short"),
            ("a:6443", BOOTSTRAP, &[BOOTSTRAP.to_owned()], "64 hex digits"),
            (BOOTSTRAP, BOOTSTRAP, &pin, "HOST:PORT"),
        ] {
            let message = format!("{:#}", Invitation::parse(server, token, pins, false).err().unwrap());
            assert!(message.contains(says) && !message.contains("secret"), "{message}");
        }
    }
}
