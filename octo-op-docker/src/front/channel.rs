//! The standard streams of one of a front's tasks, in its container or in a helper.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use bollard::container::LogOutput;
use bollard::exec::StartExecResults;
use bollard::models::ExecConfig;
use bytes::Bytes;
use futures::{Stream, StreamExt};
use octo_core::operator::front::{Reply, Request, Task};
use octo_core::{Error, Result, ipc};
use tokio::io::Join;
use tokio_util::io::StreamReader;

use super::container::{FrontContainer, STATE_DIR};
use super::image::PROGRAM;
use crate::exec::{Input, Output};
use crate::locked;
use crate::project::Project;

/// Whom a front runs as, once it has given up root.
pub(super) const NOBODY: &str = "65534:65534";
const ANSWER_LIMIT: Duration = Duration::from_secs(20);

pub(crate) type Channel = Join<StreamReader<Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send>>, Bytes>, Input>;

pub(super) fn channel(output: Output, input: Input) -> Channel {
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
        self.exec_program(container, NOBODY, task.arguments()?.into()).await
    }

    /// Runs our own program in a container that is made of it.
    pub async fn exec_program(&self, container: &str, user: &str, arguments: Vec<String>) -> Result<Channel> {
        let api = self.client.api()?;
        let fault = self.client.fault(format!("run {PROGRAM} in {container}"));
        let config = ExecConfig {
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            user: Some(user.into()),
            cmd: Some([PROGRAM.to_owned()].into_iter().chain(arguments).collect()),
            ..ExecConfig::default()
        };
        let exec = api.create_exec(container, config).await.map_err(&fault)?;
        match api.start_exec(&exec.id, None).await.map_err(&fault)? {
            StartExecResults::Attached { output, input } => Ok(channel(output, input)),
            StartExecResults::Detached => Err(Error::failed(format!("the engine didn't attach to {container}"))),
        }
    }
}
