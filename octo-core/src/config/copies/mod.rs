//! Further copies of a stack, which run beside it from the same files.
//!
//! A copy is a project of its own, `PROJECT--COPY`. That sets apart all that is named after the project. The rest is
//! here: ports of the host, and in [`separate`] the names that the files fix.

mod addresses;
mod registry;
pub(super) mod separate;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

pub(crate) use self::addresses::secret_in;
pub(crate) use self::registry::{Ports, Registry, Worktree};
use super::Source;
use crate::git::{self, Checkout};
use crate::model::{Port, Service};
use crate::operator::Placement;
use crate::{Environment, Error, Result, locked, text};

pub(crate) const VARIABLE: &str = "OCTO_COPY";
/// No copy's name holds it, so no two pairs of a project and a copy give one name.
pub const SEPARATOR: &str = "--";
pub(crate) const LONGEST_NAME: usize = 32;
/// Few programs have these by default, and Linux numbers no outgoing connection from them.
const PORTS: RangeInclusive<u16> = 30_000..=32_767;

/// The copy that a caller means, whose stack is in `dir`.
pub(super) fn chosen(source: &Source, environment: &Environment, dir: &Path) -> Result<Option<String>> {
    if let Some(name) = source.copy.as_deref().or(environment.non_empty(VARIABLE)) {
        let is_word = |word: &str| !word.is_empty() && word.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9'));
        if name.len() > LONGEST_NAME || !name.split('-').all(is_word) {
            return Err(Error::usage(format!("`{}` can't be a copy's name", super::brief(name)))
                .with_hint("use up to 32 lower-case letters and digits, with single `-` between them"));
        }
        return Ok(Some(name.to_owned()));
    }
    let Some(registry) = Registry::of(environment) else { return Ok(None) };
    Ok(match source.project.as_deref() {
        Some(project) if project.contains(SEPARATOR) => registry.ports(project)?.map(|ports| ports.copy),
        Some(_) => None,
        None => registry.worktree(dir)?.map(|worktree| worktree.copy),
    })
}

/// A `name` in the files may have been made from `COMPOSE_PROJECT_NAME`, which already is the copy's.
pub(super) fn project_name(project: String, copy: Option<&str>) -> String {
    let end = copy.map(|copy| format!("{SEPARATOR}{copy}")).filter(|end| !project.ends_with(end));
    project + &end.unwrap_or_default()
}

/// The folder after which a copy in `dir` is named, if nothing else gives it a name.
pub(super) fn named_after(dir: &Path) -> PathBuf {
    let checkout = Checkout::around(dir).filter(|it| it.is_linked && it.top == crate::files::real_path(dir));
    checkout.map_or_else(|| dir.to_owned(), |checkout| checkout.main_folder())
}

pub(crate) struct Copy {
    pub name: String,
    project: String,
    /// By the port in the files. Until a change has settled them, some are only the likeliest.
    ports: Mutex<BTreeMap<u16, u16>>,
    /// The worktree whose own copy it is.
    worktree: Option<PathBuf>,
    /// The files in its checkout that git tracks.
    tracked: BTreeSet<PathBuf>,
}

impl Copy {
    pub(super) async fn load(name: &str, project: &str, dir: &Path, environment: &Environment) -> Result<Self> {
        let (ports, worktree) = match Registry::of(environment) {
            Some(registry) => (registry.ports(project)?, registry.worktree(dir)?),
            None => (None, None),
        };
        let worktree = worktree.filter(|worktree| worktree.copy == name).and_then(|_| Some(Checkout::around(dir)?.top));
        let mut tracked = BTreeSet::new();
        if let Some(checkout) = Checkout::around(dir).filter(|_| worktree.is_none()) {
            tracked.extend(git::tracked(environment, &checkout.top).await.iter().map(|file| checkout.top.join(file)));
        }
        let ports = Mutex::new(ports.map(|known| known.ports).unwrap_or_default());
        Ok(Self { name: name.to_owned(), project: project.to_owned(), ports, worktree, tracked })
    }

    pub fn ports(&self) -> BTreeMap<u16, u16> {
        locked(&self.ports).clone()
    }

    pub fn set_ports(&self, ports: BTreeMap<u16, u16>) {
        *locked(&self.ports) = ports;
    }

    /// The ports that could stand for `original`, in an order that is the same on every machine.
    pub fn candidates(&self, original: u16) -> impl Iterator<Item = u16> + use<> {
        let hash = usize::from_str_radix(&text::sha256(format!("{}:{original}", self.project))[..6], 16);
        PORTS.cycle().skip(hash.unwrap_or_default() % PORTS.len()).take(PORTS.len())
    }

    pub(super) fn port(&self, original: u16) -> Result<u16> {
        let mut ports = locked(&self.ports);
        let unused = || self.candidates(original).find(|port| ports.values().all(|other| other != port));
        let port = ports.get(&original).copied().or_else(unused).ok_or_else(no_port_left)?;
        ports.insert(original, port);
        Ok(port)
    }

    /// Gives the service the copy's own ports, where it would take fixed ones of a host.
    pub(super) fn move_ports(&self, service: &mut Service, placement: &Placement) -> Result<()> {
        // In a cluster each service has its own address. Only a port of the nodes is the whole cluster's.
        if placement.capabilities.registry {
            let on_nodes = service.ports.iter_mut().filter(|port| port.fixed().is_some_and(|it| PORTS.contains(&it)));
            on_nodes.for_each(|port| port.published = None);
            return Ok(());
        }
        // A process listens on the container port itself, unless it is published on another.
        if placement.layout.is_host() {
            for (target, protocol) in service.container_ports() {
                let is_listed = |port: &Port| port.target == target && port.protocol.unwrap_or_default() == protocol;
                if !service.ports.iter().any(is_listed) {
                    let host_ip = Some("127.0.0.1".to_owned());
                    service.ports.push(Port { host_ip, target, protocol: Some(protocol), ..Port::default() });
                }
            }
            service.ports.iter_mut().for_each(|port| _ = port.published.get_or_insert(port.target.to_string()));
        }
        for port in &mut service.ports {
            if let Some(original) = port.fixed() {
                port.published = Some(self.port(original)?.to_string());
            }
        }
        Ok(())
    }
}

pub(crate) fn no_port_left() -> Error {
    Error::failed(format!("none of the ports {}-{} is left for this copy", PORTS.start(), PORTS.end()))
        .with_hint("`octoctl copies prune` frees those of copies whose folder is gone")
}
