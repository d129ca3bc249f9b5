//! `coracle images`: the image store, with or without a running node.

mod prune;
mod remove;

use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use coracle_images::{Exported, Image, Login, Options, Progress, Reference, Report, Store};
use coracle_kubelet::config::{Config, Flags};
use coracle_kubelet::credentials;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use super::local::{Format, Table};
use super::print;
use crate::settings::Settings;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the stored images
    #[command(alias = "ls", after_help = "Example:\n  coracle images list -o json")]
    List {
        /// A table for people, or JSON for programs
        #[arg(short, long, value_enum, default_value = "table")]
        output: Format,
    },
    /// Pull images, with the mirrors of registries.yaml and the logins of the node's config.json
    #[command(after_help = "Example:\n  coracle images pull busybox:1.36")]
    Pull {
        /// Names, such as busybox:1.36
        #[arg(required = true, value_name = "IMAGE")]
        names: Vec<String>,
    },
    /// Load OCI or `docker save` archives, or the images of a containerd
    #[command(after_help = "Examples:\n  coracle images import apps.tar\n  \
                            coracle images import --from-containerd /run/containerd/containerd.sock")]
    Import {
        /// A tar file, plain or compressed with gzip or zstd; - is standard input
        #[arg(value_name = "ARCHIVE", required_unless_present = "from_containerd")]
        archives: Vec<PathBuf>,
        /// Copy the images of the containerd at this socket
        #[arg(long, value_name = "SOCKET")]
        from_containerd: Option<String>,
        /// containerd's namespace
        #[arg(long, default_value = "k8s.io", requires = "from_containerd")]
        namespace: String,
        /// Keep the images from garbage collection
        #[arg(long)]
        pin: bool,
    },
    /// Write images to an archive
    #[command(after_help = "Example:\n  coracle images export -o apps.tar busybox:1.36")]
    Export {
        /// The file to write; - is standard output
        #[arg(short, long, value_name = "ARCHIVE")]
        output: PathBuf,
        /// Ask no registry for the original layers, so the digests change
        #[arg(long)]
        offline: bool,
        /// Names, such as busybox:1.36
        #[arg(required = true, value_name = "IMAGE")]
        names: Vec<String>,
    },
    /// Print images' names and configuration as JSON
    #[command(after_help = "Example:\n  coracle images inspect busybox:1.36")]
    Inspect {
        /// Names or IDs
        #[arg(required = true, value_name = "IMAGE")]
        names: Vec<String>,
    },
    /// Give an image another name
    #[command(after_help = "Example:\n  coracle images tag shop:build-17 registry.example/shop:2")]
    Tag {
        /// Its name or ID
        image: String,
        /// The new name, which leaves any image that has it now
        name: String,
    },
    /// Remove the images that have no tag, are not pinned, and that no pod or rollback needs
    #[command(after_help = "Example:\n  coracle images prune --all --dry-run")]
    Prune(prune::Arguments),
    /// Remove names of images; an image goes with its last name, or by its ID
    #[command(alias = "rm", after_help = "Example:\n  coracle images remove busybox:1.36")]
    Remove {
        /// Remove even what a pod uses; its running containers keep their files
        #[arg(short, long)]
        force: bool,
        /// Names, such as busybox:1.36
        #[arg(required = true, value_name = "IMAGE")]
        names: Vec<String>,
    },
}

pub fn open_store() -> Result<Store> {
    let images = Settings::load()?.images;
    let defaults = Options::default();
    let options = Options { registries_file: images.registries_file.unwrap_or(defaults.registries_file), ..defaults };
    Store::open(options).context(if rustix::process::geteuid().is_root() {
        "cannot open the image store"
    } else {
        "cannot open the image store, which takes root"
    })
}

/// The node's, as of its last start.
pub fn root_dir() -> PathBuf {
    Flags::recall_root_dir().unwrap_or_else(|| Config::default().root_dir)
}

pub async fn run(command: Command) -> Result<()> {
    let store = open_store()?;
    match command {
        Command::List { output } => Ok(print(format_args!("{}", listing(store.list(), output)))?),
        Command::Pull { names } => {
            for name in names {
                announce("pulled", &*pull(&store, &Reference::parse(&name)?).await?)?;
            }
            Ok(())
        }
        Command::Import { archives, from_containerd, namespace, pin } => {
            for archive in archives {
                let path = if archive == Path::new("-") { Path::new("/dev/stdin") } else { &archive };
                let images = store.import(path, pin, &progress_bar()).await?;
                images.iter().try_for_each(|image| announce("imported", image))?;
            }
            match from_containerd {
                Some(socket) => take_over(&store, socket.trim_start_matches("unix://").as_ref(), &namespace, pin).await,
                None => Ok(()),
            }
        }
        Command::Export { output, offline, names } => export(&store, &names, &output, offline).await,
        Command::Inspect { names } => {
            let described = names.iter().map(|name| inspect(&store, &*find(&store, name)?));
            Ok(print(format_args!("{:#}\n", described.collect::<Result<Value>>()?))?)
        }
        Command::Tag { image, name } => {
            announce("tagged", &*store.tag(&find(&store, &image)?.id, &Reference::parse(&name)?)?)
        }
        Command::Prune(arguments) => prune::run(&store, &arguments).await,
        Command::Remove { force, names } => remove::run(&store, &names, force).await,
    }
}

fn find(store: &Store, name: &str) -> Result<Arc<Image>> {
    store.resolve(name).with_context(|| format!("there is no image {name:?} in the store"))
}

fn logins(image: &Reference) -> Result<Vec<Login>, coracle_images::Error> {
    let known = credentials::node_logins(&root_dir(), image);
    let login = |auth: coracle_proto::cri::AuthConfig| match auth.registry_token.is_empty() {
        true => Login::from_fields(&auth.username, &auth.password, &auth.auth, &auth.identity_token),
        false => Ok(Login::RegistryToken(auth.registry_token)),
    };
    known.into_iter().map(login).collect()
}

async fn pull(store: &Store, name: &Reference) -> Result<Arc<Image>> {
    let mut logins = logins(name)?.into_iter();
    let mut login = logins.next().unwrap_or_default();
    loop {
        match (store.preload(name, &login, &progress_bar()).await, logins.next()) {
            (Err(_), Some(next)) => login = next,
            (outcome, _) => return Ok(outcome?),
        }
    }
}

async fn take_over(store: &Store, socket: &Path, namespace: &str, pin: bool) -> Result<()> {
    let outcomes = store.import_from_containerd(socket, namespace, pin, &progress_bar()).await?;
    ensure!(!outcomes.is_empty(), "containerd has no image in the namespace {namespace:?}");
    for outcome in &outcomes {
        match outcome {
            Ok(image) => announce("imported", image)?,
            Err(error) => say!("{error}"),
        }
    }
    match outcomes.iter().filter(|outcome| outcome.is_err()).count() {
        0 => Ok(()),
        failed => bail!("{failed} of {} images were not imported", outcomes.len()),
    }
}

async fn export(store: &Store, names: &[String], output: &Path, offline: bool) -> Result<()> {
    let mut images: Vec<Arc<Image>> = Vec::new();
    for name in names {
        let image = find(store, name)?;
        if images.iter().all(|other| other.id != image.id) {
            images.push(image);
        }
    }
    let first_login = |name: &Reference| Ok(logins(name)?.into_iter().next().unwrap_or_default());
    let export =
        async |file| store.export(&images, (!offline).then_some(&first_login as _), file, &progress_bar()).await;
    let unwritable = || format!("cannot write {}", output.display());
    let outcomes = if output == Path::new("-") {
        ensure!(!std::io::stdout().is_terminal(), "not writing an archive to a terminal");
        export(std::io::stdout().as_fd().try_clone_to_owned()?.into()).await?
    } else if output.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
        export(File::create(output).with_context(unwritable)?).await?
    } else {
        // The archive gets its name only when it is whole.
        let folder = std::path::absolute(output)?.with_file_name("");
        let draft = tempfile::Builder::new().prefix(".export").tempfile_in(folder).with_context(unwritable)?;
        let outcomes = export(draft.reopen()?).await?;
        draft.as_file().sync_all().with_context(unwritable)?;
        draft.persist(output).with_context(unwritable)?;
        outcomes
    };
    for (image, outcome) in images.iter().zip(outcomes) {
        match outcome {
            Exported::Fetched => say!("exported {}", title(image)),
            Exported::Repacked { why, new_id } => {
                say!("exported {}, packed anew ({why}): its digests change, and its ID is now {new_id}", title(image));
            }
        }
    }
    Ok(())
}

fn title(image: &Image) -> String {
    let names = if image.tags.is_empty() { &image.digests } else { &image.tags };
    if names.is_empty() { "<none>".into() } else { names.join(", ") }
}

fn announce(verb: &str, image: &Image) -> Result<()> {
    Ok(print(format_args!("{verb} {} ({})\n", title(image), image.id))?)
}

fn summary(image: &Image) -> Value {
    json!({"id": image.id, "tags": image.tags, "digests": image.digests, "size": image.size, "pinned": image.pinned})
}

fn inspect(store: &Store, image: &Image) -> Result<Value> {
    let mut described = summary(image);
    described["config"] = serde_json::from_slice(&store.configuration(image)?)?;
    Ok(described)
}

fn listing(mut images: Vec<Arc<Image>>, format: Format) -> String {
    images.sort_by_key(|image| title(image));
    if let Format::Json = format {
        return format!("{:#}\n", Value::from_iter(images.iter().map(|image| summary(image))));
    }
    let mut table = Table::with_heading(&["NAME", "ID", "SIZE", "PINNED"]);
    for image in &images {
        let id = format!("{:.12}", image.id.digest().hex());
        let size = HumanBytes(image.size).to_string();
        let pinned = if image.pinned { "yes" } else { "no" };
        title(image).split(", ").for_each(|name| table.row(&[name, &id, &size, pinned]));
    }
    table.to_string()
}

/// One bar on standard error, if that is a terminal. It shows the image in hand, and goes when the report is dropped.
fn progress_bar() -> Report {
    let style = ProgressStyle::with_template("{msg:40!} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    let bar = Mutex::new(ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear));
    Arc::new(move |name, Progress { done, total }| {
        let bar = bar.lock().unwrap_or_else(PoisonError::into_inner);
        if done == 0 {
            bar.set_length(total);
            bar.set_message(name.to_owned());
            bar.reset();
        }
        bar.set_position(done);
    })
}
