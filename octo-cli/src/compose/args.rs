//! Docker Compose's command line. The doc comments here are the help text.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use octo_core::Timestamp;

use crate::args::{Copy, values};

/// Docker Compose's commands, run by OctoCompose
#[derive(Parser)]
#[command(name = "compose", bin_name = "docker compose", max_term_width = 110, args_override_self = true)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(flatten)]
    pub docker: Docker,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Args)]
pub struct Global {
    /// In `config`, also show the resources that no service uses
    #[arg(long)]
    pub all_resources: bool,
    /// When to use colours [default: $COMPOSE_ANSI, else auto]
    #[arg(long, value_name = "WHEN")]
    pub ansi: Option<Ansi>,
    #[arg(long, hide = true)]
    pub no_ansi: bool,
    #[arg(long, hide = true)]
    pub compatibility: bool,
    /// Tell what would be done, and do nothing
    #[arg(long, global = true)]
    pub dry_run: bool,
    /// Read variables from this file instead of .env
    #[arg(long, value_name = "FILE")]
    pub env_file: Vec<PathBuf>,
    /// A Compose file; later ones win
    #[arg(short, long, value_name = "FILE")]
    pub file: Vec<PathBuf>,
    /// Work on at most this many containers or images at once; -1 is any number [default: $COMPOSE_PARALLEL_LIMIT]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub parallel: Option<i64>,
    /// Include the services of a profile
    #[arg(long, value_name = "NAME")]
    pub profile: Vec<String>,
    /// How to tell of progress [default: $COMPOSE_PROGRESS, else auto]
    #[arg(long, value_name = "MODE")]
    pub progress: Option<Progress>,
    /// The project's folder [default: that of the first file]
    #[arg(long, value_name = "DIR", alias = "workdir")]
    pub project_directory: Option<PathBuf>,
    /// The project's name
    #[arg(short, long, value_name = "NAME")]
    pub project_name: Option<String>,
    #[arg(long, hide = true)]
    pub verbose: bool,
    #[arg(short = 'v', long, hide = true)]
    pub version: bool,
}

/// The docker CLI's own flags, which it passes on to its plugins.
#[derive(Args)]
pub struct Docker {
    #[arg(long, hide = true)]
    pub config: Option<String>,
    #[arg(short, long, hide = true)]
    pub context: Option<String>,
    #[arg(short = 'D', long, hide = true)]
    pub debug: bool,
    #[arg(short = 'H', long, hide = true)]
    pub host: Option<String>,
    #[arg(short, long, hide = true)]
    pub log_level: Option<String>,
    #[arg(long, hide = true)]
    pub tls: bool,
    #[arg(long, hide = true)]
    pub tlsverify: bool,
    #[arg(long, hide = true)]
    pub tlscacert: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub tlscert: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub tlskey: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Ansi {
    Auto,
    Never,
    Always,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Progress {
    Auto,
    Tty,
    Plain,
    Json,
    #[value(alias = "none")]
    Quiet,
}

#[derive(Subcommand)]
pub enum Command {
    /// Join a running container's input and output
    #[command(mut_arg("sig_proxy", |arg| arg.default_value("true")))]
    Attach(crate::args::Join),
    /// Build services' images
    Build(Build),
    /// Make an image of a service's container
    Commit(Commit),
    /// Print the merged files
    #[command(alias = "convert")]
    Config(Config),
    /// Copy files between a service's containers and this host
    Cp(Copy),
    /// Create containers, without starting them
    Create(Create),
    /// Stop and remove containers and networks
    Down(Down),
    /// Print what happens to containers
    Events(Events),
    /// Run a command in a running container
    Exec(Exec),
    /// Write a container's file system as a tar archive
    Export(Export),
    /// List the images of the containers
    Images(Images),
    /// Make this program the docker CLI's `compose` plugin
    Install(Install),
    /// Send containers a signal
    Kill(Kill),
    /// Print the output of containers
    Logs(Logs),
    /// List the engine's projects
    Ls(Ls),
    /// Freeze containers
    Pause(Services),
    /// Print where a container's port is published
    Port(Port),
    /// List containers
    Ps(Ps),
    /// Pull services' images
    Pull(Pull),
    /// Push the images that services build
    Push(Push),
    /// Restart containers as they are
    Restart(Restart),
    /// Remove stopped containers
    Rm(Rm),
    /// Run a command in a new container of a service
    #[command(mut_arg("command", |arg| arg.allow_hyphen_values(true)))]
    Run(Box<Run>),
    /// Set counts of replicas, until the next `up`
    Scale(Scale),
    /// Start the containers that exist, as they are
    Start(Start),
    /// Show what containers use
    Stats(Stats),
    /// Stop containers
    Stop(Stop),
    /// List containers' processes
    Top(Services),
    /// Undo `install`
    Uninstall(Uninstall),
    /// Let frozen containers go on
    Unpause(Services),
    /// Create and start containers, and show their output
    Up(Box<Up>),
    /// Print the version of Compose that this stands in for, and its own
    Version(Version),
    /// List the project's volumes
    Volumes(Volumes),
    /// Wait until containers have ended, and exit with the last one's status
    Wait(Wait),
    /// Start services, and apply edits by the rules of `develop.watch`
    Watch(super::watch::Watch),
    #[command(external_subcommand)]
    Other(Vec<String>),
}

#[derive(Args, Default)]
pub struct Services {
    /// Only these services [default: all]
    #[arg(value_name = "SERVICE")]
    pub names: Vec<String>,
}

#[derive(Args, Clone, Copy)]
pub struct Grace {
    /// Seconds that a container gets to stop, instead of its `stop_grace_period`
    #[arg(short = 't', long = "timeout", id = "timeout", value_name = "SECONDS", value_parser = values::grace, allow_negative_numbers = true)]
    pub time: Option<Duration>,
}

#[derive(Args, Clone, Copy)]
pub struct Readiness {
    /// Wait until the services run or are healthy; a failed update is rolled back
    #[arg(long)]
    pub wait: bool,
    /// Seconds that each has for that
    #[arg(long, value_name = "SECONDS")]
    pub wait_timeout: Option<u32>,
}

#[derive(Args)]
pub struct Sources {
    /// Build images first
    #[arg(long)]
    pub build: bool,
    /// When to pull an image [default: as `pull_policy` says]
    #[arg(long, value_name = "WHEN", value_parser = ["always", "missing", "never", "build", "policy"])]
    pub pull: Option<String>,
    /// Don't show the progress of pulls
    #[arg(long)]
    pub quiet_pull: bool,
    /// Don't show the output of builds
    #[arg(long)]
    pub quiet_build: bool,
    /// Remove the containers of services that the files don't declare
    #[arg(long)]
    pub remove_orphans: bool,
}

#[derive(Args)]
pub struct Create {
    #[command(flatten)]
    pub services: Services,
    #[command(flatten)]
    pub sources: Sources,
    /// Replace containers even if nothing differs
    #[arg(long)]
    pub force_recreate: bool,
    /// Build no image, not even one that is missing
    #[arg(long, conflicts_with = "build")]
    pub no_build: bool,
    /// Replace no container
    #[arg(long, conflicts_with = "force_recreate")]
    pub no_recreate: bool,
    /// A service's count of replicas, instead of the files'
    #[arg(long, value_name = "SERVICE=COUNT", value_parser = values::count)]
    pub scale: Vec<(String, u32)>,
    /// Nothing is asked, so this changes nothing
    #[arg(short = 'y', long = "yes", alias = "y")]
    _yes: bool,
}

#[derive(Args)]
pub struct Up {
    #[command(flatten)]
    pub create: Create,
    /// Stop all containers once one has exited
    #[arg(long, conflicts_with = "abort_on_container_failure")]
    pub abort_on_container_exit: bool,
    /// Stop all containers once one has failed
    #[arg(long)]
    pub abort_on_container_failure: bool,
    /// Replace the containers that the services depend on
    #[arg(long, conflicts_with = "no_recreate")]
    pub always_recreate_deps: bool,
    /// Show only these services' output
    #[arg(long, value_name = "SERVICE", conflicts_with = "attach_dependencies")]
    pub attach: Vec<String>,
    /// Also show the output of what the services depend on
    #[arg(long)]
    pub attach_dependencies: bool,
    /// Return once the containers have started
    #[arg(short, long)]
    pub detach: bool,
    /// Exit with this service's status; implies --abort-on-container-exit
    #[arg(long, value_name = "SERVICE")]
    pub exit_code_from: Option<String>,
    #[arg(long, hide = true)]
    pub menu: bool,
    /// Don't show this service's output
    #[arg(long, value_name = "SERVICE")]
    pub no_attach: Vec<String>,
    #[command(flatten)]
    pub lines: Lines,
    /// Leave out what the services depend on
    #[arg(long)]
    pub no_deps: bool,
    /// Only create the containers
    #[arg(long)]
    pub no_start: bool,
    /// Replace the containers, with new anonymous volumes
    #[arg(short = 'V', long, conflicts_with = "no_recreate")]
    pub renew_anon_volumes: bool,
    #[command(flatten)]
    pub grace: Grace,
    /// Show each line's time
    #[arg(long)]
    pub timestamps: bool,
    #[command(flatten)]
    pub readiness: Readiness,
    /// Apply edits by the rules of `develop.watch`
    #[arg(short, long)]
    pub watch: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Lines {
    /// Use no colours
    #[arg(long)]
    pub no_color: bool,
    /// Don't show each line's container
    #[arg(long)]
    pub no_log_prefix: bool,
}

#[derive(Args)]
pub struct Scale {
    /// A service and its count
    #[arg(required = true, value_name = "SERVICE=COUNT", value_parser = values::count)]
    pub counts: Vec<(String, u32)>,
    /// Leave out what the services depend on
    #[arg(long)]
    pub no_deps: bool,
}

#[derive(Args)]
pub struct Start {
    #[command(flatten)]
    pub services: Services,
    #[command(flatten)]
    pub readiness: Readiness,
}

#[derive(Args)]
pub struct Stop {
    #[command(flatten)]
    pub services: Services,
    #[command(flatten)]
    pub grace: Grace,
}

#[derive(Args)]
pub struct Restart {
    #[command(flatten)]
    pub stop: Stop,
    /// Leave out the dependants that have `restart: true`
    #[arg(long)]
    pub no_deps: bool,
}

#[derive(Args)]
pub struct Kill {
    #[command(flatten)]
    pub services: Services,
    /// Also the containers of services that the files don't declare
    #[arg(long)]
    pub remove_orphans: bool,
    /// Its name or number
    #[arg(short, long, default_value = "SIGKILL", value_parser = values::signal)]
    pub signal: i32,
}

#[derive(Args)]
pub struct Rm {
    #[command(flatten)]
    pub services: Services,
    /// Don't ask
    #[arg(short, long)]
    pub force: bool,
    /// Stop the containers first
    #[arg(short, long)]
    pub stop: bool,
    /// Also delete their anonymous volumes
    #[arg(short, long)]
    pub volumes: bool,
    #[arg(short = 'a', long = "all", hide = true)]
    _all: bool,
}

#[derive(Args)]
pub struct Down {
    #[command(flatten)]
    pub stop: Stop,
    /// Also the containers of services that the files don't declare, and one-offs that were kept
    #[arg(long)]
    pub remove_orphans: bool,
    /// Also remove the services' images; `local` are those without an `image` key
    #[arg(long, value_name = "WHICH")]
    pub rmi: Option<Rmi>,
    /// Also delete the services' named and anonymous volumes
    #[arg(short, long, alias = "volume")]
    pub volumes: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Rmi {
    Local,
    All,
}

#[derive(Args)]
pub struct Wait {
    /// The services
    #[arg(required = true, value_name = "SERVICE")]
    pub services: Vec<String>,
    /// Then take the project down
    #[arg(long)]
    pub down_project: bool,
}

#[derive(Args)]
pub struct Exec {
    #[command(flatten)]
    pub attach: crate::args::Attach,
    /// Don't wait for the command
    #[arg(short, long)]
    pub detach: bool,
    /// Which container, from 1
    #[arg(long, value_name = "N")]
    pub index: Option<u32>,
    /// Give it all privileges
    #[arg(long)]
    pub privileged: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
#[group(skip)]
pub struct Run {
    #[command(flatten)]
    pub run: crate::args::Run,
    #[command(flatten)]
    pub sources: Sources,
    /// Add a capability
    #[arg(long, value_name = "NAME")]
    pub cap_add: Vec<String>,
    /// Drop a capability
    #[arg(long, value_name = "NAME")]
    pub cap_drop: Vec<String>,
    /// Print the container's id, and leave it running
    #[arg(short, long)]
    pub detach: bool,
    /// Set the variables of a file
    #[arg(long, value_name = "FILE")]
    pub env_from_file: Vec<PathBuf>,
    /// Set a label
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::assignment)]
    pub label: Vec<(String, String)>,
    /// The container's name
    #[arg(long)]
    pub name: Option<String>,
    /// Publish a port
    #[arg(short, long, value_name = "[HOST:]CONTAINER", conflicts_with = "service_ports")]
    pub publish: Vec<String>,
    /// Show no progress
    #[arg(short, long)]
    pub quiet: bool,
    /// Have it answer to its service's names
    #[arg(long)]
    pub use_aliases: bool,
}

#[derive(Args)]
pub struct Logs {
    #[command(flatten)]
    pub services: Services,
    /// Go on with new lines, for as long as a container runs
    #[arg(short, long)]
    pub follow: bool,
    /// Only this container of the service, from 1
    #[arg(long, value_name = "N")]
    pub index: Option<u32>,
    #[command(flatten)]
    pub lines: Lines,
    #[command(flatten)]
    pub period: Period,
    /// Begin with this many of each container's last lines
    #[arg(short = 'n', long, value_name = "N", value_parser = values::tail, allow_negative_numbers = true)]
    pub tail: Option<usize>,
    /// Show each line's time
    #[arg(short, long)]
    pub timestamps: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Period {
    /// Only from this time on, such as 10m or 2030-01-02T15:04:05Z
    #[arg(long, value_name = "TIME", value_parser = values::moment)]
    pub since: Option<Timestamp>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = values::moment)]
    pub until: Option<Timestamp>,
}

#[derive(Args)]
pub struct Events {
    #[command(flatten)]
    pub services: Services,
    /// Print a line of JSON for each
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub period: Period,
}

#[derive(Args)]
pub struct Template {
    /// `table`, `json`, or a Go template, which may begin with `table`
    #[arg(long, default_value = "table", value_name = "FORMAT")]
    pub format: String,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Layout {
    #[value(alias = "pretty")]
    Table,
    Json,
}

#[derive(Args)]
pub struct Ps {
    #[command(flatten)]
    pub services: Services,
    /// Also those that don't run, and one-offs
    #[arg(short, long)]
    pub all: bool,
    /// As --status, written status=STATE
    #[arg(long, value_name = "FILTER", value_parser = values::assignment)]
    pub filter: Option<(String, String)>,
    #[command(flatten)]
    pub template: Template,
    /// Don't shorten ids and commands
    #[arg(long)]
    pub no_trunc: bool,
    /// With =false, leave out the services that the files don't declare
    #[arg(long, default_value = "true")]
    pub orphans: bool,
    /// Print only ids
    #[arg(short, long)]
    pub quiet: bool,
    /// Print only the names of their services
    #[arg(long = "services", id = "only_services")]
    pub only_services: bool,
    /// Only those in this state: created, running, paused, restarting, removing, exited or dead
    #[arg(long, value_name = "STATE")]
    pub status: Vec<String>,
}

#[derive(Args)]
pub struct Images {
    #[command(flatten)]
    pub services: Services,
    /// The notation
    #[arg(long, default_value = "table", ignore_case = true)]
    pub format: Layout,
    /// Print only ids
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct Ls {
    /// Also those of which nothing runs
    #[arg(short, long)]
    pub all: bool,
    /// Only those whose name matches, written name=PATTERN
    #[arg(long, value_name = "FILTER", value_parser = values::assignment)]
    pub filter: Vec<(String, String)>,
    /// The notation
    #[arg(long, default_value = "table", ignore_case = true)]
    pub format: Layout,
    /// Print only names
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct Port {
    /// The service
    pub service: String,
    /// The container's port
    pub port: u16,
    /// Which container, from 1
    #[arg(long, value_name = "N")]
    pub index: Option<u32>,
    /// tcp or udp
    #[arg(long, default_value = "tcp")]
    pub protocol: String,
}

#[derive(Args)]
pub struct Stats {
    /// Only this service [default: all]
    pub service: Option<String>,
    /// Also those that don't run
    #[arg(short, long)]
    pub all: bool,
    #[command(flatten)]
    pub template: Template,
    /// Show it once
    #[arg(long)]
    pub no_stream: bool,
    /// Don't shorten ids
    #[arg(long)]
    pub no_trunc: bool,
}

#[derive(Args)]
pub struct Volumes {
    #[command(flatten)]
    pub services: Services,
    #[command(flatten)]
    pub template: Template,
    /// Print only names
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args)]
#[group(skip)]
pub struct Build {
    #[command(flatten)]
    pub build: crate::args::Build,
    /// The buildx builder to use
    #[arg(long, value_name = "NAME")]
    pub builder: Option<String>,
    #[arg(long, hide = true)]
    pub check: bool,
    #[arg(short, long, hide = true)]
    pub memory: Option<String>,
    #[arg(long, hide = true)]
    pub print: bool,
    /// Add a provenance attestation
    #[arg(long, value_name = "VALUE")]
    pub provenance: Option<String>,
    /// Show no progress
    #[arg(short, long)]
    pub quiet: bool,
    /// Add a list of what the image is made of
    #[arg(long, value_name = "VALUE")]
    pub sbom: Option<String>,
    /// Lend builds the ssh agent, as `default`, or a key, as ID=PATH
    #[arg(long, value_name = "KEY", num_args = 0..=1, default_missing_value = "default")]
    pub ssh: Option<String>,
    /// Also build what the services depend on
    #[arg(long)]
    pub with_dependencies: bool,
    #[arg(long, hide = true)]
    pub progress: Option<Progress>,
    /// Flags of Compose's first builder, which Compose ignores too.
    #[arg(long = "parallel", aliases = ["compress", "force-rm", "no-rm"], hide = true)]
    _ignored: bool,
}

#[derive(Args)]
pub struct Pull {
    #[command(flatten)]
    pub services: Services,
    /// Leave out the images that can be built
    #[arg(long)]
    pub ignore_buildable: bool,
    /// Only warn of those that can't be pulled
    #[arg(long)]
    pub ignore_pull_failures: bool,
    /// Also those of what the services depend on
    #[arg(long)]
    pub include_deps: bool,
    /// With `missing`, leave out those that the engine has
    #[arg(long, value_parser = ["always", "missing"])]
    pub policy: Option<String>,
    /// Show no progress
    #[arg(short, long)]
    pub quiet: bool,
    #[arg(long = "parallel", alias = "no-parallel", hide = true)]
    _ignored: bool,
}

#[derive(Args)]
pub struct Push {
    #[command(flatten)]
    pub services: Services,
    /// Only warn of those that can't be pushed
    #[arg(long)]
    pub ignore_push_failures: bool,
    /// Also those of what the services depend on
    #[arg(long)]
    pub include_deps: bool,
    /// Show no progress
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct Commit {
    /// The service
    pub service: String,
    /// The image's name
    #[arg(value_name = "REPOSITORY[:TAG]")]
    pub name: Option<String>,
    /// Its author
    #[arg(short, long)]
    pub author: Option<String>,
    /// A Dockerfile instruction to apply
    #[arg(short, long, value_name = "INSTRUCTION")]
    pub change: Vec<String>,
    /// Which container, from 1
    #[arg(long, value_name = "N")]
    pub index: Option<u32>,
    /// Its comment
    #[arg(short, long)]
    pub message: Option<String>,
    /// With =false, the container goes on running meanwhile
    #[arg(short, long, default_value = "true")]
    pub pause: bool,
}

#[derive(Args)]
pub struct Export {
    /// The service
    pub service: String,
    /// Which container, from 1
    #[arg(long, value_name = "N")]
    pub index: Option<u32>,
    /// Write to this file instead of the output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub struct Config {
    #[command(flatten)]
    pub services: Services,
    /// Print the variables that the files can read
    #[arg(long)]
    pub environment: bool,
    /// The notation [default: yaml]
    #[arg(long, value_parser = ["yaml", "json", "table"])]
    pub format: Option<String>,
    /// Print Compose's hash of these services, or of `*`
    #[arg(long, value_name = "SERVICES")]
    pub hash: Option<String>,
    /// Print the names of the images
    #[arg(long)]
    pub images: bool,
    /// Print an override file that pins each image to its digest
    #[arg(long)]
    pub lock_image_digests: bool,
    /// Print the names of the models that services use
    #[arg(long)]
    pub models: bool,
    /// Print the names of the networks
    #[arg(long)]
    pub networks: bool,
    /// Also show files that contradict themselves
    #[arg(long)]
    pub no_consistency: bool,
    /// Name env files, instead of reading them
    #[arg(long)]
    pub no_env_resolution: bool,
    /// Leave variables as they are written
    #[arg(long)]
    pub no_interpolate: bool,
    /// Leave out the default network and names
    #[arg(long)]
    pub no_normalize: bool,
    /// Keep relative paths relative
    #[arg(long)]
    pub no_path_resolution: bool,
    /// Write to this file instead of the output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Print the names of the profiles
    #[arg(long)]
    pub profiles: bool,
    /// Only check the files
    #[arg(short, long)]
    pub quiet: bool,
    /// Pin each image to its digest
    #[arg(long)]
    pub resolve_image_digests: bool,
    /// Print the names of the services
    #[arg(long = "services", id = "only_services")]
    pub only_services: bool,
    /// Print the variables that the files mention
    #[arg(long)]
    pub variables: bool,
    /// Print the names of the volumes
    #[arg(long)]
    pub volumes: bool,
}

#[derive(Args)]
pub struct Version {
    /// The notation
    #[arg(short, long, value_parser = ["pretty", "json"])]
    pub format: Option<String>,
    /// Print only the number
    #[arg(long)]
    pub short: bool,
}

#[derive(Args)]
pub struct Install {
    #[command(flatten)]
    pub place: Uninstall,
    /// Set aside what is there, until `uninstall`
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Uninstall {
    /// The folder of the link `docker-compose`, such as one on PATH [default: the docker CLI's folder of plugins]
    #[arg(long, value_name = "DIR")]
    pub dir: Option<PathBuf>,
}
