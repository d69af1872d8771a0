//! What the engine needs from the world besides operators. The `octo-plugin` crate implements it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::checks::BuiltIn;
use crate::event::Reporter;
use crate::model::{Program, VersionList, record};
use crate::operator::{OperatorFactory, Route};
use crate::{Environment, Error, Result};

/// Downloads, tools and webhooks. Every method may be cancelled at any await, and then leaves nothing running.
#[async_trait]
pub trait Plugins: Send + Sync {
    /// Refuses what these plugins can't do. The engine asks when it loads a stack, and before each use.
    fn require(&self, _ability: Ability) -> Result<()> {
        Ok(())
    }

    /// A remote file, only once its signature or checksum holds. A file that was fetched once is there offline.
    async fn fetch(&self, _request: &Fetch, _reporter: &Reporter) -> Result<Vec<u8>> {
        Err(Ability::Download.missing())
    }

    /// Downloads or builds a program for this host into the cache, where it stays.
    ///
    /// With [`Install::cached_only`] it writes nothing, and gives `None` if there would be work to do.
    async fn install(&self, _request: &Install, _reporter: &Reporter) -> Result<Option<Installed>> {
        Err(Ability::Download.missing())
    }

    /// Runs a built-in tool or an executable of this host. A tool that ran and failed is `Ok`; one that can't be
    /// started, or outlasts its timeout, is an error.
    async fn run_tool(&self, call: &ToolCall) -> Result<ToolOutput>;

    /// A chart's releases in no order, without drafts.
    async fn releases(&self, _list: &VersionList) -> Result<Vec<Release>> {
        Err(Ability::Download.missing())
    }

    /// Posts JSON to a webhook, once. The URL is secret, and is in no error.
    async fn post(&self, _url: &str, _body: &serde_json::Value) -> Result<()> {
        Err(Ability::PostWebhooks.missing())
    }

    /// Is the front of the deployment in `dir`, until that has no service left. It returns at once if another is.
    async fn serve_front(&self, _dir: &std::path::Path) -> Result<()> {
        Err(Ability::ServeFront.missing())
    }

    /// The operator that this executable is.
    fn executable_operator(&self, name: &str, path: PathBuf) -> Arc<dyn OperatorFactory>;
}

/// Something that a stack may need of [`Plugins`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ability {
    /// Executable tools and operators, and the checks of a TCP port.
    RunTools,
    /// `check-server-url` and `check-grpc`.
    CheckHttp,
    /// Those over TLS.
    CheckHttps,
    /// Remote files, programs of `repos`, and lists of releases.
    Download,
    /// `vault-client`.
    ReadVault,
    /// The `webhook` of `octoctl.notify`.
    PostWebhooks,
    /// The front on this host.
    ServeFront,
}

impl Ability {
    /// The error of a program that lacks it.
    pub fn missing(self) -> Error {
        let work = match self {
            Self::RunTools => "run tools or built-in checks",
            Self::CheckHttp => "run HTTP or gRPC checks",
            Self::CheckHttps => "run checks over TLS",
            Self::Download => "fetch remote files or install programs",
            Self::ReadVault => "read from Vault",
            Self::PostWebhooks => "post to webhooks",
            Self::ServeFront => "run the front",
        };
        Error::unsupported(format!("this program can't {work}")).with_hint("give the engine `octo_plugin::Standard`")
    }

    /// `plugins`, if there are some and they have it.
    pub(crate) fn of(self, plugins: Option<&dyn Plugins>) -> Result<&dyn Plugins> {
        let plugins = plugins.ok_or_else(|| self.missing())?;
        plugins.require(self).map(|()| plugins)
    }
}

record! {
    /// A request for a remote file of at most 16 MiB.
    pub struct Fetch shows(sha256, insecure) {
        url: String,
        /// The detached signature's URL. Unset means `URL.asc`.
        signature: Option<String>,
        /// Stands in for a signature.
        sha256: Option<String>,
        /// Where the publisher's key is. If keys have been trusted from there, no other counts.
        key: Option<String>,
        /// Accept a file with neither signature nor checksum, with a warning. A wrong checksum still fails.
        insecure: bool,
    }

    /// A request for a program.
    pub struct Install {
        /// Its name in `repos`.
        name: String,
        program: Program,
        /// As [`Fetch::insecure`].
        insecure: bool,
        cached_only: bool,
    }

    /// A program on this host.
    pub struct Installed {
        path: PathBuf,
        /// Of the executable.
        sha256: String,
        /// The commit that it was built from, if its source is a repository.
        commit: Option<String>,
    }

    /// How a tool ended.
    pub struct ToolOutput shows(status) {
        /// 0 passes. 128 plus the number for a signal.
        status: i32,
        /// At most the last MiB.
        stdout: String,
        /// At most the last MiB.
        stderr: String,
    }
}

/// One version of a chart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Release {
    /// The tag or version as it is listed, such as `v1.2.0`.
    pub version: String,
    /// The list marks it as not for production.
    #[serde(default)]
    pub prerelease: bool,
    /// Its absolute URL, from an index.
    pub url: Option<String>,
    /// Its checksum, from an index that is signed.
    pub sha256: Option<String>,
}

/// What a [`ToolCall`] runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tool {
    /// An executable of this host. When it ends, times out or is cancelled, so does all that it started.
    Executable(PathBuf),
    /// A check that needs no executable.
    Check(BuiltIn),
    /// `vault-client`. It prints `{"secrets": {…}}` with every key at its `--path`.
    Vault,
}

impl Tool {
    /// What it takes to run it.
    pub fn ability(&self) -> Ability {
        match self {
            Self::Check(BuiltIn::Http { tls: true, .. } | BuiltIn::Grpc { tls: true, .. }) => Ability::CheckHttps,
            Self::Check(BuiltIn::Http { .. } | BuiltIn::Grpc { .. }) => Ability::CheckHttp,
            Self::Check(BuiltIn::Tcp(_) | BuiltIn::OpenPort(_)) | Self::Executable(_) => Ability::RunTools,
            Self::Vault => Ability::ReadVault,
        }
    }
}

/// One run of a tool. It may hold secrets, so it must not be logged.
#[derive(Clone)]
#[non_exhaustive]
pub struct ToolCall {
    /// What to run.
    pub tool: Tool,
    /// Its arguments. Those of a [`Tool::Check`] are already in the check.
    pub args: Vec<String>,
    /// All of its variables.
    pub env: Environment,
    /// Its working folder.
    pub dir: PathBuf,
    /// What an executable gets on stdin.
    pub stdin: Arc<[u8]>,
    /// When it is ended.
    pub timeout: Duration,
    /// For a built-in tool: where to connect instead of the host and port in its address.
    pub route: Option<Route>,
}

impl ToolCall {
    /// A call with no arguments, variables or input, in `dir`.
    pub fn new(tool: Tool, dir: impl Into<PathBuf>, timeout: Duration) -> Self {
        let (env, stdin) = (Environment::default(), Arc::default());
        Self { tool, args: vec![], env, dir: dir.into(), stdin, timeout, route: None }
    }
}

/// Asks the user for prompted secrets and variables.
#[async_trait]
pub trait Prompter: Send + Sync {
    /// The answer to `question`, typed unseen if `hidden`.
    async fn ask(&self, question: &str, hidden: bool) -> Result<String>;
}
