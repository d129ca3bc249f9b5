//! What a registry may be shown to sign in.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::error::{Error, Result};

#[derive(Clone, Default, PartialEq, Eq)]
pub enum Login {
    #[default]
    Anonymous,
    Password {
        user: String,
        password: String,
    },
    /// An OAuth 2 refresh token, which is traded for a bearer token.
    IdentityToken(String),
    /// A bearer token, which is sent as it is.
    RegistryToken(String),
}

impl Login {
    /// From the fields of a Docker configuration, where `auth` is `user:password` in base64.
    pub fn from_fields(user: &str, password: &str, auth: &str, identity_token: &str) -> Result<Self> {
        if !identity_token.is_empty() {
            return Ok(Self::IdentityToken(identity_token.into()));
        }
        if !user.is_empty() {
            return Ok(Self::Password { user: user.into(), password: password.into() });
        }
        if auth.is_empty() {
            return Ok(Self::Anonymous);
        }
        let pair = BASE64_STANDARD.decode(auth.trim()).ok().and_then(|pair| String::from_utf8(pair).ok());
        match pair.as_deref().and_then(|pair| pair.split_once(':')) {
            Some((user, password)) => Ok(Self::Password { user: user.into(), password: password.into() }),
            None => Err(Error::Invalid("auth is not user:password in base64".into())),
        }
    }
}
