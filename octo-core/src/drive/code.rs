//! Has units run their revision's code, and finds out beforehand where they can't.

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
    let mut made = store.made(entry.hash(0));
    made.extend(code.own_program().into_iter().flat_map(|program| store.made(&program.version)));
    let is_unmade = |kept: &Kept| code.own_program().is_some_and(|it| it.is_made && it.as_kept() == *kept);
    let in_force = |pinned: Kept| made.iter().find(|made| made.path == pinned.path).cloned().unwrap_or(pinned);
    code.kept().map(in_force).filter(|kept| !is_unmade(kept)).collect()
}

/// Takes what was written `since` the change began for the entry's own, as its predecessors have made it.
pub(super) fn adopt_made(site: &Site, entry: &Entry, since: Timestamp) -> Result<()> {
    let Some(code) = entry.code.as_ref().filter(|_| entry.has_predecessors()) else { return Ok(()) };
    let store = site.code_store();
    let known = kept(&store, entry);
    for Kept { path, .. } in code.kept() {
        let Some(scan) = store.scan(&path, None) else { continue };
        if scan.changed < since && known.iter().any(|kept| kept.path == path) {
            continue;
        }
        let made = store.keep(&path, &scan)?;
        store.note_made(entry.hash(0), &made)?;
        // A later version that differs only in its settings runs the same build.
        if let Some(program) = code.own_program().filter(|program| program.file == path) {
            store.note_made(&program.version, &made)?;
        }
    }
    Ok(())
}

/// Where `path`, as it was pinned, is now.
fn place_of(store: &CodeStore, code: &PinnedCode, path: &Path) -> PathBuf {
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
    spec.code = Some(Code {
        store: store.dir().to_owned(),
        folder: code.folder.clone(),
        word: entry.service.argv().into_iter().next().filter(|_| code.program.is_some()).unwrap_or_default(),
        program: code.program.as_ref().map(|program| program.file.clone()),
        kept: kept(&store, entry),
    });
}

/// Has a container bind copies of those of its bound files that have changed. Tells whether there are any.
pub(super) fn bind_copies(site: &Site, entry: &Entry, spec: &mut UnitSpec) -> Result<bool> {
    if spec.code.is_some() {
        return Ok(false);
    }
    let store = site.code_store();
    let mut has_copies = false;
    for kept in kept(&store, entry) {
        if !store.compare(&kept, &kept.path)?.is_changed {
            continue;
        }
        let copy = store.bound_copy(&kept)?;
        for mount in spec.service.volumes.iter_mut().filter(|it| it.bound_path().map(Path::new) == Some(&kept.path)) {
            mount.source = Some(copy.display().to_string());
            has_copies = true;
        }
    }
    Ok(has_copies)
}

/// Refuses to start a version whose folder is gone, or whose code has changed and can't be brought back.
pub(super) fn check(site: &Site, entry: &Entry) -> Result<()> {
    let Some(code) = &entry.code else { return Ok(()) };
    let store = site.code_store();
    if let Some(folder) = code.folder.as_ref().filter(|folder| folder.locate(&store).is_none()) {
        let hint = format!("put it back, or run `octoctl -p {} start` where the stack is now", site.project);
        return Err(Error::failed(format!("its folder {} is gone", folder.path.display())).with_hint(hint));
    }
    let placement = &site.target(entry.target())?.placement;
    for kept in kept(&store, entry) {
        if !store.compare(&kept, &place_of(&store, code, &kept.path))?.is_changed {
            continue;
        }
        if !placement.capabilities.images && !placement.capabilities.code {
            let message =
                format!("{} has changed, and {} runs only what is there", kept.path.display(), placement.names[0]);
            return Err(Error::failed(message).with_hint("put back what it held, or run `octoctl start` to deploy it"));
        }
        store.verify(&kept)?;
    }
    Ok(())
}

/// What going back to `entry` leaves as it is now.
pub(crate) fn not_brought_back(site: &Site, entry: &Entry) -> Vec<String> {
    let name = &entry.name;
    let Some(code) = &entry.code else {
        let own = &entry.service.octocompose;
        let is_process = site.target(entry.target()).is_ok_and(|target| target.placement.capabilities.code);
        let has_code = entry.program.is_none() && !own.external && own.systemd.unit.is_none();
        let note = format!("{name} runs the program that is there now: the release that deployed it kept no copy");
        return Vec::from_iter((is_process && has_code).then_some(note));
    };
    let store = site.code_store();
    let has_changed = |kept: &Kept| store.scan(&kept.path, None).is_some_and(|scan| scan.id() != kept.id);
    let systems = code.program.iter().filter(|program| program.is_systems()).map(|program| program.as_kept());
    let upgraded = systems.filter(has_changed).map(|kept| (kept, "the system has replaced it"));
    let written = code.writable.iter().cloned().filter(has_changed).map(|kept| (kept, "it may write to that"));
    upgraded
        .chain(written)
        .map(|(kept, why)| format!("{name} has {} as it is now: {why}", kept.path.display()))
        .collect()
}
