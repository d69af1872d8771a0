//! Lays out a unit's copies.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use octo_core::code::{CodeStore, Standing};
use octo_core::{Error, Result, files};

use super::{Entry, Ledger, Root, View, Way, key_of};
use crate::program::Program;
use crate::sys::mount;

impl View {
    /// Makes the copies, if any of `roots` has changed. `file` is that of `program`.
    pub(super) fn build(
        &self,
        store: &CodeStore,
        mut roots: Vec<Root>,
        file: Option<&Path>,
        program: &Program,
    ) -> Result<()> {
        let changed = || roots.iter().filter(|root| root.standing.is_changed());
        if changed().next().is_none() {
            return Ok(());
        }
        // Only what exists can be covered, and only by its like.
        let can_cover = |root: &Root| {
            let holds_the_copies = files::real_path(&self.dir).starts_with(files::real_path(&root.place));
            root.place.exists() && root.place.is_dir() == store.is_folder(&root.kept) && !holds_the_copies
        };
        let way = if changed().all(can_cover) && mount::can_isolate() {
            Way::Mounted
        } else {
            Way::Linked { moves_in: changed().any(|root| Some(root.place.as_path()) != file) }
        };
        let changed = changed().map(|root| root.place.clone()).collect();
        roots.sort_by(|one, other| one.place.cmp(&other.place));
        // Interpreters follow a link, and then find their other files beside its target. So code is never linked.
        let needed = roots.iter().filter(|root| root.standing.is_changed() || way != Way::Mounted);
        let mut copied = Vec::from_iter(needed.map(|root| root.place.clone()));
        copied.dedup_by(|inner, outer| inner.starts_with(outer));

        files::create_private_dir(&self.dir)?;
        let failed = |cause| Error::io("lay out copies in", &self.dir, &cause);
        let above = BTreeSet::from_iter(copied.iter().flat_map(|path| path.ancestors().skip(1)));
        for folder in &above {
            make_folder_like(&self.copy_of(folder), folder.metadata().ok().as_ref()).map_err(failed)?;
        }
        // From each path to where the unit reaches the real one.
        let mut links = BTreeMap::new();
        for (index, top) in copied.iter().enumerate() {
            let real = if way == Way::Mounted { self.uncovered(index) } else { top.clone() };
            if way == Way::Mounted {
                fs::create_dir_all(&real).map_err(failed)?;
            }
            for root in &roots {
                let Ok(inside) = root.place.strip_prefix(top) else { continue };
                self.lay_out(store, root, &files::join(&real, inside), &mut links)?;
            }
        }
        for folder in above.iter().filter(|_| way != Way::Mounted) {
            let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            links
                .extend(paths.filter(|path| self.copy_of(path).symlink_metadata().is_err()).map(|it| (it.clone(), it)));
        }
        // The same goes for a script that `inputs` doesn't name, while it names what that imports.
        let script = program
            .argv
            .get(1..)
            .unwrap_or_default()
            .iter()
            .map(|word| program.dir.join(word))
            .find(|it| is_script(it));
        if let Some(script) = script.filter(|script| way != Way::Mounted && links.remove(script).is_some()) {
            fs::copy(&script, self.copy_of(&script)).map_err(failed)?;
        }
        let mounts = Vec::from_iter(copied.iter().flat_map(|top| to_cover(top, &roots)));
        let is_workplace_copied = match way {
            Way::Mounted => mounts.iter().any(|covered| program.dir.starts_with(covered)),
            Way::Linked { moves_in } => moves_in,
        };
        let mut entries = BTreeMap::new();
        self.list("/".as_ref(), &mut entries).map_err(failed)?;
        for (path, target) in links {
            symlink(target, self.copy_of(&path)).map_err(failed)?;
            entries.insert(key_of(&path), Entry::Link);
        }
        let ledger =
            Ledger { way, copied, mounts, is_workplace_copied, changed, account: program.account.clone(), entries };
        files::replace(&self.ledger_file(), &serde_json::to_vec(&ledger).map_err(Error::state)?, true)?;
        // Last, so that the unit's user can't redirect a write. From here down the real folders' modes apply.
        fs::set_permissions(&self.dir, Permissions::from_mode(0o711)).map_err(failed)
    }

    /// Makes the copy of `root`, over what an outer one has put there. The unit reaches the `real` one at that path.
    fn lay_out(
        &self,
        store: &CodeStore,
        root: &Root,
        real: &Path,
        links: &mut BTreeMap<PathBuf, PathBuf>,
    ) -> Result<()> {
        let copy = self.copy_of(&root.place);
        // The outer copy lacks its folder, or links to it.
        if !copy.parent().is_some_and(|parent| {
            parent.is_dir() && files::real_path(parent).starts_with(files::real_path(&self.root()))
        }) {
            return Ok(());
        }
        files::remove(&copy)?;
        links.retain(|path, _| !path.starts_with(&root.place));
        store.check_out(&root.kept, &copy)?;
        let Standing { extras, rewritten, .. } = &root.standing;
        extras.iter().chain(rewritten).try_for_each(|inside| files::remove(&copy.join(inside)))?;
        links.extend(extras.iter().map(|extra| (root.place.join(extra), real.join(extra))));
        Ok(())
    }

    /// Notes the copy of `path`, and all that is in it.
    fn list(&self, path: &Path, entries: &mut BTreeMap<String, Entry>) -> io::Result<()> {
        let found = self.copy_of(path).symlink_metadata()?;
        entries.insert(key_of(path), Entry::of(&found));
        for inside in if found.is_dir() { self.inside(path)? } else { vec![] } {
            self.list(&inside, entries)?;
        }
        Ok(())
    }

    /// The real paths of what is in the copy of `folder`.
    pub(super) fn inside(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        self.copy_of(folder).read_dir()?.map(|entry| Ok(folder.join(entry?.file_name()))).collect()
    }
}

/// What must be covered to show the copy of `top`. In the folders that stay real, what the service creates is at once
/// where others find it.
fn to_cover(top: &Path, roots: &[Root]) -> Vec<PathBuf> {
    const MOST_MOUNTS: usize = 1000;

    let within = roots.iter().filter(|root| root.place.starts_with(top));
    let mut paths =
        Vec::from_iter(within.flat_map(|root| root.standing.differing.iter().map(|it| files::join(&root.place, it))));
    paths.sort();
    paths.dedup_by(|inner, outer| inner.starts_with(outer));
    if paths.len() <= MOST_MOUNTS { paths } else { vec![top.to_owned()] }
}

fn is_script(path: &Path) -> bool {
    let is_known = |extension: &std::ffi::OsStr| {
        ["cjs", "js", "mjs", "php", "pl", "py", "rb", "ts"].iter().any(|it| extension == *it)
    };
    path.extension().is_some_and(is_known) && path.is_file()
}

/// Makes a folder that lets in whom its `model` does, and us.
pub(super) fn make_folder_like(folder: &Path, model: Option<&Metadata>) -> io::Result<()> {
    fs::create_dir(folder)?;
    // Only root can give it away.
    let _ = lchown(folder, model.map(Metadata::uid), model.map(Metadata::gid));
    fs::set_permissions(folder, Permissions::from_mode(model.map_or(0o755, Metadata::mode) & 0o7777 | 0o700))
}
