//! Starting a process from the keeper. The keeper has one thread, so a forked child may do anything before `exec`.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;

use nix::libc;
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, ForkResult, Gid, Uid};
use octo_core::{Environment, Error, Result};

use crate::program::{LIMITS, Program};
use crate::sys::cgroup::Groups;
use crate::sys::process::{Mark, wear_tag};
use crate::sys::{OWN_PROGRAM, fd};

/// The status of a process that never became its program, as in a shell.
pub const NOT_EXECUTED: i32 = 127;

/// What a process starts with, besides its program.
pub struct Setup<'a> {
    /// Its input, if it has any.
    pub stdin: Option<BorrowedFd<'a>>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
    pub mark: Mark,
    pub open_files: (u64, u64),
}

/// A forked child that may not have become its program yet.
pub struct Child {
    pub pid: i32,
    complaint: File,
}

impl Child {
    /// Waits until the program is executed, or gives the reason why it wasn't.
    pub fn executed(mut self) -> Result<()> {
        let mut complaint = vec![];
        let _ = self.complaint.read_to_end(&mut complaint);
        if complaint.is_empty() {
            Ok(())
        } else {
            Err(serde_json::from_slice(&complaint).unwrap_or_else(Error::failed))
        }
    }
}

/// Forks a child in a session of its own, which calls `announce` and then becomes `program`.
pub fn spawn(program: &Program, setup: &Setup, announce: impl FnOnce()) -> Result<Child> {
    let failed = |cause| Error::failed(format!("can't create a process: {}", io::Error::from(cause)));
    let (complaint, sink) = fd::pipe().map_err(failed)?;
    // SAFETY: the process has one thread.
    match unsafe { unistd::fork() }.map_err(failed)? {
        ForkResult::Parent { child } => Ok(Child { pid: child.as_raw(), complaint: complaint.into() }),
        ForkResult::Child => {
            let _ = unistd::setsid();
            announce();
            let Err(reason) = enter(program.clone(), setup);
            let _ = File::from(sink).write_all(&serde_json::to_vec(&reason.without_process()).unwrap_or_default());
            // SAFETY: it ends the child without running any of the keeper's clean-up.
            unsafe { libc::_exit(NOT_EXECUTED) }
        }
    }
}

fn enter(mut program: Program, setup: &Setup) -> Result<Infallible> {
    let _ = SigSet::empty().thread_set_mask();
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    connect(&program, setup).map_err(cant("connect the output".into()))?;

    setup.mark.wear();
    program.tag.into_iter().for_each(wear_tag);
    // Before its limits apply, which copying must not count against.
    if let Some(view) = program.view.take() {
        view.enter(&mut program)?;
    }
    if let Some((name, limits)) = &program.cgroup {
        Groups::own().enter(name, limits)?;
    }
    let _ = setrlimit(Resource::RLIMIT_NOFILE, setup.open_files.0, setup.open_files.1);
    for (key, resource) in LIMITS {
        let Some((soft, hard)) = program.limits.get(key) else { continue };
        let amount = |limit: &i64| (*limit).try_into().unwrap_or(RLIM_INFINITY);
        let set =
            setrlimit(resource, amount(soft), amount(hard)).map_err(cant(format!("set the limit `{key}` to {hard}")));
        set.map_err(|error| error.with_hint("lower it, or raise the hard limit of whoever starts the stack"))?;
    }
    execute(&program)
}

/// Becomes the program's user, and then the program.
pub fn execute(program: &Program) -> Result<Infallible> {
    let (name, args) = program.argv.split_first().ok_or_else(|| Error::failed("there is no command to run"))?;
    if let Some(account) = &program.account {
        let groups: Vec<_> = account.groups.iter().copied().map(Gid::from_raw).collect();
        let switch = unistd::setgroups(&groups).and_then(|()| unistd::setgid(account.gid.into()));
        let switch = switch.and_then(|()| unistd::setuid(account.uid.into()));
        switch.map_err(cant(format!("become user {}", account.uid)))?;
    }
    let entered = unistd::chdir(&program.dir).map_err(cant(format!("enter {}", program.dir.display())));
    entered.map_err(|error| error.with_hint("the working folder must exist on this host, and be open to the user"))?;
    let file = if program.is_launcher && !std::path::Path::new(name).exists() { OWN_PROGRAM } else { name };
    let cause = std::process::Command::new(file)
        .arg0(program.called.as_ref().unwrap_or(name))
        .args(args)
        .env_clear()
        .envs(&program.env)
        .exec();
    // The search also ends in this error when it has only passed a closed folder, such as one in root's home.
    if cause.kind() == io::ErrorKind::PermissionDenied && !name.contains('/') && !is_on_path(name, program) {
        return Err(Error::failed(format!("can't run {name}: it is in no folder of PATH that its user can enter"))
            .with_hint("check the name, or install it where that user can reach it"));
    }
    match interpreter(name, program).filter(|_| cause.kind() == io::ErrorKind::NotFound) {
        Some(path) => Err(Error::failed(format!("can't run {name}: there is no {path:?}, which its first line names"))
            .with_hint(if path.ends_with('\r') { "save it with Unix line ends" } else { "install that interpreter" })),
        None => Err(cant(format!("run {name}"))(cause)),
    }
}

fn cant<E: Into<io::Error>>(what: String) -> impl FnOnce(E) -> Error {
    move |cause| {
        let cause = cause.into().to_string();
        Error::failed(format!("can't {what}: {}", cause.split(" (os error").next().unwrap_or_default()))
    }
}

fn is_on_path(name: &str, program: &Program) -> bool {
    program.env.get("PATH").into_iter().flat_map(std::env::split_paths).any(|folder| folder.join(name).exists())
}

/// The program that the script `name` begins with. When that is missing, the kernel says that the script is.
fn interpreter(name: &str, program: &Program) -> Option<String> {
    let path = Environment::from_iter(program.env.clone()).find_program(name, &program.dir)?;
    let mut head = vec![];
    File::open(path).ok()?.take(256).read_to_end(&mut head).ok()?;
    let line = String::from_utf8_lossy(head.strip_prefix(b"#!")?);
    line.trim_start_matches([' ', '\t']).split([' ', '\t', '\n']).next().map(str::to_owned)
}

fn connect(program: &Program, setup: &Setup) -> nix::Result<()> {
    if let Some(stdin) = setup.stdin {
        unistd::dup2_stdin(stdin)?;
        if unistd::isatty(stdin) == Ok(true) {
            let _ = rustix::process::ioctl_tiocsctty(stdin);
        }
    }
    // Opening /dev/stdout checks who owns the pipe behind it.
    if let Some(account) = &program.account {
        for fd in [setup.stdout, setup.stderr].into_iter().chain(setup.stdin) {
            let _ = unistd::fchown(fd, Some(Uid::from_raw(account.uid)), None);
        }
    }
    unistd::dup2_stdout(setup.stdout).and_then(|()| unistd::dup2_stderr(setup.stderr))
}
