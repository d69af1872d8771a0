//! Creating a process, and having it become a program.

use std::cell::Cell;
use std::ffi::{CString, c_char};
use std::io;

use nix::libc;
use nix::sched::{CloneFlags, clone};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::Pid;

thread_local! {
    /// Far more than a child needs until its `exec`. Only what it touches takes memory.
    static STACK: Cell<Vec<u8>> = Cell::new(vec![0; 4 << 20]);
}

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

/// C's list of strings.
struct Strings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl Strings {
    fn new<T: Into<Vec<u8>>>(texts: impl Iterator<Item = T>) -> io::Result<Self> {
        let owners = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers = owners.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { pointers, _owners: owners })
    }
}

/// A command that is ready to be executed with no allocation.
pub struct Exec {
    file: CString,
    argv: Strings,
    variables: Strings,
}

impl Exec {
    pub fn new<'a>(
        file: &str,
        argv: impl Iterator<Item = &'a str>,
        variables: impl Iterator<Item = (&'a String, &'a String)>,
    ) -> io::Result<Self> {
        let variables = Strings::new(variables.map(|(name, value)| format!("{name}={value}")))?;
        Ok(Self { file: CString::new(file)?, argv: Strings::new(argv)?, variables })
    }

    /// Becomes the program, which is looked for on its own PATH, or gives the reason why not.
    ///
    /// # Safety
    /// The process has one thread.
    pub unsafe fn run(&self) -> io::Error {
        // SAFETY: no other thread reads `environ`, and the lists end in a null pointer.
        unsafe {
            // Rust's runtime ignores it, and the program would inherit that.
            let _ = signal(Signal::SIGPIPE, SigHandler::SigDfl);
            let own = environ;
            environ = self.variables.pointers.as_ptr();
            libc::execvp(self.file.as_ptr(), self.argv.pointers.as_ptr());
            environ = own;
        }
        io::Error::last_os_error()
    }
}

/// Runs `child` in a new process that borrows this one's memory, and returns once that has run an [`Exec`] or ended
/// with the status that `child` gives. It saves the page faults of a `fork`, which take longer than the `exec`.
///
/// # Safety
/// The process has one thread. `child` keeps its user, and holds no allocation of its own when it runs the [`Exec`].
pub unsafe fn vfork(child: impl FnOnce() -> i32) -> nix::Result<Pid> {
    let mut stack = STACK.take();
    let mut child = Some(child);
    let run = Box::new(|| child.take().map_or(1, |child| child()) as isize);
    // SAFETY: this process waits until the child has left its memory, and then takes `environ` back.
    unsafe {
        let own = environ;
        let pid = clone(run, &mut stack, CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK, Some(libc::SIGCHLD));
        environ = own;
        STACK.set(stack);
        pid
    }
}
