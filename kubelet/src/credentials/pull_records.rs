//! Which logins have worked for which image. No I/O.
//!
//! An image with no record was there before any pod's login was used, unless an intent says that such a login may have
//! brought it. An intent is stored before the pull begins, so no crash leaves a private image open.

use std::collections::{BTreeMap, BTreeSet};

use coracle_images::{Digest, ImageId, Reference};
use coracle_proto::cri;
use serde::{Deserialize, Serialize};

use super::login::{Login, Owner, ServiceAccount};

/// Beyond this many for one image, the oldest goes, and its owner must ask the registry again.
const MOST_GRANTS: usize = 100;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PullRecords {
    images: BTreeMap<ImageId, Record>,
    /// The names for which a pull with a pod's login has begun and not ended.
    pub intents: BTreeSet<String>,
    /// The file was damaged, so any image with no record may be private.
    pub were_lost: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    /// It was on the node before a pod's login pulled it.
    preloaded: bool,
    grants: Vec<Grant>,
}

/// Who has shown that the registry gives them an image.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Grant {
    Anyone,
    Secret { uid: Option<String>, login: Digest },
    ServiceAccount(ServiceAccount),
}

impl Grant {
    pub fn of(login: &Login, image: &ImageId) -> Self {
        let auth = &login.auth;
        match &login.owner {
            Owner::Node => Self::Anyone,
            Owner::Secret { uid } => {
                // With the image's ID in it, no table made beforehand leads back to a password.
                let fields =
                    serde_json::json!([image, auth.username, auth.password, auth.identity_token, auth.registry_token]);
                Self::Secret { uid: uid.clone(), login: Digest::of(fields.to_string().as_bytes()) }
            }
            Owner::ServiceAccount(account) => Self::ServiceAccount(account.clone()),
        }
    }

    pub fn has_same_login(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Secret { login: one, .. }, Self::Secret { login: other, .. }) if one == other)
    }

    /// Its password may have been rotated since.
    pub fn has_same_secret(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Secret { uid: Some(one), .. }, Self::Secret { uid: Some(other), .. }) if one == other)
    }
}

/// The names of an image, as the runtime lists them.
pub fn names(image: &cri::Image) -> impl Iterator<Item = Reference> {
    image.repo_tags.iter().chain(&image.repo_digests).flat_map(|name| Reference::parse(name))
}

/// CRI leaves the form of an ID open, and some runtimes leave `sha256:` out.
pub fn id_of(image: &cri::Image) -> ImageId {
    ImageId::parse(&image.id).unwrap_or_else(|| ImageId::of(image.id.as_bytes()))
}

impl PullRecords {
    /// Whether the image came to the node by any other way than a pod's own login.
    pub fn is_preloaded(&self, image: &cri::Image) -> bool {
        if image.spec.as_ref().is_some_and(|spec| spec.annotations.contains_key(cri::PRELOADED_ANNOTATION)) {
            return true;
        }
        if let Some(record) = self.images.get(&id_of(image)) {
            return record.preloaded;
        }
        // The repository counts and not the tag, which may have moved on since.
        let mut intents = self.intents.iter().flat_map(|name| Reference::parse(name));
        !self.were_lost && !intents.any(|intent| names(image).any(|name| name.name() == intent.name()))
    }

    pub fn grants(&self, image: &cri::Image) -> &[Grant] {
        self.images.get(&id_of(image)).map_or(&[], |record| &record.grants)
    }

    /// Gives each of the runtime's `images` a record, and forgets all others. It comes before any change of the intents.
    pub fn reconcile(&mut self, images: &[cri::Image]) {
        let record = |image| Record { preloaded: self.is_preloaded(image), grants: self.grants(image).into() };
        self.images = images.iter().map(|image| (id_of(image), record(image))).collect();
        self.were_lost = false;
    }

    pub fn grant(&mut self, image: &cri::Image, grant: Grant) {
        let preloaded = self.is_preloaded(image);
        let grants = &mut self.images.entry(id_of(image)).or_insert(Record { preloaded, grants: Vec::new() }).grants;
        if grant == Grant::Anyone {
            *grants = vec![grant];
        } else if !grants.contains(&grant) && !grants.contains(&Grant::Anyone) {
            grants.push(grant);
            grants.drain(..grants.len().saturating_sub(MOST_GRANTS));
        }
    }
}
