//! The standard streams of one of a front's tasks, in its container or in a helper.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use bollard::container::LogOutput;
use bollard::exec::StartExecResults;
use bollard::models::ExecConfig;
use bollard::query_parameters::AttachContainerOptions;
use bytes::Bytes;
use futures::{Stream, StreamExt};
use octo_core::operator::InstanceRef;
use octo_core::operator::front::{Reply, Request, Task};
use octo_core::{Error, Result, ipc, text};
use serde_json::json;
use tokio::io::Join;
use tokio_util::io::StreamReader;

use super::container::{FrontContainer, STATE_DIR};
use super::image::PROGRAM;
use crate::exec::{Input, Output};
use crate::project::Project;
use crate::{labels, locked};

/// Whom a front runs as, once it has given up root.
const NOBODY: &str = "65534:65534";
const ANSWER_LIMIT: Duration = Duration::from_secs(20);

pub(super) type Channel = Join<StreamReader<Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send>>, Bytes>, Input>;

fn channel(output: Output, input: Input) -> Channel {
    let bytes = output.map(|chunk| match chunk.map_err(io::Error::other)? {
        LogOutput::StdErr { message } => Err(io::Error::other(String::from_utf8_lossy(&message).trim())),
        other => Ok(other.into_bytes()),
    });
    tokio::io::join(StreamReader::new(bytes.boxed()), input)
}

impl Project {
    pub(super) async fn ask_front(&self, front: &FrontContainer, request: &Request) -> Result<Reply> {
        let channels = &self.front_state()?.channels;
        let _turn = self.turn("channel", &front.id).await;
        // It is put back only after a whole exchange, so a call that is cancelled leaves no answer for the next.
        let mut kept = locked(channels).remove(&front.id);
        let exchange = async {
            loop {
                let is_new = kept.is_none();
                let mut channel = match kept.take() {
                    Some(channel) => channel,
                    None => self.exec_task(&front.id, &Task::Control(STATE_DIR.into())).await?,
                };
                let sent = ipc::write_line(&mut channel, request).await;
                match async { sent.and(ipc::read_line::<Result<Reply>>(&mut channel).await) }.await {
                    Ok(answer) => {
                        locked(channels).insert(front.id.clone(), channel);
                        return answer;
                    }
                    Err(cause) if is_new => return Err(Error::failed(format!("its front doesn't answer: {cause}"))),
                    // The front has restarted since. Any request can be repeated.
                    Err(_) => {}
                }
            }
        };
        let answer = tokio::time::timeout(ANSWER_LIMIT, exchange).await;
        answer.unwrap_or_else(|_| Err(Error::failed("its front doesn't answer")))
    }

    pub(super) async fn exec_task(&self, container: &str, task: &Task) -> Result<Channel> {
        let api = self.client.api()?;
        let fault = self.client.fault("reach its front");
        let config = ExecConfig {
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            user: Some(NOBODY.into()),
            cmd: Some([PROGRAM.to_owned()].into_iter().chain(task.arguments()?).collect()),
            ..ExecConfig::default()
        };
        let exec = api.create_exec(container, config).await.map_err(&fault)?;
        match api.start_exec(&exec.id, None).await.map_err(&fault)? {
            StartExecResults::Attached { output, input } => Ok(channel(output, input)),
            StartExecResults::Detached => Err(Error::failed("the engine didn't attach to the front")),
        }
    }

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

    /// When the container's present run began, if it runs.
    pub(super) async fn start_time(&self, id: &str) -> Result<Option<String>> {
        let state = self.inspect(id).await?.and_then(|seen| seen.state);
        Ok(state
            .filter(|state| state.running == Some(true) && state.restarting != Some(true))
            .and_then(|it| it.started_at))
    }
}
