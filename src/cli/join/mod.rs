//! `coracle join` and `coracle leave`.
//!
//! `line` reads the options, `site` looks at the box, `kubelet_config` fits the cluster's configuration to it,
//! `k3s_agent` retires k3s's own, and `service` starts and stops the node. The protocols are in the crate `cluster`.

mod k3s_agent;
mod kubelet_config;
pub mod leave;
mod line;
mod service;
mod site;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coracle_base::state_file;
use coracle_cluster::join::node::Readiness;
use coracle_cluster::join::{self, Invitation, Membership, Progress};
use coracle_cluster::network::RIGHTS_MANIFEST;
use coracle_kubelet::config::{self, Config, Flags};
use tokio::time::Instant;

pub use self::line::Arguments;
use self::service::Service;
use self::site::Site;
use super::local::escaped;
use super::node_flags::{Origin, node_is_running};
use super::{doctor, print};
use crate::wiring::{self, STATE};

const POLL_EVERY: Duration = Duration::from_millis(500);
/// The reason for a wait is shown once it has stayed the same for this long.
const EXPLAIN_AFTER: Duration = Duration::from_secs(5);

/// A join goes on when nobody reads its output, as after a lost SSH session.
struct Terminal;

impl Progress for Terminal {
    fn step(&self, text: &str) {
        let _ = print(format_args!("{}\n", escaped(text)));
    }

    fn warn(&self, text: &str) {
        self.step(&format!("warning: {text}"));
    }
}

/// One join or leave at a time. A socket with no file ends with its process, and so leaves nothing behind.
fn lock() -> Result<UnixDatagram> {
    ensure!(rustix::process::geteuid().is_root(), "only root may join or leave a cluster: run it with sudo");
    let name = SocketAddr::from_abstract_name("coracle-join")?;
    UnixDatagram::bind_addr(&name).context("another `coracle join` or `coracle leave` is at work")
}

pub async fn run(arguments: Arguments) -> Result<()> {
    if arguments.print_manifest {
        return Ok(print(format_args!("{RIGHTS_MANIFEST}---\n{}", join::DAEMON_SET_RIGHTS))?);
    }
    let _lock = lock()?;
    // Before this process moves to the folder of the node's last start.
    let token = arguments.token();
    let (flags, origin) = arguments.node.resolve_own()?;
    wiring::formats::check(&flags)?;
    let service = Service::of_host();
    if arguments.foreground {
        ensure!(!node_is_running(), "a node is running already: stop it, or leave out --foreground");
    } else {
        ensure!(
            origin != Origin::Given || service == Service::Unmanaged,
            "the service has flags of its own, so those after -- need --foreground"
        );
    }

    let present = Membership::load();
    let invitation = arguments.invitation(token, present.as_ref())?;
    let membership = match (present, invitation) {
        (None, None) => bail!("give the cluster's address and --token, as `coracle join --help` shows"),
        (Some(present), Some(invitation)) if !invitation.is_for(&present) => bail!(
            "this box is a node of the cluster at {}, and the pin is another's: run `coracle leave` first",
            present.server
        ),
        (present, Some(invitation)) if present.as_ref().is_none_or(|present| !present.can_sign_in()) => {
            let outcome = Box::pin(enrol(&arguments, &invitation, present, &flags, origin)).await;
            // Each is removed only if it is empty.
            [join::FOLDER, STATE].iter().for_each(|folder| drop(std::fs::remove_dir(folder)));
            outcome?
        }
        (present, _) => again(&arguments, present.context("the membership has gone")?)?,
    };

    k3s_agent::retire(service, &Terminal)?;
    if arguments.foreground {
        Terminal.step("Running the node in the foreground.");
        return Err(service::become_node(&flags));
    }
    service.start(&flags, &Terminal)?;
    await_ready(&membership, arguments.timeout()).await
}

/// `expired` is a membership whose certificate has run out, and whose options stay.
async fn enrol(
    arguments: &Arguments,
    invitation: &Invitation,
    expired: Option<Membership>,
    flags: &Flags,
    origin: Origin,
) -> Result<Membership> {
    let site = Site::read(flags)?;
    let known = expired.as_ref().map_or_else(|| site.node_options(invitation.is_k3s()), |old| old.node.clone());
    let node = arguments.over(known, expired.is_some())?;
    let applicant = site.applicant(node, arguments.timeout()).await?;
    let replaces_agent = expired.is_none() && invitation.is_for_earlier_agent();
    doctor::before_join(&site.config, replaces_agent && k3s_agent::can_be_stopped()).await?;
    Terminal.step(&format!("Checked this box, which joins as {}.", applicant.node.name));

    let mut enrolment = join::enrol(invitation, &applicant, &Terminal).await?;
    let has_run = origin == Origin::LastStart || node_is_running();
    enrolment.membership.ran_alone = expired.as_ref().map_or(has_run, |old| old.ran_alone);
    if let Some(old) = &expired {
        enrolment.membership.came_without_cni = old.came_without_cni;
    }
    if expired.is_none() {
        site.tell_of_applications(&Terminal);
    }
    kubelet_config::fit(&mut enrolment.kubelet_config, &site);
    let fits_the_network = doctor::before_network(&enrolment.membership.network()).await;
    let store = || {
        fits_the_network?;
        enrolment.store()?;
        let loaded = Config::load(&wiring::joined::flags(flags.clone(), Some(&enrolment.membership)));
        let (config, _) = loaded.context("the cluster's kubelet configuration")?;
        config::check_host(&config)?;
        doctor::disk_warnings(&config).iter().for_each(|warning| Terminal.warn(warning));
        if expired.is_none() {
            state_file::replace(wiring::joined::EARLIER_PODS.as_ref(), b"", 0o600)?;
        }
        if replaces_agent {
            k3s_agent::plan_to_retire()?;
        }
        enrolment.membership.save()
    };
    if let Err(cause) = store() {
        if expired.is_none() {
            Membership::abandon()?;
        }
        return Err(cause);
    }
    Terminal.step(&format!("Stored the node's credentials in {}, for root alone.", join::FOLDER));
    Ok(enrolment.membership)
}

/// Needs no token. Options that the line gives replace the stored ones.
fn again(arguments: &Arguments, mut membership: Membership) -> Result<Membership> {
    Terminal
        .step(&format!("This box is node {} of the cluster at {} already.", membership.node.name, membership.server));
    let node = arguments.over(membership.node.clone(), true)?;
    if node != membership.node {
        let is_k3s = matches!(membership.cluster, join::Cluster::K3s(_));
        ensure!(!is_k3s || node.konnectivity.is_none(), "a k3s cluster has its own tunnel: leave out --konnectivity");
        if node.taints != membership.node.taints {
            Terminal.warn("A node may taint itself only when it first registers: use `kubectl taint`.");
        }
        membership.node = node;
        membership.save()?;
        Terminal.step("Stored the line's new options.");
    }
    Ok(membership)
}

async fn await_ready(membership: &Membership, timeout: Duration) -> Result<()> {
    let name = &membership.node.name;
    let deadline = Instant::now() + timeout;
    let mut last = String::new();
    let mut explain_at = None;
    loop {
        let reason = match membership.readiness().await? {
            Readiness::Ready if node_is_running() => break,
            Readiness::Waiting(reason) if node_is_running() => reason,
            _ => "it is not running".to_owned(),
        };
        if Instant::now() > deadline {
            bail!(
                "node {name} has joined, but is not Ready after {timeout:?}: {}. It keeps trying. See `coracle \
                 doctor`, or undo the join with `coracle leave`",
                escaped(&reason)
            );
        }
        if reason != last {
            explain_at = Some(Instant::now() + EXPLAIN_AFTER);
            last = reason;
        } else if explain_at.take_if(|at| *at < Instant::now()).is_some() {
            Terminal.step(&format!("Waiting for the node: {last}."));
        }
        tokio::time::sleep(POLL_EVERY).await;
    }
    Terminal.step(&format!("Node {name} is Ready."));
    Ok(())
}
