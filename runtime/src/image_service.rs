//! CRI's image service, on the image store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use coracle_images::{Error, Image, Login, Progress, Reference, Removal, Report, Store};
use coracle_proto::cri::{self, ImageService};
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

const CANCEL_ATTEMPTS: u32 = 20;
const CANCEL_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Images {
    store: Store,
    /// True once the archives that the import folder had at start-up are loaded.
    imported: watch::Receiver<bool>,
    shortfalls: watch::Sender<u64>,
    cancelled: Arc<Notify>,
    _importer: Arc<AbortOnDropHandle<()>>,
}

impl Images {
    /// Also starts following the import folder.
    pub fn new(store: Store) -> Self {
        let (sender, imported) = watch::channel(false);
        let own = store.clone();
        let importer = task::spawn(async move { own.watch_import_folder(|| _ = sender.send_replace(true)).await });
        Self {
            store,
            imported,
            shortfalls: watch::Sender::default(),
            cancelled: Arc::default(),
            _importer: Arc::new(AbortOnDropHandle::new(importer)),
        }
    }

    pub async fn pull_with_progress(
        &self,
        request: cri::PullImageRequest,
        progress: watch::Sender<cri::PullProgress>,
    ) -> Result<cri::PullImageResponse, Status> {
        let name = Reference::parse(&request.image.unwrap_or_default().image).map_err(status)?;
        let login = login(&request.auth.unwrap_or_default(), &name).map_err(status)?;
        let report: Report =
            Arc::new(move |_, Progress { done, total }| _ = progress.send_replace(cri::PullProgress { done, total }));
        let pulled = tokio::select! {
            pulled = self.store.pull(&name, &login, &report) => pulled,
            () = self.cancelled.notified() => {
                return Err(Status::resource_exhausted("the pull was stopped, since it left too little of the disk free"));
            }
        };
        if let Err(Error::NoSpace { shortfall, .. }) = pulled.as_ref().map_err(Error::root) {
            self.shortfalls.send_replace(*shortfall);
        }
        Ok(cri::PullImageResponse { image_ref: pulled.map_err(status)?.id.to_string() })
    }

    pub async fn discard_unfinished_pulls(&self) -> Result<u64, Status> {
        self.on_disk(|store| store.discard_unfinished().and_then(|()| store.unfinished_bytes())).await
    }

    pub async fn cancel_pulls(&self) -> Result<(), Status> {
        self.cancelled.notify_waiters();
        // The threads that unpack end at their next read. An import goes on, so not all may come back.
        for _ in 0..CANCEL_ATTEMPTS {
            if self.discard_unfinished_pulls().await? == 0 {
                break;
            }
            tokio::time::sleep(CANCEL_PAUSE).await;
        }
        Ok(())
    }

    pub fn pull_shortfalls(&self) -> watch::Receiver<u64> {
        self.shortfalls.subscribe()
    }

    async fn resolve(&self, name: &str) -> Result<Option<Arc<Image>>, Status> {
        let name = name.to_owned();
        self.on_disk(move |store| Ok(store.resolve(&name))).await
    }

    /// An air-gapped node must not call an image missing while it is still loading it.
    async fn find(&self, name: &str) -> Result<Option<Arc<Image>>, Status> {
        if let Some(image) = self.resolve(name).await? {
            return Ok(Some(image));
        }
        self.imported.clone().wait_for(|done| *done).await.ok();
        self.resolve(name).await
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Status> {
        let store = self.store.clone();
        let done = task::spawn_blocking(move || work(&store)).await;
        done.map_err(|error| Status::internal(error.to_string()))?.map_err(status)
    }
}

#[async_trait::async_trait]
impl ImageService for Images {
    async fn list_images(&self, request: cri::ListImagesRequest) -> Result<cri::ListImagesResponse, Status> {
        let images = match request.filter.and_then(|filter| filter.image).filter(|spec| !spec.image.is_empty()) {
            Some(spec) => self.resolve(&spec.image).await?.into_iter().collect(),
            None => self.on_disk(|store| Ok(store.list())).await?,
        };
        Ok(cri::ListImagesResponse { images: images.iter().map(|image| describe(image)).collect() })
    }

    async fn image_status(&self, request: cri::ImageStatusRequest) -> Result<cri::ImageStatusResponse, Status> {
        let Some(image) = self.find(&request.image.unwrap_or_default().image).await? else {
            return Ok(cri::ImageStatusResponse::default());
        };
        let mut answer = cri::ImageStatusResponse { image: Some(describe(&image)), info: BTreeMap::new() };
        if request.verbose {
            let document = self.on_disk(move |store| store.configuration(&image)).await?;
            let spec: Value = serde_json::from_slice(&document).map_err(|error| Status::internal(error.to_string()))?;
            answer.info.insert("info".into(), json!({"imageSpec": spec}).to_string());
        }
        Ok(answer)
    }

    async fn pull_image(&self, request: cri::PullImageRequest) -> Result<cri::PullImageResponse, Status> {
        self.pull_with_progress(request, watch::Sender::default()).await
    }

    async fn remove_image(&self, request: cri::RemoveImageRequest) -> Result<cri::RemoveImageResponse, Status> {
        // CRI removes an image with all of its names, by whichever it is called.
        if let Some(image) = self.resolve(&request.image.unwrap_or_default().image).await? {
            self.on_disk(|store| store.remove(&Removal::whole(image))).await?;
        }
        Ok(cri::RemoveImageResponse {})
    }

    async fn image_fs_info(&self, _: cri::ImageFsInfoRequest) -> Result<cri::ImageFsInfoResponse, Status> {
        let used = self.on_disk(Store::usage).await?;
        let usage = cri::FilesystemUsage {
            timestamp: jiff::Timestamp::now().as_nanosecond() as i64,
            fs_id: Some(cri::FilesystemIdentifier { mountpoint: self.store.options().root.display().to_string() }),
            used_bytes: Some(cri::UInt64Value { value: used.bytes }),
            inodes_used: Some(cri::UInt64Value { value: used.inodes }),
        };
        Ok(cri::ImageFsInfoResponse { image_filesystems: vec![usage.clone()], container_filesystems: vec![usage] })
    }
}

fn describe(image: &Image) -> cri::Image {
    let user = image.config.user.split(':').next().unwrap_or_default();
    let uid = user.parse().ok().map(|value| cri::Int64Value { value });
    cri::Image {
        id: image.id.to_string(),
        repo_tags: image.tags.clone(),
        repo_digests: image.digests.clone(),
        size: image.size,
        username: if uid.is_none() { user.to_owned() } else { String::new() },
        uid,
        spec: image.preloaded.then(|| cri::ImageSpec {
            image: image.id.to_string(),
            annotations: [(cri::PRELOADED_ANNOTATION.into(), "true".into())].into(),
            ..Default::default()
        }),
        pinned: image.pinned,
    }
}

/// A login that names another server is not sent.
fn login(auth: &cri::AuthConfig, image: &Reference) -> Result<Login, Error> {
    let address = auth.server_address.split_once("://").map_or(&*auth.server_address, |(_, rest)| rest);
    let host = address.split('/').next().unwrap_or_default();
    let host = if matches!(host, "index.docker.io" | "registry-1.docker.io") { "docker.io" } else { host };
    if !host.is_empty() && host != image.registry {
        return Ok(Login::Anonymous);
    }
    if !auth.registry_token.is_empty() {
        return Ok(Login::RegistryToken(auth.registry_token.clone()));
    }
    Login::from_fields(&auth.username, &auth.password, &auth.auth, &auth.identity_token)
}

fn status(error: Error) -> Status {
    match error.root() {
        Error::InvalidName { .. } => Status::invalid_argument(error.to_string()),
        Error::NotFound(_) => Status::not_found(error.to_string()),
        Error::Denied(_) => Status::permission_denied(error.to_string()),
        Error::NoSpace { .. } => Status::resource_exhausted(error.to_string()),
        _ => Status::unknown(error.to_string()),
    }
}
