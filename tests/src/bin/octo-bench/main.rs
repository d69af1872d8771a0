//! Measures the `octoctl` that was built beside it, and its peers. `tests/bench` runs it; see docs/benchmarks.md.

mod chain;
mod compose;
mod controller;
mod engine_alone;
mod front;
mod front_http;
mod helm;
mod logs;
mod measure;
mod rebuild;
mod reconcile;
mod scaling;
mod soak;
mod ssh;
mod stand_in;
mod supervisord;
mod watch;

use std::process::ExitCode;

const BENCHMARKS: &[(&str, fn())] = &[
    ("supervisord", supervisord::run),
    ("logs", logs::run),
    ("front", front::run),
    ("http", front_http::run),
    ("drain", front_http::updates),
    ("replicas", front_http::replicas),
    ("scaling", scaling::run),
    ("chain", chain::run),
    ("compose", compose::run),
    ("commands", stand_in::run),
    ("commands-in-group", stand_in::run_in_docker_group),
    ("update", compose::update_under_load),
    ("ssh", ssh::run),
    ("rebuild", rebuild::run),
    ("watch", watch::run),
    ("helm", helm::run),
    ("reconcile", reconcile::run),
    ("controller", controller::run),
    ("soak", soak::run),
];

fn main() -> ExitCode {
    let asked: Vec<String> = std::env::args().skip(1).collect();
    if let [flag, port] = &asked[..]
        && flag == "--echo"
    {
        front::echo(port);
    }
    let names: Vec<&str> = BENCHMARKS.iter().map(|(name, _)| *name).collect();
    if asked.iter().any(|name| !names.contains(&name.as_str())) {
        eprintln!("usage: octo-bench [{}]...", names.join(" | "));
        return ExitCode::from(2);
    }
    println!("| measure | octoctl | beside | ratio | target | |\n|---|---|---|---|---|---|");
    // The soak takes ten minutes, so it runs only by name.
    let is_chosen = |name: &str| if asked.is_empty() { name != "soak" } else { asked.iter().any(|it| it == name) };
    BENCHMARKS.iter().filter(|(name, _)| is_chosen(name)).for_each(|(_, run)| run());
    ExitCode::SUCCESS
}
