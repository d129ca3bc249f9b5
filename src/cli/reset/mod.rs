//! `coracle reset`: stops every pod, and undoes what the node did to this machine.

mod files;
mod pods;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use coracle_cluster::join::Membership;
use coracle_kubelet::config::Config;
use coracle_kubelet::resources;
use coracle_runtime::cgroups::{Driver, Name, Tree};
use coracle_runtime::{Options, Runtime};

pub use self::files::remove_state;
use super::node_flags::{NodeFlags, Origin, node_is_running};
use super::print;
use crate::host;
use crate::settings::Settings;
use crate::wiring::{self, STATE};

const STOP_FIRST: &str = "stop it first, with `systemctl stop coracle` or `rc-service coracle stop`";

#[derive(clap::Args)]
pub struct Arguments {
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Keep the image store
    #[arg(long)]
    keep_images: bool,
    /// Also delete the claims of a box with no cluster, with all data
    #[arg(long)]
    claims: bool,
    /// How long a container gets between its stop signal and SIGKILL
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    grace: u16,
    #[command(flatten)]
    node: NodeFlags,
}

/// A step that fails is told, and does not hold up those that do not depend on it.
#[derive(Default)]
struct Failures(usize);

impl Failures {
    fn note(&mut self, outcome: Result<()>) {
        if let Err(cause) = outcome {
            say!("error: {cause:#}");
            self.0 += 1;
        }
    }
}

pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    ensure!(rustix::process::geteuid().is_root(), "only root may reset the node");
    ensure!(!node_is_running(), "the node is running, and would start its pods again: {STOP_FIRST}");
    if !Path::new(STATE).exists() && !Options::default().run_root.exists() {
        print(format_args!("There is nothing to reset.\n"))?;
        return Ok(ExitCode::SUCCESS);
    }
    let (flags, origin) = arguments.node.resolve()?;
    // kubeadm reset removes the file.
    let flags = if flags.path("config").is_some_and(|file| !file.exists()) { flags.with("config", "") } else { flags };
    let (config, _) = Config::load(&flags)
        .context("cannot tell where the node's files are; mend this, or give the node's flags after --")?;
    if !arguments.yes {
        confirm(&config, &arguments)?;
    }
    take_down(&config, origin, arguments.grace).await?;
    remove_applications(arguments.claims)?;
    remove_state(&config, arguments.keep_images)?;
    print(format_args!("The node is undone. Its configuration, manifests and certificates stay.\n"))?;
    if let Some(membership) = Membership::load() {
        print(format_args!(
            "It is still a member of the cluster at {}: `coracle leave` ends that.\n",
            membership.server
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Removes every pod, with its folders and cgroups, and the network.
pub async fn take_down(config: &Config, origin: Origin, grace: u16) -> Result<()> {
    let runtime = open_runtime().await?;
    let own = pods::remove_all(&*runtime.cri().runtime, grace).await?;
    print(format_args!("Pods removed: {}.\n", own.len()))?;

    let kubepods = resources::kubepods(config);
    let mut failures = Failures::default();
    let trees = [Tree::open(Driver::of_host())?, Tree::open(Driver::Cgroupfs)?];
    // Another kubelet uses the same folders and the same cgroup, and its pods are not ours to remove.
    let shared = trees.iter().any(|tree| tree.has_processes(&kubepods));
    if shared || origin == Origin::Assumed {
        own.iter().for_each(|uid| failures.note(files::remove_pod(config, uid)));
        for tree in &trees {
            failures.note(remove_cgroups(tree, &kubepods, |group| own.iter().any(|uid| is_of(group, uid))).await);
        }
    } else {
        files::remove_all_pods(config, own, &mut failures);
        for tree in &trees {
            failures.note(tree.remove(&kubepods).await.context("cannot remove the kubepods cgroup"));
        }
        failures.note(host::undo(config));
    }
    if shared {
        print(format_args!("Another runtime's pods run here. They stay, with their folders and cgroups.\n"))?;
    }
    ensure!(runtime.dismantle().await?, "a pod was started meanwhile: stop what uses the CRI socket, and reset again");
    drop(runtime);
    // The next try needs the node's flags, which are a part of the state.
    ensure!(failures.0 == 0, "the node is not wholly undone: mend the above, and reset again");
    Ok(())
}

fn remove_applications(with_claims: bool) -> Result<()> {
    let folder = wiring::apps::state_folder();
    coracle_apps::reset(&folder, with_claims)?;
    let _ = std::fs::remove_dir(wiring::apps::usual_claims_folder());
    let kept = coracle_apps::Inventory::read(&folder).claims.len();
    if kept > 0 {
        print(format_args!("Claims kept: {kept}. `coracle reset --claims` deletes them.\n"))?;
    }
    Ok(())
}

fn confirm(config: &Config, arguments: &Arguments) -> Result<()> {
    ensure!(std::io::stdin().is_terminal(), "there is no terminal to ask on: give --yes");
    eprint!(
        "This stops every pod of this node, and deletes:\n  \
         the pods' folders, with their emptyDir volumes, in {}/pods\n  \
         their logs in {}\n  \
         the node's state{} in {STATE}\n  \
         what `coracle apply` has stored{}\n\
         Data in hostPath and persistent volumes stays.\nGo on? [y/N] ",
        config.root_dir.display(),
        config.pod_logs_dir.display(),
        if arguments.keep_images { "" } else { " and all images" },
        if arguments.claims { ", and EVERY CLAIM WITH ITS DATA" } else { ", except claims" },
    );
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "nothing was changed");
    Ok(())
}

async fn open_runtime() -> Result<Runtime> {
    let mut options = wiring::runtime::options(&Settings::load()?, false);
    // No archive is to be loaded into a store that is about to go.
    options.images.import_folder = PathBuf::new();
    match Runtime::open(options).await {
        Err(coracle_runtime::Error::Owned { pid }) => bail!("process {pid} is running pods: {STOP_FIRST}"),
        opened => opened.context("cannot open the runtime"),
    }
}

fn is_of(group: &Name, uid: &str) -> bool {
    group.leaf().strip_prefix("pod") == Some(uid)
}

/// Removes the chosen pods' groups, of whatever class, and the whole tree if no pod has a group left in it.
async fn remove_cgroups(tree: &Tree, kubepods: &Name, chosen: impl Fn(&Name) -> bool) -> Result<()> {
    let classes = [kubepods.clone(), kubepods.child("burstable"), kubepods.child("besteffort")];
    let groups = classes.iter().flat_map(|class| tree.children(class)).filter(|group| !classes.contains(group));
    let (mut doomed, others): (Vec<_>, Vec<_>) = groups.partition(chosen);
    if others.is_empty() && !doomed.is_empty() && !tree.has_processes(kubepods) {
        doomed.push(kubepods.clone());
    }
    for group in doomed {
        tree.remove(&group).await.context("cannot remove a pod's cgroup")?;
    }
    Ok(())
}
