//! What a service's `develop.watch` comes to on its operator.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::dockerignore::Ignore;
use crate::engine::{Project, edits};
use crate::model::{Hook, Mount, Service, WatchAction, WatchRule};
use crate::operator::Placement;
use crate::watcher::{self, Filter};
use crate::{Error, Result, config, files};

#[derive(Clone)]
pub(super) struct Rule {
    pub path: PathBuf,
    pub filter: Filter,
    /// Where its files are copied to, if they are.
    pub target: Option<PathBuf>,
    pub then: Then,
    /// It may replace what a volume or bound folder holds without an edit.
    pub overwrites: bool,
}

/// What follows an edit, once it is copied.
#[derive(Clone, PartialEq)]
pub(super) enum Then {
    Nothing,
    Restart,
    Exec(Hook),
    /// A new version, built if its sources have changed.
    Rebuild,
}

impl Rule {
    /// Where `path` of this host is in a container.
    pub fn place_of(&self, path: &Path) -> Option<PathBuf> {
        Some(files::join(self.target.as_ref()?, path.strip_prefix(&self.path).ok()?))
    }

    /// Whether it would copy a file or folder to `place` of a container.
    pub fn fills(&self, place: &Path, is_folder: bool) -> bool {
        let inside = self.target.as_ref().and_then(|target| place.strip_prefix(target).ok());
        inside.is_some_and(|inside| watcher::admits(&self.filter, inside, is_folder))
    }
}

pub(super) fn of(project: &Project, name: &str) -> Result<Vec<Rule>> {
    let service = project.stack().service(name)?;
    let placement = &project.deployment.site().target(service.target_name())?.placement;
    let rule = |(index, written): (usize, WatchRule)| {
        let place = project.loaded.place(&["services", name, "develop", "watch", &index.to_string()]);
        let rule =
            read(project, service, placement, &written).map_err(|error| error.context(name).at(place.clone()))?;
        if !rule.path.exists() {
            let warning = Error::config(format!("{name}: {} is watched, but doesn't exist", rule.path.display()));
            let hint = "`path` is one file or folder; `include` takes patterns";
            project.deployment.site().reporter.warn(warning.at(place).with_hint(hint));
        }
        Ok(rule)
    };
    service.watch_rules().into_iter().filter(|_| !service.octocompose.external).enumerate().map(rule).collect()
}

fn read(project: &Project, service: &Service, placement: &Placement, written: &WatchRule) -> Result<Rule> {
    let lacks = |key: &str, example: &str| {
        Error::config(format!("this rule needs `{key}`")).with_hint(format!("such as `{example}`"))
    };
    let path = config::clean(written.path.as_ref().ok_or_else(|| lacks("path", "path: ./src"))?);
    let action = written.action.ok_or_else(|| lacks("action", "action: sync"))?;
    let is_process = !placement.capabilities.images;
    let then = match action {
        WatchAction::SyncExec if written.exec.command.is_empty() => {
            return Err(lacks("exec", "exec: {command: ./reload}"));
        }
        WatchAction::SyncExec => Then::Exec(written.exec.clone()),
        _ if is_process => Then::Rebuild,
        WatchAction::Rebuild if service.build.is_none() => {
            return Err(
                Error::config("`rebuild` needs a service with `build`").with_hint("add that, or use `sync+restart`")
            );
        }
        WatchAction::Rebuild => Then::Rebuild,
        WatchAction::Restart | WatchAction::SyncRestart => Then::Restart,
        WatchAction::Sync => Then::Nothing,
    };
    let mut target = None;
    if !is_process && !matches!(action, WatchAction::Restart | WatchAction::Rebuild) {
        let given = written.target.as_deref().ok_or_else(|| lacks("target", "target: /app/src"))?;
        let mut place = Path::new("/").join(files::within_root(given.as_ref()));
        place.extend(path.file_name().filter(|_| given.ends_with('/') && path.is_file()));
        target = Some(place).filter(|place| !service.volumes.iter().any(|it| brings(it, placement, &path, place)));
    }
    Ok(Rule {
        filter: filter(project, service, written, &path, target.as_deref())?,
        path,
        target,
        then,
        overwrites: written.initial_sync,
    })
}

/// Whether `mount` already shows `path` at `place`. On another machine a read-only one is sent anew at each edit.
fn brings(mount: &Mount, placement: &Placement, path: &Path, place: &Path) -> bool {
    let shown = mount.bound_path().zip(place.strip_prefix(&mount.target).ok());
    shown.is_some_and(|(source, inside)| files::join(source.as_ref(), inside) == path)
        && (placement.binds_this_host() || mount.read_only)
}

fn filter(
    project: &Project,
    service: &Service,
    written: &WatchRule,
    path: &Path,
    target: Option<&Path>,
) -> Result<Filter> {
    let stack = project.stack();
    let ignored = Ignore::parse(&written.ignore.join("\n"))?;
    let included = (!written.include.is_empty()).then(|| Ignore::parse(&written.include.join("\n"))).transpose()?;
    let is_process = !project.deployment.site().target(service.target_name())?.placement.capabilities.images;
    let mut unbuilt = None;
    if let Some(build) = service.build.as_ref().filter(|_| !is_process) {
        let rules = Ignore::read(&Ignore::files_of(build))?;
        // Whoever names an ignored folder means what is in it.
        let way =
            path.strip_prefix(&build.context).ok().filter(|way| !rules.excludes(way) || rules.may_keep_under(way));
        unbuilt = way.map(|way| (way.to_owned(), rules));
    }

    // A service's data, and the secrets of others, must not travel with the sources around them.
    let data = stack.services.values().flat_map(Service::writable_binds).filter(|source| source.is_dir());
    let secrets = stack.secrets.values().filter_map(|secret| secret.file.clone()).chain(project.loaded.secret_files());
    let is_env_file = |file: &&PathBuf| {
        project.source.env_files.iter().any(|named| file.ends_with(named))
            || file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".env"))
    };
    let hold_secrets = target.is_some() && stack.secrets.values().any(|secret| secret.environment.is_some());
    let secrets = secrets
        .chain(project.loaded.files.iter().filter(|_| hold_secrets).filter(is_env_file).map(|it| stack.dir.join(it)));
    let real_root = files::real_path(path);
    let behind_link = |file: &Path| Some(path.join(beneath(&files::real_path(file), &real_root)?));
    let secret_files = Vec::from_iter(secrets);
    let secrets = secret_files.iter().cloned().flat_map(|file| behind_link(&file).into_iter().chain([file]));
    let data = data.filter(|_| target.is_some()).map(Path::to_owned);
    let mut apart = Vec::from_iter(secrets.chain(data).filter_map(|it| beneath(&it, path)));
    if let Some(target) = target {
        let mounts = service.volumes.iter().map(|mount| mount.target.as_str());
        let in_memory = service.tmpfs.iter().filter_map(|entry| entry.split(':').next());
        let files = service.secrets.iter().chain(&service.configs).filter_map(|file| file.target.as_deref());
        apart.extend(mounts.chain(in_memory).chain(files).filter_map(|mount| beneath(mount.as_ref(), target)));
    }

    let is_source = edits::sources_in(project, path);
    let root = path.to_owned();
    Ok(Arc::new(move |inside, is_folder| {
        let leaves_out =
            |rules: &Ignore, path: &Path| rules.excludes(path) && !(is_folder && rules.may_keep_under(path));
        is_source(inside, is_folder)
            && apart.iter().all(|other| other != inside)
            && !leaves_out(&ignored, inside)
            && unbuilt.as_ref().is_none_or(|(way, rules)| !leaves_out(rules, &way.join(inside)))
            && included
                .as_ref()
                .is_none_or(|rules| rules.excludes(inside) || (is_folder && rules.may_exclude_under(inside)))
            && (is_folder || !is_hard_link_to_any(&root, inside, &secret_files))
    }))
}

/// Whether the file `inside` the folder `root` is a further name of one of `files`.
fn is_hard_link_to_any(root: &Path, inside: &Path, files: &[PathBuf]) -> bool {
    // A rule that names a secret's file itself means it.
    if files.is_empty() || inside.as_os_str().is_empty() {
        return false;
    }
    let Some(own) = root.join(inside).symlink_metadata().ok().filter(|found| found.nlink() > 1) else { return false };
    files
        .iter()
        .filter_map(|file| file.metadata().ok())
        .any(|other| (other.dev(), other.ino()) == (own.dev(), own.ino()))
}

/// The way from `folder` down to `path`.
fn beneath(path: &Path, folder: &Path) -> Option<PathBuf> {
    path.strip_prefix(folder).ok().filter(|inside| !inside.as_os_str().is_empty()).map(Path::to_owned)
}
