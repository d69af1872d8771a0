use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use octo_core::Timestamp;

use super::values;

#[derive(Subcommand)]
pub enum Command {
    /// Bring the stack to what the files say, and wait until it is ready
    #[command(visible_alias = "up")]
    Start(Start),
    /// Start the stack, show it, and apply edits until it is ended; then stop it
    Dev {
        /// Only these services, and what they depend on [default: all]
        #[arg(value_name = "SERVICE")]
        services: Vec<String>,
        /// Print prefixed lines, even on a terminal
        #[arg(long)]
        plain: bool,
    },
    /// Show what `start` would change, and why
    Plan {
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        json: Json,
        #[command(flatten)]
        reveal: Reveal,
        /// Exit with status 3 if there are changes
        #[arg(long)]
        exit_code: bool,
    },
    /// Stop services, dependants first; data stays
    Stop(Stop),
    /// Stop services and start them again, with their present secret and config files
    Restart(Stop),
    /// Set counts of replicas, which hold until the files' own counts change
    Scale {
        /// A service and its count
        #[arg(required = true, value_name = "SERVICE=COUNT", value_parser = values::count)]
        counts: Vec<(String, u32)>,
        /// Also replace the replicas that stay
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Stop and remove services; data stays
    Down {
        #[command(flatten)]
        only: Only,
        /// Also delete their volumes, as far as the files declare them, and with the last one the generated secrets
        #[arg(short, long)]
        volumes: bool,
        /// Also take down the services that were started from other files
        #[arg(long)]
        remove_orphans: bool,
    },
    /// Write off a target that is gone for good, and has left the files
    Forget {
        /// Its key of `octoctl.targets`
        target: String,
    },
    /// Show the state and health of services; with --quiet, the ids of their running instances
    #[command(visible_alias = "ps")]
    Status {
        #[command(flatten)]
        only: Only,
        #[command(flatten)]
        json: Json,
        /// Show it again whenever it changes; on a terminal, as a dashboard
        #[arg(short, long)]
        watch: bool,
        /// With --watch: print the table, even on a terminal
        #[arg(long, requires = "watch")]
        plain: bool,
        /// With --quiet: also the instances that don't run
        #[arg(short, long)]
        all: bool,
    },
    /// Print the output of services
    Logs(Logs),
    /// Run a command in a running instance, and exit with its status
    Exec {
        #[command(flatten)]
        attach: Attach,
        /// Which instance, from 1 [default: the first that runs]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        index: Option<u32>,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Run a disposable instance of a service, and exit with its status
    Run(Run),
    /// Send a signal to the main process of services' instances
    Signal {
        /// Its name or number, such as HUP
        #[arg(value_parser = values::signal)]
        signal: i32,
        /// The services
        #[arg(required = true, value_name = "SERVICE")]
        services: Vec<String>,
        /// Which instance, from 1 [default: all that run]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        index: Option<u32>,
    },
    /// Copy files between a service's instances and this host
    Cp(Copy),
    /// Join the input and output of a running instance's main process
    Attach(Join),
    /// Run one of a service's actions, or list them
    Action {
        /// The service
        service: String,
        /// The action to run
        name: Option<String>,
        /// A parameter of the action
        #[arg(long, value_name = "NAME=VALUE", value_parser = values::assignment, requires = "name")]
        param: Vec<(String, String)>,
        #[command(flatten)]
        json: Json,
    },
    /// List the stacks that were started from this host, and all at the destination
    Ls(Json),
    /// List the copies of stacks that were started from this host
    #[command(args_conflicts_with_subcommands = true)]
    Copies {
        #[command(subcommand)]
        command: Option<Copies>,
        #[command(flatten)]
        json: Json,
    },
    /// Print where a service's ports are published
    Port {
        /// The service
        service: String,
        /// A container port, such as 80 or 53/udp, or its name [default: all]
        port: Option<String>,
    },
    /// Bring services' ports to this host, until interrupted
    Forward {
        /// Services, each optionally followed by its ports as PORT, LOCAL:PORT or :PORT [default: all published ports]
        #[arg(value_name = "SERVICE|PORT")]
        words: Vec<String>,
        /// The address to listen on
        #[arg(long, default_value = "127.0.0.1", value_name = "IP")]
        address: IpAddr,
    },
    /// Build services' images or programs
    Build(Build),
    /// Pull services' images, or download their programs
    Pull(Only),
    /// Run the `validate` steps, and the health checks of what is running
    Check {
        #[command(flatten)]
        only: Only,
        #[command(flatten)]
        json: Json,
    },
    /// Print what has happened to the stack
    Events {
        /// Go on with new events
        #[arg(short, long)]
        follow: bool,
        /// Only from this time on, such as 10m or 2030-01-02T15:04:05Z
        #[arg(long, value_name = "TIME", value_parser = values::moment)]
        since: Option<Timestamp>,
        #[command(flatten)]
        json: Json,
    },
    /// Draw the dependencies between services
    Graph {
        /// The notation
        #[arg(long, default_value = "tree")]
        format: Drawing,
    },
    /// Check, print and compare the merged configuration; alone, it is `config show`
    Config {
        #[command(subcommand)]
        command: Option<Config>,
    },
    /// Print what the operator would create, without changing it
    Render {
        #[command(flatten)]
        document: Document,
        /// Print one resource for the Kubernetes controller instead
        #[arg(long = "as", value_name = "SHAPE")]
        shape: Option<Shape>,
    },
    /// List the revisions and the runs of actions
    History(Json),
    /// Go back to an earlier revision
    Rollback {
        /// Its number in `history` [default: the good one before the current]
        revision: Option<u32>,
        /// Go back past an irreversible step
        #[arg(long)]
        force: bool,
        /// Only show what would change
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        reveal: Reveal,
        #[command(flatten)]
        wait: Wait,
        #[command(flatten)]
        json: Json,
    },
    /// Move included charts to a newer release, one major version at a time
    Upgrade {
        /// The release to reach [default: the newest that the range allows]
        #[arg(id = "release", value_name = "VERSION")]
        version: Option<String>,
        /// Only show the steps
        #[arg(long, visible_alias = "check")]
        dry_run: bool,
        #[command(flatten)]
        wait: Wait,
        #[command(flatten)]
        json: Json,
    },
    /// Print octoctl's version
    Version {
        /// Also list the stack's charts, and their newer releases
        #[arg(long)]
        check: bool,
        #[command(flatten)]
        json: Json,
    },
    /// Manage the keys whose signatures are accepted
    #[command(subcommand)]
    Trust(Trust),
    /// List, read and rotate the stack's secrets
    #[command(subcommand)]
    Secrets(Secrets),
    /// Keep the stack as it should be, until interrupted
    Reconcile {
        /// Tell of drift, and change nothing
        #[arg(long)]
        report_only: bool,
        /// Also apply edits to the files
        #[arg(long)]
        watch: bool,
        /// Serve /metrics and /healthz at this address, such as 127.0.0.1:9100
        #[arg(long, value_name = "IP:PORT")]
        listen: Option<SocketAddr>,
    },
    /// Bring the stack back after a reboot, through systemd
    #[command(subcommand)]
    Autostart(Autostart),
    /// Run stacks that are Kubernetes resources
    #[cfg(feature = "kubernetes")]
    #[command(subcommand)]
    Controller(crate::commands::controller::Command),
    /// Test an operator of your own
    #[cfg(feature = "conformance")]
    #[command(subcommand)]
    Operator(crate::commands::operator::Command),
    /// Take Docker Compose's command line; see `octoctl compose --help`
    #[command(disable_help_flag = true)]
    Compose {
        /// Its flags and command
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<String>,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write manual pages
    Man {
        /// The folder to write them to
        dir: PathBuf,
    },
    /// Prints the reference part of docs/cli.md.
    #[command(hide = true)]
    Reference,
    /// Runs the agent of the deployment in this state folder.
    #[command(hide = true)]
    Agent { dir: PathBuf },
    /// Is the agent beside a remote engine.
    #[command(hide = true, name = octo_core::operator::AGENT_COMMAND)]
    StationedAgent,
    /// Answers a line of stdin for that agent.
    #[command(hide = true, name = octo_core::operator::VISIT_COMMAND)]
    VisitAgent,
    /// Joins its standard streams to a service's port, for `forward` on another machine.
    #[command(hide = true)]
    Dial { service: String, port: u16 },
    /// What an autostart unit runs when it starts.
    #[command(hide = true)]
    Boot { dir: PathBuf },
    /// What an autostart unit runs when it stops.
    #[command(hide = true)]
    Shutdown { dir: PathBuf },
}

#[derive(Args, Clone, Copy)]
pub struct Json {
    /// Print JSON
    #[arg(long = "json", id = "json")]
    pub on: bool,
}

#[derive(Subcommand)]
pub enum Copies {
    /// Remove the copies whose folder is gone, with their data
    Prune {
        /// Don't ask about those whose folder may only have been moved
        #[arg(short, long)]
        yes: bool,
    },
    /// Remove a copy, with its volumes, secrets, history and built images
    Remove {
        /// A copy of this stack, or the project of any copy that `copies` lists [default: the one in use]
        name: Option<String>,
    },
}

#[derive(Args)]
pub struct Only {
    /// Only these services [default: all]
    #[arg(value_name = "SERVICE")]
    pub services: Vec<String>,
}

#[derive(Args)]
pub struct Scope {
    /// Only these services, and what they depend on [default: all]
    #[arg(value_name = "SERVICE")]
    pub services: Vec<String>,
    /// Leave out what the named services depend on
    #[arg(long)]
    pub no_deps: bool,
    /// Replace services even if nothing differs
    #[arg(long, alias = "force-recreate")]
    pub force: bool,
    /// Also remove the services that were started from other files
    #[arg(long)]
    pub remove_orphans: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Reveal {
    /// In differences, show the values that came from variables and env files
    #[arg(long = "reveal", id = "reveal")]
    pub on: bool,
}

#[derive(Args)]
pub struct Wait {
    /// How long each service has to become ready, such as 90s
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    pub timeout: Option<Duration>,
    /// How long to wait while another command changes the stack, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    pub wait_lock: Option<Duration>,
}

#[derive(Args)]
pub struct Start {
    #[command(flatten)]
    pub scope: Scope,
    /// Run `build` first
    #[arg(long, conflicts_with = "dry_run")]
    pub build: bool,
    /// Don't wait for new services that nothing depends on
    #[arg(long)]
    pub no_wait: bool,
    #[command(flatten)]
    pub wait: Wait,
    /// Only show what would change
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub reveal: Reveal,
    /// Leave a failed update as it is
    #[arg(long)]
    pub no_rollback: bool,
    /// Stay, print the logs, and stop what it named or started on SIGTERM or Ctrl-C; works as a container's init
    #[arg(long, conflicts_with_all = ["dry_run", "json"])]
    pub foreground: bool,
    #[command(flatten)]
    pub json: Json,
    /// Compose's flag for what always happens.
    #[arg(short = 'd', long = "detach", hide = true, conflicts_with = "foreground")]
    _detach: bool,
    /// Compose's flag for what always happens.
    #[arg(long = "wait", hide = true, conflicts_with = "no_wait")]
    _wait: bool,
}

#[derive(Args)]
pub struct Stop {
    #[command(flatten)]
    pub only: Only,
    /// Kill them, without their grace period
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Logs {
    #[command(flatten)]
    pub only: Only,
    /// Go on with new lines
    #[arg(short, long)]
    pub follow: bool,
    /// Show the instances that were last replaced, rolled back or taken down
    #[arg(long, conflicts_with_all = ["follow", "revision"])]
    pub previous: bool,
    /// Show the instances that ran this revision's version, even if they are gone
    #[arg(long, value_name = "N", conflicts_with = "follow")]
    pub revision: Option<u32>,
    /// Begin with this many of each instance's last lines
    #[arg(short = 'n', long, value_name = "N", value_parser = values::tail)]
    pub tail: Option<usize>,
    /// Only from this time on, such as 10m or 2030-01-02T15:04:05Z
    #[arg(long, value_name = "TIME", value_parser = values::moment)]
    pub since: Option<Timestamp>,
    /// Show each line's time
    #[arg(short, long)]
    pub timestamps: bool,
    /// Don't show each line's service
    #[arg(long, alias = "no-log-prefix")]
    pub no_prefix: bool,
}

#[derive(Args)]
pub struct Attach {
    /// The service
    pub service: String,
    /// Give it no terminal, even when run from one
    #[arg(short = 'T', long, alias = "no-TTY")]
    pub no_tty: bool,
    /// Set a variable; with no value, pass on this shell's
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    pub env: Vec<String>,
    /// Run as this user
    #[arg(short, long)]
    pub user: Option<String>,
    /// Run in this folder
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// Compose's flag for what happens unless it is set to false.
    #[arg(short, long, hide = true, default_value = "true")]
    pub interactive: bool,
    /// The same, at a terminal.
    #[arg(short, long, hide = true, default_value = "true")]
    pub tty: bool,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub attach: Attach,
    /// Run this instead of the service's entrypoint and command
    #[arg(long, value_name = "COMMAND")]
    pub entrypoint: Option<String>,
    /// Don't start what the service depends on
    #[arg(long)]
    pub no_deps: bool,
    /// Publish the service's ports
    #[arg(short = 'P', long)]
    pub service_ports: bool,
    /// Mount a volume or a path of this host
    #[arg(short, long, value_name = "SOURCE:TARGET")]
    pub volume: Vec<String>,
    /// Remove it when it has ended. Only `compose run` on Docker keeps it otherwise
    #[arg(long = "rm")]
    pub remove: bool,
    /// The program and its arguments [default: the service's command]
    #[arg(trailing_var_arg = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct Build {
    #[command(flatten)]
    pub only: Only,
    /// Set a build's variable; with no value, pass on this shell's
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub build_arg: Vec<String>,
    /// Build without the cache
    #[arg(long)]
    pub no_cache: bool,
    /// Pull the images that builds start from, even if they are there
    #[arg(long)]
    pub pull: bool,
    /// Push the images to their registries
    #[arg(long)]
    pub push: bool,
}

#[derive(Args)]
pub struct Copy {
    /// SERVICE:PATH, a path of this host, or - for a tar archive on the input
    pub from: String,
    /// The same, where - is a tar archive on the output
    pub to: String,
    /// Also copy to one-offs
    #[arg(long)]
    pub all: bool,
    /// Keep the owners of what is copied out, and give what is copied in to the container's user
    #[arg(short, long)]
    pub archive: bool,
    /// If the source is a symbolic link, copy what it leads to
    #[arg(short = 'L', long)]
    pub follow_link: bool,
    /// Which instance, from 1 [default: to all, or from the first]
    #[arg(long, value_name = "N")]
    pub index: Option<u32>,
}

#[derive(Args)]
pub struct Join {
    /// The service
    pub service: String,
    /// The keys that leave it running [default: ctrl-p,ctrl-q]
    #[arg(long, value_name = "KEYS")]
    pub detach_keys: Option<String>,
    /// Which instance, from 1 [default: the first that runs]
    #[arg(long, value_name = "N")]
    pub index: Option<u32>,
    /// Give it no input
    #[arg(long)]
    pub no_stdin: bool,
    /// Pass signals on to it, instead of leaving it running at Ctrl-C; `compose` does so unless this is set to false
    #[arg(long)]
    pub sig_proxy: bool,
}

#[derive(Args)]
pub struct Document {
    /// The notation
    #[arg(long, default_value = "yaml")]
    pub format: Format,
    /// Show secrets instead of masking them
    #[arg(long)]
    pub reveal: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Yaml,
    Json,
    Toml,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Shape {
    Stack,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Drawing {
    Tree,
    Mermaid,
    Dot,
}

#[derive(Subcommand)]
pub enum Config {
    /// Check the files, without contacting a backend
    Validate,
    /// Print the merged configuration
    Show {
        /// Only this service
        service: Option<String>,
        #[command(flatten)]
        document: Document,
    },
    /// Compare a revision with the files, or with another revision
    Diff {
        /// A revision [default: the current one]
        #[arg(value_name = "A")]
        from: Option<u32>,
        /// Another revision [default: the files]
        #[arg(value_name = "B")]
        to: Option<u32>,
        #[command(flatten)]
        reveal: Reveal,
        #[command(flatten)]
        json: Json,
    },
    /// Print the JSON Schema of a stack file, for editors
    Schema {
        /// The notation
        #[arg(long, default_value = "json")]
        format: Format,
    },
}

#[derive(Subcommand)]
pub enum Trust {
    /// Trust an OpenPGP public key
    Add {
        /// Its file or URL
        key: String,
        /// Adding a key is the confirmation.
        #[arg(short = 'y', long = "yes", hide = true)]
        _yes: bool,
    },
    /// Stop trusting a key
    Remove {
        /// Its fingerprint
        fingerprint: String,
    },
    /// List the trusted keys
    List(Json),
    /// Show the keys that the stack's includes name, and trust them once confirmed
    All {
        /// Don't ask
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Subcommand)]
pub enum Secrets {
    /// List the secrets and who gets them, without their values
    List(Json),
    /// Print a secret's value
    Get {
        /// The secret
        name: String,
        /// Asking for a value reveals it.
        #[arg(long = "reveal", hide = true)]
        _reveal: bool,
    },
    /// Make or fetch secrets anew, and update the services that get them
    Rotate {
        /// The secrets
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Replace a generated secret even though a volume may hold the old value
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        wait: Wait,
    },
}

#[derive(Subcommand)]
pub enum Autostart {
    /// Install a unit that brings back the current revision at boot
    Enable,
    /// Remove that unit; the stack keeps running
    Disable,
    /// Say whether it is installed
    Status(Json),
}
