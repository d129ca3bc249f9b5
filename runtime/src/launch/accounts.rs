//! Who a container runs as, by the request and the image's /etc/passwd and /etc/group.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use coracle_proto::cri::{LinuxContainerSecurityContext, SupplementalGroupsPolicy};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use crate::error::{Context, invalid_request};
use crate::{locked, overlay};

const FILE_LIMIT: u64 = 4 << 20;
const CACHED_IMAGES: usize = 32;
const CACHED_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Accounts {
    passwd: String,
    group: String,
}

#[derive(Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// With the primary group first.
    pub groups: Vec<u32>,
}

/// The files of the images used last, since reading them takes a mount.
#[derive(Default)]
pub struct Cache(Mutex<VecDeque<(String, Arc<Accounts>)>>);

impl Cache {
    pub fn of(&self, image_id: &str, layers: &[PathBuf], stage: &Path) -> io::Result<Arc<Accounts>> {
        if let Some((_, accounts)) = locked(&self.0).iter().find(|(id, _)| id == image_id) {
            return Ok(accounts.clone());
        }
        let both = |root| Ok(Accounts { passwd: read(&root, "/etc/passwd")?, group: read(&root, "/etc/group")? });
        let accounts = Arc::new(overlay::inspect(stage, layers, both)?);
        let mut cached = locked(&self.0);
        if accounts.passwd.len() + accounts.group.len() <= CACHED_BYTES && cached.iter().all(|(id, _)| id != image_id) {
            cached.push_front((image_id.into(), accounts.clone()));
            cached.truncate(CACHED_IMAGES);
        }
        Ok(accounts)
    }
}

fn read(root: &OwnedFd, path: &str) -> io::Result<String> {
    let attempt = || {
        let file = match overlay::open_beneath(root, Path::new(path), OFlags::PATH) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(String::new()),
            file => file?,
        };
        let about = rustix::fs::fstat(&file)?;
        if FileType::from_raw_mode(about.st_mode) != FileType::RegularFile || about.st_size as u64 > FILE_LIMIT {
            return Err(io::Error::other("it is not a regular file of at most 4 MiB"));
        }
        let mut text = Vec::new();
        // A running container can swap the file meanwhile, so this must neither block nor read without end.
        let file = overlay::open_beneath(root, Path::new(path), OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        File::from(file).take(FILE_LIMIT).read_to_end(&mut text)?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    };
    attempt().context(|| format!("read the image's {path}"))
}

/// The kernel reads the highest id as "leave it as it is", which would mean root.
fn id(value: i64) -> io::Result<u32> {
    let valid = u32::try_from(value).ok().filter(|id| *id != u32::MAX);
    valid.ok_or_else(|| invalid_request(format!("{value} is not a valid user or group id")))
}

/// The lines that have a name and a valid id, with that id.
fn entries(text: &str) -> impl Iterator<Item = (u32, Vec<&str>)> {
    text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let fields: Vec<_> = line.trim().split(':').collect();
        Some((id(fields.get(2)?.parse().ok()?).ok()?, fields))
    })
}

fn lookup(text: &str, name: &str, kind: &str) -> io::Result<u32> {
    if let Ok(number) = name.parse() {
        return id(number);
    }
    let found = entries(text).find(|(_, fields)| fields[0] == name).map(|(id, _)| id);
    found.ok_or_else(|| invalid_request(format!("the image has no {kind} named {name:?}")))
}

/// The home of `uid` by the /etc/passwd of the calling process, which may be a volume's or have been changed.
pub fn home_in_container(uid: u32) -> String {
    let passwd = overlay::handle("/").and_then(|root| read(&root, "/etc/passwd")).unwrap_or_default();
    home(&passwd, uid).into()
}

fn home(passwd: &str, uid: u32) -> &str {
    let home = entries(passwd).find(|(id, _)| *id == uid).and_then(|(_, fields)| fields.get(5).copied());
    home.filter(|home| !home.is_empty() && !home.contains('\0')).unwrap_or("/")
}

impl Accounts {
    pub fn user(&self, asked: &LinuxContainerSecurityContext, image_user: &str) -> io::Result<User> {
        let wanted = match (&asked.run_as_username, &asked.run_as_user) {
            (name, _) if !name.is_empty() => name.clone(),
            (_, Some(uid)) => uid.value.to_string(),
            _ if asked.run_as_group.is_some() => {
                return Err(invalid_request("a group to run as is given without a user"));
            }
            _ => image_user.into(),
        };
        let (name, group) = wanted.split_once(':').unwrap_or((&wanted, ""));
        let uid = if name.is_empty() { 0 } else { lookup(&self.passwd, name, "user")? };
        let by_name = entries(&self.passwd).find(|(id, fields)| fields[0] == name && *id == uid);
        let entry = by_name.or_else(|| entries(&self.passwd).find(|(id, _)| *id == uid)).map(|(_, fields)| fields);
        let field = |index: usize| entry.as_ref().and_then(|fields| fields.get(index).copied());
        let gid = match &asked.run_as_group {
            Some(gid) => id(gid.value)?,
            None if !group.is_empty() => lookup(&self.group, group, "group")?,
            None => id(field(3).and_then(|gid| gid.parse().ok()).unwrap_or(0))?,
        };

        let mut groups = asked.supplemental_groups.iter().map(|gid| id(*gid)).collect::<io::Result<Vec<_>>>()?;
        if let Some(name) = field(0).filter(|_| asked.supplemental_groups_policy() == SupplementalGroupsPolicy::Merge) {
            let member = |fields: &[&str]| fields.get(3).is_some_and(|all| all.split(',').any(|member| member == name));
            groups.extend(entries(&self.group).filter(|(_, fields)| member(fields)).map(|(gid, _)| gid));
        }
        groups.sort_unstable();
        groups.dedup();
        groups.retain(|other| *other != gid);
        groups.insert(0, gid);
        Ok(User { uid, gid, groups })
    }
}

#[cfg(test)]
mod tests {
    use coracle_proto::cri::Int64Value;

    use super::*;

    fn user(asked: LinuxContainerSecurityContext, image_user: &str) -> io::Result<(u32, Vec<u32>, String)> {
        let passwd = "root:x:0:0::/root:/bin/sh\nbroken\napp:x:1000:1001::/home/app:/bin/sh\n".into();
        let accounts = Accounts { passwd, group: "staff:x:50:other,app\napp:x:1001:\n".into() };
        accounts.user(&asked, image_user).map(|user| (user.uid, user.groups, home(&accounts.passwd, user.uid).into()))
    }

    #[test]
    fn the_image_names_users_and_groups_in_every_form() {
        for (image_user, uid, groups, home) in [
            ("", 0, vec![0], "/root"),
            ("app", 1000, vec![1001, 50], "/home/app"),
            ("1000:staff", 1000, vec![50], "/home/app"),
            ("4242", 4242, vec![0], "/"),
            ("4242:7", 4242, vec![7], "/"),
        ] {
            assert_eq!(user(Default::default(), image_user).unwrap(), (uid, groups, home.into()), "{image_user}");
        }
        for image_user in ["ghost", "app:ghost", "4294967295", "4294967296", "-1"] {
            assert!(user(Default::default(), image_user).is_err(), "{image_user}");
        }
    }

    #[test]
    fn the_strict_policy_leaves_out_the_images_groups() {
        let asked = LinuxContainerSecurityContext {
            run_as_user: Some(Int64Value { value: 1000 }),
            supplemental_groups: vec![9],
            supplemental_groups_policy: SupplementalGroupsPolicy::Strict.into(),
            ..Default::default()
        };
        assert_eq!(user(asked, "root").unwrap().1, [1001, 9]);
    }
}
