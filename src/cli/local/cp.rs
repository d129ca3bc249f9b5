//! `coracle cp`. As with kubectl, the container's own `tar` does its half, with the container's own rights.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coracle_base::task;
use tar::EntryType;
use tokio_util::io::SyncIoBridge;

use super::client::{ContainerName, PodName};
use super::exec::Container;
use super::stream::{Input, Interaction, Output};
use super::table::escaped;

const BUFFER: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// A file or folder of this machine, or [NAMESPACE/]POD:PATH, or KIND/NAME:PATH
    source: String,
    /// The other of the two
    destination: String,
    /// Look only in this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// The container, if not the pod's first
    #[arg(short, long)]
    container: Option<String>,
    /// In the container, do not give the files the owners and modes that they have here
    #[arg(long)]
    no_preserve: bool,
}

/// The pod and the path of `POD:PATH`. A local name with a colon in it begins with `/` or `.`.
fn remote(argument: &str) -> Option<(&str, &str)> {
    argument.split_once(':').filter(|(pod, _)| !pod.is_empty() && !pod.starts_with(['/', '.']))
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let Arguments { source, destination, .. } = &arguments;
    match (remote(source), remote(destination)) {
        (Some((pod, path)), None) => download(&arguments.find(pod, path).await?, path, Path::new(destination)).await,
        (None, Some((pod, path))) => {
            upload(&arguments.find(pod, path).await?, Path::new(source), path, arguments.no_preserve).await
        }
        _ => bail!("one of the two must be POD:PATH, and the other a path on this machine"),
    }
}

impl Arguments {
    async fn find(&self, pod: &str, path: &str) -> Result<Container> {
        ensure!(!path.is_empty(), "give a path after {pod}:");
        let find = async |pod: &str, namespace: Option<&str>| {
            let pod = PodName { pod: pod.to_owned(), namespace: namespace.map(str::to_owned) };
            Container::find(&ContainerName { pod, container: self.container.clone() }).await
        };
        let as_given = find(pod, self.namespace.as_deref()).await;
        // What comes before a slash is a kind or, as kubectl has it, a namespace.
        let Some((first, name)) = pod.split_once('/') else { return as_given };
        match find(name, Some(first)).await {
            Err(_) if coracle_apps::Kind::typed(first).is_some() => as_given,
            in_namespace => in_namespace,
        }
    }
}

async fn execute(container: &Container, command: &[&str], input: Option<Input>, output: Output<'_>) -> Result<()> {
    let mut connection = container.start(command, &Interaction { stdin: input.is_some(), tty: false }).await?;
    input.into_iter().for_each(|input| connection.feed(input));
    let code = connection.finish(output).await;
    let code = code.with_context(|| format!("cannot copy with the {} of container {}", command[0], container.path))?;
    ensure!(code == 0, "{} exited with {code} in container {}", command[0], container.path);
    Ok(())
}

async fn is_folder(container: &Container, path: &str) -> bool {
    execute(container, &["test", "-d", path], None, &mut tokio::io::sink()).await.is_ok()
}

/// The folder and the last name of a path in a container.
fn split(path: &str) -> (&str, &str) {
    match path.trim_end_matches('/').rsplit_once('/') {
        Some(("", name)) => ("/", name),
        Some(parts) => parts,
        None => (".", path.trim_end_matches('/')),
    }
}

async fn upload(container: &Container, source: &Path, path: &str, no_preserve: bool) -> Result<()> {
    let real = fs::canonicalize(source).with_context(|| format!("cannot read {}", source.display()))?;
    let (folder, name) = match is_folder(container, path).await {
        true if source.as_os_str().as_encoded_bytes().ends_with(b"/.") => (path, PathBuf::from(".")),
        true => (path, source.file_name().map_or(".".into(), PathBuf::from)),
        false if path.ends_with('/') && !real.is_dir() => bail!("container {} has no folder {path}", container.path),
        false => (split(path).0, split(path).1.into()),
    };
    let (ours, theirs) = tokio::io::duplex(BUFFER);
    let ours = SyncIoBridge::new(ours);
    let packing = task::spawn_blocking(move || {
        let mut archive = tar::Builder::new(ours);
        archive.follow_symlinks(false);
        archive.sparse(false);
        if real.is_dir() { archive.append_dir_all(name, real) } else { archive.append_path_with_name(real, name) }?;
        archive.finish()
    });
    let mut command = vec!["tar", "-xmf", "-", "-C", folder];
    command.extend(["--no-same-owner", "--no-same-permissions"].into_iter().filter(|_| no_preserve));
    let unpacked = execute(container, &command, Some(Box::new(theirs)), &mut tokio::io::sink()).await;
    match packing.await? {
        // tar need not read the padding at the end, and says itself what else has stopped it.
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => bail!("cannot read {}: {cause}", source.display()),
        _ => unpacked,
    }
}

async fn download(container: &Container, path: &str, destination: &Path) -> Result<()> {
    let (folder, name) = split(path);
    let member = format!("./{name}");
    let (command, skipped, destination) = match is_folder(container, path).await {
        true => (["tar", "-cf", "-", "-C", path, "."], 0, destination.to_owned()),
        // The files of a ConfigMap's volume are links.
        false => {
            let destination = if destination.is_dir() { destination.join(name) } else { destination.to_owned() };
            (["tar", "-chf", "-", "-C", folder, &member], 1, destination)
        }
    };
    let (mut ours, theirs) = tokio::io::duplex(BUFFER);
    let mut theirs = SyncIoBridge::new(theirs);
    let unpacking = task::spawn_blocking(move || {
        unpack(&mut theirs, skipped, &destination)?;
        anyhow::Ok(io::copy(&mut theirs, &mut io::sink())?)
    });
    let packed = execute(container, &command, None, &mut ours).await;
    drop(ours);
    unpacking.await??;
    packed
}

/// Where an entry goes, once its first `skipped` names are taken off.
fn place(entry: &Path, skipped: usize, destination: &Path) -> Result<PathBuf> {
    let names = entry.components().filter(|part| *part != Component::CurDir);
    ensure!(
        names.clone().all(|part| matches!(part, Component::Normal(_))),
        "the container has sent the path {entry:?}"
    );
    Ok(destination.components().chain(names.skip(skipped)).collect())
}

/// The container chooses the archive. So it gets no link, device or set-id bit, and no path outside `destination`.
fn unpack(archive: &mut dyn Read, skipped: usize, destination: &Path) -> Result<()> {
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let path = place(&entry.path()?, skipped, destination)?;
        let mode = entry.header().mode()? & 0o777;
        let write = |content: &mut dyn Read| {
            io::copy(content, &mut File::options().write(true).create(true).truncate(true).mode(mode).open(&path)?)
        };
        let written = match entry.header().entry_type() {
            EntryType::Directory => fs::create_dir_all(&path),
            EntryType::Regular | EntryType::GNUSparse => write(&mut entry).map(drop),
            EntryType::Link => {
                let first = place(&entry.link_name()?.unwrap_or_default(), skipped, destination)?;
                File::open(first).and_then(|mut first| write(&mut first)).map(drop)
            }
            _ => {
                say!("warning: {} is no file or folder, and is left out", escaped(&path.to_string_lossy()));
                Ok(())
            }
        };
        written.with_context(|| format!("cannot write {}", escaped(&path.to_string_lossy())))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn archive(entries: &[(&str, EntryType)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, kind) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(*kind);
            header.set_link_name("..").unwrap();
            header.set_mode(0o4755);
            header.set_size(0);
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    #[test]
    fn a_containers_archive_stays_in_its_folder_and_gains_no_right() {
        let scratch = tempfile::tempdir().unwrap();
        let out = scratch.path().join("out");
        let unpacked = |entries: &[_]| unpack(&mut &archive(entries)[..], 0, &out);
        unpacked(&[("./", EntryType::Directory), ("./tool", EntryType::Regular), ("./up", EntryType::Symlink)])
            .unwrap();
        assert_eq!(fs::metadata(out.join("tool")).unwrap().permissions().mode() & 0o7000, 0);
        for entry in [("up/beside", EntryType::Regular), ("../beside", EntryType::Regular), ("hard", EntryType::Link)] {
            assert!(unpacked(&[entry]).is_err(), "{entry:?}");
        }
        assert_eq!((fs::read_dir(&scratch).unwrap().count(), fs::read_dir(&out).unwrap().count()), (1, 1));
    }

    #[test]
    fn no_path_of_an_archive_leads_out_of_the_destination() {
        let mut random = fastrand::Rng::with_seed(17);
        let mut placed = 0;
        for _ in 0..5000 {
            let parts = (0..random.usize(1..6)).filter_map(|_| random.choice(["", ".", "..", "a", "b c", "..."]));
            let entry = parts.collect::<Vec<_>>().join("/");
            let Ok(path) = place(Path::new(&entry), random.usize(..2), Path::new("/out")) else { continue };
            let inner = path.strip_prefix("/out").unwrap();
            assert!(inner.components().all(|part| matches!(part, Component::Normal(_))), "{entry:?}");
            placed += 1;
        }
        assert!(placed > 1000, "{placed}");
    }

    #[test]
    fn a_colon_makes_a_path_a_pods_unless_it_is_plainly_local() {
        assert_eq!(["web:/etc", "./12:30.log", "notes"].map(remote), [Some(("web", "/etc")), None, None]);
        assert_eq!(["/etc/hosts", "/etc/", "hosts"].map(split), [("/etc", "hosts"), ("/", "etc"), (".", "hosts")]);
    }
}
