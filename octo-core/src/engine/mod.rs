//! Plans and applies stacks, on any operator.
//!
//! An [`Engine`] loads a [`Project`], which is a stack's files resolved for their operators. Its [`Deployment`] is
//! what runs and what is stored about it, and works without the files.
//!
//! Every future here may be dropped at any point, and the process may be killed: the next `apply` finishes the work.

mod action;
mod agent;
mod apply;
mod archive;
mod backoff;
mod change;
mod confinement;
mod deploy;
mod deployment;
mod diff;
mod down;
mod events;
mod exec;
mod exposure;
mod graph;
mod health;
mod history;
mod isolation;
mod journal;
mod logs;
mod mask;
mod observer;
mod open;
mod options;
mod order;
mod origin;
mod orphans;
mod pin;
mod plan;
mod project;
mod reconcile;
mod render;
mod repair;
mod reports;
mod revision;
mod rollout;
mod rotation;
mod runner;
mod secrets;
mod sockets;
mod state;
mod status;
mod stop;
mod strays;
#[cfg(test)]
mod tests;
mod tool;
mod tracker;
mod upgrade;
mod validate;
mod volume_names;
mod volumes;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

pub use deployment::Deployment;
pub use options::*;
pub use project::Project;
pub use reports::*;

use self::health::HealthCheck;
use self::runner::Runner;
use crate::event::Reporter;
use crate::operator::OperatorFactory;
use crate::plugin::{self, Plugins, Prompter};
use crate::{Environment, Error, Result};

/// The operators, plugins and surroundings that stacks are run with. Cloning is cheap.
#[derive(Clone)]
pub struct Engine {
    environment: Arc<Environment>,
    state_dir: PathBuf,
    factories: Vec<Arc<dyn OperatorFactory>>,
    left_out: Vec<(String, String)>,
    plugins: Option<Arc<dyn Plugins>>,
    prompter: Option<Arc<dyn Prompter>>,
    agent_host: Option<Arc<dyn AgentHost>>,
    reporter: Reporter,
}

impl Engine {
    /// An engine with no operators, whose state lives in [`Environment::state_dir`].
    pub fn new(environment: Environment) -> Result<Self> {
        let nowhere = || Error::usage("there is no place for state").with_hint("set OCTO_STATE_DIR or HOME");
        let state_dir = environment.state_dir().ok_or_else(nowhere)?;
        Ok(Self {
            environment: Arc::new(environment),
            state_dir,
            factories: vec![],
            left_out: vec![],
            plugins: None,
            prompter: None,
            agent_host: None,
            reporter: Reporter::default(),
        })
    }

    /// Adds an operator. A later one wins over an earlier one of the same name.
    #[must_use]
    pub fn with_operator(mut self, factory: impl OperatorFactory + 'static) -> Self {
        self.factories.insert(0, Arc::new(factory));
        self
    }

    /// Says what a user who asks for the operator `name`, which this program lacks, should do.
    #[must_use]
    pub fn without_operator(mut self, name: &str, hint: &str) -> Self {
        self.left_out.push((name.to_owned(), hint.to_owned()));
        self
    }

    /// Lets stacks use tools, built-in checks, downloads, webhooks and executable operators.
    #[must_use]
    pub fn with_plugins(mut self, plugins: impl Plugins + 'static) -> Self {
        self.plugins = Some(Arc::new(plugins));
        self
    }

    /// Lets stacks ask the user. Without it, an answer must be in the environment.
    #[must_use]
    pub fn with_prompter(mut self, prompter: impl Prompter + 'static) -> Self {
        self.prompter = Some(Arc::new(prompter));
        self
    }

    /// Runs the agent of stacks that need one. Without it, run [`Deployment::run_agent`] as a task.
    #[must_use]
    pub fn with_agent_host(mut self, host: impl AgentHost + 'static) -> Self {
        self.agent_host = Some(Arc::new(host));
        self
    }

    /// Sends progress, warnings and events to `reporter`.
    #[must_use]
    pub fn with_reporter(mut self, reporter: Reporter) -> Self {
        self.reporter = reporter;
        self
    }

    /// The variables it was made with.
    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    /// Where its state lives.
    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }

    fn plugins(&self, purpose: &str) -> Result<&dyn Plugins> {
        self.plugins.as_deref().ok_or_else(|| plugin::missing(purpose))
    }
}

/// Keeps a deployment's agent running in the background.
#[async_trait]
pub trait AgentHost: Send + Sync {
    /// Sees to it that a process calls [`Engine::reopen`] with [`Deployment::dir`], then [`Deployment::run_agent`].
    /// The agent ends by itself when it has nothing left to do.
    async fn ensure(&self, deployment: &Deployment) -> Result<()>;

    /// Ends the deployment's agent, which an earlier release has started. By default that one goes on.
    async fn dismiss(&self, _deployment: &Deployment) -> Result<()> {
        Ok(())
    }
}
