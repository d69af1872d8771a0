//! The files as one `Stack` resource, which needs nothing of the machine that rendered it.

mod files;
mod secrets;

use serde_json::{Value as Json, json};

use super::pin::Depth;
use super::render::{rendering_runner, warn_of_withheld};
use super::repeats::Repeats;
use super::{Project, open};
use crate::config::export::{literal, literally};
use crate::config::{Source, StackFile};
use crate::event::Reporter;
use crate::model::{Map, Service};
use crate::revision::entry::Entry;
use crate::state::mask::TELLING;
use crate::{Error, Result, deferred, text};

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
    let runner = rendering_runner(project, false, Depth::Export).await?;
    let spec = project.loaded.export(&site.placements());
    let mut export = Export { project, reveal, spec, repeats: Repeats::of(project), beside: Map::new() };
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
        files.extend(self.configs(entry).await?);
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
        Ok(written)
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
