//! BuildKit's session: a connection on which the engine calls us, for a build's files, logins, secrets and ssh agent.

mod files;
mod providers;
mod selection;

use std::sync::Arc;

use bollard_buildkit_proto::moby::buildkit::secrets::v1::secrets_server::SecretsServer;
use bollard_buildkit_proto::moby::filesync::v1::auth_server::AuthServer;
use bollard_buildkit_proto::moby::filesync::v1::file_sync_server::FileSyncServer;
use bollard_buildkit_proto::moby::sshforward::v1::ssh_server::SshServer;
use futures::FutureExt;
use hyper_util::rt::TokioExecutor;
use hyper_util::service::TowerToHyperService;
use octo_core::{Error, Result, text};
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;

use self::files::Files;
use self::providers::{Agent, Alive, Logins, Secrets};
use super::build::Job;
use crate::project::Project;

/// The engine calls only what is announced.
const METHODS: [&str; 6] = [
    "/grpc.health.v1.Health/Check",
    "/moby.filesync.v1.FileSync/DiffCopy",
    "/moby.filesync.v1.Auth/Credentials",
    "/moby.buildkit.secrets.v1.Secrets/GetSecret",
    "/moby.sshforward.v1.SSH/CheckAgent",
    "/moby.sshforward.v1.SSH/ForwardAgent",
];

/// It ends when it is dropped.
pub(super) struct Session {
    pub id: String,
    _server: AbortOnDropHandle<()>,
}

impl Project {
    pub(super) async fn open_session(&self, job: &Job<'_>) -> Result<Session> {
        let mut agent = None;
        if !job.build.ssh.is_empty() {
            let missing = || {
                Error::config(format!(
                    "can't build {}: `build.ssh` needs an agent, and SSH_AUTH_SOCK is not set",
                    job.name
                ))
                .with_hint("start ssh-agent, and add your key with ssh-add")
            };
            agent = Some(self.config.environment.non_empty("SSH_AUTH_SOCK").ok_or_else(missing)?.into());
        }
        let logins = Logins { config: Arc::clone(&self.config), reporter: job.reporter.clone() };
        let routes = Routes::new(bollard_buildkit_proto::health::health_server::HealthServer::new(Alive))
            .add_service(FileSyncServer::new(Files { context: job.sources.context.clone() }))
            .add_service(AuthServer::new(logins))
            .add_service(SecretsServer::new(Secrets(job.secrets()?)))
            .add_service(SshServer::new(Agent(agent)));

        let id = text::random(25, "abcdefghijklmnopqrstuvwxyz");
        // The engine finds its copy of the context by this, so a new state folder must give the same.
        let key = text::sha256(format!("{} {}", self.name, job.request.name));
        let mut headers =
            vec![("x-docker-expose-session-uuid", id.as_str()), ("x-docker-expose-session-sharedkey", &key)];
        headers.extend(METHODS.map(|method| ("x-docker-expose-session-grpc-method", method)));
        let connection = self.client.upgrade("/session", &headers).await?;
        let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            // A long .dockerignore comes as headers.
            .max_header_list_size(16 << 20)
            .serve_connection(connection, TowerToHyperService::new(routes));
        // A session that breaks fails its build, which says why.
        Ok(Session { id, _server: AbortOnDropHandle::new(tokio::spawn(server.map(drop))) })
    }
}
