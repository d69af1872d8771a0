//! Decides what a relative bind source becomes at a backend on another machine.

mod names;
mod overlays;
mod places;
mod sources;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::OnceCell;

pub(in crate::engine) use self::overlays::refuse_one_off;
use self::overlays::refuse_second_version;
pub(in crate::engine) use self::sources::{
    access_to, as_written, is_inside_any, not_sent, under_running, writable_folder,
};
use super::{Depth, Pinning};
use crate::code::{self, Access, Parcel};
use crate::engine::repeats::Repeats;
use crate::model::{AccessMode, Map, Mount, MountKind, Volume, VolumeOptions};
use crate::operator::{Bound, Parcels, STANDS_FOR_PATH, SentFile};
use crate::revision::Revision;
use crate::revision::binds::is_configuration;
use crate::revision::entry::Entry;
use crate::state::repository::unless_damaged;
use crate::{Environment, Error, Result, git, text};

/// Begins the key of a volume that stands for a folder.
pub(in crate::engine) const STANDIN_PREFIX: &str = "bound-";

/// What a file is called in the volume that stands for it.
const SEEDED_FILE: &str = "file";

/// What stands for a bound source.
#[derive(Clone)]
enum Standin {
    /// The path of the backend's host that the service has bound so far.
    Kept(PathBuf),
    Content(Arc<Parcel>),
    /// The id of a file that was sent earlier, and is a service's data by now.
    Data(String),
    /// A volume that lasts, with the files to lay over it.
    Volume(Option<Arc<Parcel>>),
    /// A file in a volume that lasts, with its first content. Once that has been sent, no other takes its place.
    Seeded(Seed),
}

#[derive(Clone)]
enum Seed {
    New(Arc<Parcel>),
    Sent(String),
}

pub(super) async fn pin(pinning: &Pinning<'_>, repeats: &Repeats, entries: &mut [Entry]) -> Result<()> {
    let site = pinning.project.deployment.site();
    let is_projects = |mount: &Mount| {
        let is_in_folder = mount.bound_path().is_some_and(|source| pinning.project.is_own_path(Path::new(source)));
        is_in_folder || pinning.callers_source(mount).is_some()
    };
    let mut last = None;
    for (name, target) in site.targets.iter() {
        let Some(backend) = target.operator.parcels() else { continue };
        let is_concerned = |entry: &&mut Entry| entry.target() == name && entry.service.volumes.iter().any(is_projects);
        let concerned: Vec<&mut Entry> = entries.iter_mut().filter(is_concerned).collect();
        if concerned.is_empty() {
            continue;
        }
        // After `down` the data is still where the last revision had it.
        if pinning.previous.is_none() && last.is_none() && !pinning.depth.is_rendering() {
            let number = site.repository.state().await?.last_revision();
            last = unless_damaged(site.repository.revision(number).await)?;
        }
        let is_here = target.placement.binds_this_host();
        let mut chooser = Chooser {
            pinning,
            repeats,
            target: name,
            bound: OnceCell::new(),
            places: backend.places().await?,
            backend,
            is_here,
            is_cluster: target.placement.capabilities.registry,
            last: pinning.previous.or(last.as_deref()),
            chosen: BTreeMap::new(),
        };
        for entry in concerned {
            let place = pinning.project.loaded.place(&["services", &entry.name, "volumes"]);
            chooser.replace_sources(entry).await.map_err(|error| error.context(&entry.name).at(place))?;
            refuse_second_version(pinning, entry)?;
        }
    }
    entries.iter().for_each(|entry| tell_left_volumes(pinning, entry));
    Ok(())
}

/// Warns of the data that a service had in a volume which stood for a folder, if it gets something else there.
fn tell_left_volumes(pinning: &Pinning<'_>, entry: &Entry) {
    let Some((previous, before)) = pinning.previous.zip(pinning.before(&entry.name)) else { return };
    let site = pinning.project.deployment.site();
    let Ok(target) = site.target(before.target()) else { return };
    for mount in &before.service.volumes {
        let key = mount.named_volume().filter(|key| !previous.stack.volumes.contains_key(*key));
        // Binding only a part of the folder gives that part a new volume too.
        let is_within = |now: &&Mount| Path::new(&now.target).starts_with(&mount.target);
        let outermost = entry.service.volumes.iter().filter(is_within).min_by_key(|now| now.target.len());
        let is_replaced = outermost.is_some_and(|now| now.source != mount.source);
        if let Some((key, volume)) = key.and_then(|key| before.volumes.get_key_value(key)).filter(|_| is_replaced) {
            let name = target.operator.volume_name(key, volume);
            let message = format!(
                "{} gets other content at {}; what it has there stays in the volume {name}",
                entry.name, mount.target
            );
            site.reporter.warn(Error::failed(message).with_hint("to go on with that data, bind the folder as before"));
        }
    }
}

impl Pinning<'_> {
    /// The path that `mount` binds, if the files give it as a relative one.
    pub(super) fn relative_source<'a>(&self, mount: &'a Mount) -> Option<&'a Path> {
        mount.bound_path().map(Path::new).filter(|source| self.project.resolved.relative.contains(*source))
    }
}

struct Chooser<'a> {
    pinning: &'a Pinning<'a>,
    repeats: &'a Repeats,
    target: &'a str,
    backend: Arc<dyn Parcels>,
    bound: OnceCell<Vec<Bound>>,
    /// By name: the path of the backend's host that stands for a source. A relative one is an earlier name of it.
    places: Map<PathBuf>,
    /// The backend has the caller's paths. Then one gives way only to data that other callers' services have.
    is_here: bool,
    /// The backend has no one host, on which data could have been left or a file be written to.
    is_cluster: bool,
    last: Option<&'a Revision>,
    chosen: BTreeMap<PathBuf, Option<Standin>>,
}

impl Chooser<'_> {
    async fn replace_sources(&mut self, entry: &mut Entry) -> Result<()> {
        for mount in &mut entry.service.volumes {
            let Some(source) = self.projects_source(mount).map(Path::to_owned) else {
                self.keep_callers_source(mount).await?;
                continue;
            };
            let name = self.name_of(&source);
            if !self.chosen.contains_key(&source) {
                self.keep_name(&source, &name).await?;
                let standin = self.choose(&source, &name).await?;
                self.chosen.insert(source.clone(), standin);
            }
            if self.is_cluster {
                self.tell_difference(&entry.name, mount, &source, &name);
            }
            let (key, parcel) = match self.chosen[&source].clone() {
                None => continue,
                Some(Standin::Kept(path)) => (path.display().to_string(), None),
                Some(Standin::Content(parcel)) => (name, Some(parcel)),
                Some(Standin::Data(id)) => {
                    entry.parcels.insert(name.clone(), id);
                    (name, None)
                }
                Some(Standin::Volume(parcel)) => {
                    let key = self.mount_volume(&name, mount, None);
                    entry.volumes.insert(key.clone(), self.volume(&key));
                    (key, parcel)
                }
                Some(Standin::Seeded(seed)) => {
                    let key = self.mount_volume(&name, mount, Some(SEEDED_FILE));
                    entry.volumes.insert(key.clone(), self.volume(&key));
                    match seed {
                        Seed::New(parcel) => (key, Some(parcel)),
                        Seed::Sent(id) => {
                            entry.parcels.insert(key.clone(), id);
                            (key, None)
                        }
                    }
                }
            };
            if let Some(mut parcel) = parcel {
                if self.is_cluster {
                    let secrets = self.pinning.stack.secrets.values().filter_map(|secret| secret.file.clone());
                    let own = Arc::make_mut(&mut parcel);
                    own.secrets = secrets.collect();
                    own.secret_values = self.repeats.0.iter().map(|(_, value)| value.clone()).collect();
                    own.untracked = first_untracked(self.pinning.project.deployment.engine().environment(), own).await;
                }
                if self.pinning.depth != Depth::Look {
                    self.backend.receive(&parcel).await?;
                }
                entry.parcels.insert(key.clone(), parcel.id.clone());
                entry.rendered_parcels.extend((self.pinning.depth.is_rendering()).then_some(parcel));
            }
            mount.source = Some(key);
        }
        Ok(())
    }

    /// Warns where a writable bind doesn't give a service on a cluster what it has on this machine.
    fn tell_difference(&self, service: &str, mount: &Mount, source: &Path, name: &str) {
        let has_entries = || source.read_dir().is_ok_and(|mut entries| entries.next().is_some());
        let warning = match &self.chosen[source] {
            Some(Standin::Content(_)) if !mount.read_only => {
                Error::config(format!("{service}: {} is a read-only copy on Kubernetes", mount.target))
                    .with_hint("add `:ro`; if the service writes there, bind its folder or use a named volume")
            }
            Some(Standin::Volume(None)) if !self.was_volume(name) && has_entries() => {
                Error::config(format!("{service}: what {name} holds here is not sent, and its volume starts empty"))
                    .with_hint("copy your data into it with `octoctl exec` or `kubectl cp`")
            }
            _ => return,
        };
        self.pinning.project.deployment.site().reporter.warn(warning);
    }

    /// Makes `mount` one of the volume that stands for `name`, and gives that volume's key.
    fn mount_volume(&self, name: &str, mount: &mut Mount, subpath: Option<&str>) -> String {
        mount.kind = Some(MountKind::Volume);
        mount.bind = None;
        // A bound folder hides what the image has there.
        let subpath = subpath.map(str::to_owned);
        mount.volume = Some(VolumeOptions { nocopy: true, subpath, ..VolumeOptions::default() });
        volume_key(name)
    }

    /// A path made of the caller's home or folder stays as the first caller had it, since its data is there.
    async fn keep_callers_source(&self, mount: &mut Mount) -> Result<()> {
        let Some((name, source)) = self.pinning.callers_source(mount).zip(mount.bound_path().map(PathBuf::from)) else {
            return Ok(());
        };
        let place = match self.place_so_far(&source, &name).await? {
            Some(place) => place,
            None if self.is_here => return Ok(()),
            None => self.keep(&name, source).await?,
        };
        mount.source = Some(place.display().to_string());
        Ok(())
    }

    fn volume(&self, key: &str) -> Volume {
        let mut volume = Volume { name: format!("{}_{key}", self.pinning.stack.name), ..Volume::default() };
        // As with the folder that it stands for, an old and a new replica may both have it. Few clusters offer that.
        volume.octocompose.access_mode = (!self.is_cluster).then_some(AccessMode::ReadWriteMany);
        volume.labels.extend(self.is_cluster.then(|| (STANDS_FOR_PATH.to_owned(), "true".to_owned())));
        volume
    }

    /// Each service of this target with each of its mounts.
    fn mounts(&self) -> impl Iterator<Item = (&String, &Mount)> {
        let services = self.pinning.stack.services.iter().filter(|(_, service)| service.target_name() == self.target);
        services.flat_map(|(name, service)| service.volumes.iter().map(move |mount| (name, mount)))
    }

    /// Those of them that bind a relative source.
    fn binds(&self) -> impl Iterator<Item = (&String, &Mount, &Path)> {
        self.mounts().filter_map(|(name, mount)| Some((name, mount, self.projects_source(mount)?)))
    }

    /// Those of them that bind `source`.
    fn users_of(&self, source: &Path) -> impl Iterator<Item = (&String, &Mount)> {
        self.mounts().filter(move |(_, mount)| mount.bound_path().map(Path::new) == Some(source))
    }

    fn is_written(&self, source: &Path) -> bool {
        self.users_of(source).any(|(_, mount)| !mount.read_only)
    }

    fn was_volume(&self, name: &str) -> bool {
        self.last_entries().any(|entry| entry.volumes.contains_key(&volume_key(name)))
    }

    fn had_parcel(&self, key: &str) -> bool {
        self.last_entries().any(|entry| entry.parcels.contains_key(key))
    }

    fn last_entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.last.into_iter().flat_map(|last| last.entries.values()).filter(|entry| entry.target() == self.target)
    }

    async fn choose(&self, source: &Path, name: &str) -> Result<Option<Standin>> {
        let (was_volume, was_content) = (self.was_volume(name), self.had_parcel(name));
        let is_written = self.is_written(source);
        let is_file = source.is_file();
        let may_hold_data = is_written && !(is_file && is_configuration(source)) && !was_volume;
        if may_hold_data && let Some(path) = self.place_so_far(source, name).await? {
            if !self.is_here && self.is_code(source).await {
                let warning = Error::failed(format!(
                    "your files of {name} are not sent, since it stays {} there",
                    path.display()
                ));
                let hint = "to send them, bind them with `:ro`, apart from the data";
                self.pinning.project.deployment.site().reporter.warn(warning.with_hint(hint));
            }
            return Ok(Some(Standin::Kept(path)));
        }
        if self.is_here && !was_volume && !(may_hold_data && was_content) {
            return Ok(None);
        }
        let environment = self.pinning.project.deployment.engine().environment();
        let access = access_to(environment, source, is_written).await;
        if self.is_cluster
            && let Some(seed) = self.seed(source, name, access)?
        {
            return Ok(Some(Standin::Seeded(seed)));
        }
        if may_hold_data
            && access == Access::Own
            && let Some(id) = self.data_so_far(source, name).await?
        {
            return Ok(Some(Standin::Data(id)));
        }
        if self.is_here && !was_volume {
            return Ok(None);
        }
        let may_be_left = may_hold_data && !was_content && (!is_file || access == Access::Own);
        if may_be_left && let Some(path) = self.left_by_compose(source, name).await? {
            return Ok(Some(Standin::Kept(path)));
        }
        if !source.exists() && !was_volume && (!is_written || was_content) {
            let error = Error::config(format!("{name} doesn't exist, so it can't be sent"));
            return Err(self.refuse_nested(source, name).await.err().unwrap_or(
                error.with_hint("create it; for a path of the machine that runs it, write an absolute one"),
            ));
        }
        self.refuse_nested(source, name).await?;
        if is_file || !(is_written || was_volume) {
            let data = self.data_within(source, name)?;
            let parcel = Parcel::of(name, source, access, &|inside| !is_inside_any(&source.join(inside), &data))?;
            return Ok(Some(Standin::Content(Arc::new(parcel))));
        }
        let was_code = self.had_parcel(&volume_key(name));
        let parcel = writable_folder(environment, source, name, was_volume && !was_code).await;
        let parcel = parcel.map_err(|error| match was_code {
            true => Error::config(format!("git tracks no file of {name} here, so nothing tells which are to be sent"))
                .with_hint("deploy from a git checkout, with git installed"),
            false => error,
        });
        Ok(Some(Standin::Volume(parcel?.map(Arc::new))))
    }

    /// On a cluster: the first content of the file `source`, if that is a service's data.
    fn seed(&self, source: &Path, name: &str, access: Access) -> Result<Option<Seed>> {
        let key = volume_key(name);
        let is_seeded = |mount: &Mount| {
            mount.source.as_ref() == Some(&key)
                && mount.volume.as_ref().is_some_and(|options| options.subpath.is_some())
        };
        let mut holders = self.last_entries().filter(|entry| entry.service.volumes.iter().any(is_seeded));
        let sent = holders.find_map(|entry| entry.parcels.get(&key));
        let is_data = source.is_file() && access == Access::Own;
        let own = || Parcel::of(name, source, Access::Own, &|_| true);
        match sent {
            Some(id) if is_data || !source.exists() => {
                if is_data && !code::is_data(source) && own()?.id != *id {
                    self.pinning.project.deployment.site().reporter.warn(not_sent(name));
                }
                Ok(Some(Seed::Sent(id.clone())))
            }
            _ if is_data => Ok(Some(Seed::New(Arc::new(own()?)))),
            _ => Ok(None),
        }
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

    /// The version of the file `source` to go on with, if one at the backend holds a service's data.
    async fn data_so_far(&self, source: &Path, name: &str) -> Result<Option<String>> {
        let versions = self.backend.versions_of(name).await?;
        let in_use =
            versions.iter().find(|it| self.last_entries().any(|entry| entry.parcels.get(name) == Some(&it.id)));
        // A database may have its rows in a journal, and write them only when it stops.
        let own = in_use.filter(|version| version.written.is_some() || code::is_data(source));
        let Some(data) = own.or(SentFile::with_data(&versions)) else { return Ok(None) };
        // The name of a database says as much, and it may be too large to read at each start.
        if source.is_file() && !code::is_data(source) {
            let is_known = |access| Parcel::of(name, source, access, &|_| true).map(|it| it.id == data.id);
            if !is_known(if data.is_own { Access::Own } else { Access::Write })? {
                self.pinning.project.deployment.site().reporter.warn(not_sent(name));
            }
        }
        // After a rollback the revision names an earlier version, and the service has its data all the same.
        Ok(Some(in_use.filter(|version| version.is_own).unwrap_or(data).id.clone()))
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

async fn first_untracked(environment: &Environment, parcel: &Parcel) -> Option<PathBuf> {
    // Only in a repository does it say something of a file that git lacks it.
    git::Checkout::around(&parcel.root)?;
    if parcel.root.is_file() {
        return (!git::tracks(environment, &parcel.root).await).then(|| parcel.root.clone());
    }
    let tracked = git::tracked(environment, &parcel.root).await;
    let untracked = parcel.items.iter().find(|item| item.hash().is_some() && !tracked.contains(&item.path))?;
    Some(parcel.root.join(&untracked.path))
}

/// The key of the volume that stands for the folder `name`.
fn volume_key(name: &str) -> String {
    let label = text::dns_label(&format!("{STANDIN_PREFIX}{}", name.trim_start_matches(['.', '/'])));
    format!("{label}-{}", &text::sha256(name)[..6])
}
