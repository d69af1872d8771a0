//! Reads a command line as Compose does, where clap alone would not.

use clap::builder::BoolishValueParser;
use clap::{ArgAction, CommandFactory, FromArgMatches};

use super::args::{Cli, Command};
use crate::args::advice;

/// Exits on bad usage, and after printing help.
pub fn command_line(words: &[String]) -> Cli {
    Cli::parse_words(&[&["compose".to_owned()], words].concat()).unwrap_or_else(|error| {
        let error = advice::without_destructive_guesses(error);
        let _ = error.print();
        std::process::exit(error.use_stderr().into())
    })
}

impl Cli {
    /// `words` begin with the program's name.
    fn parse_words(words: &[String]) -> Result<Self, clap::Error> {
        // All that follows a service is its command's. clap would take flags of its own out of that.
        let is_flag = |at: usize| words[at].starts_with('-');
        let verb = words.iter().position(|word| word == "run" || word == "exec").unwrap_or(words.len());
        let starts = (verb + 2..words.len()).filter(|at| !is_flag(at - 1) && is_flag(*at) && words[*at] != "--");
        let mut readings = starts.filter_map(|at| {
            let cli = Self::parse_as_given(&[&words[..at], &["--".to_owned()], &words[at..]].concat()).ok()?;
            let command = match &cli.command {
                Some(Command::Run(run)) => &run.run.command,
                Some(Command::Exec(exec)) => &exec.command,
                _ => return None,
            };
            (*command == words[at..]).then_some(cli)
        });
        readings.next().map_or_else(|| Self::parse_as_given(words), Ok)
    }

    fn parse_as_given(words: &[String]) -> Result<Self, clap::Error> {
        match with_boolean_values(Self::command()).try_get_matches_from(words) {
            Ok(matches) => Self::from_arg_matches(&matches),
            // The help is easier to read without those values.
            Err(error) if !error.use_stderr() => {
                Err(Self::command().try_get_matches_from(words).err().unwrap_or(error))
            }
            Err(error) => Err(error),
        }
    }
}

/// Lets each switch take `=true` or `=false`, as Compose's do.
fn with_boolean_values(command: clap::Command) -> clap::Command {
    let valued = |arg: clap::Arg| {
        if !matches!(arg.get_action(), ArgAction::SetTrue) {
            return arg;
        }
        let arg = if arg.get_default_values().is_empty() { arg.default_value("false") } else { arg };
        let arg = arg.action(ArgAction::Set).value_parser(BoolishValueParser::new()).required(false);
        arg.num_args(0..=1).require_equals(true).default_missing_value("true")
    };
    command.mut_args(valued).mut_subcommands(with_boolean_values)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Command {
        Cli::parse_words(&Vec::from_iter(line.split(' ').map(str::to_owned))).unwrap().command.unwrap()
    }

    #[test]
    fn the_definition_is_consistent() {
        Cli::command().debug_assert();
        with_boolean_values(Cli::command()).debug_assert();
    }

    #[test]
    fn switches_cluster_repeat_and_take_values() {
        let Command::Rm(rm) = parse("compose rm -fsv -f --stop=false web") else { panic!("not rm") };
        assert_eq!((rm.force, rm.stop, rm.volumes, rm.services.names.len()), (true, false, true, 1));
    }

    #[test]
    fn flags_after_the_service_belong_to_its_command() {
        let Command::Run(run) = parse("compose run --rm web -v -d --help") else { panic!("not run") };
        assert_eq!((run.detach, run.run.command.join(" ")), (false, "-v -d --help".into()));
    }
}
