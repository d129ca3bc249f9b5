//! Combining what several plugins answer to one event.
//!
//! Two plugins may not set the same thing, unless the later one removes it first.

use std::collections::BTreeMap;
use std::io;

use coracle_proto::nri::{self, Adjustment, Container, Field, FieldOwners, Resources, Update};

/// The name that `key` asks to remove.
pub fn removed(key: &str) -> Option<&str> {
    key.strip_prefix('-')
}

/// One plugin's claims on one container.
struct Claims<'a> {
    owners: &'a mut FieldOwners,
    plugin: &'a str,
}

impl Claims<'_> {
    fn owner(&mut self, field: Field, key: Option<&str>) -> &mut String {
        match key {
            None => self.owners.simple.entry(field as i32).or_default(),
            Some(key) => self.owners.compound.entry(field as i32).or_default().owners.entry(key.into()).or_default(),
        }
    }

    fn claim(&mut self, field: Field, key: Option<&str>) -> io::Result<()> {
        let plugin = self.plugin;
        let owner = self.owner(field, key);
        if !owner.is_empty() && removed(owner) != Some(plugin) {
            let other = removed(owner).unwrap_or(owner);
            let what = format!("{field:?} {}", key.unwrap_or_default().escape_debug());
            return Err(io::Error::other(format!(
                "plugins {plugin:?} and {other:?} both tried to set {}",
                what.trim_end()
            )));
        }
        *owner = plugin.into();
        Ok(())
    }

    /// What another plugin had set is then this one's alone to set again.
    fn clear(&mut self, field: Field, key: Option<&str>) {
        let owner = match key {
            None => self.owners.simple.get_mut(&(field as i32)),
            Some(key) => self.owners.compound.get_mut(&(field as i32)).and_then(|all| all.owners.get_mut(key)),
        };
        owner.into_iter().for_each(|owner| *owner = format!("-{}", self.plugin));
    }

    fn value<T: Clone>(&mut self, field: Field, given: &Option<T>, merged: &mut Option<T>) -> io::Result<()> {
        if given.is_some() {
            self.claim(field, None)?;
            merged.clone_from(given);
        }
        Ok(())
    }

    fn text(&mut self, field: Field, given: &str, merged: &mut String) -> io::Result<()> {
        if !given.is_empty() {
            self.claim(field, None)?;
            *merged = given.into();
        }
        Ok(())
    }

    /// Claims the entries of a list, and returns their places with the removals first.
    fn keys(&mut self, field: Field, keys: &mut dyn Iterator<Item = &str>) -> io::Result<Vec<usize>> {
        let (removals, additions): (Vec<_>, Vec<_>) = keys.enumerate().partition(|(_, key)| removed(key).is_some());
        removals.iter().for_each(|(_, key)| self.clear(field, removed(key)));
        additions.iter().try_for_each(|(_, key)| self.claim(field, Some(key)))?;
        Ok(removals.iter().chain(&additions).map(|(place, _)| *place).collect())
    }

    /// `merged` keeps the last word on each key, which may be a removal.
    fn list<T: Clone>(
        &mut self,
        field: Field,
        given: &[T],
        merged: &mut Vec<T>,
        key: fn(&T) -> &str,
    ) -> io::Result<()> {
        for place in self.keys(field, &mut given.iter().map(key))? {
            merged.retain(|earlier| name(key(earlier)) != name(key(&given[place])));
            merged.push(given[place].clone());
        }
        Ok(())
    }

    fn map(&mut self, field: Field, given: &Map, merged: &mut Map) -> io::Result<()> {
        let entries = Vec::from_iter(given);
        for place in self.keys(field, &mut given.keys().map(String::as_str))? {
            let (key, value) = entries[place];
            merged.retain(|earlier, _| name(earlier) != name(key));
            merged.insert(key.clone(), value.clone());
        }
        Ok(())
    }

    fn resources(&mut self, given: &Resources, merged: &mut Resources) -> io::Result<()> {
        let Resources { memory, cpu, .. } = given;
        self.value(Field::MemLimit, &memory.limit, &mut merged.memory.limit)?;
        self.value(Field::MemReservation, &memory.reservation, &mut merged.memory.reservation)?;
        self.value(Field::MemSwapLimit, &memory.swap, &mut merged.memory.swap)?;
        self.value(Field::MemKernelLimit, &memory.kernel, &mut merged.memory.kernel)?;
        self.value(Field::MemTCPLimit, &memory.kernel_tcp, &mut merged.memory.kernel_tcp)?;
        self.value(Field::MemSwappiness, &memory.swappiness, &mut merged.memory.swappiness)?;
        self.value(Field::MemDisableOomKiller, &memory.disable_oom_killer, &mut merged.memory.disable_oom_killer)?;
        self.value(Field::MemUseHierarchy, &memory.use_hierarchy, &mut merged.memory.use_hierarchy)?;
        self.value(Field::CPUShares, &cpu.shares, &mut merged.cpu.shares)?;
        self.value(Field::CPUQuota, &cpu.quota, &mut merged.cpu.quota)?;
        self.value(Field::CPUPeriod, &cpu.period, &mut merged.cpu.period)?;
        self.value(Field::CPURealtimeRuntime, &cpu.realtime_runtime, &mut merged.cpu.realtime_runtime)?;
        self.value(Field::CPURealtimePeriod, &cpu.realtime_period, &mut merged.cpu.realtime_period)?;
        self.text(Field::CPUSetCPUs, &cpu.cpus, &mut merged.cpu.cpus)?;
        self.text(Field::CPUSetMems, &cpu.mems, &mut merged.cpu.mems)?;
        self.value(Field::PidsLimit, &given.pids, &mut merged.pids)?;
        self.value(Field::BlockioClass, &given.blockio_class, &mut merged.blockio_class)?;
        self.value(Field::RdtClass, &given.rdt_class, &mut merged.rdt_class)?;
        self.list(Field::HugepageLimits, &given.hugepage_limits, &mut merged.hugepage_limits, |it| &it.page_size)?;
        merged.devices.extend_from_slice(&given.devices);
        self.map(Field::CgroupsUnified, &given.unified, &mut merged.unified)
    }
}

type Map = BTreeMap<String, String>;

fn name(key: &str) -> &str {
    removed(key).unwrap_or(key)
}

fn edit_list<T: Clone>(list: &mut Vec<T>, edits: &[T], key: fn(&T) -> &str) {
    list.retain(|entry| edits.iter().all(|edit| name(key(edit)) != key(entry)));
    list.extend(edits.iter().filter(|edit| removed(key(edit)).is_none()).cloned());
}

/// All that the plugins have asked for so far.
#[derive(Default)]
pub struct Changes {
    pub adjustment: Adjustment,
    /// One for each container.
    pub updates: Vec<Update>,
    pub evictions: Vec<nri::Eviction>,
    pub owners: nri::Owners,
}

impl Changes {
    /// `base` with all that `over` sets.
    pub fn overlay(base: &mut Resources, over: &Resources) -> io::Result<()> {
        Claims { owners: &mut FieldOwners::default(), plugin: "" }.resources(over, base)
    }

    pub fn edit_map(map: &mut Map, edits: &Map) {
        map.retain(|key, _| !edits.contains_key(&format!("-{key}")));
        map.extend(edits.clone().into_iter().filter(|(key, _)| removed(key).is_none()));
    }

    /// Adds a plugin's adjustment of the container `id`.
    pub fn adjust(&mut self, plugin: &str, id: &str, mut given: Adjustment) -> io::Result<()> {
        let mut claims = Claims { owners: self.owners.containers.entry(id.into()).or_default(), plugin };
        let merged = &mut self.adjustment;
        claims.map(Field::Annotations, &given.annotations, &mut merged.annotations)?;
        claims.list(Field::Mounts, &given.mounts, &mut merged.mounts, |it| &it.destination)?;
        claims.list(Field::Env, &given.env, &mut merged.env, |it| &it.key)?;
        claims.list(Field::Rlimits, &given.rlimits, &mut merged.rlimits, |it| &it.kind)?;
        claims.list(Field::CdiDevices, &given.cdi_devices, &mut merged.cdi_devices, |it| &it.name)?;
        // An empty first word stands for the removal.
        if given.args.first().is_some_and(String::is_empty) {
            claims.clear(Field::Args, None);
            given.args.remove(0);
        }
        if !given.args.is_empty() {
            claims.claim(Field::Args, None)?;
            merged.args = given.args;
        }
        if given.hooks != nri::Hooks::default() {
            let owners = claims.owner(Field::OciHooks, None);
            *owners = if owners.is_empty() { plugin.into() } else { format!("{owners},{plugin}") };
        }
        for ((_, merged), (_, given)) in merged.hooks.stages().into_iter().zip(given.hooks.stages()) {
            merged.append(given);
        }

        let merged = &mut merged.linux;
        let given = given.linux;
        claims.list(Field::Devices, &given.devices, &mut merged.devices, |it| &it.path)?;
        claims.resources(&given.resources, &mut merged.resources)?;
        claims.text(Field::CgroupsPath, &given.cgroups_path, &mut merged.cgroups_path)?;
        claims.value(Field::OomScoreAdj, &given.oom_score_adj, &mut merged.oom_score_adj)?;
        claims.value(Field::IoPriority, &given.io_priority, &mut merged.io_priority)?;
        claims.value(Field::SeccompPolicy, &given.seccomp_policy, &mut merged.seccomp_policy)?;
        claims.list(Field::Namespace, &given.namespaces, &mut merged.namespaces, |it| &it.kind)?;
        claims.map(Field::Sysctl, &given.sysctl, &mut merged.sysctl)?;
        claims.value(Field::LinuxSched, &given.scheduler, &mut merged.scheduler)?;
        claims.value(Field::MemoryPolicy, &given.memory_policy, &mut merged.memory_policy)?;
        merged.net_devices.extend(given.net_devices);
        merged.rdt.extend(given.rdt);
        Ok(())
    }

    /// Adds a plugin's updates and evictions.
    pub fn update(&mut self, plugin: &str, given: nri::Updates) -> io::Result<()> {
        self.evictions.extend(given.evict);
        for Update { container_id, linux, ignore_failure } in given.update {
            let known = self.updates.iter().position(|update| update.container_id == container_id);
            let place = known.unwrap_or(self.updates.len());
            if known.is_none() {
                self.updates.push(Update { container_id: container_id.clone(), ignore_failure, ..Update::default() });
            }
            let merged = &mut self.updates[place];
            merged.ignore_failure &= ignore_failure;
            let mut resources = merged.linux.resources.clone();
            let mut claims = Claims { owners: self.owners.containers.entry(container_id).or_default(), plugin };
            match claims.resources(&linux.resources, &mut resources) {
                Ok(()) => merged.linux.resources = resources,
                Err(_) if ignore_failure => {}
                Err(conflict) => return Err(conflict),
            }
        }
        Ok(())
    }

    /// The `original` container as the next plugin is to see it.
    pub fn adjusted(&self, original: &Container) -> io::Result<Container> {
        let mut container = original.clone();
        let mut edits = self.adjustment.clone();
        Self::edit_map(&mut container.annotations, &edits.annotations);
        edit_list(&mut container.mounts, &edits.mounts, |it| &it.destination);
        let variable = |it: &nri::KeyValue| format!("{}={}", it.key, String::from_utf8_lossy(&it.value));
        let env: Vec<_> = edits.env.iter().map(variable).collect();
        edit_list(&mut container.env, &env, |entry| entry.split('=').next().unwrap_or_default());
        container.rlimits.extend(edits.rlimits);
        container.cdi_devices.extend(edits.cdi_devices);
        if !edits.args.is_empty() {
            container.args = edits.args;
        }
        for ((_, own), (_, added)) in container.hooks.stages().into_iter().zip(edits.hooks.stages()) {
            own.append(added);
        }

        let linux = &mut container.linux;
        let edits = edits.linux;
        edit_list(&mut linux.devices, &edits.devices, |it| &it.path);
        edit_list(&mut linux.namespaces, &edits.namespaces, |it| &it.kind);
        Self::edit_map(&mut linux.sysctl, &edits.sysctl);
        Self::overlay(&mut linux.resources, &edits.resources)?;
        if !edits.cgroups_path.is_empty() {
            linux.cgroups_path = edits.cgroups_path;
        }
        linux.oom_score_adj = edits.oom_score_adj.or(linux.oom_score_adj);
        linux.io_priority = edits.io_priority;
        linux.scheduler = edits.scheduler;
        Ok(container)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn env(keys: &[String], value: &str) -> Adjustment {
        let env = keys.iter().map(|key| nri::KeyValue { key: key.clone(), value: value.into() }).collect();
        Adjustment { env, ..Adjustment::default() }
    }

    #[test]
    fn a_variable_is_taken_from_another_plugin_only_by_removing_it() {
        let mut random = fastrand::Rng::with_seed(1);
        'series: for _ in 0..2000 {
            let original = Container { env: vec!["A=own".into(), "B=own".into()], ..Container::default() };
            let mut expected = BTreeMap::from([("A", "own"), ("B", "own")]);
            let mut claimed = Vec::new();
            let mut changes = Changes::default();
            for plugin in ["1", "2", "3"] {
                let [sets, removes] =
                    [(); 2].map(|()| Vec::from_iter(["A", "B", "C"].into_iter().filter(|_| random.u8(..3) == 0)));
                let keys = sets.iter().map(|key| key.to_string()).chain(removes.iter().map(|key| format!("-{key}")));
                let conflict = sets.iter().any(|key| claimed.contains(key) && !removes.contains(key));
                assert_eq!(changes.adjust(plugin, "id", env(&Vec::from_iter(keys), plugin)).is_err(), conflict);
                if conflict {
                    continue 'series;
                }
                expected.retain(|key, _| !removes.contains(key));
                expected.extend(sets.iter().map(|key| (*key, plugin)));
                claimed.extend(sets);
                let mut found = changes.adjusted(&original).unwrap().env;
                found.sort();
                assert_eq!(found, Vec::from_iter(expected.iter().map(|(key, value)| format!("{key}={value}"))));
            }
        }
    }

    #[test]
    fn updates_of_one_container_are_joined_unless_they_conflict() {
        let update = |shares, quota, ignore_failure| {
            let resources = Resources { cpu: nri::Cpu { shares, quota, ..Default::default() }, ..Default::default() };
            let update = Update { container_id: "id".into(), linux: nri::LinuxUpdate { resources }, ignore_failure };
            nri::Updates { update: vec![update], evict: Vec::new() }
        };
        let mut changes = Changes::default();
        changes.update("10-a", update(Some(2), None, false)).unwrap();
        changes.update("20-b", update(None, Some(0), true)).unwrap();
        changes.update("30-c", update(Some(3), None, true)).unwrap();
        assert_eq!(changes.updates, update(Some(2), Some(0), false).update);
        let conflict = changes.update("40-d", update(Some(4), None, false)).unwrap_err();
        assert_eq!(conflict.to_string(), r#"plugins "40-d" and "10-a" both tried to set CPUShares"#);
    }
}
