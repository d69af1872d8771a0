//! A BuildKit session that serves a build's secrets and ssh agent, besides its logins.

use std::collections::HashMap;

use bollard::auth::DockerCredentials;
use bollard::grpc::build::{ImageBuildFrontendOptions, ImageBuildLoadInput, SecretSource};
use bollard::grpc::driver::Build as _;
use bollard::grpc::driver::moby::Moby;
use octo_core::operator::Prepare;
use octo_core::{Error, Result};

use crate::project::Project;

const SESSION_HEADER: &str = "x-docker-expose-session-uuid";

impl Project {
    /// Opens the session `id`, for a build to name.
    ///
    /// bollard opens such a session only for a build of its own, which shows no output and holds the whole context in
    /// memory. So it is asked to build nothing: that fails at once, and the session stays.
    pub(super) async fn serve_secrets(
        &self,
        id: String,
        request: &Prepare,
        logins: HashMap<String, DockerCredentials>,
    ) -> Result<()> {
        let Some(build) = &request.service.build else { return Ok(()) };
        let mut options = ImageBuildFrontendOptions::builder().enable_ssh(!build.ssh.is_empty());
        for secret in &build.secrets {
            let file = request.secrets.get(&secret.source).ok_or_else(|| {
                Error::config(format!("the build of {} can't read the secret `{}`", request.name, secret.source))
                    .with_hint("give it a `file` or an `environment` variable")
            })?;
            options =
                options.set_secret(secret.target.as_ref().unwrap_or(&secret.source), &SecretSource::File(file.clone()));
        }
        let api = self.client.api()?.clone().with_request_modifier(move |mut request| {
            if let (Some(header), Ok(id)) = (request.headers_mut().get_mut(SESSION_HEADER), id.parse())
                && !header.is_empty()
            {
                *header = id;
            }
            request
        });
        let runtime = tokio::runtime::Handle::current();
        // Its future can't move between threads.
        let open = move || {
            let logins = logins.iter().map(|(host, login)| (host.as_str(), login.clone())).collect();
            let nothing = ImageBuildLoadInput::Upload(bytes::Bytes::new());
            let _ = runtime.block_on(Moby::new(&api).docker_build("", options.build(), nothing, Some(logins), None));
        };
        tokio::task::spawn_blocking(open).await.map_err(Error::failed)
    }
}
