//! Mounts that only one process and its descendants see. The caller has one thread.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;

use nix::errno::Errno;
use nix::libc;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork, getegid, geteuid};

/// Whether [`isolate`] works here. It is tried in a child, as a failure half-way can't be undone.
pub fn can_isolate() -> bool {
    // SAFETY: the process has one thread.
    match unsafe { fork() } {
        // SAFETY: it ends the child without running any of the caller's clean-up.
        Ok(ForkResult::Child) => unsafe { libc::_exit(isolate().is_err().into()) },
        Ok(ForkResult::Parent { child }) => matches!(waitpid(child, None), Ok(WaitStatus::Exited(_, 0))),
        Err(_) => false,
    }
}

/// Keeps this process's later mounts to itself. An ordinary user needs a user namespace for that, and stays that user.
pub fn isolate() -> io::Result<()> {
    let uid = geteuid();
    let gid = getegid();
    let own_users = if uid.is_root() { 0 } else { libc::CLONE_NEWUSER };
    // SAFETY: it takes no pointer, and leaves the descriptors shared as they are.
    Errno::result(unsafe { libc::unshare(libc::CLONE_NEWNS | own_users) })?;
    if !uid.is_root() {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    mount("none".as_ref(), "/".as_ref(), libc::MS_SLAVE)
}

/// Shows `source` at `target`.
pub fn bind(source: &Path, target: &Path) -> io::Result<()> {
    mount(source, target, libc::MS_BIND)
}

fn mount(source: &Path, target: &Path, flags: libc::c_ulong) -> io::Result<()> {
    let source = CString::new(source.as_os_str().as_bytes())?;
    let target = CString::new(target.as_os_str().as_bytes())?;
    // SAFETY: both strings outlive the call, and these flags need no type or data.
    Errno::result(unsafe { libc::mount(source.as_ptr(), target.as_ptr(), null(), flags | libc::MS_REC, null()) })?;
    Ok(())
}
