//! `operator check`: the conformance suite, for an executable operator.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use clap::{Args, Subcommand};
use futures::FutureExt;
use futures::future::BoxFuture;
use octo_core::operator::Context;
use octo_core::plugin::Plugins;
use octo_core::testing::conformance::{Outcome, Report, Suite};
use octo_core::{Error, Result, text};
use octo_plugin::Standard;

use super::Session;
use crate::args::{Json, values};
use crate::console::style::{Tone, one_line, plural};
use crate::console::table::{cell, table, toned};

#[derive(Subcommand)]
pub enum Command {
    /// Test an executable operator against the contract, by running units on its real backend
    Check(Check),
}

#[derive(Args)]
pub struct Check {
    /// The operator's program
    path: PathBuf,
    /// An image with BusyBox's commands, for an operator that runs images
    #[arg(long)]
    image: Option<String>,
    /// One of the operator's keys of `octoctl`
    #[arg(long, value_name = "NAME=VALUE", value_parser = values::assignment)]
    key: Vec<(String, String)>,
    /// A shell command that makes the backend unreachable, for the check `outage`
    #[arg(long, value_name = "COMMAND", requires = "end_outage")]
    begin_outage: Option<String>,
    /// A shell command that brings it back
    #[arg(long, value_name = "COMMAND", requires = "begin_outage")]
    end_outage: Option<String>,
    /// Run only these checks
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    only: Vec<String>,
    /// Leave out these checks
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    skip: Vec<String>,
    /// How long a call may take, and the backend to reach a state
    #[arg(long, value_name = "DURATION", default_value = "90s", value_parser = values::duration)]
    timeout: Duration,
    #[command(flatten)]
    json: Json,
}

impl Session {
    pub(super) async fn operator(&self, Command::Check(check): Command) -> Result<()> {
        let scratch = tempfile::Builder::new().prefix("octo-check-").tempdir();
        let scratch = scratch.map_err(|cause| Error::io("create a folder in", &std::env::temp_dir(), &cause))?;
        let report = self.suite(&check, scratch.path())?.report().await?;
        self.console.finish();
        if check.json.on { self.console.json(&report) } else { self.print_report(&report) }?;
        match report.with_outcome(Outcome::Failed).count() {
            0 => Ok(()),
            failed => Err(Error::failed(format!("{} failed", plural(failed, "check")))),
        }
    }

    fn suite(&self, check: &Check, scratch: &std::path::Path) -> Result<Suite> {
        let environment = self.engine.environment();
        let program = std::path::absolute(&check.path).ok();
        let program = program.and_then(|path| environment.find_program(path.to_str()?, scratch));
        let program = program.ok_or_else(|| {
            Error::usage(format!("{} is not an executable file", check.path.display()))
                .with_hint("give the path of the operator's program, and allow running it with `chmod +x`")
        })?;
        let file = program.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let name = file.strip_prefix("octo-operator-").unwrap_or(&file);

        let mut context = Context::new(format!("check-{}", text::random_id()), scratch, scratch.join("state"));
        context.environment = environment.clone();
        context.keys = check.key.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect();
        context.reporter = self.console.reporter();
        let factory = Standard::new(environment, self.engine.state_dir()).executable_operator(name, program);

        let mut suite = Suite::new(factory, context.clone()).with_patience(check.timeout).only(&check.only);
        for name in &check.skip {
            suite = suite.skipping(name, "it was left out with --skip");
        }
        if let Some(image) = &check.image {
            suite = suite.with_image(image);
        }
        suite = match check.begin_outage.as_ref().zip(check.end_outage.as_ref()) {
            Some((begin, end)) => suite.with_outage(hook(begin, &context), hook(end, &context)),
            None => suite.skipping("outage", "it needs --begin-outage and --end-outage"),
        };
        Ok(suite.with_cancel(self.cancel()?))
    }

    fn print_report(&self, report: &Report) -> Result<()> {
        let palette = self.console.palette();
        let rows = report.checks.iter().map(|verdict| {
            let (tone, note) = match verdict.outcome {
                Outcome::Passed => (Tone::Good, verdict.requires.clone()),
                Outcome::Failed => (Tone::Bad, verdict.requires.clone()),
                _ => (Tone::Faint, verdict.reasons.join("; ")),
            };
            [cell(&verdict.check), toned(verdict.outcome, tone), cell(note)]
        });
        self.console.write(table(["CHECK", "RESULT", "WHAT MUST HOLD, OR WHY IT WAS SKIPPED"], rows, palette))?;
        for verdict in report.with_outcome(Outcome::Failed) {
            self.console.line(format!("\n{}", palette.paint(Tone::Bad, &format!("{} failed:", verdict.check))))?;
            verdict.reasons.iter().try_for_each(|reason| self.console.line(format!("  {}", one_line(reason))))?;
        }
        let count = |outcome| format!("{} {outcome}", report.with_outcome(outcome).count());
        self.console.line(format!("\n{}.", [Outcome::Passed, Outcome::Failed, Outcome::Skipped].map(count).join(", ")))
    }
}

/// Runs the user's shell command. Its output goes to stderr: a daemon that it starts would keep a pipe open.
fn hook(line: &str, context: &Context) -> impl Fn() -> BoxFuture<'static, Result<()>> + use<> {
    let line = line.to_owned();
    let context = context.clone();
    move || {
        let mut shell = tokio::process::Command::new("/bin/sh");
        shell.args(["-c", &line]).stdin(Stdio::null()).stdout(std::io::stderr()).kill_on_drop(true);
        shell.env("OCTO_CHECK_PROJECT", &context.project).env("OCTO_CHECK_STATE_DIR", &context.state_dir);
        let run = async move {
            match shell.status().await.map_err(|cause| Error::failed(format!("can't run /bin/sh: {cause}")))? {
                status if status.success() => Ok(()),
                status => Err(Error::failed(format!("the command ended with {status}"))),
            }
        };
        run.boxed()
    }
}
