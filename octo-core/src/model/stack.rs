use std::path::PathBuf;

use super::{Chart, Config, Map, Network, Repos, Secret, Service, Span, Step, Volume};

record! {
    /// A whole stack, for the operators that it was resolved for.
    pub struct Stack shows(name, dir, services, inactive, networks, volumes, secrets, configs, octoctl, copy) {
        /// The project's name.
        name: String,
        /// The folder of its first file.
        dir: PathBuf,
        /// Those of the active profiles that aren't disabled.
        services: Map<Service>,
        /// Those left out because none of their profiles is active. They are not removed where they run.
        inactive: Vec<String>,
        /// What templates gave for each service, beyond its own keys.
        rendered: Map<Rendered>,
        /// For each service, what `config show` lays over it: keys that resolving has used up.
        shown: Map<serde_json::Value>,
        networks: Map<Network>,
        volumes: Map<Volume>,
        secrets: Map<Secret>,
        /// The entries of `configs` that services mount.
        configs: Map<Config>,
        /// The other entries of `configs`.
        values: Map<serde_json::Value>,
        repos: Repos,
        octoctl: Settings,
        /// The remote includes.
        charts: Vec<Chart>,
        /// Set if it is a further copy of what its files describe.
        copy: Option<StackCopy>,
    }

    /// What sets a copy apart.
    pub struct StackCopy {
        /// As `--copy` takes it.
        name: String,
        /// The port of the host that it has in place of each that the files fix.
        ports: std::collections::BTreeMap<u16, u16>,
    }

    /// What was rendered for one service.
    pub struct Rendered shows() {
        /// The content of each config that it mounts and that has `content`, `environment` or `template`.
        configs: Map<String>,
        /// Its compiled values as JSON text, if it has `octocompose.config`.
        values: Option<String>,
        /// For each bound requirement, the provider's `joined` steps as rendered for this consumer.
        joined: Map<Vec<Step>>,
        /// The names of the variables that it has from its caller although no file names them, as a Procfile's process does.
        inherited: Vec<String>,
        /// The count of replicas in the files, where `scale` has overridden it.
        file_replicas: Option<u32>,
    }

    /// The `octoctl` section.
    pub struct Settings shows(operator, targets, engine) {
        /// The operator's name as it was chosen, perhaps an alias.
        operator: String,
        targets: Map<Target>,
        secrets: Option<SecretStore>,
        prompts: Vec<Prompt>,
        notify: Vec<Notify>,
        engine: EngineSettings,
        /// All other keys, which belong to the operator. Scalars are strings, as they were written.
        #[serde(flatten)]
        keys: Map<serde_json::Value>,
    }

    /// A further place where services of the stack run.
    pub struct Target shows(operator) {
        operator: String,
        /// The host at which other targets reach its published ports.
        address: Option<String>,
        /// All other keys, which belong to its operator.
        #[serde(flatten)]
        keys: Map<serde_json::Value>,
    }

    /// The default source of secrets.
    pub struct SecretStore shows(tool, depends) {
        tool: String,
        args: Vec<String>,
        /// Services of the stack that must be ready before it is asked.
        depends: Vec<String>,
    }

    /// A variable that is asked for, and never written to disk.
    pub struct Prompt {
        /// What the user is asked.
        name: String,
        #[serde(rename = "type")]
        kind: PromptKind,
        var: String,
    }

    /// Where events are sent. It has a `webhook` or a `tool`.
    pub struct Notify shows(tool, on) {
        webhook: Option<String>,
        tool: Option<String>,
        args: Vec<String>,
        /// Empty means all.
        on: Vec<EventKind>,
    }

    /// Settings of the engine.
    pub struct EngineSettings {
        /// How many revisions are kept. Unset means 20.
        history: Option<u32>,
        /// How long each service has to become ready. Unset means five minutes.
        timeout: Option<Span>,
        /// The host at which other targets reach the top-level operator's published ports.
        address: Option<String>,
        /// The keys of the networks that a copy joins as the files name them, instead of having its own.
        shared_networks: Vec<String>,
    }
}

words! {
    /// Whether an answer is shown while it is typed.
    pub enum PromptKind {
        Password = "password",
        Text = "text",
    }
}

impl Stack {
    /// The service with this name, or an error that suggests another.
    pub fn service(&self, name: &str) -> crate::Result<&Service> {
        self.services.get(name).ok_or_else(|| {
            let hint = crate::text::suggest(name, self.services.keys().map(String::as_str));
            crate::Error::usage(format!("there is no service `{name}`")).with_hint(hint)
        })
    }
}

words! {
    /// What an event tells.
    pub enum EventKind {
        Started = "started",
        Stopped = "stopped",
        Removed = "removed",
        Completed = "completed",
        Crashed = "crashed",
        Restarted = "restarted",
        Healthy = "healthy",
        Unhealthy = "unhealthy",
        Updated = "updated",
        Failed = "failed",
        RolledBack = "rolled-back",
        Drifted = "drifted",
        Repaired = "repaired",
        Action = "action",
    }
}
