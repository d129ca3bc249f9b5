//! Overlay mounts of an image's layers. They are made only in private mount namespaces, never on the host.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};

use crate::error::Context;
use crate::sys::MountChange;

/// A detached copy of the mounts at `path`.
pub fn clone_tree(folder: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(rustix::mount::open_tree(folder, path, flags | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::AT_EMPTY_PATH)?)
}

/// Such a copy that passes no mount to or from its source.
pub fn private_tree(path: &Path) -> io::Result<OwnedFd> {
    let tree = clone_tree(CWD, path).context(|| format!("open {}", path.display()))?;
    MountChange::propagation(libc::MS_PRIVATE).apply(&tree, true).map(|()| tree)
}

pub fn attach(tree: impl AsFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(tree, "", target, "", flags)?)
}

pub fn handle(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let path = path.as_ref();
    rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).context(|| format!("open {}", path.display()))
}

/// Opens `path` as if `root` were the root, following no link out of it.
pub fn open_beneath(root: impl AsFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let mode = if flags.contains(OFlags::CREATE) { Mode::from_raw_mode(0o644) } else { Mode::empty() };
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let open = || rustix::fs::openat2(&root, path, flags | OFlags::CLOEXEC, mode, resolve);
    // The kernel gives up on ".." when any mount or rename happens meanwhile.
    std::iter::repeat_with(open)
        .take(256)
        .find(|opened| !matches!(opened, Err(Errno::AGAIN)))
        .unwrap_or(Err(Errno::AGAIN))
}

/// Shows that the calling thread has moved, for good, into a copy of the mount namespace that it was in.
pub struct OwnMounts(());

impl OwnMounts {
    pub fn enter() -> io::Result<Self> {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).context(|| "make a mount namespace").map(Self)
    }
}

/// What an overlay is made of, as detached mounts that can be carried to a stage in any namespace.
pub struct Layers<'a> {
    lower: Vec<OwnedFd>,
    data: Option<(&'a Path, OwnedFd)>,
}

impl<'a> Layers<'a> {
    /// `layers` come top first. With `data`, changes go to its `upper` folder; without, the overlay is read-only.
    pub fn take(layers: &[PathBuf], data: Option<&'a Path>, ids: Option<BorrowedFd>) -> io::Result<Self> {
        let lower = layers.iter().map(|layer| private_tree(layer)).collect::<io::Result<Vec<_>>>()?;
        if let Some(change) = ids.map(MountChange::id_mapped) {
            let mapped = lower.iter().try_for_each(|tree| change.apply(tree, false));
            mapped.context(|| "map the image's ids, which needs Linux 5.19")?;
        }
        Ok(Self { lower, data: data.map(|data| private_tree(data).map(|tree| (data, tree))).transpose()? })
    }
}

/// A scratch file system in the calling thread's own mount namespace.
pub struct Stage {
    path: PathBuf,
    used: u32,
}

impl Stage {
    pub fn mount(_: OwnMounts, path: &Path) -> io::Result<Self> {
        // Only the mount that holds the stage must stop passing mounts on to the host.
        let mut attempts =
            path.ancestors().map(|at| rustix::mount::mount_change(at, MountPropagationFlags::DOWNSTREAM));
        attempts
            .find(|result| *result != Err(Errno::INVAL))
            .unwrap_or(Err(Errno::INVAL))
            .context(|| "detach the stage")?;
        rustix::mount::mount("stage", path, "tmpfs", MountFlags::empty(), c"mode=755").context(|| "mount the stage")?;
        Ok(Self { path: path.into(), used: 0 })
    }

    pub fn place(&mut self) -> PathBuf {
        self.used += 1;
        self.path.join(self.used.to_string())
    }

    fn folder(&mut self) -> io::Result<PathBuf> {
        let folder = self.place();
        fs::create_dir(&folder)?;
        Ok(folder)
    }

    /// Gives a detached tree a path.
    pub fn hold(&mut self, tree: &OwnedFd) -> io::Result<PathBuf> {
        let place = self.place();
        if is_folder(tree)? {
            fs::create_dir(&place)?
        } else {
            fs::write(&place, "")?
        }
        attach(tree, handle(&place)?)?;
        Ok(place)
    }

    pub fn overlay(&mut self, layers: Layers) -> io::Result<PathBuf> {
        // Named by descriptor, any number of layers fit in the one page of options, and none needs quoting.
        let mut lower = layers.lower.iter().map(|tree| handle(self.hold(tree)?)).collect::<io::Result<Vec<_>>>()?;
        let data = layers.data.as_ref().map(|(path, _)| path);
        while lower.len() < if data.is_some() { 1 } else { 2 } {
            lower.push(handle(self.folder()?)?);
        }
        let numbers: Vec<_> = lower.iter().map(|layer| layer.as_raw_fd().to_string()).collect();
        let mut options = format!("lowerdir={},index=off", numbers.join(":"));
        let held = layers.data.as_ref().map(|(_, tree)| self.hold(tree)).transpose()?;
        let upper = held.map(|at| io::Result::Ok((handle(at.join("upper"))?, handle(at.join("work"))?))).transpose()?;
        if let Some((upper, work)) = &upper {
            // No container outlives its boot, and without `volatile` each exit would sync the whole disk.
            options += &format!(",upperdir={},workdir={},volatile", upper.as_raw_fd(), work.as_raw_fd());
        }
        let target = self.folder()?;
        let flags = if data.is_some() { MountFlags::empty() } else { MountFlags::RDONLY | MountFlags::NODEV };
        rustix::process::chdir("/proc/thread-self/fd")?;
        let mounted = rustix::mount::mount("overlay", &target, "overlay", flags, CString::new(options)?.as_c_str());
        rustix::process::chdir("/")?;
        mounted.context(|| match (mounted, data) {
            (Err(Errno::NODEV), _) => "mount the image: the kernel has no overlay file system".into(),
            (Err(Errno::INVAL), Some(data)) => {
                format!(
                    "mount the image: {} must be on a local file system such as ext4, not an overlay",
                    data.display()
                )
            }
            _ => format!("mount the image's {} layers", layers.lower.len()),
        })?;
        Ok(target)
    }
}

pub fn is_folder(file: impl AsFd) -> io::Result<bool> {
    Ok(rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode).is_dir())
}

/// Lets `look` read an image's merged files, on a thread whose mounts end with it.
pub fn inspect<T: Send>(
    stage: &Path,
    layers: &[PathBuf],
    look: impl FnOnce(OwnedFd) -> io::Result<T> + Send,
) -> io::Result<T> {
    on_own_thread(|| {
        let mut stage = Stage::mount(OwnMounts::enter()?, stage)?;
        look(handle(stage.overlay(Layers::take(layers, None, None)?)?)?)
    })
}

/// Runs `work`, which may change its thread's namespaces, on a thread that ends with it.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|_| Err(io::Error::other("a thread panicked")))
    })
}
