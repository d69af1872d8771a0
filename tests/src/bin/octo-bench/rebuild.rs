//! An edit to one file of a large build context, until it runs, beside Docker Compose.

use std::process::Command;

use octo_tests::{Sandbox, server};

use crate::measure::*;

const FOLDERS: usize = 500;
const FILES_IN_EACH: usize = 100;

/// It runs on the lab's server, whose build cache goes with it.
pub fn run() {
    let mut sandboxes = [with_context(), with_context()];
    let mut version = 0;
    for (route, host) in [("a socket", server::socket()), ("ssh", "ssh://server".to_owned())] {
        sandboxes.iter_mut().for_each(|sandbox| sandbox.set_env("DOCKER_HOST", &host));
        let [ours, theirs] = &sandboxes;
        let mut round = || {
            version += 1;
            let compose = ["up", "-d", "--build"];
            [
                rebuild(ours, ours.command().arg("start"), version),
                rebuild(theirs, theirs.program("docker-compose-2").args(compose), version),
            ]
        };
        // The first sends the whole context.
        round();
        let [ours, theirs] = medians(3, round);
        compare(
            &format!("one edit in a context of 50,000 files, through {route}"),
            ours,
            ("Compose 2.40", theirs),
            Some(1.0),
        );
    }
}

fn with_context() -> Sandbox {
    let sandbox = Sandbox::on_server();
    sandbox.write("compose.yaml", "services: {app: {build: app, command: [sleep, '3600'], stop_signal: SIGKILL}}");
    sandbox.write("app/Dockerfile", "FROM @BUSYBOX@\nCOPY . /src\n");
    for folder in 0..FOLDERS {
        let dir = sandbox.path(&format!("app/d{folder}"));
        std::fs::create_dir(&dir).unwrap();
        for file in 0..FILES_IN_EACH {
            std::fs::write(dir.join(format!("f{file}")), format!("{folder} {file}\n").repeat(100)).unwrap();
        }
    }
    sandbox
}

fn rebuild(sandbox: &Sandbox, command: &mut Command, version: u32) -> std::time::Duration {
    // With the project's name in it, neither side gets the other's layer from the cache.
    let text = format!("{} {version}", sandbox.project());
    sandbox.write("app/d7/f7", &text);
    let took = time(command);
    sandbox.docker(&["exec", &sandbox.expand("@PROJECT@-app-1"), "cat", "/src/d7/f7"]).ok().stdout_has(&text);
    took
}
