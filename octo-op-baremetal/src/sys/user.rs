//! Acting as another user for a moment.

use std::io;

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::account::Account;

/// Does `work` with no more rights than `account` has. Other threads keep theirs.
pub fn act_as<T>(account: Option<&Account>, work: impl FnOnce() -> T) -> io::Result<T> {
    let Some(account) = account.filter(|_| geteuid().is_root()) else { return Ok(work()) };
    let own_gid = getegid();
    let own_groups = getgroups()?;
    let switch = || {
        set_thread_groups(&Vec::from_iter(account.groups.iter().copied().map(Gid::from_raw)))?;
        set_thread_res_gid(None, Gid::from_raw(account.gid), None)?;
        set_thread_res_uid(None, Uid::from_raw(account.uid), None)
    };
    let done = switch().map(|()| work());
    set_thread_res_uid(None, Uid::ROOT, None)?;
    set_thread_res_gid(None, own_gid, None)?;
    set_thread_groups(&own_groups)?;
    Ok(done?)
}
