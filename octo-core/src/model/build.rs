use super::{ByteSize, FileReference, Map, Ulimit};

record! {
    /// How a service's image is built.
    pub struct Build shows(dockerfile, target) {
        /// An absolute path, or a URL.
        context: String,
        dockerfile: Option<String>,
        dockerfile_inline: Option<String>,
        args: Map<Option<String>>,
        target: Option<String>,
        additional_contexts: Map<String>,
        cache_from: Vec<String>,
        cache_to: Vec<String>,
        entitlements: Vec<String>,
        extra_hosts: Vec<String>,
        isolation: Option<String>,
        labels: Map<String>,
        network: Option<String>,
        no_cache: bool,
        no_cache_filter: Vec<String>,
        platforms: Vec<String>,
        privileged: bool,
        provenance: Option<String>,
        pull: bool,
        sbom: Option<String>,
        secrets: Vec<FileReference>,
        shm_size: Option<ByteSize>,
        ssh: Vec<String>,
        tags: Vec<String>,
        ulimits: Map<Ulimit>,
    }
}
