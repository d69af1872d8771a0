//! Reads the files that services have, and keeps the copies that going back needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::code::{Bounds, CodeStore, Kept, Scan, Selection};
use crate::drive::site::Site;
use crate::model::Service;
use crate::revision::code::PinnedCode;
use crate::revision::entry::Entry;
use crate::{Result, files};

/// A bound file or folder that is larger is data.
pub(in crate::engine) const BOUND: Bounds = Bounds { entries: 20_000, bytes: 256 << 20 };

/// Reads each path once, however many services have it.
pub(in crate::engine) struct Scans {
    pub(super) store: CodeStore,
    /// The folders that hold data, wherever they lie.
    data: BTreeSet<PathBuf>,
    by_path: BTreeMap<PathBuf, Vec<Reading>>,
}

/// One way in which a path was read.
struct Reading {
    bounds: Option<Bounds>,
    selection: Selection,
    scan: Option<Scan>,
}

impl Scans {
    pub fn new<'a>(site: &'a Site, services: impl Iterator<Item = &'a Service>) -> Self {
        let bound = services.flat_map(Service::writable_binds).filter(|source| source.is_dir());
        let data = site.own_folders().chain(bound).map(files::real_path).collect();
        Self { store: site.code_store(), data, by_path: BTreeMap::new() }
    }

    /// `path` with no content yet.
    fn blank(&self, path: &Path) -> Kept {
        let real = if path.is_dir() { files::real_path(path) } else { path.to_owned() };
        let inside = self.data.iter().filter(|data| **data != real).filter_map(|data| data.strip_prefix(&real).ok());
        Kept { path: path.to_owned(), except: inside.map(Path::to_owned).collect(), ..Kept::default() }
    }

    pub fn get(&mut self, path: &Path, bounds: Option<Bounds>) -> Option<&Scan> {
        self.read(path, &Selection::default(), bounds)
    }

    /// The part of an input that counts.
    pub(super) fn selected(&mut self, path: &Path, selection: &Selection) -> Option<&Scan> {
        self.read(path, selection, None)
    }

    /// Whether `file` is in that part, or may be once it has been made.
    pub(super) fn holds(&mut self, input: &Path, selection: &Selection, file: &Path) -> bool {
        let Ok(inside) = file.strip_prefix(input) else { return false };
        !file.exists() || self.selected(input, selection).is_some_and(|scan| scan.has(inside))
    }

    fn read(&mut self, path: &Path, selection: &Selection, bounds: Option<Bounds>) -> Option<&Scan> {
        let is_it = |reading: &Reading| reading.bounds == bounds && reading.selection == *selection;
        if !self.by_path.get(path).is_some_and(|readings| readings.iter().any(is_it)) {
            let scan = self.store.scan(&Kept { selection: selection.clone(), ..self.blank(path) }, bounds);
            self.by_path.entry(path.to_owned()).or_default().push(Reading {
                bounds,
                selection: selection.clone(),
                scan,
            });
        }
        self.by_path[path].iter().find(|reading| is_it(reading))?.scan.as_ref()
    }

    pub(super) fn kept(&mut self, path: &Path, selection: &Selection, bounds: Option<Bounds>) -> Option<Kept> {
        Some(Kept { id: self.read(path, selection, bounds)?.id(), selection: selection.clone(), ..self.blank(path) })
    }

    /// Copies what `entries` have of these scans. First it makes room, so the store holds the history and one more.
    pub async fn keep(&self, site: &Site, entries: &mut [Entry]) -> Result<()> {
        let all = entries.iter().flat_map(|entry| &entry.code).flat_map(PinnedCode::kept);
        let wanted: BTreeMap<(PathBuf, String), Kept> = all.map(|it| ((it.path.clone(), it.id.clone()), it)).collect();
        let readings = || self.by_path.iter().flat_map(|(path, readings)| readings.iter().map(move |it| (path, it)));
        let scans = || readings().filter_map(|(path, reading)| Some((path, reading.scan.as_ref()?)));
        let is_lacking = |(path, scan): &(&PathBuf, &Scan)| {
            wanted.get(&((*path).clone(), scan.id())).is_some_and(|it| !self.store.has(it))
        };
        let lacking = Vec::from_iter(scans().filter(is_lacking));
        if !lacking.is_empty() {
            drop_unneeded(site, entries).await?;
        }
        for (path, scan) in lacking {
            let kept = self.store.keep(path, scan)?;
            let scanned = scan.id();
            let has_it = |code: &&mut PinnedCode| code.kept().any(|it| it.path == *path && it.id == scanned);
            for code in entries.iter_mut().filter_map(|entry| entry.code.as_mut()).filter(has_it) {
                code.replace(&kept);
            }
        }
        scans().for_each(|(path, scan)| self.store.index(path, scan));
        Ok(())
    }
}

/// Removes the copies that neither a revision of the history nor `entries` need.
async fn drop_unneeded(site: &Site, entries: &[Entry]) -> Result<()> {
    let state = site.repository.state().await?;
    let history = site.repository.kept_revisions(&state).await?;
    // A revision that can't be read now may yet be restored.
    if history.len() < state.revisions.len() {
        return Ok(());
    }
    let all = history.iter().flat_map(|revision| revision.entries.values().map(AsRef::as_ref)).chain(entries);
    let mut needed = vec![];
    let mut keys = BTreeSet::new();
    for (entry, code) in all.filter_map(|entry| Some((entry, entry.code.as_ref()?))) {
        needed.extend(code.kept());
        keys.insert(entry.hash(0));
        keys.extend(code.own_program().map(|program| program.version.as_str()));
        keys.extend(code.inputs.iter().map(|kept| kept.id.as_str()));
    }
    site.code_store().retain(needed, &keys)
}
