use super::{ByteSize, Map, Span};

record! {
    /// Replicas, resources and update rules.
    pub struct Deploy shows(mode, replicas, update_config, resources, restart_policy) {
        mode: Option<DeployMode>,
        replicas: Option<u32>,
        labels: Map<String>,
        update_config: Option<UpdateConfig>,
        rollback_config: Option<UpdateConfig>,
        resources: Resources,
        restart_policy: Option<RestartPolicy>,
        /// For Swarm; kept as written.
        placement: Option<serde_json::Value>,
        endpoint_mode: Option<String>,
    }

    /// How replicas are replaced.
    pub struct UpdateConfig {
        /// How many at once; 0 means all. Unset means 1.
        parallelism: Option<u32>,
        delay: Option<Span>,
        failure_action: Option<FailureAction>,
        /// How long a new replica must stay up to count as good.
        monitor: Option<Span>,
        max_failure_ratio: Option<f64>,
        order: Option<UpdateOrder>,
    }

    /// What a replica may use, and what is set aside for it.
    pub struct Resources {
        limits: Option<Resource>,
        reservations: Option<Resource>,
    }

    /// Amounts of resources.
    pub struct Resource {
        cpus: Option<f64>,
        memory: Option<ByteSize>,
        pids: Option<i64>,
        devices: Vec<DeviceRequest>,
        /// For Swarm; kept as written.
        generic_resources: Option<serde_json::Value>,
    }

    /// A request for devices such as GPUs.
    pub struct DeviceRequest {
        capabilities: Vec<String>,
        driver: Option<String>,
        /// -1 means all.
        count: Option<i64>,
        device_ids: Vec<String>,
        options: Map<String>,
    }

    /// The long form of `restart`.
    pub struct RestartPolicy {
        condition: Option<RestartCondition>,
        delay: Option<Span>,
        max_attempts: Option<u32>,
        window: Option<Span>,
    }

    /// Limits on block devices.
    pub struct BlkioConfig {
        weight: Option<u16>,
        weight_device: Vec<BlkioDevice>,
        device_read_bps: Vec<BlkioDevice>,
        device_read_iops: Vec<BlkioDevice>,
        device_write_bps: Vec<BlkioDevice>,
        device_write_iops: Vec<BlkioDevice>,
    }

    /// The weight or rate of one block device.
    pub struct BlkioDevice {
        path: String,
        weight: Option<u16>,
        rate: Option<ByteSize>,
    }
}

words! {
    /// Whether a service has a count of replicas, or one on every node.
    pub enum DeployMode {
        Replicated = "replicated",
        Global = "global",
        ReplicatedJob = "replicated-job",
        GlobalJob = "global-job",
    }

    /// Whether an old replica ends before or after its successor is ready.
    pub enum UpdateOrder {
        StopFirst = "stop-first",
        StartFirst = "start-first",
    }

    /// What follows a failed update.
    pub enum FailureAction {
        Rollback = "rollback",
        Pause = "pause",
        Continue = "continue",
    }

    /// After which endings a service is restarted.
    pub enum RestartCondition {
        Any = "any",
        OnFailure = "on-failure",
        UnlessStopped = "unless-stopped",
        None = "none",
        Always = "always",
        No = "no",
    }
}
