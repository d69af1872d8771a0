//! The operator under `supervisor: systemd`. Commands and one-offs run under the keeper, on the caller's pipes.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use futures::stream::BoxStream;
use octo_core::model::{Stack, Volume};
use octo_core::operator::{
    Capabilities, Command, Context, Destination, Finding, Identity, Instance, InstanceRef, Io, Layout, LogOptions,
    LogStream, Operator, Removal, State, Stray, Unit, UnitSpec,
};
use octo_core::{Error, Result, Timestamp, async_trait, files, text};
use serde_json::{Value, json};
use tokio::sync::{OnceCell, Semaphore};

use super::manager::Properties;
use super::record::{ENDED, PROPERTIES, Record, Records, STOPPED};
use super::service::{self, Surroundings};
use super::{Manager, journal, signals};
use crate::factory::Supervisor;
use crate::host::{Host, checked_name, published};
use crate::keeper::{Client, Request};
use crate::program::Program;
use crate::signal;
use crate::sys::cgroup;
use crate::{Launcher, attach, check};

/// A one-off is no unit of systemd's, so this variable is all that tells its process.
const ONE_OFF: &str = "OCTO_ONE_OFF";

pub struct Systemd {
    host: Host,
    keeper: Client,
    launcher: Launcher,
    manager: Manager,
    records: Records,
    /// The names of the manager's own variables.
    inherited: OnceCell<Vec<String>>,
    /// Bounds how many `systemctl` run at once.
    turns: Semaphore,
}

impl Systemd {
    pub fn new(context: &Context, host: Host, keeper: Client, launcher: Launcher) -> Self {
        let records =
            Records { dir: context.state_dir.join(Supervisor::Systemd.folder()), project: context.project.clone() };
        let manager = Manager::new(&context.environment);
        Self { host, keeper, launcher, manager, records, inherited: OnceCell::new(), turns: Semaphore::new(64) }
    }

    pub fn has_records(&self) -> bool {
        self.records.all().is_ok_and(|records| !records.is_empty())
    }

    fn programs(&self) -> Vec<(String, Program)> {
        let named = |record: Record| Some((record.identity.name.clone(), self.stored_program(&record).ok()??));
        self.records.all().unwrap_or_default().into_iter().filter_map(named).collect()
    }

    fn stored_program(&self, record: &Record) -> Result<Option<Program>> {
        let stored = files::read(&self.vault(&record.identity.name, record.volatile).join("program"))?;
        Ok(stored.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    fn folder(&self, name: &str) -> PathBuf {
        self.records.dir.join(name)
    }

    /// The folder of the unit's files that hold secrets.
    fn vault(&self, name: &str, volatile: bool) -> PathBuf {
        if volatile {
            self.manager.runtime_dir().join("octocompose").join(self.records.unit_name(name))
        } else {
            self.folder(name)
        }
    }

    fn files(
        &self,
        unit: &UnitSpec,
        program: &Program,
        inherited: &[String],
        others: &[Record],
    ) -> Result<service::Files> {
        let name = &unit.identity.name;
        let vault = self.vault(name, unit.volatile);
        let around = Surroundings {
            name: &self.records.unit_name(name),
            folder: &self.folder(name),
            variables_file: &vault.join("variables"),
            program_file: &vault.join("program"),
            launcher: &self.launcher_copy(),
            is_system: self.manager.is_system,
            inherited,
            others,
        };
        service::files(unit, program, &around)
    }

    fn launcher_copy(&self) -> PathBuf {
        self.records.dir.join(".launcher")
    }

    async fn inherited(&self) -> Result<&Vec<String>> {
        let ask = || async {
            let listed = self.manager.systemctl(&["show-environment"]).await?;
            Ok(listed.lines().filter_map(|line| Some(line.split_once('=')?.0.to_owned())).collect())
        };
        self.inherited.get_or_try_init(ask).await
    }

    async fn show(&self, record: &Record) -> Result<(Instance, Properties)> {
        let shown = self.manager.show(&[&record.unit], PROPERTIES).await?.pop().unwrap_or_default();
        let instance = record.describe(&self.folder(&record.identity.name), &shown).instances.pop();
        Ok((instance.unwrap_or_default(), shown))
    }

    /// The full name of the unit that `name`, perhaps an alias, means.
    async fn existing(&self, name: &str) -> Result<String> {
        let missing = || Error::config(format!("systemd has no unit `{name}`")).with_hint("install it first");
        if !service::is_unit_name(name) {
            return Err(missing());
        }
        let mut shown = self.manager.show(&[name], "Id,LoadState").await?.pop().unwrap_or_default();
        shown
            .remove("Id")
            .filter(|_| shown.get("LoadState").is_some_and(|state| state != "not-found"))
            .ok_or_else(missing)
    }

    /// Writes all that the unit needs, its record first.
    async fn install(&self, unit: &UnitSpec, record: &Record) -> Result<()> {
        let (name, inherited) = (&unit.identity.name, self.inherited().await?);
        let (folder, vault) = (self.folder(name), self.vault(name, unit.volatile));
        let program = Program { tag: Some(self.host.tags.of(Supervisor::Systemd)?), ..self.host.program(unit)? };
        let others = self.records.all()?;
        let generated = (!record.is_borrowed).then(|| self.files(unit, &program, inherited, &others)).transpose()?;
        if service::is_wrapped(&program) {
            self.launcher.copy_to(&self.launcher_copy())?;
        }
        record.write(&folder)?;
        self.host.furnish(unit)?;
        files::remove(&folder.join(ENDED)).and_then(|()| files::remove(&folder.join(STOPPED)))?;
        files::replace(&vault.join("program"), &serde_json::to_vec(&program).map_err(Error::state)?, false)?;
        let Some(generated) = generated else { return Ok(()) };
        files::replace(&vault.join("variables"), generated.variables.as_bytes(), false)?;
        // systemd reads a new file by itself, and a reload is slow.
        let existed = self.manager.unit_path(&record.unit).exists();
        if self.manager.install(&record.unit, &generated.unit)? && existed {
            self.manager.systemctl(&["daemon-reload"]).await?;
        }
        Ok(())
    }

    async fn start(&self, record: &Record) -> Result<()> {
        let start = ["start", "--", &record.unit];
        let Err(mut error) = self.manager.systemctl(&start).await else { return Ok(()) };
        let (mut instance, shown) = self.show(record).await?;
        if instance.started.is_none() && shown.get("Result").is_none_or(|result| result == "success") {
            // systemd misses a file that appears in the same tick in which it read the folder.
            self.manager.systemctl(&["daemon-reload"]).await?;
            let Err(again) = self.manager.systemctl(&start).await else { return Ok(()) };
            (error, instance) = (again, self.show(record).await?.0);
        }
        let step = match instance.exit_code {
            _ if record.is_borrowed => return Err(error.with_hint(self.hint(record))),
            // It did run, and has ended already.
            Some(..200) => return Ok(()),
            Some(200) => "enter its working folder",
            Some(203) => "execute its program",
            Some(205) => "set its limits",
            Some(216 | 217) => "become its user",
            _ => "start it",
        };
        // Trying again won't help, and what kept it from starting may keep it from noting that.
        let _ = self.manager.systemctl(&["stop", "--", &record.unit]).await;
        let _ = files::replace(&self.folder(&record.identity.name).join(ENDED), b"1 exited 127", false);
        Err(Error::failed(format!("systemd can't {step}"))
            .with_details([error.to_string()])
            .with_hint(self.hint(record)))
    }

    fn hint(&self, record: &Record) -> String {
        format!("see `systemctl {}status {}`", if self.manager.is_system { "" } else { "--user " }, record.unit)
    }

    /// Stops the unit, and clears what systemd holds against it, such as its count of starts.
    async fn halt(&self, record: &Record, at_once: bool) -> Result<()> {
        let (instance, shown) = self.show(record).await?;
        let is = |name: &str, value| shown.get(name).is_some_and(|found| found == value);
        if !is("ActiveState", "inactive") && !is("ActiveState", "failed") {
            self.end(record, if at_once { Duration::ZERO } else { record.grace.unwrap_or(Duration::MAX) }).await?;
        }
        // The kill may have cut short the unit's own last step.
        self.stored_program(record).into_iter().flatten().for_each(|program| program.clean_up());
        self.host.tell_of_writes(&record.identity);
        if !instance.state.has_ended() {
            // On a full disk the unit shows as ended instead.
            let _ = files::replace(&self.folder(&record.identity.name).join(STOPPED), b"yes", false);
        }
        if !is("ActiveState", "inactive") {
            // It fails if systemd has already unloaded the unit.
            let _ = self.manager.systemctl(&["reset-failed", "--", &record.unit]).await;
        }
        Ok(())
    }

    /// Ends the unit's processes. By itself systemd gives those that the main one leaves a second grace period.
    async fn end(&self, record: &Record, grace: Duration) -> Result<()> {
        let stop = ["stop", "--", &record.unit];
        if !grace.is_zero()
            && let Ok(stopped) = tokio::time::timeout(grace, self.manager.systemctl(&stop)).await
        {
            return stopped.map(drop);
        }
        // Once it is stopping, the kill can't cause a restart. It fails if the unit has ended by then.
        self.manager.systemctl(&["stop", "--no-block", "--", &record.unit]).await?;
        let _ = self.manager.systemctl(&["kill", "--signal=KILL", "--", &record.unit]).await;
        self.manager.systemctl(&stop).await.map(drop)
    }

    fn record(&self, instance: &InstanceRef) -> Result<Record> {
        let record = self.records.get(checked_name(&instance.unit.name)?)?;
        record.ok_or_else(|| Error::not_found(format!("{} has been removed", instance.unit.name)))
    }
}

#[async_trait]
impl Operator for Systemd {
    fn capabilities(&self) -> Capabilities {
        let mut can = Capabilities::default();
        (can.restarts, can.exec, can.watch, can.front) = (true, true, true, true);
        can.code = true;
        can.isolates = vec!["user".into()];
        can.limits = service::key_limits();
        can
    }

    fn destination(&self) -> Destination {
        Supervisor::Systemd.destination()
    }

    fn layout(&self) -> Option<Layout> {
        Some(self.host.layout())
    }

    fn check(&self, stack: &Stack, services: &[&str]) -> Vec<Finding> {
        let borrowing = services.iter().filter_map(|name| service::borrowing(stack, name));
        let of_user = services.iter().filter(|_| !self.manager.is_system);
        let unprotected = of_user.filter_map(|name| service::unprotected(stack, name));
        let exposed = services.iter().filter_map(|name| service::exposed_secret(stack, name));
        check::findings(stack, services).into_iter().chain(borrowing).chain(unprotected).chain(exposed).collect()
    }

    async fn begin(&self, units: &[UnitSpec]) -> Result<()> {
        self.host.admit(units)?;
        for name in units.iter().filter_map(|unit| unit.service.octocompose.systemd.unit.as_ref()) {
            self.existing(name).await?;
        }
        self.host.prepare_volumes(units, || self.programs())?;
        self.keeper.renew().await?;
        self.inherited().await.map(drop)
    }

    async fn volumes(&self) -> Result<Vec<String>> {
        Ok(self.host.volumes.left_behind()?.into_iter().map(|(key, _)| key).collect())
    }

    async fn remove_volume(&self, key: &str, _volume: &Volume) -> Result<Removal> {
        self.host.volumes.admit_removal(key)
    }

    async fn strays(&self) -> Result<Vec<Stray>> {
        Ok(self.host.tags.strays(Supervisor::Builtin, &self.keeper.units().await?))
    }

    fn processes(&self, pid: u32) -> Vec<u32> {
        cgroup::members_like(pid.cast_signed()).into_iter().map(i32::cast_unsigned).collect()
    }

    async fn observe(&self) -> Result<Vec<Unit>> {
        let records = self.records.all()?;
        // A pattern matches only what is loaded. A name would load an ended unit, which wakes every watcher.
        let borrowed = records.iter().filter(|record| record.is_borrowed).map(|record| format!("{}*", record.unit));
        let patterns: Vec<_> = borrowed.chain([self.records.unit_name("*")]).collect();
        let shown = self.manager.show(&Vec::from_iter(patterns.iter().map(String::as_str)), PROPERTIES).await?;
        let shown: HashMap<_, _> = shown.iter().filter_map(|unit| Some((unit.get("Id")?, unit))).collect();
        let unloaded = Properties::new();
        let describe = |record: &Record| {
            record.describe(&self.folder(&record.identity.name), shown.get(&record.unit).unwrap_or(&&unloaded))
        };
        Ok(records.iter().map(describe).collect())
    }

    async fn apply(&self, unit: &UnitSpec) -> Result<()> {
        let _turn = self.turns.acquire().await;
        let name = checked_name(&unit.identity.name)?;
        let known = self.records.get(name)?;
        if let Some(known) = &known {
            match self.show(known).await?.0.state {
                State::Starting | State::Running | State::Backoff => return Ok(()),
                _ => self.halt(known, false).await?,
            }
        }
        // A one-off of a service that stands for a unit has a command of its own.
        let borrowed = match &unit.service.octocompose.systemd.unit {
            Some(borrowed) if unit.identity.role.is_member() => Some(self.existing(borrowed).await?),
            _ => None,
        };
        let (id, created) =
            known.map_or_else(|| (text::random_id(), Timestamp::now()), |known| (known.id, known.created));
        let record = Record {
            identity: unit.identity.clone(),
            is_borrowed: borrowed.is_some(),
            grace: borrowed.is_none().then(|| unit.service.grace_period()),
            unit: borrowed.unwrap_or_else(|| self.records.unit_name(name)),
            id,
            created,
            ports: published(unit),
            volatile: unit.volatile,
            depends_on: unit.service.depends_on.keys().cloned().collect(),
        };
        self.install(unit, &record).await?;
        self.start(&record).await
    }

    async fn stop(&self, unit: &Identity) -> Result<()> {
        let _turn = self.turns.acquire().await;
        let Some(record) = self.records.get(checked_name(&unit.name)?)? else { return Ok(()) };
        self.halt(&record, false).await
    }

    async fn kill(&self, unit: &Identity) -> Result<()> {
        let _turn = self.turns.acquire().await;
        let Some(record) = self.records.get(checked_name(&unit.name)?)? else { return Ok(()) };
        self.halt(&record, true).await
    }

    async fn remove(&self, unit: &Identity) -> Result<()> {
        self.stop(unit).await?;
        let record = self.records.get(&unit.name).ok().flatten().filter(|_| unit.role.is_member());
        let gone = record.and_then(|record| self.stored_program(&record).ok()?);
        self.host.clear(&unit.name)?;
        if self.folder(&unit.name).exists() {
            files::remove(&self.manager.unit_path(&self.records.unit_name(&unit.name)))?;
            files::remove(&self.vault(&unit.name, true))?;
        }
        files::remove(&self.folder(&unit.name))?;
        self.host.withdraw_access(gone, || self.programs());
        Ok(())
    }

    async fn teardown(&self, _volumes: bool) -> Result<()> {
        self.host.tidy();
        files::remove(&self.launcher_copy())?;
        self.keeper.ask(&Request::Quit).await.map(drop)
    }

    async fn logs(&self, instance: &InstanceRef, options: &LogOptions) -> Result<LogStream> {
        let record = self.record(instance)?;
        let ended = self.folder(&instance.unit.name).join(ENDED).metadata().and_then(|found| found.modified());
        if !options.follow && ended.is_ok_and(|ended| ended.elapsed().unwrap_or_default().as_secs() < 10) {
            journal::catch_up(&self.manager).await?;
        }
        journal::read(&self.manager, &record, options)
    }

    async fn exec(&self, instance: &InstanceRef, command: &Command, io: Io) -> Result<i32> {
        let record = self.record(instance)?;
        let program = self.stored_program(&record)?;
        let damaged =
            || Error::state(format!("the record of {} is damaged", instance.unit.service)).with_hint("restart it");
        let program = self.host.command(program.ok_or_else(damaged)?, command)?;
        attach::exec(&self.keeper, program, None, command.timeout, io).await
    }

    async fn run(&self, unit: &UnitSpec, io: Io) -> Result<i32> {
        let mut program = self.host.furnish(unit).map_err(Error::without_process)?;
        program.env.insert(ONE_OFF.to_owned(), unit.identity.name.clone());
        let status = attach::exec(&self.keeper, program, None, None, io).await;
        self.host.clear(&unit.identity.name).and(status)
    }

    async fn usage(&self, instance: &InstanceRef) -> Result<octo_core::operator::Usage> {
        crate::usage::measure(signal::main_process(&self.observe().await?, instance), instance).await
    }

    async fn signal(&self, instance: &InstanceRef, number: i32) -> Result<()> {
        let pid = match instance.unit.role.is_member() {
            true => signal::main_process(&self.observe().await?, instance),
            false => crate::sys::process::leader_with(ONE_OFF, &instance.unit.name),
        };
        signal::send(pid, instance, number)
    }

    async fn watch(&self) -> Result<BoxStream<'static, ()>> {
        signals::watch(&self.manager, self.records.clone()).await
    }

    fn render(&self, units: &[UnitSpec]) -> Result<Vec<Value>> {
        let describe = |unit: &UnitSpec| {
            if let Some(borrowed) = &unit.service.octocompose.systemd.unit {
                return Ok(json!({"existing_unit": borrowed}));
            }
            let program = self.host.program(unit)?;
            let path = self.manager.unit_path(&self.records.unit_name(&unit.identity.name));
            Ok(json!({"path": path, "content": self.files(unit, &program, &[], &[])?.unit, "environment": program.env}))
        };
        units.iter().map(describe).collect()
    }
}
