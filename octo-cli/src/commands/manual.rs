//! Completions, manual pages and the reference, all made from the definition of the command line.

use std::path::Path;

use clap::{Command, CommandFactory};
use octo_core::{Error, Result};

use crate::args::{ANYWHERE, Cli};
use crate::console::Console;

pub(super) fn completions(shell: clap_complete::Shell, console: &Console) -> Result<()> {
    // The generators would offer hidden commands too.
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set());
    let mut command =
        Command::new("octoctl").version(env!("CARGO_PKG_VERSION")).args(all.get_arguments()).subcommands(shown);
    let mut script = vec![];
    clap_complete::generate(shell, &mut command, "octoctl", &mut script);
    console.write(script)
}

pub(super) fn pages(dir: &Path, console: &Console) -> Result<()> {
    let written = std::fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(Cli::command(), dir));
    written.map_err(|cause| Error::io("write to", dir, &cause))?;
    console.note(&format!("Wrote the manual pages to {}.", dir.display()));
    Ok(())
}

/// The help of every command, as Markdown.
pub(super) fn reference() -> String {
    let mut root = Cli::command().term_width(110).disable_help_subcommand(true);
    root.build();
    let mut text = String::new();
    describe(&mut root, "octoctl", &mut text);
    text
}

fn describe(command: &mut Command, path: &str, text: &mut String) {
    let help = command.render_help().to_string();
    // The options that every command has are given once.
    let help = help.split_once(ANYWHERE).filter(|_| path.contains(' ')).map_or(help.as_str(), |(own, _)| own);
    let lines: Vec<_> = help.trim_end().lines().map(str::trim_end).collect();
    *text += &format!("\n### {path}\n\n```text\n{}\n```\n", lines.join("\n"));
    for child in command.get_subcommands_mut().filter(|child| !child.is_hide_set()) {
        describe(child, &format!("{path} {}", child.get_name()), text);
    }
}
