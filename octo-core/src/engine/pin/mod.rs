//! From a resolved stack to a revision: secrets, file content, images and programs are looked up and fixed.

pub(super) mod code;
mod content;
pub(super) mod images;
pub(super) mod live;
pub(super) mod parcels;
mod ports;
mod programs;
mod tools;
pub(super) mod unpinned;

pub(super) use tools::tools;

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use self::content::SharedContent;
use super::repeats::Repeats;
use super::secrets::Reading;
use super::{Project, inherited};
use crate::code::Folder;
use crate::model::{FileReference, Map, Program, Service, Stack};
use crate::plugin::{Ability, Install};
use crate::revision::Revision;
use crate::revision::binds::is_configuration;
use crate::revision::content::{Content, PinnedFile, Section};
use crate::revision::entry::Entry;
use crate::revision::hash::{assign, keys_in};
use crate::revision::health::backend_checks;
use crate::state::secrets::Secrets;
use crate::{Error, Result};

pub(super) use content::{has_inputs, read_mounted};

/// How many images are pulled or built at once.
const AT_ONCE: usize = 8;

/// How far pinning goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    /// Only the stack's own files are read, and the images of a backend with a registry.
    Render,
    /// The same, for output that holds the bound files itself, so that none is pushed.
    Export,
    /// Nothing is written.
    Look,
    Ensure,
}

impl Depth {
    fn is_rendering(self) -> bool {
        matches!(self, Self::Render | Self::Export)
    }
}

/// One pinning.
pub(super) struct Pinning<'a> {
    pub project: &'a Project,
    pub stack: &'a Stack,
    pub secrets: &'a Secrets,
    /// Services outside `selected` stay as they are in it.
    pub previous: Option<&'a Revision>,
    /// `None` is all of the stack.
    pub selected: Option<&'a BTreeSet<String>>,
    /// Replaced even if nothing differs.
    pub forced: &'a BTreeSet<String>,
    pub rotate: &'a [String],
    /// These see edits to their bound files as they are made, so such an edit alone is no new version.
    pub live_binds: &'a BTreeSet<String>,
    pub depth: Depth,
}

impl Pinning<'_> {
    pub async fn pin(&self) -> Result<Revision> {
        let chosen = |name: &String| self.selected.is_none_or(|selected| selected.contains(name));
        let services = self.stack.services.iter().filter(|(name, _)| chosen(name));
        let mut shared = SharedContent::default();
        let (entries, errors): (Vec<_>, Vec<_>) =
            services.map(|(name, service)| self.entry(name, service, &mut shared)).partition(Result::is_ok);
        Error::all(errors.into_iter().filter_map(Result::err))?;
        let mut entries: Vec<Entry> = entries.into_iter().flatten().collect();

        entries.iter().for_each(|entry| self.tell_left_data(entry));

        let mut revision = Revision { tools: tools(self, &entries).await?, ..Revision::default() };
        revision.secrets = self.read_secrets(&mut entries, &revision).await?;
        if !self.depth.is_rendering() {
            entries.iter_mut().for_each(|entry| inherited::put_away(entry, &self.stack.rendered, self.secrets));
        }
        let is_left_out = |entry: &Entry| self.depth.is_rendering() && !self.has_registry(&entry.service);
        let mut as_they_are = unpinned::take_unchanged(self, &mut entries).await?;
        let repeats = Repeats::of(self.project);
        revision.from_variables = Some(self.hide_repeats(&repeats, &mut entries));
        as_they_are.extend(entries.extract_if(.., |entry| is_left_out(entry)));
        parcels::pin(self, &repeats, &mut entries).await?;
        if !self.depth.is_rendering() {
            code::pin(self, &mut entries).await?;
        }
        images::fetch_all(self, &mut entries).await?;
        let needs_restarter = |entry: &&mut Entry| self.project.is_live && self.has_registry(&entry.service);
        entries.iter_mut().filter(needs_restarter).for_each(live::add_restarter);
        ports::pin(self, &mut entries);
        entries.extend(as_they_are);
        if !self.depth.is_rendering() {
            revision.objects = self.objects(&entries)?;
            let installs: Vec<_> = entries.iter_mut().map(|entry| self.install(entry)).collect();
            futures::stream::iter(installs).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        }
        let surroundings = &self.project.deployment.site().surroundings;
        let mut stack = Stack { services: Map::new(), rendered: Map::new(), ..self.stack.clone() };
        // A plan on a server reads a draft of the files, and must compare them as they will lie.
        if self.depth != Depth::Ensure && surroundings.errand.as_ref().is_some_and(|errand| errand.draft.is_some()) {
            stack.dir = surroundings.in_place(stack.dir);
            (stack.configs, stack.secrets) = surroundings.in_place((stack.configs, stack.secrets));
            revision.tools = surroundings.in_place(revision.tools);
            for entry in &mut entries {
                *entry = Entry { pending: std::mem::take(&mut entry.pending), ..surroundings.in_place(entry.clone()) };
                entry.code.iter_mut().flat_map(|code| &mut code.folder).for_each(|it| *it = Folder::at(&stack.dir));
            }
        }
        let mut entries: Map<Entry> = entries.into_iter().map(|entry| (entry.name.clone(), entry)).collect();
        for entry in entries.values_mut() {
            entry.backend_checks = backend_checks(
                entry,
                &revision.tools,
                &self.project.deployment.site().target(entry.target())?.placement,
            );
        }
        self.assign_hashes(&mut entries)?;
        for entry in entries.values_mut() {
            code::carry_unhashed(entry, self.before(&entry.name));
        }

        revision.entries = entries.into_iter().map(|(name, entry)| (name, Arc::new(entry))).collect();
        revision.stack = stack;
        if let Some(previous) = self.previous {
            revision.carry(previous, |name| !chosen(name) || self.stack.inactive.contains(name));
        }
        Ok(revision)
    }

    /// Warns of a service that moves to another target, where its volumes don't follow.
    fn tell_left_data(&self, entry: &Entry) {
        let site = self.project.deployment.site();
        let Some(before) = self.before(&entry.name).filter(|before| before.target() != entry.target()) else { return };
        let left = Vec::from_iter(before.service.volumes.iter().filter_map(|mount| match mount.named_volume() {
            None => mount.is_anonymous_volume().then_some(mount.target.as_str()),
            key => key,
        }));
        if !left.is_empty() && self.depth == Depth::Ensure {
            let message = format!(
                "{} moves to {} without its data, which stays on {}: {}",
                entry.name,
                site.target_label(entry.target()),
                site.target_label(before.target()),
                left.join(", ")
            );
            let warning =
                Error::failed(message).with_hint("copy it over; if the service moves back, it has that again");
            site.reporter.warn(warning.at(self.project.loaded.place(&["services", &entry.name])));
        }
    }

    /// A cluster's objects, and what is rendered, are read by more people than secrets are.
    fn hide_repeats(&self, repeats: &Repeats, entries: &mut [Entry]) -> BTreeSet<String> {
        let is_rendered = self.depth.is_rendering();
        let shown = Vec::from_iter(entries.iter_mut().filter(|entry| is_rendered || self.has_registry(&entry.service)));
        // A service may print one that none names.
        repeats.0.iter().for_each(|(_, value)| self.project.deployment.site().masker.hide(value.as_bytes()));
        for entry in &shown {
            let place = self.project.loaded.place(&["services", &entry.name]);
            repeats
                .warning(entry)
                .into_iter()
                .for_each(|it| self.project.deployment.site().reporter.warn(it.at(place.clone())));
        }
        shown.into_iter().flat_map(|entry| repeats.hide(entry, (!is_rendered).then_some(self.secrets))).collect()
    }

    fn has_registry(&self, service: &Service) -> bool {
        let target = self.project.deployment.site().target(service.target_name());
        target.is_ok_and(|target| target.placement.capabilities.registry)
    }

    /// A change of some services leaves the stack's other objects as they are.
    fn objects(&self, entries: &[Entry]) -> Result<Map<Vec<serde_json::Value>>> {
        match self.previous.filter(|_| self.selected.is_some()) {
            Some(previous) => super::objects::with_secrets_of(self.project, entries, previous.objects.clone()),
            None => super::objects::read(self.project),
        }
    }

    /// One of `live_binds` keeps the code that it had, if it then is the version that runs.
    fn assign_hashes(&self, entries: &mut Map<Entry>) -> Result<()> {
        let targets = &self.project.deployment.site().targets;
        let mut overlooked = vec![];
        for entry in entries.values_mut().filter(|entry| self.live_binds.contains(&entry.name)) {
            if let Some(before) = self.before(&entry.name).filter(|before| before.bound() != entry.bound()) {
                overlooked.push((before, std::mem::replace(&mut entry.code, before.code.clone())));
            }
        }
        assign(entries, self.previous, targets)?;
        overlooked.retain(|(before, _)| entries[&before.name].hash(0) != before.hash(0));
        if overlooked.is_empty() {
            return Ok(());
        }
        for (before, present) in overlooked {
            entries.entry(before.name.clone()).and_modify(|entry| entry.code = present);
        }
        assign(entries, self.previous, targets)
    }

    fn before(&self, name: &str) -> Option<&Entry> {
        self.previous?.entries.get(name).map(Arc::as_ref)
    }

    fn entry(&self, name: &str, service: &Service, shared: &mut SharedContent) -> Result<Entry> {
        let stack = self.stack;
        let mut service = service.clone();
        let errand = self.project.deployment.site().surroundings.errand.as_ref();
        let scripts = errand.and_then(|errand| errand.scripts.get(name)).into_iter().flatten();
        service.octocompose.inputs.extend(scripts.map(|path| crate::config::clean(&stack.dir.join(path))));
        let place = |key| self.project.loaded.place(&["services", name, key]);
        let target = self.project.deployment.site().target(service.target_name())?;
        if self.project.is_live && !target.placement.capabilities.images {
            service.octocompose.inputs = live::inputs(&service);
        }
        let volumes = service.volumes.iter().filter_map(|mount| stack.volumes.get_key_value(mount.named_volume()?));
        let networks = service.networks.keys().filter_map(|key| stack.networks.get_key_value(key));
        let mut entry = Entry {
            name: name.to_owned(),
            files: self.files(name, &service, shared)?,
            volumes: volumes.map(|(key, volume)| (key.clone(), volume.clone())).collect(),
            networks: networks.map(|(key, network)| (key.clone(), network.clone())).collect(),
            joined: stack.rendered.get(name).map(|rendered| rendered.joined.clone()).unwrap_or_default(),
            generation: self.before(name).map_or(0, |before| before.generation) + u32::from(self.forced.contains(name)),
            behind_front: target.placement.has_own_front(&service),
            service,
            ..Entry::default()
        };
        // The server lays these in place, and a service must start anew to have them. Config files count as bound ones.
        let written = entry.service.writable_binds().filter(|source| !is_configuration(source));
        let names = Vec::from_iter(written.map(|source| parcels::as_written(source, &stack.dir)));
        entry.parcels =
            names.into_iter().filter_map(|name| Some((name.clone(), errand?.laid.get(&name)?.clone()))).collect();
        entry.joined.retain(|_, steps| !steps.is_empty());
        if !self.depth.is_rendering() {
            let may_be_made = || !target.placement.capabilities.images && programs::may_be_made(self, &entry.name);
            let copies = target.has_workloads() && !target.placement.capabilities.registry;
            let inputs = content::inputs(&entry.service, copies, self.project.deployment.site(), may_be_made);
            entry.inputs = inputs.map_err(|error| error.at(place("octocompose")))?;
        }
        Ok(entry)
    }

    fn files(&self, name: &str, service: &Service, shared: &mut SharedContent) -> Result<Vec<PinnedFile>> {
        let rendered = self.stack.rendered.get(name);
        let mut files = vec![];
        for reference in &service.secrets {
            let secret = self.stack.secrets.get(&reference.source).cloned().unwrap_or_default();
            let content = if secret.external { Content::External(secret.name) } else { Content::Secret };
            files.push(PinnedFile {
                section: Section::Secrets,
                reference: reference.clone(),
                content,
                origin: secret.file,
                holds_secret: false,
            });
        }
        for reference in &service.configs {
            let config = self.stack.configs.get(&reference.source).cloned().unwrap_or_default();
            let place = || self.project.loaded.place(&["configs", &reference.source]);
            let (content, origin) =
                match (rendered.and_then(|rendered| rendered.configs.get(&reference.source)), config.file) {
                    (Some(text), _) => (Content::Text(shared.text(text)), None),
                    (None, Some(path)) => {
                        (Content::Bytes(shared.file(&path).map_err(|error| error.at(place()))?), Some(path))
                    }
                    (None, None) if config.external => (Content::External(config.name), None),
                    (None, None) => (Content::Text(shared.text(config.content.as_deref().unwrap_or_default())), None),
                };
            files.push(PinnedFile {
                section: Section::Configs,
                reference: reference.clone(),
                content,
                origin,
                holds_secret: false,
            });
        }
        if let Some(values) = rendered.and_then(|rendered| rendered.values.clone()) {
            let reference = FileReference { source: "config.json".into(), ..FileReference::default() };
            files.push(PinnedFile {
                section: Section::Values,
                reference,
                content: Content::Text(shared.text(&values)),
                origin: None,
                holds_secret: false,
            });
        }
        Ok(files)
    }

    /// Fills in the entries' fingerprints, and gives those that notifications use.
    async fn read_secrets(&self, entries: &mut [Entry], revision: &Revision) -> Result<Map<String>> {
        let mut wanted: Vec<BTreeSet<String>> =
            entries.iter().map(|entry| secret_keys(self.project, &entry.name)).collect();
        for (entry, keys) in entries.iter_mut().zip(&mut wanted) {
            let external = keys
                .iter()
                .filter_map(|key| self.stack.secrets.get_key_value(key))
                .filter(|(_, secret)| secret.external);
            entry.external_secrets = external.map(|(key, secret)| (key.clone(), secret.name.clone())).collect();
            keys.retain(|key| !entry.external_secrets.contains_key(key));
        }
        // A store that is part of the stack can't be asked on the way to starting it.
        let notified = if self.selected.is_some() && self.previous.is_none() && store_services(self.project).is_some() {
            BTreeSet::new()
        } else {
            keys_in(&self.stack.octoctl.notify)
        };
        let all = wanted.iter().flatten().chain(&notified).chain(self.rotate).cloned().collect();
        let reading = Reading {
            project: self.project,
            secrets: self.secrets,
            tools: &revision.tools,
            may_create: self.depth == Depth::Ensure,
            rotate: self.rotate,
        };
        let pinned = if self.depth.is_rendering() { Map::new() } else { reading.read(&all).await? };
        for (entry, keys) in entries.iter_mut().zip(wanted) {
            for key in keys {
                // One that is yet to be made will differ. What a tool or a prompt gives may well be the same again.
                let is_made =
                    self.stack.secrets.get(&key).is_some_and(|it| it.generate.is_some() || it.prompt.is_some());
                let before = self.before(&entry.name).filter(|_| !(is_made && self.depth == Depth::Look));
                let earlier = before.and_then(|before| before.secrets.get(&key));
                if !pinned.contains_key(&key) {
                    entry.pending.push(format!("the secret `{}` is known after apply", key.trim_start_matches('$')));
                }
                let fingerprint = pinned.get(&key).or(earlier).cloned().unwrap_or_default();
                entry.secrets.insert(key, fingerprint);
            }
        }
        Ok(pinned.into_iter().filter(|(key, _)| notified.contains(key)).collect())
    }

    /// Gets the entry's program from `repos`.
    async fn install(&self, entry: &mut Entry) -> Result<()> {
        let deployment = &self.project.deployment;
        let looks = self.depth == Depth::Look;
        if entry.service.octocompose.external || deployment.site().target(entry.target())?.placement.capabilities.images
        {
            return Ok(());
        }
        let name = entry.name.clone();
        let about = |error: Error| error.context(&name);
        let Some(program) = self.program_in_repos(&name).cloned() else { return Ok(()) };
        let request =
            Install { name: name.clone(), program, insecure: self.project.source.insecure, cached_only: looks };
        let site = deployment.site();
        let plugins = site.surroundings.plugins(Ability::Download)?;
        let path = ["repos", "services", &name, "baremetal"];
        entry.program = self.project.loaded.install(plugins, &path, request, &site.reporter).await.map_err(about)?;
        entry.pending.extend(entry.program.is_none().then(|| "its program is known after it is installed".to_owned()));
        Ok(())
    }

    fn program_in_repos(&self, name: &str) -> Option<&Program> {
        self.stack.repos.services.get(name)?.baremetal.as_ref()
    }
}

/// The keys of the secrets and prompts that a service names.
pub(crate) fn secret_keys(project: &Project, name: &str) -> BTreeSet<String> {
    let stack = project.stack();
    let Some(service) = stack.services.get(name) else { return BTreeSet::new() };
    if stack.secrets.is_empty() && stack.octoctl.prompts.is_empty() {
        return BTreeSet::new();
    }
    let mut keys = keys_in(&(service, stack.rendered.get(name)));
    keys.extend(service.secrets.iter().map(|reference| reference.source.clone()).chain(images::build_secrets(service)));
    keys
}

/// The services that the default secret store needs, if it needs any.
pub(crate) fn store_services(project: &Project) -> Option<&[String]> {
    project.stack().octoctl.secrets.as_ref().map(|store| store.depends.as_slice()).filter(|depends| !depends.is_empty())
}
