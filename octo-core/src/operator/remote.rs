//! What an operator offers whose backend may be on another machine than its caller.

use std::path::PathBuf;

use async_trait::async_trait;

use crate::Result;
use crate::code::Parcel;
use crate::model::record;

/// The argument with which `octoctl` is an agent at a backend. It ends by [dismissing](Agents::dismiss) itself.
pub const AGENT_COMMAND: &str = "stationed-agent";
/// The argument with which `octoctl`, run beside that agent, reads a line of request and prints a line of answer.
pub const VISIT_COMMAND: &str = "visit-agent";
/// The variable in which both find the agent's assignment.
pub const AGENT_VARIABLE: &str = "OCTO_AGENT";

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
    /// Sees to it that the backend has the parcel, for as long as a [kept](super::Retained::parcels) revision does.
    async fn receive(&self, parcel: &Parcel) -> Result<()>;

    /// The paths of the backend's host that the project's instances bind, whoever has made those.
    async fn bound(&self) -> Result<Vec<Bound>>;

    /// Whether that path is a file.
    async fn is_file(&self, bound: &Bound) -> Result<bool>;
}

record! {
    /// A path of the backend's host, in an instance.
    pub struct Bound {
        service: String,
        /// The instance's id.
        instance: String,
        source: PathBuf,
        target: String,
    }
}
