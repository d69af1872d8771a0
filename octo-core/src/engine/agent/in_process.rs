use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use tokio::task::JoinHandle;

use crate::engine::{AgentHost, Deployment};
use crate::{Result, async_trait, locked};

/// Runs agents, and this host's fronts, as tasks of this process. Each change starts the one that it needs.
///
/// They end with the process. After a restart, [`Deployment::ensure_agent`] brings one back.
#[derive(Debug, Default)]
pub struct InProcess {
    /// By the deployment's folder.
    agents: Mutex<HashMap<PathBuf, JoinHandle<()>>>,
}

#[async_trait]
impl AgentHost for InProcess {
    async fn ensure(&self, deployment: &Deployment) -> Result<()> {
        let mut agents = locked(&self.agents);
        agents.retain(|_, agent| !agent.is_finished());
        agents.entry(deployment.dir().to_owned()).or_insert_with(|| {
            // The agent is about all of it, whichever files the caller has.
            let whole = deployment.with_record(deployment.0.record.clone());
            tokio::spawn(async move {
                if let Err(error) = whole.run_agent().await {
                    whole.site().reporter.warn(error.context("the agent"));
                }
            })
        });
        Ok(())
    }

    async fn dismiss(&self, deployment: &Deployment) -> Result<()> {
        let agent = locked(&self.agents).remove(deployment.dir());
        if let Some(agent) = agent {
            agent.abort();
            let _ = agent.await;
        }
        Ok(())
    }
}
