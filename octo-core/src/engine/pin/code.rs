//! Pins what services run from on this host, and keeps the copies that going back needs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use super::programs::{self, Programs, Search};
use super::{Depth, Pinning};
use crate::code::{Bounds, CodeStore, Folder, Kept, Scan};
use crate::drive::code;
use crate::drive::site::Site;
use crate::model::{Map, Service};
use crate::revision::binds::{self, Usage};
use crate::revision::code::{PinnedCode, PinnedProgram, is_systems};
use crate::revision::entry::Entry;
use crate::revision::hash::digest;
use crate::revision::{Revision, order};
use crate::state::DeploymentState;
use crate::{Error, Result, Timestamp, deferred, files};

/// A bound file or folder that is larger is data.
pub(in crate::engine) const BOUND: Bounds = Bounds { entries: 20_000, bytes: 256 << 20 };

pub(super) async fn pin(pinning: &Pinning<'_>, entries: &mut [Entry]) -> Result<()> {
    let site = pinning.project.deployment.site();
    let folder = Folder::at(&pinning.stack.dir);
    let mut reader = Reader { pinning, folder, programs: Programs::default(), scans: Scans::new(site) };
    // Jobs first, as their programs may make the others'.
    for are_jobs in [true, false] {
        let chosen = entries.iter().filter(|entry| entry.is_job() == are_jobs);
        let pinned = chosen.map(|entry| reader.code_of(entry, entries)).collect::<Result<Vec<_>>>()?;
        for (entry, code) in entries.iter_mut().filter(|entry| entry.is_job() == are_jobs).zip(pinned) {
            entry.code = code;
            reader.rehash_made(entry);
        }
    }
    let lacks_code =
        |entry: &Entry| entry.code.is_some() && pinning.before(&entry.name).is_some_and(|it| it.code.is_none());
    let state =
        if entries.iter().any(lacks_code) { site.repository.state().await? } else { DeploymentState::default() };
    entries.iter_mut().for_each(|entry| reader.adopt(entry, &state));
    if pinning.depth == Depth::Ensure {
        reader.scans.keep(site, entries).await?;
    }
    Ok(())
}

/// What replaces no unit stays as it was when the version was first deployed.
pub(super) fn carry_unhashed(entry: &mut Entry, before: Option<&Entry>) {
    let earlier = before.filter(|before| before.hash(0) == entry.hash(0)).and_then(|before| before.code.as_ref());
    if let Some((code, earlier)) = entry.code.as_mut().zip(earlier) {
        code.environment.clone_from(&earlier.environment);
        code.writable.clone_from(&earlier.writable);
    }
}

/// Lets `revision` and earlier ones find the stack's folder, if that has been moved to `dir`.
pub(in crate::engine) fn note_move(site: &Site, revision: &Revision, dir: &Path) -> Result<()> {
    let here = Folder::at(dir);
    let mut folders = revision.entries.values().filter_map(|entry| entry.code.as_ref()?.folder.as_ref());
    let moved = folders.find(|folder| folder.id == here.id && folder.path != here.path);
    moved.map_or(Ok(()), |folder| site.code_store().note_move(folder, &here.path))
}

/// Reads each path once, however many services have it.
pub(in crate::engine) struct Scans {
    store: CodeStore,
    by_path: BTreeMap<(PathBuf, Option<Bounds>), Option<Scan>>,
}

impl Scans {
    pub fn new(site: &Site) -> Self {
        Self { store: site.code_store(), by_path: BTreeMap::new() }
    }

    pub fn get(&mut self, path: &Path, bounds: Option<Bounds>) -> Option<&Scan> {
        self.by_path.entry((path.to_owned(), bounds)).or_insert_with(|| self.store.scan(path, bounds)).as_ref()
    }

    fn kept(&mut self, path: &Path, bounds: Option<Bounds>) -> Option<Kept> {
        Some(Kept { path: path.to_owned(), id: self.get(path, bounds)?.id(), ..Kept::default() })
    }

    /// Copies what `entries` have of these scans. First it makes room, so the store holds the history and one more.
    pub async fn keep(&self, site: &Site, entries: &mut [Entry]) -> Result<()> {
        let wanted: BTreeMap<PathBuf, Kept> = entries
            .iter()
            .flat_map(|entry| &entry.code)
            .flat_map(PinnedCode::kept)
            .map(|it| (it.path.clone(), it))
            .collect();
        let scans = || self.by_path.iter().filter_map(|((path, _), scan)| Some((path, scan.as_ref()?)));
        let is_lacking = |(path, scan): &(&PathBuf, &Scan)| {
            wanted.get(*path).is_some_and(|it| it.id == scan.id() && !self.store.has(it))
        };
        let lacking = Vec::from_iter(scans().filter(is_lacking));
        if !lacking.is_empty() {
            drop_unneeded(site, entries).await?;
        }
        for (path, scan) in lacking {
            let kept = self.store.keep(path, scan)?;
            for code in entries.iter_mut().filter_map(|entry| entry.code.as_mut()) {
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
    let history = site.repository.kept_revisions(&state).await;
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

struct Reader<'a> {
    pinning: &'a Pinning<'a>,
    folder: Folder,
    programs: Programs,
    scans: Scans,
}

impl Reader<'_> {
    fn code_of(&mut self, entry: &Entry, entries: &[Entry]) -> Result<Option<PinnedCode>> {
        let service = &entry.service;
        let placement = &self.pinning.project.deployment.site().target(entry.target())?.placement;
        if service.octocompose.external || service.octocompose.systemd.unit.is_some() && placement.layout.is_host() {
            return Ok(None);
        }
        let mut code = PinnedCode::default();
        if !placement.capabilities.images {
            self.pin_process(entry, entries, &mut code)?;
        }
        if placement.binds_this_host() {
            self.pin_binds(service, &mut code);
        }
        Ok(Some(code).filter(|code| *code != PinnedCode::default()))
    }

    fn pin_process(&mut self, entry: &Entry, entries: &[Entry], code: &mut PinnedCode) -> Result<()> {
        let service = &entry.service;
        let callers = self.pinning.project.deployment.engine().environment().basic();
        // Another user has a home of their own.
        let is_inherited = |name: &str| service.user.is_none() || !["HOME", "USER"].contains(&name);
        let inherited = callers.iter().filter(|(name, _)| is_inherited(name));
        code.environment = inherited.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();

        let given = service.working_dir.as_deref();
        code.folder = given.is_none_or(Path::is_relative).then(|| self.folder.clone());
        let given = given.filter(|dir| !deferred::is_deferred(&dir.to_string_lossy()));
        code.working_dir = given.map(|dir| files::real_path(&self.folder.path.join(dir)));
        let dir = code.working_dir.clone().unwrap_or_else(|| self.folder.path.clone());
        let is_workplace = |path: &Path| dir.starts_with(files::real_path(path));
        let mut inputs = BTreeSet::from_iter(service.octocompose.inputs.iter().map(|path| code.in_folder(path)));
        let linked =
            inputs.iter().filter_map(|path| Some(self.scans.get(path, None)?.linked_files(path, is_workplace(path))));
        inputs.extend(Vec::from_iter(linked.flatten().filter(|file| !is_systems(file))));
        let unmade = |path: &PathBuf| (!path.exists()).then(|| Kept { path: path.clone(), ..Kept::default() });
        let kept = inputs.iter().filter_map(|path| self.scans.kept(path, None).or_else(|| unmade(path)));
        code.inputs = kept.map(|kept| Kept { is_workplace: is_workplace(&kept.path), ..kept }).collect();

        let argv = service.argv();
        let is_named =
            |word: &String| !deferred::is_deferred(word) && self.pinning.program_in_repos(&entry.name).is_none();
        let Some((word, args)) = argv.split_first().filter(|(word, _)| is_named(word)) else {
            self.pin_made(entry, entries, code);
            return Ok(());
        };
        let path = service.environment.get("PATH").and_then(Option::as_deref).or(callers.get("PATH"));
        let search = Search { path: path.map(str::to_owned), dir };
        let found = self.programs.find(word, &search);
        if found.is_none() {
            programs::refuse_missing(self.pinning, entry, word, &search.dir)?;
        }
        let found = found.or_else(|| word.contains('/').then(|| files::real_path(&search.dir.join(word))));
        code.program = found.map(|found| self.pin_program(entry, found));
        self.pin_made(entry, entries, code);
        let script = code
            .program
            .as_ref()
            .filter(|program| !code.made.contains(&program.file))
            .map(|program| program.file.as_path());
        code.lookups = self.programs.named_by(script, args, &search);
        Ok(())
    }

    fn pin_program(&mut self, entry: &Entry, found: PathBuf) -> PinnedProgram {
        let before = self.pinning.before(&entry.name).and_then(|before| before.code.as_ref());
        // A job may have made a link, as it does in a virtual environment.
        let file = if before.is_some_and(|before| before.made.contains(&found)) {
            found.clone()
        } else {
            files::real_path(&found)
        };
        let version = self.scans.get(&file, None).map(Scan::id).unwrap_or_default();
        PinnedProgram { link: Some(found).filter(|found| *found != file), file, version }
    }

    /// Pins by their makers those of its program and inputs that hold the output of some earlier run, or nothing yet.
    fn pin_made(&mut self, entry: &Entry, entries: &[Entry], code: &mut PinnedCode) {
        let program = code.program.as_ref().filter(|program| !program.is_systems()).map(|program| program.file.clone());
        let paths = BTreeSet::from_iter(program.into_iter().chain(code.inputs.iter().map(|kept| kept.path.clone())));
        if !entry.has_predecessors() || paths.is_empty() {
            return;
        }
        let makers = self.makers_of(entry, entries);
        let store = self.scans.store.clone();
        let before = self.pinning.before(&entry.name);
        let before = before
            .and_then(|it| Some((it, it.code.as_ref()?)))
            .filter(|(_, code)| code.makers.as_ref() == Some(&makers));
        for path in paths {
            let scan = self.scans.get(&path, None);
            let made_by = scan.and_then(|scan| store.makers_of(&path, scan));
            if made_by.is_none() && path.exists() {
                continue;
            }
            let same = before
                .and_then(|(before, earlier)| Some((before, earlier, earlier.kept().find(|it| it.path == path)?)));
            let Some((before, earlier, pinned)) = same else {
                code.replace(&Kept { id: digest(&(&path, &makers)), path: path.clone(), ..Kept::default() });
                code.made.insert(path);
                continue;
            };
            // If the same jobs have made it, and it isn't what runs, something else in it is new.
            let is_running = || {
                code::kept(&store, before)
                    .iter()
                    .any(|it| it.path == path && Some(&it.id) == scan.map(Scan::id).as_ref())
            };
            if made_by.as_ref() != Some(&makers) || is_running() {
                code.replace(&pinned);
                code.made.extend(earlier.made.get(&path).cloned());
            }
        }
        code.makers = Some(makers);
    }

    /// Gives the inputs that aren't pinned by their present content a hash to match.
    fn rehash_made(&mut self, entry: &mut Entry) {
        let Some(code) = entry.code.as_ref().filter(|code| code.makers.is_some()) else { return };
        for named in &entry.service.octocompose.inputs {
            let Some(kept) = code.inputs.iter().find(|kept| kept.path == code.in_folder(named)) else { continue };
            let key = named.display().to_string();
            if code.made.contains(&kept.path) {
                entry.inputs.insert(key, kept.id.clone());
            } else if self.scans.get(&kept.path, None).is_none_or(|scan| scan.id() != kept.id) {
                let earlier = self.pinning.before(&entry.name).and_then(|before| before.inputs.get(&key));
                entry.inputs.extend(earlier.map(|hash| (key, hash.clone())));
            }
        }
    }

    /// A hash of the jobs that run before `entry`.
    fn makers_of(&self, entry: &Entry, entries: &[Entry]) -> String {
        let services = &self.pinning.stack.services;
        let earlier = order::with_dependencies(services, std::slice::from_ref(&entry.name));
        let jobs = earlier.iter().filter(|name| **name != entry.name && services[*name].octocompose.job.is_some());
        let jobs = jobs.filter_map(|name| entries.iter().find(|it| it.name == *name).or(self.pinning.before(name)));
        let describe = |job: &Entry| {
            let inputs = Vec::from_iter(job.inputs.values());
            let program = job.code.as_ref().and_then(PinnedCode::own_program).filter(|_| !entry.is_job());
            let program = program.map(|program| &program.version);
            (job.name.clone(), digest(&(job.service.argv(), &job.service.environment, inputs, program)))
        };
        digest(&Map::from_iter(jobs.map(describe)))
    }

    fn pin_binds(&mut self, service: &Service, code: &mut PinnedCode) {
        for (source, usage) in binds::in_project(self.pinning.stack, service) {
            let path = code.in_folder(source);
            if self.scans.get(&path, Some(BOUND)).is_some_and(Scan::has_data) {
                continue;
            }
            let kept = self.scans.kept(&path, Some(BOUND));
            match usage {
                Usage::Read => code.bound.extend(kept),
                Usage::Unknown => code.writable.extend(kept),
            }
        }
    }

    /// The first release pinned no code. Its units are not replaced for that alone.
    fn adopt(&mut self, entry: &mut Entry, state: &DeploymentState) {
        let Some((code, previous)) = entry.code.as_mut().zip(self.pinning.previous) else { return };
        let Some(before) = previous.entries.get(&entry.name).filter(|it| it.generation == entry.generation) else {
            return;
        };
        let is_unchanged = match &before.code {
            Some(earlier) => earlier.adopted == Some(code.version()),
            None => {
                let deployed = state.first_deployed(&entry.name);
                let is_switched = |path: &Path| {
                    let links =
                        path.ancestors().filter_map(|step| step.symlink_metadata().ok()).filter(Metadata::is_symlink);
                    links.filter_map(|link| link.modified().ok()).any(|made| Timestamp::try_from(made).ok() > deployed)
                };
                let program = code.own_program();
                let unhashed = program.map(|it| &it.file).into_iter().chain(code.bound.iter().map(|kept| &kept.path));
                let mut named =
                    unhashed.clone().chain(program.and_then(|it| it.link.as_ref())).chain([&self.folder.named]);
                let is_older = |path: &PathBuf| self.scans.get(path, None).is_none_or(|it| Some(it.changed) < deployed);
                previous.stack.dir == self.folder.named
                    && !named.any(|path| is_switched(path))
                    && unhashed.clone().all(is_older)
            }
        };
        code.adopted = is_unchanged.then(|| code.version());
        if before.code.is_none() && code.kept().next().is_some() && (!is_unchanged || before.inputs != entry.inputs) {
            let message =
                format!("{} has no way back: the release that deployed it kept no copy of its files", entry.name);
            let warning = Error::failed(message).with_hint("if this update fails, put the earlier ones back yourself");
            self.pinning.project.deployment.site().reporter.warn(warning);
        }
    }
}
