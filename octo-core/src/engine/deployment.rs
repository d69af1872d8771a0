use std::path::Path;
use std::sync::Arc;

use futures::stream::BoxStream;

use super::open::Record;
use super::origin::{self, Caller};
use super::repair::{self, Repairer};
use super::{
    ApplyOptions, Cancel, DownOptions, Engine, EventOptions, ExecOptions, History, PastInstances, ServiceLine, Status,
    StopOptions, TakenDown, agent, containers, down, dry_run, events, history, logs, past_logs, start, status, stop,
};
use crate::drive::driver::Driver;
use crate::drive::helpers::{Helper, Launcher};
use crate::drive::runner::Runner;
use crate::drive::site::Site;
use crate::drive::{action, exec};
use crate::event::Event;
use crate::model::{Action, Map};
use crate::operator::target::Target;
use crate::operator::{Container, Io, LogOptions, Route};
use crate::plan::report::{Applied, Plan};
use crate::plan::world::Authority;
use crate::revision::diff::FieldChange;
use crate::runtime::Hosted;
use crate::state::history::ActionRun;
use crate::state::lock::Holder;
use crate::{Result, async_trait, deferred};

/// A project at a destination: what runs there, and its history and secrets. Cloning is cheap.
///
/// It needs none of the stack's files.
#[derive(Clone)]
pub struct Deployment(pub(super) Arc<Parts>);

pub(super) struct Parts {
    pub engine: Engine,
    /// What opens it again.
    pub record: Record,
    /// The files that it was opened from. Without any, all of it is meant.
    pub caller: Option<Caller>,
    pub site: Arc<Site>,
}

impl std::fmt::Debug for Deployment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Deployment")
            .field("project", &self.project())
            .field("destination", &self.destination())
            .finish()
    }
}

impl Deployment {
    /// The project's name.
    pub fn project(&self) -> &str {
        &self.site().project
    }

    /// Where it runs, for a person.
    pub fn destination(&self) -> &str {
        &self.site().destination
    }

    /// Masks `value` in all that this handle tells from now on, as it does a secret. It reads no `external` one itself.
    pub fn mask(&self, value: &[u8]) {
        self.site().masker.hide(value);
    }

    /// Its private folder on this host, which [`Engine::reopen`] takes.
    pub fn dir(&self) -> &Path {
        &self.site().dir
    }

    /// Whether its backend is on another machine, and can run its agent there.
    pub fn is_remote(&self) -> bool {
        let is_remote =
            |top: &Target| top.operator.parcels().is_some() && !top.placement.binds_this_host() && !top.has_workloads();
        self.site().target("").is_ok_and(is_remote)
    }

    /// Whether the ports that `service` publishes are this host's.
    pub fn is_on_this_host(&self, service: &super::ServiceStatus) -> bool {
        let target = self.site().target(service.target.as_deref().unwrap_or_default());
        target.is_ok_and(|target| target.placement.binds_this_host())
    }

    /// For one that [is remote](Deployment::is_remote): whether its agent restores it after a boot.
    pub async fn autostart(&self) -> Result<bool> {
        self.hosted(async { Ok(self.site().repository.state().await?.autostart) }).await
    }

    /// Sets [`Deployment::autostart`].
    pub async fn set_autostart(&self, is_on: bool) -> Result<()> {
        self.hosted(async {
            let mut driver = self.lock(Holder::command("autostart"), Authority::Stop, &Cancel::default()).await?;
            let result = Box::pin(agent::set_autostart(self, &mut driver, is_on)).await;
            driver.end(result).await
        })
        .await
    }

    /// A private folder for whatever keeps its agent running. On this host it is the operator's own.
    #[doc(hidden)]
    pub fn agent_dir(&self) -> &Path {
        self.site().agent_dir()
    }

    /// How this host reaches a container port of a running instance. Without `port`, the service's first.
    pub async fn reach(&self, service: &str, port: Option<u16>) -> Result<Route> {
        self.hosted(exec::reach(self.site(), service, port)).await
    }

    /// The output of instances that were replaced, failed or were taken down, in time order.
    ///
    /// Of one that is gone, the last 20,000 lines or 2 MiB are kept, for each service's last 10 changes, on the host
    /// that made the change. Secrets in them are masked. [`LogOptions::follow`] is ignored.
    pub async fn past_logs(
        &self,
        services: &[String],
        which: PastInstances,
        options: &LogOptions,
    ) -> Result<Vec<ServiceLine>> {
        self.hosted(past_logs::past_logs(self.site(), services, which, options)).await
    }

    /// The state and health of `services`, or of all. It writes nothing.
    pub async fn status(&self, services: &[String]) -> Result<Status> {
        self.hosted(status::status(self, services)).await
    }

    /// The status now, and again whenever it differs. It goes on after an error.
    pub fn watch_status(&self, services: &[String]) -> BoxStream<'static, Result<Status>> {
        self.hosted_stream(|| status::watch_status(self, services))
    }

    /// The events that this host and an agent at the backend have recorded, oldest first.
    ///
    /// With [`EventOptions::follow`] it never ends, and it records crashes itself in case no agent runs.
    pub fn events(&self, options: &EventOptions) -> BoxStream<'static, Result<Event>> {
        self.hosted_stream(|| events::events(self, options))
    }

    /// The output of `services`, or of all, in time order. [`LogOptions::tail`] counts for each instance.
    ///
    /// With [`LogOptions::follow`] it never ends: it goes on through restarts, replacements and outages of a backend.
    pub async fn logs(
        &self,
        services: &[String],
        options: &LogOptions,
    ) -> Result<BoxStream<'static, Result<ServiceLine>>> {
        let lines = self.hosted(logs::logs(self, services, options)).await?;
        Ok(self.hosted_stream(|| lines))
    }

    /// Refuses a caller in another folder than the one that the deployment was started from, unless they have named
    /// the project. Every method that changes something begins with this.
    pub async fn check_origin(&self) -> Result<()> {
        self.hosted(origin::check_origin(self)).await
    }

    /// The kept revisions, and the last runs of actions.
    pub async fn history(&self) -> Result<History> {
        self.hosted(history::history(self.site())).await
    }

    /// What differs between two revisions. Values that came from variables and env files are hidden.
    pub async fn diff(&self, from: u32, to: u32) -> Result<Vec<FieldChange>> {
        self.compare(from, to, false).await
    }

    /// As [`Deployment::diff`]. With `reveal` no value is hidden but a secret's.
    pub async fn compare(&self, from: u32, to: u32, reveal: bool) -> Result<Vec<FieldChange>> {
        self.hosted(history::compare(self.site(), from, to, reveal)).await
    }

    /// What [`Deployment::rollback`] would do. It writes nothing.
    pub async fn plan_rollback(&self, revision: Option<u32>, options: &ApplyOptions) -> Result<Plan> {
        self.hosted(self.site().masked(history::plan_rollback(self, revision, options))).await
    }

    /// Goes back to `revision`, or to the last good one before the current, as a new revision. Without `revision` it
    /// finishes a way back that was interrupted.
    ///
    /// It needs no files and no network, and repeats no `init` step or job that the revision has run.
    pub async fn rollback(&self, revision: Option<u32>, options: &ApplyOptions) -> Result<Applied> {
        self.hosted(async {
            let mut driver = self.driver(Holder::command("rollback"), Authority::Change);
            driver.transaction.patience = options.wait_lock;
            let mut driver = self.admit(driver, &options.cancel).await?;
            let result = options.cancel.guard(history::rollback(self, &mut driver, revision, options)).await;
            super::retain::after_change(&driver, &result, &options.cancel).await;
            driver.end(result).await
        })
        .await
    }

    /// Stops services, dependants first, and keeps their data. Gives those that were running.
    ///
    /// A control loop leaves them stopped until they are started or restarted.
    pub async fn stop(&self, options: &StopOptions) -> Result<Vec<String>> {
        self.hosted(async {
            let mut driver = dry_run::driver(self, "stop", Authority::Stop, &Cancel::default()).await?;
            let result = Box::pin(stop::stop(self, &mut driver, options)).await;
            driver.end(result).await
        })
        .await
    }

    /// Starts the units that exist and don't run, as they are, whichever tool has made them. It applies no edit.
    ///
    /// Of `options`, `services`, `no_wait`, `detach`, `timeout` and `cancel` count.
    pub async fn start(&self, options: &ApplyOptions) -> Result<Applied> {
        self.hosted(async {
            let mut driver = dry_run::driver(self, "start", Authority::Change, &options.cancel).await?;
            let result = options.cancel.guard(start::start(self, &mut driver, options)).await;
            driver.end(result).await
        })
        .await
    }

    /// Removes those of these replicas that don't run. Their anonymous volumes are deleted with `volumes`, and otherwise
    /// left to the user.
    pub async fn remove_ended(&self, containers: &[Container], volumes: bool) -> Result<()> {
        self.hosted(async {
            let mut driver = dry_run::driver(self, "rm", Authority::Stop, &Cancel::default()).await?;
            let result = Box::pin(down::remove_ended(self, &mut driver, containers, volumes)).await;
            driver.end(result).await
        })
        .await
    }

    /// Stops services and starts them again, as they were last deployed. A job that is named runs again.
    ///
    /// They first get the present content of their secret, config and bound files, as a new revision.
    pub async fn restart(&self, options: &StopOptions) -> Result<Applied> {
        self.hosted(async {
            let mut driver = dry_run::driver(self, "restart", Authority::Change, &Cancel::default()).await?;
            let result = Box::pin(start::restart(self, &mut driver, options)).await;
            super::retain::after_change(&driver, &result, &Cancel::default()).await;
            driver.end(result).await
        })
        .await
    }

    /// [`Deployment::take_down`] for all that the files stand for.
    pub async fn down(&self, volumes: bool) -> Result<()> {
        self.take_down(&DownOptions { volumes, ..DownOptions::default() }).await.map(drop)
    }

    /// Stops and removes services, dependants first. Generated secrets go only with the last volume.
    pub async fn take_down(&self, options: &DownOptions) -> Result<TakenDown> {
        self.hosted(async {
            let mut driver = dry_run::driver(self, "down", Authority::Stop, &Cancel::default()).await?;
            let result = Box::pin(down::take_down(self, &mut driver, options)).await;
            driver.end(result).await
        })
        .await
    }

    /// Writes off a target that is gone for good, and gives the services that were on it. Nothing is asked of it, so
    /// whatever still runs there is no longer managed.
    pub async fn forget_target(&self, target: &str) -> Result<Vec<String>> {
        self.hosted(async {
            let mut driver = self.lock(Holder::command("forget"), Authority::Stop, &Cancel::default()).await?;
            let result = Box::pin(down::forget_target(self, &mut driver, target)).await;
            driver.end(result).await
        })
        .await
    }

    /// Starts every service of the current revision that wasn't stopped by hand, in order, as after a reboot.
    pub async fn restore(&self, cancel: &Cancel) -> Result<Applied> {
        self.hosted(async {
            let mut driver = self.lock(Holder::command("restore"), Authority::Change, cancel).await?;
            let result = cancel.guard(start::restore(self, &mut driver)).await;
            driver.end(result).await
        })
        .await
    }

    /// What differs from the current revision, leaving out manual stops and what ended by its own policy.
    /// It writes nothing.
    pub async fn drift(&self) -> Result<Plan> {
        self.hosted(self.site().masked(repair::drift(self))).await
    }

    /// Undoes [`Deployment::drift`], or finishes an interrupted change.
    ///
    /// While another command is at work, the error is [`Locked`](crate::ErrorKind::Locked) at once.
    pub async fn repair(&self, cancel: &Cancel) -> Result<Applied> {
        self.hosted(async {
            let mut driver = self.lock(Holder::Background, Authority::Repair, cancel).await?;
            let result = cancel.guard(repair::repair(self, &mut driver)).await;
            driver.end(result).await
        })
        .await
    }

    /// As [`Deployment::repair`], for a control loop that has its own way of being woken.
    pub fn repairer(&self) -> Repairer {
        Repairer::new(self)
    }

    /// Probes, restarts what is unhealthy, keeps schedules, notifies, and runs the front if nothing else does.
    ///
    /// It returns when a change leaves it nothing to do, and at once if another agent runs. On a deployment that
    /// has not been started, it waits for that.
    pub async fn run_agent(&self) -> Result<()> {
        self.hosted(agent::run(self, false)).await
    }

    /// Has the engine's [`AgentHost`](super::AgentHost) start the agent, if one is needed and none runs.
    pub async fn ensure_agent(&self) -> Result<()> {
        self.hosted(agent::revive(self)).await
    }

    /// The variables of the current revision's `octoctl.prompts`.
    #[doc(hidden)]
    pub async fn prompted(&self) -> Result<Vec<String>> {
        self.hosted(async {
            let (_, revision) = self.site().repository.current().await?;
            Ok(revision.iter().flat_map(|revision| &revision.stack.octoctl.prompts).map(|it| it.var.clone()).collect())
        })
        .await
    }

    /// The status of all services while no change is under way. During one the error is
    /// [`Locked`](crate::ErrorKind::Locked).
    #[doc(hidden)]
    pub async fn status_at_rest(&self) -> Result<Status> {
        self.hosted(async {
            let lock = self.site().lock(&Holder::Background, None).await?;
            let status = self.status(&[]).await;
            lock.release().await;
            status
        })
        .await
    }

    /// The actions of a service, as it was last deployed. Secrets in them are masked.
    pub async fn actions(&self, service: &str) -> Result<Map<Action>> {
        self.hosted(async {
            let mut actions = self.site().started().await?.entry(service)?.service.octocompose.actions.clone();
            for action in actions.values_mut() {
                let defaults = action.params.values_mut().filter_map(|param| param.default.as_mut());
                let texts = action.command.iter_mut().chain(&mut action.args).chain(action.env.values_mut());
                texts.chain(defaults).for_each(|text| *text = deferred::masked(text));
            }
            Ok(actions)
        })
        .await
    }

    /// Runs an action and records it. Its output goes to `io` as it comes. A run that exits non-zero is `Ok`.
    ///
    /// While the same action runs on this host, the error is [`Locked`](crate::ErrorKind::Locked).
    pub async fn run_action(&self, service: &str, action: &str, params: &Map<String>, io: Io) -> Result<ActionRun> {
        let site = self.site();
        let run = async {
            dry_run::refuse(site, "an action")?;
            self.check_origin().await?;
            let runner = Runner::open(site, site.started().await?).await?;
            action::run_for_user(&runner, runner.revision.entry(service)?, action, params, io).await
        };
        self.hosted(site.masked(run)).await
    }

    /// Runs a command in a running instance, and gives its exit status.
    pub async fn exec(&self, options: &ExecOptions, io: Io) -> Result<i32> {
        let run = async {
            dry_run::refuse(self.site(), "a command in an instance")?;
            let (target, instance) = containers::to_exec_in(self, options).await?;
            let operator = &self.site().target(&target)?.operator;
            crate::drive::streams::guarded(io, |io| operator.exec(&instance, &options.command, io)).await
        };
        self.hosted(self.site().masked(run)).await
    }

    /// Every public method does its work through this.
    pub(super) fn hosted<T>(&self, work: T) -> Hosted<T> {
        self.engine().hosted(work)
    }

    /// As [`Deployment::hosted`], for a stream, which may spawn tasks when it is made.
    pub(super) fn hosted_stream<T: 'static>(
        &self,
        make: impl FnOnce() -> BoxStream<'static, T>,
    ) -> BoxStream<'static, T> {
        let _entered = self.engine().runtime.handle().enter();
        Box::pin(self.hosted(make()))
    }

    /// The same deployment, with more known of what opens it.
    pub(super) fn with_record(&self, record: Record) -> Self {
        Self(Arc::new(Parts { engine: self.engine().clone(), record, caller: None, site: self.site().clone() }))
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(super) fn site(&self) -> &Arc<Site> {
        &self.0.site
    }

    /// A driver that has read nothing yet, and has no lock.
    pub(super) fn driver(&self, holder: Holder, authority: Authority) -> Driver {
        Driver::new(self.site(), Arc::new(self.clone()), holder, authority)
    }

    /// A driver that has the lock and has read the state, if the caller may change this deployment.
    pub(super) async fn lock(&self, holder: Holder, authority: Authority, cancel: &Cancel) -> Result<Driver> {
        self.admit(self.driver(holder, authority), cancel).await
    }

    /// As [`Deployment::lock`], for a driver that has been told more.
    pub(super) async fn admit(&self, mut driver: Driver, cancel: &Cancel) -> Result<Driver> {
        dry_run::refuse(self.site(), "this change")?;
        let admit = async {
            driver.transaction.lock().await?;
            driver.transaction.read(&mut driver.world).await;
            origin::check_origin_in(self, driver.transaction.stored()).await
        };
        match cancel.guard(admit).await {
            Ok(()) => Ok(driver),
            Err(error) => driver.end(Err(error)).await,
        }
    }
}

#[async_trait]
impl Launcher for Deployment {
    async fn launch(&self, helper: Helper) -> Result<bool> {
        let Some(host) = &self.engine().agent_host else { return Ok(false) };
        match helper {
            Helper::Agent => host.ensure(self).await.map(|()| true),
            Helper::Front => host.ensure_front(self).await,
        }
    }

    async fn dismiss(&self, helper: Helper) -> Result<()> {
        let Some(host) = &self.engine().agent_host else { return Ok(()) };
        match helper {
            Helper::Agent => host.dismiss(self).await,
            Helper::Front => host.dismiss_front(self).await,
        }
    }
}
