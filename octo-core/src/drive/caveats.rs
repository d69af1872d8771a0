//! What going back doesn't restore as it was, in words for the user.

use std::path::{Path, PathBuf};

use super::code::{kept, needs_copy, place_of};
use super::site::Site;
use crate::code::{CodeStore, Kept};
use crate::operator::Placement;
use crate::revision::Revision;
use crate::revision::binds::{self, Usage};
use crate::revision::code::PinnedCode;
use crate::revision::entry::Entry;
use crate::{files, wording};

/// The notes for going back to `entry` of `revision`.
pub(crate) fn of(site: &Site, revision: &Revision, entry: &Entry) -> Vec<String> {
    let Ok(target) = site.target(entry.target()) else { return vec![] };
    let store = site.code_store();
    let name = &entry.name;
    let mut left = unkept_binds(revision, entry, &target.placement);
    let mut notes = vec![];
    let own = &entry.service.octocompose;
    match &entry.code {
        Some(code) if target.placement.capabilities.images && !target.placement.binds_this_host() => {
            left.extend(
                code.bound.iter().map(|kept| (kept.path.clone(), "its copy is with whoever deployed it there")),
            );
        }
        Some(code) => {
            left.extend(left_as_they_are(&store, entry, code));
            notes.extend(with_copies(&store, entry, code));
            notes.extend(hidden(&store, entry, code));
        }
        None if target.placement.capabilities.code
            && entry.program.is_none()
            && !own.external
            && own.systemd.unit.is_none() =>
        {
            notes.push(format!("{name} runs the program that is there now: the release that deployed it kept no copy"));
        }
        None => {}
    }
    left.into_iter()
        .map(|(path, why)| format!("{name} has {} as it is now: {why}", path.display()))
        .chain(notes)
        .collect()
}

/// The notes on what only the `later` version has among its `inputs`, and a process of `entry` finds all the same.
pub(crate) fn later_inputs(entry: &Entry, later: &Entry) -> Vec<String> {
    let Some((code, later)) = entry.code.as_ref().zip(later.code.as_ref()) else { return vec![] };
    let is_new = |input: &&Kept| code.kept().all(|own| !input.path.starts_with(own.path)) && input.path.exists();
    let note = |input: &Kept| {
        format!("{} has {} as it is now: it wasn't among its `inputs` then", entry.name, input.path.display())
    };
    later.inputs.iter().filter(|_| code.folder == later.folder).filter(is_new).map(note).collect()
}

/// The note for a process that starts with its revision's copies, in place of files that differ from them by now.
pub(crate) fn covered(site: &Site, entry: &Entry) -> Option<String> {
    let code = entry.code.as_ref()?;
    site.target(entry.target()).ok().filter(|target| target.placement.capabilities.code)?;
    let store = site.code_store();
    let guarded = kept(&store, entry).into_iter().filter(|kept| !entry.may_write(kept));
    let mut paths = guarded.flat_map(|kept| {
        let place = place_of(&store, code, &kept.path);
        let standing = store.compare(&kept, &place).unwrap_or_default();
        standing.differing.into_iter().map(move |inside| files::join(&place, &inside))
    });
    let first = paths.next()?;
    let more = Some(paths.count()).filter(|count| *count > 0).map(|count| format!(" and {count} more"));
    Some(wording::for_caller(&format!(
        "{} has its revision's copy of {}{}, and not what is there now; `octoctl start` deploys that",
        entry.name,
        first.display(),
        more.unwrap_or_default()
    )))
}

fn unkept_binds(revision: &Revision, entry: &Entry, placement: &Placement) -> Vec<(PathBuf, &'static str)> {
    let is_kept = |source: &Path| {
        entry.code.as_ref().is_some_and(|code| code.bound.iter().any(|kept| kept.path == code.in_folder(source)))
    };
    let read = binds::in_project(&revision.stack, &entry.service).filter(|(_, usage)| *usage == Usage::Read);
    let unkept = read.filter(|(source, _)| placement.binds_this_host() && !is_kept(source));
    unkept.map(|(source, _)| (source.to_owned(), "the revision has no copy of it")).collect()
}

fn left_as_they_are(store: &CodeStore, entry: &Entry, code: &PinnedCode) -> Vec<(PathBuf, &'static str)> {
    let has_changed = |kept: &Kept| store.scan(kept, None).is_some_and(|scan| scan.id() != kept.id);
    let systems = code.program.iter().filter(|program| program.is_systems()).map(|program| program.as_kept());
    let mut left = Vec::from_iter(systems.filter(has_changed).map(|kept| (kept.path, "the system has replaced it")));
    let is_rewritten = |kept: &&Kept| entry.may_write(kept) && !store.knows(kept, &place_of(store, code, &kept.path));
    let written = code.writable.iter().filter(|kept| has_changed(kept)).chain(code.bound.iter().filter(is_rewritten));
    left.extend(written.map(|kept| (kept.path.clone(), "it may write to that")));
    let bound = entry.service.writable_binds().map(|source| code.in_folder(source));
    let is_left_out =
        |path: &PathBuf| code.inputs.iter().any(|it| it.except.iter().any(|inside| it.path.join(inside) == *path));
    left.extend(bound.filter(is_left_out).map(|path| (path, "it is bound writable")));
    for folder in kept(store, entry).into_iter().filter(|kept| kept.is_workplace) {
        let standing = store.compare(&folder, &place_of(store, code, &folder.path)).unwrap_or_default();
        let records = standing.rewritten.iter().map(|inside| folder.path.join(inside));
        let unnamed = records.filter(|record| code.inputs.iter().all(|input| input.path != *record));
        left.extend(unnamed.map(|record| (record, "it may be data, unless `inputs` names it")));
    }
    left
}

/// Where the service's writes don't go to the user's folder at once.
fn with_copies(store: &CodeStore, entry: &Entry, code: &PinnedCode) -> Vec<String> {
    let name = &entry.name;
    let writable =
        code.bound.iter().filter(|kept| entry.may_write(kept) && needs_copy(store, entry, kept).unwrap_or(false));
    let copied = |kept: &Kept| {
        format!(
            "{name} has a copy of the earlier {}, and what it writes there doesn't reach yours",
            kept.path.display()
        )
    };
    let gone = code.inputs.iter().find(|kept| !place_of(store, code, &kept.path).exists());
    let mirrored = |kept: &Kept| {
        format!(
            "{} is gone, so {name} works in a mirror of its folder: others don't see the files and sockets that it creates there while it runs",
            kept.path.display()
        )
    };
    writable.map(copied).chain(gone.map(mirrored)).collect()
}

/// A file that a later revision has may yet be one that the service wrote, such as an upload.
fn hidden(store: &CodeStore, entry: &Entry, code: &PinnedCode) -> Option<String> {
    let folders = kept(store, entry).into_iter().filter(|kept| store.is_folder(kept));
    let mut paths = folders.flat_map(|folder| {
        let standing = store.compare(&folder, &place_of(store, code, &folder.path)).unwrap_or_default();
        standing.hidden.into_iter().map(move |inside| folder.path.join(inside))
    });
    let first = paths.next()?;
    let more = Some(paths.count()).filter(|count| *count > 0).map(|count| format!(" and {count} more"));
    Some(format!("{} doesn't see what came later: {}{}", entry.name, first.display(), more.unwrap_or_default()))
}
