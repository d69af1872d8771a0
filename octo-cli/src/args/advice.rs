//! Tips for command lines that were written for Docker Compose or supervisorctl, or in the wrong order.

use clap::CommandFactory;
use clap::error::{ContextKind, ContextValue, ErrorKind};

use super::Cli;

/// `error`, with our own tip where there is one.
pub fn improve(mut error: clap::Error) -> clap::Error {
    let text = |kind| error.get(kind).map(ContextValue::to_string).unwrap_or_default();
    let tip = match error.kind() {
        ErrorKind::UnknownArgument => for_flag(&text(ContextKind::InvalidArg), &text(ContextKind::Usage)),
        ErrorKind::InvalidSubcommand => for_command(&text(ContextKind::InvalidSubcommand)),
        _ => None,
    };
    if let Some(tip) = tip {
        error.remove(ContextKind::SuggestedArg);
        error.remove(ContextKind::SuggestedSubcommand);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    without_destructive_guesses(error)
}

/// A similar spelling is no reason to suggest what ends or deletes something.
pub fn without_destructive_guesses(mut error: clap::Error) -> clap::Error {
    const DESTRUCTIVE: [&str; 12] = [
        "down",
        "forget",
        "kill",
        "rm",
        "rollback",
        "rotate",
        "stop",
        "--force",
        "--remove-orphans",
        "--renew-anon-volumes",
        "--rmi",
        "--volumes",
    ];
    for kind in [ContextKind::SuggestedSubcommand, ContextKind::SuggestedArg, ContextKind::Suggested] {
        let guesses = error.get(kind).map(ContextValue::to_string).unwrap_or_default();
        // clap puts its guesses in single quotes where it writes a whole tip.
        let mut words =
            guesses.split([' ', ',', '\'']).filter(|_| kind != ContextKind::Suggested || guesses.contains("exists"));
        if words.any(|word| DESTRUCTIVE.iter().any(|it| word.starts_with(it))) {
            error.remove(kind);
        }
    }
    error
}

fn for_flag(flag: &str, usage: &str) -> Option<String> {
    let stops = ["stop", "restart", "down"].iter().any(|command| usage.contains(&format!("octoctl {command}")));
    Some(match flag {
        "-t" | "--timeout" if stops => {
            "each service has its `stop_grace_period`, and `octoctl compose` takes this flag".into()
        }
        "--scale" => "use `octoctl scale SERVICE=COUNT`".into(),
        _ if Cli::command().get_arguments().any(|arg| is_flag(arg, flag)) => {
            format!("it stands before the command: `octoctl {flag} VALUE COMMAND`")
        }
        _ if compose_has(usage, flag) => "`octoctl compose` has Docker Compose's flags, and its defaults".into(),
        _ => return None,
    })
}

/// Whether Compose's command of the same name has the flag.
fn compose_has(usage: &str, flag: &str) -> bool {
    let compose = crate::compose::args::Cli::command();
    let is_meant = |name: &str| {
        usage.contains(&format!("octoctl {name}"))
            || (name == "up" && usage.contains("octoctl start"))
            || (name == "ps" && usage.contains("octoctl status"))
    };
    compose
        .get_subcommands()
        .filter(|command| is_meant(command.get_name()))
        .flat_map(clap::Command::get_arguments)
        .any(|arg| is_flag(arg, flag))
}

fn is_flag(arg: &clap::Arg, flag: &str) -> bool {
    let spellings = [arg.get_short().map(|short| format!("-{short}")), arg.get_long().map(|long| format!("--{long}"))];
    spellings.into_iter().flatten().any(|spelling| spelling == flag)
}

fn for_command(word: &str) -> Option<String> {
    if crate::compose::args::Cli::command().find_subcommand(word).is_some() {
        return Some(format!("use `octoctl compose {word}`"));
    }
    let ours = match word {
        "apply" | "deploy" | "update" => "start",
        "diff" | "reread" => "plan",
        "reload" => "signal HUP SERVICE",
        "pid" => "status",
        "tail" => "logs",
        "validate" => "config validate",
        _ => return None,
    };
    Some(format!("use `octoctl {ours}`"))
}
