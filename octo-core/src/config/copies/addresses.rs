//! Leads the addresses that a copy's files write out to the copy's own ports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::separate::Separation;
use crate::model::{Service, Stack};

static LOCAL_ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:localhost|127\.0\.0\.1|\[::1\]|host\.docker\.internal):(\d+)").expect("the pattern is valid")
});

impl Separation<'_> {
    /// Has each address of the host that is written out lead to the copy's port, in place of the stack's own.
    pub(super) fn redirect_addresses(&self, stack: &mut Stack) {
        let ports = self.copy.ports();
        for (name, service) in &mut stack.services {
            let is_process = self.placement(service).is_some_and(|it| it.layout.is_host());
            redirect_port_variables(service, is_process, &ports);
            let configs = stack.rendered.get_mut(name).into_iter().flat_map(|rendered| rendered.configs.values_mut());
            for text in service.commands_and_values_mut().chain(configs) {
                *text = redirect(text, is_process, &ports);
            }
        }
    }

    /// Warns of a value that leads to a port which is the stack's own, and not this copy's.
    pub(super) fn warn_of_ports(&mut self, stack: &Stack, name: &str) {
        let service = &stack.services[name];
        let is_process = self.placement(service).is_some_and(|it| it.layout.is_host());
        let ports = self.copy.ports();
        let own = BTreeSet::from_iter(service.container_ports().into_iter().map(|(port, _)| port));
        let configs = stack.rendered.get(name).into_iter().flat_map(|rendered| rendered.configs.values().cloned());
        let arguments = service.build.iter().flat_map(|build| build.args.values().flatten().cloned());
        let variables = service.variables().map(|(_, value)| value.to_owned());
        let sections = [
            ("environment", Vec::from_iter(variables)),
            ("command", service.argv()),
            ("configs", configs.collect()),
            ("build", arguments.collect()),
        ];
        for (key, texts) in sections {
            let addressed = texts.iter().flat_map(|text| LOCAL_ADDRESS.captures_iter(text));
            let mut named = BTreeSet::from_iter(addressed.filter_map(|found| found[1].parse::<u16>().ok()));
            if is_process {
                let numbers = texts.iter().flat_map(|text| text.split(|c: char| !c.is_alphanumeric()));
                named.extend(numbers.filter_map(|word| word.parse::<u16>().ok()).filter(|port| own.contains(port)));
            } else if key == "command" || key == "configs" {
                // There a container tells itself where to listen.
                named = &named - &own;
            }
            for (original, moved) in named.iter().filter_map(|port| ports.get_key_value(port)) {
                let message =
                    format!("{name}: its `{key}` names the port {original}, but this copy has {moved} in place of it");
                let hint =
                    "reach a service by its name or through a template; `octoctl port` tells the copy's addresses";
                self.warn(&["services", name, key], message, hint);
            }
        }
    }
}

fn redirect(text: &str, is_process: bool, ports: &BTreeMap<u16, u16>) -> String {
    let redirected = |found: &Captures<'_>| {
        let (host, _) = found[0].rsplit_once(':').unwrap_or_default();
        // A container's loopback is its own.
        let is_hosts = is_process || host == "host.docker.internal";
        let moved = found[1].parse().ok().and_then(|port: u16| ports.get(&port)).filter(|_| is_hosts);
        moved.map_or_else(|| found[0].to_owned(), |moved| format!("{host}:{moved}"))
    };
    LOCAL_ADDRESS.replace_all(text, redirected).into_owned()
}

/// The value that a secret, such as a database's URL, has in `stack`. All its users get the same.
pub(crate) fn secret_in(stack: &Stack, is_for_process: bool, value: Vec<u8>) -> Vec<u8> {
    match stack.copy.as_ref().zip(str::from_utf8(&value).ok()) {
        Some((copy, text)) => redirect(text, is_for_process, &copy.ports).into_bytes(),
        None => value,
    }
}

/// For a variable such as `DB_PORT=5432`, unless `DB_HOST` leads elsewhere than to this host.
fn redirect_port_variables(service: &mut Service, is_process: bool, ports: &BTreeMap<u16, u16>) {
    let moved = |(name, value): (&str, &str)| {
        let prefix = name.strip_suffix("PORT").filter(|it| it.ends_with('_') || ["", "PG"].contains(it))?;
        let prefix = prefix.trim_end_matches("TCP_");
        let names = ["HOST", "HOSTNAME", "SERVER", "ADDR", "ADDRESS"].map(|word| format!("{prefix}{word}"));
        let is_hosts = match names.iter().find_map(|name| service.environment.get(name)?.as_deref()) {
            Some("host.docker.internal") => true,
            None | Some("" | "localhost" | "127.0.0.1" | "::1" | "0.0.0.0") => is_process,
            // A socket's folder.
            Some(host) => is_process && host.starts_with('/'),
        };
        let port = ports.get(&value.parse().ok()?).filter(|_| is_hosts)?;
        Some((name.to_owned(), Some(port.to_string())))
    };
    let changes = Vec::from_iter(service.variables().filter_map(moved));
    service.environment.extend(changes);
}
