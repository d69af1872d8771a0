//! Lets the program that embeds the engine be a front too.

use std::path::PathBuf;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use octo_core::operator::front::{FLAG, Program, Task};
use octo_core::{Error, Result};

use super::tasks;

/// Each client takes two descriptors, and the usual limit is 1,024.
const DESCRIPTORS: u64 = 1 << 20;
/// How many tasks run before the kernel is asked for events, if there is work left. A request takes about five.
const EVENT_INTERVAL: u32 = 512;

/// This very program, as one that can run in a front's container. Only one for Linux can. Call it at the top of
/// `main`, before any thread is started.
///
/// In a process that was started for one of a front's tasks it does that work, and never returns.
#[must_use]
pub fn hook() -> Option<Program> {
    let mut args = std::env::args_os().skip(1);
    if let Some((_, task)) = args.next().filter(|flag| flag == FLAG).zip(args.next()) {
        let task = serde_json::from_slice(task.as_encoded_bytes());
        let done = task.map_err(|cause| Error::usage(format!("this is no task of a front: {cause}"))).and_then(perform);
        std::process::exit(done.inspect_err(|error| eprintln!("{}", error.report(false))).map_or(1, |()| 0));
    }
    // This path still leads to it once an upgrade has replaced its file.
    cfg!(target_os = "linux").then(|| Program { path: "/proc/self/exe".into(), libraries: libraries() })
}

fn perform(task: Task) -> Result<()> {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(DESCRIPTORS).max(soft), hard);
    }
    keep_freed_memory();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .event_interval(EVENT_INTERVAL)
        .enable_all()
        .build()
        .map_err(Error::failed)?;
    let done = runtime.block_on(tasks::perform(task));
    // A thread that waits for input would never end.
    runtime.shutdown_background();
    done
}

/// glibc would hand each burst's buffers back to the kernel, and fault them in again for the next.
fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only sets a limit of the allocator, and no other thread runs yet.
    unsafe {
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// The shared libraries of this process, by the paths at which its loader has found them.
#[cfg(target_os = "linux")]
fn libraries() -> Vec<PathBuf> {
    use std::ffi::{CStr, OsStr, c_int, c_void};
    use std::os::unix::ffi::OsStrExt;

    use nix::libc::{dl_iterate_phdr, dl_phdr_info};

    unsafe extern "C" fn note(object: *mut dl_phdr_info, _size: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid object, whose name is a C string, and the vector that it was given below.
        let (name, paths) = unsafe { (CStr::from_ptr((*object).dlpi_name), &mut *paths.cast::<Vec<PathBuf>>()) };
        paths.push(OsStr::from_bytes(name.to_bytes()).into());
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `note` is only called before this returns, while `paths` lives.
    unsafe { dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    // The first is the program itself, and the kernel's own has no file.
    paths.into_iter().skip(1).filter(|path| path.is_absolute()).collect()
}

#[cfg(not(target_os = "linux"))]
fn libraries() -> Vec<PathBuf> {
    vec![]
}
