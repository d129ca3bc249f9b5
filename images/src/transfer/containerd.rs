//! Taking over the images of a containerd, from its content store.

use std::path::Path;
use std::sync::Arc;

use coracle_proto::containerd::{Content, Images, NAMESPACE_HEADER, ReadContentRequest};
use coracle_proto::{Code, Status, grpc};
use futures::StreamExt;

use super::import::names_for;
use super::ingest::IngestOptions;
use super::metadata::{Metadata, read_manifest};
use super::progress::Report;
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::manifest::Descriptor;
use crate::source::{Body, Source};
use crate::store::{Image, Store};

const PINNED_LABEL: &str = "io.cri-containerd.pinned";

struct Containerd(grpc::Client);

struct ContainerdImage {
    target: Descriptor,
    names: Vec<String>,
    pinned: bool,
}

impl Store {
    /// Copies each image of a containerd namespace, and changes nothing there. An image that fails does not stop the rest.
    pub async fn import_from_containerd(
        &self,
        socket: &Path,
        namespace: &str,
        pin: bool,
        report: &Report,
    ) -> Result<Vec<Result<Arc<Image>>>> {
        let about = |error: Error| error.about(format!("containerd at {}", socket.display()));
        let containerd = Containerd(grpc::Client::new(socket).with_header(NAMESPACE_HEADER, namespace));
        let mut outcomes = Vec::new();
        for ContainerdImage { target, names, pinned } in containerd.list().await.map_err(about)? {
            let copy = async {
                let document = read_manifest(&containerd, &target).await?;
                let metadata = Metadata::read(&containerd, target.digest.clone(), document).await?;
                let options = IngestOptions {
                    names: names_for(&names, &target.digest)?,
                    pin: pin || pinned,
                    preloaded: true,
                    report,
                };
                self.ingest(&containerd, metadata, options).await
            };
            outcomes.push(copy.await.map_err(|error| error.about(&names[0])));
        }
        Ok(outcomes)
    }
}

impl Containerd {
    /// containerd lists an image once for each of its names.
    async fn list(&self) -> Result<Vec<ContainerdImage>> {
        let mut all = self.0.list(()).await.map_err(fault)?.images;
        all.sort_by_key(|image| (image.name.starts_with("sha256:"), image.name.contains('@')));
        let mut listed: Vec<ContainerdImage> = Vec::new();
        for image in all {
            let target = image.target.unwrap_or_default();
            let digest = Digest::try_from(target.digest).map_err(|why| Error::Invalid(why).about(&image.name))?;
            let pinned = image.labels.contains_key(PINNED_LABEL);
            match listed.iter_mut().find(|known| known.target.digest == digest) {
                Some(known) => {
                    known.names.push(image.name);
                    known.pinned |= pinned;
                }
                None => {
                    let target = Descriptor::new(&target.media_type, digest, target.size);
                    listed.push(ContainerdImage { target, names: vec![image.name], pinned });
                }
            }
        }
        Ok(listed)
    }
}

#[async_trait::async_trait]
impl Source for Containerd {
    async fn blob(&self, blob: &Descriptor, offset: u64) -> Result<Body> {
        let request = ReadContentRequest { digest: blob.digest.to_string(), offset };
        let parts = self.0.read(request).await.map_err(fault)?;
        let chunks = parts.map(|part| part.map(|part| part.data).map_err(fault));
        Ok(Body { start: offset, chunks: chunks.boxed() })
    }
}

fn fault(status: Status) -> Error {
    match status.code() {
        Code::NotFound => {
            Error::Invalid("containerd no longer has it in packed form (see discard_unpacked_layers)".into())
        }
        Code::Unavailable => Error::Unavailable { cause: status.message().into(), retry_after: None },
        _ => Error::Invalid(status.message().into()),
    }
}
