//! A login, and whose it is.

use coracle_proto::cri::AuthConfig;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq)]
pub struct Login {
    pub auth: AuthConfig,
    pub owner: Owner,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Owner {
    /// Every pod may use it.
    #[default]
    Node,
    /// One from a manifest has no UID.
    Secret { uid: Option<String> },
    /// A provider gave it for this account's token.
    ServiceAccount(ServiceAccount),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceAccount {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}
