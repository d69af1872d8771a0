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
    error
}

fn for_flag(flag: &str, usage: &str) -> Option<String> {
    let is_flag = |arg: &clap::Arg| {
        let spellings =
            [arg.get_short().map(|short| format!("-{short}")), arg.get_long().map(|long| format!("--{long}"))];
        spellings.into_iter().flatten().any(|spelling| spelling == flag)
    };
    let stops = ["stop", "restart", "down"].iter().any(|command| usage.contains(&format!("octoctl {command}")));
    Some(match flag {
        "-t" | "--timeout" if stops => {
            "each service has its `stop_grace_period`, and `stop --force` kills at once".into()
        }
        "--scale" => "use `octoctl scale SERVICE=COUNT`".into(),
        _ if Cli::command().get_arguments().any(is_flag) => {
            format!("it stands before the command: `octoctl {flag} VALUE COMMAND`")
        }
        _ => return None,
    })
}

fn for_command(word: &str) -> Option<String> {
    let ours = match word {
        "apply" | "create" | "deploy" | "reload" | "update" => "start",
        "diff" | "reread" => "plan",
        "kill" => "stop --force",
        "rm" => "down",
        "images" | "pid" | "top" => "status",
        "tail" => "logs",
        "validate" => "config validate",
        _ => return None,
    };
    Some(format!("use `octoctl {ours}`"))
}
