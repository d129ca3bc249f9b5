//! From a container's spec to its running process.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use coracle_base::id::{ContainerId, SandboxId};
use coracle_cluster::events::Kind;
use coracle_proto::cri;
use k8s_openapi::api::core::v1::Container;

use super::post_start::post_start_hook;
use super::{Done, Job, Outcome, Puller, Reason, RuntimeClient, Sizer, blocking};
use crate::config::Config;
use crate::node::Node;
use crate::plugins::Devices;
use crate::pod::translate::{self, Surroundings};
use crate::pod::{folders, start_time};
use crate::sources::ServiceLinks;
use crate::spec::{Member, PodExt, confines};
use crate::volumes;

const BAD_CONFIG: Reason = Reason::CreateContainerConfigError;

pub struct Starter {
    pub config: Arc<Config>,
    pub runtime: RuntimeClient,
    pub extras: Option<Arc<dyn cri::Extras>>,
    pub node: Node,
    pub puller: Puller,
    pub services: ServiceLinks,
    pub devices: Devices,
    pub sizer: Sizer,
}

impl Starter {
    pub(super) async fn start(
        &self,
        job: &Job,
        name: &str,
        attempt: u32,
        sandbox: SandboxId,
        created: Option<ContainerId>,
    ) -> Outcome {
        let members = job.pod.members();
        let Some(member) = members.iter().find(|member| member.name() == name) else { return Ok(Done::Nothing) };
        let mut pull = Duration::ZERO;
        let id = match created {
            Some(id) => id,
            None => self.create(job, member, attempt, sandbox, &mut pull).await?,
        };
        if post_start_hook(&member.container).is_some() {
            self.set_pending_hook(job, name, Some(id.clone())).await;
        }
        let request = cri::StartContainerRequest { container_id: id.to_string() };
        let started =
            self.runtime.call("start_container", Duration::ZERO, self.runtime.service.start_container(request)).await;
        started.map_err(job.fail(name, Reason::RunContainerError))?;
        job.events.container(&job.pod, name, Kind::Normal, "Started", format!("Started container {name}"));
        tracing::info!(pod = job.pod.title(), container = name, attempt, "container started");

        let log = folders::logs(&self.config, &job.pod).join(name).join(format!("{attempt}.log"));
        let link = folders::log_link(&job.pod, name, &id);
        let linked = blocking(move || {
            let made = fs::create_dir_all(folders::LOG_LINKS).and_then(|()| std::os::unix::fs::symlink(log, &link));
            made.with_context(|| format!("cannot make {}", link.display()))
        });
        if let Err(error) = linked.await {
            tracing::warn!("log shippers will miss a container: {error:#}");
        }

        self.post_start(job, name, &id, Duration::ZERO).await?;
        Ok(Done::Started { pull })
    }

    async fn create(
        &self,
        job: &Job,
        member: &Member<'_>,
        attempt: u32,
        sandbox_id: SandboxId,
        pull: &mut Duration,
    ) -> Outcome<ContainerId> {
        let container = &*member.container;
        let name = member.name();
        let sandbox_attempt = job.sandboxes.first().map_or(0, |sandbox| sandbox.attempt);
        let (sandbox, _) = translate::sandbox(&job.pod, sandbox_attempt, &job.placement(), &self.config)
            .map_err(job.fail(name, BAD_CONFIG))?;
        let configured = async {
            let wanted = container.image.as_deref().unwrap_or_default();
            let policy = container.image_pull_policy.as_deref();
            let began = Instant::now();
            let image = self.puller.image(job, name, wanted, policy, &sandbox).await?;
            *pull = began.elapsed();
            let mut config = self.configure(job, member, attempt, &image).await.map_err(job.fail(name, BAD_CONFIG))?;
            for spec in config.mounts.iter_mut().filter_map(|mount| mount.image.as_mut()) {
                let sources = job.pod.spec().volumes.iter().flatten().filter_map(|volume| volume.image.as_ref());
                let mut same = sources.filter(|source| source.reference.as_ref() == Some(&spec.image));
                let policy = same.next().and_then(|source| source.pull_policy.as_deref());
                spec.user_specified_image = spec.image.clone();
                spec.image = self.puller.image(job, name, &spec.image, policy, &sandbox).await?.id;
            }
            Ok(config)
        };
        let config = Some(job.unless_ending(configured).await?);
        let request =
            cri::CreateContainerRequest { pod_sandbox_id: sandbox_id.into(), config, sandbox_config: Some(sandbox) };
        let created =
            self.runtime.call("create_container", Duration::ZERO, self.runtime.service.create_container(request)).await;
        let id = created.map_err(job.fail(name, Reason::CreateContainerError))?.container_id;
        job.events.container(&job.pod, name, Kind::Normal, "Created", format!("Created container: {name}"));
        Ok(id.into())
    }

    async fn configure(
        &self,
        job: &Job,
        member: &Member<'_>,
        attempt: u32,
        image: &cri::Image,
    ) -> anyhow::Result<cri::ContainerConfig> {
        let pod = &job.pod;
        let container = &*member.container;
        // Admission has not seen an ephemeral container.
        let mut ephemeral = pod.spec().ephemeral_containers.iter().flatten();
        if let Some(index) = ephemeral.position(|other| other.name == container.name) {
            let own = format!("spec.ephemeralContainers[{index}].");
            let confining = pod.unknown_fields().find(|field| field.starts_with(&own) && confines(field));
            confining.map_or(Ok(()), |field| Err(anyhow::anyhow!("this node does not know the field {field}")))?;
        }
        let facts = self.node.current();
        let placement = job.placement();
        let objects = job.objects().map_err(|failure| anyhow::anyhow!(failure.message))?;
        let volumes = job.acquired.volumes.as_ref().context("the pod's volumes are not set up")?;
        let target = member.target.map(|name| {
            let running = job.runs.iter().find(|run| run.name == name && run.is_running());
            running.map(|run| run.id.as_str()).with_context(|| format!("unable to find target container {name}"))
        });
        let mut security =
            translate::container_security(pod, container, image, placement.ids, target.transpose()?, &self.config)?;
        security.supplemental_groups.extend(volumes.extra_groups());

        let around = Surroundings {
            objects,
            volumes: Some(volumes),
            node: &facts,
            pod_ips: &job.ips,
            links: self.services.variables(pod).await?,
        };
        let mut env = translate::environment(pod, container, around).await?;
        let device_options = self.devices.device_options(pod, &container.name).await?;
        for cri::KeyValue { key, value } in device_options.envs {
            env.entry(key).or_insert(value);
        }
        // CRI carries a path as text, so a subPathExpr can use only the variables that are.
        let text = env.iter().filter_map(|(name, value)| Some((name.clone(), String::from_utf8(value.clone()).ok()?)));
        let text = text.collect();
        let (mut mounts, devices) = volumes.mounts(container, &text).await?;
        let can_recurse = facts.handlers.get(&placement.handler).is_some_and(|can| can.recursive_read_only_mounts);
        for wanted in container.volume_mounts.iter().flatten() {
            let recursive = volumes::recursive_read_only(wanted, can_recurse)?;
            for mount in mounts.iter_mut().filter(|mount| mount.container_path == wanted.mount_path) {
                mount.recursive_read_only = recursive;
            }
        }
        mounts.extend(device_options.mounts);
        mounts.extend(self.own_files(job, container, attempt, &mounts).await?);
        for mount in &mut mounts {
            mount.uid_mappings = translate::id_mapping(placement.ids);
            mount.gid_mappings = translate::id_mapping(placement.ids);
        }

        let mut config = translate::container(pod, container, attempt, &image.id, &env)?;
        config.mounts = mounts;
        config.devices = devices.into_iter().chain(device_options.devices).collect();
        config.cdi_devices = device_options.cdi_devices;
        config.annotations = device_options.annotations.into_iter().chain(config.annotations).collect();
        config.annotations.extend((job.round > 0).then(|| (translate::ROUND.to_owned(), job.round.to_string())));
        start_time::annotate(&mut config.annotations, Instant::now());
        let resources = Some(self.sizer.container_resources(pod, container));
        config.linux = Some(cri::LinuxContainerConfig { resources, security_context: Some(security) });
        Ok(config)
    }

    /// Makes the container's log folder, and the files that the node mounts into it.
    async fn own_files(
        &self,
        job: &Job,
        container: &Container,
        attempt: u32,
        others: &[cri::Mount],
    ) -> anyhow::Result<Vec<cri::Mount>> {
        let pod = job.pod.clone();
        let ips = job.ips.clone();
        let config = self.config.clone();
        let name = container.name.clone();
        let message_path = container.termination_message_path.clone();
        let has_hosts = others.iter().any(|mount| Path::new(&mount.container_path) == Path::new("/etc/hosts"));
        blocking(move || {
            let logs = folders::logs(&config, &pod).join(&name);
            fs::create_dir_all(&logs).with_context(|| format!("cannot make {}", logs.display()))?;
            let mut mounts = Vec::new();
            if !has_hosts && (pod.on_host_network() || !ips.is_empty()) {
                let text = translate::hosts_file(&pod, &ips, &config.cluster_domain)?;
                mounts.push(share(&folders::pod(&config, pod.uid()).join("etc-hosts"), &text, 0o644, "/etc/hosts")?);
            }
            if let Some(inside) = message_path.filter(|path| !path.is_empty()) {
                mounts.push(share(
                    &folders::termination_message(&config, pod.uid(), &name, attempt),
                    b"",
                    0o666,
                    &inside,
                )?);
            }
            Ok(mounts)
        })
        .await
    }
}

/// Writes in place, since running containers have the file itself mounted.
fn share(file: &Path, text: &[u8], mode: u32, inside: &str) -> anyhow::Result<cri::Mount> {
    // A container may have made the file any size.
    let mut present = Vec::new();
    let read = fs::File::open(file).and_then(|file| file.take(text.len() as u64 + 1).read_to_end(&mut present));
    if read.is_err() || present != text {
        (file.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(file, text))
            .and_then(|()| fs::set_permissions(file, Permissions::from_mode(mode)))
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    let container_path = inside.to_owned();
    let host_path = file.to_string_lossy().into_owned();
    Ok(cri::Mount { container_path, host_path, selinux_relabel: true, ..Default::default() })
}
