//! Pins what services run from on this host.

mod adopt;
mod made;
mod scans;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::programs::{self, Programs, Search};
use super::{Depth, Pinning};
use crate::code::{self, Folder, Kept, Scan, Script, Selection};
use crate::drive::site::Site;
use crate::model::Service;
use crate::revision::Revision;
use crate::revision::binds::{self, Usage};
use crate::revision::code::{PinnedCode, PinnedProgram, is_systems};
use crate::revision::entry::Entry;
use crate::state::DeploymentState;
use crate::{Result, deferred, files};

pub(in crate::engine) use scans::{BOUND, Scans};

pub(super) async fn pin(pinning: &Pinning<'_>, entries: &mut [Entry]) -> Result<()> {
    let site = pinning.project.deployment.site();
    let folder = Folder::at(&pinning.stack.dir);
    let mut reader = Reader {
        pinning,
        folder,
        programs: Programs::default(),
        scans: Scans::new(site, pinning.stack.services.values()),
    };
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
        let named = code::inputs(&service.octocompose.inputs).into_iter();
        let mut inputs = BTreeMap::from_iter(named.map(|input| (code.in_folder(&input.path), input.selection)));
        let linked = inputs.iter().filter_map(|(path, selection)| {
            Some(self.scans.selected(path, selection)?.linked_files(path, is_workplace(path)))
        });
        let linked = Vec::from_iter(linked.flatten().filter(|file| !is_systems(file)));
        inputs.extend(linked.into_iter().map(|file| (file, Selection::default())));
        self.pin_scripts(entry, code, &dir);
        code.scripts
            .retain(|script| !inputs.iter().any(|(input, selection)| self.scans.holds(input, selection, script)));
        inputs.extend(code.scripts.iter().map(|script| (script.clone(), Selection::default())));
        let kept = inputs.into_iter().filter_map(|(path, selection)| {
            let found = self.scans.kept(&path, &selection, None);
            found.or_else(|| (!path.exists()).then(|| Kept { path, selection, ..Kept::default() }))
        });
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

    /// Notes the scripts in the stack's folder, or in the working folder `dir`, that its command runs and no bind has.
    fn pin_scripts(&self, entry: &Entry, code: &mut PinnedCode, dir: &Path) {
        let bound = entry.service.volumes.iter().filter_map(|mount| mount.bound_path());
        let volumes = self.pinning.project.deployment.site().own_folders();
        let apart = Vec::from_iter(bound.map(Path::new).chain(volumes).map(|path| code.in_folder(path)));
        let is_own = |script: &PathBuf| {
            let is_near = script.starts_with(&self.folder.path) || (script.starts_with(dir) && !is_systems(script));
            is_near && apart.iter().all(|other| !script.starts_with(other))
        };
        let before = self.pinning.before(&entry.name).filter(|before| before.service.argv() == entry.service.argv());
        let known_outputs = before.and_then(|before| before.code.as_ref()).map(|code| &code.outputs);
        for script in code::scripts_in(&entry.service.argv(), dir) {
            let script = Script { path: code.in_folder(&script.path), ..script };
            if !is_own(&script.path) || script.is_ignored_output() {
                continue;
            }
            let is_there = script.path.exists() || programs::may_be_made(self.pinning, &entry.name);
            if known_outputs.is_some_and(|known| known.contains(&script.path)) || (script.follows_command && !is_there)
            {
                code.outputs.insert(script.path);
            } else if is_there {
                code.scripts.insert(script.path);
            }
        }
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

    fn pin_binds(&mut self, service: &Service, code: &mut PinnedCode) {
        for (source, usage) in binds::in_project(self.pinning.stack, service) {
            let path = code.in_folder(source);
            if self.scans.get(&path, Some(BOUND)).is_some_and(Scan::has_data) {
                continue;
            }
            let kept = self.scans.kept(&path, &Selection::default(), Some(BOUND));
            match usage {
                Usage::Read => code.bound.extend(kept),
                Usage::Unknown => code.writable.extend(kept),
            }
        }
    }
}
