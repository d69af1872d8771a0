//! Finds the path of the backend's host at which a bound source has its data already.

use std::path::{Path, PathBuf};

use super::{Chooser, volume_key};
use crate::engine::pin::Depth;
use crate::model::Mount;
use crate::operator::Bound;
use crate::{Error, Result, git};

impl Chooser<'_> {
    /// Where `source` has been bound at the backend so far.
    pub(super) async fn place_so_far(&self, source: &Path, name: &str) -> Result<Option<PathBuf>> {
        let places = &self.places;
        let recorded = places.get(name).filter(|place| place.is_absolute()).cloned();
        if self.is_here || self.is_cluster {
            return Ok(recorded);
        }
        let tail: PathBuf = Path::new(name).iter().skip(1).filter(|part| *part != "..").collect();
        let users = Vec::from_iter(self.users_of(source));
        let fits = |bound: &Bound| {
            let is_anothers =
                places.values().any(|path| *path == bound.source) && recorded.as_ref() != Some(&bound.source);
            bound.source.is_absolute() && bound.source.ends_with(&tail) && !is_anothers
        };
        let is_at = |bound: &Bound, mount: &Mount| Path::new(&bound.target) == Path::new(&mount.target);
        let is_own =
            |bound: &&Bound| users.iter().any(|(service, mount)| bound.service == **service && is_at(bound, mount));
        // One that has left the files may have been renamed.
        let was_own = |bound: &&Bound| {
            let stack = self.pinning.stack;
            let has_left = !stack.services.contains_key(&bound.service) && !stack.inactive.contains(&bound.service);
            has_left && users.iter().any(|(_, mount)| is_at(bound, mount))
        };
        let running = self.bound.get_or_try_init(|| self.backend.bound()).await?;
        let last = Vec::from_iter(self.last_bound().filter(|_| recorded.is_none()));
        let known = || running.iter().chain(&last).filter(|bound| fits(bound));
        let found = known().find(is_own).or_else(|| known().find(was_own).filter(|_| recorded.is_none()));
        let Some(path) = found.map(|bound| bound.source.clone()).filter(|path| recorded.as_ref() != Some(path)) else {
            return Ok(recorded);
        };
        // The engine makes an empty folder for a file that it doesn't have.
        if source.is_file() && !self.backend.look_at(&path).await?.is_some_and(|found| found.is_file) {
            return Ok(recorded);
        }
        // It was a volume before the files named that path, and is meant to be that again.
        if recorded.is_none() && self.has_volume(name).await? {
            return Ok(None);
        }
        self.adopt(name, path).await.map(Some)
    }

    async fn has_volume(&self, name: &str) -> Result<bool> {
        let (target, key) = (self.pinning.project.deployment.site().target(self.target)?, volume_key(name));
        Ok(!target.lacks_volume(&key, &self.volume(&key)).await?)
    }

    /// Whether git tracks more in the folder `source` than hidden files, which only keep it there.
    pub(super) async fn is_code(&self, source: &Path) -> bool {
        let is_hidden = |file: &PathBuf| file.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"."));
        !git::tracked(self.pinning.project.deployment.engine().environment(), source).await.iter().all(is_hidden)
    }

    /// The data that Compose has left for `source`, if it was run from this folder and is down.
    pub(super) async fn left_by_compose(&self, source: &Path, name: &str) -> Result<Option<PathBuf>> {
        if self.is_cluster || self.has_volume(name).await? {
            return Ok(None);
        }
        let found = self.backend.look_at(source).await?;
        if found.is_none_or(|found| found.is_empty || found.is_anothers || found.is_file != source.is_file()) {
            return Ok(None);
        }
        if self.is_code(source).await {
            let warning =
                Error::failed(format!("{name} gets your files, and not those in {} on the server", source.display()));
            let hint = "if a service has data there, copy it, or bind that absolute path";
            self.pinning.project.deployment.site().reporter.warn(warning.with_hint(hint));
            return Ok(None);
        }
        self.adopt(name, source.to_owned()).await.map(Some)
    }

    async fn adopt(&self, name: &str, path: PathBuf) -> Result<PathBuf> {
        let reporter = &self.pinning.project.deployment.site().reporter;
        reporter.note(format!("{name} stays {} on the server, where it has been bound", path.display()));
        self.keep(name, path).await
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
