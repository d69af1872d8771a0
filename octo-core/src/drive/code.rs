//! Has units run their revision's code, and finds out beforehand where they can't.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::site::Site;
use crate::code::{Code, CodeStore, Kept};
use crate::operator::UnitSpec;
use crate::revision::code::PinnedCode;
use crate::revision::entry::Entry;
use crate::{Error, Result, Timestamp};

/// What the entry's units must find. Where a job or step has written over what was pinned, it is what that left.
pub(crate) fn kept(store: &CodeStore, entry: &Entry) -> Vec<Kept> {
    let Some(code) = &entry.code else { return vec![] };
    if !entry.has_predecessors() {
        return code.kept().collect();
    }
    let own = store.made(entry.hash(0));
    let in_force = |pinned: Kept| {
        let is_it = |made: &Kept| made.path == pinned.path;
        let made =
            own.iter().find(|made| is_it(made)).cloned().or_else(|| store.made(&pinned.id).into_iter().find(is_it));
        match made {
            Some(made) => Some(Kept { id: made.id, ..pinned }),
            None => (!code.made.contains(&pinned.path)).then_some(pinned),
        }
    };
    code.kept().filter_map(in_force).collect()
}

/// Takes what was written `since` the change began for the entry's own, as its predecessors have made it.
pub(super) fn adopt_made(site: &Site, entry: &Entry, since: Timestamp) -> Result<()> {
    let Some(code) = entry.code.as_ref().filter(|_| entry.has_predecessors()) else { return Ok(()) };
    let store = site.code_store();
    let known = kept(&store, entry);
    let noted = store.made(entry.hash(0));
    for pinned in code.kept() {
        let path = &pinned.path;
        let known = known.iter().find(|kept| kept.path == *path);
        // A folder that differed before holds another version, as after a rollback.
        let scan = store
            .scan(&pinned, None)
            .filter(|scan| known.is_none_or(|it| store.is_changed_only_since(it, scan, since)));
        if let Some(scan) = scan {
            let made = store.keep(path, &scan)?;
            let by = code.makers.as_deref().map(|makers| (makers, &scan));
            store.note_made(entry.hash(0), &made, by)?;
            // A later version that differs only in its settings runs the same build.
            if !code.bound.contains(&pinned) {
                store.note_made(&pinned.id, &made, by)?;
            }
        } else if let Some(inherited) =
            known.filter(|known| known.id != pinned.id && noted.iter().all(|it| it.path != *path))
        {
            store.note_made(entry.hash(0), inherited, None)?;
        }
    }
    Ok(())
}

/// Has `entry` run what was made for `before`, from which it differs only in its secret, config and bound files.
pub(crate) fn inherit_made(site: &Site, before: &Entry, entry: &Entry) -> Result<()> {
    let store = site.code_store();
    let is_bound =
        |made: &Kept| entry.bound().iter().any(|bound| bound.path == made.path && !before.bound().contains(bound));
    let mut inherited = store.made(before.hash(0)).into_iter().filter(|made| !is_bound(made));
    inherited.try_for_each(|made| store.note_made(entry.hash(0), &made, None))
}

/// Whether a process or container must get the copy of `kept` now. A file that it binds writable gives way only to
/// undo what another revision has, since anything else may be the service's own doing.
pub(super) fn needs_copy(store: &CodeStore, entry: &Entry, kept: &Kept) -> Result<bool> {
    let place = entry.code.as_ref().map_or_else(|| kept.path.clone(), |code| place_of(store, code, &kept.path));
    Ok(store.compare(kept, &place)?.is_changed() && (!entry.may_write(kept) || store.knows(kept, &place)))
}

/// Where `path`, as it was pinned, is now.
pub(super) fn place_of(store: &CodeStore, code: &PinnedCode, path: &Path) -> PathBuf {
    let moved = code.folder.as_ref().and_then(|folder| Some(folder.follow(path, &folder.locate(store)?)));
    moved.unwrap_or_else(|| path.to_owned())
}

/// Gives a process its revision's folder, variables and code.
pub(super) fn complete_process(site: &Site, entry: &Entry, spec: &mut UnitSpec) {
    let Some(code) = &entry.code else { return };
    let store = site.code_store();
    if let Some(folder) = &code.folder {
        spec.dir = place_of(&store, code, &folder.path);
    }
    // A one-off may have been given another.
    if let Some(dir) = code.working_dir.as_ref().filter(|_| spec.service.working_dir == entry.service.working_dir) {
        spec.service.working_dir = Some(place_of(&store, code, dir));
    }
    for (name, value) in &code.environment {
        spec.service.environment.entry(name.clone()).or_default().get_or_insert_with(|| value.clone());
    }
    // At a later start the supervisor would take the service's own write for an edit.
    let is_guarded = |kept: &Kept| !entry.may_write(kept) || needs_copy(&store, entry, kept).unwrap_or(true);
    spec.code = Some(Code {
        store: store.dir().to_owned(),
        folder: code.folder.clone(),
        word: entry.service.argv().into_iter().next().filter(|_| code.program.is_some()).unwrap_or_default(),
        program: code.program.as_ref().map(|program| program.file.clone()),
        kept: kept(&store, entry).into_iter().filter(is_guarded).collect(),
    });
}

/// Has a container bind copies of those of its bound files that have changed. Tells whether there are any.
pub(super) fn bind_copies(site: &Site, entry: &Entry, spec: &mut UnitSpec) -> Result<bool> {
    if spec.code.is_some() || !site.target(entry.target())?.placement.binds_this_host() {
        return Ok(false);
    }
    let store = site.code_store();
    let mut has_copies = false;
    for kept in kept(&store, entry) {
        let needs_copy = needs_copy(&store, entry, &kept)?;
        if spec.identity.role.is_member() && entry.may_write(&kept) {
            for aside in store.set_written_copies_aside(&kept.path, needs_copy.then_some(&kept.id))? {
                let message = format!(
                    "what {} wrote to its copy of {} is kept in {}",
                    entry.name,
                    kept.path.display(),
                    aside.display()
                );
                site.reporter.warn(Error::failed(message).with_hint("take what you need, and remove it"));
            }
        }
        if !needs_copy {
            continue;
        }
        let copy = store.bound_copy(&kept)?;
        for mount in spec.service.volumes.iter_mut().filter(|it| it.bound_path().map(Path::new) == Some(&kept.path)) {
            mount.source = Some(copy.display().to_string());
            spec.as_composes = None;
            has_copies = true;
        }
    }
    Ok(has_copies)
}

/// Refuses to start a version whose folder is gone, or whose code has changed and can't be brought back.
/// What has `passed` for another service isn't read again.
pub(super) fn check(site: &Site, entry: &Entry, passed: &mut BTreeSet<(String, PathBuf, String)>) -> Result<()> {
    let Some(code) = &entry.code else { return Ok(()) };
    let store = site.code_store();
    if let Some(folder) = code.folder.as_ref().filter(|folder| folder.locate(&store).is_none()) {
        let hint = format!("put it back, or run `octoctl start` with `-p {}` where the stack is now", site.project);
        return Err(Error::failed(format!("its folder {} is gone", folder.path.display())).with_hint(hint));
    }
    let placement = &site.target(entry.target())?.placement;
    // It was deployed on the backend's own host, whose files these are.
    if placement.capabilities.images && !placement.binds_this_host() {
        return Ok(());
    }
    for kept in kept(&store, entry) {
        let is_new = passed.insert((entry.target().to_owned(), kept.path.clone(), kept.id.clone()));
        if !is_new || !store.compare(&kept, &place_of(&store, code, &kept.path))?.is_changed() {
            continue;
        }
        if !placement.capabilities.images && !placement.capabilities.code {
            let message =
                format!("{} has changed, and {} runs only what is there", kept.path.display(), placement.names[0]);
            return Err(Error::failed(message).with_hint("put back what it held, or run `octoctl start` to deploy it"));
        }
        store.verify(&kept)?;
        if code.own_program().is_some_and(|program| program.file == kept.path) {
            store.check_executable(&kept)?;
        }
    }
    Ok(())
}
