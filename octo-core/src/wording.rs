//! Hints are written with octoctl's commands and flags. Any other program gets the library's names for them.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use regex_lite::{Captures, Regex};

static IS_COMMAND_LINE: AtomicBool = AtomicBool::new(false);

/// A command with its arguments, a flag with its value, or a bare flag of ours.
static MENTION: LazyLock<Regex> = LazyLock::new(|| {
    let bare = r"\B(?:--(?:force|profile|operator|env-file|env|remove-orphans|insecure|reveal)|--set(?: [\w.]+=\w+)?|-p|-[cf] FILE)";
    Regex::new(&format!(r"`(?:octoctl |-)[^`]*`|{bare}\b")).expect("the pattern is valid")
});

/// The first row counts whose command begins the mention, and whose flags are all in it.
const NAMES: &[(&str, &str)] = &[
    ("octoctl autostart", "`Deployment::set_autostart`"),
    ("octoctl build --push", "`Project::push`"),
    ("octoctl build", "`Project::prepare`"),
    ("octoctl config show", "`Project::show` with `reveal`"),
    ("octoctl controller manifests", "`Controller::manifests`"),
    ("octoctl copies prune", "`Deployment::remove_copy`"),
    ("octoctl copies", "`Engine::copies`"),
    ("octoctl cp", "`Deployment::copy_in`"),
    ("octoctl dev", "`Project::develop`"),
    ("octoctl down --volumes", "`Deployment::take_down` with `volumes`"),
    ("octoctl down", "`Deployment::take_down`"),
    ("octoctl events", "`Deployment::events`"),
    ("octoctl exec", "`Deployment::exec`"),
    ("octoctl forget", "`Deployment::forget_target`"),
    ("octoctl forward", "`Deployment::reach`"),
    ("octoctl history", "`Deployment::history`"),
    ("octoctl logs", "`Deployment::logs`"),
    ("octoctl ls", "`Engine::deployments_at`"),
    ("octoctl port", "`Deployment::reach`"),
    ("octoctl pull", "`Project::prepare`"),
    ("octoctl render --as=stack --reveal", "`Project::render_stack` with `reveal`"),
    ("octoctl render --as=stack", "`Project::render_stack`"),
    ("octoctl render", "`Project::render`"),
    ("octoctl restart", "`Deployment::restart`"),
    ("octoctl rollback --force", "`Deployment::rollback` with `force`"),
    ("octoctl rollback", "`Deployment::rollback`"),
    ("octoctl run", "`Project::run`"),
    ("octoctl scale", "`Project::apply` with `scale`"),
    ("octoctl secrets rotate", "`Project::apply` with `rotate` and `force_rotate`"),
    ("octoctl start --force", "`Project::apply` with `force`"),
    ("octoctl start --wait-lock", "`ApplyOptions::wait_lock`"),
    ("octoctl start", "`Project::apply`"),
    ("octoctl status --watch", "`Deployment::watch_status`"),
    ("octoctl status", "`Deployment::status`"),
    ("octoctl stop --force", "`Deployment::stop` with `force`"),
    ("octoctl stop", "`Deployment::stop`"),
    ("octoctl trust add", "`Trust::add`"),
    ("octoctl trust list", "`Trust::list`"),
    ("octoctl version --check", "`Project::updates`"),
    ("octoctl --set", "`Source::set` and `Deployment::take_down`"),
    ("--copy", "`Source::copy`"),
    ("--env-file", "`Source::env_files`"),
    ("--env", "`Source::env`"),
    ("--force", "the option `force`"),
    ("--insecure", "`Source::insecure`"),
    ("--no-recreate", "`ApplyOptions::no_recreate`"),
    ("--operator", "`Source::operator`"),
    ("--param", "it to `params`"),
    ("--profile", "`Source::profiles`"),
    ("--remove-orphans", "the option `remove_orphans`"),
    ("--reveal", "`reveal`"),
    ("--set", "`Source::set`"),
    ("--timeout", "`ApplyOptions::timeout`"),
    ("-c", "`StackFile::Config`"),
    ("-f", "`StackFile::Compose`"),
    ("-p", "`Source::project`"),
];

/// Says that this process is octoctl, whose hints stay as they are written.
pub fn keep_commands() {
    IS_COMMAND_LINE.store(true, Ordering::Relaxed);
}

/// `hint` in the words of whoever has called the library.
pub fn for_caller(hint: &str) -> String {
    if IS_COMMAND_LINE.load(Ordering::Relaxed) { hint.to_owned() } else { for_library(hint) }
}

fn for_library(hint: &str) -> String {
    let rename = |found: &Captures<'_>| renamed(found[0].trim_matches('`')).unwrap_or_else(|| found[0].to_owned());
    MENTION.replace_all(hint, rename).into_owned()
}

/// It keeps the arguments: without its service, a `down` would be about all of them.
fn renamed(mention: &str) -> Option<String> {
    let mention = mention.replace("--as stack", "--as=stack");
    let words = Vec::from_iter(mention.split(' '));
    let is_flag = |word: &&str| word.starts_with('-');
    NAMES.iter().find_map(|(row, name)| {
        let (flags, command): (Vec<&str>, Vec<&str>) = row.split(' ').partition(is_flag);
        let rest =
            words.strip_prefix(command.as_slice()).filter(|rest| flags.iter().all(|flag| rest.contains(flag)))?;
        let is_argument = |word: &&str| !is_flag(word) && !word.bytes().all(|byte| byte.is_ascii_uppercase());
        Some(match Vec::from_iter(rest.iter().copied().filter(is_argument)).join(" ") {
            arguments if arguments.is_empty() => (*name).to_owned(),
            arguments => format!("{name} (for `{arguments}`)"),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_and_flags_become_the_librarys_names() {
        let cases = [
            ("run `octoctl rollback 3 --force`", "run `Deployment::rollback` with `force` (for `3`)"),
            ("`octoctl down --volumes dev`", "`Deployment::take_down` with `volumes` (for `dev`)"),
            ("`octoctl render --as stack`", "`Project::render_stack`"),
            (
                "choose one with --profile, or add `-p shop`",
                "choose one with `Source::profiles`, or add `Source::project` (for `shop`)",
            ),
            ("check the value of --env or OCTO_ENV", "check the value of `Source::env` or OCTO_ENV"),
        ];
        for (written, told) in cases {
            assert_eq!(for_library(written), told);
        }
        for other in ["set `octoctl.operator`", "write it as sh -c '…'", "`systemctl --user start`", "`--platform x`"]
        {
            assert_eq!(for_library(other), other);
        }
    }

    #[test]
    fn every_command_that_a_library_mentions_has_a_name() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        let libraries = ["octo-core", "octo-plugin", "octo-op-baremetal", "octo-op-docker", "octo-op-k8s"];
        let files = libraries.iter().flat_map(|name| ignore::Walk::new(root.join(name).join("src")).flatten());
        let mut mentions = 0;
        for file in files.filter(|file| file.path().is_file() && !file.path().ends_with(file!())) {
            let source = std::fs::read_to_string(file.path()).unwrap_or_default();
            for line in source.lines().filter(|line| line.contains("`octoctl ") && !line.trim().starts_with("//")) {
                assert!(!for_library(line).contains("`octoctl "), "{}: {line}", file.path().display());
                mentions += 1;
            }
        }
        assert!(mentions > 0);
    }
}
