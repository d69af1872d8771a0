//! The life of a copy: how a worktree gets one, how its ports are settled, and how it goes without a trace.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::pin::Depth;
use super::volume_names::uses_in;
use super::whereabouts::Whereabouts;
use super::{CopyListing, Deployment, DownOptions, Engine, Project, open, origin, project};
use crate::config::copies::{LONGEST_NAME, Ports, Registry, SEPARATOR, Worktree, no_port_left};
use crate::config::{self, Source};
use crate::drive::helpers::{Helper, Launcher};
use crate::drive::ports::is_free;
use crate::git::Checkout;
use crate::model::{Volume, default_image_name};
use crate::state::repository::unless_damaged;
use crate::{Error, ErrorKind, Result, files};

pub(super) fn for_worktree(engine: &Engine, source: &Source) -> Result<Option<String>> {
    let located = config::locate(source, engine.environment());
    let is_open = located.copy.is_none() && source.project.is_none() && !located.origin.files.is_empty();
    let Some(checkout) = Checkout::around(&located.dir).filter(|checkout| checkout.is_linked && is_open) else {
        return Ok(None);
    };
    let records = Vec::from_iter(open::records(engine).into_iter().map(|(_, record)| record));
    // Later commands would no longer find it.
    if records.iter().any(|it| it.copy.is_none() && !it.is_down && it.origin().is_in(&located.dir)) {
        return Ok(None);
    }
    let registry = Registry::in_state(engine.state_dir());
    let _lock = registry.lock()?;
    let mut taken = BTreeSet::from_iter(
        registry
            .worktrees()
            .into_iter()
            .filter(|it| it.checkout != checkout.id && it.checkout.exists())
            .map(|it| it.copy),
    );
    let elsewhere = records.into_iter().filter(|it| it.checkout.as_ref() != Some(&checkout.id));
    taken.extend(elsewhere.filter_map(|record| record.copy));
    let stem = name_of(&checkout);
    let numbered = (2..).map(|number| format!("{stem}-{number}"));
    let copy = std::iter::once(stem.clone()).chain(numbered).find(|name| !taken.contains(name)).unwrap_or(stem.clone());
    registry.set_worktree(&Worktree::new(&checkout, &located.dir, copy.clone()))?;
    Ok(Some(copy))
}

/// The words of a worktree's folder, without those that the main one's has too. It leaves room for a number.
fn name_of(checkout: &Checkout) -> String {
    let words = |folder: &Path| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        Vec::from_iter(name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty()).map(str::to_owned))
    };
    let own = words(&checkout.top);
    let mut name = own.strip_prefix(words(&checkout.main_folder()).as_slice()).unwrap_or(&own).join("-");
    name.truncate(LONGEST_NAME - 4);
    Some(name.trim_end_matches('-')).filter(|name| !name.is_empty()).unwrap_or("worktree").to_owned()
}

/// `project` with the ports that its copy has had so far, whoever chose them, and with free ones for the rest.
pub(super) async fn with_own_ports(project: &Project, depth: Depth) -> Result<Cow<'_, Project>> {
    let site = project.deployment.site();
    if !site.project.contains(SEPARATOR) {
        return Ok(Cow::Borrowed(project));
    }
    let last =
        unless_damaged(async { site.repository.revision(site.repository.state().await?.last_revision()).await }.await)?;
    let stored = last.as_ref().and_then(|last| last.stack.copy.as_ref());
    let copy = match (project.loaded.copy(), stored) {
        (None, None) => return Ok(Cow::Borrowed(project)),
        // It would get the volumes and names that the files fix, which are the stack's own.
        (None, Some(stored)) => {
            let error = Error::usage(format!("the project {} is a copy", site.project));
            return Err(error.with_hint(format!("add `--copy {}`", stored.name)));
        }
        (Some(_), None) if last.is_some() => {
            let error = Error::usage(format!("there is a project {} that is no copy", site.project));
            return Err(error.with_hint("give the copy another name"));
        }
        (Some(copy), _) => copy,
    };

    let mut taken = BTreeSet::new();
    for engine in site.targets.values().filter_map(|target| target.operator.containers()) {
        taken.extend(engine.list_all().await?.into_iter().flat_map(|it| it.ports).map(|port| port.port));
    }
    let registry = Registry::in_state(&site.surroundings.state_dir);
    let lock = (depth == Depth::Ensure).then(|| registry.lock()).transpose()?;
    let mut ports = registry.ports(&site.project)?.map(|known| known.ports).unwrap_or_default();
    ports.extend(stored.iter().flat_map(|stored| stored.ports.clone()));
    taken.extend(registry.all_ports().into_iter().flat_map(|other| other.ports.into_values()));
    taken.extend(ports.values());
    // The stack itself may be down now, and want its ports later.
    taken.extend(copy.ports().into_keys());
    let is_here = site.targets.values().any(|target| target.placement.binds_this_host());
    for original in Vec::from_iter(copy.ports().into_keys().filter(|original| !ports.contains_key(original))) {
        let mut free = copy.candidates(original).filter(|port| !is_here || is_free(*port));
        ports.insert(original, free.find(|port| taken.insert(*port)).ok_or_else(no_port_left)?);
    }
    if lock.is_some() {
        registry.set_ports(&Ports { project: site.project.clone(), copy: copy.name.clone(), ports: ports.clone() })?;
    }
    if project.stack().copy.as_ref().is_some_and(|resolved| resolved.ports == ports) {
        return Ok(Cow::Borrowed(project));
    }
    copy.set_ports(ports);
    Ok(Cow::Owned(Project { resolved: project::resolve(&project.loaded, &project.deployment)?, ..project.clone() }))
}

pub(super) fn list(engine: &Engine) -> Vec<CopyListing> {
    let registry = Registry::in_state(engine.state_dir());
    let own = open::records(engine).into_iter().filter(|(_, record)| !record.is_visitors);
    let listing = |(state_dir, record): (_, open::Record)| {
        let name = record.copy.clone()?;
        let whereabouts = Whereabouts::of(&record);
        Some(CopyListing {
            name,
            ports: registry.ports(&record.project).ok().flatten().map(|known| known.ports).unwrap_or_default(),
            operator: record.targets.get("").map(|top| top.operator.clone()).unwrap_or_default(),
            started_from: record.origin().dir,
            project: record.project,
            destination: record.destination,
            gone: matches!(whereabouts, Whereabouts::Missing | Whereabouts::Removed),
            removed: whereabouts == Whereabouts::Removed,
            down: record.is_down,
            dir: if let Whereabouts::Renamed(dir) = whereabouts { dir } else { record.dir },
            state_dir,
        })
    };
    own.filter_map(listing).collect()
}

impl Deployment {
    /// The copy that it is, if any.
    pub fn copy(&self) -> Option<&str> {
        self.0.record.copy.as_deref()
    }

    /// The folder that it was last started from, if that isn't the one that this host knows: a colleague's, say.
    pub async fn taken_over_by(&self) -> Result<Option<PathBuf>> {
        self.hosted(async {
            let origins = origin::origins(self, &self.site().repository.state().await?).await?;
            let is_own = origins.iter().any(|origin| origin.is_in(&self.0.record.dir));
            Ok(origins.into_iter().next().filter(|_| !is_own).map(|origin| origin.dir))
        })
        .await
    }

    /// Takes a copy down, and deletes all that it has: volumes, secrets, history, built images and ports.
    pub async fn remove_copy(&self) -> Result<()> {
        self.hosted(async {
            let site = self.site();
            if self.copy().is_none() {
                let error = Error::usage(format!("{} is no copy", site.project));
                return Err(error.with_hint("name one; `octoctl copies` lists them"));
            }
            let is_of_own_worktree = match open::in_other_worktree(self) {
                Some(record) => self.with_record(record).taken_over_by().await?.is_none(),
                None => false,
            };
            if !is_of_own_worktree {
                self.check_origin().await?;
            }
            let history = site.repository.kept_revisions(&site.repository.state().await?).await?;
            if history.iter().any(|revision| revision.stack.copy.is_none()) {
                return Err(Error::usage(format!("the project {} is no copy", site.project)));
            }
            if history.is_empty() && open::started_from(self).is_none() {
                return Err(Error::not_found(format!("there is no copy {} on {}", site.project, site.destination)));
            }
            let snapshot = site.snapshot().await?;
            // Where all of it is gone, taking the lock would make its place anew, such as a namespace.
            if !history.is_empty() || snapshot.units().next().is_some() {
                // Without the files, which may be gone or declare less than it has.
                let whole = self.with_record(self.0.record.clone());
                whole.take_down(&DownOptions { volumes: true, remove_orphans: true, ..DownOptions::default() }).await?;
            }
            let used = Vec::from_iter(history.iter().flat_map(|revision| uses_in(Some(revision))));
            for (name, target) in site.targets.iter() {
                for key in target.volume_keys().await? {
                    let known =
                        used.iter().filter(|it| it.target == *name && it.key == key).map(|it| it.volume.clone());
                    for volume in known.chain([Volume { name: format!("{}_{key}", site.project), ..Volume::default() }])
                    {
                        if target.volume_keys().await?.contains(&key) {
                            target.delete_volume(&key, &volume).await?;
                        }
                    }
                }
                for volume in target.operator.anonymous_volumes().await? {
                    target.operator.remove_anonymous_volume(&volume.name).await?;
                }
            }
            let left = site.existing_data().await?;
            if !left.is_empty() {
                let error =
                    Error::failed(format!("{} is down, but some of its volumes can't be deleted", site.project));
                return Err(error.with_details(left).with_hint("remove what uses them, then run the command again"));
            }

            self.dismiss(Helper::Agent).await?;
            for (name, target) in site.targets.iter() {
                let entries =
                    history.iter().flat_map(|revision| revision.entries.values()).filter(|it| it.target() == name);
                let mut images = BTreeSet::new();
                for (entry, build) in entries.filter_map(|entry| Some((entry, entry.service.build.as_ref()?))) {
                    images.insert(
                        entry.service.image.clone().unwrap_or_else(|| default_image_name(&site.project, &entry.name)),
                    );
                    images.extend(build.tags.clone());
                }
                target.operator.teardown(true).await?;
                match target.operator.erase(&Vec::from_iter(images)).await {
                    Err(error) if error.kind() == ErrorKind::Unsupported => {}
                    erased => erased?,
                }
            }
            forget(self.engine(), &site.project, self.dir())
        })
        .await
    }
}

/// Removes a deployment's folder, and with the project's last one all else that this host has of it.
pub(super) fn forget(engine: &Engine, project: &str, state_dir: &Path) -> Result<()> {
    files::remove(state_dir)?;
    if open::records(engine).iter().any(|(_, record)| record.project == project) {
        return Ok(());
    }
    Registry::in_state(engine.state_dir()).forget_ports(project)?;
    files::remove(&engine.state_dir().join("projects").join(project))
}

pub(super) fn forget_lost_worktrees(engine: &Engine) -> Result<()> {
    let registry = Registry::in_state(engine.state_dir());
    let in_use = Vec::from_iter(open::records(engine).into_iter().filter_map(|(_, record)| record.checkout));
    let mut lost =
        registry.worktrees().into_iter().filter(|it| !it.checkout.exists() && !in_use.contains(&it.checkout));
    lost.try_for_each(|worktree| registry.forget_worktree(&worktree))
}
