//! What a bound source is called at the backend. Its data goes by that, so it is the same for every caller, and stays
//! when the source is spelled anew.

use std::path::{Path, PathBuf};

use super::{Chooser, as_written, volume_key};
use crate::engine::open;
use crate::engine::pin::Pinning;
use crate::model::Mount;
use crate::{Error, Result, config, files};

/// How many folders up or down a stack's file is followed.
const DEPTHS: usize = 4;

impl Pinning<'_> {
    /// What every caller calls the source of `mount`, if that is made of the caller's own home or folder.
    pub(super) fn callers_source(&self, mount: &Mount) -> Option<String> {
        let source = Path::new(mount.bound_path()?);
        let below = |variable: &str| {
            let folder = self.project.loaded.environment.non_empty(variable).filter(|folder| *folder != "/")?;
            source.strip_prefix(config::clean(Path::new(folder))).ok()
        };
        let in_home = || Some(files::join(Path::new("~"), below("HOME")?).display().to_string());
        let resolved = &self.project.resolved;
        if resolved.in_home.contains(source) {
            return in_home();
        }
        let is_made = resolved.from_variables.iter().any(|text| text.split(':').next().map(Path::new) == Some(source));
        is_made.then(|| below("PWD").map(|_| as_written(source, &self.stack.dir)).or_else(in_home)).flatten()
    }
}

impl Chooser<'_> {
    /// The path that `mount` binds, if that is the project's: a relative one, or one that was until it was spelled anew.
    pub(super) fn projects_source<'a>(&self, mount: &'a Mount) -> Option<&'a Path> {
        if self.is_cluster {
            return mount.bound_path().map(Path::new).filter(|source| self.pinning.project.is_own_path(source));
        }
        let respelled = || {
            let source = Path::new(mount.bound_path()?);
            self.pinning.callers_source(mount).filter(|_| self.has_standin(&self.name_of(source))).map(|_| source)
        };
        self.pinning.relative_source(mount).or_else(respelled)
    }

    fn has_standin(&self, name: &str) -> bool {
        self.had_parcel(name) || self.was_volume(name)
    }

    pub(super) fn name_of(&self, source: &Path) -> String {
        let cache = open::cache_dir(self.pinning.project.deployment.engine());
        if let Some(name) = source.file_name().filter(|_| source.starts_with(cache)) {
            return format!("./repos.files/{}", name.display());
        }
        let seen_from = |dir: &Path| {
            let written = as_written(source, dir);
            let earlier = self.places.get(&written).filter(|place| place.is_relative());
            earlier.map_or(written, |earlier| earlier.display().to_string())
        };
        let is_known = |name: &String| self.has_standin(name) || self.places.contains_key(name);
        let name = seen_from(&self.pinning.stack.dir);
        if is_known(&name) {
            return name;
        }
        // The stack's file may have moved to another folder, and still mean this one.
        let before_move = self.last.map(|last| seen_from(&last.stack.dir)).filter(is_known);
        before_move.or_else(|| self.name_at_other_depth(source, &name)).unwrap_or(name)
    }

    /// For a move in another caller's checkout: the same name with more or fewer `..`, which a service that binds
    /// `source` has had at that very place, and none has now.
    fn name_at_other_depth(&self, source: &Path, name: &str) -> Option<String> {
        let tail = name.trim_start_matches("./").trim_start_matches("../");
        let is_bound_now = |name: &String| {
            let mut sources = self.mounts().filter_map(|(_, mount)| mount.bound_path());
            sources.any(|source| as_written(Path::new(source), &self.pinning.stack.dir) == *name)
        };
        let was_here = |name: &String| {
            let keys =
                [Some(name.clone()), Some(volume_key(name)), self.places.get(name).map(|it| it.display().to_string())];
            self.users_of(source).any(|(service, mount)| {
                let mut earlier =
                    self.last_entries().filter(|it| it.name == *service).flat_map(|it| &it.service.volumes);
                earlier.any(|it| it.target == mount.target && it.source.is_some() && keys.contains(&it.source))
            })
        };
        let names = (0..=DEPTHS).map(|depth| format!("./{}{tail}", "../".repeat(depth)));
        names.filter(|name| !is_bound_now(name)).find(was_here)
    }

    /// Has the backend remember that `source` goes by an earlier `name`.
    pub(super) async fn keep_name(&self, source: &Path, name: &str) -> Result<()> {
        let written = as_written(source, &self.pinning.stack.dir);
        if written == name || name.starts_with("./repos.files/") {
            return Ok(());
        }
        if self.binds().any(|(_, _, other)| other != source && self.name_of(other) == name) {
            return Err(Error::config(format!("{written} has its data on the server as {name}, which is bound too"))
                .with_hint(format!("give the folder {name} another name")));
        }
        if !self.places.contains_key(&written) {
            self.pinning
                .project
                .deployment
                .site()
                .reporter
                .note(format!("{written} goes on with what {name} has on the server"));
        }
        self.keep(&written, PathBuf::from(name)).await.map(drop)
    }
}
