//! `exec`, `run` and `action`.

use std::slice;

use octo_core::engine::ExecOptions;
use octo_core::{Error, Result};

use super::Session;
use crate::args::{Attach, Json};
use crate::console::style::{Tone, one_line};
use crate::signals;

impl Session {
    pub(super) async fn exec(&self, attach: Attach, index: Option<u32>, argv: Vec<String>) -> Result<u8> {
        let deployment = self.attach(slice::from_ref(&attach.service)).await?;
        let (io, _restore) = self.console.attach(!attach.no_tty)?;
        let mut options = self.exec_options(attach, argv)?;
        options.index = index;
        self.interruptible(deployment.exec(&options, io)).await.map(exit_status)
    }

    pub(super) async fn run_once(&self, attach: Attach, no_deps: bool, argv: Vec<String>) -> Result<u8> {
        let project = self.load(slice::from_ref(&attach.service)).await?;
        let (io, _restore) = self.console.attach(!attach.no_tty)?;
        let mut options = self.exec_options(attach, argv)?;
        (options.no_deps, options.cancel) = (no_deps, self.cancel()?);
        signals::cancel_on_hangup(&options.cancel)?;
        // A live display would be drawn over the command's own screen.
        self.console.plain();
        project.run(&options, io).await.map(exit_status)
    }

    fn exec_options(&self, attach: Attach, argv: Vec<String>) -> Result<ExecOptions> {
        let mut options = ExecOptions::default();
        options.service = attach.service;
        (options.command.argv, options.command.user, options.command.working_dir) = (argv, attach.user, attach.workdir);
        for word in &attach.env {
            let inherited = || Some((word.as_str(), self.engine.environment().get(word)?));
            match word.split_once('=').or_else(inherited) {
                Some(("", _)) => {
                    return Err(Error::usage("`-e` needs a variable's name").with_hint("write `-e NAME=VALUE`"));
                }
                Some((name, value)) => drop(options.command.env.insert(name.into(), value.into())),
                None => {}
            }
        }
        Ok(options)
    }

    pub(super) async fn action(
        &self,
        service: &str,
        name: &str,
        params: Vec<(String, String)>,
        json: Json,
    ) -> Result<u8> {
        let deployment = self.attach(&[service.to_owned()]).await?;
        let io = if json.on { self.console.error_output() } else { self.console.output() };
        self.console.plain();
        let run = self.interruptible(deployment.run_action(service, name, &params.into_iter().collect(), io)).await?;
        if json.on {
            self.console.json(&run)?;
        }
        match run.exit_code {
            0 => Ok(0),
            code => Err(Error::failed(format!("the action `{name}` of {service} ended with status {code}"))),
        }
    }

    pub(super) async fn actions(&self, service: &str, json: Json) -> Result<()> {
        let actions = self.attach(&[service.to_owned()]).await?.actions(service).await?;
        if json.on {
            return self.console.json(&actions);
        }
        if actions.is_empty() {
            return self.summary(&format!("{service} has no actions."));
        }
        let described =
            |text: &Option<String>| text.as_ref().map(|text| format!("  {}", one_line(text))).unwrap_or_default();
        for (name, action) in &actions {
            self.console
                .line(self.console.palette().paint(Tone::Strong, &one_line(name)) + &described(&action.description))?;
            let mut lines = vec![];
            for (name, param) in &action.params {
                let kind =
                    if param.choices.is_empty() { param.kind.as_str().to_uppercase() } else { param.choices.join("|") };
                let default = param.default.as_ref().map_or("required".to_owned(), |value| format!("default: {value}"));
                lines.push(format!("--param {name}={kind}{} [{default}]", described(&param.description)));
            }
            lines.extend(action.schedule.iter().map(|rule| format!("runs by the schedule `{rule}`")));
            lines.extend(action.on.iter().map(|moment| format!("runs at {moment}")));
            lines.iter().try_for_each(|line| self.console.line(format!("    {}", one_line(line))))?;
        }
        Ok(())
    }
}

/// A status that doesn't fit must not turn into success.
pub(super) fn exit_status(code: i32) -> u8 {
    code.try_into().unwrap_or(u8::MAX)
}
