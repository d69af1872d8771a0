//! `octoctl compose` beside Docker Compose, command by command.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use octo_tests::{Backend, Sandbox, free_port, octoctl};

use crate::compose::IDLE;
use crate::measure::*;

/// A day with one project, in order, and each line's target.
const LINES: [(&str, f64); 28] = [
    ("version", 1.0),
    ("config", 0.25),
    ("pull", 1.0),
    ("create", 1.0),
    ("start", 1.0),
    ("up -d", 0.25),
    ("up -d --wait", 1.0),
    ("ps", 0.25),
    ("exec -T s0 true", 0.25),
    ("ls", 1.0),
    ("logs", 1.0),
    ("top", 1.0),
    ("images", 1.0),
    ("volumes", 1.0),
    ("port s4 80", 1.0),
    ("stats --no-stream s0", 1.0),
    ("cp compose.yaml s0:/", 1.0),
    ("pause", 1.0),
    ("unpause", 1.0),
    ("run --rm -T s1 true", 1.0),
    ("restart", 1.0),
    ("up -d --force-recreate", 1.0),
    ("scale s2=3", 1.0),
    ("stop", 1.0),
    ("rm -f", 1.0),
    ("up --detach", 1.0),
    ("kill s4", 1.0),
    ("down -v", 1.0),
];

fn project() -> Sandbox {
    let keys = |n: usize| match n {
        0 => format!("{IDLE}, volumes: ['data:/data']"),
        4 => format!("{IDLE}, depends_on: [s1], ports: ['127.0.0.1:{}:80']", free_port()),
        _ => format!("{IDLE}, depends_on: [s0]"),
    };
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write("compose.yaml", &(services(5, keys) + "volumes: {data: {}}\n"));
    sandbox
}

pub fn run() {
    measure("", |project, program| project.program(program));
}

/// As a user who reaches the store only through the engine.
pub fn run_in_docker_group() {
    measure(", in the group `docker`", Sandbox::program_of_docker_group);
}

fn measure(who: &str, command: fn(&Sandbox, &Path) -> Command) {
    let tools: [(PathBuf, &[&str]); 2] = [(octoctl(), &["compose"]), ("docker-compose".into(), &[])];
    let times: [Duration; LINES.len() * 2] = medians(5, || {
        let projects = [project(), project()];
        std::array::from_fn(|at| {
            let (program, first) = &tools[at % 2];
            time(command(&projects[at % 2], program).args(*first).args(LINES[at / 2].0.split(' ')))
        })
    });
    for ((line, target), times) in LINES.iter().zip(times.chunks(2)) {
        compare(&format!("`compose {line}`{who}"), times[0], ("Compose", times[1]), Some(*target));
    }
}
