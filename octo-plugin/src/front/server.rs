//! Takes requests on the front's socket, and stores what they change.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::{Gid, Uid, geteuid, setgid, setuid};
use octo_core::ipc::{read_line, write_line};
use octo_core::model::Map;
use octo_core::operator::front::{Edit, Reply, Request, Routing, socket};
use octo_core::{Error, Result};
use tokio::io::BufReader;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};

use super::budget::Budget;
use super::late_ports;
use super::service::Service;
use crate::blocking;

const TICK: Duration = Duration::from_millis(500);
/// How long a front with no service waits for the command that started it.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// It shares this host's network, and ends with its last service.
    Shared,
    /// It has a network of its own, and stays.
    Resident,
}

type Call = (Request, oneshot::Sender<Result<Reply>>);

struct Server {
    dir: PathBuf,
    budget: Arc<Budget>,
    services: Map<Service>,
    /// The services whose files are behind, as on a full disk.
    unstored: BTreeSet<String>,
    /// When it ends if it has no service.
    ends_at: Instant,
}

pub(super) async fn run(dir: &Path, mode: Mode) -> Result<()> {
    let mut tasks = JoinSet::new();
    let (knock, mut knocks) = mpsc::channel(64);
    if mode == Mode::Resident {
        tasks.spawn(late_ports::watch(knock));
        give_up_root()?;
    }
    let Some((claim, listener)) = socket(dir).claim().await? else { return Ok(()) };
    let (caller, mut calls) = mpsc::unbounded_channel();
    tasks.spawn(accept(listener, caller));
    let mut server = Server::restore(dir).await;
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut batch = vec![];
    let mut trials = JoinSet::new();
    while claim.is_held() && (mode == Mode::Resident || !server.is_done()) {
        tokio::select! {
            _ = calls.recv_many(&mut batch, usize::MAX) => server.answer(std::mem::take(&mut batch)).await,
            Some(port) = knocks.recv(), if trials.len() < late_ports::AT_ONCE => {
                for (name, service) in &server.services {
                    let name = name.clone();
                    let trial = service.try_late_port(port);
                    trial.map(|trial| trials.spawn(async move { trial.await.then_some((name, port)) }));
                }
            }
            Some(tried) = trials.join_next() => {
                if let Ok(Some((name, port))) = tried {
                    server.open_late_port(name, port).await;
                }
            }
            _ = ticks.tick() => server.tick().await,
        }
    }
    drop(claim);
    // The last answer is still on its way.
    tokio::time::sleep(Duration::from_millis(20)).await;
    Ok(())
}

fn give_up_root() -> Result<()> {
    const NOBODY: u32 = 65534;
    if !geteuid().is_root() {
        return Ok(());
    }
    let dropped = setgid(Gid::from_raw(NOBODY)).and_then(|()| setuid(Uid::from_raw(NOBODY)));
    dropped.map_err(|cause| Error::failed(format!("can't give up root: {cause}")))
}

impl Server {
    async fn restore(dir: &Path) -> Self {
        let budget = Budget::of_process();
        let mut services = Map::new();
        for (name, routing) in Routing::read_all(dir) {
            services.insert(name, Service::restore(routing, &budget).await);
        }
        Self { dir: dir.to_owned(), budget, services, unstored: BTreeSet::new(), ends_at: Instant::now() + LINGER }
    }

    fn is_done(&self) -> bool {
        self.services.is_empty() && self.ends_at <= Instant::now()
    }

    /// Does all that waits, and stores it once, so that many replicas cost no more each than a few.
    async fn answer(&mut self, calls: Vec<Call>) {
        let mut answers = vec![];
        for (request, caller) in calls {
            let answer = match request {
                Request::Show => {
                    Ok(Reply::Shown(self.services.iter().map(|(name, it)| (name.clone(), it.show())).collect()))
                }
                Request::Edit(service, edit) => self.edit(service, *edit).await,
            };
            answers.push((caller, answer));
        }
        for (name, service) in &mut self.services {
            self.unstored.extend(service.publish().await.then(|| name.clone()));
        }
        self.store().await;
        answers.into_iter().for_each(|(caller, answer)| drop(caller.send(answer)));
    }

    async fn edit(&mut self, name: String, edit: Edit) -> Result<Reply> {
        match (edit, self.services.get_mut(&name)) {
            (Edit::Release, _) => {
                if let Some(service) = self.services.remove(&name) {
                    service.close().await;
                }
                self.ends_at = Instant::now();
                Routing::remove(&self.dir, &name)?;
            }
            (Edit::Hold(front, kept), Some(service)) => service.hold(front, &kept).await?,
            (Edit::Hold(front, kept), None) => {
                let mut service = Service::restore(Routing::default(), &self.budget).await;
                service.hold(front, &kept).await?;
                self.services.insert(name, service);
            }
            (Edit::Admit { unit, target, backend }, Some(service)) => service.admit(unit, target, backend),
            (Edit::Admit { .. }, None) => {
                return Err(Error::failed("the front has lost its ports").with_hint("run `octoctl start` again"));
            }
            (Edit::Withdraw(unit), Some(service)) => return Ok(Reply::Open(service.withdraw(&unit))),
            (Edit::Reroute(unit, backend), Some(service)) => service.reroute(unit, backend),
            (Edit::Judge(standings), Some(service)) => service.judge(standings),
            (Edit::Withdraw(_) | Edit::Reroute(..) | Edit::Judge(_), None) => {}
        }
        Ok(Reply::Done)
    }

    async fn open_late_port(&mut self, name: String, port: u16) {
        if let Some(service) = self.services.get_mut(&name) {
            service.open_late_port(port).await;
            self.unstored.insert(name);
        }
    }

    async fn tick(&mut self) {
        for service in self.services.values_mut() {
            service.tick().await;
        }
        self.store().await;
    }

    /// What can't be stored has taken effect all the same, and is tried again.
    async fn store(&mut self) {
        for name in std::mem::take(&mut self.unstored) {
            let Some(routing) = self.services.get(&name).map(|service| service.routing().clone()) else { continue };
            let dir = self.dir.clone();
            let service = name.clone();
            if blocking(move || routing.write(&dir, &service)).await.is_err() {
                self.unstored.insert(name);
            }
        }
    }
}

async fn accept(listener: UnixListener, calls: mpsc::UnboundedSender<Call>) {
    let mut callers = JoinSet::new();
    loop {
        while callers.try_join_next().is_some() {}
        match listener.accept().await {
            Ok((stream, _)) => drop(callers.spawn(attend(stream, calls.clone()))),
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// A connection carries any number of requests, one at a time.
async fn attend(stream: UnixStream, calls: mpsc::UnboundedSender<Call>) -> Option<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let answer = match read_line(&mut stream).await {
            Ok(request) => {
                let (caller, answer) = oneshot::channel();
                calls.send((request, caller)).ok()?;
                answer.await.ok()?
            }
            Err(cause) if cause.kind() == std::io::ErrorKind::InvalidData => {
                Err(Error::unsupported(format!("the front is of an earlier release: {cause}"))
                    .with_hint("stop the service, and start it again"))
            }
            Err(_) => return None,
        };
        write_line(&mut stream, &answer).await.ok()?;
    }
}
