//! Notices edits to a stack's files.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::Error;
use crate::engine::Project;
use crate::revision::binds::{self, Usage};

const POLL: Duration = Duration::from_millis(450);
/// Files that don't load may name one that isn't watched yet, so they are tried again unchanged.
const RETRY: Duration = Duration::from_secs(5);
const MOST_FILES_IN_A_FOLDER: usize = 10_000;

/// Differs after any edit. Zero for a missing file.
type Stamp = u64;

pub(super) struct Files {
    stamps: BTreeMap<PathBuf, Stamp>,
    polled: Instant,
    /// Something has changed. It is loaded when a poll finds nothing more, so that no half-written file is.
    edited: bool,
    broken: Option<(Error, Instant)>,
}

impl Files {
    pub fn of(project: &Project) -> Self {
        let stamps = paths(project).map(|path| (path.clone(), stamp(&path))).collect();
        Self { stamps, polled: Instant::now(), edited: false, broken: None }
    }

    /// The project anew, if its files have changed and load. If they don't, that is a warning.
    pub async fn reload(&mut self, first: &Project) -> Option<Project> {
        if self.polled.elapsed() < POLL {
            return None;
        }
        self.polled = Instant::now();
        let changed = self.stamps.iter_mut().map(|(path, last)| std::mem::replace(last, stamp(path)) != *last);
        let changing = changed.filter(|changed| *changed).count() > 0;
        let edited = std::mem::replace(&mut self.edited, changing);
        if changing || !(edited || self.broken.as_ref().is_some_and(|(_, at)| at.elapsed() > RETRY)) {
            return None;
        }
        let deployment = first.deployment();
        let loaded = deployment.engine().load(&first.source).await.and_then(|project| {
            if project.deployment().dir() == deployment.dir() {
                return Ok(project);
            }
            let name = project.deployment().project();
            let place = project.deployment().destination();
            Err(Error::config(format!("the files now mean another deployment, {name} on {place}"))
                .with_hint("start `octoctl reconcile` anew to go there"))
        });
        let last = self.broken.take().map(|(error, _)| error);
        match loaded {
            Ok(project) => {
                // The earlier stamps stay, so that an edit during the load is noticed.
                let known = |path: &PathBuf| self.stamps.get(path).copied().unwrap_or_else(|| stamp(path));
                self.stamps = paths(&project).map(|path| (path.clone(), known(&path))).collect();
                Some(project)
            }
            Err(error) => {
                if last.as_ref() != Some(&error) {
                    deployment.site().reporter.warn(error.clone().context("keeping the last good stack"));
                }
                self.broken = Some((error, Instant::now()));
                None
            }
        }
    }
}

fn paths(project: &Project) -> impl Iterator<Item = PathBuf> {
    let stack = project.stack();
    let configs = stack.configs.values().filter_map(|config| config.file.as_ref());
    let secrets = stack.secrets.values().filter_map(|secret| secret.file.as_ref());
    let inputs = stack.services.values().flat_map(|service| &service.octocompose.inputs);
    let named =
        project.loaded.files.iter().chain(configs).chain(secrets).chain(inputs).map(|path| stack.dir.join(path));
    let bound = stack.services.values().flat_map(|service| binds::in_project(stack, service));
    let bound = bound.filter(|(_, usage)| *usage == Usage::Read).map(|(path, _)| path.to_owned());
    let programs = stack.services.values().filter_map(|service| {
        let word = service.argv().into_iter().next().filter(|word| word.contains('/'))?;
        Some(stack.dir.join(service.working_dir.clone().unwrap_or_default()).join(word))
    });
    named.chain(bound).chain(programs)
}

fn stamp(path: &Path) -> Stamp {
    use std::hash::BuildHasher;
    let hasher = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default();
    let mut unseen = vec![path.to_owned()];
    let mut sum = 0u64;
    for _ in 0..MOST_FILES_IN_A_FOLDER {
        let Some(path) = unseen.pop() else { break };
        let Ok(file) = path.metadata() else { continue };
        sum = sum.wrapping_add(hasher.hash_one((file.ino(), file.len(), file.ctime(), file.ctime_nsec())));
        if file.is_dir() {
            unseen.extend(std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
    sum
}
