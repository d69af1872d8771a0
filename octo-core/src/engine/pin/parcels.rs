//! Decides what a relative bind source becomes at a backend on another machine.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Depth, Pinning};
use crate::code::Parcel;
use crate::engine::open;
use crate::model::{AccessMode, Mount, MountKind, Volume, VolumeOptions};
use crate::operator::{Bound, Parcels};
use crate::revision::Revision;
use crate::revision::binds::is_configuration;
use crate::revision::entry::Entry;
use crate::{Environment, Error, Result, files, git, text};

/// What stands for a bound source.
#[derive(Clone)]
enum Standin {
    /// The path of the backend's host that the service has bound so far.
    Kept(PathBuf),
    Content(Arc<Parcel>),
    /// A volume that lasts, with the files to lay over it.
    Volume(Option<Arc<Parcel>>),
}

pub(super) async fn pin(pinning: &Pinning<'_>, entries: &mut [Entry]) -> Result<()> {
    let site = pinning.project.deployment.site();
    let is_projects = |mount: &Mount| pinning.relative_source(mount).is_some();
    let mut last = None;
    for (name, target) in site.targets.iter() {
        let Some(backend) = target.operator.parcels() else { continue };
        let is_concerned = |entry: &&mut Entry| entry.target() == name && entry.service.volumes.iter().any(is_projects);
        let concerned: Vec<&mut Entry> = entries.iter_mut().filter(is_concerned).collect();
        if concerned.is_empty() {
            continue;
        }
        // After `down` the data is still where the last revision had it.
        if pinning.previous.is_none() && last.is_none() {
            last = site.repository.revision(site.repository.state().await?.last_revision()).await.ok().flatten();
        }
        let is_here = target.placement.binds_this_host();
        let mut chooser = Chooser {
            pinning,
            target: name,
            bound: if is_here { vec![] } else { backend.bound().await? },
            backend,
            is_here,
            last: pinning.previous.or(last.as_deref()),
            chosen: BTreeMap::new(),
        };
        for entry in concerned {
            let place = pinning.project.loaded.place(&["services", &entry.name, "volumes"]);
            chooser.replace_sources(entry).await.map_err(|error| error.context(&entry.name).at(place))?;
            refuse_second_version(pinning, entry)?;
        }
    }
    Ok(())
}

/// A volume holds one version of its files, so the services that share it change together.
fn refuse_second_version(pinning: &Pinning<'_>, entry: &Entry) -> Result<()> {
    let Some((previous, selected)) = pinning.previous.zip(pinning.selected) else { return Ok(()) };
    let others = previous.entries.values().filter(|it| !selected.contains(&it.name) && it.target() == entry.target());
    let laid = || entry.parcels.iter().filter(|(key, _)| entry.volumes.contains_key(*key));
    let mut behind = others.filter(|other| laid().any(|(key, id)| other.parcels.get(key).is_some_and(|it| it != id)));
    let Some(other) = behind.find(|other| pinning.stack.services.contains_key(&other.name)) else { return Ok(()) };
    Err(Error::usage(format!("{} and {} share a bound folder whose files have changed", entry.name, other.name))
        .with_hint(format!("name {} too", other.name)))
}

impl Pinning<'_> {
    /// The path that `mount` binds, if the files give it as a relative one.
    fn relative_source<'a>(&self, mount: &'a Mount) -> Option<&'a Path> {
        mount.bound_path().map(Path::new).filter(|source| self.project.resolved.relative.contains(*source))
    }
}

struct Chooser<'a> {
    pinning: &'a Pinning<'a>,
    target: &'a str,
    backend: Arc<dyn Parcels>,
    bound: Vec<Bound>,
    /// The backend has the caller's paths. Then only a volume that another caller has made stands for one.
    is_here: bool,
    last: Option<&'a Revision>,
    chosen: BTreeMap<PathBuf, Option<Standin>>,
}

impl Chooser<'_> {
    async fn replace_sources(&mut self, entry: &mut Entry) -> Result<()> {
        for mount in &mut entry.service.volumes {
            let Some(source) = self.pinning.relative_source(mount).map(Path::to_owned) else { continue };
            let name = self.name_of(&source);
            if !self.chosen.contains_key(&source) {
                let standin = self.choose(&source, &name).await?;
                self.chosen.insert(source.clone(), standin);
            }
            let (key, parcel) = match self.chosen[&source].clone() {
                None => continue,
                Some(Standin::Kept(path)) => (path.display().to_string(), None),
                Some(Standin::Content(parcel)) => (name, Some(parcel)),
                Some(Standin::Volume(parcel)) => {
                    let key = volume_key(&name);
                    entry.volumes.insert(key.clone(), self.volume(&key));
                    // A bound folder hides what the image has there.
                    let options = VolumeOptions { nocopy: true, ..VolumeOptions::default() };
                    (mount.kind, mount.bind, mount.volume) = (Some(MountKind::Volume), None, Some(options));
                    (key, parcel)
                }
            };
            if let Some(parcel) = parcel {
                if self.pinning.depth == Depth::Ensure {
                    self.backend.receive(&parcel).await?;
                }
                entry.parcels.insert(key.clone(), parcel.id.clone());
            }
            mount.source = Some(key);
        }
        Ok(())
    }

    /// What `source` is called in every checkout.
    fn name_of(&self, source: &Path) -> String {
        let cache = open::cache_dir(self.pinning.project.deployment.engine());
        match source.file_name().filter(|_| source.starts_with(cache)) {
            Some(name) => format!("./repos.files/{}", name.display()),
            None => as_written(source, &self.pinning.stack.dir),
        }
    }

    fn volume(&self, key: &str) -> Volume {
        let mut volume = Volume { name: format!("{}_{key}", self.pinning.stack.name), ..Volume::default() };
        // As with the folder that it stands for, an old and a new replica may both have it.
        volume.octocompose.access_mode = Some(AccessMode::ReadWriteMany);
        volume
    }

    /// Each service of this target with each of its relative binds.
    fn binds(&self) -> impl Iterator<Item = (&String, &Mount, &Path)> {
        let services = self.pinning.stack.services.iter().filter(|(_, service)| service.target_name() == self.target);
        let mounts = services.flat_map(|(name, service)| service.volumes.iter().map(move |mount| (name, mount)));
        mounts.filter_map(|(name, mount)| Some((name, mount, self.pinning.relative_source(mount)?)))
    }

    fn is_written(&self, source: &Path) -> bool {
        self.binds().any(|(_, mount, path)| path == source && !mount.read_only)
    }

    fn last_entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.last.into_iter().flat_map(|last| last.entries.values()).filter(|entry| entry.target() == self.target)
    }

    async fn choose(&self, source: &Path, name: &str) -> Result<Option<Standin>> {
        let was_volume = self.last_entries().any(|entry| entry.volumes.contains_key(&volume_key(name)));
        if self.is_here && !was_volume {
            return Ok(None);
        }
        let is_written = self.is_written(source);
        let is_file = source.is_file();
        let may_hold_data = is_written && !(is_file && is_configuration(source));
        if may_hold_data
            && !was_volume
            && let Some(path) = self.bound_so_far(source, name).await?
        {
            return Ok(Some(Standin::Kept(path)));
        }
        let was_content = self.last_entries().any(|entry| entry.parcels.contains_key(name));
        if !source.exists() && !was_volume && (!is_written || was_content) {
            let error = Error::config(format!("{name} doesn't exist, so it can't be sent"));
            return Err(self
                .refuse_nested(source, name)
                .await
                .err()
                .unwrap_or(error.with_hint("create it; for a path of the engine's own host, write an absolute one")));
        }
        self.refuse_nested(source, name).await?;
        if is_file || !(is_written || was_volume) {
            let data = self.data_within(source, name)?;
            let parcel = Parcel::of(name, source, is_written, &|inside| !is_inside_any(&source.join(inside), &data))?;
            return Ok(Some(Standin::Content(Arc::new(parcel))));
        }
        let environment = self.pinning.project.deployment.engine().environment();
        let was_code = self.last_entries().any(|entry| entry.parcels.contains_key(&volume_key(name)));
        let parcel = writable_folder(environment, source, name, was_volume && !was_code).await;
        let parcel = parcel.map_err(|error| match was_code {
            true => Error::config(format!("git tracks no file of {name} here, so nothing tells which are to be sent"))
                .with_hint("deploy from a git checkout, with git installed"),
            false => error,
        });
        Ok(Some(Standin::Volume(parcel?.map(Arc::new))))
    }

    /// The folders in the read-only `source` that a service writes to. A reader sees one only if it binds that too.
    fn data_within(&self, source: &Path, name: &str) -> Result<Vec<&Path>> {
        let is_within = |path: &Path| path != source && path.starts_with(source) && !path.is_file();
        let written = Vec::from_iter(self.binds().filter(|(_, mount, path)| !mount.read_only && is_within(path)));
        for (reader, _, _) in self.binds().filter(|(_, _, path)| *path == source) {
            let is_unseen = |data: &Path| !self.binds().any(|(service, _, path)| service == reader && path == data);
            if let Some((writer, _, data)) = written.iter().find(|(_, _, data)| is_unseen(data)) {
                let data = self.name_of(data);
                return Err(Error::config(format!(
                    "on another machine, {name} wouldn't hold what {writer} writes to {data}"
                ))
                .with_hint(format!("let {reader} bind {data} too, read-only, at its place in there")));
            }
        }
        Ok(written.into_iter().map(|(_, _, data)| data).collect())
    }

    /// Where a service that binds `source` already has it at the backend.
    async fn bound_so_far(&self, source: &Path, name: &str) -> Result<Option<PathBuf>> {
        let tail: PathBuf = Path::new(name).iter().filter(|part| *part != "." && *part != "..").collect();
        let users = Vec::from_iter(self.binds().filter(|(_, _, path)| *path == source));
        for (service, mount, _) in users {
            let is_it = |target: &str, path: &Path| {
                Path::new(target) == Path::new(&mount.target) && path.is_absolute() && path.ends_with(&tail)
            };
            let running = self.bound.iter().find(|it| it.service == *service && is_it(&it.target, &it.source));
            if let Some(bound) = running {
                // The engine has made an empty folder for a file that it didn't have.
                let is_mistake = source.is_file() && !self.backend.is_file(bound).await?;
                return Ok(Some(bound.source.clone()).filter(|_| !is_mistake));
            }
            let mounts = self.last_entries().filter(|it| it.name == *service).flat_map(|it| &it.service.volumes);
            let mut paths = mounts.filter_map(|it| Some((&it.target, Path::new(it.bound_path()?))));
            // The path of this very checkout can only be that mistake.
            let is_mistake = |path: &Path| source.is_file() && path == source;
            if let Some((_, path)) = paths.find(|(target, path)| is_it(target, path) && !is_mistake(path)) {
                return Ok(Some(path.to_owned()));
            }
        }
        Ok(None)
    }

    /// Refuses data that lies in a folder which a service writes to. At the backend the two would be apart.
    async fn refuse_nested(&self, source: &Path, name: &str) -> Result<()> {
        let environment = self.pinning.project.deployment.engine().environment();
        let is_written = self.is_written(source);
        let outer =
            self.binds().filter(|(_, mount, path)| !mount.read_only && *path != source && source.starts_with(path));
        for (writer, _, folder) in Vec::from_iter(outer) {
            // A folder of code may have data of its own below it, and files that are sent like the rest of it.
            let is_code = !git::tracked(environment, folder).await.is_empty();
            if is_code && (is_written || source.is_file() || !git::tracked(environment, source).await.is_empty()) {
                continue;
            }
            let message =
                format!("{name} lies in {}, which {writer} writes to on another machine", self.name_of(folder));
            return Err(Error::config(message).with_hint("bind the same folder in both, or use a named volume"));
        }
        Ok(())
    }
}

/// `source` as a file in the folder `stack_dir` would name it, such as `./data`.
pub(in crate::engine) fn as_written(source: &Path, stack_dir: &Path) -> String {
    files::join(Path::new("."), &files::relative(source, stack_dir)).display().to_string()
}

/// Whether `path` is something in one of `folders`, and not that itself, where its mount needs it.
pub(in crate::engine) fn is_inside_any(path: &Path, folders: &[&Path]) -> bool {
    folders.iter().any(|folder| path != *folder && path.starts_with(folder))
}

/// The files that a folder which is bound writable takes to another machine: those that git tracks. It is an error if
/// it has others, unless the folder `is_data` there already.
pub(in crate::engine) async fn writable_folder(
    environment: &Environment,
    source: &Path,
    name: &str,
    is_data: bool,
) -> Result<Option<Parcel>> {
    let tracked = git::tracked(environment, source).await;
    if !tracked.is_empty() {
        let wanted: BTreeSet<&Path> = tracked.iter().flat_map(|file| file.ancestors()).collect();
        return Parcel::of(name, source, false, &|path| wanted.contains(path)).map(Some);
    }
    let is_empty = !source.exists() || source.read_dir().is_ok_and(|mut inside| inside.next().is_none());
    if is_empty || is_data || git::ignores_all(environment, source).await {
        return Ok(None);
    }
    Err(Error::config(format!("{name} is bound writable on another machine, and may hold code or data"))
        .with_hint("to send its files, add `:ro`; for data that lasts there, use a named volume"))
}

/// The key of the volume that stands for the folder `name`.
fn volume_key(name: &str) -> String {
    let label = text::dns_label(&format!("bound-{}", name.trim_start_matches(['.', '/'])));
    format!("{label}-{}", &text::sha256(name)[..6])
}
