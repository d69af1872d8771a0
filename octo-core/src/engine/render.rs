//! What the operators would create, as documents.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::pin::Depth;
use super::project::not_yet;
use super::repeats::Repeats;
use super::{ApplyOptions, Project, inherited, objects, request, waves};
use crate::deferred::MASK;
use crate::drive::action;
use crate::drive::runner::Runner;
use crate::state::secrets::Secrets;
use crate::{Error, Result};

pub(crate) async fn render(project: &Project, reveal: bool) -> Result<Vec<Json>> {
    let rendered = async {
        let runner = rendering_runner(project, reveal, Depth::Render).await?;
        for entry in runner.revision.entries.values() {
            if runner.target(entry)?.placement.capabilities.registry {
                waves::refuse_stops(&project.loaded, entry)?;
            }
        }
        documents(project, &runner)
    };
    project.deployment.site().masked(rendered).await
}

pub(super) async fn check_units(project: &Project) -> Result<()> {
    let rendered = async { documents(project, &rendering_runner(project, false, Depth::Render).await?) };
    project.deployment.site().masked(rendered).await.map(drop)
}

pub(super) async fn rendering_runner(project: &Project, reveal: bool, depth: Depth) -> Result<Runner> {
    project.validate()?;
    let options = ApplyOptions::default();
    let desired = request::desired_stack(project, &Default::default(), &options)?;
    let mut revision =
        request::pin(project, &desired, &Secrets::offline(&project.deployment.site().masker), None, depth).await?;
    let used = revision.entries.values().flat_map(|entry| entry.secrets.keys().cloned());
    let (secrets, pinned) = project.read_secrets(&used.filter(|_| reveal).collect()).await?;
    for entry in revision.entries.values_mut().filter(|_| reveal) {
        for (key, fingerprint) in &mut Arc::make_mut(entry).secrets {
            *fingerprint = pinned.get(key).cloned().ok_or_else(|| not_yet(key))?;
        }
    }
    for (name, entry) in revision.entries.iter_mut().filter(|_| !reveal) {
        inherited::mask(name, &mut Arc::make_mut(entry).service, &project.stack().rendered);
    }
    Ok(Runner { masks: !reveal, ..Runner::new(project.deployment.site(), Arc::new(revision), Arc::new(secrets)) })
}

fn documents(project: &Project, runner: &Runner) -> Result<Vec<Json>> {
    let mut documents = vec![];
    let mut own_objects = objects::read(project)?;
    for (name, target) in project.deployment.site().targets.iter() {
        let entries = || runner.revision.entries.values().filter(|entry| entry.target() == name);
        let mut units = vec![];
        for entry in entries() {
            for replica in 0..entry.replicas().min(if target.has_workloads() { 1 } else { u32::MAX }) {
                units.push(runner.spec(entry, &runner.member(entry, replica)?)?);
            }
            for (action, unit) in entry.backend_schedules(target) {
                units.push(action::schedule_unit(runner, entry, action, &unit)?);
            }
        }
        if target.placement.capabilities.registry {
            units = waves::with_steps(&project.loaded, runner, name, units)?;
        }
        if units.is_empty() {
            continue;
        }
        let mut rendered = target.operator.render(&units)?;
        if runner.masks {
            let mut withheld = target.operator.withheld(&units)?;
            let repeats = Repeats::of(project);
            rendered.iter_mut().for_each(|document| repeats.mask_rest(document));
            if rendered.iter_mut().map(disarm).sum::<usize>() > 0 {
                let secrets: BTreeSet<_> = entries().flat_map(|entry| entry.secrets.keys()).collect();
                withheld.extend(secrets.into_iter().map(|key| format!("the secret `{}`", key.trim_start_matches('$'))));
            }
            warn_of_withheld(project, withheld);
        }
        // The namespace is first, and what the user has written may be needed by any unit.
        let after_namespace = rendered.len().min(1);
        let (secrets, others): (Vec<_>, Vec<_>) = (own_objects.remove(name).into_iter().flatten())
            .partition(|object| runner.masks && object["kind"] == "Secret");
        warn_of_withheld(
            project,
            secrets.iter().map(|it| format!("Secret/{}", text_of(&it["metadata"]["name"]))).collect(),
        );
        rendered.splice(after_namespace..after_namespace, others);
        documents.extend(rendered);
    }
    Ok(documents)
}

fn text_of(json: &Json) -> &str {
    json.as_str().unwrap_or_default()
}

pub(super) fn warn_of_withheld(project: &Project, withheld: Vec<String>) {
    if !withheld.is_empty() {
        let warning = Error::config("the output refers to secrets that it leaves out, and doesn't run without them");
        project.deployment.site().reporter.warn(warning.with_details(withheld).with_hint("--reveal prints them too"));
    }
}

/// Turns each text that holds the mask into a mapping, which no backend takes in its place. Gives their number.
fn disarm(json: &mut Json) -> usize {
    match json {
        Json::String(text) if text.contains(MASK) => {
            *json = json!({"masked": text});
            1
        }
        Json::Array(items) => items.iter_mut().map(disarm).sum(),
        Json::Object(fields) => fields.values_mut().map(disarm).sum(),
        _ => 0,
    }
}
