//! Commands in a running container, and one-offs, with their input and output attached.

use std::pin::Pin;
use std::time::Duration;

use bollard::Docker;
use bollard::container::LogOutput;
use bollard::errors::Error as ApiError;
use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::ExecConfig;
use bollard::query_parameters::{AttachContainerOptions, ResizeContainerTTYOptions, ResizeExecOptions};
use futures::{Stream, StreamExt};
use octo_core::operator::{Command, Io, Streams, UnitSpec};
use octo_core::{Backoff, Error, ErrorKind, Result, text};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use crate::instance::ENDLESS;
use crate::kill::{self, Running};
use crate::lifecycle::Attached;
use crate::project::Project;
use crate::streams;
use crate::translate;

pub(crate) type Output = Pin<Box<dyn Stream<Item = Result<LogOutput, ApiError>> + Send>>;
pub(crate) type Input = Pin<Box<dyn AsyncWrite + Send>>;

/// A terminal's owner.
#[derive(Clone, Copy)]
enum Process<'a> {
    Exec(&'a str),
    Container(&'a str),
}

impl Project {
    pub async fn exec_in(&self, container: &str, command: &Command, mut io: Io) -> Result<i32> {
        let Some(timeout) = command.timeout else {
            let exec = self.create_exec(container, command, Some(&mut io)).await?;
            return self.attend(&exec, io).await;
        };
        self.refuse_pile_up(container, command).await?;
        let (mut marked, mark) = (command.clone(), text::random(24, "0123456789abcdef"));
        marked.env.insert(kill::MARK.into(), mark.clone());
        let exec = self.create_exec(container, &marked, Some(&mut io)).await?;
        if let Ok(ended) = tokio::time::timeout(timeout.0, self.attend(&exec, io)).await {
            return ended;
        }
        self.kill_command(Running { container, exec: &exec, mark: &mark, command }).await?;
        Err(Error::failed(format!("the command timed out after {timeout}")))
    }

    /// Without `io` nothing is attached to it.
    pub async fn create_exec(&self, container: &str, command: &Command, io: Option<&mut Io>) -> Result<String> {
        let size = io.as_ref().and_then(|io| Some(*io.terminal.as_ref()?.borrow()));
        let config = ExecConfig {
            cmd: Some(command.argv.clone()),
            env: Some(command.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            user: command.user.clone(),
            working_dir: command.working_dir.as_ref().map(|dir| dir.display().to_string()),
            privileged: Some(command.privileged),
            attach_stdin: Some(io.as_ref().is_some_and(|io| io.stdin.is_some())),
            attach_stdout: Some(io.is_some()),
            attach_stderr: Some(io.is_some()),
            tty: Some(size.is_some()),
            console_size: size.map(|size| vec![size.1.into(), size.0.into()]),
            detach_keys: None,
        };
        let created = self.client.api()?.create_exec(container, config).await;
        Ok(created.map_err(self.client.fault("run the command"))?.id)
    }

    /// Starts an exec, and stays with it to its end.
    pub async fn attend(&self, exec: &str, io: Io) -> Result<i32> {
        let (api, fault) = (self.client.api()?, self.client.fault("run the command"));
        // Without `tty` here Docker frames a terminal's output too. bollard would take a raw byte below 3 for a frame.
        let tty = io.terminal.is_some() && self.client.version().await?.podman;
        let options = StartExecOptions { tty, output_capacity: Some(64 << 10), detach: false };
        if let StartExecResults::Attached { output, input } =
            api.start_exec(exec, Some(options)).await.map_err(&fault)?
        {
            self.relay(Process::Exec(exec), output, input, io).await?;
        }
        let mut backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(250));
        loop {
            let seen = api.inspect_exec(exec).await.map_err(&fault)?;
            if let Some(code) = seen.exit_code.filter(|_| seen.running != Some(true)) {
                return Ok(code as i32);
            }
            backoff.wait().await;
        }
    }

    pub async fn run_attached(&self, unit: &UnitSpec, io: Io) -> Result<i32> {
        let removes_itself =
            translate::removes_itself(unit, self.client.version().await.map_err(Error::without_process)?);
        let attached = Attached { stdin: io.stdin.is_some(), terminal: io.terminal.is_some() };
        let made = self.make_ready(unit, Some(attached)).await;
        let (id, name) = (made.map_err(Error::without_process)?, self.name_of(unit));
        let (api, fault) = (self.client.api()?, self.client.fault(format!("run {name}")));
        let options = AttachContainerOptions {
            stream: true,
            stdin: attached.stdin,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let streams = api.attach_container(&id, Some(options)).await.map_err(&fault)?;
        let death = removes_itself.then(|| AbortOnDropHandle::new(tokio::spawn(death_of(api.clone(), id.clone()))));
        match self.start(&id, &name).await {
            // Without an answer it may have started.
            Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error.without_process()),
            started => started?,
        }
        self.relay(Process::Container(&id), streams.output, streams.input, io).await?;
        let _changing = self.inspections.changing(&id);
        let status = match death {
            Some(death) => death.await.map_err(Error::failed)?,
            None => end_of(api, &id).await,
        };
        status.map_err(fault)?.ok_or_else(|| Error::unavailable(format!("the engine did not say how {name} ended")))
    }

    pub async fn streams_of(&self, id: &str) -> Result<Streams> {
        let seen = self.inspect(id).await?.ok_or_else(|| Error::not_found(format!("the container {id} is gone")))?;
        let config = seen.config.unwrap_or_default();
        let mut streams = Streams::default();
        streams.has_terminal = config.tty == Some(true);
        streams.has_input = config.open_stdin == Some(true);
        Ok(streams)
    }

    pub async fn attach_to(&self, id: &str, io: Io, detach_keys: Option<&str>) -> Result<Option<i32>> {
        let options = AttachContainerOptions {
            stream: true,
            stdin: io.stdin.is_some(),
            stdout: true,
            stderr: true,
            detach_keys: detach_keys.map(str::to_owned),
            ..Default::default()
        };
        let streams =
            self.client.api()?.attach_container(id, Some(options)).await.map_err(self.client.fault("attach"))?;
        let started = self.start_time(id).await?;
        self.relay(Process::Container(id), streams.output, streams.input, io).await?;
        if started.is_some() && self.start_time(id).await? == started {
            return Ok(None);
        }
        Ok(self.inspect(id).await?.and_then(|seen| seen.state?.exit_code).map(|code| code as i32))
    }

    /// Copies input, output and the terminal's size until the output ends.
    async fn relay(&self, process: Process<'_>, mut output: Output, mut input: Input, io: Io) -> Result<()> {
        let Io { stdin, mut stdout, mut stderr, terminal, .. } = io;
        if let Some(size) = terminal.as_ref().map(|size| *size.borrow()) {
            self.resize(process, size).await;
        }
        let sizes = async {
            let Some(mut sizes) = terminal else { return };
            while sizes.changed().await.is_ok() {
                let size = *sizes.borrow_and_update();
                self.resize(process, size).await;
            }
        };
        let feed = async {
            let Some(mut stdin) = stdin else { return };
            // The command may end without reading it all.
            let _ = tokio::io::copy(&mut stdin, &mut input).await;
            let _ = input.shutdown().await;
        };
        let drain = async {
            while let Some(chunk) = output.next().await {
                let chunk = match chunk {
                    // The engine resets the connection of a command that left input unread.
                    Err(ApiError::IOError { err }) if err.kind() == std::io::ErrorKind::ConnectionReset => break,
                    other => other.map_err(self.client.fault("read the command's output"))?,
                };
                let sink = if matches!(chunk, LogOutput::StdErr { .. }) { &mut stderr } else { &mut stdout };
                let written = sink.write_all(chunk.as_ref()).await;
                written
                    .and(sink.flush().await)
                    .map_err(|cause| Error::failed(format!("can't pass output on: {cause}")))?;
            }
            Ok(())
        };
        let aside = async {
            tokio::join!(sizes, feed);
            std::future::pending().await
        };
        tokio::select! { ended = drain => ended, never = aside => never }
    }

    /// A failure is no matter: the process has usually just ended.
    async fn resize(&self, process: Process<'_>, (columns, rows): (u16, u16)) {
        let (Ok(api), w, h) = (self.client.api(), columns.into(), rows.into()) else { return };
        let _ = match process {
            Process::Exec(id) => api.resize_exec(id, ResizeExecOptions { h, w }).await,
            Process::Container(id) => api.resize_container_tty(id, ResizeContainerTTYOptions { h, w }).await,
        };
    }
}

async fn end_of(api: &Docker, id: &str) -> Result<Option<i32>, ApiError> {
    match api.clone().with_timeout(ENDLESS).wait_container(id, None).next().await.transpose() {
        Err(ApiError::DockerContainerWaitError { code, .. }) => Ok(Some(code as i32)),
        ended => Ok(ended?.map(|ended| ended.status_code as i32)),
    }
}

/// The status of a container that is gone as soon as it ends. The engine's recent events still have an early end.
async fn death_of(api: Docker, id: String) -> Result<Option<i32>, ApiError> {
    let wanted = [("container", id), ("event", "die".to_owned())];
    let mut events = streams::events(&api, Some(streams::EARLIEST), None, wanted);
    Ok(events.next().await.transpose()?.and_then(|event| event.actor?.attributes?.get("exitCode")?.parse().ok()))
}
