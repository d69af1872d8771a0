//! What a process needs to supervise others, and how such a process is found.

use std::ffi::{CStr, OsStr};
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::libc;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use octo_core::files::real_path;

use super::process::{Stat, pids};

/// The names that the two supervising processes give themselves.
pub const KEEPER: &CStr = c"octo-keeper";
pub const GUARDIAN: &CStr = c"octo-guardian";

/// Takes one of those names, and from now on inherits the descendants that lose their parent.
pub fn take_role(name: &CStr) {
    let _ = prctl::set_child_subreaper(true);
    let _ = prctl::set_name(name);
}

fn is_supervisor(pid: &i32) -> bool {
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    [KEEPER, GUARDIAN].iter().any(|own| own.to_bytes() == name.trim_end().as_bytes())
}

/// Whether the process works in `dir`, if that can be told.
fn works_in(pid: i32, dir: &Path) -> Option<bool> {
    let inode = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    inode(format!("/proc/{pid}/cwd").as_ref()).map(|own| Some(own) == inode(dir))
}

/// The keeper or the guardian of `dir`.
pub fn supervisor_of(dir: &Path) -> Option<i32> {
    pids().filter(is_supervisor).find(|pid| works_in(*pid, dir) == Some(true))
}

/// What a keeper still runs that was started in `dir`, and whose folder has since been deleted or moved.
pub fn children_of_lost_keeper(dir: &Path) -> Vec<i32> {
    let wanted = real_path(dir);
    let was_started_there = |pid: &i32| {
        let words = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        // The launcher gives its flag, and then the folder.
        let given = words.split(|byte| *byte == 0).nth(2);
        given.is_some_and(|given| real_path(OsStr::from_bytes(given).as_ref()) == wanted)
    };
    let lost = pids().filter(is_supervisor).filter(was_started_there).filter(|pid| works_in(*pid, dir) == Some(false));
    let supervisors = Vec::from_iter(lost);
    if supervisors.is_empty() {
        return vec![];
    }
    let is_child = |pid: &i32| Stat::of(*pid).is_some_and(|stat| supervisors.contains(&stat.parent));
    pids().filter(|pid| !supervisors.contains(pid)).filter(is_child).collect()
}

/// Drops what a new supervisor inherited and mustn't keep or pass on: descriptors, ignored signals and a mark.
pub fn forget_caller() {
    let names = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.file_name());
    let open: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|fd| *fd > 2) {
        // SAFETY: this runs at the top of `main`, where nothing owns a descriptor, and never returns there.
        unsafe { libc::close(fd) };
    }
    // Not through libc, which refuses to reset the two signals that its `posix_spawn` leaves ignored.
    let (default_action, set_size) = ([0_u64; 4], size_of::<u64>());
    for signal in (1..=libc::SIGRTMAX()).filter(|signal| *signal != libc::SIGPIPE) {
        // SAFETY: all zeros is the default action in the kernel's layout, and no old action is asked for.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &raw const default_action, 0_usize, set_size) };
    }
    // SAFETY: this installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let _ = SigSet::empty().thread_set_mask();
    let _ = getrlimit(Resource::RLIMIT_LOCKS).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_LOCKS, hard, hard));
}

/// Becomes readable when a child of this process ends.
pub struct Children(SignalFd);

impl Children {
    pub fn new() -> nix::Result<Self> {
        let mask = SigSet::from(Signal::SIGCHLD);
        mask.thread_block()?;
        SignalFd::with_flags(&mask, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC).map(Self)
    }

    pub fn acknowledge(&self) {
        let _ = self.0.read_signal();
    }

    /// A child that has ended, and its status. It is given again until it is [reaped](reap), so that the status
    /// isn't lost if we die before recording it.
    pub fn ended(&self) -> Option<(i32, i32)> {
        // SAFETY: all zeroes is a valid `siginfo_t`; `waitid` only writes to it, and fills the fields read here.
        let (pid, code, status) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_ALL, 0, &raw mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
            (info.si_pid(), info.si_code, info.si_status())
        };
        (pid > 0).then_some((pid, if code == libc::CLD_EXITED { status } else { 128 + status }))
    }
}

impl AsFd for Children {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn reap(pid: i32) {
    let _ = waitpid(Pid::from_raw(pid), Some(WaitPidFlag::WNOHANG));
}
