use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::digest::Digest;
use crate::error::Result;
use crate::layer::tests::{Tar, gzip};
use crate::manifest::{Descriptor, OCI_CONFIG, OCI_LAYER};
use crate::{Error, Image, Login, Options, Reference, Removal, Store};

#[derive(Default)]
struct Served {
    files: HashMap<String, Vec<u8>>,
    /// Hangs up after this much of each answer.
    cut: Option<usize>,
    /// Sends nothing of a blob beyond this offset, and holds the connection.
    stall: Option<usize>,
    ignores_ranges: bool,
    blob_bytes_sent: usize,
    manifests_sent: usize,
}

struct Registry {
    host: String,
    served: Arc<Mutex<Served>>,
}

impl Registry {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let served = Arc::<Mutex<Served>>::default();
        let host = listener.local_addr().unwrap().to_string();
        let shared = served.clone();
        std::thread::spawn(move || {
            for (socket, served) in listener.incoming().flatten().map(|socket| (socket, shared.clone())) {
                std::thread::spawn(move || answer(socket, &served));
            }
        });
        Self { host, served }
    }

    fn served(&self) -> std::sync::MutexGuard<'_, Served> {
        self.served.lock().unwrap()
    }

    fn push(&self, tag: &str, layers: &[&[u8]]) -> Reference {
        let blob = |kind: &str, data: Vec<u8>| {
            let descriptor = Descriptor::of(kind, &data);
            self.served().files.insert(format!("/v2/app/blobs/{}", descriptor.digest), data);
            descriptor
        };
        let config = blob(OCI_CONFIG, configuration(layers));
        let layers = layers.iter().map(|tar| blob(OCI_LAYER, gzip(tar)));
        let manifest = json!({"schemaVersion": 2, "config": config, "layers": layers.collect::<Vec<_>>()}).to_string();
        for version in [tag, Digest::of(manifest.as_bytes()).as_str()] {
            self.served().files.insert(format!("/v2/app/manifests/{version}"), manifest.clone().into());
        }
        Reference::parse(&format!("{}/app:{tag}", self.host)).unwrap()
    }
}

fn answer(mut socket: TcpStream, served: &Mutex<Served>) -> std::io::Result<()> {
    let head: Vec<String> =
        BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let path = head.first().and_then(|line| line.split([' ', '?']).nth(1)).unwrap_or_default();
    let mut served = served.lock().unwrap();
    let Some(file) = served.files.get(path).cloned() else {
        return socket.write_all(b"HTTP/1.1 404 No\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
    };
    if head[0].starts_with("HEAD") {
        return write!(
            socket,
            "HTTP/1.1 200 OK\r\nconnection: close\r\ndocker-content-digest: {}\r\n\r\n",
            Digest::of(&file)
        );
    }
    served.manifests_sent += usize::from(path.contains("/manifests/"));
    let range =
        head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse::<usize>().ok());
    let (status, start) = range.filter(|_| !served.ignores_ranges).map_or((200, 0), |start| (206, start));
    let end = [Some(file.len()), served.cut.map(|cut| start + cut), served.stall]
        .into_iter()
        .flatten()
        .min()
        .unwrap()
        .max(start);
    served.blob_bytes_sent += if path.contains("/blobs/") { end - start } else { 0 };
    let stalls = served.stall == Some(end);
    drop(served);
    write!(socket, "HTTP/1.1 {status} OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", file.len() - start)?;
    socket.write_all(&file[start..end])?;
    if stalls { socket.read(&mut [0]).map(drop) } else { Ok(()) }
}

fn configuration(layers: &[&[u8]]) -> Vec<u8> {
    let diff_ids: Vec<_> = layers.iter().map(|tar| Digest::of(tar)).collect();
    json!({"config": {"Cmd": ["run"], "Env": null}, "rootfs": {"diff_ids": diff_ids}}).to_string().into()
}

/// A layer of one file that does not compress.
fn noise(name: &str, size: usize) -> Vec<u8> {
    let mut data = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut data);
    Tar::default().file(name, &data).0
}

struct Node(TempDir);

impl Node {
    fn new() -> (Self, Store) {
        let node = Self(tempfile::tempdir().unwrap());
        let store = node.open();
        (node, store)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn open(&self) -> Store {
        Store::open(Options {
            root: self.path("store"),
            registries_file: self.path("registries.yaml"),
            import_folder: self.path("import"),
            further_import_folders: Vec::new(),
        })
        .unwrap()
    }

    fn files(&self, folder: &str) -> Vec<PathBuf> {
        fs::read_dir(self.path("store").join(folder)).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    fn downloads(&self) -> Vec<PathBuf> {
        let inside = self.files("work").into_iter().flat_map(|work| fs::read_dir(work).unwrap());
        inside.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()).collect()
    }
}

fn quiet() -> Report {
    Arc::new(|_, _| ())
}

async fn pull(store: &Store, name: &Reference) -> Result<Arc<Image>> {
    store.pull(name, &Login::Anonymous, &quiet()).await
}

async fn until(mut holds: impl FnMut() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
}

/// Drops a pull once `bytes` of its one layer are on disk.
async fn interrupt(registry: &Registry, node: &Node, name: &Reference, bytes: usize) {
    registry.served().stall = Some(bytes);
    let store = node.open();
    tokio::select! {
        _ = pull(&store, name) => panic!("the pull has ended"),
        () = until(|| node.downloads().iter().any(|file| file.metadata().unwrap().len() == bytes as u64)) => {}
    }
    registry.served().stall = None;
}

#[tokio::test]
async fn a_shared_layer_is_fetched_once_and_goes_with_its_last_user() {
    let registry = Registry::start();
    let (node, store) = Node::new();
    let base = noise("base", 200_000);
    let one = registry.push("1", &[&base, &noise("one", 10)]);
    let two = registry.push("2", &[&base, &noise("two", 20)]);
    let other_process = node.open();
    let (one, two) = tokio::try_join!(pull(&store, &one), pull(&other_process, &two)).unwrap();
    assert!(registry.served().blob_bytes_sent < 250_000);
    assert_eq!((store.list().len(), node.files("l").len(), node.downloads().len()), (2, 3, 0));

    let folders = store.lease(&two, &"container".into()).unwrap();
    other_process.remove(&Removal::whole(one)).unwrap();
    other_process.remove(&Removal::of(two.clone(), &two.tags[0])).unwrap();
    assert!(folders[0].join("two").exists() && folders[1].join("base").exists());
    assert_eq!((store.list().len(), node.files("l").len()), (0, 2));
    store.retain_holders(&HashSet::new());
    assert_eq!(["l", "layers", "documents", "work", "claims", "trash"].map(|folder| node.files(folder).len()), [0; 6]);
}

#[tokio::test]
async fn a_moved_tag_leaves_the_old_image_with_its_digest() {
    let registry = Registry::start();
    let (_node, store) = Node::new();
    let old = pull(&store, &registry.push("stable", &[&noise("old", 1)])).await.unwrap();
    let new = pull(&store, &registry.push("stable", &[])).await.unwrap();
    assert_eq!(store.resolve(&old.tags[0]).unwrap().id, new.id);
    assert_eq!(store.resolve(&old.digests[0]).unwrap().tags, [""; 0]);
    assert_eq!(store.resolve(&old.id.as_str()[7..19]).unwrap().id, old.id);
    assert_eq!(store.lease(&new, &"container".into()).unwrap().len(), 1);
}

#[tokio::test]
async fn a_pull_resumes_after_dropped_connections_and_after_a_restart() {
    let registry = Registry::start();
    let (node, _) = Node::new();
    let name = registry.push("1", &[&noise("f", 1_000_000)]);
    interrupt(&registry, &node, &name, 600_000).await;
    registry.served().cut = Some(50_000);
    pull(&node.open(), &name).await.unwrap();
    assert!(registry.served().blob_bytes_sent < 1_200_000, "{}", registry.served().blob_bytes_sent);
}

#[tokio::test]
async fn a_download_with_holes_or_a_server_without_ranges_starts_over() {
    for holes in [true, false] {
        let registry = Registry::start();
        let (node, store) = Node::new();
        let name = registry.push("1", &[&noise("f", 500_000)]);
        interrupt(&registry, &node, &name, 300_000).await;
        registry.served().ignores_ranges = !holes;
        if holes {
            fs::write(&node.downloads()[0], vec![0; 300_000]).unwrap();
        }
        let folders = store.lease(&pull(&store, &name).await.unwrap(), &"container".into()).unwrap();
        assert_eq!(folders[0].join("f").metadata().unwrap().len(), 500_000);
    }
}

#[tokio::test]
async fn emptied_records_are_set_aside_and_the_image_is_fetched_again() {
    for folder in [".", "layers"] {
        let registry = Registry::start();
        let (node, store) = Node::new();
        let name = registry.push("1", &[&noise("f", 10)]);
        let in_use = store.lease(&pull(&store, &name).await.unwrap(), &"running".into()).unwrap();
        node.files(folder).iter().filter(|path| path.is_file()).for_each(|path| fs::write(path, "").unwrap());
        let store = node.open();
        assert!(store.list().is_empty() && in_use[0].join("f").exists());
        assert!(store.lease(&pull(&store, &name).await.unwrap(), &"next".into()).unwrap()[0].join("f").exists());
    }
}

#[tokio::test]
async fn a_manifest_that_is_not_the_one_asked_for_or_too_large_is_refused() {
    let registry = Registry::start();
    let (_node, store) = Node::new();
    let name = registry.push("1", &[]);
    let other = Digest::of(b"other");
    let manifest = registry.served().files["/v2/app/manifests/1"].clone();
    registry.served().files.insert(format!("/v2/app/manifests/{other}"), manifest);
    let error = pull(&store, &Reference { digest: Some(other), ..name.clone() }).await.unwrap_err();
    assert!(matches!(error.root(), Error::Mismatch(_)), "{error}");
    registry.served().files.insert("/v2/app/manifests/1".into(), vec![b' '; 5 << 20]);
    assert!(pull(&store, &name).await.unwrap_err().to_string().ends_with("larger than the limit of 4 MiB"));
    let tall = registry.push("tall", &[&[0; 1024][..]; 401]);
    assert!(pull(&store, &tall).await.unwrap_err().to_string().ends_with("401 layers, and the limit is 400"));
}

#[tokio::test]
async fn a_folder_that_a_layer_only_implies_keeps_its_mode() {
    let registry = Registry::start();
    let (_node, store) = Node::new();
    let lower = Tar::default().folder("var", 0o750).folder("var/tmp", 0o1777);
    let upper = Tar::default().file("var/tmp/f", b"");
    let image = pull(&store, &registry.push("1", &[&lower.0, &upper.0])).await.unwrap();
    let top = store.lease(&image, &"container".into()).unwrap().remove(0);
    assert_eq!(
        ["var", "var/tmp"].map(|name| top.join(name).metadata().unwrap().permissions().mode() & 0o7777),
        [0o750, 0o1777]
    );
}

#[tokio::test]
async fn an_export_keeps_its_digests_only_with_the_registry() {
    let registry = Registry::start();
    let (node, store) = Node::new();
    let image = pull(&store, &registry.push("1", &[&noise("f", 1000)])).await.unwrap();
    for online in [true, false] {
        let archive = node.path("out.tar");
        let (_other, receiver) = Node::new();
        let logins = online.then_some(&(|_: &Reference| Ok(Login::Anonymous)) as _);
        let outcome = store
            .export(std::slice::from_ref(&image), logins, fs::File::create(&archive).unwrap(), &quiet())
            .await
            .unwrap();
        let copy = receiver.import(&archive, false, &quiet()).await.unwrap().remove(0);
        assert_eq!((&copy.tags, &copy.config), (&image.tags, &image.config));
        assert_eq!(
            [matches!(outcome[0], Exported::Fetched), copy.digests == image.digests, copy.id == image.id],
            [online; 3]
        );
        assert_eq!(receiver.lease(&copy, &"container".into()).unwrap()[0].join("f").metadata().unwrap().len(), 1000);
    }
}

#[tokio::test]
async fn an_archive_in_the_import_folder_is_pinned_while_it_is_there() {
    let (node, store) = Node::new();
    let layer = noise("f", 10);
    let list = json!([{"Config": "c.json", "RepoTags": ["app:1"], "Layers": ["b/layer.tar"]}]).to_string();
    let saved = Tar::default().file("a/layer.tar", &layer).symlink("b/layer.tar", "../a/layer.tar");
    let saved = saved.file("c.json", &configuration(&[&layer])).file("./manifest.json", list.as_bytes());
    let pinned = || store.resolve("docker.io/library/app:1").map(|image| image.pinned);
    let operator = async {
        until(|| node.path("import").exists()).await;
        fs::write(node.path("import/0-broken.tar"), "not an archive").unwrap();
        fs::write(node.path("import/app.tar.gz"), gzip(&saved.0)).unwrap();
        until(|| pinned() == Some(true)).await;
        fs::remove_file(node.path("import/app.tar.gz")).unwrap();
        until(|| pinned() == Some(false)).await;
    };
    tokio::select! {
        () = store.watch_import_folder(|| ()) => panic!("the watch has ended"),
        () = operator => {}
    }
}

#[tokio::test]
async fn an_unchanged_tag_costs_no_manifest_and_another_registry_cannot_claim_its_image() {
    let registry = Registry::start();
    let (_node, store) = Node::new();
    let name = registry.push("1", &[&noise("private", 10)]);
    let private = pull(&store, &name).await.unwrap();
    assert_eq!(pull(&store, &name).await.unwrap().id, private.id);
    assert_eq!(registry.served().manifests_sent, 1);

    let stranger = Registry::start();
    let own = stranger.push("1", &[]);
    pull(&store, &own).await.unwrap();
    let manifest = registry.served().files["/v2/app/manifests/1"].clone();
    stranger.served().files.insert("/v2/app/manifests/1".into(), manifest);
    assert!(matches!(pull(&store, &own).await.unwrap_err().root(), Error::NotFound(_)));
}

#[tokio::test]
async fn a_name_goes_alone_and_the_image_with_its_last_tag() {
    let registry = Registry::start();
    let (node, store) = Node::new();
    let layer = noise("f", 10);
    pull(&store, &registry.push("1", &[&layer])).await.unwrap();
    let image = pull(&store, &registry.push("2", &[&layer])).await.unwrap();
    assert!(Removal::of(image.clone(), image.id.as_str()).takes_image());
    assert_eq!(Removal::of(image.clone(), &image.digests[0]).names, image.digests);
    store.remove(&Removal::of(image.clone(), &image.tags[0])).unwrap();
    let left = store.get(&image.id).unwrap();
    assert_eq!((&left.tags[..], &left.digests), (&image.tags[1..], &image.digests));
    store.remove(&Removal::of(left, &image.tags[1])).unwrap();
    assert_eq!((store.list().len(), node.files("l").len()), (0, 0));
}

#[tokio::test]
async fn a_store_of_a_later_release_is_refused_and_left_as_it_is() {
    let newer = r#"{"version": 2, "images": {}}"#;
    for file in ["index.json", "layers/new", "claims/new"] {
        let registry = Registry::start();
        let (node, store) = Node::new();
        let image = pull(&store, &registry.push("1", &[&noise("f", 10)])).await.unwrap();
        fs::write(node.path("store").join(file), newer).unwrap();
        fs::write(node.path("store/trash/unknown"), "").unwrap();
        let files = || ["", "l", "layers", "documents", "claims", "trash"].map(|folder| node.files(folder));
        let before = files();
        let error = Store::open(store.options().clone()).err().unwrap().to_string();
        assert!(error.contains(&format!("{file}: it has format version 2")), "{error}");
        assert_eq!(files(), before);
        if file == "index.json" {
            assert!(matches!(store.remove(&Removal::whole(image)), Err(Error::NewerFormat { .. })));
        }
        assert_eq!(fs::read_to_string(node.path("store").join(file)).unwrap(), newer);
    }
}

#[tokio::test]
async fn no_file_or_folder_of_the_wrong_kind_stops_the_store() {
    let registry = Registry::start();
    let layer = noise("f", 10);
    let name = registry.push("1", &[&layer]);
    let hex = |data: &[u8]| Digest::of(data).hex().to_owned();
    let own = [
        format!("layers/{}", hex(&layer)),
        format!("work/{}", hex(&layer)),
        format!("documents/{}", hex(&configuration(&[&layer]))),
    ];
    let shared = ["index.json", "index.damaged", "reserve", "l", "layers", "claims", "claims/x", "leases/x", "trash"];
    for entry in own.iter().map(String::as_str).chain(shared) {
        for as_folder in [true, false] {
            let (node, store) = Node::new();
            pull(&store, &name).await.unwrap();
            let path = node.path("store").join(entry);
            coracle_base::tree::remove_tree(&path).unwrap();
            if as_folder { fs::create_dir_all(path.join("inner")) } else { fs::write(&path, "{") }.unwrap();
            let store = node.open();
            let image = pull(&store, &name).await.unwrap_or_else(|error| panic!("{entry}: {error}"));
            assert!(store.lease(&image, &"container".into()).unwrap()[0].join("f").exists(), "{entry}");
        }
    }
}

#[tokio::test]
async fn unfinished_pulls_are_discarded_on_request() {
    let registry = Registry::start();
    let (node, store) = Node::new();
    interrupt(&registry, &node, &registry.push("1", &[&noise("f", 500_000)]), 300_000).await;
    assert!(store.unfinished_bytes().unwrap() >= 300_000);
    until(|| store.discard_unfinished().is_ok() && node.files("work").is_empty()).await;
    assert_eq!(["l", "claims", "trash"].map(|folder| node.files(folder).len()), [0; 3]);
}

#[tokio::test]
async fn an_archive_that_names_one_large_document_many_times_is_refused() {
    let (node, store) = Node::new();
    let list = json!(vec![json!({"Config": "c.json"}); 100]).to_string();
    let config = [configuration(&[]), vec![b' '; 3 << 20]].concat();
    fs::write(node.path("a.tar"), Tar::default().file("c.json", &config).file("manifest.json", list.as_bytes()).0)
        .unwrap();
    let error = store.import(&node.path("a.tar"), false, &quiet()).await.unwrap_err();
    assert!(error.to_string().ends_with("larger than the limit of 64 MiB"), "{error}");
}

#[tokio::test]
async fn an_export_asks_for_the_login_of_each_registry_that_it_tries() {
    let (node, store) = Node::new();
    let registries = [Registry::start(), Registry::start()];
    for registry in &registries {
        pull(&store, &registry.push("1", &[&noise("f", 10)])).await.unwrap();
    }
    registries[0].served().files.clear();
    let asked = Arc::new(Mutex::new(Vec::new()));
    let noted = asked.clone();
    let logins = move |name: &Reference| {
        noted.lock().unwrap().push(name.registry.clone());
        Ok(Login::Anonymous)
    };
    let archive = fs::File::create(node.path("out.tar")).unwrap();
    let outcome = store.export(&store.list(), Some(&logins), archive, &quiet()).await.unwrap();
    assert!(matches!(outcome[..], [Exported::Fetched]));
    assert_eq!(*asked.lock().unwrap(), registries.map(|registry| registry.host));
}
