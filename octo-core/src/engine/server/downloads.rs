//! What loading has fetched on the caller's machine, which has the network, tokens and trusted keys for it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use crate::event::Reporter;
use crate::model::{Map, VersionList};
use crate::operator::OperatorFactory;
use crate::plugin::{Ability, Fetch, Install, Installed, Plugins, Release, ToolCall, ToolOutput};
use crate::{Error, Result, locked};

/// Plugins that fetch nothing twice, and keep what they have.
pub(in crate::engine) struct Downloads {
    pub plugins: Arc<dyn Plugins>,
    /// By request.
    pub answers: Mutex<Map<Vec<u8>>>,
}

impl Downloads {
    async fn once(&self, request: String, get: impl Future<Output = Result<Vec<u8>>>) -> Result<Vec<u8>> {
        if let Some(answer) = locked(&self.answers).get(&request) {
            return Ok(answer.clone());
        }
        let answer = get.await?;
        locked(&self.answers).insert(request, answer.clone());
        Ok(answer)
    }
}

#[async_trait]
impl Plugins for Downloads {
    fn require(&self, ability: Ability) -> Result<()> {
        self.plugins.require(ability)
    }

    async fn fetch(&self, request: &Fetch, reporter: &Reporter) -> Result<Vec<u8>> {
        self.once(format!("fetch {}", serde_json::json!(request)), self.plugins.fetch(request, reporter)).await
    }

    async fn releases(&self, list: &VersionList) -> Result<Vec<Release>> {
        let get = async { serde_json::to_vec(&self.plugins.releases(list).await?).map_err(Error::failed) };
        let listed = self.once(format!("releases {}", serde_json::json!(list)), get).await?;
        serde_json::from_slice(&listed).map_err(Error::failed)
    }

    async fn install(&self, request: &Install, reporter: &Reporter) -> Result<Option<Installed>> {
        self.plugins.install(request, reporter).await
    }

    async fn run_tool(&self, call: &ToolCall) -> Result<ToolOutput> {
        self.plugins.run_tool(call).await
    }

    async fn post(&self, url: &str, body: &serde_json::Value) -> Result<()> {
        self.plugins.post(url, body).await
    }

    async fn serve_front(&self, dir: &Path) -> Result<()> {
        self.plugins.serve_front(dir).await
    }

    fn executable_operator(&self, name: &str, path: PathBuf) -> Arc<dyn OperatorFactory> {
        self.plugins.executable_operator(name, path)
    }
}
