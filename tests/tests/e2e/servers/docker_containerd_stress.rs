//! Two users fight over one server, which is then pruned and loses its power.

use std::collections::BTreeSet;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_tests::{OwnServer, Running, Traffic, eventually, http, lab, webserver};

use super::User;

const DEPLOYS_OF_EACH: u64 = 15;

/// Ends the `ssh` processes of a command.
fn cut_connections(command: &Running) {
    let threads = std::fs::read_dir(format!("/proc/{}/task", command.pid())).into_iter().flatten().flatten();
    let children: String = threads.filter_map(|it| std::fs::read_to_string(it.path().join("children")).ok()).collect();
    for child in children.split_whitespace() {
        let _ = kill(Pid::from_raw(child.parse().unwrap()), Signal::SIGKILL);
    }
}

/// A number that depends only on `seed`.
fn roll(seed: &str) -> u64 {
    u64::from_str_radix(&octo_core::text::sha256(seed)[..8], 16).unwrap()
}

#[test]
fn overlapping_killed_and_cut_deploys_leave_one_history_and_lose_no_request() {
    let server = OwnServer::boot();
    let sandbox = server.sandbox();
    sandbox.stack(&format!(
        r#"
        name: "@PROJECT@"
        octoctl: {{engine: {{history: 100}}}}
        secrets: {{password: {{generate: {{}}}}}}
        x-image: &image {}
        services:
          web:
            image: *image
            command: [{:?}, "0.0.0.0:8000", "${{V}}"]
            environment: {{PASSWORD: "{{{{.secrets.password}}}}"}}
            ports: ["8000:8000"]
            restart: unless-stopped
            healthcheck: {{test: [CMD, wget, -qO-, "http://127.0.0.1:8000"], interval: 5s, timeout: 30s}}
            deploy: {{update_config: {{order: start-first}}}}
          worker:
            image: *image
            command: [sleep, "3600"]
            volumes: [data:/data]
            octocompose:
              actions: {{tick: {{command: [sh, -c, "date +%H:%M >>/data/ticks"], schedule: "* * * * *"}}}}
        volumes: {{data: {{}}}}
        "#,
        lab::web_image(),
        webserver()
    ));
    let user = |name, login: &str, version: &str| {
        User::of(&sandbox, name).with("DOCKER_HOST", &format!("ssh://{login}@server")).with("V", version)
    };
    let inside = |service: &str, line: &str| {
        server.shell(&format!("docker exec {}-{service}-1 sh -c '{line}'", sandbox.project())).ok().stdout
    };
    let address = format!("{}:8000", server.address());
    user("laptop", "deploy", "v0").check_out().run("start").ok();
    user("ci", "colleague", "v0").check_out().run("autostart enable").ok().stdout_has("enabled");
    let password = inside("web", "echo $PASSWORD");

    let traffic = Traffic::on(&address, &address);
    std::thread::scope(|scope| {
        for (name, login) in [("laptop", "deploy"), ("ci", "colleague")] {
            scope.spawn(move || {
                for number in 1..=DEPLOYS_OF_EACH {
                    let version = format!("{name}{number}");
                    let deploy = user(name, login, &version).spawn("start --wait-lock 10m");
                    let fate = roll(&version) % 3;
                    if fate == 0 {
                        deploy.wait_for(Duration::from_secs(600)).unwrap().ok();
                        continue;
                    }
                    // The time is only where the blow lands. Most land while it has the lock.
                    if number % 4 != 0 {
                        while !deploy.stderr().contains("Starting") && octo_tests::is_alive(deploy.pid()) {
                            std::thread::sleep(Duration::from_millis(20));
                        }
                    }
                    std::thread::sleep(Duration::from_millis(roll(&format!("when {version}")) % 2000));
                    if fate == 1 {
                        deploy.kill();
                    } else {
                        cut_connections(&deploy);
                        deploy.wait_for(Duration::from_secs(600)).unwrap();
                    }
                }
            });
        }
    });
    let last = user("laptop", "deploy", "last");
    last.run("start").ok();
    http::await_body(&address, "/", "last ");
    let tally = traffic.finish();
    tally.assert_none_lost();
    assert!(tally.versions.len() > 5, "{:?}", tally.versions);
    assert_eq!(inside("web", "echo $PASSWORD"), password);
    let history =
        || user("visitor", "colleague", "").run("-p @PROJECT@ history --json").ok().json()["revisions"].clone();
    let revisions = history().as_array().unwrap().clone();
    assert!(revisions.iter().zip(1..).all(|(revision, number)| revision["revision"] == number), "{revisions:?}");
    assert_eq!(
        BTreeSet::from_iter(revisions.iter().map(|it| it["author"]["user"].as_str().unwrap())),
        ["ci", "laptop"].into()
    );
    let containers = server.shell("docker ps --format '{{.Names}}' --filter label=dev.octocompose.unit").ok().lines();
    assert_eq!(containers.len(), 2, "{containers:?}");

    server.shell("docker system prune --all --volumes --force").ok();
    assert_eq!(history().as_array().unwrap(), &revisions);
    server.reboot();
    http::await_body(&address, "/", "last ");
    // It has no restart policy, so only `autostart` brings it back.
    let ticks = || server.shell(&format!("docker exec {}-worker-1 cat /data/ticks", sandbox.project()));
    eventually("the worker is back, and its schedule has run", || ticks().code == 0);
    let ticks = ticks().lines();
    assert_eq!(BTreeSet::from_iter(&ticks).len(), ticks.len(), "a schedule ran twice: {ticks:?}");
    user("ci", "colleague", "after").run("start").ok();
    assert_eq!(inside("web", "echo $PASSWORD"), password);
}
