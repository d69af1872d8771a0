use std::path::PathBuf;

use super::{Build, Map};

record! {
    /// Where programs, images and files come from.
    pub struct Repos {
        services: Map<Repo>,
        tools: Map<Repo>,
        operators: Map<Program>,
        files: Map<RepoFile>,
    }

    /// A service's or tool's program and image.
    pub struct Repo {
        baremetal: Option<Program>,
        docker: Option<Image>,
    }

    /// A program for this host: a download, else something to build.
    pub struct Program {
        /// By `OS_ARCH` in Go's spelling, such as `linux_amd64`.
        binary: Map<Binary>,
        source: Option<SourceBuild>,
    }

    /// An executable, or a tar.gz or zip archive that holds one.
    pub struct Binary shows(path, sha256) {
        url: Option<String>,
        path: Option<PathBuf>,
        sha256: Option<String>,
        #[serde(rename = "sha256Url")]
        sha256_url: Option<String>,
        /// The executable's path inside the archive.
        binary: Option<String>,
    }

    /// A program that is built on this host.
    pub struct SourceBuild shows(path, reference) {
        path: Option<PathBuf>,
        repo: Option<String>,
        #[serde(rename = "ref")]
        reference: Option<String>,
        /// Shell lines, run in the checkout.
        #[serde(rename = "buildCmds")]
        build_cmds: Vec<String>,
        /// What they produce, relative to the checkout.
        binary: Option<String>,
    }

    /// An image and how to run it.
    pub struct Image shows() {
        registry: Option<String>,
        image: Option<String>,
        tag: Option<String>,
        entrypoint: Option<Vec<String>>,
        command: Option<Vec<String>>,
        build: Option<Build>,
    }

    /// A file that services read.
    pub struct RepoFile shows(path) {
        url: Option<String>,
        template: bool,
        /// Where it is on this host, once fetched and rendered.
        path: PathBuf,
    }

    /// A remote include, as it was resolved.
    pub struct Chart shows(sha256, version, range) {
        /// The URL as the including file gives it, made absolute. It names the chart in `octo.lock`.
        include: String,
        /// Where this version was fetched from.
        url: String,
        /// Empty if only `--insecure` let it through.
        sha256: String,
        version: Option<String>,
        /// The range of versions that the including file allows.
        range: Option<String>,
        versions: Option<VersionList>,
        /// Where its publisher's public key is.
        key: Option<String>,
    }

    /// Where a chart's versions are listed.
    pub struct VersionList shows(format) {
        format: VersionFormat,
        url: String,
        /// In a request for the list: the chart's `key`, which limits whose signature of an index counts.
        key: Option<String>,
    }
}

impl Chart {
    /// The request for its versions.
    pub(crate) fn version_list(&self) -> Option<VersionList> {
        Some(VersionList { key: self.key.clone(), ..self.versions.clone()? })
    }
}

words! {
    /// How a chart's versions are listed.
    pub enum VersionFormat {
        Github = "github",
        Git = "git",
        Index = "index",
    }
}

impl Image {
    /// `REGISTRY/IMAGE:TAG`, with the parts that are set.
    pub fn reference(&self) -> Option<String> {
        let registry = self.registry.as_ref().map_or(String::new(), |registry| format!("{registry}/"));
        let tag = self.tag.as_ref().map_or(String::new(), |tag| format!(":{tag}"));
        Some(format!("{registry}{}{tag}", self.image.as_ref()?))
    }
}

/// This host's operating system and architecture, in Go's spelling.
pub fn platform() -> (&'static str, &'static str) {
    let arch = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    };
    (if cfg!(target_os = "macos") { "darwin" } else { std::env::consts::OS }, arch)
}
