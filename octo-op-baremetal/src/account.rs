//! What a service's `user` means on this host.

use std::ffi::CString;
use std::path::PathBuf;

use nix::unistd::{Gid, Group, Uid, User, getegid, geteuid, getgrouplist};
use octo_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// The ids that a process runs with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// The name and home folder, if the host knows the user.
    pub login: Option<(String, PathBuf)>,
}

impl Account {
    /// Looks up `USER[:GROUP]`, each a name or a number. `None` means that nothing needs to change.
    pub fn resolve(text: Option<&str>) -> Result<Option<Self>> {
        let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(None) };
        let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
        let (uid, known) = match id(user) {
            Some(uid) => (uid, User::from_uid(Uid::from_raw(uid)).ok().flatten()),
            None => {
                let known = User::from_name(user).ok().flatten().ok_or_else(|| unknown("user", user))?;
                (known.uid.as_raw(), Some(known))
            }
        };
        // Unlike in a container, a user that the host doesn't know must not get root's group.
        let gid = group.map(group_id).transpose()?.or(known.as_ref().map(|known| known.gid.as_raw())).unwrap_or(uid);
        if !geteuid().is_root() {
            if uid == geteuid().as_raw() && (group.is_none() || gid == getegid().as_raw()) {
                return Ok(None);
            }
            return Err(Error::config(format!("only root can run a process as `{text}`"))
                .with_hint("run as root, or move `user` under `octocompose.operators.docker-compose`"));
        }
        let name = known.as_ref().filter(|_| group.is_none()).and_then(|known| CString::new(&*known.name).ok());
        let listed = name.and_then(|name| getgrouplist(&name, Gid::from_raw(gid)).ok());
        let groups = listed.map_or_else(|| vec![gid], |groups| groups.into_iter().map(Gid::as_raw).collect());
        Ok(Some(Self { uid, gid, groups, login: known.map(|known| (known.name, known.dir)) }))
    }
}

/// The highest number means "unchanged" to the kernel, so it is no id.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

fn group_id(group: &str) -> Result<u32> {
    let by_name = || Some(Group::from_name(group).ok()??.gid.as_raw());
    id(group).or_else(by_name).ok_or_else(|| unknown("group", group))
}

fn unknown(kind: &str, name: &str) -> Error {
    Error::config(format!("this host has no {kind} `{name}`")).with_hint(format!("create the {kind}, or give a number"))
}
