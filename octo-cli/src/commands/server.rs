//! Commands for plain processes on a server, which run there.

use std::net::IpAddr;
use std::sync::Arc;

use octo_core::engine::{Cancel, Coverage, Errand, Leaves, Purpose, Shipment, Status};
use octo_core::operator::{Io, State};
use octo_core::ssh::Address;
use octo_core::{Engine, Error, Result};
use octo_op_baremetal::server::{Order, Outcome, send};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::Session;
use crate::args::{Cli, Command, Config, Copies, Run, Secrets};
use crate::compose::args as compose;
use crate::console::Console;
use crate::console::terminal::LEAVE_SCREEN;

/// A server, and the files that commands take there.
#[derive(Clone)]
pub(super) struct Server {
    engine: Engine,
    console: Console,
    address: Address,
    pub shipment: Arc<Shipment>,
}

impl Server {
    pub async fn run(&self, order: Order, io: Io, cancel: &Cancel) -> Result<(u8, Outcome)> {
        let reporter = self.console.reporter();
        send(&self.address, self.engine.environment(), (order, &self.shipment), io, &reporter, cancel).await
    }

    /// Joins `client` to a service's port, through a connection of its own.
    pub async fn pass(&self, client: TcpStream, service: &str, port: u16) -> Result<()> {
        let (from, to) = client.into_split();
        let mut io = self.console.error_output().with_stdin(from);
        io.stdout = Box::pin(to);
        self.run(order_of(&["dial", "--", service, &port.to_string()]), io, &Cancel::default()).await.map(drop)
    }

    /// What a command that needs no input prints as JSON.
    pub async fn ask<T: serde::de::DeserializeOwned>(&self, words: &[&str]) -> Result<T> {
        serde_json::from_slice(&self.output_of(words).await?).map_err(Error::failed)
    }

    pub async fn output_of(&self, words: &[&str]) -> Result<Vec<u8>> {
        let ((stdout, mut output), (stderr, mut errors)) = (tokio::io::duplex(4096), tokio::io::duplex(4096));
        let (mut printed, mut said) = (vec![], String::new());
        let never = Cancel::default();
        let run = self.run(order_of(words), Io::new(stdout, stderr), &never);
        match tokio::join!(run, output.read_to_end(&mut printed), errors.read_to_string(&mut said)).0? {
            (0, _) => Ok(printed),
            _ => Err(Error::failed(said.trim().trim_start_matches("error: "))),
        }
    }
}

fn order_of(words: &[&str]) -> Order {
    let mut order = Order::default();
    order.words = words.iter().map(|word| (*word).to_owned()).collect();
    order
}

/// What the way to a server depends on, taken from a command before that is run.
pub struct Trip {
    purpose: Purpose,
    order: Order,
    scope: Coverage,
    input: Input,
    way: Way,
}

enum Way {
    /// The command runs on the server.
    There,
    /// As well, and then this machine forgets the copy.
    ThereToRemove,
    /// It needs only the files.
    Offline,
    /// It listens here.
    Forward(Vec<String>, IpAddr),
    Refused(Error),
}

enum Input {
    /// Only a terminal's, for questions and Ctrl-C. A script's own input must not be eaten.
    Answers,
    /// All of it, with a terminal if this is set and there is one.
    All(bool),
    /// The keys of a dashboard.
    Keys,
}

impl Trip {
    fn new(words: Vec<String>) -> Self {
        let mut order = Order::default();
        order.words = words;
        Self { purpose: Purpose::Select, order, scope: Coverage::default(), input: Input::Answers, way: Way::There }
    }

    /// `words` are octoctl's whole command line.
    pub fn of_compose(cli: &compose::Cli, words: Vec<String>) -> Self {
        use compose::Command as Compose;

        let mut trip = Self::new(words);
        match &cli.command {
            Some(Compose::Watch(_)) => trip.refuse_to_watch("watch"),
            Some(Compose::Up(up)) if up.watch => trip.refuse_to_watch("up --watch"),
            Some(Compose::Attach(join)) => trip.input = Input::All(!join.no_stdin),
            Some(Compose::Up(up)) if cli.global.dry_run => trip.examine(&up.create.services.names),
            Some(Compose::Up(up)) => {
                trip.deploy("start", &up.create.services.names);
                trip.scope.needs.no_deps = up.no_deps;
                trip.order.is_long = !up.detach && !up.readiness.wait;
            }
            Some(Compose::Scale(scale)) if !cli.global.dry_run => {
                trip.deploy("scale", &Vec::from_iter(scale.counts.iter().map(|(name, _)| name.clone())));
                trip.scope.needs.no_deps = scale.no_deps;
            }
            Some(Compose::Run(run)) if !run.env_from_file.is_empty() => trip.refuse("run --env-from-file"),
            Some(Compose::Run(run)) if !cli.global.dry_run => trip.run(&run.run),
            Some(Compose::Exec(exec)) => trip.input = Input::All(!exec.attach.no_tty),
            Some(Compose::Restart(restart)) if !cli.global.dry_run => trip.restart(&restart.stop.services.names),
            Some(Compose::Down(down)) => trip.down(&down.stop.services.names),
            Some(Compose::Stop(_)) => trip.order.name = "stop".to_owned(),
            Some(Compose::Cp(_)) => trip.refuse("cp"),
            Some(Compose::Config(config)) if config.output.is_some() => trip.refuse("config --output"),
            _ => {}
        }
        trip
    }

    pub fn of(command: &Command) -> Self {
        let mut trip = Self::new(crate::args::words());
        match command {
            Command::Start(start) if start.dry_run => trip.examine(&start.scope.services),
            Command::Start(start) => {
                trip.deploy("start", &start.scope.services);
                trip.scope.needs.no_deps = start.scope.no_deps;
                trip.order.is_long = start.foreground;
                trip.order.wait_lock = start.wait.wait_lock;
            }
            Command::Scale { counts, wait, .. } => {
                trip.deploy("scale", &Vec::from_iter(counts.iter().map(|(name, _)| name.clone())));
                trip.scope.leaves = Leaves::Dependencies;
                trip.order.wait_lock = wait.wait_lock;
            }
            Command::Upgrade { dry_run: false, wait, .. } => {
                trip.deploy("upgrade", &[]);
                trip.order.wait_lock = wait.wait_lock;
            }
            Command::Secrets(Secrets::Rotate { names, wait, .. }) => {
                trip.deploy("rotate", &[]);
                trip.scope.needs.rotate.clone_from(names);
                trip.order.wait_lock = wait.wait_lock;
            }
            Command::Reconcile { watch: true, .. } => trip.refuse_to_watch("reconcile --watch"),
            Command::Status { watch: true, plain: false, json, .. } if !json.on => trip.input = Input::Keys,
            Command::Dev { .. } => trip.refuse_to_watch("dev"),
            Command::Copies { command: Some(Copies::Remove { .. }), .. } => {
                trip.down(&[]);
                trip.way = Way::ThereToRemove;
            }
            Command::Attach(join) => trip.input = Input::All(!join.no_stdin),
            Command::Reconcile { report_only: false, .. } => {
                trip.deploy("reconcile", &[]);
                trip.order.is_long = true;
            }
            Command::Run(run) => trip.run(run),
            Command::Exec { attach, .. } => trip.input = Input::All(!attach.no_tty),
            Command::Cp(_) => trip.refuse("cp"),
            Command::Restart(stop) => trip.restart(&stop.only.services),
            Command::Down { only, .. } => trip.down(&only.services),
            Command::Stop(_) => trip.order.name = "stop".to_owned(),
            Command::Rollback { .. } => trip.order.name = "rollback".to_owned(),
            Command::Plan { scope, .. } => trip.examine(&scope.services),
            Command::Check { only, .. } => trip.examine(&only.services),
            Command::Config { command: Some(Config::Show { document, .. }) } if !document.reveal => {}
            Command::Config { command: None } => {}
            Command::Config { command: Some(Config::Validate) }
            | Command::Graph { .. }
            | Command::Secrets(Secrets::List(_))
            | Command::Version { .. }
            | Command::Upgrade { .. } => trip.way = Way::Offline,
            Command::Forward { words, address } => trip.way = Way::Forward(words.clone(), *address),
            Command::Config { .. } | Command::Render { .. } | Command::Secrets(Secrets::Get { .. }) => {
                trip.examine(&[])
            }
            _ => {}
        }
        trip
    }

    fn run(&mut self, run: &Run) {
        self.deploy("run", std::slice::from_ref(&run.attach.service));
        self.scope.needs.no_deps = run.no_deps;
        self.scope.leaves = Leaves::Named;
        self.order.is_long = true;
        self.input = Input::All(!run.attach.no_tty);
        if !run.volume.is_empty() {
            self.refuse("run --volume");
        }
    }

    fn restart(&mut self, services: &[String]) {
        self.purpose = Purpose::Refresh;
        self.scope.needs.services = services.to_vec();
        self.scope.needs.no_deps = true;
        self.order.name = "restart".to_owned();
    }

    fn down(&mut self, services: &[String]) {
        self.scope.needs.services = services.to_vec();
        self.order.name = "down".to_owned();
    }

    /// For what names a path of this machine.
    fn refuse(&mut self, command: &str) {
        let error = Error::unsupported(format!("`{command}` can't reach this machine's files from a server"));
        self.way = Way::Refused(error.with_hint("copy them with scp, or pass them through the input or output"));
    }

    fn refuse_to_watch(&mut self, command: &str) {
        let error = Error::usage(format!("`{command}` can't watch this machine's files from a server"));
        self.way = Way::Refused(error.with_hint("run `octoctl start` after an edit"));
    }

    fn examine(&mut self, services: &[String]) {
        self.purpose = Purpose::Examine;
        self.scope.needs.services = services.to_vec();
    }

    fn deploy(&mut self, name: &str, services: &[String]) {
        self.purpose = Purpose::Deploy;
        self.scope.needs.services = services.to_vec();
        self.order.name = name.to_owned();
    }
}

impl Session {
    pub(super) fn server(&self, address: Address, shipment: Shipment) -> Server {
        Server { engine: self.engine.clone(), console: self.console.clone(), address, shipment: Arc::new(shipment) }
    }

    /// Runs this process's command at `address`.
    pub(super) async fn go_to(&self, address: Address, trip: Trip) -> Result<u8> {
        let source = self.source_with(&trip.scope.needs.services);
        let pack = self.engine.pack(&source, &address, trip.purpose, &trip.order.words);
        let removes = matches!(trip.way, Way::ThereToRemove);
        let mut shipment = match trip.way {
            Way::There | Way::ThereToRemove => pack.await?,
            Way::Offline => {
                let engine = self.engine.clone().with_errand(Errand::to(&address));
                let session = Self {
                    engine,
                    source: self.source.clone(),
                    console: self.console.clone(),
                    is_sent: false,
                    is_terse: self.is_terse,
                };
                return session.run_here(Cli::from_process().command).await;
            }
            Way::Forward(words, ip) => {
                let shipment = pack.await?;
                return self.forward_from(self.server(address, shipment), &words, ip).await.map(|()| 0);
            }
            Way::Refused(error) => return Err(error),
        };
        let mut bystanders = shipment.bystanders(&trip.scope);
        if matches!(trip.purpose, Purpose::Deploy | Purpose::Refresh) && !bystanders.is_empty() {
            let look = self.engine.pack(&source, &address, Purpose::Select, &trip.order.words).await?;
            let status: Status = self.server(address.clone(), look).ask(&["status", "--json"]).await?;
            let runs = |state| matches!(state, State::Running | State::Starting | State::Backoff);
            bystanders.retain(|name| status.services.iter().any(|it| it.name == *name && runs(it.state)));
            shipment.spare(&trip.scope, &bystanders);
        }
        // A first command that is cut short may have started something.
        if trip.purpose == Purpose::Deploy && !shipment.is_remembered() {
            shipment.remember(false)?;
        }
        let server = self.server(address, shipment);
        self.console.plain();
        let (mut io, _restore) = self.console.attach(!matches!(trip.input, Input::All(false)))?;
        if matches!(trip.input, Input::Answers | Input::Keys) && io.terminal.is_none() {
            io.stdin = None;
        }
        let has_screen = matches!(trip.input, Input::Keys) && io.terminal.is_some();
        let ran = server.run(trip.order, io, &self.cancel()?).await;
        // With the connection, the server's own word for that is lost.
        if has_screen && ran.is_err() {
            self.console.write(LEAVE_SCREEN)?;
        }
        let (status, outcome) = ran?;
        match outcome {
            _ if removes && status == 0 => server.shipment.forget_copy()?,
            Outcome::Down | Outcome::Erased => server.shipment.remember(true)?,
            Outcome::InUse if trip.purpose == Purpose::Deploy => server.shipment.remember(false)?,
            Outcome::InUse | Outcome::Undone => {}
        }
        Ok(status)
    }
}
