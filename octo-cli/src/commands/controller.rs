//! `controller run` and `controller manifests`.

use clap::{Args, Subcommand};
use octo_core::Result;
use octo_core::config::to_yaml;
use octo_op_k8s::controller::Controller;

use super::Session;
use crate::console::Console;

#[derive(Subcommand)]
pub enum Command {
    /// Keep the cluster's Stack resources running, until interrupted
    Run(Installation),
    /// Print what installs the controller: its definitions, RBAC and Deployment
    Manifests {
        /// The controller's image, which must have octoctl on its PATH
        #[arg(long, default_value = concat!("octoctl:", env!("CARGO_PKG_VERSION")))]
        image: String,
        #[command(flatten)]
        installation: Installation,
    },
}

#[derive(Args)]
pub struct Installation {
    /// The controller's own namespace, for its pods and the leader's Lease
    #[arg(long, default_value = "octocompose-system")]
    namespace: String,
    /// Serve only this namespace; repeatable [default: all]
    #[arg(long, value_name = "NAMESPACE")]
    watch: Vec<String>,
    /// Serve only the Stacks and StackActions with these labels, such as team=shop
    #[arg(long, value_name = "LABELS")]
    selector: Option<String>,
    /// Let Stacks use this service account; repeatable
    #[arg(long, value_name = "NAMESPACE/NAME")]
    allow_service_account: Vec<String>,
}

impl Installation {
    fn controller(&self) -> Controller {
        let mut controller = Controller::new(&self.namespace);
        controller.watched.clone_from(&self.watch);
        controller.selector = self.selector.clone().unwrap_or_default();
        controller.service_accounts.clone_from(&self.allow_service_account);
        controller
    }
}

pub(super) fn manifests(image: &str, installation: &Installation, console: &Console) -> Result<()> {
    let objects = installation.controller().manifests(image)?;
    objects.iter().try_for_each(|object| console.document(&format!("---\n{}", to_yaml(object))))
}

impl Session {
    pub(super) async fn controller(&self, command: Command) -> Result<()> {
        match command {
            Command::Manifests { image, installation } => manifests(&image, &installation, &self.console),
            Command::Run(installation) => {
                self.console.plain();
                let (controller, reporter) = (installation.controller(), self.console.reporter());
                controller.run(self.engine.environment(), &reporter, &self.cancel()?).await
            }
        }
    }
}
