//! The control loop: applies the files, then undoes whatever departs from them.

mod metrics;
mod watch;

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{MissedTickBehavior, sleep};

use self::metrics::Metrics;
use self::watch::Files;
use super::backoff::Backoff;
use super::change::REPAIR;
use super::events::Lookout;
use super::observer::Snapshot;
use super::tracker::Tracker;
use super::{ApplyOptions, Deployment, Outcome, Plan, Project, ReconcileOptions};
use crate::event::{EventKind, Progress};
use crate::model::Map;
use crate::{Error, ErrorKind, Result, locked};

const TICK: Duration = Duration::from_millis(250);
/// How many repairs of one service in a row come at once.
const PROMPT_REPAIRS: u32 = 3;

impl Project {
    /// Applies the stack, then repairs drift until it is cancelled. Services go on running afterwards.
    ///
    /// It leaves manual stops alone, follows what other commands change, and rides out a lost backend. Without an
    /// [`AgentHost`](super::AgentHost) it is also the agent. Trouble goes to the reporter as warnings; it is an error
    /// only if the files are refused and nothing has run before, or if it can't listen.
    pub async fn reconcile(&self, options: &ReconcileOptions) -> Result<()> {
        // A backend that is lost is waited for, and each change checks again.
        match self.deployment().check_origin().await {
            Err(error) if error.kind() == ErrorKind::Usage && !options.report_only => return Err(error),
            _ => {}
        }
        let metrics = Mutex::new(Metrics::new(self.deployment()));
        let listener = metrics::listen(options.listen).await?;
        let control = Loop {
            first: self,
            edited: None,
            options,
            metrics: &metrics,
            tracker: Tracker::new(self.deployment()),
            lookout: Lookout::default(),
            files: options.watch.then(|| Files::of(self)),
            unapplied: (!options.report_only).then(Backoff::default),
            repairs: Map::new(),
            drifted: Map::new(),
            unfinished: None,
            held_back: false,
            trouble: None,
        };
        tokio::select! {
            result = control.run() => result,
            never = metrics::serve(listener, &metrics) => match never {},
            never = keep_agent(self.deployment()), if !options.report_only => match never {},
        }
    }
}

async fn keep_agent(deployment: &Deployment) -> std::convert::Infallible {
    let mut trouble = None;
    loop {
        let hosted = deployment.engine().agent_host.is_some();
        let result = if hosted { Ok(()) } else { deployment.be_agent(true).await };
        sleep(Duration::from_secs(if hosted { 5 } else { 1 })).await;
        let error = result.and(deployment.revive_agent().await).err();
        if let Some(error) = error.as_ref().filter(|error| trouble.is_none() && error.kind() != ErrorKind::Unavailable)
        {
            deployment.reporter().warn(error.clone().context("the agent"));
        }
        trouble = error;
    }
}

struct Loop<'a> {
    first: &'a Project,
    /// The files as they last loaded, after an edit.
    edited: Option<Project>,
    options: &'a ReconcileOptions,
    metrics: &'a Mutex<Metrics>,
    tracker: Tracker,
    lookout: Lookout,
    files: Option<Files>,
    /// Set while the files wait to be applied.
    unapplied: Option<Backoff>,
    repairs: Map<Backoff>,
    /// The drift that has been told of, by service.
    drifted: Map<String>,
    /// Set while the current revision's change has not ended. Its command may have been killed.
    unfinished: Option<Backoff>,
    /// Another command was at work when drift was last seen.
    held_back: bool,
    trouble: Option<Error>,
}

impl Loop<'_> {
    async fn run(mut self) -> Result<()> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.apply().await?;
        loop {
            tokio::select! {
                biased;
                () = self.options.cancel.cancelled() => return Ok(()),
                _ = ticks.tick() => self.tick().await?,
                look = self.tracker.updates.next_look() => match async { self.pass(&*look?).await }.await {
                    Err(error) => self.warn(error),
                    Ok(()) if self.unapplied.is_none() => self.trouble = None,
                    Ok(()) => {}
                },
            }
        }
    }

    fn project(&self) -> &Project {
        self.edited.as_ref().unwrap_or(self.first)
    }

    /// Warns once of a trouble that lasts.
    fn warn(&mut self, error: Error) {
        let is_same =
            |last: &Error| *last == error || [last, &error].iter().all(|it| it.kind() == ErrorKind::Unavailable);
        if error.kind() != ErrorKind::Cancelled && !self.trouble.as_ref().is_some_and(is_same) {
            self.tracker.deployment.reporter().warn(error.clone());
            self.trouble = Some(error);
        }
    }

    async fn tick(&mut self) -> Result<()> {
        if let Some(files) = &mut self.files
            && let Some(project) = files.reload(self.first).await
        {
            if self.options.report_only {
                self.tell_plan(&project).await;
            } else {
                self.unapplied = Some(Backoff::default());
            }
            (self.edited, self.trouble) = (Some(project), None);
        }
        self.apply().await?;
        if std::mem::take(&mut self.held_back) || self.is_repair_due() {
            self.tracker.look_again();
        }
        Ok(())
    }

    fn is_repair_due(&self) -> bool {
        let is_due = |service| self.repairs.get(service).is_none_or(Backoff::is_due);
        !self.options.report_only
            && (self.drifted.keys().any(is_due) || self.unfinished.as_ref().is_some_and(Backoff::is_due))
    }

    async fn tell_plan(&mut self, project: &Project) {
        match project.plan(&ApplyOptions::default()).await {
            Ok(plan) => plan.changes().for_each(|change| {
                let (action, name, cause) = (change.action, &change.name, &change.cause);
                self.tracker.deployment.reporter().note(format!("`start` would {action} {name}: {cause}"));
            }),
            Err(error) => self.warn(error),
        }
    }

    /// Applies the files, if they wait for that.
    async fn apply(&mut self) -> Result<()> {
        let Some(mut backoff) = self.unapplied.take_if(|backoff| backoff.is_due()) else { return Ok(()) };
        let options = ApplyOptions { cancel: self.options.cancel.clone(), ..ApplyOptions::default() };
        match self.project().converge(&options).await {
            Ok(Some(_)) => {}
            Ok(None) => self.warn(
                Error::failed("these files failed when they were last applied, and are not tried again")
                    .with_hint("change them, or run `octoctl start`"),
            ),
            Err(error) if matches!(error.kind(), ErrorKind::Locked | ErrorKind::Unavailable | ErrorKind::State) => {
                if error.kind() != ErrorKind::Locked {
                    backoff.attempted(0);
                }
                self.unapplied = Some(backoff);
                self.warn(error);
            }
            Err(error) => {
                let refused = matches!(error.kind(), ErrorKind::Config | ErrorKind::Usage | ErrorKind::Unsupported);
                if refused && self.edited.is_none() && self.tracker.deployment.intent().await?.current.is_none() {
                    return Err(error);
                }
                self.warn(error);
            }
        }
        self.tracker.look_again();
        Ok(())
    }

    async fn pass(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.tracker.reread().await?;
        let Tracker { deployment, intent, revision, .. } = &self.tracker;
        for event in self.lookout.record(deployment, revision.as_deref(), snapshot) {
            deployment.reporter().send(Progress::Event(event));
        }
        let plan = revision.as_ref().map(|revision| deployment.drift_in(intent, revision, snapshot));
        let (mut drift, deployment) = (causes(&plan.unwrap_or_default()), deployment.clone());
        if drift.keys().any(|service| !self.drifted.contains_key(service)) {
            // What another command is in the middle of looks like drift too.
            let holder = format!("the look before {REPAIR} (process {})", std::process::id());
            let lock = match deployment.0.store.lock(&holder).await {
                Err(error) if error.kind() == ErrorKind::Locked => {
                    self.held_back = true;
                    return Ok(());
                }
                lock => lock?,
            };
            let confirmed = deployment.drift().await;
            lock.release().await;
            drift = causes(&confirmed?);
        }
        for (service, cause) in drift.iter().filter(|(service, _)| !self.drifted.contains_key(*service)) {
            deployment.emit(
                EventKind::Drifted,
                Some(service),
                intent.current,
                format!("{service} has drifted: {cause}"),
            );
        }
        self.drifted = drift;
        self.repairs.retain(|_, backoff| !backoff.is_forgotten());
        locked(self.metrics).update(&deployment, &self.drifted);
        let is_unfinished = intent.outcome() == Some(Outcome::Unfinished) && self.unapplied.is_none();
        self.unfinished = is_unfinished.then(|| self.unfinished.take().unwrap_or_default());
        if self.is_repair_due() { self.repair(&deployment).await } else { Ok(()) }
    }

    async fn repair(&mut self, deployment: &Deployment) -> Result<()> {
        let result = deployment.repair(&self.options.cancel).await;
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Locked) {
            return Ok(());
        }
        locked(self.metrics).count_repair(result.is_ok());
        self.unfinished.iter_mut().for_each(|backoff| backoff.attempted(0));
        for service in self.drifted.keys() {
            self.repairs.entry(service.clone()).or_default().attempted(if result.is_ok() { PROMPT_REPAIRS } else { 0 });
        }
        self.tracker.look_again();
        let applied = result.map_err(|error| error.context("can't repair"))?;
        for service in &applied.changed {
            self.drifted.remove(service);
            deployment.emit(
                EventKind::Repaired,
                Some(service),
                Some(applied.revision),
                format!("{service} was repaired"),
            );
        }
        Ok(())
    }
}

fn causes(plan: &Plan) -> Map<String> {
    plan.changes().map(|change| (change.name.clone(), change.cause.clone())).collect()
}
