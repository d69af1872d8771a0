//! Whether a process holds its ports. Nothing is published for it, so it serves only where it listens.

use std::cell::{LazyCell, OnceCell};
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::runner::Runner;
use super::site::Site;
use crate::model::{Protocol, Span};
use crate::operator::target::Target;
use crate::operator::{Identity, Instance, Operator, Published};
use crate::revision::entry::Entry;
use crate::sockets::{self, Listener};
use crate::{Backoff, Error, Result, files};

/// How long a service gets to open a port, where nothing says that it ever will.
const PATIENCE: Duration = Duration::from_secs(10);

/// The host's listening sockets at one moment. They are read when they are first needed.
#[derive(Default)]
pub(crate) struct Sockets(OnceCell<Vec<Listener>>);

impl Sockets {
    fn all(&self) -> &[Listener] {
        self.0.get_or_init(sockets::listeners)
    }

    /// Where the instance whose main process is `pid` listens for TCP.
    pub fn of(&self, pid: u32, operator: &dyn Operator) -> Vec<Published> {
        let family = LazyCell::new(|| operator.processes(pid));
        let tcp = self.all().iter().filter(|it| it.is_on(Protocol::Tcp, it.address.port()));
        let held = tcp.filter(|it| it.is_held_by(pid, || family.clone())).map(|it| it.address);
        let published = |address: SocketAddr| Published {
            target: address.port(),
            protocol: Protocol::Tcp,
            host: address.ip().to_string(),
            port: address.port(),
        };
        held.map(published).collect()
    }
}

/// One running process of a service.
pub(crate) struct Process<'a> {
    target: &'a Target,
    entry: &'a Entry,
    unit: &'a Identity,
    pid: u32,
}

impl<'a> Process<'a> {
    /// `None` where its sockets can't be told, or aren't the stack's to choose.
    pub fn of(site: &'a Site, entry: &'a Entry, unit: &'a Identity, instance: &Instance) -> Option<Self> {
        let target = site.target(entry.target()).ok().filter(|target| entry.must_listen(target))?;
        Some(Self { target, entry, unit, pid: instance.pid.filter(|pid| sockets::is_in_sight(*pid))? })
    }

    /// Each TCP container port, and the port at which it should listen for it.
    fn ports(&self) -> impl Iterator<Item = (u16, u16)> {
        let declared = self.entry.service.container_ports().into_iter();
        let tcp = declared.filter(|(_, protocol)| *protocol == Protocol::Tcp);
        tcp.filter_map(|(target, _)| Some((target, *self.unit.listen.get(&target)?)))
    }

    fn find<'s>(&self, sockets: &'s Sockets, is_meant: impl Fn(&Listener) -> bool) -> Option<&'s Listener> {
        let mut meant = sockets.all().iter().filter(|listener| is_meant(listener));
        meant.find(|listener| listener.is_held_by(self.pid, || self.target.operator.processes(self.pid)))
    }

    /// A container port that it listens for.
    pub fn held_port(&self, sockets: &Sockets) -> Option<u16> {
        let is_held = |(_, port): &(u16, u16)| self.find(sockets, |it| it.is_on(Protocol::Tcp, *port)).is_some();
        self.ports().find(is_held).map(|(target, _)| target)
    }

    /// `port` with the address that it really listens on, if it does.
    pub fn confirm(&self, sockets: &Sockets, port: &Published) -> Option<Published> {
        let is_on_it = |listener: &Listener| listener.is_on(port.protocol, port.port);
        let is_as_declared =
            |it: &Listener| it.address.ip().is_unspecified() || it.address.ip().to_string() == port.host;
        if self.find(sockets, |listener| is_on_it(listener) && is_as_declared(listener)).is_some() {
            return Some(port.clone());
        }
        Some(Published { host: self.find(sockets, is_on_it)?.address.ip().to_string(), ..port.clone() })
    }

    /// The words for holding none of its ports.
    pub fn silence(&self) -> String {
        format!("it doesn't listen on the port {}", self.ports().next().map_or(0, |(_, port)| port))
    }

    /// A program that was written for a container listens on the container's port.
    fn refuse_container_port(&self, sockets: &Sockets) -> Result<()> {
        for (target, port) in self.ports().filter(|(target, _)| !self.ports().any(|(_, port)| port == *target)) {
            if self.find(sockets, |listener| listener.is_on(Protocol::Tcp, target)).is_some() {
                return Err(Error::failed(format!("listens on the port {target}, and not on {port}")).with_hint(format!(
                    "no port is mapped for a process: have it listen on `{{{{.service.address}}}}`, or publish \"{target}:{target}\""
                )));
            }
        }
        Ok(())
    }
}

/// Returns once the instance holds one of its ports. One that may never mean to passes with a warning.
pub(super) async fn await_port(runner: &Runner, process: &Process<'_>, tell: &(dyn Fn(&Error) + Sync)) -> Result<()> {
    let entry = process.entry;
    // A service that has listened for a port is expected to do so again, however long that takes.
    let note = runner.site.dir.join("listening").join(&entry.name);
    let noted = std::fs::read_to_string(&note).ok().and_then(|port| port.parse::<u16>().ok());
    let mut is_expected = process.ports().any(|(target, _)| Some(target) == noted);
    let mut deadline = Some(Instant::now() + PATIENCE);
    let mut pauses = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));
    loop {
        {
            let sockets = Sockets::default();
            if let Some(port) = process.held_port(&sockets) {
                if noted != Some(port) {
                    let _ = files::replace(&note, port.to_string().as_bytes(), false);
                }
                return Ok(());
            }
            process.refuse_container_port(&sockets)?;
            if deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                is_expected |= judge_silence(runner, process, &sockets, is_expected)?;
                if !is_expected {
                    let message = format!("{} runs, but after {} {}", entry.name, Span(PATIENCE), process.silence());
                    let hint = "a health check has a start wait for it; if it needs no port, remove that";
                    runner.site.reporter.warn(Error::failed(message).with_hint(hint));
                    return Ok(());
                }
            }
        }
        tell(&Error::failed(process.silence()));
        pauses.wait().await;
    }
}

/// Fails if its port is a stranger's, or it has opened another instead. Tells whether it is a server that is still on
/// its way.
fn judge_silence(runner: &Runner, process: &Process<'_>, sockets: &Sockets, is_expected: bool) -> Result<bool> {
    let all = sockets.all();
    for (target, port) in process.ports() {
        let host = process.target.placement.replica_host(&process.entry.service, Some(target));
        let is_in_its_place = |it: &&Listener| it.address.ip().is_unspecified() || it.address.ip() == host;
        if let Some(stranger) = all.iter().filter(is_in_its_place).find(|it| it.is_on(Protocol::Tcp, port)) {
            return Err(Error::failed(format!(
                "doesn't hold its port: another process listens on {}",
                stranger.address
            ))
            .with_hint("end that process, or choose another port"));
        }
    }
    let Some(other) = process.find(sockets, |listener| listener.protocol == Protocol::Tcp) else { return Ok(false) };
    let spec = runner.spec(process.entry, process.unit)?;
    let files = spec.files.iter().map(|file| String::from_utf8_lossy(&file.content).into_owned());
    let told =
        Vec::from_iter(spec.service.variables().map(|(_, it)| it.to_owned()).chain(spec.service.argv()).chain(files));
    // It may open a port for debugging long before its own.
    if is_expected || process.ports().any(|(_, port)| told.iter().any(|text| text.contains(&port.to_string()))) {
        return Ok(true);
    }
    Err(Error::failed(format!("listens on {}, but {}", other.address, process.silence()))
        .with_hint("pass it `{{.service.address}}`; if it only needs longer, give it a health check"))
}
