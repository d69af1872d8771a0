//! Random sequences of commands and mishaps, on the operator in memory and a virtual clock.
//!
//! `OCTO_SIMULATE=FIRST..LAST` chooses other seeds. A failure names its seed, and lists what was done.

mod files;
mod outages;
mod random;
mod referee;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use self::files::{Files, Flaw, SERVICES};
use self::random::Random;
use self::referee::{Mishap, Referee, version_of};
use super::names;
use crate::config::StackFile;
use crate::engine::{Applied, ApplyOptions, Cancel, History, Outcome, Plan, StopOptions};
use crate::model::Map;
use crate::operator::{Context, Granularity, OperatorFactory, State, UnitSpec};
use crate::{Aftermath, Engine, Environment, Project, Result, Source};

/// Few, as an unoptimised build is slow. `tests/simulate` runs thousands.
const SEEDS: Range<u64> = 0..40;
const COMMANDS: usize = 6;

#[derive(Clone, Copy, Debug)]
enum Command {
    Start,
    StartPaused,
    StartOnly(&'static str),
    Converge,
    Scale(u32),
    Rotate,
    Stop(&'static str),
    Restart(Option<&'static str>),
    Rollback,
    /// After a restore of the data.
    ForcedRollback,
    /// To any kept revision, also a later or a failed one.
    RollbackTo(usize),
    Reboot,
    Repair,
    ToggleTarget,
}

/// The first words that aren't true.
type Verdict = Result<(), String>;

fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(fault()) }
}

struct Simulation {
    random: Random,
    referee: Referee,
    has_workloads: bool,
    engine: Engine,
    dir: Box<Path>,
    files: Files,
    earlier_files: Vec<Files>,
    project: Arc<Project>,
    edits: u32,
    is_target_lost: bool,
    /// How many migrations had run when each revision was first seen good.
    backups: Map<usize>,
    /// The fingerprint of the revision that an interrupted rollback was going to.
    going_back_to: Option<String>,
    story: Vec<String>,
}

async fn load(engine: &Engine, dir: &Path, files: &Files) -> Arc<Project> {
    let source = Source::in_dir(dir).with_file(StackFile::Text("octo.yaml".into(), files.text()));
    Arc::new(engine.load(&source).await.unwrap_or_else(|error| panic!("{}", error.report(false))))
}

impl Simulation {
    async fn new(seed: u64, dir: &Path) -> Self {
        let mut random = Random(seed);
        let has_workloads = random.chance(3);
        let referee = Referee::new(if has_workloads { Granularity::Workload } else { Granularity::Replica });
        let environment = Environment::from_iter([("OCTO_STATE_DIR", dir.join("state").to_str().unwrap())]);
        let engine = Engine::new(environment).unwrap().with_runtime(tokio::runtime::Handle::current());
        let engine = engine.with_operator(referee.factory(&referee.near)).with_operator(referee.factory(&referee.far));
        let files = Files::new(&mut random);
        Self {
            project: load(&engine, dir, &files).await,
            story: vec![format!("workloads: {has_workloads}, {files:?}")],
            random,
            referee,
            has_workloads,
            engine,
            dir: dir.into(),
            files,
            earlier_files: vec![],
            edits: 0,
            is_target_lost: false,
            backups: Map::new(),
            going_back_to: None,
        }
    }

    async fn run(&mut self) -> Verdict {
        if !self.random.chance(8) {
            self.command(Command::Start, Mishap::None).await?;
        }
        for _ in 0..COMMANDS {
            let command = self.choose();
            if matches!(command, Command::Start | Command::StartPaused | Command::StartOnly(_) | Command::Converge) {
                self.edit().await;
            }
            // Short commands have few effects, and must be hit too.
            let most = *self.random.pick(&[8, 24]);
            let effects = self.random.below(most);
            let mishap = match self.random.below(10) {
                0..3 => Mishap::Kill(effects),
                3 => Mishap::FullDisk(effects / 2),
                4 => Mishap::FailedCall(effects),
                _ => Mishap::None,
            };
            self.command(command, mishap).await?;
            // That is what people do after an interruption.
            if matches!(mishap, Mishap::Kill(_)) && self.random.chance(3) {
                self.command(command, Mishap::None).await?;
            }
            tokio::time::sleep(Duration::from_millis(*self.random.pick(&[0, 0, 200, 5000]))).await;
        }
        // Whatever has happened, sound files lead out of it.
        if self.is_target_lost {
            self.command(Command::ToggleTarget, Mishap::None).await?;
        }
        let mut files = self.files.clone();
        files.mend(self.edits + 1);
        self.write(files).await;
        self.command(Command::Start, Mishap::None).await
    }

    fn choose(&mut self) -> Command {
        let service = *self.random.pick(&SERVICES[..4]);
        match self.random.below(24) {
            0..5 => Command::Start,
            5 => Command::Rollback,
            6 => Command::StartPaused,
            7..9 => Command::StartOnly(service),
            9..11 => Command::Converge,
            11 => Command::Scale(*self.random.pick(&[1, 2, 4])),
            12 => Command::Rotate,
            13..15 => Command::Stop(service),
            15..17 => Command::Restart(self.random.chance(2).then_some(service)),
            17..19 => Command::Rollback,
            19 => Command::ForcedRollback,
            20 => Command::RollbackTo(self.random.below(4)),
            21 => Command::Reboot,
            22 => Command::Repair,
            _ => Command::ToggleTarget,
        }
    }

    async fn edit(&mut self) {
        let mut files = self.files.clone();
        if !self.earlier_files.is_empty() && self.random.chance(6) {
            files = self.random.pick(&self.earlier_files).clone();
        } else {
            for _ in 0..*self.random.pick(&[0, 1, 1, 2]) {
                self.edits += 1;
                files.edit(&mut self.random, self.edits);
            }
        }
        self.write(files).await;
    }

    async fn write(&mut self, files: Files) {
        if files != self.files {
            self.story.push(format!("{files:?}"));
            self.project = load(&self.engine, &self.dir, &files).await;
            self.earlier_files.push(std::mem::replace(&mut self.files, files));
        }
    }

    fn options(command: Command) -> ApplyOptions {
        let mut options = ApplyOptions::default();
        match command {
            Command::StartPaused => options.no_rollback = true,
            Command::StartOnly(service) => options.services = names(&[service]),
            Command::Scale(count) => {
                options.services = names(&["web"]);
                options.no_deps = true;
                options.scale = [("web".to_owned(), count)].into();
            }
            Command::Rotate => options.rotate = names(&["key"]),
            Command::ForcedRollback => options.force = true,
            _ => {}
        }
        // `api` has a volume and no action, but keeps no password there.
        options.force_rotate = true;
        options
    }

    /// The services that `command` brings to what the files say.
    fn covered(&self, command: Command) -> BTreeSet<String> {
        match command {
            Command::Rotate => names(&["db", "seed", "api"]).into_iter().collect(),
            Command::Start | Command::StartPaused | Command::StartOnly(_) | Command::Scale(_) | Command::Converge => {
                self.project.covered_by(&Self::options(command))
            }
            _ => BTreeSet::new(),
        }
    }

    async fn command(&mut self, command: Command, mishap: Mishap) -> Verdict {
        self.story.push(format!("{command:?}, {mishap:?}"));
        let project = self.project.clone();
        let before = project.deployment().history().await.map_err(|error| error.to_string())?;
        let asked = match command {
            Command::RollbackTo(back) => before.revisions.iter().nth_back(back).map(|summary| summary.revision),
            _ => None,
        };
        let options = Self::options(command);
        let plan = if self.random.chance(2) { self.preview(command, asked, &options).await } else { None };
        self.release_stops(command);
        let migrated = self.referee.migrations().len();
        self.referee.books().mishap = mishap;
        let work = tokio::time::timeout(Duration::from_secs(3600), self.perform(command, asked, &options));
        let ending = tokio::select! {
            biased;
            () = self.referee.killed.notified() => None,
            ended = work => Some(ended.map_err(|_| "it never ended")?),
        };
        // The tasks of a killed command end at their next turn.
        tokio::task::yield_now().await;
        let has_struck = std::mem::take(&mut self.referee.books().has_struck);
        self.referee.books().mishap = Mishap::None;
        let _ = futures::poll!(Box::pin(self.referee.killed.notified()));
        self.story.push(match &ending {
            None => "    was killed".to_owned(),
            Some(Ok(applied)) => format!("    revision {}, changed {:?}", applied.revision, applied.changed),
            Some(Err(error)) => format!("    {:?}: {error}; {}", error.aftermath(), error.hint().unwrap_or_default()),
        });
        if let Command::ToggleTarget = command {
            self.is_target_lost = !self.is_target_lost;
            self.referee.far.set_unavailable(self.is_target_lost);
        }
        if let Some(violation) = self.referee.books().violations.first() {
            return Err(violation.clone());
        }
        let going_back_to = self.going_back_to.clone();
        self.keep_books(command, &before, migrated, ending.is_none()).await;
        match ending {
            Some(Ok(applied)) => {
                self.judge_success(command, going_back_to, &applied, plan.filter(|_| !has_struck), has_struck).await
            }
            Some(Err(error)) => self.judge_failure(command, &error, has_struck).await,
            None => Ok(()),
        }
    }

    async fn preview(&self, command: Command, asked: Option<u32>, options: &ApplyOptions) -> Option<Plan> {
        match command {
            Command::Start | Command::StartPaused | Command::StartOnly(_) | Command::Scale(_) => {
                self.project.plan(options).await.ok()
            }
            Command::Rollback | Command::ForcedRollback | Command::RollbackTo(_) => {
                self.project.deployment().plan_rollback(asked, options).await.ok()
            }
            _ => None,
        }
    }

    fn release_stops(&self, command: Command) {
        let released = match command {
            Command::Converge => return,
            // With edits it covers the dependencies too.
            Command::Scale(_) => self.covered(Command::StartOnly("web")),
            Command::Restart(None) => SERVICES.map(str::to_owned).into(),
            Command::Restart(Some(service)) => [service.to_owned()].into(),
            _ => self.covered(command),
        };
        self.referee.books().stopped_by_hand.retain(|service| !released.contains(service));
    }

    async fn perform(&self, command: Command, asked: Option<u32>, options: &ApplyOptions) -> Result<Applied> {
        let deployment = self.project.deployment();
        let only =
            |service: Option<&str>| StopOptions { services: names(service.as_slice()), ..StopOptions::default() };
        match command {
            Command::Start | Command::StartPaused | Command::StartOnly(_) | Command::Scale(_) | Command::Rotate => {
                self.project.apply(options).await
            }
            Command::Converge => self.project.converge(options).await.map(Option::unwrap_or_default),
            Command::Stop(service) => deployment.stop(&only(Some(service))).await.map(|_| Applied::default()),
            Command::Restart(service) => deployment.restart(&only(service)).await,
            Command::Rollback | Command::ForcedRollback | Command::RollbackTo(_) => {
                deployment.rollback(asked, options).await
            }
            Command::Reboot => {
                let host = self.referee.near.open(&Context::new("shop", "", "")).await?;
                for unit in host.observe().await? {
                    host.stop(&unit.identity).await?;
                }
                deployment.restore(&Cancel::default()).await
            }
            Command::Repair => deployment.repair(&Cancel::default()).await,
            Command::ToggleTarget => Ok(Applied::default()),
        }
    }

    /// Takes a backup of each revision that is good, and restores one for a forced rollback that has begun.
    /// `migrated` is how many migrations had run before the command.
    async fn keep_books(&mut self, command: Command, before: &History, migrated: usize, was_killed: bool) {
        let Ok(history) = self.project.deployment().history().await else { return };
        // One that has left the stack comes back as a new service.
        if let Ok(state) = self.project.deployment().site().repository.state().await {
            self.referee.books().stopped_by_hand.retain(|service| state.goal.services.contains_key(service));
        }
        let migrations = self.referee.migrations().len();
        let begun = history
            .revisions
            .last()
            .filter(|last| before.revisions.last().is_none_or(|it| it.revision < last.revision));
        if let (Command::ForcedRollback, Some(begun)) = (command, begun)
            && let Some(backup) = begun.cause.strip_prefix("rollback to ").and_then(|target| self.backups.get(target))
        {
            self.referee.books().undone_migrations.extend(*backup..migrated);
        }
        let unfinished = history.revisions.last().filter(|last| matches!(last.outcome, Outcome::Unfinished));
        self.going_back_to = match command {
            Command::Rollback if was_killed => begun.and(unfinished).filter(|it| it.cause.starts_with("rollback")),
            Command::Stop(_) | Command::Restart(Some(_)) => unfinished.filter(|_| self.going_back_to.is_some()),
            _ => None,
        }
        .map(|summary| summary.fingerprint.clone());
        for good in history.revisions.iter().filter(|summary| summary.outcome == Outcome::Good) {
            self.backups.entry(good.revision.to_string()).or_insert(migrations);
        }
    }

    fn versions(&self, service: &str) -> Vec<String> {
        self.referee.running(service).iter().map(version_of).collect()
    }

    /// Whether a replica may have died by itself at any time, so that nothing can be said of `web`.
    fn has_late_death(&self) -> bool {
        self.earlier_files.iter().chain([&self.files]).any(|files| files.version("web").flaw == Flaw::DiesLate)
    }

    /// Each of `services` that wasn't stopped by hand runs exactly what the current revision has.
    async fn judge_running(&self, services: &BTreeSet<String>) -> Verdict {
        let site = self.project.deployment().site();
        let (state, revision) = site.repository.current().await.map_err(|error| error.to_string())?;
        let revision = revision.ok_or("there is no revision")?;
        for service in SERVICES.into_iter().filter(|service| services.contains(*service)) {
            if state.goal.is_stopped(service) {
                continue;
            }
            let wanted =
                revision.entries.get(service).map_or(vec![], |entry| vec![entry.hash(0); entry.replicas() as usize]);
            let running = self.referee.running(service);
            let hashes: Vec<&str> = running.iter().map(|unit| unit.identity.hash.as_str()).collect();
            ensure(hashes == wanted, || {
                format!("{service} runs {:?}, and not revision {}", self.versions(service), revision.number)
            })?;
            let is_flawed = |version: &String| !version.ends_with("None") && !version.ends_with("DiesLate");
            ensure(!self.versions(service).iter().any(is_flawed), || format!("a bad version of {service} runs"))?;
        }
        Ok(())
    }

    async fn judge_success(
        &self,
        command: Command,
        going_back_to: Option<String>,
        applied: &Applied,
        plan: Option<Plan>,
        has_struck: bool,
    ) -> Verdict {
        if let Some(plan) = plan.filter(|_| !self.has_late_death() && self.files.version("warm").flaw == Flaw::None) {
            judge_preview(&plan, applied)?;
        }
        match command {
            Command::Start | Command::StartPaused | Command::StartOnly(_) | Command::Scale(_) | Command::Rotate => {
                self.judge_start(command, has_struck).await
            }
            Command::Stop(service) => {
                ensure(self.versions(service).is_empty(), || format!("{service} still runs"))?;
                // On a full disk it can't be recorded, and a warning says so.
                self.referee.books().stopped_by_hand.extend((!has_struck).then(|| service.to_owned()));
                Ok(())
            }
            Command::Rollback => {
                let history = self.project.deployment().history().await.map_err(|error| error.to_string())?;
                let arrived = history.revisions.iter().find(|summary| Some(summary.revision) == history.current);
                let is_there = |wanted: &String| arrived.is_some_and(|summary| summary.fingerprint == *wanted);
                ensure(going_back_to.as_ref().is_none_or(is_there), || "it didn't finish the rollback".into())?;
                let mut services: BTreeSet<String> = applied.changed.iter().cloned().collect();
                services.retain(|service| service != "web" || !self.has_late_death());
                self.judge_running(&services).await
            }
            _ => Ok(()),
        }
    }

    async fn judge_start(&self, command: Command, has_struck: bool) -> Verdict {
        let mut covered = self.covered(command);
        for service in SERVICES.into_iter().filter(|service| covered.contains(*service)) {
            let wanted = self.files.version(service).label();
            ensure(self.versions(service).iter().all(|it| *it == wanted), || format!("{service} isn't {wanted}"))?;
        }
        // Replicas that the change didn't start aren't watched, and a workload's all outlive their watch.
        let has_run = self.earlier_files.iter().any(|files| files.version("web") == self.files.version("web"));
        if (has_run || self.has_workloads) && self.has_late_death() {
            covered.remove("web");
        }
        self.judge_running(&covered).await?;
        for unit in self.referee.running("web").iter().filter(|_| covered.contains("web") && !self.has_workloads) {
            ensure(self.referee.books().hooked.contains(&unit.identity.name), || "a hook hasn't run".into())?;
        }
        if let Some(told) = self.referee.near.file("password").filter(|_| covered.contains("db")) {
            let has_it = |unit: &UnitSpec| unit.service.environment["KEY"].as_deref() == Some(told.trim());
            ensure(self.referee.running("db").iter().all(has_it), || "the data has another password".into())?;
        }
        // A failed call may have hit the job that nothing requires.
        let is_settled = matches!(command, Command::Start)
            && !has_struck
            && self.files.version("warm").flaw == Flaw::None
            && !self.has_late_death();
        if is_settled && let Ok(plan) = self.project.plan(&ApplyOptions::default()).await {
            let left: Vec<_> = plan.services.iter().filter(|service| !service.operations.is_empty()).collect();
            ensure(left.is_empty(), || format!("a settled stack plans {left:?}"))?;
        }
        Ok(())
    }

    async fn judge_failure(&self, command: Command, error: &crate::Error, has_struck: bool) -> Verdict {
        let deployment = self.project.deployment();
        let must_succeed = match command {
            Command::Start | Command::StartPaused => self.files.are_sound() && !self.is_target_lost,
            Command::Stop(service) => {
                deployment.status(&names(&[service])).await.is_ok()
                    || self.is_target_lost && !self.versions(service).is_empty()
            }
            _ => false,
        };
        ensure(!must_succeed || has_struck, || "it should have succeeded".into())?;
        // With a full disk the way back is made, but the store may not know.
        if error.aftermath() == Some(Aftermath::RolledBack) && !has_struck {
            let mut covered = self.covered(command);
            covered.retain(|service| service != "web" || !self.has_late_death());
            covered.retain(|service| service != "edge" || !self.is_target_lost);
            // What the change never touched may have been down before.
            let history = deployment.history().await.map_err(|error| error.to_string())?;
            let failed = history
                .revisions
                .iter()
                .rfind(|summary| summary.outcome == Outcome::RolledBack)
                .ok_or("it isn't in the history")?;
            covered.retain(|service| failed.changed.contains(service) || !self.versions(service).is_empty());
            self.judge_running(&covered).await?;
        }
        let status = deployment.status(&[]).await.map_err(|error| format!("status: {error}"))?;
        let edge = status.services.iter().find(|service| service.name == "edge");
        ensure(edge.is_none_or(|edge| (edge.state == State::Unknown) == self.is_target_lost), || {
            "status is wrong".into()
        })
    }
}

fn judge_preview(plan: &Plan, applied: &Applied) -> Verdict {
    let mut planned: Map<_> = plan.services.iter().map(|it| (it.name.clone(), it.operations.clone())).collect();
    let mut ran = applied.operations.clone();
    for operations in [&mut planned, &mut ran] {
        operations.retain(|_, operations| !operations.is_empty());
        // Replicas become ready in any order.
        operations.values_mut().for_each(|operations| operations.sort_by_key(|it| (it.replica, it.kind)));
    }
    let differs = planned.keys().chain(ran.keys()).find(|name| planned.get(*name) != ran.get(*name));
    differs.map_or(Ok(()), |name| {
        Err(format!("for {name} the plan had {:?}, and there ran {:?}", planned.get(name), ran.get(name)))
    })
}

/// Gives the fault that this seed shows, with all that was done.
fn simulate(seed: u64) -> Verdict {
    // In memory, as its events and logs are written and never read.
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let mut simulation = Simulation::new(seed, dir.path()).await;
        simulation.run().await.map_err(|fault| format!("seed {seed}: {fault}\n{}", simulation.story.join("\n")))
    })
}

#[test]
fn no_sequence_of_commands_and_mishaps_breaks_a_promise() {
    let chosen = std::env::var("OCTO_SIMULATE").ok().map(|seeds| {
        let (first, last) = seeds.split_once("..").expect("OCTO_SIMULATE is FIRST..LAST");
        first.parse().unwrap()..last.parse().unwrap()
    });
    let seeds = chosen.unwrap_or(SEEDS);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let first_fault = OnceLock::new();
    std::thread::scope(|scope| {
        for first in 0..threads {
            let own = seeds.clone().skip(first).step_by(threads).take_while(|_| first_fault.get().is_none());
            scope.spawn(|| own.map(simulate).find_map(Result::err).map(|fault| first_fault.set(fault)));
        }
    });
    if let Some(fault) = first_fault.get() {
        panic!("{fault}");
    }
}
