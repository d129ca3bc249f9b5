//! `coracle images`: the image store, with or without a running node.

use std::fs::File;
use std::io::{ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use coracle_images::{Exported, Image, Login, Options, Progress, Reference, Report, Store};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use crate::config::{Config, Settings};
use crate::credentials;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Lists the stored images
    #[command(alias = "ls")]
    List {
        #[arg(short, long, value_enum, default_value = "table")]
        output: Format,
    },
    /// Pulls images, with the mirrors of registries.yaml and the logins of the node's config.json
    Pull {
        #[arg(required = true, value_name = "IMAGE")]
        names: Vec<String>,
    },
    /// Loads OCI or `docker save` archives, or the images of a containerd
    Import {
        /// A tar file, plain or compressed with gzip or zstd; - is standard input
        #[arg(value_name = "ARCHIVE", required_unless_present = "from_containerd")]
        archives: Vec<PathBuf>,
        /// Copies the images of the containerd at this socket
        #[arg(long, value_name = "SOCKET")]
        from_containerd: Option<String>,
        /// containerd's namespace
        #[arg(long, default_value = "k8s.io", requires = "from_containerd")]
        namespace: String,
        /// Keeps the images from garbage collection
        #[arg(long)]
        pin: bool,
    },
    /// Writes images to an archive
    Export {
        /// The file to write; - is standard output
        #[arg(short, long, value_name = "ARCHIVE")]
        output: PathBuf,
        /// Asks no registry for the original layers, so the digests change
        #[arg(long)]
        offline: bool,
        #[arg(required = true, value_name = "IMAGE")]
        names: Vec<String>,
    },
    /// Removes images with all of their names; running containers keep their files
    #[command(alias = "rm")]
    Remove {
        #[arg(required = true, value_name = "IMAGE")]
        names: Vec<String>,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

pub async fn run(command: Command) -> Result<()> {
    let (images, defaults) = (Settings::load()?.images, Options::default());
    let options = Options { registries_file: images.registries_file.unwrap_or(defaults.registries_file), ..defaults };
    let store = Store::open(options).context("cannot open the image store, which takes root")?;
    match command {
        Command::List { output } => print(&listing(store.list(), output)),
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
        Command::Remove { names } => {
            // Two of the names may be those of one image.
            let images = names.iter().map(|name| find(&store, name)).collect::<Result<Vec<_>>>()?;
            images
                .iter()
                .try_for_each(|image| store.remove(&image.id)?.iter().try_for_each(|gone| announce("removed", gone)))
        }
    }
}

fn find(store: &Store, name: &str) -> Result<Arc<Image>> {
    store.resolve(name).with_context(|| format!("there is no image {name:?} in the store"))
}

fn logins(image: &Reference) -> Result<Vec<Login>> {
    let known = credentials::node_logins(&Config::default().root_dir, image);
    let login = |auth: coracle_proto::cri::AuthConfig| match auth.registry_token.is_empty() {
        true => Ok(Login::from_fields(&auth.username, &auth.password, &auth.auth, &auth.identity_token)?),
        false => Ok(Login::RegistryToken(auth.registry_token)),
    };
    known.into_iter().map(login).collect()
}

async fn pull(store: &Store, name: &Reference) -> Result<Arc<Image>> {
    let mut logins = logins(name)?.into_iter();
    let mut login = logins.next().unwrap_or_default();
    loop {
        match (store.pull(name, &login, &progress_bar()).await, logins.next()) {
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
            Err(error) => eprintln!("{error}"),
        }
    }
    match outcomes.iter().filter(|outcome| outcome.is_err()).count() {
        0 => Ok(()),
        failed => bail!("{failed} of {} images were not imported", outcomes.len()),
    }
}

async fn export(store: &Store, names: &[String], output: &Path, offline: bool) -> Result<()> {
    let mut images: Vec<(Arc<Image>, Option<Login>)> = Vec::new();
    for name in names {
        let image = find(store, name)?;
        let origin = image.digests.first().and_then(|name| Reference::parse(name).ok());
        let login = origin.map(|origin| logins(&origin)).transpose()?.into_iter().flatten().next().unwrap_or_default();
        if images.iter().all(|(other, _)| other.id != image.id) {
            images.push((image, (!offline).then_some(login)));
        }
    }
    let unwritable = || format!("cannot write {}", output.display());
    let outcomes = if output == Path::new("-") {
        ensure!(!std::io::stdout().is_terminal(), "not writing an archive to a terminal");
        store.export(&images, std::io::stdout().as_fd().try_clone_to_owned()?.into(), &progress_bar()).await?
    } else if output.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
        store.export(&images, File::create(output).with_context(unwritable)?, &progress_bar()).await?
    } else {
        // The archive gets its name only when it is whole.
        let folder = std::path::absolute(output)?.with_file_name("");
        let draft = tempfile::Builder::new().prefix(".export").tempfile_in(folder).with_context(unwritable)?;
        let outcomes = store.export(&images, draft.reopen()?, &progress_bar()).await?;
        draft.as_file().sync_all().with_context(unwritable)?;
        draft.persist(output).with_context(unwritable)?;
        outcomes
    };
    for ((image, _), outcome) in images.iter().zip(outcomes) {
        match outcome {
            Exported::Fetched => eprintln!("exported {}", title(image)),
            Exported::Repacked { why, new_id } => {
                eprintln!(
                    "exported {}, packed anew ({why}): its digests change, and its ID is now {new_id}",
                    title(image)
                );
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
    print(&format!("{verb} {} ({})\n", title(image), image.id))
}

fn listing(mut images: Vec<Arc<Image>>, format: Format) -> String {
    images.sort_by_key(|image| title(image));
    if let Format::Json = format {
        let item = |image: &Arc<Image>| json!({"id": image.id, "tags": image.tags, "digests": image.digests, "size": image.size, "pinned": image.pinned});
        return format!("{:#}\n", serde_json::Value::from_iter(images.iter().map(item)));
    }
    let mut rows = vec![["NAME", "ID", "SIZE", "PINNED"].map(str::to_owned)];
    for image in &images {
        let id: String = image.id.trim_start_matches("sha256:").chars().take(12).collect();
        let (size, pinned) = (HumanBytes(image.size).to_string(), if image.pinned { "yes" } else { "no" });
        rows.extend(title(image).split(", ").map(|name| [name, &id, &size, pinned].map(str::to_owned)));
    }
    let width = rows.iter().map(|row| row[0].len()).max().unwrap_or_default();
    rows.iter().map(|[name, id, size, pinned]| format!("{name:width$}  {id:12}  {size:11}  {pinned}\n")).collect()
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

/// A reader that has seen enough, such as `head`, is no fault.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write to standard output"),
        _ => Ok(()),
    }
}
