//! The files as one `Stack` resource, which needs nothing of the machine that rendered it.

use std::collections::BTreeSet;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value as Json, json};

use super::render::{rendering_runner, warn_of_withheld};
use super::secrets::from_variables;
use super::{Project, open};
use crate::code::{Access, Parcel};
use crate::config::export::{literal, literally};
use crate::config::{Loaded, Source, StackFile};
use crate::event::Reporter;
use crate::model::{InlineFile, Map, Mount};
use crate::revision::content::{Content, Section};
use crate::revision::entry::Entry;
use crate::{Error, Result, deferred, files, git, text};

/// What the API server takes, with room for a status.
const LARGEST: usize = 1_000_000;
const LARGE_HINT: &str = "build the large bound files into an image";
/// The keys of `octoctl` that a Stack keeps, and those that only say how its renderer reaches things.
const KEPT_SETTINGS: [&str; 3] = ["name", "storage_class", "engine"];
const LOST_SETTINGS: [&str; 3] = ["notify", "quota", "manifests"];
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
    let mut export = Export { project, reveal, spec: project.loaded.export(&site.placements()), beside: Map::new() };
    let mut written = export.spec["services"].take();
    for (name, entry) in &runner.revision.entries {
        let service = export.service(entry, written[name].take()).await.map_err(|error| error.context(name))?;
        export.spec["services"][name] = service;
    }
    export.secrets().await?;
    export.repos();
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
        let service = &entry.service;
        remove(&mut written, &USED_UP);
        remove(&mut written, &["volumes", "labels"]);
        if let Some(own) = written.get_mut("octocompose") {
            remove(own, &["operators", "inputs"]);
        }
        add_variables(&mut written, entry);
        let image = entry.prepared.reference.as_ref().or(service.image.as_ref());
        let platform = service.platform.as_ref().or(entry.prepared.platform.as_ref());
        let (volumes, files) = self.mounts(entry).await?;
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
        self.configs(entry)?;
        Ok(written)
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
        // The name changes with the content, and so does the spec.
        let name = format!("{}-files-{}", self.project.stack().name, &parcel.id[..10]);
        let mut data = Map::new();
        for ((item, file), is_in_git) in plain.into_iter().zip(in_git) {
            if !is_in_git || parcel.access == Access::Own || parcel.is_secret(item)? {
                let key = format!("file-{}", data.len());
                data.insert(key.clone(), STANDARD.encode(parcel.read(item)?));
                (file.text, file.base64, file.secret) = (None, None, Some(format!("{name}/{key}")));
            }
        }
        if data.values().map(String::len).sum::<usize>() > LARGEST {
            return Err(Error::config(format!("{} is too large for a Secret", parcel.name)).with_hint(LARGE_HINT));
        }
        if !data.is_empty() {
            let what = format!("the files of {} that are secret, data or not in git", parcel.name);
            self.beside.insert(name, Beside { what, data });
        }
        Ok(files)
    }

    fn configs(&mut self, entry: &Entry) -> Result<()> {
        for file in entry.files.iter().filter(|file| file.section == Section::Configs) {
            let key = &file.reference.source;
            let Some(config) = self.project.stack().configs.get(key) else { continue };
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
        }
        Ok(())
    }

    /// Makes the secrets that come from this machine keys of one Secret.
    async fn secrets(&mut self) -> Result<()> {
        let name = format!("{}-secrets", self.project.stack().name);
        let secrets = self.project.stack().secrets.iter();
        let local =
            BTreeSet::from_iter(secrets.filter(|(_, it)| it.generate.is_none() && !it.external).map(|it| it.0.clone()));
        if let Some(written) = self.spec.get_mut("secrets").and_then(Json::as_object_mut) {
            written.retain(|key, _| self.project.stack().secrets.contains_key(key));
        }
        for key in &local {
            self.spec["secrets"][key] = json!({"external": true, "name": format!("{name}/{key}")});
        }
        let mut data = Map::new();
        for key in local.iter().filter(|_| self.reveal) {
            data.insert(key.clone(), STANDARD.encode(self.project.secret(key).await?));
        }
        if !local.is_empty() {
            self.beside.insert(name, Beside { what: format!("the keys {}", Vec::from_iter(local).join(", ")), data });
        }
        Ok(())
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
        for (key, value) in from_variables(project).filter(|_| !self.reveal) {
            if text.contains(json!(literal(value)).to_string().trim_matches('"')) {
                return Err(Error::config(format!("the Stack would hold the value of the secret `{key}`"))
                    .with_hint(format!("write `{{{{.secrets.{key}}}}}` instead of its variable")));
            }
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
fn add_variables(written: &mut Json, entry: &Entry) {
    for (name, value) in &entry.service.environment {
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
