//! `history`, `rollback`, `upgrade` and `version`.

use octo_core::Result;
use octo_core::engine::{ChartUpdates, Outcome};
use serde_json::json;

use super::Session;
use crate::args::{Json, Reveal, Wait};
use crate::console::Console;
use crate::console::style::{Tone, few, local_time, one_line};
use crate::console::table::{cell, table, toned};

impl Session {
    pub(super) async fn history(&self, json: Json) -> Result<()> {
        let (history, palette) = (self.attach(&[]).await?.history().await?, self.console.palette());
        if json.on {
            return self.console.json(&history);
        }
        let rows = history.revisions.iter().map(|revision| {
            let tone = match revision.outcome {
                Outcome::Good => Tone::Good,
                Outcome::Unfinished | Outcome::Partial => Tone::Busy,
                _ => Tone::Bad,
            };
            let current = if history.current == Some(revision.revision) { " *" } else { "" };
            [
                cell(format!("{}{current}", revision.revision)),
                cell(local_time(revision.time)),
                toned(revision.outcome, tone),
                cell(&revision.cause),
                cell(revision.author.as_ref().map(ToString::to_string).unwrap_or_default()),
                cell(revision.commit.as_deref().unwrap_or_default()),
                cell(few(&revision.changed)),
                cell(few(&Vec::from_iter(revision.versions.values().cloned()))),
            ]
        });
        self.console.write(table(
            ["REVISION", "TIME", "OUTCOME", "CAUSE", "BY", "COMMIT", "CHANGED", "VERSIONS"],
            rows,
            palette,
        ))?;
        for revision in &history.revisions {
            let steps = revision.migrations.iter().map(|migration| {
                let irreversible = if migration.irreversible { " (irreversible)" } else { "" };
                format!("ran `{}` for {}{irreversible}", migration.step, migration.service)
            });
            for note in steps.chain(revision.error.iter().map(|error| format!("failed: {error}"))) {
                self.console.line(format!("revision {} {}", revision.revision, one_line(&note)))?;
            }
        }
        if history.actions.is_empty() {
            return Ok(());
        }
        let rows = history.actions.iter().map(|run| {
            let status = toned(run.exit_code, if run.exit_code == 0 { Tone::Good } else { Tone::Bad });
            let params: Vec<_> = run.params.iter().map(|(name, value)| format!("{name}={value}")).collect();
            [
                cell(&run.action),
                cell(&run.service),
                cell(local_time(run.time)),
                cell(&run.trigger),
                status,
                cell(params.join(" ")),
            ]
        });
        self.console.write(format!(
            "\n{}",
            table(["ACTION", "SERVICE", "TIME", "TRIGGER", "STATUS", "PARAMETERS"], rows, palette)
        ))
    }

    pub(super) async fn rollback(
        &self,
        revision: Option<u32>,
        force: bool,
        dry_run: bool,
        reveal: Reveal,
        wait: &Wait,
        json: Json,
    ) -> Result<()> {
        let (deployment, mut options) = (self.attach(&[]).await?, self.options(wait)?);
        options.force = force;
        options.reveal = reveal.on;
        if dry_run {
            return self.print_plan(&self.interruptible(deployment.plan_rollback(revision, &options)).await?, json);
        }
        self.applied(&deployment, &deployment.rollback(revision, &options).await?, json)
    }

    pub(super) async fn upgrade(&self, version: Option<&str>, dry_run: bool, wait: &Wait, json: Json) -> Result<()> {
        let project = self.load(&[]).await?;
        let steps = project.upgrade_path(version).await?;
        for (number, step) in (1..).zip(&steps).filter(|_| !json.on) {
            let (from, to) = (step.from.as_deref().unwrap_or("?"), step.to.version.as_deref().unwrap_or("?"));
            let line = one_line(&format!("{number}. {}: {from} -> {to}", step.to.include));
            if dry_run { self.console.line(line)? } else { self.console.note(&line) }
        }
        let options = self.options(wait)?;
        let mut plan = None;
        let mut applied = vec![];
        match (steps.is_empty(), dry_run) {
            (true, _) => {}
            (false, true) => plan = Some(self.interruptible(project.plan_upgrade(&steps, &options)).await?),
            (false, false) => applied = project.upgrade(&steps, &options).await?,
        }
        self.console.finish();
        if json.on {
            return self.console.json(&json!({"steps": steps, "plan": plan, "applied": applied}));
        }
        if steps.is_empty() {
            return self.summary("There is no newer release to upgrade to.");
        }
        if let Some(plan) = &plan {
            let caveat = "\nFrom what runs to the last of these. Each earlier one runs its own steps too.\n\n";
            self.console.write(if steps.len() > 1 { caveat } else { "\n" })?;
            self.print_plan(plan, json)?;
        }
        applied.iter().try_for_each(|applied| self.applied(project.deployment(), applied, json))
    }
}

/// `charts` is set if they were checked.
pub(super) fn version(charts: Option<Vec<ChartUpdates>>, json: Json, console: &Console) -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    match &charts {
        None if json.on => console.json(&json!({"version": version})),
        Some(charts) if json.on => console.json(&json!({"version": version, "charts": charts})),
        None => console.line(format!("octoctl {version}")),
        Some(charts) if charts.is_empty() => {
            console.line(format!("octoctl {version}\nNo include of the stack has `versions`."))
        }
        Some(charts) => {
            let rows = charts.iter().map(|ChartUpdates { chart, newer, .. }| {
                let newer = if newer.is_empty() {
                    toned("up to date", Tone::Good)
                } else {
                    toned(newer.join(", "), Tone::Busy)
                };
                [
                    cell(&chart.include),
                    cell(chart.version.as_deref().unwrap_or("?")),
                    cell(chart.range.as_deref().unwrap_or_default()),
                    newer,
                ]
            });
            console.write(format!(
                "octoctl {version}\n{}",
                table(["CHART", "VERSION", "RANGE", "NEWER"], rows, console.palette())
            ))
        }
    }
}
