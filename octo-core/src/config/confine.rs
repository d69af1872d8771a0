//! What a stack may not do when its author is not trusted with this host.
//!
//! Such a stack is loaded with no variables, and every read of a file or path asks [`refused`] first. What is left
//! is checked here: each file as it is read, and then the whole stack.

use super::files::Files;
use super::limits::Reports;
use super::load::Merged;
use super::tree::Node;
use crate::model::Stack;
use crate::{Error, Result, checks};

pub(super) fn refused(deed: &str) -> Error {
    Error::config(format!("a confined stack can't {deed}")).with_hint(
        "it may use images, its own text, generated secrets and those of its namespace, and the built-in checks",
    )
}

/// Refuses the keys that loading itself would act on.
pub(super) fn check_file(document: &Node, files: &Files) -> Result<()> {
    let settings = document.entries_at(&["octoctl"]).filter(|(key, _)| *key != "engine" && !key.starts_with("x-"));
    let settings = settings.map(|(key, node)| (format!("set `octoctl.{}`", super::brief(key)), node));
    let images = ["services", "service", "tools", "tool"];
    let repos = document.entries_at(&["repos"]).filter(|(key, _)| !images.contains(key) && !key.starts_with("x-"));
    let repos = repos.map(|(key, node)| (format!("set `repos.{}`", super::brief(key)), node));
    Error::all(settings.chain(repos).take(10).map(|(deed, node)| files.locate(node.at, refused(&deed))))
}

pub(super) fn check_stack(stack: &Stack, merged: &Merged, reports: &mut Reports) {
    let mut refuse = |found: bool, deed: &str, path: &[&str]| {
        if found {
            reports.error(refused(deed).at(merged.place(path)));
        }
    };
    for (section, repos) in [("services", &stack.repos.services), ("tools", &stack.repos.tools)] {
        for (name, repo) in repos {
            refuse(repo.baremetal.is_some(), "download or build a program", &["repos", section, name, "baremetal"]);
            let builds = repo.docker.as_ref().is_some_and(|image| image.build.is_some());
            refuse(builds, "build an image", &["repos", section, name, "docker", "build"]);
        }
    }
    for (name, secret) in &stack.secrets {
        refuse(secret.is_callers(), "read a secret from the host", &["secrets", name]);
    }
    for (name, config) in &stack.configs {
        refuse(config.environment.is_some(), "take a variable from the host", &["configs", name]);
    }
    for (name, volume) in &stack.volumes {
        refuse(volume.driver_opts.contains_key("device"), "mount a device of the host", &["volumes", name]);
    }
    let has_image =
        |tool: &str| stack.repos.tools.get(tool).and_then(|repo| repo.docker.as_ref()?.image.as_ref()).is_some();
    let is_allowed =
        |tool: &str| tool == "run" || checks::NAMES.contains(&tool) || (has_image(tool) && tool != "vault-client");
    for (name, service) in &stack.services {
        let own = &service.octocompose;
        refuse(service.build.is_some(), "build an image", &["services", name, "build"]);
        refuse(service.use_api_socket, "use the engine's socket", &["services", name, "use_api_socket"]);
        refuse(
            own.systemd.unit.is_some(),
            "stand for a unit of the host",
            &["services", name, "octocompose", "systemd"],
        );
        let joined = stack.rendered.get(name).into_iter().flat_map(|rendered| rendered.joined.values().flatten());
        let steps = || own.validate.iter().chain(&own.init).chain(&own.health).chain(joined.clone());
        let actions = own.actions.values().filter_map(|action| Some((action.tool.as_ref()?, &action.args)));
        for (tool, args) in steps().map(|step| (&step.tool, &step.args)).chain(actions) {
            let path = ["services", name, "octocompose"];
            refuse(!is_allowed(tool), &format!("run the tool `{tool}`, which has no image"), &path);
            // A late value could turn into `--network=unix`, so only ports may be late in a check.
            let is_open = |late: crate::deferred::Value| !matches!(late, crate::deferred::Value::Port(_));
            let is_unix = |arg: &String| {
                arg == "unix" || arg.ends_with("=unix") || crate::deferred::values(arg).into_iter().any(is_open)
            };
            let is_check = checks::NAMES.contains(&tool.as_str());
            refuse(
                is_check && args.iter().any(is_unix),
                "check a Unix socket, or an address that is known late",
                &path,
            );
        }
    }
}
