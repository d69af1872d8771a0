//! The project's files that its processes need on a server.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::shipment::{Purpose, name_in_mirror};
use crate::code::{self, Access, Input, Parcel, Selector};
use crate::engine::Project;
use crate::engine::pin::parcels::{access_to, as_written, is_inside_any, writable_folder};
use crate::model::{Map, Service, Stack};
use crate::{Error, Result, config, deferred, files};

#[derive(Default)]
pub(super) struct Content {
    /// By name.
    pub parcels: Map<Parcel>,
    /// By service: the names of those that it reads while it runs.
    pub used: Map<BTreeSet<String>>,
    /// The names of those that secrets and configs are read from.
    pub mounted: BTreeSet<String>,
}

struct Packer<'a> {
    project: &'a Project,
    /// The project's paths that some service binds writable.
    written: BTreeSet<&'a Path>,
    content: Content,
}

pub(super) async fn pack(project: &Project, purpose: Purpose) -> Result<Content> {
    let stack = project.stack();
    let written = stack.services.values().flat_map(Service::writable_binds);
    let written = written.filter(|path| is_projects(project, path)).collect();
    let mut packer = Packer { project, written, content: Content::default() };
    for (name, service) in &stack.services {
        let at_place = |error: Error| error.context(name).at(project.loaded.place(&["services", name, "volumes"]));
        let sources = service.volumes.iter().filter_map(|mount| mount.bound_path()).map(Path::new);
        for source in Vec::from_iter(sources.filter(|source| is_projects(project, source))) {
            packer.add_bound(name, source, purpose).await.map_err(at_place)?;
        }
    }
    for path in mounted_files(stack).filter(|path| is_projects(project, path) && path.is_file()) {
        packer.add(None, path, |name| Parcel::of(name, path, Access::Read, &|_| true))?;
        packer.content.mounted.insert(name_in_mirror(project, path)?);
    }
    if purpose == Purpose::Refresh {
        return Ok(packer.content);
    }
    for (name, service) in &stack.services {
        let inputs = code::inputs(&service.octocompose.inputs);
        for input in inputs.iter().filter(|input| project.resolved.relative.contains(&input.entry)) {
            packer.add_code(name, &input.path, &selection_for_all(stack, input))?;
        }
        code_of(project, service).iter().try_for_each(|path| packer.add_code(name, path, &[]))?;
    }
    let workplaces = stack.services.values().flat_map(|it| &it.working_dir);
    for dir in workplaces.filter(|dir| dir.is_relative() && !deferred::is_deferred(&dir.to_string_lossy())) {
        packer.add(None, &stack.dir.join(dir), |name| Ok(Parcel::empty_folder(name)))?;
    }
    Ok(packer.content)
}

/// What each service wants of the folder of `input`, which is sent once for them all.
fn selection_for_all(stack: &Stack, input: &Input) -> Vec<Selector> {
    let all = stack.services.values().flat_map(|service| code::inputs(&service.octocompose.inputs));
    all.filter(|other| other.path == input.path).map(|other| Selector::new(&other.path, &other.selection)).collect()
}

fn is_cached(project: &Project, path: &Path) -> bool {
    path.starts_with(project.deployment.engine().state_dir())
}

fn is_projects(project: &Project, path: &Path) -> bool {
    project.resolved.relative.contains(path) && !is_cached(project, path)
}

impl Packer<'_> {
    /// Each path is listed once, however many services have it.
    fn add(&mut self, service: Option<&str>, path: &Path, list: impl FnOnce(&str) -> Result<Parcel>) -> Result<()> {
        let name = name_in_mirror(self.project, path)?;
        if !self.content.parcels.contains_key(&name) {
            self.content.parcels.insert(name.clone(), list(&name)?);
        }
        if let Some(service) = service {
            self.content.used.entry(service.to_owned()).or_default().insert(name);
        }
        Ok(())
    }

    async fn add_bound(&mut self, service: &str, source: &Path, purpose: Purpose) -> Result<()> {
        let environment = self.project.deployment.engine().environment();
        let is_written = self.written.contains(source);
        if source.is_file() || (source.exists() && !self.written.iter().any(|folder| source.starts_with(folder))) {
            let access = access_to(environment, source, is_written).await;
            let data = Vec::from_iter(self.written.iter().copied().filter(|folder| folder.starts_with(source)));
            // A file in it that a service writes to is a parcel of its own.
            let is_other =
                |path: &Path| is_inside_any(path, &data) || (path != source && data.contains(&path) && path.is_file());
            let is_wanted = |inside: &Path| !is_other(&files::join(source, inside));
            return self.add(Some(service), source, |name| Parcel::of(name, source, access, &is_wanted));
        }
        if !is_written || purpose == Purpose::Refresh {
            return Ok(());
        }
        let tracked =
            writable_folder(environment, source, &as_written(source, &self.project.stack().dir), false).await?;
        self.add(Some(service), source, |name| {
            let named = |tracked| Parcel { name: name.to_owned(), access: Access::Write, ..tracked };
            Ok(tracked.map_or_else(|| Parcel::empty_folder(name), named))
        })
    }

    /// Of a folder it sends what any of `selectors` holds.
    fn add_code(&mut self, service: &str, path: &Path, selectors: &[Selector]) -> Result<()> {
        let (project, written) = (self.project, self.written.clone());
        if !path.exists() || written.contains(path) {
            return Ok(());
        }
        // This machine's databases, logs and volumes must never take the place of the server's, and its variables stay here.
        let is_data = |path: &Path| {
            code::is_data(path)
                || code::is_cache(path)
                || is_cached(project, path)
                || path == project.loaded.dir.join(".env")
                || written.contains(path)
                || project.deployment.site().own_folders().any(|own| own == path)
        };
        let is_selected = |inside: &Path| {
            let is_folder = path.join(inside).symlink_metadata().is_ok_and(|found| found.is_dir());
            selectors.is_empty() || selectors.iter().any(|selector| selector.holds(inside, is_folder))
        };
        let is_code =
            |inside: &Path| inside.as_os_str().is_empty() || (!is_data(&path.join(inside)) && is_selected(inside));
        self.add(Some(service), path, |name| Parcel::of(name, path, Access::Read, &is_code))
    }
}

/// The files from which secrets and configs are read.
pub(super) fn mounted_files(stack: &Stack) -> impl Iterator<Item = &PathBuf> {
    stack.secrets.values().flat_map(|it| &it.file).chain(stack.configs.values().flat_map(|it| &it.file))
}

/// The project's files that are a tool, or a word of the service's command, steps or actions.
fn code_of(project: &Project, service: &Service) -> BTreeSet<PathBuf> {
    let (stack, own) = (project.stack(), &service.octocompose);
    let joined = stack.rendered.values().flat_map(|rendered| rendered.joined.values()).flatten();
    let steps = || own.validate.iter().chain(&own.init).chain(&own.health).chain(joined.clone());
    let tools = steps().map(|step| &step.tool).chain(own.actions.values().flat_map(|action| &action.tool));
    let notifiers = stack.octoctl.notify.iter().flat_map(|to| &to.tool);
    let named = tools.chain(notifiers).map(PathBuf::from);
    let mut paths = BTreeSet::from_iter(named.filter(|path| project.resolved.relative.contains(path)));

    let mut texts = service.argv();
    texts.extend(steps().flat_map(|step| &step.args).cloned());
    texts.extend(own.actions.values().flat_map(|action| action.command.iter().chain(&action.args)).cloned());
    texts.extend(service.healthcheck.iter().flat_map(|check| &check.test).cloned());
    texts.extend(service.post_start.iter().chain(&service.pre_stop).flat_map(|hook| &hook.command).cloned());
    paths.extend(files_named_by(&texts, service, &stack.dir));
    paths.extend(scripts_run_by(service, &stack.dir));
    paths
}

/// The project's files of code or configuration that are a word of `texts`, to a process of `service`.
fn files_named_by(texts: &[String], service: &Service, stack_dir: &Path) -> BTreeSet<PathBuf> {
    let dir = service.working_dir.clone().unwrap_or_default();
    let relative = code::words_in(texts).filter(|word| dir.is_relative() && !word.starts_with('/'));
    let paths = relative.map(|word| config::clean(&stack_dir.join(&dir).join(word)));
    paths.filter(|path| code::is_program_file(path)).collect()
}

/// The project's scripts that the service's command runs.
fn scripts_run_by(service: &Service, stack_dir: &Path) -> impl Iterator<Item = PathBuf> {
    let dir = stack_dir.join(service.working_dir.clone().unwrap_or_default());
    let paths = code::scripts_in(&service.argv(), &dir).into_iter().map(|script| script.path);
    let is_absolute = |path: &PathBuf| service.argv().iter().any(|text| text.contains(&*path.to_string_lossy()));
    paths.filter(move |path| path.starts_with(stack_dir) && path.is_file() && !is_absolute(path))
}

/// By service: the files that its arguments name, from the stack's folder.
pub(super) fn scripts(project: &Project) -> Map<Vec<PathBuf>> {
    let stack = project.stack();
    let of = |service: &Service| {
        let is_known = |path: &PathBuf| {
            let bound = service.volumes.iter().filter_map(|mount| mount.bound_path()).map(Path::new);
            bound.chain(service.octocompose.inputs.iter().map(PathBuf::as_path)).any(|known| path.starts_with(known))
        };
        let mut named = files_named_by(service.argv().get(1..).unwrap_or_default(), service, &stack.dir);
        named.extend(scripts_run_by(service, &stack.dir));
        named.iter().filter(|path| !is_known(path)).map(|path| files::relative(path, &stack.dir)).collect()
    };
    stack.services.iter().map(|(name, service)| (name.clone(), of(service))).collect()
}
