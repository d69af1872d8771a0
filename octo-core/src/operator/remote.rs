//! What an operator offers whose backend may be on another machine than its caller.

use std::path::{Path, PathBuf};

use async_trait::async_trait;

use crate::code::Parcel;
use crate::model::{Map, Volume, record};
use crate::{Result, Timestamp};

/// The argument with which `octoctl` is an agent at a backend. It ends by [dismissing](Agents::dismiss) itself.
#[doc(hidden)]
pub const AGENT_COMMAND: &str = "stationed-agent";
/// The argument with which `octoctl`, run beside that agent, reads a line of request and prints a line of answer.
#[doc(hidden)]
pub const VISIT_COMMAND: &str = "visit-agent";
/// The variable in which both find the agent's assignment.
#[doc(hidden)]
pub const AGENT_VARIABLE: &str = "OCTO_AGENT";

/// The label of a volume that stands for a bound path, at a backend with a [registry](super::Capabilities::registry).
#[doc(hidden)]
pub const STANDS_FOR_PATH: &str = "octocompose.dev/bound";

/// Runs a deployment's agent at the backend, where it needs no caller.
#[async_trait]
pub trait Agents: Send + Sync {
    /// Before a change that needs the agent: refuses if it can't run there.
    async fn admit(&self) -> Result<()>;

    /// Sees to it that [`AGENT_COMMAND`] runs with this assignment, now and after a boot, with a state folder that lasts.
    async fn ensure(&self, assignment: &str) -> Result<()>;

    /// Whether it runs.
    async fn is_running(&self) -> Result<bool>;

    /// The answer of [`VISIT_COMMAND`]. `None` if no agent runs, or it has ended meanwhile.
    async fn visit(&self, request: &str) -> Result<Option<String>>;

    /// Ends it for good. It is no error if there is none.
    async fn dismiss(&self) -> Result<()>;

    /// Tells a person where its log is.
    fn hint(&self) -> String;
}

/// Takes the project's files to a backend that doesn't have them. A unit names them in
/// [`parcels`](super::UnitSpec::parcels).
#[async_trait]
pub trait Parcels: Send + Sync {
    /// Sees to it that the backend has the parcel, for as long as a [kept](super::Retained::parcels) revision does. One
    /// that a service has written to stays for good.
    async fn receive(&self, parcel: &Parcel) -> Result<()>;

    /// The writable parcels of this name that the backend has.
    async fn versions_of(&self, name: &str) -> Result<Vec<SentFile>>;

    /// Lays the parcel `id` over `volume`, if that exists, as applying a unit with both does.
    async fn lay(&self, volume: &Volume, id: &str) -> Result<()>;

    /// By bound source: the paths that [`Parcels::keep_place`] was given.
    async fn places(&self) -> Result<Map<PathBuf>>;

    /// Records for good that this path of the backend's host stands for the bound source `name`.
    async fn keep_place(&self, name: &str, path: &Path) -> Result<()>;

    /// The paths of the backend's host that the project's instances bind, whoever has made those.
    async fn bound(&self) -> Result<Vec<Bound>>;

    /// What the backend's host has at `path`.
    async fn look_at(&self, path: &Path) -> Result<Option<HostPath>>;
}

record! {
    /// A path of the backend's host, in an instance.
    pub struct Bound {
        service: String,
        source: PathBuf,
        target: String,
    }

    /// A file or folder of the backend's host.
    pub struct HostPath {
        is_file: bool,
        is_empty: bool,
        /// An instance of another project binds it.
        is_anothers: bool,
    }

    /// A version of a file that services may write to.
    pub struct SentFile {
        /// Its parcel's.
        id: String,
        /// It was sent as [`Access::Own`](crate::code::Access::Own).
        is_own: bool,
        /// When a service last wrote to it, if one has.
        written: Option<Timestamp>,
    }
}

impl SentFile {
    /// The one of a file's `versions` that has become a service's data.
    pub fn with_data(versions: &[Self]) -> Option<&Self> {
        versions.iter().filter(|it| it.is_own && it.written.is_some()).max_by_key(|version| version.written)
    }
}
