use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{
    Attachment, BlkioConfig, Build, ByteSize, Deploy, DeployMode, DeviceRequest, Extension, FileReference, Map, Mount,
    Port, Protocol, Restart, RestartCondition, Span, UpdateConfig, WorkloadKind,
};

record! {
    /// One service, with every short form written out. Env files and label files are already read into it.
    pub struct Service shows(image, profiles, ports) {
        annotations: Map<String>,
        attach: Option<bool>,
        blkio_config: Option<BlkioConfig>,
        build: Option<Box<Build>>,
        cap_add: Vec<String>,
        cap_drop: Vec<String>,
        cgroup: Option<String>,
        cgroup_parent: Option<String>,
        command: Option<Vec<String>>,
        configs: Vec<FileReference>,
        container_name: Option<String>,
        cpu_count: Option<i64>,
        cpu_percent: Option<f64>,
        cpu_period: Option<i64>,
        cpu_quota: Option<i64>,
        cpu_rt_period: Option<i64>,
        cpu_rt_runtime: Option<i64>,
        cpu_shares: Option<i64>,
        cpus: Option<f64>,
        cpuset: Option<String>,
        credential_spec: Map<String>,
        /// With those implied by `links`, `network_mode`, `volumes_from`, `depends` and relations.
        depends_on: Map<Dependency>,
        deploy: Box<Deploy>,
        /// For [live edits](crate::Project::develop); kept as written.
        develop: Option<serde_json::Value>,
        device_cgroup_rules: Vec<String>,
        devices: Vec<Device>,
        dns: Vec<String>,
        dns_opt: Vec<String>,
        dns_search: Vec<String>,
        domainname: Option<String>,
        entrypoint: Option<Vec<String>>,
        /// A name without a value was not set where the files were loaded, and is not passed on.
        environment: Map<Option<String>>,
        /// `PORT` or `FIRST-LAST`, perhaps with `/PROTOCOL`.
        expose: Vec<String>,
        external_links: Vec<String>,
        /// Each is `HOST=ADDRESS`.
        extra_hosts: Vec<String>,
        gpus: Vec<DeviceRequest>,
        group_add: Vec<String>,
        healthcheck: Option<Healthcheck>,
        hostname: Option<String>,
        /// Also filled from `repos.services.NAME.docker`.
        image: Option<String>,
        init: Option<bool>,
        ipc: Option<String>,
        isolation: Option<String>,
        labels: Map<String>,
        links: Vec<String>,
        logging: Option<Logging>,
        mac_address: Option<String>,
        mem_limit: Option<ByteSize>,
        mem_reservation: Option<ByteSize>,
        mem_swappiness: Option<ByteSize>,
        memswap_limit: Option<ByteSize>,
        /// For Docker's model runner; kept as written.
        models: Option<serde_json::Value>,
        network_mode: Option<String>,
        /// Holds `default` when the service names no network and has no `network_mode`.
        networks: Map<Option<Attachment>>,
        /// OctoCompose's own keys.
        octocompose: Box<Extension>,
        oom_kill_disable: bool,
        oom_score_adj: Option<i64>,
        pid: Option<String>,
        pids_limit: Option<i64>,
        platform: Option<String>,
        ports: Vec<Port>,
        post_start: Vec<Hook>,
        pre_stop: Vec<Hook>,
        privileged: bool,
        profiles: Vec<String>,
        /// For Compose's provider services; kept as written.
        provider: Option<serde_json::Value>,
        pull_policy: Option<String>,
        pull_refresh_after: Option<String>,
        read_only: bool,
        restart: Option<Restart>,
        runtime: Option<String>,
        scale: Option<u32>,
        secrets: Vec<FileReference>,
        security_opt: Vec<String>,
        shm_size: Option<ByteSize>,
        stdin_open: bool,
        stop_grace_period: Option<Span>,
        stop_signal: Option<String>,
        storage_opt: Map<String>,
        sysctls: Map<String>,
        tmpfs: Vec<String>,
        tty: bool,
        ulimits: Map<Ulimit>,
        use_api_socket: bool,
        user: Option<String>,
        userns_mode: Option<String>,
        uts: Option<String>,
        volume_driver: Option<String>,
        volumes: Vec<Mount>,
        volumes_from: Vec<String>,
        working_dir: Option<PathBuf>,
    }

    /// What a service waits for before it starts.
    pub struct Dependency {
        condition: Option<Condition>,
        /// Unset means true.
        required: Option<bool>,
        /// Restart this service when the dependency is replaced or restarted.
        restart: bool,
    }

    /// Compose's health check.
    pub struct Healthcheck shows(interval, timeout, retries, disable) {
        /// Begins with `CMD`, `CMD-SHELL` or `NONE`. Empty means the image's own.
        test: Vec<String>,
        interval: Option<Span>,
        timeout: Option<Span>,
        retries: Option<u32>,
        start_period: Option<Span>,
        start_interval: Option<Span>,
        disable: bool,
    }

    /// A command that runs in an instance after it starts or before it stops.
    pub struct Hook shows() {
        command: Vec<String>,
        user: Option<String>,
        privileged: bool,
        working_dir: Option<PathBuf>,
        environment: Map<Option<String>>,
    }

    /// A device of the host.
    pub struct Device {
        source: String,
        target: String,
        permissions: String,
    }

    /// The container engine's log driver.
    pub struct Logging shows(driver) {
        driver: Option<String>,
        options: Map<String>,
    }
}

words! {
    /// The state that a dependency must reach.
    pub enum Condition {
        Started = "service_started",
        Healthy = "service_healthy",
        Completed = "service_completed_successfully",
    }
}

/// A resource limit of a process. -1 means unlimited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Ulimit {
    /// The same soft and hard limit.
    Both(i64),
    /// A soft limit that the process may raise to the hard one.
    Split {
        /// What is enforced.
        soft: i64,
        /// How far the process may raise it.
        hard: i64,
    },
}

impl Ulimit {
    /// The soft and the hard limit.
    pub fn limits(self) -> (i64, i64) {
        match self {
            Self::Both(limit) => (limit, limit),
            Self::Split { soft, hard } => (soft, hard),
        }
    }
}

impl Dependency {
    /// Whether the service can't start without it.
    pub(crate) fn is_required(&self) -> bool {
        self.required != Some(false)
    }
}

impl Healthcheck {
    /// This check, with what it leaves unset taken from its image's.
    #[must_use]
    pub fn over(&self, image: &Self) -> Self {
        let span = |own: Option<Span>, other| own.filter(|span| !span.0.is_zero()).or(other);
        let has_test = self.disable || !self.test.is_empty();
        let chosen = if has_test { self } else { image };
        Self {
            test: chosen.test.clone(),
            disable: chosen.disable,
            interval: span(self.interval, image.interval),
            timeout: span(self.timeout, image.timeout),
            start_period: span(self.start_period, image.start_period),
            start_interval: span(self.start_interval, image.start_interval),
            retries: self.retries.filter(|retries| *retries > 0).or(image.retries),
        }
    }

    /// The command to run in the instance, unless the check is switched off or has none.
    pub fn command(&self) -> Option<Vec<String>> {
        match self.test.split_first().filter(|_| !self.disable)? {
            (form, words) if form == "CMD" => Some(words.to_vec()),
            (form, words) if form == "CMD-SHELL" => Some(vec!["/bin/sh".into(), "-c".into(), words.join(" ")]),
            _ => None,
        }
    }
}

/// The ports that entries of `expose` stand for.
pub fn exposed_ports(entries: &[String]) -> impl Iterator<Item = (u16, Protocol)> {
    let ranges = entries.iter().filter_map(|entry| {
        let (range, protocol) = entry.split_once('/').unwrap_or((entry, "tcp"));
        let protocol = *Protocol::ALL.iter().find(|known| known.as_str() == protocol)?;
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some((first.parse::<u16>().ok()?..=last.parse().ok()?).map(move |port| (port, protocol)))
    });
    ranges.flatten()
}

impl Service {
    /// Those of `volumes` that it writes to and that have one writer at a time, by key.
    pub fn single_writer_volumes<'a>(
        &'a self,
        volumes: &'a Map<super::Volume>,
    ) -> impl Iterator<Item = (&'a String, &'a super::Volume)> {
        let written = self.volumes.iter().filter(|mount| !mount.read_only);
        let named = written.filter_map(|mount| volumes.get_key_value(mount.named_volume()?));
        named.filter(|(_, volume)| volume.is_single_writer())
    }

    /// The values of variables and the words of commands, its steps' and actions' too: all that may name a secret.
    pub(crate) fn commands_and_values_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let own = &mut *self.octocompose;
        let hooks = self.post_start.iter_mut().chain(&mut self.pre_stop);
        let steps = own.health.iter_mut().chain(&mut own.init).chain(&mut own.validate);
        let actions = own.actions.values_mut();
        (self.environment.values_mut().flatten())
            .chain(self.entrypoint.iter_mut().chain(&mut self.command).flatten())
            .chain(self.healthcheck.iter_mut().flat_map(|check| check.test.iter_mut().skip(1)))
            .chain(hooks.flat_map(|it| it.command.iter_mut().chain(it.environment.values_mut().flatten())))
            .chain(steps.flat_map(|it| it.args.iter_mut().chain(it.env.values_mut())))
            .chain(actions.flat_map(|it| it.command.iter_mut().chain(&mut it.args).chain(it.env.values_mut())))
    }

    /// The widest address on which it publishes the container port `target`.
    pub(crate) fn published_host(&self, target: u16) -> Option<std::net::IpAddr> {
        let published = self.ports.iter().filter(|port| port.target == target).map(Port::host);
        published.min_by_key(|host| !host.is_unspecified())
    }

    /// `entrypoint` followed by `command`.
    pub fn argv(&self) -> Vec<String> {
        self.entrypoint.iter().chain(&self.command).flatten().cloned().collect()
    }

    /// The variables that have a value.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.environment.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_deref()?)))
    }

    /// How many replicas are wanted.
    pub fn replicas(&self) -> u32 {
        self.scale.or(self.deploy.replicas).unwrap_or(1)
    }

    /// How long the service gets between its stop signal and SIGKILL.
    pub fn grace_period(&self) -> Duration {
        Span::or_seconds(self.stop_grace_period, 10)
    }

    /// `deploy.update_config`, or its defaults.
    pub fn update_config(&self) -> UpdateConfig {
        self.deploy.update_config.clone().unwrap_or_default()
    }

    /// The policy from `deploy.restart_policy`, else from `restart`.
    pub fn restart_policy(&self) -> Restart {
        let Some(policy) = &self.deploy.restart_policy else { return self.restart.unwrap_or_default() };
        match policy.condition.unwrap_or_default() {
            RestartCondition::Any | RestartCondition::Always => Restart::Always,
            RestartCondition::OnFailure => Restart::OnFailure(policy.max_attempts.filter(|limit| *limit > 0)),
            RestartCondition::UnlessStopped => Restart::UnlessStopped,
            RestartCondition::None | RestartCondition::No => Restart::No,
        }
    }

    /// Whether its file says that it may end for good: it is never restarted, or only after a failure and serves nothing.
    pub fn may_end(&self) -> bool {
        let is_told = self.restart.is_some() || self.deploy.restart_policy.is_some();
        let serves =
            !self.container_ports().is_empty() || self.healthcheck.is_some() || !self.octocompose.health.is_empty();
        match self.restart_policy() {
            Restart::No => is_told,
            Restart::OnFailure(_) => !serves,
            Restart::Always | Restart::UnlessStopped => false,
        }
    }

    /// Whether a cluster runs it once on each node.
    pub(crate) fn is_on_every_node(&self) -> bool {
        self.deploy.mode == Some(DeployMode::Global)
            || self.octocompose.kubernetes.kind == Some(WorkloadKind::DaemonSet)
    }

    /// The service whose network this one shares through `network_mode: service:NAME`.
    pub fn network_owner(&self) -> Option<&str> {
        self.network_mode.as_deref()?.strip_prefix("service:")
    }

    /// The services of which it shares any namespace.
    pub(crate) fn namespace_owners(&self) -> impl Iterator<Item = &str> {
        let modes = [&self.network_mode, &self.pid, &self.ipc];
        modes.into_iter().filter_map(|mode| mode.as_deref()?.strip_prefix("service:"))
    }

    /// Every container port once: those of `ports`, then those of `expose`.
    pub fn container_ports(&self) -> Vec<(u16, Protocol)> {
        let mapped = self.ports.iter().map(|port| (port.target, port.protocol.unwrap_or_default()));
        let mut seen = std::collections::BTreeSet::new();
        mapped.chain(exposed_ports(&self.expose)).filter(|port| seen.insert(*port)).collect()
    }

    /// Whether its file asks for a new version to start before the old one stops.
    pub(crate) fn starts_first(&self) -> bool {
        self.update_config().order == Some(super::UpdateOrder::StartFirst)
    }

    /// Whether it asks for an address of its own in a network.
    pub(crate) fn has_fixed_address(&self) -> bool {
        self.networks.values().flatten().any(|it| it.ipv4_address.is_some() || it.ipv6_address.is_some())
    }

    /// Whether a front in its networks could stand for it.
    pub(crate) fn can_hide_behind_front(&self) -> bool {
        let own = &self.octocompose;
        self.network_mode.is_none() && !self.has_fixed_address() && own.job.is_none() && !own.external
    }

    /// The name of its target. The default one has the empty name.
    pub(crate) fn target_name(&self) -> &str {
        self.octocompose.target.as_deref().unwrap_or_default()
    }

    /// The paths of the host that it binds and may write to.
    pub(crate) fn writable_binds(&self) -> impl Iterator<Item = &Path> {
        self.volumes.iter().filter(|mount| mount.is_writable_bind()).filter_map(Mount::bound_path).map(Path::new)
    }
}

/// The name of the image that is built for a service without an `image`.
pub fn default_image_name(project: &str, service: &str) -> String {
    format!("{project}-{}", service.to_lowercase())
}
