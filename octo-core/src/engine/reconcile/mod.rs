//! `reconcile`: applies the files, and drives for ever.

mod metrics;

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::time::{MissedTickBehavior, sleep};

use self::metrics::Metrics;
use super::apply::RECONCILE;
use super::edits::{self, Edits, Subject};
use super::events::EventDetector;
use super::{ApplyOptions, Deployment, Project, ReconcileOptions, agent, open};
use crate::drive::driver::Driver;
use crate::event::Progress;
use crate::plan::progress::Attempts;
use crate::plan::report::PlannedService;
use crate::plan::world::Authority;
use crate::state::DeploymentState;
use crate::state::lock::Holder;
use crate::watcher::Root;
use crate::{Error, ErrorKind, Result, locked};

const TICK: Duration = Duration::from_millis(250);

pub(super) async fn reconcile(project: &Project, options: &ReconcileOptions) -> Result<()> {
    let deployment = project.deployment();
    // A backend that is lost is waited for, and each change checks again.
    match deployment.check_origin().await {
        Err(error) if error.kind() == ErrorKind::Usage && !options.report_only => return Err(error),
        _ => {}
    }
    let metrics = Mutex::new(Metrics::new(deployment));
    let listener = metrics::listen(options.listen).await?;
    let authority = if options.report_only { Authority::Report } else { Authority::Repair };
    let mut control = Loop {
        first: project,
        edited: None,
        options,
        metrics: &metrics,
        deployment: deployment.clone(),
        driver: deployment.driver(Holder::Background, authority),
        detector: EventDetector::default(),
        edits: options.watch.then(|| Edits::new(deployment, roots(project))).transpose()?,
        broken: None,
        unapplied: (!options.report_only).then(Edit::default),
        trouble: None,
        has_seen_revision: false,
    };
    let result = tokio::select! {
        result = control.run() => result,
        never = metrics::serve(listener, &metrics) => match never {},
        never = keep_agent(deployment), if !options.report_only => match never {},
    };
    control.driver.end(result).await
}

fn roots(project: &Project) -> Vec<Root<Subject>> {
    let services = project.stack().services.iter();
    let own = services.flat_map(|it| edits::service_roots(project, it, &it.1.octocompose.inputs, |_| true));
    own.chain(edits::stack_roots(project)).collect()
}

async fn keep_agent(deployment: &Deployment) -> Infallible {
    let mut trouble = None;
    loop {
        let hosted = deployment.engine().agent_host.is_some();
        let result = if hosted { Ok(()) } else { agent::run(deployment, true).await };
        sleep(Duration::from_secs(if hosted { 5 } else { 1 })).await;
        let error = result.and(agent::revive(deployment).await).err();
        if let Some(error) = error.as_ref().filter(|error| trouble.is_none() && error.kind() != ErrorKind::Unavailable)
        {
            deployment.site().reporter.warn(error.clone().context("the agent"));
        }
        trouble = error;
    }
}

/// Files that wait to be applied.
#[derive(Default)]
struct Edit {
    attempts: Attempts,
    /// The latest revision before the first attempt that has reached the store.
    after: Option<u32>,
}

impl Edit {
    /// Whether an attempt that was cut off has stored it, and the stack has gone on from there.
    fn is_superseded(&mut self, state: &DeploymentState) -> bool {
        let after = *self.after.get_or_insert(state.revisions.last().map_or(0, |summary| summary.revision));
        let own = state.revisions.iter().rfind(|summary| summary.revision > after && summary.cause == RECONCILE);
        // A short history may have let go of it.
        let is_pruned = state.summary(after + 1).is_none() && state.revisions.iter().any(|it| it.revision > after);
        own.map_or(is_pruned, |own| state.goal.revision != Some(own.revision))
    }
}

/// Feeds the driver with edits to the files, and tells what it has done.
struct Loop<'a> {
    first: &'a Project,
    /// The files as they last loaded, after an edit.
    edited: Option<Project>,
    options: &'a ReconcileOptions,
    metrics: &'a Mutex<Metrics>,
    deployment: Deployment,
    driver: Driver,
    detector: EventDetector,
    edits: Option<Edits>,
    /// Why the files don't load.
    broken: Option<Error>,
    /// Set while the files wait to be applied.
    unapplied: Option<Edit>,
    trouble: Option<Error>,
    has_seen_revision: bool,
}

impl Loop<'_> {
    async fn run(&mut self) -> Result<()> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let cancel = &self.options.cancel;
        loop {
            self.apply().await?;
            self.edits.iter_mut().filter(|_| self.unapplied.is_none()).for_each(Edits::applied);
            match cancel.guard(self.drive()).await {
                Err(error) => self.warn(error),
                Ok(()) if self.unapplied.is_none() && !self.driver.is_held_back() => self.trouble = None,
                Ok(()) => {}
            }
            tokio::select! {
                biased;
                () = cancel.cancelled() => return Ok(()),
                Some(_) = OptionFuture::from(self.edits.as_mut().map(Edits::next)) => self.reload().await,
                _ = ticks.tick(), if self.unapplied.is_some() => {}
                woken = self.driver.wait() => woken.unwrap_or_else(|error| self.warn(error)),
            }
        }
    }

    /// Warns once of a trouble that lasts.
    fn warn(&mut self, error: Error) {
        let is_same =
            |last: &Error| *last == error || [last, &error].iter().all(|it| it.kind() == ErrorKind::Unavailable);
        if error.kind() != ErrorKind::Cancelled && !self.trouble.as_ref().is_some_and(is_same) {
            self.deployment.site().reporter.warn(error.clone());
            self.trouble = Some(error);
        }
    }

    async fn reload(&mut self) {
        let Some(edits) = &mut self.edits else { return };
        let project = match edits.reload(self.first).await {
            Ok(project) => project,
            Err(error) => {
                if self.broken.replace(error.clone()).as_ref() != Some(&error) {
                    self.deployment.site().reporter.warn(error.context("keeping the last good stack"));
                }
                return;
            }
        };
        edits.follow(roots(&project));
        self.broken = None;
        self.trouble = None;
        if self.options.report_only {
            self.tell_plan(&project).await;
        } else {
            self.unapplied = Some(Edit::default());
        }
        self.edited = Some(project);
    }

    async fn tell_plan(&mut self, project: &Project) {
        match project.plan(&ApplyOptions::default()).await {
            Ok(plan) => plan.changes().for_each(|PlannedService { action, name, cause, .. }| {
                self.deployment.site().reporter.note(format!("`start` would {action} {name}: {cause}"));
            }),
            Err(error) => self.warn(error),
        }
    }

    /// Applies the files, if they wait for that.
    async fn apply(&mut self) -> Result<()> {
        let now = self.driver.now();
        let is_free = !self.driver.transaction.is_locked();
        let Some(mut edit) = self.unapplied.take_if(|edit| is_free && edit.attempts.pending(now).is_none()) else {
            return Ok(());
        };
        match self.converge(&mut edit).await {
            Ok(()) => {}
            Err(error) if matches!(error.kind(), ErrorKind::Locked | ErrorKind::Unavailable | ErrorKind::State) => {
                if error.kind() != ErrorKind::Locked {
                    edit.attempts.note(0, self.driver.now());
                }
                self.unapplied = Some(edit);
                self.warn(error);
            }
            Err(error) => {
                let refused = matches!(error.kind(), ErrorKind::Config | ErrorKind::Usage | ErrorKind::Unsupported);
                if refused && self.edited.is_none() && self.has_no_revision().await? {
                    return Err(error);
                }
                self.warn(error);
            }
        }
        self.driver.look_again();
        Ok(())
    }

    async fn converge(&mut self, edit: &mut Edit) -> Result<()> {
        let (cancel, site) = (&self.options.cancel, self.deployment.site());
        // Read now, since the edit may have waited through an outage or through another command.
        let state = cancel.guard(site.repository.state()).await?;
        if self.has_seen_revision && state.goal.revision.is_none() {
            site.reporter
                .note(crate::wording::for_caller("the stack was taken down, so the edit waits for `octoctl start`"));
            return Ok(());
        }
        if edit.is_superseded(&state) {
            let revision = state.goal.revision.unwrap_or_default();
            site.reporter
                .note(format!("the stack has gone to revision {revision} since, so the edit is not applied again"));
            return Ok(());
        }
        let options = ApplyOptions { cancel: cancel.clone(), ..ApplyOptions::default() };
        let applied = self.edited.as_ref().unwrap_or(self.first).converge(&options).await?;
        self.has_seen_revision |= applied.is_some();
        applied.map(drop).ok_or_else(|| {
            Error::failed("these files failed when they were last applied, and are not tried again")
                .with_hint("change them, or run `octoctl start`")
        })
    }

    async fn has_no_revision(&self) -> Result<bool> {
        Ok(self.deployment.site().repository.state().await?.goal.revision.is_none())
    }

    async fn drive(&mut self) -> Result<()> {
        if !self.driver.transaction.is_locked()
            && let Some(deployment) = open::reopened(&self.deployment).await?
        {
            self.driver = deployment.driver(Holder::Background, self.driver.world.orders.authority);
            self.deployment = deployment;
        }
        self.driver.watch();
        self.driver.advance().await?;
        self.has_seen_revision |= self.driver.world.state.goal.revision.is_some();
        let news = std::mem::take(&mut self.driver.news);
        let Driver { site, world, .. } = &self.driver;
        if news.has_looked && world.snapshot.lost.len() < site.targets.len() {
            if let Some(revision) = world.wanted().filter(|_| world.snapshot.has_reasons()) {
                site.learn_secrets(revision).await;
            }
            for event in self.detector.record(&self.deployment, world.wanted().map(AsRef::as_ref), &world.snapshot) {
                site.reporter.send(Progress::Event(event));
            }
        }
        if news.has_looked || !news.repaired.is_empty() || !news.errors.is_empty() {
            locked(self.metrics).update(&self.deployment, self.driver.drift(), &news);
        }
        if news.has_concluded || !news.repaired.is_empty() {
            agent::settle(&self.deployment, world).await?;
        }
        Error::all(news.errors.into_iter().map(|error| error.context("can't repair")))?;
        world.snapshot.require_all()
    }
}
