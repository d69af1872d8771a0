//! The deployment's agent as a container beside the engine, so that it outlives its caller and comes back at boot.
//!
//! It has the engine's socket and the host's network, and listens on no port.

use async_trait::async_trait;
use bollard::models::ContainerInspectResponse;
use bollard::query_parameters::UploadToContainerOptions;
use octo_core::operator::{AGENT_COMMAND, AGENT_VARIABLE, Agents, VISIT_COMMAND};
use octo_core::{Error, ErrorKind, Result, text};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::endpoint::DEFAULT_SOCKET;
use crate::front::PROGRAM;
use crate::labels;
use crate::project::Project;
use crate::tarball::add_file;

/// In an agent's container: the folder of the engine that it is meant for.
pub(crate) const ENGINE_VARIABLE: &str = "OCTO_AGENT_ENGINE";
const STATE_DIR: &str = "/state";
/// The image has no certificate authorities, which webhooks need.
const AUTHORITIES: &str = "/authorities.pem";

impl Project {
    fn agent_name(&self) -> String {
        format!("octocompose-agent-{}", self.name)
    }

    async fn agent_container(&self) -> Result<Option<ContainerInspectResponse>> {
        self.inspect(&self.agent_name()).await
    }

    /// The engine's socket, as a path of its own host.
    async fn engine_socket(&self) -> Result<String> {
        if let Some(socket) = self.client.endpoint.named_socket() {
            return Ok(socket.to_owned());
        }
        if self.client.info().await?.is_rootless || self.client.version().await?.podman {
            return Err(Error::unsupported(
                "this stack needs an agent beside the engine, whose socket there isn't known",
            )
            .with_hint("name it in the engine's address, as in ssh://USER@HOST/run/user/1000/docker.sock"));
        }
        Ok(DEFAULT_SOCKET.to_owned())
    }

    async fn create_agent(&self, assignment: &str) -> Result<()> {
        let variables = [
            format!("{AGENT_VARIABLE}={assignment}"),
            format!("{ENGINE_VARIABLE}={}", self.client.info().await?.id),
            format!("OCTO_STATE_DIR={STATE_DIR}"),
            format!("SSL_CERT_FILE={AUTHORITIES}"),
        ];
        let body = json!({
            "Image": self.front_image().await?,
            "Entrypoint": [PROGRAM],
            "Cmd": [AGENT_COMMAND],
            "Env": variables,
            "User": "0:0",
            "Labels": {labels::AGENT: text::sha256(assignment), labels::PROJECT: ""},
            "Healthcheck": {"Test": ["NONE"]},
            "HostConfig": {
                "Binds": [format!("{}:{STATE_DIR}", self.host_path("agent").await?)],
                "Mounts": [{"Type": "bind", "Source": self.engine_socket().await?, "Target": DEFAULT_SOCKET}],
                "NetworkMode": "host",
                "UsernsMode": "host",
                "RestartPolicy": {"Name": "always"},
                "CapDrop": ["ALL"],
                "SecurityOpt": ["label=disable", "no-new-privileges"],
                "LogConfig": {"Type": "json-file", "Config": {"max-size": "1m", "max-file": "2"}},
            },
        });
        self.create_named(&self.agent_name(), None, &body).await.map(drop)
    }

    /// Has the agent trust the authorities that its caller does.
    async fn send_authorities(&self) -> Result<()> {
        let named = self.config.environment.non_empty("SSL_CERT_FILE").map(Into::into);
        let Some(path) = named.or_else(|| openssl_probe::probe().cert_file) else { return Ok(()) };
        let certificates = octo_core::files::read(&path)?.unwrap_or_default();
        let mut archive = tar::Builder::new(vec![]);
        add_file(&mut archive, AUTHORITIES.trim_start_matches('/'), 0o644, &certificates).map_err(Error::failed)?;
        let archive = bollard::body_full(archive.into_inner().map_err(Error::failed)?.into());
        let options = UploadToContainerOptions { path: "/".into(), ..Default::default() };
        let sent = self.client.api()?.upload_to_container(&self.agent_name(), Some(options), archive).await;
        sent.map_err(self.client.fault("give the agent its certificate authorities"))
    }
}

fn runs(container: &ContainerInspectResponse) -> bool {
    crate::observe::status(container) == bollard::models::ContainerStateStatusEnum::RUNNING
}

#[async_trait]
impl Agents for Project {
    async fn admit(&self) -> Result<()> {
        self.engine_socket().await?;
        self.front_image().await.map(drop)
    }

    async fn ensure(&self, assignment: &str) -> Result<()> {
        let present = self.agent_container().await?;
        let hash = text::sha256(assignment);
        match present.as_ref().filter(|agent| labels::of(agent, labels::AGENT) == Some(&hash)) {
            Some(agent) if runs(agent) => return Ok(()),
            Some(_) => {}
            None => {
                self.dismiss().await?;
                self.create_agent(assignment).await?;
            }
        }
        self.send_authorities().await?;
        self.start(&self.agent_name(), "the agent").await
    }

    async fn is_running(&self) -> Result<bool> {
        Ok(self.agent_container().await?.as_ref().is_some_and(runs))
    }

    async fn visit(&self, request: &str) -> Result<Option<String>> {
        let mut channel = match self.exec_program(&self.agent_name(), "0:0", vec![VISIT_COMMAND.to_owned()]).await {
            Ok(channel) => BufReader::new(channel),
            Err(error) if error.kind() != ErrorKind::Unavailable && !self.is_running().await? => return Ok(None),
            Err(error) => return Err(error),
        };
        let mut answer = String::new();
        let exchange = async {
            channel.write_all(format!("{request}\n").as_bytes()).await?;
            channel.flush().await?;
            channel.read_line(&mut answer).await
        };
        match exchange.await {
            Err(cause) if self.is_running().await? => Err(Error::failed(format!("the agent doesn't answer: {cause}"))),
            _ => Ok(Some(answer).filter(|answer| answer.ends_with('\n'))),
        }
    }

    async fn dismiss(&self) -> Result<()> {
        self.delete(&self.agent_name(), false).await
    }

    fn hint(&self) -> String {
        format!("`docker logs {}` on the engine's host shows what it said", self.agent_name())
    }
}
