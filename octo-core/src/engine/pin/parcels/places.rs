//! Finds the path of the backend's host at which a bound source has its data already.

use std::path::{Path, PathBuf};

use super::{Chooser, volume_key};
use crate::engine::pin::{Depth, Pinning};
use crate::model::Mount;
use crate::operator::Bound;
use crate::{Result, config, files, git};

impl Pinning<'_> {
    /// What every caller calls the source of `mount`, if that is made of the caller's own home or folder.
    pub(super) fn callers_source(&self, mount: &Mount) -> Option<String> {
        let source = Path::new(mount.bound_path()?);
        let environment = &self.project.loaded.environment;
        let below = |word: &str, variable: &str| {
            let folder = config::clean(Path::new(environment.non_empty(variable).filter(|it| *it != "/")?));
            let inside = source.strip_prefix(folder).ok()?;
            Some(files::join(Path::new(word), inside).display().to_string())
        };
        let resolved = &self.project.resolved;
        if resolved.in_home.contains(source) {
            return below("~", "HOME");
        }
        let is_made = resolved.from_variables.iter().any(|text| text.split(':').next().map(Path::new) == Some(source));
        is_made.then(|| below("$PWD", "PWD").or_else(|| below("~", "HOME"))).flatten()
    }
}

impl Chooser<'_> {
    /// Where `source` has been bound at the backend so far.
    pub(super) async fn place_so_far(&self, source: &Path, name: &str) -> Result<Option<PathBuf>> {
        let tail: PathBuf = Path::new(name).iter().skip(1).filter(|part| *part != "..").collect();
        let services = &self.pinning.stack.services;
        let users =
            Vec::from_iter(self.mounts().filter(|(_, mount)| mount.bound_path().map(Path::new) == Some(source)));
        let is_it = |bound: &Bound| {
            // One that has left the files may have been renamed.
            let is_by = |service: &String| bound.service == *service || !services.contains_key(&bound.service);
            let is_at = |mount: &Mount| Path::new(&bound.target) == Path::new(&mount.target);
            let is_used = users.iter().any(|(service, mount)| is_by(service) && is_at(mount));
            is_used && bound.source.is_absolute() && bound.source.ends_with(&tail)
        };
        let recorded = self.backend.place_of(name).await?;
        let running = self.bound.get_or_try_init(|| self.backend.bound()).await?.iter().find(|bound| is_it(bound));
        let running = running.map(|bound| bound.source.clone());
        if recorded.is_some() && (running.is_none() || running == recorded) {
            return Ok(recorded);
        }
        let Some(path) = running.or_else(|| self.last_bound().find(is_it).map(|bound| bound.source)) else {
            return Ok(None);
        };
        // The engine makes an empty folder for a file that it doesn't have.
        if source.is_file() && !self.backend.look_at(&path).await?.is_some_and(|found| found.is_file) {
            return Ok(recorded);
        }
        self.keep(name, path).await.map(Some)
    }

    /// The data that Compose has left for `source`, if it was run from this folder and is down.
    pub(super) async fn left_by_compose(&self, source: &Path, name: &str) -> Result<Option<PathBuf>> {
        let site = self.pinning.project.deployment.site();
        let key = volume_key(name);
        let is_placeholder =
            |file: &PathBuf| file.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"."));
        let is_code = !git::tracked(&site.surroundings.environment, source).await.iter().all(is_placeholder);
        if is_code || !site.target(self.target)?.lacks_volume(&key, &self.volume(&key)).await? {
            return Ok(None);
        }
        let found = self.backend.look_at(source).await?;
        if found.is_none_or(|found| found.is_empty || found.is_anothers || found.is_file != source.is_file()) {
            return Ok(None);
        }
        site.reporter.note(format!("{name} stays {} on the server, which has data there", source.display()));
        self.keep(name, source.to_owned()).await.map(Some)
    }

    /// A revision may lose the service, and the next caller may have another folder, so the backend remembers it.
    pub(super) async fn keep(&self, name: &str, path: PathBuf) -> Result<PathBuf> {
        if self.pinning.depth == Depth::Ensure {
            self.backend.keep_place(name, &path).await?;
        }
        Ok(path)
    }

    fn last_bound(&self) -> impl Iterator<Item = Bound> {
        self.last_entries().flat_map(|entry| {
            entry.service.volumes.iter().filter_map(|mount| {
                let source = mount.bound_path()?.into();
                Some(Bound { service: entry.name.clone(), source, target: mount.target.clone() })
            })
        })
    }
}
