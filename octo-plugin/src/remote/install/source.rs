//! Builds programs. `builds/KEY` remembers the checksum of what a commit or a folder gave.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use octo_core::model::SourceBuild;
use octo_core::plugin::Installed;
use octo_core::{Error, ErrorKind, Result, files, text};
use sha2::{Digest, Sha256};

use super::Installer;
use crate::process;
use crate::remote::blocking;
use crate::remote::fetch::{Blob, checksum};
use crate::remote::git::{Git, is_commit};

/// For each of the `buildCmds`.
const BUILD_TIMEOUT: Duration = Duration::from_secs(2 * 3600);

impl Installer<'_> {
    pub(super) async fn source(&self, source: &SourceBuild) -> Result<Option<Installed>> {
        match (&source.path, &source.repo) {
            (Some(path), _) if path.is_dir() => self.build_folder(source, path).await,
            (_, Some(repo)) => self.build_commit(source, &Git { environment: &self.remote.environment, repo }).await,
            (Some(path), None) => Err(Error::config(format!("its source {} is not a folder", path.display()))),
            (None, None) => Err(Error::config("its source needs a `repo` or a `path`")),
        }
    }

    async fn build_folder(&self, source: &SourceBuild, dir: &Path) -> Result<Option<Installed>> {
        let found = self.built(source, &self.fingerprint(dir).await?).await;
        if found.is_some() || self.request.cached_only {
            return Ok(found);
        }
        let installed = self.build(source, dir).await?;
        // Taken again, because the build's own output lies in the folder.
        self.remember(source, &self.fingerprint(dir).await?, installed)
    }

    async fn build_commit(&self, source: &SourceBuild, git: &Git<'_>) -> Result<Option<Installed>> {
        let Some(commit) = self.commit(git, source.reference.as_deref().unwrap_or("HEAD")).await? else {
            return Ok(None);
        };
        let mut found = self.built(source, &commit).await;
        if found.is_none() && !self.request.cached_only {
            let checkout = self.draft_folder()?;
            git.check_out(&commit, checkout.path()).await?;
            found = self.remember(source, &commit, self.build(source, checkout.path()).await?)?;
        }
        if let Some(installed) = &mut found {
            installed.commit = Some(commit);
        }
        Ok(found)
    }

    /// The commit that `reference` stands for now, or last did if the repository can't be asked.
    async fn commit(&self, git: &Git<'_>, reference: &str) -> Result<Option<String>> {
        if is_commit(reference) {
            return Ok(Some(reference.to_lowercase()));
        }
        let record = self.remote.cache.join("refs").join(text::sha256(format!("{}\0{reference}", git.repo)));
        let last = std::fs::read_to_string(&record).ok().filter(|commit| is_commit(commit));
        match (git.resolve(reference).await, last) {
            (Ok(commit), _) if self.request.cached_only => Ok(Some(commit)),
            (Ok(commit), _) => files::replace(&record, commit.as_bytes(), false).map(|()| Some(commit)),
            (Err(offline), Some(last)) if offline.kind() == ErrorKind::Unavailable => {
                self.reporter.warn(offline.with_hint(format!("the commit from last time is used: {last}")));
                Ok(Some(last))
            }
            (Err(_), _) if self.request.cached_only => Ok(None),
            (Err(error), _) => Err(error),
        }
    }

    async fn build(&self, source: &SourceBuild, dir: &Path) -> Result<Option<Installed>> {
        for line in &source.build_cmds {
            self.reporter.note(format!("building {}: {line}", self.request.name));
            let mut shell = process::command("/bin/sh".as_ref(), &self.remote.environment, dir);
            let output = process::run(shell.arg("-ec").arg(format!("exec 1>&2\n{line}")), &[], BUILD_TIMEOUT).await;
            let output = output.map_err(|error| error.context(format!("`{line}`")))?;
            if output.status != 0 {
                return Err(Error::failed(format!("`{line}` exited with status {}", output.status))
                    .with_details(process::last_lines(&output.stderr)));
            }
        }
        let binary = source.binary.as_deref().unwrap_or(&self.request.name);
        if !dir.join(binary).is_file() {
            return Err(Error::failed(format!("the build made no file `{binary}`"))
                .with_hint("set `binary` to the program's path in the source's folder"));
        }
        self.copy(Blob::at(&dir.join(binary)).await?).await
    }

    fn build_record(&self, source: &SourceBuild, version: &str) -> PathBuf {
        let recipe = serde_json::json!([version, self.request.name, source.build_cmds, source.binary]);
        self.remote.cache.join("builds").join(text::sha256(recipe.to_string()))
    }

    async fn built(&self, source: &SourceBuild, version: &str) -> Option<Installed> {
        self.plain(&checksum(&std::fs::read_to_string(self.build_record(source, version)).ok()?).ok()?).await
    }

    fn remember(&self, source: &SourceBuild, version: &str, installed: Option<Installed>) -> Result<Option<Installed>> {
        if let Some(installed) = &installed {
            files::replace(&self.build_record(source, version), installed.sha256.as_bytes(), false)?;
        }
        Ok(installed)
    }

    /// Changes when a file in `dir` does, leaving out git's files and our own.
    async fn fingerprint(&self, dir: &Path) -> Result<String> {
        let (dir, state) = (dir.to_owned(), self.remote.cache.parent().map(Path::to_owned));
        blocking(move || {
            let mut hash = Sha256::new();
            let counts =
                |path: &Path| !path.ends_with(".git") && !path.ends_with("octo.lock") && Some(path) != state.as_deref();
            walk(&dir, &counts, &mut |path, file| {
                hash.update(path.as_os_str().as_encoded_bytes());
                hash.update(format!("\0{} {}.{}\n", file.len(), file.ctime(), file.ctime_nsec()));
            });
            Ok(hex::encode(hash.finalize()))
        })
        .await
    }
}

/// Visits everything under `dir` but folders, in the order of names, following no link.
pub(super) fn walk(dir: &Path, counts: &dyn Fn(&Path) -> bool, visit: &mut dyn FnMut(&Path, &Metadata)) {
    let mut paths: Vec<_> = dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths.iter().filter(|path| counts(path)) {
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => walk(path, counts, visit),
            Ok(found) => visit(path, &found),
            Err(_) => {}
        }
    }
}
