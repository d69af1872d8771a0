//! Narrows a context to the paths that a build copies. Sending too much only costs time, so doubt keeps a file.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use octo_core::files::within_root;

use globset::{Glob, GlobMatcher};

use crate::image::context::{Context, Entry};

/// As many links as Linux follows in one path.
const MOST_LINKS: usize = 40;

/// The entries at, under and on the way to `paths`, which may hold wildcards, and those that links on the way lead to.
pub(super) fn select<'a>(context: &'a Context, paths: &[String]) -> Vec<&'a Entry> {
    let everything = || context.entries.iter().collect();
    if paths.is_empty() || paths.iter().any(|path| path.starts_with('!')) {
        return everything();
    }
    let links: Vec<&Entry> = context.entries.iter().filter(|entry| entry.found.is_symlink()).collect();
    let mut wanted: BTreeSet<PathBuf> = paths.iter().map(|path| within_root(Path::new(path))).collect();
    for _ in 0..MOST_LINKS {
        let patterns: Vec<Pattern> = wanted.iter().map(|path| Pattern::new(path)).collect();
        let known = wanted.len();
        for (pattern, link) in patterns.iter().flat_map(|pattern| links.iter().map(move |link| (pattern, link))) {
            wanted.extend(pattern.through(&context.root, &link.path));
        }
        if wanted.len() == known {
            let is_wanted = |entry: &&Entry| patterns.iter().any(|pattern| pattern.meets(&entry.path));
            return context.entries.iter().filter(is_wanted).collect();
        }
    }
    everything()
}

struct Pattern(Vec<Part>);

struct Part {
    text: PathBuf,
    wildcard: Option<GlobMatcher>,
}

impl Pattern {
    /// It ends before a part that may span folders, or that we can't read.
    fn new(path: &Path) -> Self {
        let part = |name: &OsStr| {
            let text = name.to_str().filter(|text| !text.contains("**") && !text.contains(['{', '\\']))?;
            let wildcard = text.contains(['*', '?', '[']).then(|| Glob::new(text)).transpose().ok()?;
            Some(Part { text: name.into(), wildcard: wildcard.map(|glob| glob.compile_matcher()) })
        };
        Self(path.iter().map_while(part).collect())
    }

    /// Whether `path` is on the way to a match, is one, or lies under one.
    fn meets(&self, path: &Path) -> bool {
        let fits = |(part, name): (&Part, &OsStr)| {
            part.text.as_os_str() == name || part.wildcard.as_ref().is_some_and(|glob| glob.is_match(name))
        };
        self.0.iter().zip(path).all(fits)
    }

    /// Where the pattern goes on, if it passes `link`. A link under a match is copied as a link.
    fn through(&self, root: &Path, link: &Path) -> Option<PathBuf> {
        let rest = self.0.get(link.iter().count()..).filter(|_| self.meets(link))?;
        let mut path = link.parent()?.join(std::fs::read_link(root.join(link)).ok()?);
        path.extend(rest.iter().map(|part| &part.text));
        Some(within_root(&path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_has_the_folders_and_links_on_its_way() {
        let dir = tempfile::tempdir().unwrap();
        for file in ["a/x.rs", "a/y.md", "b/c/d", "b/c/e", "z"] {
            let path = dir.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, "").unwrap();
        }
        std::os::unix::fs::symlink("../b/c", dir.path().join("a/link")).unwrap();
        std::os::unix::fs::symlink("loop/on", dir.path().join("loop")).unwrap();
        let context = Context::of_folder(dir.path()).unwrap();
        let selected = |path: &str| {
            let entries = select(&context, &[path.to_owned()]).into_iter();
            entries.map(|entry| entry.path.to_str().unwrap()).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(selected("/a/*.rs"), "a a/x.rs");
        assert_eq!(selected("a"), "a a/link a/x.rs a/y.md");
        assert_eq!(selected("a/link/d"), "a a/link b b/c b/c/d");
        assert_eq!(selected("b/**/e"), "b b/c b/c/d b/c/e");
        assert_eq!(selected("missing"), "");
        assert_eq!(selected("loop"), selected("."));
    }
}
