use coracle_proto::Status;
use k8s_openapi::api::core::v1::PodSpec;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::credentials::login::ServiceAccount;

/// A runtime that only lists images.
#[derive(Default)]
struct Images(std::sync::Mutex<Vec<cri::Image>>);

#[async_trait::async_trait]
impl cri::ImageService for Images {
    async fn list_images(&self, _: cri::ListImagesRequest) -> Result<cri::ListImagesResponse, Status> {
        Ok(cri::ListImagesResponse { images: self.0.lock().unwrap().clone() })
    }

    async fn image_status(&self, _: cri::ImageStatusRequest) -> Result<cri::ImageStatusResponse, Status> {
        unreachable!()
    }

    async fn pull_image(&self, _: cri::PullImageRequest) -> Result<cri::PullImageResponse, Status> {
        unreachable!()
    }

    async fn remove_image(&self, _: cri::RemoveImageRequest) -> Result<cri::RemoveImageResponse, Status> {
        unreachable!()
    }

    async fn image_fs_info(&self, _: cri::ImageFsInfoRequest) -> Result<cri::ImageFsInfoResponse, Status> {
        unreachable!()
    }
}

struct Node {
    folder: TempDir,
    config: Config,
    images: Arc<Images>,
}

impl Node {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut config = Config::default();
        config.root_dir = folder.path().into();
        Self { folder, config, images: Arc::default() }
    }

    /// As after a restart.
    fn verifier(&self) -> Verifier {
        Verifier::open(&self.config, self.images.clone(), self.folder.path().join("pulls.json")).unwrap()
    }

    fn store(&self, tag: &str) -> cri::Image {
        let id = coracle_images::ImageId::of(tag.as_bytes()).to_string();
        let image = cri::Image { id, repo_tags: vec![tag.into()], ..Default::default() };
        self.images.0.lock().unwrap().push(image.clone());
        image
    }

    async fn pull(&self, tag: &str, login: Login) -> cri::Image {
        let verifier = self.verifier();
        let logins = [login];
        verifier.begin_pull(&name(tag), &logins).await.unwrap();
        let image = self.store(tag);
        verifier.end_pull(&name(tag), &logins, Some((&image, &logins[0]))).await;
        image
    }

    /// By its tag and by its ID, which must come to the same.
    async fn allows(&self, image: &cri::Image, secrets: &[Arc<Secret>]) -> bool {
        let verifier = self.verifier();
        let keyring = Keyring::new(Config::default().fixed(), None).unwrap();
        let pod = Pod { spec: Some(PodSpec::default()), ..Pod::default() };
        let allows = async |called: &str| {
            verifier.is_open(&name(called), image).await
                || verifier.has_known_login(&keyring, &name(called), image, &pod, secrets).await
        };
        let by_tag = allows(&image.repo_tags[0]).await;
        assert_eq!(allows(&image.id).await, by_tag);
        by_tag
    }
}

fn name(text: &str) -> Reference {
    Reference::parse(text).unwrap()
}

fn secret(uid: &str, password: &str) -> [Arc<Secret>; 1] {
    let auths = json!({"auths": {"r.test": {"username": "ann", "password": password}}}).to_string();
    let data = [(".dockerconfigjson".to_owned(), k8s_openapi::ByteString(auths.into()))].into();
    let mut secret =
        Secret { type_: Some("kubernetes.io/dockerconfigjson".into()), data: Some(data), ..Secret::default() };
    secret.metadata.uid = Some(uid.into());
    [Arc::new(secret)]
}

fn anns() -> Login {
    of_secrets(&Pod::default(), &secret("first", "right")).matching(&name("r.test/app")).remove(0)
}

#[tokio::test]
async fn a_private_image_serves_the_same_login_or_the_same_secret() {
    let node = Node::new();
    let image = node.pull("r.test/app:1", anns()).await;
    assert!(!node.allows(&image, &[]).await);
    for (uid, password, allowed) in [
        ("copy", "rotated", false),
        ("copy", "right", true),
        ("copy", "rotated", true),
        ("first", "guess", true),
        ("other", "guess", false),
        ("", "right", true),
        ("", "guess", false),
    ] {
        assert_eq!(node.allows(&image, &secret(uid, password)).await, allowed, "{uid} {password}");
    }
    assert!(!std::fs::read_to_string(node.folder.path().join("pulls.json")).unwrap().contains("right"));
}

#[tokio::test]
async fn each_policy_opens_its_own_kinds_of_image() {
    use VerificationPolicy::*;
    for (policy, open) in [
        (NeverVerify, [true, true, true, true, true]),
        (NeverVerifyPreloadedImages, [true, true, true, false, false]),
        (NeverVerifyAllowlistedImages, [true, false, true, false, false]),
        (AlwaysVerify, [false, false, true, false, false]),
    ] {
        let mut node = Node::new();
        node.config.image_verification_policy = policy;
        node.config.image_verification_allowlist =
            vec!["r.test/base/*".into(), "docker.io/*".into(), "r.test/ap".into()];
        let account = ServiceAccount { namespace: "a".into(), name: "b".into(), uid: "c".into() };
        let images = [
            node.store("r.test/base/os:1"),
            node.store("r.test/app:0"),
            node.pull("r.test/public:1", Login::default()).await,
            node.pull("r.test/app:1", anns()).await,
            node.pull("r.test/app:2", Login { owner: Owner::ServiceAccount(account), ..anns() }).await,
        ];
        for (image, open) in images.iter().zip(open) {
            assert_eq!(node.allows(image, &[]).await, open, "{policy:?} {:?}", image.repo_tags);
        }
    }
}

#[tokio::test]
async fn a_crash_during_a_pull_leaves_its_image_private_and_no_other() {
    let node = Node::new();
    let earlier = node.store("r.test/app:0");
    node.verifier().begin_pull(&name("r.test/app:1"), &[anns()]).await.unwrap();
    let private = node.store("r.test/app:1");
    let imported = node.store("r.test/other:1");
    for _ in 0..2 {
        assert!(!node.allows(&private, &[]).await);
        assert!(node.allows(&earlier, &[]).await && node.allows(&imported, &[]).await);
        // A failed pull of the same name ends the intent.
        let verifier = node.verifier();
        verifier.begin_pull(&name("r.test/app:1"), &[anns()]).await.unwrap();
        verifier.end_pull(&name("r.test/app:1"), &[anns()], None).await;
    }
}

#[tokio::test]
async fn an_image_is_open_once_the_operator_or_a_pod_without_login_has_brought_it() {
    let node = Node::new();
    node.store("r.test/app:0");
    assert!(node.allows(&node.pull("r.test/app:0", anns()).await, &[]).await);
    node.images.0.lock().unwrap().clear();
    let mut image = node.pull("r.test/app:0", anns()).await;
    assert!(!node.allows(&image, &[]).await);
    let annotations = [(cri::PRELOADED_ANNOTATION.into(), "true".into())].into();
    image.spec = Some(cri::ImageSpec { annotations, ..Default::default() });
    assert!(node.allows(&image, &[]).await);
    assert!(node.allows(&node.pull("r.test/app:0", Login::default()).await, &[]).await);
}

#[tokio::test]
async fn a_damaged_file_opens_no_image() {
    let node = Node::new();
    let image = node.pull("r.test/app:1", anns()).await;
    std::fs::write(node.folder.path().join("pulls.json"), "").unwrap();
    assert!(!node.allows(&image, &[]).await);
    assert!(!node.allows(&image, &[]).await);
    node.pull("r.test/other:1", anns()).await;
    assert!(!node.allows(&image, &[]).await);
    assert!(node.allows(&node.store("r.test/later:1"), &[]).await);
}

#[tokio::test]
async fn what_another_process_has_pulled_is_private_too() {
    let node = Node::new();
    let daemon = node.verifier();
    let image = node.pull("r.test/app:1", anns()).await;
    assert!(!daemon.is_open(&name("r.test/app:1"), &image).await);
}
