//! Plans and applies stacks, on any operator.
//!
//! An [`Engine`] loads a [`Project`], which is a stack's files resolved for their operators. Its [`Deployment`] is
//! what runs and what is stored about it, and works without the files.
//!
//! Every future and stream here may be polled by any executor, on any thread. It may be dropped at any point, and the
//! process may be killed: the next `apply` finishes the work.

mod adoption;
mod agent;
mod apply;
mod attach;
mod change;
mod command_lines;
mod confinement;
mod containers;
mod copies;
mod copy;
mod deployment;
mod dev;
mod down;
mod dry_run;
mod edits;
mod events;
mod exits;
mod graph;
mod history;
mod images;
mod inherited;
mod isolation;
mod logs;
mod needs;
mod objects;
mod one_off;
mod open;
mod options;
mod origin;
mod orphans;
mod past_logs;
mod pin;
mod project;
mod reconcile;
mod refresh;
mod render;
mod repair;
mod repeats;
mod reports;
mod request;
mod retain;
mod rotation;
mod scope;
mod secrets;
mod selection;
mod server;
mod settled;
mod stack_resource;
mod start;
mod status;
mod stop;
#[cfg(test)]
mod tests;
mod tracker;
mod upgrade;
mod validate;
mod view;
mod visit;
mod volume_names;
mod volumes;
mod waves;
mod whereabouts;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;

use crate::config::{ComposeFile, ComposeFileOptions, Source};
use crate::drive::site::Surroundings;
use crate::event::Reporter;
use crate::operator::OperatorFactory;
use crate::plugin::{Plugins, Prompter};
use crate::runtime::{Hosted, Runtime};
use crate::ssh::Address;
use crate::{Environment, Error, Result};

pub use agent::in_process::InProcess;
pub use deployment::Deployment;
pub use options::*;
pub use project::Project;
pub use repair::{Repairer, Repairs};
pub use reports::*;
pub use scope::{Scope, Scoped};
#[doc(hidden)]
pub use server::{Coverage, Delivery, Leaves, Manifest, Mirror, Purpose, Shipment};
pub use view::{Activity, ServiceView, View};

#[doc(hidden)]
pub use crate::drive::errand::Errand;
pub use crate::plan::reason::Reason;
pub use crate::plan::report::{Action, Applied, Operation, OperationKind, Plan, PlannedService};
pub use crate::revision::diff::FieldChange;
pub use crate::state::history::{ActionRun, Author, Migration, Outcome, RevisionSummary};

/// The operators, plugins and surroundings that stacks are run with. Cloning is cheap.
#[derive(Clone)]
pub struct Engine {
    surroundings: Surroundings,
    runtime: Runtime,
    factories: Vec<Arc<dyn OperatorFactory>>,
    left_out: Vec<(String, String)>,
    agent_host: Option<Arc<dyn AgentHost>>,
    /// Whether its operators are all that stacks may be written for.
    has_all_operators: bool,
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("state_dir", &self.state_dir()).finish_non_exhaustive()
    }
}

impl Engine {
    /// An engine with no operators, whose state lives in [`Environment::state_dir`].
    pub fn new(environment: Environment) -> Result<Self> {
        let nowhere = || Error::usage("there is no place for state").with_hint("set OCTO_STATE_DIR or HOME");
        let state_dir = environment.state_dir().ok_or_else(nowhere)?;
        let environment = Arc::new(environment);
        let surroundings = Surroundings {
            environment,
            state_dir,
            plugins: None,
            prompter: None,
            reporter: Reporter::default(),
            is_stationed: false,
            errand: None,
            is_dry_run: false,
            turns: None,
            lock_patience: None,
        };
        Ok(Self {
            surroundings,
            runtime: Runtime::default(),
            factories: vec![],
            left_out: vec![],
            agent_host: None,
            has_all_operators: false,
        })
    }

    /// Adds an operator. A later one wins over an earlier one of the same name.
    #[must_use]
    pub fn with_operator(mut self, factory: impl OperatorFactory + 'static) -> Self {
        self.factories.insert(0, Arc::new(factory));
        self
    }

    /// Says what a user who asks for the operator `name`, which this program lacks, should do.
    #[doc(hidden)]
    #[must_use]
    pub fn without_operator(mut self, name: &str, hint: &str) -> Self {
        self.left_out.push((name.to_owned(), hint.to_owned()));
        self
    }

    /// Lets stacks use tools, built-in checks, downloads, webhooks and executable operators.
    #[must_use]
    pub fn with_plugins(mut self, plugins: impl Plugins + 'static) -> Self {
        self.surroundings.plugins = Some(Arc::new(plugins));
        self
    }

    /// Lets stacks ask the user. Without it, an answer must be in the environment.
    #[must_use]
    pub fn with_prompter(mut self, prompter: impl Prompter + 'static) -> Self {
        self.surroundings.prompter = Some(Arc::new(prompter));
        self
    }

    /// Runs the agent of stacks that need one. [`InProcess`] runs it in this program.
    #[must_use]
    pub fn with_agent_host(mut self, host: impl AgentHost + 'static) -> Self {
        self.agent_host = Some(Arc::new(host));
        self
    }

    /// Keeps its connections, timers and tasks on a runtime of yours, which must be driven for as long as the engine
    /// is used. By default they are on two threads that all engines of the process share.
    #[must_use]
    pub fn with_runtime(mut self, runtime: tokio::runtime::Handle) -> Self {
        self.runtime = Runtime::given(runtime);
        self
    }

    /// Sends progress, warnings and events to `reporter`.
    #[must_use]
    pub fn with_reporter(mut self, reporter: Reporter) -> Self {
        self.surroundings.reporter = reporter;
        self
    }

    /// Has changes told as [`Progress::Effect`](crate::event::Progress::Effect), and not made. One that can't be told
    /// so is an [`Unsupported`](crate::ErrorKind::Unsupported) error.
    #[must_use]
    pub fn with_dry_run(mut self) -> Self {
        self.surroundings.is_dry_run = true;
        self
    }

    /// Has at most this many units started or stopped at once, and images pulled or built.
    #[must_use]
    pub fn with_parallelism(mut self, limit: std::num::NonZeroU16) -> Self {
        self.surroundings.turns = Some(Arc::new(tokio::sync::Semaphore::new(limit.get().into())));
        self
    }

    /// Has every command wait this long while another changes the deployment, instead of two seconds.
    #[must_use]
    pub fn with_lock_patience(mut self, patience: std::time::Duration) -> Self {
        self.surroundings.lock_patience = Some(patience);
        self
    }

    /// Makes it the engine on a server, for a command that was given elsewhere. Add its plugins first.
    #[doc(hidden)]
    #[must_use]
    pub fn with_errand(mut self, errand: Errand) -> Self {
        let answers = errand.downloads.clone().into();
        let plugins = self.surroundings.plugins.take().map(|plugins| server::Downloads { plugins, answers });
        self.surroundings.plugins = plugins.map(|plugins| Arc::new(plugins) as _);
        self.surroundings.errand = Some(Arc::new(errand));
        self
    }

    /// What a command with these `words` must take to the server that an [`Error::elsewhere`] has named.
    #[doc(hidden)]
    pub async fn pack(
        &self,
        source: &Source,
        server: &Address,
        purpose: Purpose,
        words: &[String],
    ) -> Result<Shipment> {
        self.hosted(server::pack(self, source, server, purpose, words)).await
    }

    /// The same for a command that is about no stack.
    #[doc(hidden)]
    pub fn pack_nothing(&self, server: &Address) -> Shipment {
        server::pack_nothing(self, &Source::default(), server, "")
    }

    /// Every public method does its work through this.
    fn hosted<T>(&self, work: T) -> Hosted<T> {
        self.runtime.host(work)
    }

    /// The variables it was made with.
    pub fn environment(&self) -> &Environment {
        &self.surroundings.environment
    }

    /// Where its state lives.
    pub fn state_dir(&self) -> &Path {
        &self.surroundings.state_dir
    }

    /// Says that stacks are written for no operator but those added, unless they name an executable one. A key of
    /// `octoctl` that none of them has is then an error. Otherwise it may be another's, and is left out with a warning.
    #[doc(hidden)]
    #[must_use]
    pub fn with_all_operators(mut self) -> Self {
        self.has_all_operators = true;
        self
    }

    /// Loads and resolves a stack, contacting no backend. Warnings about the files go to the reporter.
    ///
    /// One that needs plugins which the engine lacks is an [`Unsupported`](crate::ErrorKind::Unsupported) error.
    pub async fn load(&self, source: &Source) -> Result<Project> {
        self.hosted(project::load_pinned(self, source, &[])).await
    }

    /// The deployment that `source` means. If its files no longer load, the one last changed from them. With a
    /// project's name and no files, also one that only its backend knows.
    pub async fn attach(&self, source: &Source) -> Result<Deployment> {
        self.hosted(attach::attach(self, source)).await
    }

    /// As [`Engine::attach`]. A project that is named without files is also opened where nothing of ours runs, since
    /// Docker Compose may have made it. As that does, it refuses files that don't load, unless only a name is given.
    pub async fn attach_any(&self, source: &Source) -> Result<Deployment> {
        self.hosted(attach::attach_any(self, source)).await
    }

    /// The files of `source` as one that is valid for Docker Compose. It contacts no backend, and reads no secret.
    pub async fn compose_file(&self, source: &Source, options: &ComposeFileOptions) -> Result<ComposeFile> {
        self.hosted(async {
            let source = Source { keeps_variables: options.no_interpolate, ..source.clone() };
            let reporter = &self.surroundings.reporter;
            let loaded = Arc::new(open::load_files(self, &source, &[], reporter).await?);
            let deployment = open::deployment_of(self, &loaded, &source).await?;
            let (file, warnings) = loaded.compose_file(&deployment.site().placements(), options)?;
            warnings.into_iter().for_each(|warning| reporter.warn(warning));
            Ok(file)
        })
        .await
    }

    /// The containers of all projects at the container engine that the arguments in `source` mean.
    pub async fn all_containers(&self, source: &Source) -> Result<Vec<crate::operator::Container>> {
        self.hosted(async {
            containers::engine_of(&visit::any_project(self, source, "octocompose").await?, "", "list all projects")?
                .list_all()
                .await
        })
        .await
    }

    /// The deployment whose [`Deployment::dir`] this is.
    pub async fn reopen(&self, dir: &Path) -> Result<Deployment> {
        self.hosted(open::reopen(self, dir)).await
    }

    /// The deployments that were changed from this host and not taken down, by project.
    pub fn deployments(&self) -> Vec<Listing> {
        open::deployments(self)
    }

    /// The deployments at the destination that `source` means, whoever has started them.
    pub async fn deployments_at(&self, source: &Source) -> Result<Vec<(Listing, Deployment)>> {
        self.hosted(visit::list(self, source)).await
    }

    /// The server that the arguments in `source` name, if they leave open whether containers or processes are meant.
    #[doc(hidden)]
    pub fn server_in(&self, source: &Source) -> Option<Address> {
        visit::open_server(source)
    }

    /// Does what [`AGENT_COMMAND`](crate::operator::AGENT_COMMAND) stands for.
    #[doc(hidden)]
    pub async fn run_stationed_agent(&self, cancel: &Cancel) -> Result<()> {
        self.hosted(agent::station::run(self, cancel)).await
    }

    /// Does what [`VISIT_COMMAND`](crate::operator::VISIT_COMMAND) stands for.
    #[doc(hidden)]
    pub async fn answer_visit(&self, request: &str) -> String {
        self.hosted(agent::station::answer(self, request)).await
    }

    /// The copies that were started from this host and not removed, by project.
    pub fn copies(&self) -> Vec<CopyListing> {
        copies::list(self)
    }

    /// Gives the linked git worktree that `source` lies in a copy of its own, which `source` means from then on, and
    /// tells its name. It does nothing if `source` names a project or a copy, or a stack runs from that folder.
    #[doc(hidden)]
    pub fn copy_for_worktree(&self, source: &Source) -> Result<Option<String>> {
        copies::for_worktree(self, source)
    }

    /// Removes what this host remembers of a copy that [is gone](Deployment::remove_copy) from its destination.
    #[doc(hidden)]
    pub fn forget_copy(&self, copy: &CopyListing) -> Result<()> {
        copies::forget(self, &copy.project, &copy.state_dir)
    }

    /// Forgets the worktrees that are gone, as far as no copy of theirs is left.
    #[doc(hidden)]
    pub fn forget_lost_worktrees(&self) -> Result<()> {
        copies::forget_lost_worktrees(self)
    }

    /// The URLs of the public keys that `source`'s includes name.
    pub async fn publisher_keys(&self, source: &Source) -> Result<Vec<String>> {
        self.hosted(open::publisher_keys(self, source)).await
    }
}

/// Keeps a deployment's agent running in the background.
#[async_trait]
pub trait AgentHost: Send + Sync {
    /// Sees to it that a process calls [`Engine::reopen`] with [`Deployment::dir`], then [`Deployment::run_agent`].
    /// The agent ends by itself when it has nothing left to do.
    async fn ensure(&self, deployment: &Deployment) -> Result<()>;

    /// Ends the deployment's agent: one of an earlier release, or of a copy that is removed. By default it goes on.
    async fn dismiss(&self, _deployment: &Deployment) -> Result<()> {
        Ok(())
    }

    /// Sees to it that a process of its own does [`Task::Serve`](crate::operator::front::Task::Serve) for
    /// [`Deployment::dir`]. By default it gives false, and the agent runs the front, which then ends with it.
    async fn ensure_front(&self, _deployment: &Deployment) -> Result<bool> {
        Ok(false)
    }

    /// Ends that process, which doesn't answer.
    async fn dismiss_front(&self, _deployment: &Deployment) -> Result<()> {
        Ok(())
    }
}
