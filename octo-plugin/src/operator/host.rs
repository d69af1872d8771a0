//! What the engine does for an operator of this host's processes that asks for it: units' files, and their logs.

use std::path::Path;

use octo_core::operator::{Context, Identity, Layout, OutputFile, UnitFiles, UnitSpec};
use octo_core::{Error, Result};

use super::wire::Opened;

/// What stands for a unit's name in [`Opened::output`].
const UNIT: &str = "{unit}";

pub(super) struct Host {
    files: Option<UnitFiles>,
    output: Option<String>,
}

impl Host {
    /// `None` if the operator asks for nothing.
    pub fn new(context: &Context, opened: &Opened) -> Result<Option<Self>> {
        if opened.output.as_ref().is_some_and(|path| !Path::new(path).is_absolute() || !path.contains(UNIT)) {
            return Err(Error::failed(format!("`output` must be an absolute path with `{UNIT}` in it")));
        }
        let files = match &opened.layout {
            _ if !opened.write_files => None,
            None => Some(UnitFiles::new(context)),
            Some(Layout::Host { files, .. }) => Some(UnitFiles::at(files)),
            Some(_) => return Err(Error::failed("`write_files` needs a host layout")),
        };
        Ok((files.is_some() || opened.output.is_some()).then(|| Self { files, output: opened.output.clone() }))
    }

    pub fn output(&self, unit: &Identity) -> Option<OutputFile> {
        Some(OutputFile::new(self.output.as_ref()?.replace(UNIT, &unit.name)))
    }

    /// Makes what the unit must find when it starts.
    pub async fn prepare(&self, unit: &UnitSpec) -> Result<()> {
        self.files.as_ref().map_or(Ok(()), |files| files.write(unit))?;
        match self.output(&unit.identity) {
            Some(output) => output.prepare().await,
            None => Ok(()),
        }
    }

    /// Undoes [`Host::prepare`], for a unit that has stopped.
    pub fn clear(&self, unit: &Identity) -> Result<()> {
        self.files.as_ref().map_or(Ok(()), |files| files.remove(&unit.name))?;
        self.output(unit).map_or(Ok(()), |output| output.remove())
    }
}
