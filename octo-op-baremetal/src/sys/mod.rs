//! Every call that only Linux has. The rest of the crate needs no more than POSIX.

pub mod acl;
pub mod cgroup;
pub mod fd;
pub mod mount;
pub mod poll;
pub mod process;
pub mod supervisor;
pub mod user;

/// Leads to this program, also once its file has been replaced, moved or deleted.
pub const OWN_PROGRAM: &str = "/proc/self/exe";
