//! What git knows of a stack's folder. Without git, or outside a repository, that is nothing.

mod ignore;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub(crate) use self::ignore::Ignored;
use crate::Environment;

/// A checkout of a repository, read from its files.
pub(crate) struct Checkout {
    /// Its top folder, with links followed.
    pub top: PathBuf,
    /// The folder that all of the repository's worktrees share.
    common: PathBuf,
    pub id: CheckoutId,
    /// `git worktree add` has made it.
    pub is_linked: bool,
}

/// What stays the same when a worktree is moved, and differs for a later one of its name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CheckoutId {
    git_dir: PathBuf,
    /// When a linked worktree was added.
    added: Option<SystemTime>,
}

impl PartialEq for CheckoutId {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl CheckoutId {
    fn of(git_dir: PathBuf) -> Self {
        Self { added: git_dir.join("commondir").metadata().and_then(|found| found.modified()).ok(), git_dir }
    }

    /// A linked worktree's outlasts a move of the repository.
    pub fn key(&self) -> (&Path, Option<SystemTime>) {
        let name = self.git_dir.file_name().filter(|_| self.added.is_some());
        (name.map_or(&self.git_dir, Path::new), self.added)
    }

    /// Where git last saw a linked worktree.
    pub fn top(&self) -> Option<PathBuf> {
        let pointer = std::fs::read_to_string(self.git_dir.join("gitdir")).ok()?;
        Some(crate::files::real_path(self.git_dir.join(pointer.trim_end()).parent()?))
    }

    /// The folder that all of the repository's worktrees share.
    fn repository(&self) -> &Path {
        self.git_dir.ancestors().nth(2).filter(|_| self.added.is_some()).unwrap_or(&self.git_dir)
    }

    /// Whether both are checkouts of one repository, wherever that was when `other` was noted.
    pub fn has_repository_of(&self, other: &Self) -> bool {
        let listed = other.git_dir.file_name().map(|name| Self::of(self.repository().join("worktrees").join(name)));
        self.repository() == other.repository() || listed.as_ref() == Some(other)
    }

    /// Whether it was a linked worktree, which its repository no longer has.
    pub fn is_removed(&self) -> bool {
        let is_listed = !matches!(self.git_dir.try_exists(), Ok(false)) && *self == Self::of(self.git_dir.clone());
        self.added.is_some() && self.repository().is_dir() && !is_listed
    }

    /// As `git worktree prune` judges it: a locked one may be on a disk that is away.
    pub fn exists(&self) -> bool {
        let is_kept = self.git_dir.join("locked").exists() || self.top().is_none_or(|top| top.exists());
        self.git_dir.exists() && *self == Self::of(self.git_dir.clone()) && is_kept
    }
}

impl Checkout {
    pub fn around(path: &Path) -> Option<Self> {
        let top = crate::files::real_path(path).ancestors().find(|folder| folder.join(".git").exists())?.to_owned();
        let line_of = |file: PathBuf| std::fs::read_to_string(file).ok().map(|text| text.trim_end().to_owned());
        let pointer = line_of(top.join(".git")).and_then(|line| Some(top.join(line.strip_prefix("gitdir: ")?)));
        let own = pointer.unwrap_or_else(|| top.join(".git"));
        // A submodule has such a pointer too, but shares nothing.
        let shared = line_of(own.join("commondir")).map(|way| crate::files::real_path(&own.join(way)));
        let id = CheckoutId::of(crate::files::real_path(&own));
        Some(Self { top, id, is_linked: shared.is_some(), common: shared.unwrap_or(own) })
    }

    /// The folder of the repository's first checkout, or for a bare one its own without `.git`.
    pub fn main_folder(&self) -> PathBuf {
        let is_hidden = self.common.file_name().is_some_and(|name| name.as_bytes().starts_with(b"."));
        self.common.parent().filter(|_| is_hidden).map_or_else(|| self.common.with_extension(""), Path::to_owned)
    }
}

async fn output(environment: &Environment, dir: &Path, args: &[&str]) -> Option<Vec<u8>> {
    // Outside a repository this spares each change a process.
    if Checkout::around(dir).is_none() && environment.get("GIT_DIR").is_none() {
        return None;
    }
    let mut git = tokio::process::Command::new(environment.find_program("git", Path::new("/"))?);
    git.args(["--no-optional-locks"]).args(args).current_dir(dir).env_clear().envs(environment.iter());
    let output = git.stdin(Stdio::null()).kill_on_drop(true).output().await.ok()?;
    output.status.success().then_some(output.stdout)
}

/// The commit that is checked out, with `-dirty` if a tracked file differs from it.
pub(crate) async fn commit(environment: &Environment, dir: &Path) -> Option<String> {
    let args = ["describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"];
    Some(String::from_utf8(output(environment, dir, &args).await?).ok()?.trim().to_owned())
}

/// The files in `dir` that git tracks, by their paths from there.
pub(crate) async fn tracked(environment: &Environment, dir: &Path) -> BTreeSet<PathBuf> {
    let listed = output(environment, dir, &["ls-files", "-z", "--recurse-submodules"]).await.unwrap_or_default();
    paths_in(&listed)
}

fn paths_in(listed: &[u8]) -> BTreeSet<PathBuf> {
    let paths = listed.split(|byte| *byte == 0).filter(|path| !path.is_empty());
    paths.map(|path| OsStr::from_bytes(path).into()).collect()
}

/// Whether git tracks `file`.
pub(crate) async fn tracks(environment: &Environment, file: &Path) -> bool {
    let Some((dir, name)) = file.parent().zip(file.file_name().and_then(OsStr::to_str)) else { return false };
    output(environment, dir, &["--literal-pathspecs", "ls-files", "--error-unmatch", "--", name]).await.is_some()
}

/// Whether `dir` is in a repository that ignores every file in it that it doesn't track.
pub(crate) async fn ignores_all(environment: &Environment, dir: &Path) -> bool {
    // From above, since the folder of a database is closed to others.
    let Some((above, name)) = dir.parent().zip(dir.file_name().and_then(OsStr::to_str)) else { return false };
    let args = ["--literal-pathspecs", "ls-files", "--others", "--exclude-standard", "--", name];
    let is_closed = dir.read_dir().is_err();
    output(environment, above, &["check-ignore", "--quiet", "--", name]).await.is_some()
        || (!is_closed && output(environment, above, &args).await.is_some_and(|listed| listed.is_empty()))
}

/// Whether git tracks the very bytes of each of `files` in `dir`. It doesn't have those that a filter has decrypted.
pub(crate) async fn has_verbatim(environment: &Environment, dir: &Path, files: &[PathBuf]) -> Vec<bool> {
    let staged =
        output(environment, dir, &["ls-files", "-z", "--stage", "--recurse-submodules"]).await.unwrap_or_default();
    let staged = String::from_utf8_lossy(&staged);
    let ids = BTreeSet::from_iter(staged.split('\0').filter_map(|entry| entry.split(' ').nth(1)));
    let paths = files.iter().map(|file| file.to_str().unwrap_or_default());
    let args = Vec::from_iter(["hash-object", "--no-filters", "--"].into_iter().chain(paths));
    let own = output(environment, dir, &args).await.unwrap_or_default();
    let own = String::from_utf8_lossy(&own);
    let mut own = own.lines();
    files.iter().map(|_| own.next().is_some_and(|id| ids.contains(id))).collect()
}
