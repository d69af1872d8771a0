//! The merged files as `docker compose config` prints them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value as Json, json};

use super::export::written;
use super::output::{finish, lay_over, show};
use super::{ComposeService, Loaded, Resolved, Variable, resolve};
use crate::model::{Map, Stack, default_image_name};
use crate::operator::Placement;
use crate::revision::order;
use crate::{Environment, Error, Result, deferred};

const RESOURCES: [&str; 4] = ["networks", "volumes", "secrets", "configs"];

/// How far a [`ComposeFile`] is worked out. Most are the flags of `docker compose config`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ComposeFileOptions {
    /// Only these services, and what they depend on. Empty means all that are active.
    pub services: Vec<String>,
    /// Also the networks, volumes, secrets and configs that no service uses.
    pub all_resources: bool,
    /// Leave variables as they are written. Nothing is checked that depends on a value, and no service is left out.
    pub no_interpolate: bool,
    /// Show files that contradict themselves too, such as by a dependency that doesn't exist.
    pub no_consistency: bool,
    /// Leave out the default network, and the names that resources get from the project.
    pub no_normalize: bool,
    /// Keep relative paths relative.
    pub no_path_resolution: bool,
    /// Name env files, instead of giving their variables.
    pub no_env_resolution: bool,
}

/// A stack as one file that is valid for Docker Compose.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ComposeFile {
    /// Our own keys are under `x-octocompose` and `x-octoctl`. What is made from a secret is masked.
    pub document: Json,
    /// The `x-` keys of services, networks and volumes, which Compose prints only in YAML. See [`ComposeFile::whole`].
    extensions: Json,
    /// By service: its [hash](ComposeService::hash).
    pub hashes: Map<String>,
    /// By service: the name of its image.
    pub images: Map<String>,
    /// All that the files name, active or not.
    pub profiles: BTreeSet<String>,
    /// With [`ComposeFileOptions::no_interpolate`]: the variables that the files mention.
    pub variables: Map<Variable>,
    /// The caller's variables, over those of the `.env` files.
    pub environment: Environment,
}

crate::model::debug_only!(ComposeFile: hashes, images, profiles);

impl ComposeFile {
    /// The document as it is in YAML: with the user's `x-` keys in its entries, and without keys that only JSON must have.
    pub fn whole(&self) -> Json {
        let mut whole = self.document.clone();
        for section in ["services", "networks", "volumes"] {
            for (name, entry) in entries(&mut whole, section) {
                self.extensions[section].get(name).inspect(|keys| lay_over(entry, keys));
                for (key, empty) in [("command", Json::Null), ("entrypoint", Json::Null), ("ipam", json!({}))] {
                    if entry.get(key) == Some(&empty) {
                        remove(entry, key);
                    }
                }
            }
        }
        whole
    }
}

impl Loaded {
    /// That file, and the warnings about its sources.
    pub(crate) fn compose_file(
        &self,
        placements: &Map<Placement>,
        options: &ComposeFileOptions,
    ) -> Result<(ComposeFile, Vec<Error>)> {
        let mut file = ComposeFile {
            extensions: written(&self.merged.extensions),
            variables: self.merged.mentions.clone(),
            environment: self.merged.variables.environment.clone(),
            ..ComposeFile::default()
        };
        let profiles = self.merged.tree.entries_at(&["services"]).filter_map(|(_, service)| service.get("profiles"));
        file.profiles = profiles.flat_map(|list| list.items()).filter_map(|it| it.text()).map(str::to_owned).collect();
        let resolved = match (options.no_interpolate, options.no_consistency) {
            (true, _) => None,
            (false, true) => self.resolve(placements, &Map::new()).ok(),
            (false, false) => Some(self.resolve(placements, &Map::new())?),
        };
        let mut warnings = self.merged.warnings.clone();
        let relative = match resolved {
            Some(Resolved { mut stack, relative, warnings: all, .. }) => {
                warnings = all;
                narrow(&mut stack, &options.services)?;
                for (name, service) in &stack.services {
                    file.hashes
                        .insert(name.clone(), ComposeService::new(service, stack.shown.get(name)).hash(&Map::new()));
                }
                file.document = self.checked(&stack, placements, options);
                relative
            }
            None => {
                let unchecked = resolve::unchecked(self, placements);
                Error::all(unchecked.errors.into_iter().filter(|_| !options.no_interpolate))?;
                if let Some(name) = options.services.iter().find(|name| !self.declares(name)) {
                    return Err(Error::usage(format!("there is no service `{name}`")));
                }
                file.document = unchecked.document;
                unchecked.relative
            }
        };
        self.finish_document(&mut file, &relative, options);
        Ok((file, warnings))
    }

    fn checked(&self, stack: &Stack, placements: &Map<Placement>, options: &ComposeFileOptions) -> Json {
        let mut document = show(stack, &deferred::masked);
        for (name, service) in entries(&mut document, "services") {
            complete_service(service);
            // They may be tokens. With no value they come from the caller, to Compose as well.
            for variable in stack.rendered.get(name).into_iter().flat_map(|rendered| &rendered.inherited) {
                service["environment"][variable] = Json::Null;
            }
            // What resolving has worked out, such as that it is a job, would be worked out again.
            if self.merged.tree.find(&["services", name, "octocompose"]).is_none() {
                remove(service, "octocompose");
            }
        }
        if options.all_resources || options.no_env_resolution {
            let mut unchecked = resolve::unchecked(self, placements).document;
            finish(&mut unchecked, &deferred::masked);
            for section in RESOURCES.into_iter().filter(|_| options.all_resources) {
                for (key, resource) in entries(&mut unchecked, section) {
                    if document[section].get(key).is_none() {
                        document[section][key] = resource.take();
                    }
                }
            }
            for (name, service) in entries(&mut document, "services").filter(|_| options.no_env_resolution) {
                for key in ["environment", "env_file"] {
                    remove(service, key);
                    unchecked["services"][name].get(key).inspect(|value| service[key] = (*value).clone());
                }
            }
        }
        // To Compose an entry that no service mounts is a config that lacks its source.
        if let Some(Json::Object(configs)) = document.get_mut("configs") {
            configs.retain(|key, config| !stack.values.contains_key(key) || config.get("file").is_some());
        }
        for (_, network) in entries(&mut document, "networks") {
            network["ipam"] = network.get("ipam").cloned().unwrap_or(json!({}));
        }
        document
    }

    fn finish_document(&self, file: &mut ComposeFile, relative: &BTreeSet<PathBuf>, options: &ComposeFileOptions) {
        let document = &mut file.document;
        if options.no_normalize {
            self.take_out_defaults(document);
        }
        if options.no_path_resolution {
            make_relative(document, "", &self.dir, relative);
        }
        for (name, service) in entries(document, "services") {
            let image = service["image"].as_str().map_or_else(|| default_image_name(&self.name, name), str::to_owned);
            file.images.insert(name.clone(), image);
        }
        for section in ["services", "volumes"] {
            entries(document, section).for_each(|(_, entry)| hide(entry, "octocompose"));
        }
        if self.merged.tree.get("octoctl").is_none() {
            remove(document, "octoctl");
        }
        hide(document, "octoctl");
        hide(document, "repos");
        if options.no_interpolate {
            // They were escaped for a file that is interpolated once more.
            file.extensions = resolve::verbatim(&self.merged.extensions);
        }
        let Json::Object(top) = document else { return };
        top.retain(|key, section| key == "services" || *section != json!({}));
        let own = file.extensions.as_object().into_iter().flatten().filter(|(key, _)| key.starts_with("x-"));
        top.extend(own.map(|(key, value)| (key.clone(), value.clone())));
    }

    fn take_out_defaults(&self, document: &mut Json) {
        let is_written = |path: &[&str]| self.merged.tree.find(path).is_some();
        for (name, service) in entries(document, "services") {
            if !is_written(&["services", name, "networks"]) {
                remove(service, "networks");
            }
        }
        for section in RESOURCES {
            for (key, resource) in entries(document, section) {
                if !is_written(&[section, key, "name"]) {
                    remove(resource, "name");
                }
            }
        }
        if let Some(networks) = document.get_mut("networks").filter(|_| !is_written(&["networks", "default"])) {
            remove(networks, "default");
        }
    }
}

/// Leaves only `services`, what they depend on, and the resources that those use.
fn narrow(stack: &mut Stack, services: &[String]) -> Result<()> {
    if services.is_empty() {
        return Ok(());
    }
    services.iter().try_for_each(|name| stack.service(name).map(drop))?;
    let kept = order::with_dependencies(&stack.services, services);
    stack.services.retain(|name, _| kept.contains(name));
    let all = || stack.services.values();
    stack.networks.retain(|key, _| all().any(|it| it.networks.contains_key(key)));
    stack.volumes.retain(|key, _| all().flat_map(|it| &it.volumes).any(|mount| mount.named_volume() == Some(key)));
    let is_of = |key: &String, source: &String| source.split('/').next() == Some(key);
    let builds = || all().flat_map(|it| &it.build).flat_map(|build| &build.secrets);
    stack.secrets.retain(|key, _| all().flat_map(|it| &it.secrets).chain(builds()).any(|it| is_of(key, &it.source)));
    stack.configs.retain(|key, _| all().flat_map(|it| &it.configs).any(|it| is_of(key, &it.source)));
    Ok(())
}

/// Adds what Compose prints even where it is empty, and spells the rest as Compose does.
pub(super) fn complete_service(service: &mut Json) {
    for key in ["command", "entrypoint"] {
        service[key] = service[key].take();
    }
    if let Some(Json::Object(deploy)) = service.get_mut("deploy") {
        for key in ["resources", "placement"] {
            deploy.entry(key).or_insert(json!({}));
        }
    }
    let image = service["image"].clone();
    for hook in service.get_mut("pre_start").and_then(Json::as_array_mut).into_iter().flatten() {
        if hook.get("image").is_none() && !image.is_null() {
            hook["image"] = image.clone();
        }
    }
    for rule in service.pointer_mut("/develop/watch").and_then(Json::as_array_mut).into_iter().flatten() {
        rule["exec"]["command"] = rule["exec"]["command"].take();
    }
    drop_empty_fractions(service);
}

fn drop_empty_fractions(value: &mut Json) {
    match value {
        Json::Number(number) if number.is_f64() => {
            let whole = number.to_string().strip_suffix(".0").and_then(|digits| digits.parse::<i64>().ok());
            *value = whole.map_or(value.take(), Json::from);
        }
        Json::Array(items) => items.iter_mut().for_each(drop_empty_fractions),
        Json::Object(fields) => fields.values_mut().for_each(drop_empty_fractions),
        _ => {}
    }
}

/// Undoes the resolving of the paths that were written as `relative` ones. `value` stands under `key`.
fn make_relative(value: &mut Json, key: &str, dir: &Path, relative: &BTreeSet<PathBuf>) {
    match value {
        Json::String(text) if ["context", "file", "label_file", "path", "source"].contains(&key) => {
            let path = Path::new(text);
            let shared = dir.ancestors().enumerate().find_map(|(up, above)| Some((up, path.strip_prefix(above).ok()?)));
            if let Some((up, below)) = shared.filter(|_| relative.contains(path)) {
                let start = if up == 0 { "./".to_owned() } else { "../".repeat(up) };
                *text = format!("{start}{}", below.display()).trim_end_matches('/').to_owned();
            }
        }
        Json::Array(items) => items.iter_mut().for_each(|item| make_relative(item, key, dir, relative)),
        Json::Object(fields) if key != "environment" && key != "labels" => {
            fields.iter_mut().for_each(|(key, field)| make_relative(field, key, dir, relative));
        }
        _ => {}
    }
}

fn entries<'a>(document: &'a mut Json, section: &str) -> impl Iterator<Item = (&'a String, &'a mut Json)> + use<'a> {
    document.get_mut(section).and_then(Json::as_object_mut).into_iter().flatten()
}

fn remove(record: &mut Json, key: &str) -> Option<Json> {
    record.as_object_mut()?.remove(key)
}

/// Moves one of our keys to where Compose ignores it.
fn hide(record: &mut Json, key: &str) {
    if let Some(value) = remove(record, key) {
        record[format!("x-{key}")] = value;
    }
}
