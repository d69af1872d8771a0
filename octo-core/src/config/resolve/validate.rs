//! The rules that span several keys of a resolved stack.

use std::collections::{HashMap, VecDeque};

use petgraph::algo::{kosaraju_scc, toposort};
use petgraph::graph::{DiGraph, NodeIndex};

use crate::checks::{BuiltIn, NAMES};
use crate::config::limits::Reports;
use crate::config::load::Merged;
use crate::config::normalize::NAME_RULE;
use crate::config::{brief, chain};
use crate::deferred::{self, Value};
use crate::model::{Action, Param, ParamKind, Service, Span, Stack};
use crate::text::{is_name, suggest};
use crate::{Error, Result};
use std::path::Path;

const SHELLS: [&str; 6] = ["sh", "bash", "dash", "ash", "zsh", "ksh"];

struct Checker<'a> {
    stack: &'a Stack,
    merged: &'a Merged,
    reports: &'a mut Reports,
}

pub(super) fn check(stack: &Stack, merged: &Merged, reports: &mut Reports) {
    let mut checker = Checker { stack, merged, reports };
    for (name, service) in &stack.services {
        checker.service(name, service);
    }
    let instances: u64 = stack.services.values().map(|service| u64::from(service.replicas())).sum();
    let too_many = format!("the services have {instances} replicas together, and a stack can't have more than 20,000");
    checker.require(instances <= crate::config::limits::INSTANCES, &["services"], &too_many);
    checker.cycles();
    checker.container_names();
    checker.resources();
    for notify in &stack.octoctl.notify {
        let fault = notify.webhook.is_some() == notify.tool.is_some();
        checker.require(!fault, &["octoctl", "notify"], "an item of `notify` needs either `webhook` or `tool`");
    }
    if let Some(store) = &stack.octoctl.secrets {
        checker.require(!store.tool.is_empty(), &["octoctl", "secrets"], "`octoctl.secrets` needs a `tool`");
        checker.names_services(&store.depends, &["octoctl", "secrets", "depends"]);
    }
    for (name, secret) in &stack.secrets {
        let alphabet = secret.generate.as_ref().and_then(|generate| generate.alphabet.as_deref());
        let varies = |text: &str| text.chars().any(|c| !text.starts_with(c)) && !deferred::is_deferred(text);
        checker.require(
            alphabet.is_none_or(varies),
            &["secrets", name, "generate"],
            "`alphabet` needs at least two characters",
        );
    }
}

impl Checker<'_> {
    fn report(&mut self, path: &[&str], outcome: Result<()>) {
        self.reports.keep(outcome.map_err(|error| error.at(self.merged.place(path))));
    }

    fn require(&mut self, holds: bool, path: &[&str], message: &str) {
        self.report(path, if holds { Ok(()) } else { Err(Error::config(message)) });
    }

    fn names_services(&mut self, names: &[String], path: &[&str]) {
        let is_declared =
            |name: &&String| self.merged.tree.get("services").is_some_and(|all| all.entry(name).is_some());
        if let Some(name) = names.iter().find(|name| !is_declared(name)).filter(|_| !self.reports.is_full()) {
            self.report(
                path,
                self.stack.service(&brief(name)).map(drop).map_err(|error| error.with_kind(crate::ErrorKind::Config)),
            );
        }
    }

    fn service(&mut self, name: &str, service: &Service) {
        self.mount_points(name, service);
        self.variable_names(name, service);
        let path = |key| ["services", name, key];
        let counts_agree = agree(service.scale, service.deploy.replicas);
        self.require(counts_agree, &path("scale"), "`scale` and `deploy.replicas` differ; keep one of them");
        let is_single = service.container_name.is_none() || service.replicas() <= 1;
        self.require(is_single, &path("container_name"), "a service with a `container_name` can have only one replica");
        let has_one_way = service.network_mode.is_none() || service.networks.is_empty();
        self.require(has_one_way, &path("network_mode"), "a service can't have both `network_mode` and `networks`");
        let is_policy = |policy: &str| {
            ["always", "never", "missing", "build", "refresh", "daily", "weekly"].contains(&policy)
                || policy.strip_prefix("every_").is_some_and(|span| span.parse::<Span>().is_ok())
        };
        let message = "`pull_policy` is one of always, never, missing, build, daily, weekly and every_DURATION";
        self.require(service.pull_policy.as_deref().is_none_or(is_policy), &path("pull_policy"), message);
        let hooks_run = service.post_start.iter().chain(&service.pre_stop).all(|hook| !hook.command.is_empty());
        self.require(hooks_run, &["services", name], "a hook needs a `command`");

        let limits = service.deploy.resources.limits.clone().unwrap_or_default();
        let reserved = service.deploy.resources.reservations.as_ref().and_then(|reserved| reserved.memory);
        for (key, other, agree) in [
            ("cpus", "limits.cpus", agree(service.cpus, limits.cpus)),
            ("mem_limit", "limits.memory", agree(service.mem_limit, limits.memory)),
            ("pids_limit", "limits.pids", agree(service.pids_limit, limits.pids)),
            ("mem_reservation", "reservations.memory", agree(service.mem_reservation, reserved)),
        ] {
            if !agree {
                let error = Error::config(format!("`{key}` and `deploy.resources.{other}` differ"));
                self.report(&path(key), Err(error.with_hint("keep one of them")));
            }
        }
        if let Some(build) = &service.build {
            let has_one = build.dockerfile.is_none() || build.dockerfile_inline.is_none();
            self.require(has_one, &path("build"), "a build can't have both `dockerfile` and `dockerfile_inline`");
            let fits = |platform| build.platforms.is_empty() || build.platforms.contains(platform);
            let message = "`build.platforms` must include the service's `platform`";
            self.require(service.platform.as_ref().is_none_or(fits), &path("platform"), message);
        }

        let own = &service.octocompose;
        for (key, steps) in [("validate", &own.validate), ("init", &own.init), ("health", &own.health)] {
            for step in steps {
                self.report(&["services", name, "octocompose", key], check_arguments(&step.tool, &step.args));
                self.names_services(&step.stops, &["services", name, "octocompose", key]);
            }
        }
        for (key, action) in &own.actions {
            self.report(&["services", name, "octocompose", "actions", key], check_action(action));
            for (param_name, param) in &action.params {
                let path = ["services", name, "octocompose", "actions", key, "params", param_name];
                self.report(&path, check_default(param));
                let runs_alone = action.schedule.is_some() || !action.on.is_empty();
                self.require(
                    param.default.is_some() || !runs_alone,
                    &path,
                    "an action that runs by itself needs a `default` for each parameter",
                );
            }
        }
    }

    fn mount_points(&mut self, name: &str, service: &Service) {
        for path in service.tmpfs.iter().filter_map(|entry| entry.split(':').next()) {
            if service.volumes.iter().any(|mount| Path::new(&mount.target) == Path::new(path)) {
                let error = Error::config(format!("`tmpfs` and `volumes` both mount something at {}", brief(path)));
                let hint = format!("to replace a volume, write {{type: tmpfs, target: {}}} in `volumes`", brief(path));
                self.report(&["services", name, "tmpfs"], Err(error.with_hint(hint)));
            }
        }
    }

    fn variable_names(&mut self, name: &str, service: &Service) {
        for variable in service.environment.keys().filter(|variable| variable.trim() != *variable) {
            let warning = Error::config(format!("the name of the variable `{}` has a space", brief(variable)));
            let place = self.merged.place(&["services", name, "environment", variable]);
            self.reports.warn(warning.at(place).with_hint("write NAME=VALUE, with no space around the `=`"));
        }
    }

    fn container_names(&mut self) {
        let mut owners = HashMap::new();
        for (name, service) in &self.stack.services {
            let Some(wanted) = &service.container_name else { continue };
            let path = ["services", name, "container_name"];
            let fault = match owners.insert((&service.octocompose.target, wanted), name) {
                _ if !is_name(wanted) => {
                    Error::config(format!("`{}` is not a valid name", brief(wanted))).with_hint(NAME_RULE)
                }
                Some(other) => Error::config(format!("`{name}` and `{other}` have the same `container_name`"))
                    .with_hint("change or remove one"),
                None => continue,
            };
            self.report(&path, Err(fault));
        }
    }

    fn resources(&mut self) {
        let Stack { networks, volumes, secrets, configs, .. } = self.stack;
        let names = networks.iter().map(|(key, network)| ("networks", key, &network.name));
        let names = names.chain(volumes.iter().map(|(key, volume)| ("volumes", key, &volume.name)));
        let names = names.chain(secrets.iter().map(|(key, secret)| ("secrets", key, &secret.name)));
        for (section, key, name) in names.chain(configs.iter().map(|(key, config)| ("configs", key, &config.name))) {
            // Some drivers take names with slashes, but none may lead out of a folder or a URL.
            let escapes = name.split('/').any(|part| ["", ".", ".."].contains(&part));
            let is_safe = !escapes && !name.contains(char::is_control) && !deferred::is_deferred(name);
            self.require(is_safe, &[section, key, "name"], "a name can't be a path, or hold control codes");
        }
        for (key, volume) in volumes.iter().filter(|(_, volume)| volume.external) {
            let is_bare = volume.driver.is_none() && volume.driver_opts.is_empty() && volume.labels.is_empty();
            let message = "an external volume is made elsewhere, so it can't have a driver or labels";
            self.require(is_bare, &["volumes", key, "external"], message);
        }
        let for_swarm = [("secrets", "driver"), ("secrets", "driver_opts"), ("secrets", "template_driver")];
        let of_secrets =
            for_swarm.into_iter().flat_map(|(section, key)| secrets.keys().map(move |name| [section, name, key]));
        for path in of_secrets.chain(configs.keys().map(|name| ["configs", name, "template_driver"])) {
            if self.merged.tree.find(&path).is_some() {
                let warning = self.merged.error(&path, format!("`{}` is ignored", path[2]));
                self.reports.warn(warning.with_hint("it is for Docker Swarm; remove it"));
            }
        }
    }

    fn cycles(&mut self) {
        let mut graph = DiGraph::<&str, ()>::new();
        let nodes: HashMap<&str, NodeIndex> =
            self.stack.services.keys().map(|name| (name.as_str(), graph.add_node(name))).collect();
        for (name, service) in &self.stack.services {
            for needed in service.depends_on.keys().filter_map(|needed| nodes.get(needed.as_str())) {
                graph.add_edge(nodes[name.as_str()], *needed, ());
            }
        }
        if toposort(&graph, None).is_ok() {
            return;
        }
        let is_cycle = |group: &Vec<NodeIndex>| group.len() > 1 || graph.contains_edge(group[0], group[0]);
        for start in
            kosaraju_scc(&graph).into_iter().filter(is_cycle).filter_map(|group| group.into_iter().min()).take(10)
        {
            let names: Vec<String> =
                shortest_cycle(&graph, start).into_iter().map(|node| graph[node].to_owned()).collect();
            let error = Error::config(format!("these services wait for each other: {}", chain(&names)));
            let path = ["services", graph[start], "depends_on", &names[1]];
            self.report(&path, Err(error.with_hint("remove one of the dependencies or relations")));
        }
    }
}

fn agree<T: PartialEq>(first: Option<T>, second: Option<T>) -> bool {
    first.zip(second).is_none_or(|(first, second)| first == second)
}

/// From `start` back to it.
fn shortest_cycle(graph: &DiGraph<&str, ()>, start: NodeIndex) -> Vec<NodeIndex> {
    let (mut came_from, mut queue) = (HashMap::new(), VecDeque::from([start]));
    while let Some(node) = queue.pop_front().filter(|_| !came_from.contains_key(&start)) {
        for next in graph.neighbors(node) {
            came_from.entry(next).or_insert_with(|| {
                queue.push_back(next);
                node
            });
        }
    }
    let back = std::iter::successors(came_from.get(&start).copied(), |node| (*node != start).then(|| came_from[node]));
    let mut cycle: Vec<_> = std::iter::once(start).chain(back).collect();
    cycle.reverse();
    cycle
}

fn check_arguments(tool: &str, args: &[String]) -> Result<()> {
    // What is made from a secret or a parameter may be anything, and so may what `config show` put in its place.
    let is_open = |value: &Value| value.is_secret() || matches!(value, Value::Param(_));
    if !NAMES.contains(&tool) || args.iter().any(|arg| arg.contains('<') || deferred::values(arg).iter().any(is_open)) {
        return Ok(());
    }
    let stand_in = |value: &Value| Some(if let Value::Port(port) = value { port.to_string() } else { "0".to_owned() });
    let args = args.iter().map(|arg| deferred::expand(arg, &stand_in)).collect::<Result<Vec<_>>>()?;
    BuiltIn::parse(tool, &args).map(drop)
}

fn check_action(action: &Action) -> Result<()> {
    if action.command.is_empty() == action.tool.is_none() {
        return Err(Error::config("an action needs either `command` or `tool`"));
    }
    action.schedule.as_deref().map(str::parse::<crate::cron::Rule>).transpose()?;
    check_arguments(action.tool.as_deref().unwrap_or_default(), &action.args)?;
    let has_param = |script: &&String| deferred::values(script).iter().any(|value| matches!(value, Value::Param(_)));
    if [&action.command, &action.args]
        .into_iter()
        .filter_map(|words| shell_script(words))
        .any(|script| has_param(&script))
    {
        return Err(Error::config("a parameter can't stand in a shell's script, where it would be run as code")
            .with_hint("read \"$$OCTO_PARAM_NAME\", or pass it after the script: [sh, -c, 'echo \"$$1\"', sh, \"{{.params.name}}\"]"));
    }
    Ok(())
}

/// The script, if `words` run a shell with `-c`.
fn shell_script(words: &[String]) -> Option<&String> {
    let is_shell = |word: &String| SHELLS.contains(&word.rsplit('/').next().unwrap_or(word));
    let mut rest = words.iter().skip_while(|word| !is_shell(word)).skip(1);
    rest.find(|word| word.starts_with('-') && !word.starts_with("--") && word.contains('c'))?;
    rest.find(|word| !word.starts_with('-'))
}

fn check_default(param: &Param) -> Result<()> {
    let Some(default) = param.default.as_deref().filter(|text| !deferred::is_deferred(text)) else { return Ok(()) };
    let fits = match param.kind {
        ParamKind::String => true,
        ParamKind::Integer => default.parse::<i64>().is_ok(),
        ParamKind::Number => default.parse::<f64>().is_ok(),
        ParamKind::Boolean => default.parse::<bool>().is_ok(),
    };
    if !fits {
        return Err(Error::config(format!("the default `{}` is not of type {}", brief(default), param.kind)));
    }
    if !param.choices.is_empty() && !param.choices.iter().any(|choice| choice == default) {
        let hint = suggest(default, param.choices.iter().map(String::as_str));
        return Err(Error::config(format!("the default `{}` is not in `enum`", brief(default))).with_hint(hint));
    }
    Ok(())
}
