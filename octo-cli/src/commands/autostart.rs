//! `autostart`, and the commands that its unit runs.

use std::path::Path;

use octo_core::engine::StopOptions;
use octo_core::{Deployment, Error, ErrorKind, Result};

use super::Session;
use crate::args::{Autostart, Json};

impl Session {
    #[cfg(feature = "baremetal")]
    pub(super) async fn autostart(&self, command: Autostart) -> Result<()> {
        let (deployment, environment) = (self.attach(&[]).await?, self.engine.environment());
        if deployment.is_remote() {
            return self.autostart_there(&deployment, command).await;
        }
        // The hash tells apart one project's destinations and state folders.
        let hash = octo_core::text::sha256(deployment.dir().as_os_str().as_encoded_bytes());
        let unit = octo_op_baremetal::Autostart::new(format!("{}-{}", deployment.project(), &hash[..8]), environment);
        if !matches!(command, Autostart::Status(_)) {
            deployment.check_origin().await?;
        }
        match command {
            Autostart::Enable => self.enable(&deployment, &unit).await?,
            Autostart::Disable => {
                unit.disable().await?;
                return self.summary(&format!("{} won't start at boot.", deployment.project()));
            }
            Autostart::Status(json) if json.on => return self.console.json(&unit.status().await?),
            Autostart::Status(_) => {}
        }
        self.console.document(&unit.status().await?.to_string())
    }

    /// The engine brings the agent back at boot, and that the stack.
    #[cfg(feature = "baremetal")]
    async fn autostart_there(&self, deployment: &Deployment, command: Autostart) -> Result<()> {
        if matches!(command, Autostart::Enable) {
            self.refuse_prompts(deployment).await?;
        }
        if !matches!(command, Autostart::Status(_)) {
            self.interruptible(deployment.set_autostart(matches!(command, Autostart::Enable))).await?;
        }
        let (enabled, status) = futures::try_join!(deployment.autostart(), deployment.status(&[]))?;
        let has_agent = status.agent.is_some_and(|agent| agent.running == Some(true));
        match (command, enabled) {
            (Autostart::Status(json), _) if json.on => self
                .console
                .json(&serde_json::json!({"enabled": enabled, "state": if has_agent { "active" } else { "inactive" }})),
            (_, false) => self.console.line("disabled: at boot only services with a `restart` policy come back"),
            (_, true) if has_agent => {
                self.console.line("enabled: the agent beside the engine starts the stack at boot")
            }
            (_, true) => self
                .console
                .line("enabled, but the agent that would start the stack is not running; run `octoctl start`"),
        }
    }

    #[cfg(feature = "baremetal")]
    async fn refuse_prompts(&self, deployment: &Deployment) -> Result<()> {
        let mut prompted = deployment.prompted().await?;
        if let Ok(project) = self.load(&[]).await {
            prompted.extend(project.stack().octoctl.prompts.iter().map(|prompt| prompt.var.clone()));
        }
        if let Some(variable) = prompted.first() {
            return Err(Error::config(format!("the stack prompts for {variable}, and nobody can answer at boot"))
                .with_hint("replace `octoctl.prompts` with a secret from a file or a store"));
        }
        Ok(())
    }

    #[cfg(feature = "baremetal")]
    async fn enable(&self, deployment: &Deployment, unit: &octo_op_baremetal::Autostart) -> Result<()> {
        use crate::host::{anchored, own_command};

        if deployment.destination().starts_with("kubernetes") {
            return Err(Error::usage("a stack on Kubernetes needs no autostart")
                .with_hint("the cluster brings it back by itself"));
        }
        self.refuse_prompts(deployment).await?;
        let status = deployment.status(&[]).await?;
        if status.revision.is_none() {
            return Err(Error::not_found(format!("{} has no revision to bring back", status.project))
                .with_hint("run `octoctl start` first"));
        }
        let mut after = vec![];
        if status.services.iter().any(|service| service.operator == "docker-compose") {
            after.push("docker.service");
        }
        // Everyone can read a unit, so it gets only what leads to programs and backends.
        let leading = [
            "DOCKER_HOST",
            "DOCKER_CONTEXT",
            "DOCKER_CONFIG",
            "DOCKER_CERT_PATH",
            "DOCKER_TLS_VERIFY",
            "CONTAINER_HOST",
            "KUBECONFIG",
            "XDG_RUNTIME_DIR",
            "XDG_CONFIG_HOME",
        ];
        let all = self.engine.environment();
        let environment = all.basic().iter().chain(all.iter().filter(|(name, _)| leading.contains(name))).collect();
        let environment = anchored(environment, self.engine.state_dir())?;
        let (boot, shutdown) = (own_command("boot", deployment)?, own_command("shutdown", deployment)?);
        unit.enable(&boot, &shutdown, &environment, Path::new("/"), &after).await
    }

    #[cfg(not(feature = "baremetal"))]
    pub(super) async fn autostart(&self, _: Autostart) -> Result<()> {
        Err(Error::unsupported("this program was built without systemd support")
            .with_hint("build octoctl with the cargo feature `baremetal` of octo-cli"))
    }

    pub(super) async fn boot(&self, dir: &Path) -> Result<()> {
        let Some(deployment) = self.unless_down(dir).await? else { return Ok(()) };
        let cancel = self.cancel()?;
        let applied = patiently(async || deployment.restore(&cancel).await).await?;
        self.applied(&deployment, &applied, Json { on: false })
    }

    pub(super) async fn shutdown(&self, dir: &Path) -> Result<()> {
        let Some(deployment) = self.unless_down(dir).await? else { return Ok(()) };
        let mut options = StopOptions::default();
        options.transient = true;
        patiently(async || deployment.stop(&options).await).await.map(drop)
    }

    /// The unit outlasts `down`, so that it serves the next `start`.
    async fn unless_down(&self, dir: &Path) -> Result<Option<Deployment>> {
        match self.engine.reopen(dir).await {
            Err(error) if error.kind() == ErrorKind::NotFound => self.summary("The stack is down.").map(|()| None),
            opened => opened.map(Some),
        }
    }
}

/// Waits up to a minute for another command's lock, or for a backend that is still starting.
async fn patiently<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    for _ in 0..60 {
        match attempt().await {
            Err(error) if matches!(error.kind(), ErrorKind::Locked | ErrorKind::Unavailable) => {}
            result => return result,
        }
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
    attempt().await
}
