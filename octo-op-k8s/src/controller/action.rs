//! The task of a StackAction: runs the action at most once, and records how it ended.

use std::time::Duration;

use kube::api::ObjectMeta;
use octo_core::engine::ActionRun;
use octo_core::operator::Io;
use octo_core::{Deployment, ErrorKind, Result};
use tokio::time::sleep;

use super::definitions::{ActionSpec, ActionStatus, Phase, Stack, StackAction};
use super::dispatch::Shared;
use super::resources::Meta;
use super::sources::Sources;
use super::spec::Spec;
use super::status::{self, MESSAGE_LIMIT, condition, now, shorten};
use super::tenant::Tenant;
use super::{LONGEST_RETRY, backoff};
use crate::api::{Marks, unless};

const POLL: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_secs(5);

pub(super) async fn serve(shared: &Shared, meta: &ObjectMeta) -> Result<()> {
    let mut waits = backoff(1, LONGEST_POLL);
    let (request, deployment, start_time) = loop {
        let Some(resource) = shared.resources.refresh::<StackAction>(meta).await? else { return Ok(()) };
        let version = resource.metadata.resource_version.as_deref();
        let last = resource.status.clone().unwrap_or_default();
        let ready = match last.phase {
            None | Some(Phase::Pending) => prepare(shared, &resource).await?,
            Some(Phase::Running) => {
                let message = "the controller stopped while it ran; it may have had its effect, and is not run again";
                Readiness::Never("Interrupted", message.to_owned())
            }
            Some(Phase::Succeeded | Phase::Failed) => return Ok(()),
        };
        let status = match &ready {
            Readiness::Now(_) => {
                ActionStatus { phase: Some(Phase::Running), start_time: Some(now()), ..Default::default() }
            }
            Readiness::Later => {
                let message = Some("the Stack is being changed".to_owned());
                ActionStatus { phase: Some(Phase::Pending), message, ..Default::default() }
            }
            Readiness::Never(reason, message) => {
                ActionStatus { start_time: last.start_time.clone(), ..ending(meta, false, reason, message) }
            }
        };
        // Of two leaders that overlap, only one gets past this.
        let is_written = status == last
            || unless(&[409], shared.resources.set_status::<StackAction>(meta, version, &status).await)?.is_some();
        match ready {
            Readiness::Now(deployment) if is_written => break (resource.spec, deployment, status.start_time),
            Readiness::Never(..) if is_written => return Ok(()),
            _ => waits.wait().await,
        }
    };
    let mut status = match run(&deployment, &request).await {
        Ok(ActionRun { exit_code, output, .. }) => {
            let status = ending(meta, exit_code == 0, "Exited", &format!("it ended with status {exit_code}"));
            ActionStatus { exit_code: Some(exit_code.into()), output: Some(output), ..status }
        }
        Err(error) => ending(meta, false, "Error", &Spec::default().describe(&error)),
    };
    status.start_time = start_time;
    // Only this task knows the result, so it must not give up.
    let mut waits = backoff(1, LONGEST_RETRY);
    while let Err(refusal) = unless(&[404], shared.resources.set_status::<StackAction>(meta, None, &status).await) {
        shared.reporter.warn(refusal.error.context(meta.path()));
        waits.wait().await;
    }
    Ok(())
}

/// When an action can run.
enum Readiness {
    Now(Deployment),
    Later,
    /// With a reason and a message.
    Never(&'static str, String),
}

async fn prepare(shared: &Shared, resource: &StackAction) -> Result<Readiness> {
    let name = &resource.spec.stack;
    let stack = shared.resources.get::<Stack>(&resource.metadata, name).await?;
    let Some(stack) = stack.filter(|stack| !stack.metadata.is_deleted()) else {
        return Ok(Readiness::Never("Error", format!("there is no Stack `{name}` in this namespace")));
    };
    let standing = stack.status.clone().unwrap_or_default();
    let is_applying = status::find(&standing, "Ready").is_some_and(|ready| ready.reason == "Applying");
    if is_applying || standing.observed_generation != stack.metadata.generation {
        return Ok(Readiness::Later);
    }
    // Without the finalizer it never ran, and what runs under its name is someone else's.
    if !stack.metadata.has_finalizer() {
        return Ok(Readiness::Never("Error", format!("the Stack `{name}` has not been started")));
    }
    let deployment = Tenant::attach(shared, &stack, None).await?;
    // For the masking of its output.
    Sources::of(shared, &stack, None).look(&deployment).await?;
    Ok(Readiness::Now(deployment))
}

/// Runs the action, after any run of it that is under way.
async fn run(deployment: &Deployment, request: &ActionSpec) -> Result<ActionRun> {
    let params = request.params.clone().unwrap_or_default();
    loop {
        let io = Io::new(tokio::io::sink(), tokio::io::sink());
        match deployment.run_action(&request.service, &request.action, &params, io).await {
            Err(error) if error.kind() == ErrorKind::Locked => sleep(POLL).await,
            result => return result,
        }
    }
}

/// The status of an action that has ended, with a Job's conditions.
fn ending(meta: &ObjectMeta, succeeded: bool, reason: &str, message: &str) -> ActionStatus {
    let message = shorten(message, MESSAGE_LIMIT);
    let conditions = [("Complete", succeeded), ("Failed", !succeeded)].map(|(kind, holds)| {
        condition(None, meta.generation.unwrap_or_default(), kind, holds, (reason, message.clone()))
    });
    ActionStatus {
        phase: Some(if succeeded { Phase::Succeeded } else { Phase::Failed }),
        message: Some(message),
        completion_time: Some(now()),
        conditions: Some(conditions.into()),
        ..ActionStatus::default()
    }
}
