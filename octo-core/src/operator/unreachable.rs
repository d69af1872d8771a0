//! Stands for an operator that can't be opened.

use super::{Capabilities, Destination, Identity, InstanceRef, LogOptions, LogStream, Operator, Unit, UnitSpec};
use crate::{Error, Result, async_trait};

pub(super) struct Unreachable {
    pub destination: String,
    pub error: Error,
}

#[async_trait]
impl Operator for Unreachable {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn destination(&self) -> Destination {
        Destination::new(&self.destination, "")
    }

    async fn observe(&self) -> Result<Vec<Unit>> {
        Err(self.error.clone())
    }

    async fn volumes(&self) -> Result<Vec<String>> {
        Err(self.error.clone())
    }

    async fn apply(&self, _: &UnitSpec) -> Result<()> {
        Err(self.error.clone())
    }

    async fn stop(&self, _: &Identity) -> Result<()> {
        Err(self.error.clone())
    }

    async fn remove(&self, _: &Identity) -> Result<()> {
        Err(self.error.clone())
    }

    async fn logs(&self, _: &InstanceRef, _: &LogOptions) -> Result<LogStream> {
        Err(self.error.clone())
    }
}
