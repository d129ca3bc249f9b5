//! k3s's token: `K10`, the hash of the cluster's authority, `::` and the secret; or the secret alone.

use anyhow::{Context, Result, ensure};
use secrecy::{ExposeSecret, SecretString};

use crate::api::Credentials;

pub const PREFIX: &str = "K10";

#[derive(Clone)]
pub enum Secret {
    /// `id.secret`, from `k3s token create`.
    Bootstrap(SecretString),
    Password(SecretString),
}

/// Whether it has the form of Kubernetes' bootstrap tokens.
pub fn is_bootstrap(text: &str) -> bool {
    let is_part =
        |part: &str, length| part.len() == length && part.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9'));
    text.split_once('.').is_some_and(|(id, secret)| is_part(id, 6) && is_part(secret, 16))
}

/// The hash, if the token has one, and the secret. No error repeats the text.
pub fn parse(text: &str) -> Result<(Option<&str>, Secret)> {
    let Some(rest) = text.strip_prefix(PREFIX) else {
        let kind = if is_bootstrap(text) { Secret::Bootstrap } else { Secret::Password };
        return Ok((None, kind(text.into())));
    };
    const FORM: &str = "the token is cut short or damaged: k3s's are K10, 64 hex digits, :: and a secret";
    let (hash, secret) = rest.split_once("::").unwrap_or(("", rest));
    ensure!(matches!(hash.len(), 0 | 64) && hash.bytes().all(|c| c.is_ascii_hexdigit()), FORM);
    let hash = Some(hash).filter(|hash| !hash.is_empty());
    if is_bootstrap(secret) {
        return Ok((hash, Secret::Bootstrap(secret.into())));
    }
    let (_user, password) = secret.split_once(':').filter(|(_, password)| !password.is_empty()).context(FORM)?;
    Ok((hash, Secret::Password(password.into())))
}

impl Secret {
    /// An agent is the user `node`, whichever user the token names.
    pub fn credentials(&self) -> Credentials {
        match self {
            Self::Bootstrap(token) => Credentials { bearer: Some(token.clone()), ..<_>::default() },
            Self::Password(password) => {
                Credentials { basic: Some(("node".into(), password.clone())), ..<_>::default() }
            }
        }
    }

    /// What [`parse`] reads as this secret.
    pub fn to_token(&self) -> String {
        match self {
            Self::Bootstrap(token) => format!("{PREFIX}::{}", token.expose_secret()),
            Self::Password(password) => format!("{PREFIX}::node:{}", password.expose_secret()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_token_gives_its_hash_and_secret() {
        let hash = "ab".repeat(32);
        for (text, has_hash, stored) in [
            (format!("K10{hash}::server:pass:word"), true, "K10::node:pass:word"),
            (format!("K10{hash}::abcdef.0123456789abcdef"), true, "K10::abcdef.0123456789abcdef"),
            ("K10node:secret".to_owned(), false, "K10::node:secret"),
            ("a::bare:one".to_owned(), false, "K10::node:a::bare:one"),
            ("abcdef.0123456789abcdef".to_owned(), false, "K10::abcdef.0123456789abcdef"),
        ] {
            let (found, secret) = parse(&text).unwrap();
            assert_eq!((found, secret.to_token().as_str()), (has_hash.then_some(hash.as_str()), stored));
            assert_eq!(parse(stored).unwrap().1.to_token(), stored);
        }
        for bad in ["K10abc::node:hunter2".to_owned(), format!("K10{hash}"), format!("K10{hash}::hunter2:")] {
            assert!(!parse(&bad).err().unwrap().to_string().contains("hunter2"));
        }
    }
}
