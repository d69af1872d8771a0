//! The contract between the engine and a backend.
//!
//! An operator runs units and reports on them. Order, health verdicts, rollouts, rollback, tools, secrets and
//! history are the engine's. Six methods of [`Operator`] are required, and the rest add abilities.

mod capabilities;
mod containers;
mod detach;
pub mod front;
mod host;
mod images;
mod io;
mod layout;
#[doc(hidden)]
pub mod log;
mod objects;
mod observed;
mod origin;
pub(crate) mod paths;
mod prepare;
mod remote;
mod route;
mod settings;
mod spec;
pub(crate) mod target;
mod unreachable;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use capabilities::*;
pub use containers::*;
pub use host::*;
pub use images::*;
pub use io::*;
pub use layout::*;
pub use objects::*;
pub use observed::*;
pub use origin::*;
pub use paths::PathKind;
pub use prepare::*;
pub use remote::*;
pub use route::*;
pub use spec::*;

use crate::event::Reporter;
use crate::model::{Map, Stack, Volume};
use crate::store::Store;
use crate::{Environment, Error, Result};

/// One project's units at one destination.
///
/// Creating an operator, and its methods that aren't `async`, never contact the backend. Every `async` method may
/// be cancelled at any await, and the process may be killed: calling it again must then finish the work.
/// A backend that can't be reached is an [`Unavailable`](crate::ErrorKind::Unavailable) error, never an empty
/// answer. Other projects' resources are never touched.
#[async_trait]
pub trait Operator: Send + Sync {
    /// What this operator can do.
    fn capabilities(&self) -> Capabilities;

    /// Every unit of the project that exists, running or not, whichever process applied it.
    ///
    /// It writes nothing, and reflects every call on this operator that has returned.
    async fn observe(&self) -> Result<Vec<Unit>>;

    /// Makes the unit exist and run, without waiting for health.
    ///
    /// The call that creates the unit stores its [`Identity`] with it. A unit of this name that runs is left
    /// alone; one that was stopped or has ended is started again. A [workload](Granularity::Workload) is updated
    /// in place.
    async fn apply(&self, unit: &UnitSpec) -> Result<()>;

    /// Ends the unit's processes, giving them their grace period, and returns when none is left.
    ///
    /// The unit stays, and is observed as [`State::Stopped`] unless it had already ended. A missing unit is no
    /// error.
    async fn stop(&self, unit: &Identity) -> Result<()>;

    /// Stops the unit and removes it with its [files](UnitSpec::files), keeping its volumes. A missing unit is no error.
    async fn remove(&self, unit: &Identity) -> Result<()>;

    /// The output of one instance, oldest line first, with times that never go back.
    ///
    /// With [`LogOptions::follow`] the stream goes on at least until the instance's process ends; the engine
    /// asks again if it comes back.
    async fn logs(&self, instance: &InstanceRef, options: &LogOptions) -> Result<LogStream>;

    /// As [`Operator::observe`], for the units of `services` alone. `None` means that this would cost no less.
    ///
    /// With it, the cost of each step of a change doesn't grow with the stack.
    async fn observe_services(&self, _services: &[String]) -> Result<Option<Vec<Unit>>> {
        Ok(None)
    }

    /// The engine, cluster or other place that this operator acts on.
    fn destination(&self) -> Destination {
        Destination::new("local", "")
    }

    /// The hosts, ports and paths that templates see. `None` is a [`Layout::host`] under the deployment's folder.
    fn layout(&self) -> Option<Layout> {
        None
    }

    /// What this operator can't run or will ignore in `services`, beyond [`Capabilities::limits`].
    fn check(&self, _stack: &Stack, _services: &[&str]) -> Vec<Finding> {
        vec![]
    }

    /// Looks up or fetches what a service needs, such as its image, touching no unit.
    async fn prepare(&self, _request: &Prepare, _reporter: &Reporter) -> Result<Prepared> {
        Ok(Prepared::default())
    }

    /// The services of `stack` whose images `service` is built on, or runs. The engine prepares those first.
    async fn build_bases(&self, _stack: &Stack, _service: &str) -> Result<Vec<String>> {
        Ok(vec![])
    }

    /// Shields what the history's revisions run from against the backend's own clean-ups, and removes what was made
    /// or kept for the project that none of them needs.
    async fn retain(&self, _kept: &[Retained]) -> Result<()> {
        Ok(())
    }

    /// Sets up what the stack's units share, such as a namespace, before a change. It may also refuse the change.
    async fn begin(&self, _units: &[UnitSpec]) -> Result<()> {
        Ok(())
    }

    /// As [`Operator::stop`], with no grace period.
    async fn kill(&self, unit: &Identity) -> Result<()> {
        self.stop(unit).await
    }

    /// As [`Operator::stop`], with another grace period than the unit's own. The default can only shorten that.
    async fn stop_within(&self, unit: &Identity, grace: Duration) -> Result<()> {
        match tokio::time::timeout(grace, self.stop(unit)).await {
            Ok(stopped) => stopped,
            Err(_) => self.kill(unit).await,
        }
    }

    /// Makes the unit exist without starting it. It is observed as [`State::Pending`] until it is applied. Needs
    /// [`Capabilities::create`].
    async fn create(&self, _unit: &UnitSpec) -> Result<()> {
        Err(Error::unsupported("this operator can't create a unit without starting it"))
    }

    /// Whether a [foreign](Unit::foreign) unit already is what applying `unit` would make. It writes nothing.
    async fn is_equivalent(&self, _foreign: &Identity, _unit: &UnitSpec) -> Result<bool> {
        Ok(false)
    }

    /// Has a foreign unit that [is equivalent](Operator::is_equivalent) observed as `unit` from now on, untouched.
    async fn adopt(&self, foreign: &Identity, _unit: &UnitSpec) -> Result<()> {
        Err(Error::unsupported(format!("this operator can't adopt {}", foreign.name)))
    }

    /// Starts a stopped [foreign](Unit::foreign) unit again, as it is.
    async fn resume(&self, unit: &Identity) -> Result<()> {
        Err(Error::unsupported(format!("this operator can't resume {}", unit.name)))
    }

    /// The keys of the project's named volumes that exist. The engine knows those of a [`Layout::Host`] itself.
    async fn volumes(&self) -> Result<Vec<String>> {
        Ok(vec![])
    }

    /// Whether the named volume `key` surely doesn't exist, whoever may have made it. A [`Layout::Host`] isn't asked.
    async fn lacks_volume(&self, _key: &str, _volume: &Volume) -> Result<bool> {
        Ok(false)
    }

    /// What the backend calls the volume `key`. Two declarations mean one volume if this is the same for both.
    /// A [`Layout::Host`] knows a volume by its key, and isn't asked.
    fn volume_name(&self, _key: &str, volume: &Volume) -> String {
        volume.name.clone()
    }

    /// Deletes the project's named volume `key`, each replica's too. No unit uses it.
    /// The engine deletes the folders of a [`Layout::Host`] itself, unless this says that the volume stays.
    async fn remove_volume(&self, key: &str, _volume: &Volume) -> Result<Removal> {
        Err(Error::unsupported(format!("this operator can't delete the volume `{key}` alone")))
    }

    /// The project's anonymous volumes that outlive the units which had them.
    async fn anonymous_volumes(&self) -> Result<Vec<AnonymousVolume>> {
        Ok(vec![])
    }

    /// Deletes one of [`Operator::anonymous_volumes`], unless something uses it, and tells whether it did.
    async fn remove_anonymous_volume(&self, _name: &str) -> Result<bool> {
        Ok(false)
    }

    /// Leaves one of [`Operator::anonymous_volumes`] to the user: no later unit gets it, and none counts as its owner.
    async fn abandon_anonymous_volume(&self, _name: &str) -> Result<()> {
        Ok(())
    }

    /// What runs for this project, and on its volumes, without being one of the units that `observe` gives. The
    /// engine starts nothing beside it, and deletes no volume under it.
    async fn strays(&self) -> Result<Vec<Stray>> {
        Ok(vec![])
    }

    /// On a host layout: the processes of the instance whose main process is `pid`. The engine itself finds those
    /// that descend from that one or share its session.
    fn processes(&self, _pid: u32) -> Vec<u32> {
        vec![]
    }

    /// Removes what is left once every unit is gone. With `volumes` every volume of the project is to go, so an
    /// operator without [`Operator::remove_volume`] deletes them now. External data is never removed.
    async fn teardown(&self, _volumes: bool) -> Result<()> {
        Ok(())
    }

    /// Removes the last traces of a copy whose units and volumes are gone: its store, and the `images` built for it.
    async fn erase(&self, _images: &[String]) -> Result<()> {
        Ok(())
    }

    /// Runs a command in a running instance and gives its exit status. Needs [`Capabilities::exec`].
    ///
    /// With [`Command::timeout`] the command is killed at that time, and the result is an error.
    async fn exec(&self, _instance: &InstanceRef, _command: &Command, _io: Io) -> Result<i32> {
        Err(Error::unsupported("this operator can't run commands in an instance"))
    }

    /// Runs a one-off unit to its end with `io` attached, and gives its exit status. The engine removes the unit.
    ///
    /// If it can't be started, the error [says so](Error::without_process), and no migration counts as begun.
    /// The default applies it and copies its logs, so it has no input or terminal.
    async fn run(&self, unit: &UnitSpec, io: Io) -> Result<i32> {
        run_through_logs(self, unit, io).await
    }

    /// Sends the signal of this number to the main process of a running instance.
    async fn signal(&self, _instance: &InstanceRef, _signal: i32) -> Result<()> {
        Err(Error::unsupported("this operator can't send signals"))
    }

    /// Freezes all processes of a running instance, or lets them go on.
    async fn set_paused(&self, _instance: &InstanceRef, _is_paused: bool) -> Result<()> {
        Err(Error::unsupported("this operator can't pause an instance"))
    }

    /// What [`Operator::attach`] would find.
    async fn streams(&self, _instance: &InstanceRef) -> Result<Streams> {
        Err(Error::unsupported("this operator can't attach to an instance"))
    }

    /// Joins `io` to the main process of a running instance. It gives that one's exit status, or `None` if it runs on
    /// because `detach_keys`, such as `ctrl-p,ctrl-q`, were typed or the input has ended.
    async fn attach(&self, _instance: &InstanceRef, _io: Io, _detach_keys: Option<&str>) -> Result<Option<i32>> {
        Err(Error::unsupported("this operator can't attach to an instance"))
    }

    /// What a running instance uses now: at least CPU time and memory. It may take a second or two to measure.
    async fn usage(&self, _instance: &InstanceRef) -> Result<Usage> {
        Err(Error::unsupported("this operator can't tell what an instance uses"))
    }

    /// What is at `path` of an instance. This and the next two by default [exec](Operator::exec) `sh` and `tar`.
    async fn stat(&self, instance: &InstanceRef, path: &Path) -> Result<Option<PathKind>> {
        paths::stat(self, instance, path).await
    }

    /// Writes a tar archive of what is at `path`, whose entries begin with that path's last name.
    async fn download(&self, instance: &InstanceRef, path: &Path, to: Writer) -> Result<()> {
        paths::download(self, instance, path, to).await
    }

    /// Unpacks a tar archive in the folder `dir`. With `as_user` its files become those of the instance's user.
    async fn upload(&self, instance: &InstanceRef, dir: &Path, from: Reader, _as_user: bool) -> Result<()> {
        paths::upload(self, instance, dir, from).await
    }

    /// How this host reaches a TCP container port of an instance, for built-in checks, the front and `forward`.
    ///
    /// The default is the port it listens on, on loopback.
    async fn reach(&self, instance: &InstanceRef, port: u16) -> Result<Route> {
        Ok(Route::direct("127.0.0.1", instance.unit.listen.get(&port).copied().unwrap_or(port)))
    }

    /// What `apply` would create for these units, as documents to print. It never contacts the backend.
    fn render(&self, units: &[UnitSpec]) -> Result<Vec<serde_json::Value>> {
        let describe = |unit: &UnitSpec| {
            let files: Vec<_> = unit.files.iter().map(|file| &file.path).collect();
            serde_json::json!({"name": unit.identity.name, "service": unit.service, "files": files})
        };
        Ok(units.iter().map(describe).collect())
    }

    /// The objects that [`Operator::render`] refers to and leaves out, because they would hold the secrets of
    /// [masked](UnitSpec::masked) units. Each is named for a person.
    fn withheld(&self, _units: &[UnitSpec]) -> Result<Vec<String>> {
        Ok(vec![])
    }

    /// An item whenever `observe` may give something new. Needs [`Capabilities::watch`]; without it the engine polls.
    ///
    /// Nothing that happens after this returns is missed. The stream ends if the backend is lost.
    async fn watch(&self) -> Result<BoxStream<'static, ()>> {
        Err(Error::unsupported("this operator can't be watched"))
    }

    /// What runs fronts at the backend. With `None`, [`Capabilities::front`] tells whether one on this host can serve.
    fn fronts(&self) -> Option<Arc<dyn front::Fronts>> {
        None
    }

    /// The backend's own view of the project, if it is a container engine.
    fn containers(&self) -> Option<Arc<dyn Containers>> {
        None
    }

    /// What runs the agent at the backend, if that is on another machine.
    fn agents(&self) -> Option<Arc<dyn Agents>> {
        None
    }

    /// What takes the project's files to the backend, if that is on another machine.
    fn parcels(&self) -> Option<Arc<dyn Parcels>> {
        None
    }

    /// What keeps the objects that the stack brings beside its services.
    fn objects(&self) -> Option<Arc<dyn Objects>> {
        None
    }

    /// The value of a secret whose source is `kubernetes: place`. Only one with [`Capabilities::registry`] is asked.
    async fn secret(&self, _place: &str) -> Result<Vec<u8>> {
        Err(Error::unsupported("this operator reads no secrets"))
    }

    /// The names of all projects that have units at its destination, if several callers share that.
    async fn projects(&self) -> Result<Vec<String>> {
        Ok(vec![])
    }

    /// Where history, secrets and the lock live, if at the backend. `None` keeps them in the state folder.
    fn store(&self) -> Option<Arc<dyn Store>> {
        None
    }
}

/// Makes the operators of one name.
#[async_trait]
pub trait OperatorFactory: Send + Sync {
    /// The name that `octoctl.operator` selects.
    fn name(&self) -> &str;

    /// Further names for it.
    fn aliases(&self) -> &[&str] {
        &[]
    }

    /// All its keys of `octoctl`, if it tells. It then gets only those, so one file can carry the keys of several
    /// operators, and a misspelt key is found before the operator is opened.
    fn keys(&self) -> Option<&[&str]> {
        None
    }

    /// Its keys of `octoctl` whose values are secret.
    fn secret_keys(&self) -> &[&str] {
        &[]
    }

    /// What it lends to other operators of the project in `context`, which has no keys. It contacts nothing yet.
    fn image_engine(&self, _context: &Context) -> Option<Arc<dyn ImageEngine>> {
        None
    }

    /// Makes an operator, without contacting its backend.
    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>>;
}

/// What an operator is made from.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Context {
    /// The project's name: lower-case letters, digits, `-` and `_`.
    pub project: String,
    /// Set if the project is a copy of another with the same keys, and so must keep out of the places that those name.
    /// An executable operator isn't told.
    pub copy: Option<String>,
    /// The name by which the operator was chosen, perhaps an alias.
    pub operator: String,
    /// The stack's folder. It may no longer exist.
    pub dir: PathBuf,
    /// The stack's files in their order, if it was opened from them and all are plain Compose files.
    pub compose_files: Vec<PathBuf>,
    /// The names of all the stack's services, if it was opened from its files. An executable operator isn't told.
    pub services: Vec<String>,
    /// A private folder for this project and operator. It may not exist yet.
    pub state_dir: PathBuf,
    /// The owner-only folder in which programs and files from `repos` lie, each in `programs/SHA256` or
    /// `files/SHA256`. An executable operator isn't told.
    pub cache_dir: Option<PathBuf>,
    /// The caller's variables.
    pub environment: Environment,
    /// The operator's keys of `octoctl`, without those that belong to another operator.
    pub keys: Map<serde_json::Value>,
    /// For warnings that come up outside [`Operator::prepare`]. Those of an executable operator go nowhere.
    pub reporter: Reporter,
    /// What another of the engine's operators lends for images. An executable operator gets none.
    pub images: Option<Arc<dyn ImageEngine>>,
}

impl Context {
    /// The context of `project`, with no keys and no variables.
    pub fn new(project: impl Into<String>, dir: impl Into<PathBuf>, state_dir: impl Into<PathBuf>) -> Self {
        Self { project: project.into(), dir: dir.into(), state_dir: state_dir.into(), ..Self::default() }
    }

    /// The operator's keys as its own type. Numbers and booleans are read from their text.
    ///
    /// With `#[serde(deny_unknown_fields)]`, a misspelt key is an error that the engine locates in the user's file.
    pub fn settings<T: DeserializeOwned>(&self) -> Result<T> {
        settings::settings_from(&self.keys)
    }
}

/// Where an operator's units run. With the project's name it identifies a deployment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Destination {
    /// Equal exactly when two operators of one name act on the same units. It is stored, so it must not change.
    pub id: String,
    /// The same for a person, such as `https://10.0.0.1:6443, namespace shop`. Empty for this host.
    pub label: String,
}

impl Destination {
    /// A destination from its parts.
    pub fn new(id: impl Into<String>, label: impl Into<String>) -> Self {
        Self { id: id.into(), label: label.into() }
    }
}
