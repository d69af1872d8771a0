//! The rules of a `.dockerignore`.

use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use crate::model::Build;
use crate::{Error, Result, files};

/// Patterns for the paths in one folder.
#[derive(Default)]
pub struct Ignore(Vec<Rule>);

struct Rule {
    matcher: GlobMatcher,
    /// It began with `!`.
    keeps: bool,
    /// What comes before its first wildcard.
    literal: String,
}

impl Ignore {
    /// The files that may hold the rules of a build. The first that exists counts.
    pub fn files_of(build: &Build) -> Vec<PathBuf> {
        let context = Path::new(&build.context);
        let dockerfile = context.join(build.dockerfile.as_deref().unwrap_or("Dockerfile"));
        let own = build.dockerfile_inline.is_none().then(|| dockerfile.with_added_extension("dockerignore"));
        own.into_iter().chain([context.join(".dockerignore")]).collect()
    }

    /// The rules in the first of `files` that exists.
    pub fn read(files: &[PathBuf]) -> Result<Self> {
        for file in files {
            // Going on without rules that can't be read would give away what they hide.
            let unreadable = |cause| {
                Error::config(format!("can't read {}: {cause}", file.display()))
                    .with_hint("make it readable, or remove it")
            };
            if let Some(rules) = files::absent_is_none(std::fs::read(file)).map_err(unreadable)? {
                return Self::parse(&encoding_rs::UTF_8.decode(&rules).0)
                    .map_err(|error| error.context(file.display()));
            }
        }
        Ok(Self::default())
    }

    /// One pattern on each line.
    pub fn parse(text: &str) -> Result<Self> {
        let mut rules = vec![];
        for line in text.lines().filter(|line| !line.starts_with('#')).map(str::trim) {
            let (keeps, pattern) = line.strip_prefix('!').map_or((false, line), |rest| (true, rest.trim()));
            let mut parts = vec![];
            for part in pattern.split('/').filter(|part| !["", "."].contains(part)) {
                // Braces are ordinary letters to Docker, and its `**` crosses folders even in `**.log`.
                let part = part.replace('{', "\\{").replace('}', "\\}");
                match part.strip_prefix("**") {
                    _ if part == ".." => drop(parts.pop()),
                    Some(rest) if !rest.is_empty() => parts.push(format!("**/*{rest}")),
                    _ => parts.push(part),
                }
            }
            let pattern = parts.join("/");
            if !pattern.is_empty() {
                let glob = GlobBuilder::new(&pattern).literal_separator(true).backslash_escape(true).build();
                let glob =
                    glob.map_err(|cause| Error::config(format!("`{line}` is not a pattern: {}", cause.kind())))?;
                let literal = pattern.split(['*', '?', '[', '\\']).next().unwrap_or_default().to_owned();
                rules.push(Rule { matcher: glob.compile_matcher(), keeps, literal });
            }
        }
        Ok(Self(rules))
    }

    /// The last rule that matches the path, or a folder above it, decides.
    pub fn excludes(&self, path: &Path) -> bool {
        let lineage = || path.ancestors().filter(|path| !path.as_os_str().is_empty());
        let last = self.0.iter().rev().find(|rule| lineage().any(|path| rule.matcher.is_match(path)));
        last.is_some_and(|rule| !rule.keeps)
    }

    /// Whether something in an excluded folder might be kept all the same.
    pub fn may_keep_under(&self, folder: &Path) -> bool {
        self.reaches_under(folder, true)
    }

    /// Whether something in a folder that isn't excluded might be.
    pub(crate) fn may_exclude_under(&self, folder: &Path) -> bool {
        let is_deeper = |rule: &Rule| {
            let glob = rule.matcher.glob().glob();
            glob.contains("**") || glob.split('/').count() > folder.components().count()
        };
        self.0.iter().any(is_deeper) && self.reaches_under(folder, false)
    }

    fn reaches_under(&self, folder: &Path, keeps: bool) -> bool {
        let folder = format!("{}/", folder.display());
        let overlaps = |rule: &Rule| rule.literal.starts_with(&folder) || folder.starts_with(&rule.literal);
        self.0.iter().any(|rule| rule.keeps == keeps && overlaps(rule))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_read_as_dockers_do() {
        let text = "\u{feff}# note\r\n/build/\n*.md\n!README.md\n**/*.tmp\n**.log\n./docs\n! docs/keep\n{a,b}\n";
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let ignore = Ignore::read(&[file.path().to_owned()]).unwrap();
        for path in ["build/x/y", "a.md", "x.tmp", "a/b/x.tmp", "a/b.log", "docs/other", "{a,b}"] {
            assert!(ignore.excludes(Path::new(path)), "{path}");
        }
        for path in ["src/build", "src/a.md", "README.md", "docs/keep/x", "a", "# note"] {
            assert!(!ignore.excludes(Path::new(path)), "{path}");
        }
        assert!(ignore.may_keep_under(Path::new("docs")) && !ignore.may_keep_under(Path::new("build")));
        assert!(Ignore::parse("[z").is_err());
    }
}
