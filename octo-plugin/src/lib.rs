//! Tools, built-in checks, downloads, signatures, Vault, executable operators and the front for OctoCompose.
//!
//! Give the engine a [`Standard`]. [`operator::serve`] turns a Rust operator into an executable one.

mod checks;
mod fetch;
pub mod front;
mod git;
mod github;
mod http;
mod install;
pub mod operator;
mod process;
mod releases;
mod trust;
mod vault;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use octo_core::event::Reporter;
use octo_core::model::{Span, VersionList};
use octo_core::operator::OperatorFactory;
use octo_core::plugin::{Fetch, Install, Installed, Plugins, Release, Tool, ToolCall, ToolOutput};
use octo_core::{Environment, Error, Result, async_trait};

pub use trust::{Key, Trust};

/// The [`Plugins`] that `octoctl` uses.
#[derive(Clone, Debug)]
pub struct Standard {
    environment: Environment,
    cache: PathBuf,
    http: http::Http,
    trust: Trust,
}

impl Standard {
    /// Plugins that keep downloads in `state_dir/cache` and keys in `state_dir/trust`. Nothing is read or written yet.
    ///
    /// Proxies, certificate authorities and `GITHUB_TOKEN` come from `environment`, and builds run with it.
    pub fn new(environment: &Environment, state_dir: &Path) -> Self {
        let state_dir = std::path::absolute(state_dir).unwrap_or_else(|_| state_dir.to_owned());
        let http = http::Http::new(environment);
        let trust = Trust::new(state_dir.join("trust"), http.clone());
        Self { environment: environment.clone(), cache: state_dir.join("cache"), http, trust }
    }

    /// Takes the trusted keys from another folder.
    #[must_use]
    pub fn with_trust(self, dir: PathBuf) -> Self {
        Self { trust: Trust::new(dir, self.http.clone()), ..self }
    }

    /// The keys whose signatures are accepted.
    pub fn trust(&self) -> Trust {
        self.trust.clone()
    }
}

#[async_trait]
impl Plugins for Standard {
    async fn fetch(&self, request: &Fetch, reporter: &Reporter) -> Result<Vec<u8>> {
        self.download(request, fetch::Kind::Text, reporter).await?.read()
    }

    async fn install(&self, request: &Install, reporter: &Reporter) -> Result<Option<Installed>> {
        let installed = install::install(self, request, reporter).await;
        installed.map_err(|error| error.context(format!("can't install {}", request.name)))
    }

    async fn run_tool(&self, call: &ToolCall) -> Result<ToolOutput> {
        let late = |_| Error::failed(format!("it timed out after {}", Span(call.timeout)));
        match &call.tool {
            Tool::Executable(path) => process::run_tool(path, call).await,
            Tool::Check(check) => tokio::time::timeout(call.timeout, checks::run(check, call)).await.map_err(late),
            Tool::Vault => tokio::time::timeout(call.timeout, vault::run(call)).await.map_err(late)?,
            other => Err(Error::unsupported(format!("{other:?} is not a tool that this version can run"))),
        }
    }

    async fn releases(&self, list: &VersionList) -> Result<Vec<Release>> {
        releases::list(self, list).await
    }

    async fn post(&self, url: &str, body: &serde_json::Value) -> Result<()> {
        self.http.post(url, body).await
    }

    async fn serve_front(&self, dir: &Path) -> Result<()> {
        front::serve(dir).await
    }

    fn executable_operator(&self, name: &str, path: PathBuf) -> Arc<dyn OperatorFactory> {
        Arc::new(operator::Executable::new(name, path))
    }
}

fn tool_output(status: i32, stdout: String, stderr: String) -> ToolOutput {
    let mut output = ToolOutput::default();
    (output.status, output.stdout, output.stderr) = (status, stdout, stderr);
    output
}

/// Runs file or CPU work off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::failed)?
}

/// Locks a mutex whose data stays valid even if a holder panicked.
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
