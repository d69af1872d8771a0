//! One-off units, with their input and output.
//!
//! Nothing can attach to a container before it has started, and its log joins its outputs and changes their line ends.
//! So where the image has a shell, that waits for a line before it becomes the command. Otherwise the output comes from
//! the log, where none is missed. That also holds for a step, which must go on when its caller is gone.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, AttachedProcess, LogParams};
use octo_core::model::Restart;
use octo_core::operator::{Instance, Io, Operator, Role, State, Unit, UnitSpec};
use octo_core::text::dns_label;
use octo_core::{Error, ErrorKind, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::compat::FuturesAsyncReadCompatExt;

use crate::api::unless;
use crate::exec::{Output, converse, pods, pour, send_first, streams};
use crate::operator::Cluster;
use crate::snapshot::Snapshot;
use crate::status::pod_name;
use crate::workload::PodState;

const GATE: &str = r#"read -r _ && exec "$@""#;
const GATE_WITHOUT_INPUT: &str = r#"read -r _ && exec "$@" </dev/null"#;

/// The container of a one-off.
struct Running<'a> {
    cluster: &'a Cluster,
    pod: &'a str,
    container: String,
}

impl Cluster {
    pub async fn run_attached(&self, unit: &UnitSpec, mut io: Io) -> Result<i32> {
        let mut unit = unit.clone();
        unit.service.stdin_open = io.stdin.is_some();
        unit.service.tty = io.terminal.is_some();
        unit.service.restart = Some(Restart::No);
        unit.service.deploy.restart_policy = None;
        let is_gated = gate(&mut unit);
        let has_begun = |instance: &Instance| instance.state == State::Running || instance.state.has_ended();
        let begun = match self.apply_unit(&unit).await {
            Ok(()) => self.await_instance(&unit, has_begun).await,
            Err(error) => Err(error),
        };
        let mut instance = match begun {
            // A request that had no answer may yet make the Job.
            Err(error) if error.kind() != ErrorKind::Unavailable && self.can_not_start(&unit).await => {
                return Err(error.without_process());
            }
            begun => begun?,
        };
        let first = instance.id.clone();
        loop {
            let pod = pod_name(&instance.id);
            let running = Running { cluster: self, pod, container: dns_label(&unit.identity.service) };
            match (is_gated, &io.terminal) {
                (true, _) => running.open_gate(&mut io).await?,
                (false, Some(_)) => running.show_terminal(&mut io).await?,
                (false, None) => running.show_log(&mut io).await?,
            }
            // The cluster runs a step again on another node, if that one is drained.
            let is_over = |found: &Instance| found.state.has_ended() || found.id != instance.id;
            let ended = self.await_instance(&unit, is_over).await?;
            if ended.id != instance.id {
                instance = self.await_instance(&unit, has_begun).await?;
                continue;
            }
            if let Some(reason) = ended.reason.filter(|_| ended.state == State::Failed) {
                if unit.identity.role == Role::Step && reason.starts_with("StartError") && ended.id == first {
                    return Err(Error::failed(reason).without_process());
                }
                let _ = io.stderr.write_all(format!("{reason}\n").as_bytes()).await;
                let _ = io.stderr.flush().await;
            }
            return Ok(ended.exit_code.unwrap_or(1));
        }
    }

    /// Whether the unit has had no process, and is not about to get one.
    async fn can_not_start(&self, unit: &UnitSpec) -> bool {
        let name = &unit.identity.name;
        let Ok(units) = self.observe().await else { return false };
        let is_stuck = units.iter().filter(|found| found.identity.name == *name).all(|found| obstacle(found).is_some());
        let has_no_process = |now: Arc<Snapshot>| now.pods_of(name).iter().all(|pod| pod.phase() == "Pending");
        is_stuck && self.snapshots.last().await.is_some_and(has_no_process)
    }

    async fn await_instance(&self, unit: &UnitSpec, is_awaited: impl Fn(&Instance) -> bool) -> Result<Instance> {
        let name = &unit.identity.name;
        let mut pause = Duration::from_millis(100);
        loop {
            let found = self.observe().await?.into_iter().find(|found| found.identity.name == *name);
            let found = found.ok_or_else(|| Error::failed(format!("{name} was removed while it ran")))?;
            if let Some(reason) = obstacle(&found) {
                return Err(Error::failed(reason));
            }
            if let Some(instance) = found.instances.into_iter().find(&is_awaited) {
                return Ok(instance);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 5 / 4).min(Duration::from_secs(1));
        }
    }
}

/// Why the cluster can't start the unit.
fn obstacle(unit: &Unit) -> Option<&String> {
    let stuck = unit.instances.iter().find(|instance| instance.stuck);
    unit.problem.as_ref().or(stuck.and_then(|stuck| stuck.reason.as_ref()))
}

/// Puts the shell before the unit's command, if it can be there unnoticed, and tells whether it has.
fn gate(unit: &mut UnitSpec) -> bool {
    let Some(image) = unit.prepared.config.as_ref().filter(|image| image.shell) else { return false };
    let service = &mut unit.service;
    // Some shells pass on only the variables that they could set.
    let is_plain = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    if unit.identity.role != Role::Run || service.tty || !service.variables().all(|(name, _)| is_plain(name)) {
        return false;
    }
    let own_command = service.command.clone().filter(|words| !words.is_empty());
    let argv = match &service.entrypoint {
        Some(_) => service.argv(),
        None => [image.entrypoint.clone(), own_command.unwrap_or_else(|| image.command.clone())].concat(),
    };
    if argv.is_empty() {
        return false;
    }
    let script = if service.stdin_open { GATE } else { GATE_WITHOUT_INPUT };
    service.entrypoint = Some(["/bin/sh", "-c", script, "sh"].map(str::to_owned).into());
    service.command = Some(argv);
    service.stdin_open = true;
    true
}

impl Running<'_> {
    /// `None` if the process has ended since.
    async fn attach(&self, streams: AttachParams) -> Result<Option<AttachedProcess>> {
        let api = &self.cluster.api;
        match api.within_deadline(pods(api).await?.attach(self.pod, &streams)).await {
            Err(refusal) if refusal.code == 403 => Err(refusal.error),
            attached => Ok(attached.ok()),
        }
    }

    async fn open_gate(&self, io: &mut Io) -> Result<()> {
        send_first("\n".to_owned(), io);
        let status = match self.attach(streams(&self.container, io)).await? {
            Some(process) => converse(process, io).await?.0,
            None => None,
        };
        let pod = self.cluster.api.get::<Pod>(self.pod).await?;
        if status.is_none() && pod.is_some_and(|pod| pod.is_live()) {
            return Err(Error::unavailable(format!("the connection to the pod {} was lost", self.pod)));
        }
        Ok(())
    }

    /// A terminal's output is taken live, since the log holds a line back until it is whole.
    async fn show_terminal(&self, io: &mut Io) -> Result<()> {
        let shown = self.copy_log(false, 0, &mut io.stdout).await?;
        let live = match self.attach(streams(&self.container, io)).await? {
            Some(process) => converse(process, io).await?.1,
            None => 0,
        };
        if live == 0 {
            self.copy_log(true, shown, &mut io.stdout).await?;
        }
        Ok(())
    }

    async fn show_log(&self, io: &mut Io) -> Result<()> {
        let mut input = Io::new(tokio::io::sink(), tokio::io::sink());
        input.stdin = io.stdin.take();
        let feed = async {
            if input.stdin.is_some()
                && let Some(process) = self.attach(streams(&self.container, &input)).await?
            {
                converse(process, &mut input).await?;
            }
            std::future::pending().await
        };
        tokio::select! {
            failed = feed => failed,
            copied = self.copy_log(true, 0, &mut io.stdout) => copied.map(drop),
        }
    }

    /// Copies the log, after its first `skip` bytes, and gives the number of bytes copied.
    async fn copy_log(&self, follow: bool, skip: u64, to: &mut Output) -> Result<u64> {
        let api = &self.cluster.api;
        let options = LogParams { container: Some(self.container.clone()), follow, ..LogParams::default() };
        let Some(log) = unless(&[400, 404], api.log(self.pod, &options).await)? else { return Ok(0) };
        let mut log = Box::pin(log.compat());
        let skipped = tokio::io::copy(&mut (&mut log).take(skip), &mut tokio::io::sink()).await;
        skipped.and(pour(Some(log), to).await).map_err(|cause| api.lost(&cause).error)
    }
}
