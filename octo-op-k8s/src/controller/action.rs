//! The task of a StackAction: runs the action at most once, and records how it ended.

use std::time::Duration;

use octo_core::engine::ActionRun;
use octo_core::model::Map;
use octo_core::operator::Io;
use octo_core::{Deployment, Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::dispatch::Shared;
use super::resources::{ACTIONS, Meta, Resource, STACKS};
use super::spec::Spec;
use super::status::{self, MESSAGE_LIMIT, condition, now, shorten};
use super::tenant::Tenant;
use super::{LONGEST_RETRY, backoff};
use crate::api::unless;
use crate::json::Json;

const POLL: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct Request {
    stack: String,
    service: String,
    action: String,
    #[serde(default)]
    params: Map<String>,
}

pub(super) async fn serve(shared: &Shared, meta: &Meta) -> Result<()> {
    let mut waits = backoff(1, LONGEST_POLL);
    let (request, deployment) = loop {
        let Some(resource) = shared.resources.refresh(ACTIONS, meta).await? else { return Ok(()) };
        let version = Some(resource.metadata.resource_version.as_str());
        let ready = match resource.status["phase"].text() {
            "" | "Pending" => prepare(shared, &resource).await?,
            "Running" => {
                let message = "the controller stopped while it ran; it may have had its effect, and is not run again";
                Readiness::Never("Interrupted", message.to_owned())
            }
            _ => return Ok(()),
        };
        let status = match &ready {
            Readiness::Now(..) => json!({"phase": "Running", "message": null, "startTime": now()}),
            Readiness::Later => json!({"phase": "Pending", "message": "the Stack is being changed"}),
            Readiness::Never(reason, message) => ending(meta, false, reason, message),
        };
        // Of two leaders that overlap, only one gets past this.
        let is_written = status == resource.status
            || unless(&[409], shared.resources.set_status(ACTIONS, meta, version, &status).await)?.is_some();
        match ready {
            Readiness::Now(request, deployment) if is_written => break (request, deployment),
            Readiness::Never(..) if is_written => return Ok(()),
            _ => waits.wait().await,
        }
    };
    let status = match run(&deployment, &request).await {
        Ok(ActionRun { exit_code, output, .. }) => {
            let mut status = ending(meta, exit_code == 0, "Exited", &format!("it ended with status {exit_code}"));
            (status["exitCode"], status["output"]) = (exit_code.into(), output.into());
            status
        }
        Err(error) => ending(meta, false, "Error", &Spec::default().describe(&error)),
    };
    // Only this task knows the result, so it must not give up.
    let mut waits = backoff(1, LONGEST_RETRY);
    while let Err(refusal) = unless(&[404], shared.resources.set_status(ACTIONS, meta, None, &status).await) {
        shared.reporter.warn(refusal.error.context(format!("{}/{}", meta.namespace, meta.name)));
        waits.wait().await;
    }
    Ok(())
}

/// When an action can run.
enum Readiness {
    Now(Request, Deployment),
    Later,
    /// With a reason and a message.
    Never(&'static str, String),
}

async fn prepare(shared: &Shared, resource: &Resource) -> Result<Readiness> {
    let request: Request = serde_json::from_str(resource.spec.get()).map_err(Error::config)?;
    let stack = shared.resources.get(STACKS, &resource.metadata.namespace, &request.stack).await?;
    let Some(stack) = stack.filter(|stack| !stack.metadata.is_deleted()) else {
        return Ok(Readiness::Never("Error", format!("there is no Stack `{}` in this namespace", request.stack)));
    };
    let is_applying = status::find(&stack.status, "Ready").is_some_and(|ready| ready["reason"] == "Applying");
    if is_applying || stack.status["observedGeneration"] != stack.metadata.generation {
        return Ok(Readiness::Later);
    }
    // Without the finalizer it never ran, and what runs under its name is someone else's.
    if !stack.metadata.has_finalizer() {
        return Ok(Readiness::Never("Error", format!("the Stack `{}` has not been started", request.stack)));
    }
    Ok(Readiness::Now(request, Tenant::attach(shared, &stack, None).await?))
}

/// Runs the action, after any run of it that is under way.
async fn run(deployment: &Deployment, request: &Request) -> Result<ActionRun> {
    loop {
        let io = Io::new(tokio::io::sink(), tokio::io::sink());
        match deployment.run_action(&request.service, &request.action, &request.params, io).await {
            Err(error) if error.kind() == ErrorKind::Locked => sleep(POLL).await,
            result => return result,
        }
    }
}

/// The status of an action that has ended, with a Job's conditions.
fn ending(meta: &Meta, succeeded: bool, reason: &str, message: &str) -> Value {
    let message = shorten(message, MESSAGE_LIMIT);
    let conditions = [("Complete", succeeded), ("Failed", !succeeded)]
        .map(|(kind, holds)| condition(&Value::Null, meta.generation, kind, holds, (reason, message.clone())));
    let phase = if succeeded { "Succeeded" } else { "Failed" };
    json!({"phase": phase, "message": message, "completionTime": now(), "conditions": conditions})
}
