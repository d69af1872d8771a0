use std::path::{Path, PathBuf};
use std::sync::Arc;

use octo_core::model::Span;
use octo_core::operator::OperatorFactory;
use octo_core::plugin::{Ability, Plugins, Tool, ToolCall, ToolOutput};
use octo_core::{Engine, Environment, Error, Result, async_trait};
#[cfg(feature = "https")]
use octo_core::{
    event::Reporter,
    model::VersionList,
    plugin::{Fetch, Install, Installed, Release},
};

#[cfg(feature = "https")]
use crate::remote::{Remote, fetch, install, releases, trust::Trust, vault};
use crate::{checks, operator, process};

/// The [`Plugins`] that `octoctl` uses.
#[derive(Clone, Debug)]
pub struct Standard {
    #[cfg(feature = "https")]
    remote: Remote,
}

impl Standard {
    /// Plugins that keep downloads in `state_dir/cache` and keys in `state_dir/trust`. Nothing is read or written yet.
    ///
    /// Proxies, certificate authorities and `GITHUB_TOKEN` come from `environment`, and builds run with it.
    #[cfg_attr(not(feature = "https"), expect(unused_variables))]
    pub fn new(environment: &Environment, state_dir: &Path) -> Self {
        Self {
            #[cfg(feature = "https")]
            remote: Remote::new(environment, state_dir),
        }
    }

    /// `engine`, with these plugins for its own variables and state folder.
    pub fn add_to(engine: Engine) -> Engine {
        let plugins = Self::new(engine.environment(), engine.state_dir());
        engine.with_plugins(plugins)
    }

    /// Takes the trusted keys from another folder.
    #[cfg(feature = "https")]
    #[must_use]
    pub fn with_trust(mut self, dir: PathBuf) -> Self {
        self.remote.set_trust_dir(dir);
        self
    }

    /// The keys whose signatures are accepted.
    #[cfg(feature = "https")]
    pub fn trust(&self) -> Trust {
        self.remote.trust.clone()
    }
}

#[async_trait]
impl Plugins for Standard {
    fn require(&self, ability: Ability) -> Result<()> {
        let (feature, is_on) = match ability {
            Ability::RunTools => return Ok(()),
            Ability::CheckHttp => ("http", cfg!(feature = "http")),
            Ability::ServeFront => ("front", cfg!(feature = "front")),
            _ => ("https", cfg!(feature = "https")),
        };
        let hint = format!("build it with the cargo feature `{feature}`");
        if is_on { Ok(()) } else { Err(ability.missing().with_hint(hint)) }
    }

    async fn run_tool(&self, call: &ToolCall) -> Result<ToolOutput> {
        self.require(call.tool.ability())?;
        let late = |_| Error::failed(format!("it timed out after {}", Span(call.timeout)));
        match &call.tool {
            Tool::Executable(path) => process::run_tool(path, call).await,
            Tool::Check(check) => tokio::time::timeout(call.timeout, checks::run(check, call)).await.map_err(late),
            #[cfg(feature = "https")]
            Tool::Vault => tokio::time::timeout(call.timeout, vault::run(call)).await.map_err(late)?,
            other => Err(Error::unsupported(format!("{other:?} is not a tool that this version can run"))),
        }
    }

    fn executable_operator(&self, name: &str, path: PathBuf) -> Arc<dyn OperatorFactory> {
        Arc::new(operator::Executable::new(name, path))
    }

    #[cfg(feature = "https")]
    async fn fetch(&self, request: &Fetch, reporter: &Reporter) -> Result<Vec<u8>> {
        self.remote.download(request, fetch::Kind::Text, reporter).await?.read()
    }

    #[cfg(feature = "https")]
    async fn install(&self, request: &Install, reporter: &Reporter) -> Result<Option<Installed>> {
        let installed = install::install(&self.remote, request, reporter).await;
        installed.map_err(|error| error.context(format!("can't install {}", request.name)))
    }

    #[cfg(feature = "https")]
    async fn releases(&self, list: &VersionList) -> Result<Vec<Release>> {
        releases::list(&self.remote, list).await
    }

    #[cfg(feature = "https")]
    async fn post(&self, url: &str, body: &serde_json::Value) -> Result<()> {
        self.remote.post(url, body).await
    }

    #[cfg(feature = "front")]
    async fn serve_front(&self, dir: &Path) -> Result<()> {
        crate::front::serve(dir).await
    }
}
