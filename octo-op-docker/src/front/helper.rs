//! Containers that do one short task of a front's, and remove themselves.

use bollard::query_parameters::AttachContainerOptions;
use octo_core::operator::InstanceRef;
use octo_core::operator::front::Task;
use octo_core::{Error, Result, text};
use serde_json::json;

use super::channel::{Channel, NOBODY, channel};
use super::image::PROGRAM;
use crate::labels;
use crate::project::Project;

impl Project {
    /// Does `task` in the instance's network.
    pub(super) async fn run_beside(&self, instance: &InstanceRef, task: &Task) -> Result<Channel> {
        let image = self.helper_image(&instance.unit.service).await?;
        Ok(self.run_helper(&image, &format!("container:{}", instance.id), task).await?.1)
    }

    /// Does `task` in a container that removes itself afterwards. Gives its id too.
    pub(super) async fn run_helper(&self, image: &str, network_mode: &str, task: &Task) -> Result<(String, Channel)> {
        let name = format!("octocompose-helper-{}", text::random_id());
        let body = json!({
            "Image": image,
            "Entrypoint": [PROGRAM],
            "Cmd": task.arguments()?,
            "User": NOBODY,
            "Labels": {labels::STAGING: self.name, labels::PROJECT: ""},
            "Healthcheck": {"Test": ["NONE"]},
            "OpenStdin": true, "StdinOnce": true, "AttachStdin": true, "AttachStdout": true, "AttachStderr": true,
            "HostConfig": {
                "NetworkMode": network_mode,
                "AutoRemove": true,
                "CapDrop": ["ALL"],
                "LogConfig": {"Type": "none"},
            },
        });
        let created = self.create_named(&name, None, &body).await?;
        let id = created.ok_or_else(|| Error::failed(format!("the name {name} is taken")))?;
        let options =
            AttachContainerOptions { stream: true, stdin: true, stdout: true, stderr: true, ..Default::default() };
        let start = async {
            let attached = self.client.api()?.attach_container(&id, Some(options)).await;
            let streams = attached.map_err(self.client.fault(format!("attach to {name}")))?;
            self.start(&id, &name).await.map(|()| channel(streams.output, streams.input))
        };
        match start.await {
            Ok(channel) => Ok((id, channel)),
            Err(error) => self.delete(&id, false).await.and(Err(error)),
        }
    }
}
