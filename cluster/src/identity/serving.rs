//! The certificate of the HTTPS port: from the configured files, signed by the cluster, or self-signed.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use coracle_base::task;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::sync::watch;
use tracing::{info, warn};

use super::pair::Pair;
use super::request::{Purpose, RETRY_AFTER, request};
use super::store::{self, Store};
use crate::api::Client;
use crate::series;

pub struct ServingSettings {
    pub cert_dir: PathBuf,
    /// A certificate and its key.
    pub files: Option<[PathBuf; 2]>,
    /// Set if the cluster is to sign the certificate, which overrides `files`.
    pub signer: Option<Client>,
}

/// What the certificate is to say of the node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeNames {
    pub name: String,
    /// The names and addresses by which the API server may call the node.
    pub host_names: BTreeSet<String>,
    /// Whether its Node object exists.
    pub registered: bool,
}

/// Each handshake gets the certificate of that moment, so a new one needs no restart.
pub fn serving_certificate(
    ServingSettings { cert_dir, files, signer: client }: ServingSettings,
    node: watch::Receiver<NodeNames>,
) -> Result<Arc<dyn ResolvesServerCert>> {
    if let (Some(files), None) = (files, &client) {
        return Ok(Arc::new(FromFiles { loaded: Mutex::new((stamps(&files), read(&files)?.key)), files }));
    }
    let store = Store::new(&cert_dir, "server");
    let stored = client.as_ref().and_then(|_| store.load());
    let key = watch::Sender::new(match &stored {
        Some(pair) => pair.key.clone(),
        None => self_signed(&cert_dir, &node.borrow().clone())?.key,
    });
    let current = Arc::new(Current(key.subscribe()));
    if let Some(client) = client {
        task::spawn(rotate(client, store, stored, node, key));
    }
    Ok(current)
}

#[derive(Debug)]
struct Current(watch::Receiver<Arc<CertifiedKey>>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.borrow().clone())
    }
}

type Stamps = [Option<(u64, i64, i64)>; 2];

#[derive(Debug)]
struct FromFiles {
    files: [PathBuf; 2],
    loaded: Mutex<(Stamps, Arc<CertifiedKey>)>,
}

fn stamps(files: &[PathBuf; 2]) -> Stamps {
    files.each_ref().map(|path| path.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec())))
}

fn read([certificate, key]: &[PathBuf; 2]) -> Result<Pair> {
    let read = || match certificate == key {
        true => Pair::parse(std::fs::read(certificate)?),
        false => Pair::parse([std::fs::read(certificate)?, std::fs::read(key)?].join(&b'\n')),
    };
    read().with_context(|| format!("serving certificate {} with key {}", certificate.display(), key.display()))
}

impl ResolvesServerCert for FromFiles {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let now = stamps(&self.files);
        if std::mem::replace(&mut loaded.0, now) != now {
            match read(&self.files) {
                Ok(pair) => loaded.1 = pair.key,
                Err(cause) => warn!("the old serving certificate stays: {cause:#}"),
            }
        }
        Some(loaded.1.clone())
    }
}

fn self_signed(folder: &Path, node: &NodeNames) -> Result<Pair> {
    let files = [folder.join("kubelet.crt"), folder.join("kubelet.key")];
    match read(&files) {
        Ok(pair) if !pair.expired() => return Ok(pair),
        Err(cause) if files[0].exists() => warn!("a new one replaces the damaged {cause:#}"),
        _ => {}
    }
    // The default validity spans centuries, which suits a board whose clock is not set.
    let mut params = rcgen::CertificateParams::new(Vec::from_iter(node.host_names.iter().cloned()))?;
    params.distinguished_name.push(rcgen::DnType::CommonName, &node.name);
    params.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = params.self_signed(&key)?.pem();
    let key = key.serialize_pem();
    let saved = store::write(&files[1], key.as_bytes(), 0o600)
        .and_then(|()| store::write(&files[0], certificate.as_bytes(), 0o644));
    if let Err(cause) = saved {
        warn!("the self-signed certificate lasts only until a restart: {cause:#}");
    }
    Pair::parse((certificate + &key).into_bytes())
}

async fn rotate(
    client: Client,
    store: Store,
    mut pair: Option<Pair>,
    mut node: watch::Receiver<NodeNames>,
    key: watch::Sender<Arc<CertifiedKey>>,
) {
    // The names that the current certificate was asked for. A signer may have left some out.
    let mut asked: Option<BTreeSet<String>> = None;
    // Approvers compare a request with the Node's addresses, so it waits for that object.
    while let Ok(known) = node.wait_for(|node| node.registered).await.map(|node| node.clone()) {
        let names = &known.host_names;
        let next = async {
            if let Some(pair) = pair.as_ref().filter(|pair| names.is_subset(asked.as_ref().unwrap_or(&pair.names))) {
                series::SERVER_EXPIRY.set(&[], pair.not_after as f64);
                pair.renewal_due("serving", asked.is_some()).await;
            }
            store.save_new(request(&client, &known.name, Purpose::Serving(names)).await?).await
        };
        let outcome = tokio::select! {
            outcome = next => outcome,
            _ = node.wait_for(|node| node.registered && node.host_names != *names) => continue,
        };
        match outcome {
            Ok(new) => {
                info!("the node has a new serving certificate");
                key.send_replace(new.key.clone());
                pair = Some(new);
                asked = Some(names.clone());
            }
            Err(cause) => {
                warn!("cannot get a serving certificate: {cause:#}");
                series::SERVER_RENEW_ERRORS.count(&[]);
                asked = None;
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }
}
