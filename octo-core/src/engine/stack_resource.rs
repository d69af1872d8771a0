//! The files as one `Stack` resource, which needs nothing of the machine that rendered it.

use std::collections::BTreeSet;
use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value as Json, json};

use super::render::{rendering_runner, warn_of_withheld};
use super::repeats::Repeats;
use super::{Project, open};
use crate::code::{Access, Parcel};
use crate::config::export::{literal, literally, replace_outside_actions};
use crate::config::{Loaded, Source, StackFile};
use crate::deferred::Value;
use crate::event::Reporter;
use crate::model::{FileReference, InlineFile, Map, Moment, Mount, Service};
use crate::revision::content::{Content, Section};
use crate::revision::entry::Entry;
use crate::revision::hash::keys_in;
use crate::state::mask::TELLING;
use crate::state::secrets::as_text;
use crate::{Error, Result, checks, deferred, files, git, text};

/// What the API server takes, with room for a status.
const LARGEST: usize = 1_000_000;
const LARGE_HINT: &str = "build the large bound files into an image";
/// The keys of `octoctl` that a Stack keeps, and those that only say how its renderer reaches things.
const KEPT_SETTINGS: [&str; 3] = ["name", "storage_class", "engine"];
const LOST_SETTINGS: [&str; 3] = ["notify", "quota", "manifests"];
/// The keys under which a service's text may name a secret.
const COMMANDS_AND_VALUES: [&str; 6] = ["environment", "env", "entrypoint", "command", "args", "test"];
/// What has done its work once the files are loaded, and the images built.
const USED_UP: [&str; 6] = ["build", "develop", "env_file", "label_file", "profiles", "pull_policy"];

pub(super) async fn render(project: &Project, reveal: bool) -> Result<Vec<Json>> {
    let site = project.deployment.site();
    if site.targets.len() > 1 || !site.target("")?.placement.capabilities.registry {
        return Err(Error::usage("a Stack runs on one Kubernetes cluster")
            .with_hint("add `--operator kubernetes`, and leave out `octoctl.targets`"));
    }
    let name = &project.stack().name;
    if text::dns_label(name) != *name {
        return Err(Error::usage(format!("a Stack can't be called `{name}`"))
            .with_hint(format!("name the project with `-p {}`", text::dns_label(name))));
    }
    let runner = rendering_runner(project, false).await?;
    let spec = project.loaded.export(&site.placements());
    let in_text =
        runner.revision.entries.values().flat_map(|entry| keys_in(&(&entry.service, &entry.joined))).collect();
    let mut export = Export { project, reveal, spec, in_text, repeats: Repeats::of(project), beside: Map::new() };
    let mut written = export.spec["services"].take();
    for (name, entry) in &runner.revision.entries {
        let service = export.service(entry, written[name].take()).await.map_err(|error| error.context(name))?;
        export.spec["services"][name] = service;
    }
    export.secrets().await?;
    export.repos();
    export.drop_anchors();
    let mut metadata = json!({"name": name});
    if let Some(namespace) = export.settings() {
        metadata["namespace"] = namespace;
    }
    export.check().await?;
    if !reveal {
        let describe = |(name, secret): (&String, &Beside)| format!("Secret/{name} with {}", secret.what);
        warn_of_withheld(project, export.beside.iter().map(describe).collect());
    }

    let secrets = export.beside.iter().filter(|_| reveal).map(|(name, secret)| {
        let mut metadata = metadata.clone();
        metadata["name"] = name.as_str().into();
        // The controller may go back to the revision that has it.
        metadata["annotations"] = json!({"argocd.argoproj.io/sync-options": "Prune=false"});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": secret.data})
    });
    let secrets = Vec::from_iter(secrets);
    let stack =
        json!({"apiVersion": "octocompose.dev/v1alpha1", "kind": "Stack", "metadata": metadata, "spec": export.spec});
    Ok(secrets.into_iter().chain([stack]).collect())
}

struct Export<'a> {
    project: &'a Project,
    reveal: bool,
    spec: Json,
    repeats: Repeats,
    /// The secrets that variables and commands name.
    in_text: BTreeSet<String>,
    /// By name.
    beside: Map<Beside>,
}

/// A Secret that the Stack refers to.
struct Beside {
    /// What is in it, for a person.
    what: String,
    data: Map<String>,
}

fn remove(object: &mut Json, keys: &[&str]) {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|key, _| !keys.contains(&key.as_str()));
    }
}

impl Export<'_> {
    /// The service as it is `written`, with all that it takes from files, variables and registries written into it.
    async fn service(&mut self, entry: &Entry, mut written: Json) -> Result<Json> {
        // Unlike the entry's, its text has no placeholders for the secrets that it repeats.
        let service = self.project.stack().service(&entry.name)?;
        remove(&mut written, &USED_UP);
        remove(&mut written, &["volumes", "labels"]);
        if let Some(own) = written.get_mut("octocompose") {
            remove(own, &["operators", "inputs"]);
        }
        add_variables(&mut written, service);
        let image = entry.prepared.reference.as_ref().or(service.image.as_ref());
        let platform = service.platform.as_ref().or(entry.prepared.platform.as_ref());
        let (volumes, mut files) = self.mounts(entry).await?;
        files.extend(self.configs(entry, &mut written).await?);
        let known = json!({"image": image, "platform": platform, "labels": service.labels, "volumes": volumes});
        let from_repos = json!({"entrypoint": service.entrypoint, "command": service.command});
        let lacking = from_repos.as_object().into_iter().flatten().filter(|(key, _)| written.get(key).is_none());
        for (key, value) in Vec::from_iter(known.as_object().into_iter().flatten().chain(lacking)) {
            if ![Json::Null, json!({}), json!([])].contains(value) {
                written[key] = literally(value.clone());
            }
        }
        if let Some(mut config) = entry.prepared.config.clone() {
            // The controller doesn't read the files that are in a Secret, which may name some.
            config.expose.extend(entry.prepared.ports.iter().flatten().map(u16::to_string));
            written["octocompose"]["kubernetes"]["image_config"] = literally(json!(config));
        }
        for (target, files) in files {
            written["octocompose"]["kubernetes"]["files"][target] = literally(json!(files));
        }
        self.name_repeats(&mut written, false);
        self.warn_of_rotation(entry);
        if service.secrets.iter().any(|mounted| self.file_key(&mounted.source).is_some()) {
            let as_file = |mounted: &FileReference| FileReference {
                source: self.file_key(&mounted.source).unwrap_or_else(|| mounted.source.clone()),
                target: Some(mounted.target.as_ref().unwrap_or(&mounted.source).clone()),
                ..mounted.clone()
            };
            written["secrets"] = literally(json!(Vec::from_iter(service.secrets.iter().map(as_file))));
        }
        Ok(written)
    }

    fn warn_of_rotation(&self, entry: &Entry) {
        let secret = entry.secrets.keys().find(|key| self.is_local(key));
        if let Some((action, secret)) = entry.actions_on(Moment::Rotate).next().zip(secret) {
            let message =
                format!("the controller won't run `{action}` of {} when the secret `{secret}` changes", entry.name);
            let warning = Error::config(message).with_hint("give the service the new value yourself, or `generate` it");
            self.project.deployment.site().reporter.warn(warning);
        }
    }

    /// Has a service's variables and commands name the secrets whose values they hold.
    fn name_repeats(&self, written: &mut Json, may_name: bool) {
        let is_check = written.get("tool").and_then(Json::as_str).is_some_and(|tool| checks::NAMES.contains(&tool));
        match written {
            Json::String(text) if may_name => {
                for (name, value) in &self.repeats.0 {
                    *text = replace_outside_actions(text, &literal(value), &format!("{{{{index .secrets `{name}`}}}}"));
                }
            }
            Json::Array(items) => items.iter_mut().for_each(|item| self.name_repeats(item, may_name)),
            Json::Object(fields) if !is_check => {
                for (key, field) in fields.iter_mut().filter(|(key, _)| may_name || *key != "kubernetes") {
                    self.name_repeats(field, may_name || COMMANDS_AND_VALUES.contains(&key.as_str()));
                }
            }
            _ => {}
        }
    }

    /// Its mounts without binds of the project's files, and those files by their targets.
    async fn mounts(&mut self, entry: &Entry) -> Result<(Vec<Mount>, Map<Vec<InlineFile>>)> {
        let mut mounts = vec![];
        let mut files = Map::new();
        for mount in &entry.service.volumes {
            let id = mount.source.as_ref().and_then(|source| entry.parcels.get(source));
            let parcel = entry.rendered_parcels.iter().find(|parcel| Some(&parcel.id) == id);
            if let Some(parcel) = parcel {
                files.insert(mount.target.clone(), self.inline(parcel).await?);
            }
            if parcel.is_none() || mount.named_volume().is_some() {
                mounts.push(mount.clone());
            }
        }
        for (key, volume) in entry.volumes.iter().filter(|(key, _)| !self.project.stack().volumes.contains_key(*key)) {
            self.spec["volumes"][key] = json!({"labels": volume.labels});
        }
        Ok((mounts, files))
    }

    /// A Stack is read by more people than a Secret is, and often kept in git. So it holds only what git has anyway.
    async fn inline(&mut self, parcel: &Parcel) -> Result<Vec<InlineFile>> {
        let Loaded { environment, dir, .. } = &*self.project.loaded;
        let mut files = parcel.inline()?;
        let plain = Vec::from_iter(parcel.items.iter().zip(&mut files).filter(|(item, _)| item.hash().is_some()));
        let paths = Vec::from_iter(plain.iter().map(|(item, _)| files::join(&parcel.root, &item.path)));
        let in_git = git::has_verbatim(environment, dir, &paths).await;
        let mut hidden = vec![];
        for ((item, file), is_in_git) in plain.into_iter().zip(in_git) {
            let repeats = file.text.as_ref().is_some_and(|text| self.repeats.0.iter().any(|(_, it)| text.contains(it)));
            if !is_in_git || repeats || parcel.access == Access::Own || parcel.is_secret(item)? {
                hidden.push(file);
            }
        }
        let what = format!("the files of {} that are secret, data or not in git", parcel.name);
        self.put_beside(&parcel.id, what, hidden)?;
        Ok(files)
    }

    /// Moves the content of `files` into a Secret. Its name changes with `version`, and so does the spec.
    fn put_beside(&mut self, version: &str, what: String, files: Vec<&mut InlineFile>) -> Result<()> {
        let paths = Vec::from_iter(files.iter().map(|file| &file.path));
        let name =
            format!("{}-files-{}", self.project.stack().name, &text::sha256(format!("{version} {paths:?}"))[..10]);
        let mut data = Map::new();
        for file in files {
            let key = format!("file-{}", data.len());
            data.insert(key.clone(), STANDARD.encode(file.content()?.unwrap_or_default()));
            (file.text, file.base64, file.secret) = (None, None, Some(format!("{name}/{key}")));
        }
        if data.values().map(String::len).sum::<usize>() > LARGEST {
            return Err(Error::config(format!("{what} are too large for a Secret")).with_hint(LARGE_HINT));
        }
        if !data.is_empty() {
            self.beside.insert(name, Beside { what, data });
        }
        Ok(())
    }

    /// Writes the service's configs into the spec. One that holds a secret of this machine becomes a file in a Secret
    /// instead, since the controller doesn't read those secrets. It gives such files by their targets.
    async fn configs(&mut self, entry: &Entry, written: &mut Json) -> Result<Map<Vec<InlineFile>>> {
        let mut moved = Map::new();
        let mut kept = vec![];
        for file in entry.files.iter().filter(|file| file.section == Section::Configs) {
            let FileReference { source: key, target, mode, .. } = &file.reference;
            let Some(config) = self.project.stack().configs.get(key) else { continue };
            let secret = match &file.content {
                Content::Text(text) if keys_in(&&**text).iter().any(|key| self.is_local(key)) => {
                    Some((text.to_string(), self.filled(text).await.map_err(|error| error.context(key))?.into()))
                }
                Content::Bytes(bytes) if file.holds_secret => Some((text::sha256(bytes), bytes.to_vec())),
                _ => None,
            };
            if let Some((version, content)) = secret {
                let mut inline = InlineFile::holding(content);
                inline.mode = Some(mode.clone().unwrap_or_else(|| "0444".to_owned()));
                self.put_beside(&version, format!("the text of the config `{key}`"), vec![&mut inline])?;
                moved.insert(Path::new("/").join(target.as_ref().unwrap_or(key)).display().to_string(), vec![inline]);
                if let Some(configs) = self.spec.get_mut("configs") {
                    remove(configs, &[key]);
                }
                continue;
            }
            let content = match (&config.file, &file.content) {
                (Some(path), _) if config.template => self.project.loaded.template_at(path),
                (Some(_), Content::Bytes(bytes)) => Some(literal(std::str::from_utf8(bytes).map_err(|_| {
                    Error::config(format!("the config `{key}` is no text"))
                        .with_hint("bind its file with `:ro` instead")
                })?)),
                (_, Content::Text(text)) if config.environment.is_some() => Some(literal(text)),
                _ => None,
            };
            if let Some(content) = content {
                self.spec["configs"][key] = json!({"content": content});
            }
            kept.push(&file.reference);
        }
        if !moved.is_empty() {
            written["configs"] = literally(json!(kept));
        }
        Ok(moved)
    }

    /// Whether the secret `key` comes from this machine.
    fn is_local(&self, key: &str) -> bool {
        self.project.stack().secrets.get(key).is_some_and(|secret| secret.generate.is_none() && !secret.external)
    }

    /// The key of a second secret for mounts, if the secret `key` is also text, which lacks a last newline.
    fn file_key(&self, key: &str) -> Option<String> {
        let mut mounts = self.project.stack().services.values().flat_map(|service| &service.secrets);
        let is_both = self.in_text.contains(key) && mounts.any(|mounted| mounted.source == key);
        (is_both && self.is_local(key)).then(|| format!("{key}.file"))
    }

    /// `text` with its secrets in it, if those are to be printed.
    async fn filled(&self, text: &str) -> Result<String> {
        let is_known = |value: &Value| matches!(value, Value::Secret(key) if self.is_local(key));
        if !deferred::values(text).iter().all(is_known) {
            return Err(Error::config(
                "a Stack's config can't hold both a secret of this machine and what only the cluster knows",
            )
            .with_hint("mount that secret as a file of its own, or pass it in a variable"));
        }
        if !self.reveal {
            return Ok(String::new());
        }
        let (secrets, pinned) = self.project.read_secrets(&keys_in(&text)).await?;
        secrets.expand(text, &pinned, &|_| None)
    }

    /// Makes the secrets that come from this machine keys of one Secret.
    async fn secrets(&mut self) -> Result<()> {
        let name = format!("{}-secrets", self.project.stack().name);
        let local = BTreeSet::from_iter(self.project.stack().secrets.keys().filter(|key| self.is_local(key)).cloned());
        if let Some(written) = self.spec.get_mut("secrets").and_then(Json::as_object_mut) {
            written.retain(|key, _| self.project.stack().secrets.contains_key(key));
        }
        let mut data = Map::new();
        for key in &local {
            let mut value = if self.reveal { self.project.secret(key).await? } else { vec![] };
            data.extend(self.file_key(key).map(|key| (key, STANDARD.encode(&value))));
            if self.in_text.contains(key) {
                value = as_text(key, value)?.into();
            }
            data.insert(key.clone(), STANDARD.encode(value));
        }
        for key in data.keys() {
            self.spec["secrets"][key] = json!({"external": true, "name": format!("{name}/{key}")});
        }
        if !data.is_empty() {
            let what = format!("the keys {}", Vec::from_iter(data.keys().cloned()).join(", "));
            self.beside.insert(name, Beside { what, data });
        }
        Ok(())
    }

    /// An `x-` key that holds a secret's value has done its work where it was merged in.
    fn drop_anchors(&mut self) {
        let repeats = self.repeats.as_written();
        let fields = self.spec.as_object_mut().into_iter();
        fields.for_each(|fields| {
            fields.retain(|key, field| !key.starts_with("x-") || repeats.found_in(field).is_empty())
        });
    }

    /// Only the images of tools are still needed.
    fn repos(&mut self) {
        let tools = self.project.stack().repos.tools.iter();
        let images = tools.filter_map(|(name, tool)| Some((name.clone(), json!({"docker": tool.docker.as_ref()?}))));
        let images: Json = images.collect();
        remove(&mut self.spec, &["repos", "name", "projectID", "version"]);
        if images != json!({}) {
            self.spec["repos"] = json!({"tools": literally(images)});
        }
    }

    /// Leaves the keys of `octoctl` that a Stack has, and gives the namespace.
    fn settings(&mut self) -> Option<Json> {
        let Some(Json::Object(mut settings)) = self.spec.as_object_mut()?.remove("octoctl") else { return None };
        for key in LOST_SETTINGS.into_iter().filter(|key| settings.contains_key(*key)) {
            let warning = Error::config(format!("a Stack has no `octoctl.{key}`, so that is left out"));
            let warning = warning.at(self.project.loaded.place(&["octoctl", key]));
            self.project
                .deployment
                .site()
                .reporter
                .warn(warning.with_hint("apply what it stands for beside the Stack"));
        }
        settings.retain(|key, _| KEPT_SETTINGS.contains(&key.as_str()));
        if !settings.is_empty() {
            self.spec["octoctl"] = settings.into();
        }
        self.project.stack().octoctl.keys.get("namespace").cloned()
    }

    /// Refuses a spec that shows a secret, or that the controller wouldn't load.
    async fn check(&self) -> Result<()> {
        let project = self.project;
        let mut spec = self.spec.clone();
        remove(&mut spec, &["octoctl"]);
        let text = spec.to_string();
        if deferred::has_reserved(&text) {
            return Err(Error::config("a Stack can't ask for a value, or take a late one from a file of variables")
                .with_hint(
                    "write it as a template in the stack's own file, and give what is asked for under `secrets`",
                ));
        }
        if text.len() > LARGEST {
            return Err(Error::config(format!("the Stack would have {} bytes, and a cluster takes 1 MB", text.len()))
                .with_hint(LARGE_HINT));
        }
        for (key, value) in self.repeats.as_written().found_in(&spec) {
            let shown = Error::config(format!("the Stack holds the value of the secret `{key}`, or the same word"))
                .with_hint(format!("write `{{{{.secrets.{key}}}}}` instead of its variable"));
            if value.len() >= TELLING && !self.reveal {
                return Err(shown);
            }
            project.deployment.site().reporter.warn(shown);
        }
        let mut source = Source::in_dir("/").with_file(StackFile::Text("stack.json".into(), text));
        source.project = Some(project.stack().name.clone());
        source.operator = Some(project.loaded.settings.operator.clone());
        source.confined = true;
        let loaded = open::load_files(project.deployment.engine(), &source, &[], &Reporter::default()).await;
        let resolved = loaded.and_then(|loaded| loaded.resolve(&project.deployment.site().placements(), &Map::new()));
        resolved.map(drop).map_err(|error| {
            let refusal = Error::config(format!("the controller would refuse this Stack: {}", error.message()));
            error.hint().into_iter().fold(refusal, Error::with_hint)
        })
    }
}

/// Gives the variables that come from env files, or from the caller, their values.
fn add_variables(written: &mut Json, service: &Service) {
    for (name, value) in &service.environment {
        match (&mut written["environment"], value) {
            (Json::Array(items), Some(value)) if !deferred::is_deferred(value) => {
                items.retain(|item| item != name);
                items.push(format!("{name}={}", literal(value)).into());
            }
            (Json::Array(items), _) => items.retain(|item| item != name),
            (variables, Some(value)) if variables[name].is_null() => variables[name] = literal(value).into(),
            (variables, None) => remove(variables, &[name]),
            (_, Some(_)) => {}
        }
    }
}
