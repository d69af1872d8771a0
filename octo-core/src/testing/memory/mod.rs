mod operator;
mod process;
mod shell;
mod world;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;
use tokio::sync::watch;

use self::world::World;
use crate::Result;
use crate::model::words;
use crate::operator::{Capabilities, Context, Granularity, Layout, Operator, OperatorFactory, State, Unit, UnitSpec};

words! {
    /// A method of an operator that writes.
    pub enum Verb {
        Apply = "apply",
        Stop = "stop",
        Remove = "remove",
        Prepare = "prepare",
        Begin = "begin",
        Teardown = "teardown",
    }
}

/// A writing call that a [`Memory`] got. It shows as its verb and service, such as `apply web`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// The method.
    pub verb: Verb,
    /// The project of the operator that was called.
    pub project: String,
    /// Empty for a call about the whole stack.
    pub service: String,
    /// The unit's name; empty for a call about no unit.
    pub unit: String,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("{} {}", self.verb, self.service).trim_end())
    }
}

/// How a writing call goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// It does nothing, and gives an error.
    Fail,
    /// It does its work, and gives an error.
    FailAfter,
    /// It does nothing, and never returns. Dropping the caller then stands for a crash.
    Hang,
    /// It does its work, and never returns.
    HangAfter,
}

/// A backend in memory, and the factory of its operators, named `memory`. Clones share the backend.
///
/// A unit's command is read, not run. It is one command, or `sh -c` with commands joined by `;`, `&&` and `||`,
/// with quotes and `$NAME`:
///
/// | command | effect |
/// |---|---|
/// | `echo TEXT`, with `>&2`, `> PATH` or `>> PATH`; `cat`, `touch`, `rm` | on the log, and on files in memory |
/// | `true`, `false`, `test [!] -e PATH`, `test A = B`, `test A != B`, `exit N` | a status |
/// | `sleep SECONDS` | waits by Tokio's clock |
/// | `trap 'COMMANDS' TERM` | runs when the unit is stopped |
/// | any other, or none | a service runs until it is stopped; a job, a one-off or an `exec` passes |
///
/// An image whose name holds `missing` doesn't exist. The methods that name a service act on every project.
#[derive(Clone)]
pub struct Memory {
    name: String,
    capabilities: Capabilities,
    layout: Option<Layout>,
    world: Arc<Mutex<World>>,
    changes: watch::Sender<()>,
}

impl Default for Memory {
    fn default() -> Self {
        Self::new(Granularity::Replica)
    }
}

impl Memory {
    /// An empty backend that restarts, execs and can be watched.
    ///
    /// With replicas it has a host layout. With workloads it has a network layout, images and schedules, runs
    /// health checks itself, and keeps a workload's old instances until the new ones are ready.
    pub fn new(granularity: Granularity) -> Self {
        let cluster = granularity == Granularity::Workload;
        let mut capabilities =
            Capabilities { granularity, restarts: true, exec: true, watch: true, ..Capabilities::default() };
        (capabilities.images, capabilities.health, capabilities.schedules) = (cluster, cluster, cluster);
        // Nothing runs, so a stack that is tested here may ask for any user.
        capabilities.isolates = vec!["user".into()];
        let layout = cluster.then(|| Layout::network("{service}-{replica}", true));
        Self { name: "memory".into(), capabilities, layout, world: Arc::default(), changes: watch::Sender::new(()) }
    }

    /// Gives it another name, for a stack with several operators.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Changes what it declares.
    #[must_use]
    pub fn with_capabilities(mut self, change: impl FnOnce(&mut Capabilities)) -> Self {
        change(&mut self.capabilities);
        self
    }

    /// Changes its layout.
    #[must_use]
    pub fn with_layout(mut self, layout: Layout) -> Self {
        self.layout = Some(layout);
        self
    }

    /// The units of every project, even while the backend is unavailable.
    pub fn units(&self) -> Vec<Unit> {
        self.world().units().map(|unit| unit.observe(self.capabilities.granularity)).collect()
    }

    /// The spec of each running instance of a service.
    pub fn running(&self, service: &str) -> Vec<UnitSpec> {
        let mut world = self.world();
        let processes =
            world.units().filter(|unit| unit.spec.identity.service == service).flat_map(|unit| &unit.processes);
        processes
            .filter(|process| process.instance.state == State::Running)
            .map(|process| (*process.spec).clone())
            .collect()
    }

    /// The content of a file that a unit wrote: by its path on a host layout, else by its path inside a volume.
    pub fn file(&self, path: &str) -> Option<String> {
        let world = self.world();
        let mut files = world.projects.values().flat_map(|project| &project.disk.files);
        files.find(|((_, name), _)| name == path).map(|(_, content)| content.clone())
    }

    /// The writing calls since this or [`Memory::take_changes`] was last called.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.world().calls)
    }

    /// As [`Memory::take_calls`], but only those on units, and as text such as `apply web`.
    pub fn take_changes(&self) -> Vec<String> {
        self.take_calls().iter().filter(|call| !call.unit.is_empty()).map(Call::to_string).collect()
    }

    /// Ends a service's running instances with `status`. Their restart policy applies.
    pub fn crash(&self, service: &str, status: i32) {
        self.change(|world| {
            let processes =
                world.units().filter(|unit| unit.spec.identity.service == service).flat_map(|unit| &mut unit.processes);
            processes
                .filter(|process| process.instance.state == State::Running)
                .for_each(|process| process.exit(status));
        });
    }

    /// Removes the unit of this name, or all units of the service of this name, as another tool would.
    pub fn remove(&self, name: &str) {
        self.change(|world| {
            for project in world.projects.values_mut() {
                project.units.retain(|key, unit| key != name && unit.spec.identity.service != name);
            }
        });
    }

    /// Reports a service's units as changed by someone else, until they are applied again.
    pub fn drift(&self, service: &str, how: &str) {
        self.change(|world| {
            let units = world.units().filter(|unit| unit.spec.identity.service == service);
            units.for_each(|unit| unit.drift = Some(how.to_owned()));
        });
    }

    /// Makes `exec` and health checks give status 1 in the instances of a service whose keys, as JSON, hold `text`:
    /// a version, say, or nothing for all of them.
    pub fn fail_exec(&self, service: &str, text: &str) {
        self.change(|world| world.doomed.push((service.to_owned(), text.to_owned())));
    }

    /// Lets `calls` more writing calls go well, and gives the next one `fault`.
    pub fn fault_after(&self, calls: usize, fault: Fault) {
        self.change(|world| (world.fault, world.fault_reached) = (Some((calls, fault)), false));
    }

    /// Returns once a call has met the fault of [`Memory::fault_after`].
    pub async fn fault_reached(&self) {
        let mut changes = self.changes.subscribe();
        while !self.world().fault_reached {
            self.next_change(&mut changes).await;
        }
    }

    /// Makes every call fail as unavailable and ends the watches, or undoes that. Units go on.
    pub fn set_unavailable(&self, unavailable: bool) {
        self.change(|world| world.unavailable = unavailable);
    }

    /// Undoes [`Memory::fail_exec`], [`Memory::fault_after`] and [`Memory::set_unavailable`].
    pub fn mend(&self) {
        self.change(|world| (world.doomed, world.fault, world.unavailable) = (vec![], None, false));
    }

    /// The backend as it is now.
    fn world(&self) -> MutexGuard<'_, World> {
        let mut world = crate::locked(&self.world);
        if world.advance(&self.capabilities) {
            self.changes.send_replace(());
        }
        world
    }

    fn change<T>(&self, act: impl FnOnce(&mut World) -> T) -> T {
        let result = act(&mut self.world());
        self.changes.send_replace(());
        result
    }

    /// Waits until something has changed or is due.
    async fn next_change(&self, changes: &mut watch::Receiver<()>) {
        let due = self.world().units().flat_map(|unit| &unit.processes).filter_map(|process| process.due).min();
        match due {
            Some(due) => drop(tokio::time::timeout_at(due, changes.changed()).await),
            None => drop(changes.changed().await),
        }
    }
}

#[async_trait]
impl OperatorFactory for Memory {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>> {
        Ok(Arc::new(operator::InMemory { backend: self.clone(), project: context.project.clone() }))
    }
}
