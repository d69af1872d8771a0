use std::path::PathBuf;

use super::{ImageConfig, InlineFile, Map, Span};

record! {
    /// A service's `octocompose` keys. `operators` is already merged in, and steps that are switched off or
    /// meant for another operator are left out.
    pub struct Extension {
        /// Set on every job, also one that is a job only because another service waits for its completion.
        job: Option<JobPolicy>,
        /// Files, folders and globs whose content counts as part of the service. One that begins with `!` leaves files out.
        inputs: Vec<PathBuf>,
        config: Option<ConfigOptions>,
        /// Run before anything changes.
        validate: Vec<Step>,
        /// Run before a new or changed service starts.
        init: Vec<Step>,
        health: Vec<Step>,
        #[serde(rename = "onUnhealthy")]
        on_unhealthy: OnUnhealthy,
        /// Where the front passes bytes, it first tells who the client is.
        proxy_protocol: bool,
        provides: Map<Provision>,
        requires: Map<Requirement>,
        actions: Map<Action>,
        /// The service runs nothing, and only provides.
        external: bool,
        /// A key of `octoctl.targets`.
        target: Option<String>,
        kubernetes: KubernetesOptions,
        systemd: SystemdOptions,
    }

    /// How a service's values are compiled.
    pub struct ConfigOptions {
        globals: Option<String>,
        #[serde(rename = "withServiceName")]
        with_service_name: bool,
        #[serde(rename = "noTemplate")]
        no_template: bool,
    }

    /// One call of a tool.
    pub struct Step shows(tool, timeout, stops) {
        tool: String,
        args: Vec<String>,
        env: Map<String>,
        timeout: Option<Span>,
        /// Health only.
        interval: Option<Span>,
        /// Health only. Unset means 1.
        #[serde(rename = "successThreshold")]
        success_threshold: Option<u32>,
        /// Health only. Unset means 3.
        #[serde(rename = "failureThreshold")]
        failure_threshold: Option<u32>,
        /// `init` only: services that stay down while it runs.
        stops: Vec<String>,
        /// `init` only: once it has begun, the update is not rolled back.
        irreversible: bool,
        /// From `pre_start`, as are the next three: another image than the service's.
        image: Option<String>,
        user: Option<String>,
        privileged: bool,
        working_dir: Option<std::path::PathBuf>,
    }

    /// An interface that a service offers. What it renders to for a consumer is in that one's
    /// [`Rendered`](super::Rendered).
    pub struct Provision {
        interface: String,
    }

    /// An interface that a service needs.
    pub struct Requirement {
        interface: String,
        /// The provider it is bound to. Unset only if it is optional and there is none.
        from: Option<String>,
        optional: bool,
    }

    /// A named operation on a service. It has a `command` or a `tool`.
    pub struct Action shows(tool, schedule, on) {
        description: Option<String>,
        command: Vec<String>,
        tool: Option<String>,
        args: Vec<String>,
        env: Map<String>,
        /// Where `command` runs.
        #[serde(rename = "in")]
        place: ActionPlace,
        params: Map<Param>,
        timeout: Option<Span>,
        /// A cron rule of five fields, in UTC.
        schedule: Option<String>,
        on: Vec<Moment>,
    }

    /// A parameter of an action. One without a default must be given.
    pub struct Param shows(kind) {
        description: Option<String>,
        #[serde(rename = "type")]
        kind: ParamKind,
        default: Option<String>,
        #[serde(rename = "enum")]
        choices: Vec<String>,
    }

    /// Keys for the Kubernetes operator.
    pub struct KubernetesOptions shows(kind, service_type) {
        kind: Option<WorkloadKind>,
        service_type: Option<ServiceType>,
        ingress: Option<Ingress>,
        service_account: Option<String>,
        pull_secrets: Vec<String>,
        autoscale: Option<Autoscale>,
        /// For the Service through which it is reached from outside.
        service_annotations: Map<String>,
        /// Stands for what would be read from its image.
        image_config: Option<ImageConfig>,
        /// What is mounted at each path, instead of a config there, or laid over the volume that is mounted there.
        files: Map<Vec<InlineFile>>,
        /// Merged over the workload's manifest.
        patch: Option<serde_json::Value>,
    }

    /// The bounds of a count of replicas that follows their load.
    pub struct Autoscale {
        /// Unset means 1.
        min: Option<u32>,
        max: Option<u32>,
        /// The percentage of its reserved CPU that a replica should use. Unset means 80.
        cpu: Option<u32>,
    }

    /// A route into the cluster.
    pub struct Ingress {
        host: Option<String>,
        /// Unset means `/`.
        path: Option<String>,
        /// A container port. Unset means the first.
        port: Option<u16>,
        class: Option<String>,
        tls_secret: Option<String>,
        annotations: Map<String>,
    }

    /// Keys for the bare-metal operator under systemd.
    pub struct SystemdOptions {
        /// An existing unit that the service stands for.
        unit: Option<String>,
    }
}

words! {
    /// When a job runs.
    pub enum JobPolicy {
        Changed = "changed",
        Always = "always",
    }

    /// What happens to an instance that becomes unhealthy.
    pub enum OnUnhealthy {
        Report = "report",
        Restart = "restart",
    }

    /// Where an action's command runs: in a running instance, or as a one-off unit of the service.
    pub enum ActionPlace {
        Instance = "instance",
        Unit = "unit",
    }

    /// The type of an action's parameter.
    pub enum ParamKind {
        String = "string",
        Integer = "integer",
        Number = "number",
        Boolean = "boolean",
    }

    /// A moment at which an action runs by itself.
    pub enum Moment {
        BeforeUpgrade = "before-upgrade",
        AfterJoin = "after-join",
        BeforeLeave = "before-leave",
        Rotate = "rotate",
    }

    /// The kind of Kubernetes workload.
    pub enum WorkloadKind {
        Deployment = "Deployment",
        StatefulSet = "StatefulSet",
        DaemonSet = "DaemonSet",
    }

    /// The type of a Kubernetes Service.
    pub enum ServiceType {
        ClusterIp = "ClusterIP",
        NodePort = "NodePort",
        LoadBalancer = "LoadBalancer",
    }
}

impl Action {
    /// Whether it runs in a running instance.
    pub(crate) fn needs_instance(&self) -> bool {
        self.tool.is_none() && !self.runs_as_unit()
    }

    /// Whether its command runs in a one-off unit.
    pub(crate) fn runs_as_unit(&self) -> bool {
        self.tool.is_none() && self.place == ActionPlace::Unit
    }
}
