//! The user's `git`, so that their credentials and proxies apply.

use std::path::Path;
use std::time::Duration;

use octo_core::{Environment, Error, Result};

use crate::process;

pub(crate) struct Git<'a> {
    pub environment: &'a Environment,
    pub repo: &'a str,
}

impl Git<'_> {
    /// Commits and the refs that match `patterns`.
    pub async fn refs(&self, patterns: &[&str]) -> Result<Vec<(String, String)>> {
        let listed = self.run(Path::new("."), &[&["ls-remote", "--", self.repo], patterns].concat(), 120).await?;
        let pairs = listed.lines().filter_map(|line| line.split_once('\t')).filter(|(commit, _)| is_commit(commit));
        Ok(pairs.map(|(commit, name)| (commit.to_owned(), name.to_owned())).collect())
    }

    /// The commit that a tag, a branch or a full commit id stands for.
    pub async fn resolve(&self, reference: &str) -> Result<String> {
        let tag = format!("refs/tags/{reference}");
        let names =
            [&format!("{tag}^{{}}"), &tag, &format!("refs/heads/{reference}"), &format!("{reference}^{{}}"), reference];
        let found = self.refs(&names).await?;
        let commit = names.iter().find_map(|wanted| found.iter().find(|(_, name)| name == wanted));
        commit.map(|(commit, _)| commit.clone()).ok_or_else(|| {
            Error::not_found(format!("{} has no branch or tag `{reference}`", self.shown()))
                .with_hint("`ref` is a branch, a tag or a commit's full id")
        })
    }

    /// Fills the empty folder `dir` with a commit's files.
    pub async fn check_out(&self, commit: &str, dir: &Path) -> Result<()> {
        // The new repository must use the hash of the one that it fetches from, which the id's length tells. A
        // variable, unlike the flag, is no error to a git that knows only SHA-1.
        let mut environment = self.environment.clone();
        environment.set("GIT_DEFAULT_HASH", if commit.len() == 64 { "sha256" } else { "sha1" });
        Git { environment: &environment, repo: self.repo }.run(dir, &["init", "--quiet"], 60).await?;
        self.run(dir, &["remote", "add", "--", "origin", self.repo], 60).await?;
        // Some servers give out neither single commits nor shallow history.
        if self.run(dir, &["fetch", "--quiet", "--depth=1", "origin", commit], 1800).await.is_err() {
            self.run(dir, &["fetch", "--quiet", "--tags", "origin"], 1800).await?;
        }
        self.run(dir, &["checkout", "--quiet", "--detach", commit], 600).await?;
        if dir.join(".gitmodules").exists() {
            self.run(dir, &["submodule", "--quiet", "update", "--init", "--recursive"], 1800).await?;
        }
        Ok(())
    }

    fn shown(&self) -> String {
        crate::remote::http::parse(self.repo)
            .map_or_else(|_| self.repo.to_owned(), |url| crate::remote::http::shown(&url))
    }

    async fn run(&self, dir: &Path, args: &[&str], seconds: u64) -> Result<String> {
        let git = self.environment.find_program("git", dir);
        let git = git.ok_or_else(|| Error::failed("git is not on PATH").with_hint("install git"))?;
        let mut command = process::command(&git, self.environment, dir);
        // A hook's variables would point git at the user's own repository.
        for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"] {
            command.env_remove(name);
        }
        command.env("GIT_TERMINAL_PROMPT", "0").args(["-c", "protocol.ext.allow=never"]).args(args);
        let failed = format!("git {} failed for {}", args[0], self.shown());
        let output = process::run(&mut command, &[], Duration::from_secs(seconds)).await;
        match output.map_err(|error| error.context(&failed))? {
            output if output.status == 0 => Ok(output.stdout),
            output => Err(Error::unavailable(failed).with_details(process::last_lines(&output.stderr))),
        }
    }
}

pub(crate) fn is_commit(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}
