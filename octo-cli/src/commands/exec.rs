//! `exec`, `run` and `action`.

use std::slice;

use octo_core::config::{parse_mount, split_words};
use octo_core::engine::ExecOptions;
use octo_core::model::Map;
use octo_core::operator::Io;
use octo_core::{Deployment, Environment, Error, Project, Result};

use super::Session;
use crate::args::{Attach, Json, Run};
use crate::console::style::{Tone, one_line};
use crate::console::terminal::Restore;
use crate::signals;

impl Session {
    pub(super) async fn exec(&self, attach: &Attach, index: Option<u32>, argv: &[String]) -> Result<u8> {
        let deployment = self.attach(slice::from_ref(&attach.service)).await?;
        let mut options = self.exec_options(attach, argv)?;
        options.index = index;
        self.exec_in(&deployment, attach, &options).await
    }

    pub async fn exec_in(&self, deployment: &Deployment, attach: &Attach, options: &ExecOptions) -> Result<u8> {
        let (io, _restore) = self.io_for(attach)?;
        self.interruptible(deployment.exec(options, io)).await.map(exit_status)
    }

    pub(super) async fn run_once(&self, run: &Run) -> Result<u8> {
        let project = self.load(slice::from_ref(&run.attach.service)).await?;
        self.run_in(&project, &run.attach, self.run_options(run)?).await
    }

    pub async fn run_in(&self, project: &Project, attach: &Attach, mut options: ExecOptions) -> Result<u8> {
        let (io, _restore) = self.io_for(attach)?;
        options.signals = signals::to_pass_on(&self.console)?;
        // A live display would be drawn over the command's own screen.
        self.console.plain();
        project.run(&options, io).await.map(exit_status)
    }

    fn io_for(&self, attach: &Attach) -> Result<(Io, Restore)> {
        let (mut io, restore) = self.console.attach(!attach.no_tty && attach.tty && attach.interactive)?;
        io.stdin.take_if(|_| !attach.interactive);
        Ok((io, restore))
    }

    pub fn run_options(&self, run: &Run) -> Result<ExecOptions> {
        let mut options = self.exec_options(&run.attach, &run.command)?;
        options.no_deps = run.no_deps;
        options.one_off.entrypoint = run.entrypoint.as_deref().map(split_words).transpose()?;
        options.one_off.service_ports = run.service_ports;
        for text in &run.volume {
            options.one_off.volumes.push(parse_mount(text, &self.source.dir, self.engine.environment())?);
        }
        Ok(options)
    }

    pub fn exec_options(&self, attach: &Attach, argv: &[String]) -> Result<ExecOptions> {
        let mut options = ExecOptions::default();
        options.service.clone_from(&attach.service);
        options.command.argv = argv.to_vec();
        options.command.user.clone_from(&attach.user);
        options.command.working_dir.clone_from(&attach.workdir);
        options.command.env = variables(&attach.env, self.engine.environment());
        if options.command.env.contains_key("") {
            return Err(Error::usage("`-e` needs a variable's name").with_hint("write `-e NAME=VALUE`"));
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

/// `NAME=VALUE` words. A name alone has the caller's value, if any.
pub(super) fn variables(words: &[String], caller: &Environment) -> Map<String> {
    let pairs = words.iter().filter_map(|word| word.split_once('=').or_else(|| Some((word, caller.get(word)?))));
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// A status that doesn't fit must not turn into success.
pub fn exit_status(code: i32) -> u8 {
    code.try_into().unwrap_or(u8::MAX)
}
