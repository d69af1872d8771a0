use std::path::PathBuf;
use std::sync::Arc;

use octo_core::operator::{Context, Destination, Operator, OperatorFactory};
use octo_core::ssh::Address;
use octo_core::{Error, Result, async_trait};
use serde::Deserialize;

use crate::Launcher;
use crate::builtin::Builtin;
use crate::host::Host;
use crate::keeper::Client;
use crate::systemd::Systemd;

/// Makes the operator `baremetal`. Its keys of `octoctl` are `host`, `supervisor` and `volume_path`.
#[derive(Clone, Debug)]
pub struct BareMetal {
    launcher: Launcher,
}

impl BareMetal {
    /// A factory whose operators start their supervisor through `launcher`.
    pub fn new(launcher: Launcher) -> Self {
        Self { launcher }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    host: Option<String>,
    supervisor: Supervisor,
    volume_path: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Supervisor {
    #[default]
    Builtin,
    Systemd,
}

impl Supervisor {
    /// As `octoctl.supervisor` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Builtin => "builtin",
            Self::Systemd => "systemd",
        }
    }

    /// The folder of its records, within the operator's.
    pub fn folder(self) -> &'static str {
        match self {
            Self::Builtin => "keeper",
            Self::Systemd => "systemd",
        }
    }

    pub fn destination(self) -> Destination {
        match self {
            Self::Builtin => Destination::new("local", ""),
            Self::Systemd => Destination::new("systemd", "systemd"),
        }
    }
}

#[async_trait]
impl OperatorFactory for BareMetal {
    fn name(&self) -> &str {
        "baremetal"
    }

    fn keys(&self) -> Option<&[&str]> {
        Some(&["supervisor", "volume_path", "host"])
    }

    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>> {
        let settings: Settings = context.settings()?;
        // Ignoring it would start on this machine what was meant for another.
        if let Some(host) = settings.host.filter(|host| !host.is_empty() && !host.starts_with("unix:")) {
            let bad = Error::config("baremetal reaches another machine only through ssh").about_key("host");
            let bad = bad.with_hint("write ssh://[USER@]HOST[:PORT]; to run it here, add `--set octoctl.host=`");
            return Err(Address::parse(&host).map_or(bad, |server| Error::elsewhere(&server)));
        }
        let host = Host::new(context, settings.volume_path.as_deref(), settings.supervisor);
        let keeper = Client::new(self.launcher.clone(), &context.state_dir);
        let systemd = Systemd::new(context, host.clone(), keeper.clone(), self.launcher.clone());
        Ok(match settings.supervisor {
            Supervisor::Builtin => Arc::new(Builtin::new(host, keeper, systemd)),
            Supervisor::Systemd => Arc::new(systemd),
        })
    }
}
