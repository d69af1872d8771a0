use std::path::PathBuf;

use super::{ByteSize, Map};

record! {
    /// An entry of a service's `volumes`.
    pub struct Mount {
        /// Always set.
        #[serde(rename = "type")]
        kind: Option<MountKind>,
        /// A key of the stack's `volumes`, or an absolute path of the host. Unset for an anonymous volume.
        source: Option<String>,
        target: String,
        read_only: bool,
        consistency: Option<String>,
        bind: Option<BindOptions>,
        volume: Option<VolumeOptions>,
        tmpfs: Option<TmpfsOptions>,
        image: Option<VolumeOptions>,
    }

    /// Options of a mounted path of the host.
    pub struct BindOptions {
        /// Unset means true.
        create_host_path: Option<bool>,
        propagation: Option<String>,
        recursive: Option<String>,
        selinux: Option<String>,
    }

    /// Options of a mounted volume or image.
    pub struct VolumeOptions shows(nocopy, subpath) {
        labels: Map<String>,
        nocopy: bool,
        subpath: Option<String>,
    }

    /// Options of a folder in memory.
    pub struct TmpfsOptions {
        size: Option<ByteSize>,
        mode: Option<u32>,
    }

    /// A named volume of the stack.
    pub struct Volume shows(name, driver, external) {
        /// Its name at the backend: `PROJECT_KEY` unless the file says otherwise.
        name: String,
        driver: Option<String>,
        driver_opts: Map<String>,
        external: bool,
        labels: Map<String>,
        octocompose: VolumeExtension,
    }

    /// OctoCompose's own keys of a volume.
    pub struct VolumeExtension {
        size: Option<ByteSize>,
        access_mode: Option<AccessMode>,
        storage_class: Option<String>,
        /// Every replica gets a volume of its own.
        per_replica: bool,
    }

    /// An entry of a service's `secrets` or `configs`.
    pub struct FileReference {
        source: String,
        /// As written, or Compose's default; a relative one lies under `/run/secrets` for a secret.
        target: Option<String>,
        uid: Option<String>,
        gid: Option<String>,
        /// In octal, such as `0440`.
        mode: Option<String>,
    }

    /// A file that services mount: an entry of `configs` that a service lists.
    pub struct Config shows(name, file, external) {
        name: String,
        file: Option<PathBuf>,
        /// The `file` is a template; what it renders to is in each service's [`Rendered`](super::Rendered).
        template: bool,
        content: Option<String>,
        environment: Option<String>,
        external: bool,
        labels: Map<String>,
        /// For Swarm; kept as written.
        template_driver: Option<String>,
    }

    /// Where a secret comes from. Exactly one source is set; `octoctl.secrets` is already filled in as the default.
    pub struct Secret shows(name, file, environment, tool, external) {
        name: String,
        file: Option<PathBuf>,
        environment: Option<String>,
        generate: Option<Generate>,
        /// The question to ask.
        prompt: Option<String>,
        tool: Option<String>,
        args: Vec<String>,
        /// `NAME/KEY` of a Secret in the stack's namespace, whose value is stored like any other.
        kubernetes: Option<String>,
        /// It exists at the backend, and services get it from there.
        external: bool,
        labels: Map<String>,
        /// For Swarm; kept as written.
        driver: Option<String>,
        /// For Swarm; kept as written.
        driver_opts: Map<String>,
        /// For Swarm; kept as written.
        template_driver: Option<String>,
    }

    /// How a secret is made.
    pub struct Generate {
        /// Unset means 32.
        length: Option<u32>,
        /// Unset means letters and digits.
        alphabet: Option<String>,
    }
}

words! {
    /// What is mounted.
    pub enum MountKind {
        Volume = "volume",
        Bind = "bind",
        Tmpfs = "tmpfs",
        Image = "image",
        NamedPipe = "npipe",
        Cluster = "cluster",
    }

    /// How many may write to a volume at once.
    pub enum AccessMode {
        ReadWriteOnce = "ReadWriteOnce",
        ReadWriteOncePod = "ReadWriteOncePod",
        ReadWriteMany = "ReadWriteMany",
        ReadOnlyMany = "ReadOnlyMany",
    }
}

impl Secret {
    /// Whether its value comes from the caller: a file, a variable, a prompt or a tool.
    pub(crate) fn is_callers(&self) -> bool {
        self.generate.is_none() && self.kubernetes.is_none() && !self.external
    }
}

impl Mount {
    /// Whether a service may keep data in a folder of the host through it.
    pub(crate) fn is_writable_bind(&self) -> bool {
        self.kind == Some(MountKind::Bind) && !self.read_only
    }

    /// The path of the host that this binds, if it binds one.
    pub fn bound_path(&self) -> Option<&str> {
        self.source.as_deref().filter(|_| self.kind == Some(MountKind::Bind))
    }

    /// The key of the named volume that this mounts, if it mounts one.
    pub fn named_volume(&self) -> Option<&str> {
        self.source.as_deref().filter(|_| self.kind.unwrap_or_default() == MountKind::Volume)
    }

    /// Whether this mounts a volume that has no name.
    pub fn is_anonymous_volume(&self) -> bool {
        self.source.is_none() && self.kind.unwrap_or_default() == MountKind::Volume
    }
}

impl Volume {
    /// Whether two versions of a service must not write to it at once.
    pub fn is_single_writer(&self) -> bool {
        matches!(
            self.octocompose.access_mode.unwrap_or_default(),
            AccessMode::ReadWriteOnce | AccessMode::ReadWriteOncePod
        )
    }
}
