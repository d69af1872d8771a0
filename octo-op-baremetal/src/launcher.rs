use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use nix::sys::resource::{Resource, getrlimit};
use octo_core::{Error, Result, files, text};

use crate::sys::OWN_PROGRAM;
use crate::systemd::wrapper;

/// The first argument of a process that is to be a supervisor. Its folder follows, then the soft limit on open
/// files that services get.
const FLAG: &str = "--octo-keeper";

/// The program that is started as the supervisor of a deployment.
#[derive(Clone, Debug)]
pub struct Launcher {
    program: PathBuf,
    shown_as: PathBuf,
    /// The soft limit on open files when this was made. A program may raise its own later, which would break the
    /// services that use `select`.
    open_files: u64,
}

impl Launcher {
    /// Uses this very program. Call it at the top of `main`, before any thread is started.
    ///
    /// In a process that was started as a supervisor it does that work, and never returns.
    #[must_use]
    pub fn hook() -> Self {
        let mut args = std::env::args_os();
        let shown_as = args.next().unwrap_or_default().into();
        if let Some((flag, path)) = args.next().zip(args.next()) {
            match flag.to_str() {
                Some(FLAG) => {
                    let open_files = args.next().and_then(|limit| limit.to_str()?.parse().ok());
                    crate::keeper::launch(Path::new(&path), open_files);
                }
                Some(wrapper::ENTER) => wrapper::enter(Path::new(&path), args),
                Some(wrapper::LEAVE) => wrapper::leave(Path::new(&path)),
                _ => {}
            }
        }
        Self { program: OWN_PROGRAM.into(), shown_as, open_files: open_files() }
    }

    /// Uses another program that calls [`Launcher::hook`], such as this crate's `octo-keeper`.
    pub fn helper(path: impl Into<PathBuf>) -> Self {
        let program = path.into();
        Self { shown_as: program.clone(), program, open_files: open_files() }
    }

    /// Whether `program` is its file.
    pub(crate) fn is(&self, program: &Path) -> bool {
        files::real_path(program) == files::real_path(&self.program)
    }

    /// Makes `copy` a copy of it, for whoever must still run it once it has been moved.
    pub(crate) fn copy_to(&self, copy: &Path) -> Result<()> {
        let version = |path: &Path| path.metadata().and_then(|found| Ok((found.len(), found.modified()?)));
        let failed = |cause| Error::io("copy the supervisor to", copy, &cause);
        let (length, time) = version(&self.program).map_err(failed)?;
        if version(copy).is_ok_and(|found| found == (length, time)) {
            return Ok(());
        }
        files::create_private_dir(copy.parent().unwrap_or(copy))?;
        let draft = copy.with_extension(text::random_id());
        let place = || {
            fs::copy(&self.program, &draft)?;
            fs::File::open(&draft)?.set_modified(time)?;
            fs::rename(&draft, copy)
        };
        let placed = place().map_err(failed);
        files::remove(&draft).and(placed)
    }

    /// Starts a supervisor in `dir`, unless one runs there.
    pub(crate) async fn launch(&self, dir: &Path) -> Result<()> {
        use tokio::io::AsyncReadExt;

        let failed = |cause: &dyn std::fmt::Display| {
            Error::unavailable(format!("can't start the supervisor {}: {cause}", self.shown_as.display()))
        };
        let mut command = tokio::process::Command::new(&self.program);
        command.arg0(&self.shown_as).arg(FLAG).arg(dir).arg(self.open_files.to_string()).env_clear();
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|cause| failed(&cause))?;
        let mut complaint = String::new();
        if let Some(mut stderr) = child.stderr.take() {
            let _ = stderr.read_to_string(&mut complaint).await;
        }
        // The status is lost where the caller is an init that reaps every child.
        match child.wait().await {
            _ if !complaint.is_empty() => Err(failed(&complaint.trim())),
            Ok(status) if !status.success() => Err(failed(&status)),
            _ => Ok(()),
        }
    }
}

fn open_files() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft)
}
