//! The ports of a service that neither it nor its image lists.
//!
//! On Docker a name leads to every port. A cluster's lasting address has only those that it is given, so they are
//! looked for in the stack's text. One too many does no harm: it refuses connections, as on Docker.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex_lite::Regex;

use super::Pinning;
use crate::model::{Map, Mount, Protocol, Service, Stack, exposed_ports};
use crate::revision::entry::Entry;
use crate::text::dns_label;

/// Larger files, and those beyond this many in a folder, are taken to be no configuration.
const LARGEST_FILE: u64 = 64 << 10;
const MOST_FILES: usize = 200;
const MOST_PORTS: usize = 50;

static ADDRESS: LazyLock<Regex> = LazyLock::new(|| pattern(r"([A-Za-z0-9_.-]+):(\d{2,5})\b"));
static OPENED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"(?i)(?:(?:port|listen|\s-p)\W{1,4}|(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::\]|[\s="'*]):)(\d{2,5})\b"#)
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

pub(super) fn pin(pinning: &Pinning<'_>, entries: &mut [Entry]) {
    let is_concerned = |entry: &&mut Entry| pinning.has_registry(&entry.service) && !entry.is_job();
    let concerned = Vec::from_iter(entries.iter_mut().filter(is_concerned));
    if concerned.is_empty() {
        return;
    }
    let services = pinning.stack.services.iter();
    let texts: Map<Vec<String>> = services.map(|(name, own)| (name.clone(), texts_of(pinning, name, own))).collect();
    let addressed = addressed(texts.values().flatten());
    for entry in concerned.into_iter().filter(|entry| !entry.service.octocompose.external) {
        let of_image = entry.prepared.config.iter().flat_map(|config| exposed_ports(&config.expose));
        let listed = BTreeSet::from_iter(entry.service.container_ports().into_iter().chain(of_image));
        let named = host_names(entry).into_iter().filter_map(|host| addressed.get(&host)).flatten();
        let mut ports = BTreeSet::from_iter(named.copied());
        // The service that named one may be in a profile that isn't active now.
        ports.extend(pinning.before(&entry.name).into_iter().flat_map(|before| &before.prepared.ports).flatten());
        // Without any port the name leads to the pod itself, and a guess would close the others.
        if !listed.is_empty() || !ports.is_empty() {
            ports.extend(texts[&entry.name].iter().flat_map(|text| opened(text)).take(MOST_PORTS));
        }
        ports.retain(|port| *port != 0 && !listed.contains(&(*port, Protocol::Tcp)));
        entry.prepared.ports = Some(ports);
    }
}

fn host_names(entry: &Entry) -> Vec<String> {
    let service = &entry.service;
    let aliases = service.networks.values().flatten().flat_map(|attachment| &attachment.aliases);
    let names = aliases.chain(&service.container_name).chain(&service.hostname).chain([&entry.name]);
    names.map(|name| name.to_lowercase()).chain([dns_label(&entry.name)]).collect()
}

/// The ports that stand after each host name.
fn addressed<'a>(texts: impl Iterator<Item = &'a String>) -> Map<BTreeSet<u16>> {
    let mut hosts = Map::<BTreeSet<u16>>::new();
    for found in texts.flat_map(|text| ADDRESS.captures_iter(text)) {
        let ports = hosts.entry(found[1].to_lowercase()).or_default();
        ports.extend(found[2].parse::<u16>().ok().filter(|_| ports.len() < MOST_PORTS));
    }
    hosts
}

/// The ports that `text` seems to open.
fn opened(text: &str) -> impl Iterator<Item = u16> {
    OPENED.captures_iter(text).filter_map(|found| found[1].parse().ok())
}

/// The service's variables, commands and configuration files. Secrets are placeholders in them.
fn texts_of(pinning: &Pinning<'_>, name: &str, service: &Service) -> Vec<String> {
    let stack: &Stack = pinning.stack;
    let mut texts = Vec::from_iter(service.variables().map(|(name, value)| format!("{name}={value}")));
    texts.push(service.argv().join(" "));
    texts.extend(service.healthcheck.iter().map(|check| check.test.join(" ")));
    let own = &service.octocompose;
    texts.extend(own.health.iter().chain(&own.init).map(|step| step.args.join(" ")));
    texts.extend(own.kubernetes.files.values().flatten().filter_map(|file| file.text.clone()));
    let rendered = stack.rendered.get(name).into_iter();
    texts.extend(rendered.flat_map(|rendered| rendered.configs.values().chain(&rendered.values)).cloned());

    let configs = Vec::from_iter(service.configs.iter().filter_map(|reference| stack.configs.get(&reference.source)));
    texts.extend(configs.iter().filter_map(|config| config.content.clone()));
    let is_read = |mount: &&Mount| mount.read_only || mount.bound_path().is_some_and(|path| Path::new(path).is_file());
    let bound = service.volumes.iter().filter(is_read).filter_map(|mount| pinning.relative_source(mount));
    let paths = configs.iter().filter_map(|config| config.file.as_deref()).chain(bound);
    texts.extend(paths.flat_map(small_files).filter_map(|file| std::fs::read_to_string(file).ok()));
    texts
}

/// The first small files at `root`, those nearest to it first.
fn small_files(root: &Path) -> Vec<PathBuf> {
    let mut paths = vec![root.to_owned()];
    let mut next = 0;
    while let Some(path) = paths.get(next).filter(|_| paths.len() < MOST_FILES).cloned() {
        let inside = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        paths.extend(BTreeSet::from_iter(inside.filter(|path| !path.is_symlink() && !path.ends_with(".git"))));
        next += 1;
    }
    paths.truncate(MOST_FILES);
    paths.retain(|path| path.metadata().is_ok_and(|found| found.is_file() && found.len() <= LARGEST_FILE));
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_found_where_configuration_names_them() {
        let texts = ["proxy_pass http://Back_End:8000/;".to_owned(), "URL=redis://:pw@cache:6380".to_owned()];
        let found = addressed(texts.iter());
        assert_eq!(found["back_end"], [8000].into());
        assert_eq!(found["cache"], [6380].into());

        for text in ["postgres -p 5433", "PORT=5433", "listen 5433;", "serve --bind 0.0.0.0:5433", "ADDR=:5433"] {
            assert_eq!(Vec::from_iter(opened(text)), [5433], "{text}");
        }
        assert_eq!(opened("sleep 5433; at 12:30").count(), 0);
    }
}
