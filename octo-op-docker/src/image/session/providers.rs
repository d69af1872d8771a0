//! The session's small services.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bollard_buildkit_proto::health::{self, health_check_response::ServingStatus, health_server::Health};
use bollard_buildkit_proto::moby::buildkit::secrets::v1::{GetSecretRequest, GetSecretResponse, secrets_server};
use bollard_buildkit_proto::moby::filesync::v1::{self as auth, auth_server::Auth};
use bollard_buildkit_proto::moby::sshforward::v1::{
    BytesMessage, CheckAgentRequest, CheckAgentResponse, ssh_server::Ssh,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use octo_core::event::Reporter;
use octo_core::model::Map;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio_util::io::ReaderStream;
use tonic::{Request, Response, Status, Streaming};

use crate::cli_config::{CliConfig, registry_of};

pub(super) type Answer<T> = Result<Response<T>, Status>;

pub(super) fn not_offered<T>() -> Answer<T> {
    Err(Status::unimplemented("this session doesn't offer that"))
}

/// The engine ends a session that doesn't answer its checks.
pub(super) struct Alive;

#[async_trait]
impl Health for Alive {
    type WatchStream = BoxStream<'static, Result<health::HealthCheckResponse, Status>>;

    async fn check(&self, _: Request<health::HealthCheckRequest>) -> Answer<health::HealthCheckResponse> {
        Ok(Response::new(health::HealthCheckResponse { status: ServingStatus::Serving.into() }))
    }

    async fn list(&self, _: Request<health::HealthListRequest>) -> Answer<health::HealthListResponse> {
        not_offered()
    }

    async fn watch(&self, _: Request<health::HealthCheckRequest>) -> Answer<Self::WatchStream> {
        not_offered()
    }
}

/// Gives the login of each registry that the build asks for. The engine fetches tokens with it itself.
pub(super) struct Logins {
    pub config: Arc<CliConfig>,
    pub reporter: Reporter,
}

#[async_trait]
impl Auth for Logins {
    async fn credentials(&self, request: Request<auth::CredentialsRequest>) -> Answer<auth::CredentialsResponse> {
        let login = self.config.login_if_possible(registry_of(&request.get_ref().host), &self.reporter).await;
        let login = login.unwrap_or_default();
        Ok(Response::new(match login.identitytoken {
            Some(secret) => auth::CredentialsResponse { username: String::new(), secret },
            None => auth::CredentialsResponse {
                username: login.username.unwrap_or_default(),
                secret: login.password.unwrap_or_default(),
            },
        }))
    }

    async fn fetch_token(&self, _: Request<auth::FetchTokenRequest>) -> Answer<auth::FetchTokenResponse> {
        not_offered()
    }

    async fn get_token_authority(
        &self,
        _: Request<auth::GetTokenAuthorityRequest>,
    ) -> Answer<auth::GetTokenAuthorityResponse> {
        not_offered()
    }

    async fn verify_token_authority(
        &self,
        _: Request<auth::VerifyTokenAuthorityRequest>,
    ) -> Answer<auth::VerifyTokenAuthorityResponse> {
        not_offered()
    }
}

/// By id: the file that holds a secret.
pub(super) struct Secrets(pub Map<PathBuf>);

#[async_trait]
impl secrets_server::Secrets for Secrets {
    async fn get_secret(&self, request: Request<GetSecretRequest>) -> Answer<GetSecretResponse> {
        let id = &request.get_ref().id;
        let file = self.0.get(id).ok_or_else(|| Status::not_found(format!("`build.secrets` has no `{id}`")))?;
        Ok(Response::new(GetSecretResponse { data: tokio::fs::read(file).await? }))
    }
}

/// The socket of the user's ssh agent, if the build may use it.
pub(super) struct Agent(pub Option<PathBuf>);

impl Agent {
    fn socket(&self, id: &str) -> Result<&PathBuf, Status> {
        let socket = self.0.as_ref().filter(|_| ["", "default"].contains(&id));
        socket.ok_or_else(|| Status::not_found(format!("`build.ssh` has no `{id}`")))
    }
}

#[async_trait]
impl Ssh for Agent {
    type ForwardAgentStream = BoxStream<'static, Result<BytesMessage, Status>>;

    async fn check_agent(&self, request: Request<CheckAgentRequest>) -> Answer<CheckAgentResponse> {
        self.socket(&request.get_ref().id).map(|_| Response::new(CheckAgentResponse {}))
    }

    async fn forward_agent(&self, request: Request<Streaming<BytesMessage>>) -> Answer<Self::ForwardAgentStream> {
        let id = request.metadata().get("buildkit.ssh.id").and_then(|id| id.to_str().ok());
        let (from_agent, mut to_agent) = UnixStream::connect(self.socket(id.unwrap_or_default())?).await?.into_split();
        let mut questions = request.into_inner();
        tokio::spawn(async move {
            while let Ok(Some(question)) = questions.message().await
                && to_agent.write_all(&question.data).await.is_ok()
            {}
        });
        let answers = ReaderStream::new(from_agent).map_ok(|bytes| BytesMessage { data: bytes.into() });
        Ok(Response::new(answers.map_err(Status::from).boxed()))
    }
}
