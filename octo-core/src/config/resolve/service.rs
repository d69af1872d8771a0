//! One service: its keys, with what comes from env files, `repos` and relations.

use std::path::PathBuf;

use serde_json::{Value as Json, json};

use super::Resolver;
use super::select::Draft;
use crate::config::files;
use crate::config::keys::{Kind, ROOT, SERVICE};
use crate::config::limits::Reports;
use crate::config::load::Attachment;
use crate::config::read::dotenv::EnvFile;
use crate::config::read::procfile;
use crate::config::template::Scope;
use crate::config::tree::Node;
use crate::config::typed::Reader;
use crate::model::{Build, Dependency, JobPolicy, Map, Rendered, Repo, Service, Step};
use crate::{Environment, Error, Result};

impl<'a> Resolver<'_, 'a> {
    pub(super) fn add_service(&mut self, index: usize, draft: Draft, file_replicas: Option<u32>) {
        let (context, merged) = (self.context, self.context.merged);
        let (slot, scope) = (&context.services[index], Scope::of(index));
        let mut service: Service = self.reader(scope).typed(&slot.node, &Kind::Service, slot.name);
        (service.depends_on, service.octocompose.requires) = (draft.depends_on, draft.requires);
        let mut shown = self.used_up_keys(index, &draft.unmet);
        if let Some(hooks) = self.reader(scope).field(&slot.node, &SERVICE, "pre_start") {
            let steps = self
                .reader(scope)
                .keep(slot.node.get("pre_start").unwrap_or(&slot.node).at, init_steps(&hooks, &service));
            service.octocompose.init.splice(..0, steps.unwrap_or_default());
            shown["pre_start"] = hooks;
        }
        self.stack.shown.extend((!shown.is_null()).then(|| (slot.name.to_owned(), shown)));
        if service.pull_policy.as_deref() == Some("if_not_present") {
            service.pull_policy = Some("missing".into());
        }
        if service.networks.is_empty() && service.network_mode.is_none() && service.provider.is_none() {
            service.networks.insert("default".into(), None);
        }
        for secret in &mut service.secrets {
            secret.target.get_or_insert_with(|| format!("/run/secrets/{}", secret.source));
        }
        if context.wiring.get().is_some_and(|wiring| wiring.jobs.contains(&index)) {
            let plain = merged.files.of(slot.node.at).plain;
            service.octocompose.job.get_or_insert(if plain { JobPolicy::Always } else { JobPolicy::Changed });
        }
        for (name, value) in self.read_env_files(index, "env_file", &service) {
            service.environment.entry(name).or_insert(Some(value));
        }
        for (name, value) in self.read_env_files(index, "label_file", &service) {
            service.labels.entry(name).or_insert(value);
        }
        if let Some(build) = &mut service.build {
            // Compose takes the default context from the service's own file, not from the one that it extends.
            let written = slot.node.get("build").filter(|build| !merged.files.of(build.at).plain);
            self.complete_build(build, written.unwrap_or(&slot.node));
        }
        self.add_repo(index, &mut service);
        let moved = self.move_ports(index, &mut service);
        self.reports.keep(moved);

        let mut rendered = Rendered { file_replicas, inherited: self.inherited(index), ..Rendered::default() };
        let bindings = context.wiring.get().and_then(|wiring| wiring.bindings.get(&index));
        for (key, binding) in bindings.into_iter().flatten() {
            let mut scope = Scope::of(binding.provider);
            scope.consumer = Some(index);
            let kind = SERVICE.at(&["octocompose", "provides", key]);
            let steps: Vec<_> = self.reader(scope).typed_at(&binding.provision, kind, &["joined"]);
            rendered.joined.extend((!steps.is_empty()).then(|| (key.clone(), steps)));
        }
        self.stack.rendered.insert(slot.name.to_owned(), rendered);
        self.stack.services.insert(slot.name.to_owned(), service);
    }

    /// The variables that a Procfile has taken from the caller, but for those that every process gets.
    fn inherited(&self, index: usize) -> Vec<String> {
        let files = &self.context.merged.files;
        let variables = self.context.services[index].node.entries_at(&["environment"]);
        let of_procfile = variables.filter(|(_, value)| procfile::is_named(&files.of(value.at).name));
        let names = of_procfile.map(|(name, _)| name);
        names.filter(|name| *name != procfile::PORT && !Environment::BASIC.contains(name)).map(str::to_owned).collect()
    }

    /// Gives a copy its own ports.
    fn move_ports(&self, index: usize, service: &mut Service) -> Result<()> {
        let merged = self.context.merged;
        let slot = &self.context.services[index];
        let Some((copy, placement)) = merged.copy.as_ref().zip(slot.placement) else { return Ok(()) };
        // A Procfile gives each process one, also where it isn't known to listen.
        if procfile::is_named(&merged.files.of(slot.node.at).name)
            && service.ports.is_empty()
            && let Some(Some(port)) = service.environment.get_mut(procfile::PORT)
            && let Ok(original) = port.parse()
        {
            *port = copy.port(original)?.to_string();
        }
        copy.move_ports(service, placement)
    }

    /// The keys that the model has no use for once they are resolved, as `config show` prints them.
    fn used_up_keys(&mut self, index: usize, unmet: &Map<Dependency>) -> Json {
        let (node, mut shown) = (&self.context.services[index].node, Json::Null);
        if !unmet.is_empty() {
            shown["depends_on"] = json!(unmet);
        }
        if let Some(Json::Array(files)) = self.reader(Scope::of(index)).field(node, &SERVICE, "label_file") {
            shown["label_file"] = files
                .into_iter()
                .map(|file| if file["required"] == false { file } else { file["path"].clone() })
                .collect();
        }
        for side in ["provides", "requires"] {
            for (key, relation) in node.entries_at(&["octocompose", side]) {
                let mut scope = Scope::only_shown();
                scope.service = Some(index);
                // What is wrong with the data is reported where the other side reads it.
                let mut ignored = Reports::default();
                let mut reader = Reader { sensitive: true, ..Reader::new(self.context, scope, &mut ignored) };
                if let Some(data) = reader.field(relation, SERVICE.at(&["octocompose", side, key]), "data") {
                    shown["octocompose"][side][key]["data"] = data;
                }
            }
        }
        shown
    }

    fn complete_build(&mut self, build: &mut Build, node: &Node) {
        if build.context.is_empty() {
            let mut reader = self.reader(Scope::default());
            build.context = reader.keep(node.at, reader.path(node.at, ".")).unwrap_or_default();
        }
        if build.dockerfile_inline.is_none() {
            build.dockerfile.get_or_insert_with(|| "Dockerfile".into());
        }
    }

    /// The service's own keys win over those in `repos`.
    fn add_repo(&mut self, index: usize, service: &mut Service) {
        let slot = &self.context.services[index];
        let path = ["repos", "services", slot.name];
        let Some(node) = self.context.merged.tree.find(&path) else { return };
        let mut repo: Repo = self.reader(Scope::of(index)).typed(node, ROOT.at(&path), slot.name);
        if let Some(build) = repo.docker.as_mut().and_then(|image| image.build.as_mut()) {
            self.complete_build(build, node);
        }
        if let Some(image) = repo.docker.as_ref().filter(|_| slot.placement.is_some_and(|at| at.capabilities.images)) {
            service.image = service.image.take().or_else(|| image.reference());
            service.entrypoint = service.entrypoint.take().or_else(|| image.entrypoint.clone());
            service.command = service.command.take().or_else(|| image.command.clone());
            service.build = service.build.take().or_else(|| image.build.clone().map(Box::new));
        }
        self.stack.repos.services.insert(slot.name.to_owned(), repo);
    }

    /// The file that loading read at `path`. `None` if there was none.
    pub(super) fn attachment(&self, path: &PathBuf) -> Result<Option<&'a Attachment>> {
        match self.context.merged.attachments.get(path) {
            Some(read) => read.as_ref().map(Option::as_ref).map_err(Error::clone),
            None => {
                Err(Error::config("this file is read before the operator is known, so its path can't depend on that"))
            }
        }
    }

    /// The variables of the files that the service lists under `key`. Later files win.
    fn read_env_files(&mut self, index: usize, key: &str, service: &Service) -> Map<String> {
        let (context, mut values) = (self.context, Map::new());
        for entry in context.services[index].node.get(key).into_iter().flat_map(Node::items) {
            let Some(options) = self.reader(Scope::of(index)).read(entry, SERVICE.at(&[key]).item(), key) else {
                continue;
            };
            let Some(path) = options["path"].as_str().map(PathBuf::from) else {
                if entry.get("path").is_none() {
                    self.reports
                        .error(context.merged.files.error(entry.at, format!("an item of `{key}` needs `path`")));
                }
                continue;
            };
            let variables = &context.merged.files.of(entry.at).variables;
            let lookup =
                |name: &str| match variables.get(name)?.or_else(|| service.environment.get(name).cloned().flatten()) {
                    Some(value) if key != "env_file" && crate::deferred::is_secret(&value) => {
                        Err(Error::config("a label can't hold a secret"))
                    }
                    value => Ok(value),
                };
            let outcome = self.attachment(&path).and_then(|found| match found {
                Some(Attachment { name, text }) => {
                    context.budget.spend(1, text.len() / 4)?;
                    let file = EnvFile {
                        name,
                        text,
                        raw: options["format"] == "raw",
                        lookup: &lookup,
                        budget: &context.budget,
                    };
                    file.read_into(&mut values, &mut self.reports)
                }
                None if options["required"] == false => Ok(()),
                None => Err(files::missing(&path).with_hint("create it, or write {path: …, required: false}")),
            });
            self.reports.keep(outcome.map_err(|error| context.merged.files.locate(entry.at, error)));
        }
        context.from_variables.borrow_mut().extend(values.values().cloned());
        values
    }
}

/// Compose's `pre_start` hooks, as the `init` steps that they amount to.
fn init_steps(hooks: &Json, service: &Service) -> Result<Vec<Step>> {
    let step = |hook: &Json| {
        if hook["per_replica"] == true {
            return Err(Error::config("`per_replica` in `pre_start` is not supported")
                .with_hint("a hook runs once for all replicas; put this work into the service's entrypoint"));
        }
        let text = |key: &str| hook[key].as_str().map(str::to_owned);
        let variables = hook["environment"].as_object().into_iter().flatten();
        let env = variables.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.to_owned()))).collect();
        let words = hook["command"].as_array().into_iter().flatten();
        let args = words.filter_map(|word| word.as_str().map(str::to_owned)).collect();
        Ok(Step {
            tool: "run".into(),
            args,
            env,
            image: text("image").filter(|image| Some(image) != service.image.as_ref()),
            user: text("user"),
            privileged: hook["privileged"] == true,
            working_dir: text("working_dir").map(PathBuf::from),
            ..Step::default()
        })
    };
    hooks.as_array().into_iter().flatten().map(step).collect()
}
