//! Whether a stack's operators can run it, decided without contacting them.

use std::collections::BTreeSet;
use std::path::Path;

use super::volume_names::confused_volumes;
use super::{Project, isolation};
use crate::deferred::{self, MASK, Value};
use crate::model::{Mount, Port, Service, Stack};
use crate::operator::front::Front;
use crate::operator::target::Target;
use crate::operator::{Finding, Layout, Severity};
use crate::revision::health::native_check;
use crate::{Error, Result, checks, code, config, files};

pub(crate) fn validate(project: &Project) -> Result<()> {
    validate_services(project, project.stack(), None, true)
}

pub(crate) fn validate_services(
    project: &Project,
    stack: &Stack,
    selected: Option<&BTreeSet<String>>,
    warns: bool,
) -> Result<()> {
    // A file that was saved empty must not remove all that runs.
    if stack.services.is_empty() {
        let hint = match stack.inactive.is_empty() {
            true => "add one under `services`; to remove all that runs, use `octoctl down`",
            false => "each is disabled, or in a profile; choose one with --profile",
        };
        return Err(Error::config("the stack has no service to run").with_hint(hint));
    }
    let mut findings = vec![];
    for (key, target) in project.deployment.site().targets.iter() {
        let here = |(name, service): &(&String, &Service)| {
            let own = &service.octocompose;
            own.target.as_deref().unwrap_or_default() == key
                && !own.external
                && selected.is_none_or(|selected| selected.contains(*name))
        };
        let names: Vec<&str> = stack.services.iter().filter(here).map(|(name, _)| name.as_str()).collect();
        for name in &names {
            Review { stack, name, service: &stack.services[*name], target, findings: &mut findings }.run();
        }
        if target.placement.capabilities.registry {
            findings.extend(names.iter().flat_map(|name| paths_of_nodes(project, name, &stack.services[*name])));
        }
        findings.extend(confused_volumes(stack, &names, target));
        findings.extend(target.operator.check(stack, &names));
    }
    if project.source.confined {
        for (name, service) in &stack.services {
            let target = project.deployment.site().target(service.target_name())?;
            findings.extend(confinement(name, service));
            // What a pod may do on its node is for the cluster's own policy to say.
            if !target.has_workloads() {
                findings.extend(super::confinement::escapes(stack, name, service));
            }
        }
    }
    let mut errors = vec![];
    for (name, _) in stack.secrets.iter().filter(|(_, secret)| secret.kubernetes.is_some()) {
        let is_used = stack.services.keys().any(|service| super::pin::secret_keys(project, service).contains(name));
        let refusal = super::secrets::cluster_of(project, name).err().filter(|_| is_used);
        errors.extend(refusal.map(|error| error.at(project.loaded.place(&["secrets", name]))));
    }
    for Finding { severity, path, message, hint } in findings {
        let path: Vec<&str> = path.iter().map(String::as_str).collect();
        let error = Error::config(deferred::masked(&message)).at(project.loaded.place(&path)).with_hint(hint);
        match severity {
            Severity::Error => errors.push(error),
            Severity::Warning if warns => project.deployment.site().reporter.warn(error),
            Severity::Warning => {}
        }
    }
    Error::all(errors)
}

/// An instance may run on any node of a cluster, and each has files of its own.
fn paths_of_nodes(project: &Project, name: &str, service: &Service) -> Vec<Finding> {
    let finding = |(index, mount): (usize, &Mount)| {
        let source = mount.bound_path().filter(|source| !project.is_own_path(Path::new(source)))?;
        let path = ["services", name, "volumes", &index.to_string()];
        let message = format!("{name}: {source} is a path of whichever node it runs on");
        if source.ends_with(".sock") && !service.is_on_every_node() {
            let hint = "remove it under `octocompose.operators.kubernetes`; a node has no socket of this machine";
            return Some(Finding::error(&path, message, hint));
        }
        match (mount.read_only, service.is_on_every_node()) {
            (_, true) => None,
            (true, false) => Some(Finding::warning(&path, message, "to send a file of yours, write a relative path")),
            (false, false) => {
                let hint = "keep data in a named volume; to read a node's file, add `:ro`";
                Some(Finding::error(&path, format!("{message}, so what it writes there can be lost"), hint))
            }
        }
    };
    service.volumes.iter().enumerate().filter_map(finding).collect()
}

/// A check that this process would run could probe its network on the author's behalf.
fn confinement(name: &str, service: &Service) -> Option<Finding> {
    let own = &service.octocompose;
    let elsewhere = own.validate.iter().chain(&own.init).map(|step| step.tool.as_str());
    let mut elsewhere = elsewhere.chain(own.actions.values().filter_map(|action| action.tool.as_deref()));
    let outward =
        own.health.iter().any(|step| checks::NAMES.contains(&step.tool.as_str()) && native_check(name, step).is_none());
    (outward || elsewhere.any(|tool| checks::NAMES.contains(&tool))).then(|| {
        let message = format!("{name}: here a built-in check can only be a health check of the service's own port");
        Finding::error(&["services", name, "octocompose"], message, "use `run`, or a tool with an image")
    })
}

/// The review of one service.
struct Review<'a> {
    stack: &'a Stack,
    name: &'a str,
    service: &'a Service,
    target: &'a Target,
    findings: &'a mut Vec<Finding>,
}

impl Review<'_> {
    fn run(&mut self) {
        let json = serde_json::to_value(self.service).unwrap_or_default();
        let text = json.to_string() + &serde_json::to_string(&self.stack.rendered.get(self.name)).unwrap_or_default();
        self.something_to_run();
        self.limits(&json);
        self.secrets_in_arguments();
        let placement = &self.target.placement;
        if !placement.capabilities.images {
            self.findings.extend(isolation::unhonoured(self.stack, self.name, &json, placement));
        }
        if let Layout::Host { volumes, .. } = &placement.layout {
            self.untold_paths(volumes, &text);
        }
        self.steps_of_sidecars();
        self.shared_ports();
        self.widened_ports();
        if text.contains(MASK) {
            self.refuse(
                "",
                format!("it holds the mask {MASK} instead of a secret"),
                "use the original files, or `octoctl config show --reveal`",
            );
        }
        let mounted = self.service.secrets.iter().map(|reference| Value::Secret(reference.source.clone()));
        for value in deferred::values(&text).into_iter().chain(mounted).collect::<BTreeSet<_>>() {
            if let Value::Secret(secret) = value
                && self.stack.secrets.get(&secret).is_some_and(|secret| secret.external)
                && !self.target.placement.capabilities.external_secrets
            {
                self.refuse(
                    "secrets",
                    format!("{} has no external secrets such as `{secret}`", self.operator()),
                    "give the secret a `file` or another source",
                );
            }
        }
    }

    fn operator(&self) -> &str {
        &self.target.placement.names[0]
    }

    fn refuse(&mut self, key: &str, message: String, hint: &str) {
        self.findings.push(Finding::error(&["services", self.name, key], format!("{}: {message}", self.name), hint));
    }

    /// A sidecar starts and stops only with the service whose pods it runs in.
    fn steps_of_sidecars(&mut self) {
        let init = &self.service.octocompose.init;
        if let Some(owner) = self.target.sidecar_owner(self.service).filter(|_| !init.is_empty()) {
            let message = format!("it starts with the pods of {owner}, so no `init` step of its own can run first");
            self.refuse("octocompose", message, &format!("move its steps to {owner}"));
        }
        for step in init {
            for stopped in &step.stops {
                let owner = self.stack.services.get(stopped).and_then(|it| self.target.sidecar_owner(it));
                if let Some(owner) = owner.filter(|owner| !step.stops.iter().any(|other| other == owner)) {
                    let message = format!("its step can't stop {stopped}, which runs in the pods of {owner}");
                    self.refuse("octocompose", message, &format!("add {owner} to `stops`"));
                }
            }
        }
    }

    fn something_to_run(&mut self) {
        let service = self.service;
        if self.target.placement.capabilities.images {
            if service.image.is_none() && service.build.is_none() {
                self.refuse(
                    "",
                    format!("{} needs an image", self.operator()),
                    "add `image` or `build`, or choose `--operator baremetal`",
                );
            }
            return;
        }
        let from_repos = self.stack.repos.services.get(self.name).is_some_and(|repo| repo.baremetal.is_some());
        if service.argv().is_empty() && !from_repos && service.octocompose.systemd.unit.is_none() {
            self.refuse(
                "",
                format!("{} needs a program to run", self.operator()),
                "add `command`, or a binary under `repos.services`",
            );
        }
    }

    fn limits(&mut self, json: &serde_json::Value) {
        for limit in &self.target.placement.capabilities.limits {
            let is_refused_anyway =
                !self.target.placement.capabilities.images && isolation::refuses(&limit.key, &self.target.placement);
            if !is_refused_anyway && limit.key.split('.').try_fold(json, |json, key| json.get(key)).is_some() {
                let path: Vec<&str> = ["services", self.name].into_iter().chain(limit.key.split('.')).collect();
                let verb = if limit.severity == Severity::Error { "can't honour" } else { "ignores" };
                let message = format!("{}: {} {verb} `{}`", self.name, self.operator(), limit.key);
                self.findings.push(Finding { severity: limit.severity, ..Finding::error(&path, message, &limit.hint) });
            }
        }
    }

    /// Any user of the machine that a process runs on can read its arguments, in a container too.
    fn secrets_in_arguments(&mut self) {
        let service = self.service;
        let own = &self.service.octocompose;
        let joined =
            self.stack.rendered.get(self.name).into_iter().flat_map(|rendered| rendered.joined.values().flatten());
        // A built-in check is no process.
        let steps = own.validate.iter().chain(&own.init).chain(&own.health).chain(joined);
        let steps = steps.filter(|step| !checks::NAMES.contains(&step.tool.as_str())).map(|step| &step.args);
        let actions = own.actions.values().flat_map(|action| [&action.command, &action.args]);
        let commands: [(&str, Vec<&Vec<String>>); 6] = [
            ("entrypoint", service.entrypoint.iter().collect()),
            ("command", service.command.iter().collect()),
            ("healthcheck", service.healthcheck.iter().map(|check| &check.test).collect()),
            ("post_start", service.post_start.iter().map(|hook| &hook.command).collect()),
            ("pre_stop", service.pre_stop.iter().map(|hook| &hook.command).collect()),
            ("octocompose", steps.chain(actions).collect()),
        ];
        for (key, commands) in commands {
            if commands.into_iter().flatten().any(|word| deferred::is_secret(word)) {
                let message = format!(
                    "{}: a secret is in a process's arguments, which every user of its host can read",
                    self.name
                );
                let hint = "give it as a variable, or in a file from `secrets` or `configs`";
                self.findings.push(Finding::warning(&["services", self.name, key], message, hint));
            }
        }
    }

    /// Nothing is mounted for a process, so it finds a volume or a file only where `text`, its keys, say.
    fn untold_paths(&mut self, volumes: &Path, text: &str) {
        let name = self.name;
        let service = self.service;
        if service.octocompose.systemd.unit.is_some() {
            return;
        }
        for (index, mount) in service.volumes.iter().enumerate() {
            let path = ["services", name, "volumes", &index.to_string()];
            let target = &mount.target;
            if mount.is_anonymous_volume() {
                let message =
                    format!("{name}: a process gets no anonymous volume, so what it writes to {target} is in none");
                let hint = "name the volume and give the program its path, or move it under `octocompose.operators.docker-compose`";
                self.findings.push(Finding::error(&path, message, hint));
            }
            if let Some(source) = mount.bound_path().filter(|source| self.misplaces(mount, Path::new(source))) {
                let message =
                    format!("{name}: {source} is not at {target} for a process, and nothing tells it where it is");
                let hint = format!(
                    "pass `{}` in its command, environment or a config; if it only reads there, add `:ro`",
                    template_of("volumes", target)
                );
                self.findings.push(Finding::error(&path, message, hint));
            }
            let Some(key) = mount.named_volume() else { continue };
            let folder = volumes.join(key);
            let is_at_target = folder == Path::new(target)
                || folder.canonicalize().is_ok_and(|real| Path::new(target).canonicalize().is_ok_and(|it| it == real));
            if !is_at_target && !mentions(text, &folder.to_string_lossy()) {
                let message = format!(
                    "{name}: the volume `{key}` is not at {target} for a process, and nothing tells it where it is"
                );
                let hint = format!("pass `{}` in its command, environment or a config", template_of("volumes", key));
                self.findings.push(Finding::error(&path, message, hint));
            }
        }
        for (section, references) in [("secrets", &service.secrets), ("configs", &service.configs)] {
            for (index, key) in references.iter().map(|reference| &reference.source).enumerate() {
                if !mentions(text, &format!("{}/{section}/{key}", Value::Files.placeholder())) {
                    let message = format!(
                        "{name}: the file `{key}` is not at its target for a process, and nothing tells it where it is"
                    );
                    let hint = format!("pass `{}` in its command, environment or a config", template_of(section, key));
                    self.findings.push(Finding::warning(
                        &["services", name, section, &index.to_string()],
                        message,
                        hint,
                    ));
                }
            }
        }
    }

    /// Whether the process would write to the bind's target on the host, for all that its keys say of `source`.
    fn misplaces(&self, mount: &Mount, source: &Path) -> bool {
        let service = self.service;
        let dir = self.stack.dir.join(service.working_dir.clone().unwrap_or_default());
        let is_for_data = !mount.read_only && (source.is_dir() || !source.exists() || code::is_data(source));
        let is_at_hand =
            files::real_path(source) == files::real_path(Path::new(&mount.target)) || dir.starts_with(source);
        if !is_for_data || is_at_hand {
            return false;
        }
        let configs = self.stack.rendered.get(self.name).into_iter().flat_map(|rendered| rendered.configs.values());
        let mut texts = Vec::from_iter(configs.cloned());
        texts.extend(service.clone().commands_and_values_mut().map(std::mem::take));
        // A path may follow a redirection, or a scheme such as `sqlite:`.
        let words = code::words_in(&texts).flat_map(|word| word.split(['<', '>', ':']));
        // Alone, a service's name is a host, and the command's first word is a program.
        let argv = service.argv();
        let is_path =
            |word: &&str| !self.stack.services.contains_key(*word) && argv.first().is_none_or(|it| it != word);
        let mut paths =
            words.filter(|word| word.contains('/') || is_path(word)).map(|word| config::clean(&dir.join(word)));
        let is_told = paths.any(|path| path.starts_with(source))
            || texts.iter().any(|text| crate::text::mentions(text, &source.to_string_lossy()));
        !is_told
    }

    /// A later file that gives a port an address adds an entry, as in Compose, and the earlier one would keep it open.
    fn widened_ports(&mut self) {
        let ports = &self.service.ports;
        let covers = |wide: &Port, narrow: &Port| {
            let has_its_family = wide.host_ip.is_none() || wide.host().is_ipv4() == narrow.host().is_ipv4();
            let is_same_port = wide.fixed() == narrow.fixed() && wide.is_tcp() == narrow.is_tcp();
            wide.host().is_unspecified() && has_its_family && is_same_port
        };
        let mut narrowed = ports.iter().filter(|port| !port.host().is_unspecified() && port.fixed().is_some());
        if let Some(narrow) = narrowed.find(|narrow| ports.iter().any(|wide| covers(wide, narrow))) {
            let host = narrow.host();
            let port = narrow.published.as_deref().unwrap_or_default();
            let hint = "keep one entry; to replace an earlier file's list, write `ports: !override [...]`";
            self.refuse("ports", format!("the port {port} is published on {host}, and on every address too"), hint);
        }
    }

    fn shared_ports(&mut self) {
        let service = self.service;
        let placement = &self.target.placement;
        if service.replicas() > 1 && !self.target.has_workloads() {
            if let Some((port, protocol)) = placement.unshared_port(service) {
                let hint = "no front can hold it for them; run one replica, or publish a range";
                self.refuse(
                    "ports",
                    format!("{} replicas can't share the port {port}/{protocol}", service.replicas()),
                    hint,
                );
            }
            if service.container_name.is_some() && placement.capabilities.images {
                self.refuse("container_name", "replicas can't share a `container_name`".into(), "remove it");
            }
        }
        if placement.has_own_front(service) {
            let front = Front { ports: placement.front_ports(service), home: None };
            let listed = service.container_ports();
            if let Some((_, port)) = front.inner_ports().find(|(own, inner)| listed.contains(&(*inner, own.protocol))) {
                let message = format!("its front needs the container port {port} for a published one");
                self.refuse("ports", message, "have the service listen on another port");
            }
        }
        if placement.layout.is_host() {
            self.untold_ports();
        }
    }

    /// A port that is chosen when a replica starts can't be in the program's own settings.
    fn untold_ports(&mut self) {
        let service = self.service;
        let placement = &self.target.placement;
        let fronted = placement.front_ports(service).into_iter().map(|port| {
            (
                port.target,
                format!(
                    "the front holds the port {}, but the service is never told where to listen instead",
                    port.port
                ),
            )
        });
        let picked =
            service.ports.iter().filter(|port| placement.picked_from(service, port.target).is_some()).map(|port| {
                (
                    port.target,
                    format!("a port is picked for its port {}, but the service is never told which", port.target),
                )
            });
        let chosen = Vec::from_iter(fronted.chain(picked));
        if chosen.is_empty() {
            return;
        }
        let told = (&service.entrypoint, &service.command, &service.environment, self.stack.rendered.get(self.name));
        let told = deferred::values(&serde_json::to_string(&told).unwrap_or_default());
        if let Some((_, message)) = chosen.into_iter().find(|(target, _)| !told.contains(&Value::Port(*target))) {
            let hint = "pass `{{.service.address}}` or `{{.service.port}}` in its command, environment or a config";
            self.refuse("ports", message, hint);
        }
    }
}

/// Whether the JSON `text` holds `path`.
fn mentions(text: &str, path: &str) -> bool {
    let quoted = serde_json::Value::from(path).to_string();
    crate::text::mentions(text, &quoted[1..quoted.len() - 1])
}

/// The template that gives the path of one of a service's volumes, secrets or configs.
fn template_of(section: &str, key: &str) -> String {
    if key.contains(['-', '.', '/']) || key.starts_with(|c: char| c.is_ascii_digit()) {
        format!("{{{{index .service.{section} \"{key}\"}}}}")
    } else {
        format!("{{{{.service.{section}.{key}}}}}")
    }
}
