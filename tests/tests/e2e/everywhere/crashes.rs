//! `octoctl` is killed during an update, and the next `start` finishes it.

use std::time::Instant;

use octo_tests::{Backend, Sandbox, eventually, eventually_eq, free_port, http, on_every_backend};

use super::updates::web_stack;
use super::{IDLE, assert_settled, inside, sh, with_data};

on_every_backend!(a_live_update_excludes_another_and_a_dead_one_does_not, updates_killed_at_random_converge);

fn a_live_update_excludes_another_and_a_dead_one_does_not(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let write = |version: &str, init: &str| {
        sandbox.stack(&format!(
            r#"
            volumes: {{data: }}
            services:
              store: {{{}}}
              app: {{{}, stop_grace_period: 1s, octocompose: {{init: [{init}]}}}}
            "#,
            with_data(IDLE),
            with_data(&format!("echo {version}; {IDLE}")),
        ));
    };
    write("v1", "");
    sandbox.run("start").ok();

    let gated = "echo begun >> $DATA/steps; until test -e $DATA/open; do sleep 0.1; done";
    write("v2", &format!("{{tool: run, args: {}}}", sh(gated)));
    let steps = || inside(&sandbox, "store", "cat $DATA/steps || true");
    let first = sandbox.spawn("start");
    eventually_eq("the update is midway", ["begun"], steps);
    let second = sandbox.spawn("start");
    eventually("the second start meets the first", || second.stderr().contains("another"));
    assert_eq!(steps(), ["begun"]);

    second.kill();
    first.kill().exits(137);
    inside(&sandbox, "store", "touch $DATA/open");
    sandbox.run("start").ok();
    sandbox.await_log("app", "v2");
    assert_settled(&sandbox, 2, 0);
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// A number from 0 to 1 that depends only on the seed and the round.
fn moment(seed: u64, round: u64) -> f64 {
    let digest = octo_core::text::sha256(format!("{seed} {round}"));
    f64::from(u16::from_str_radix(&digest[..4], 16).unwrap()) / f64::from(u16::MAX)
}

fn updates_killed_at_random_converge(backend: Backend) {
    let (sandbox, port) = (Sandbox::new(backend), free_port());
    let (kills, seed) = (setting("OCTO_TEST_KILLS", 3), setting("OCTO_TEST_SEED", 1));
    let write = |version: &str| {
        let keys = "deploy: {replicas: 2}\n            depends_on: [store]";
        let others = format!(
            r#"
            secrets: {{key: {{generate: {{length: 16}}}}}}
            volumes: {{data: }}
            services:
              seed: {{{seed}}}
              store:
                {{{store}, secrets: [key], stop_grace_period: 1s, octocompose: {{init: [{{tool: run, args: {init}}}]}},
                  depends_on: {{seed: {{condition: service_completed_successfully}}}}}}
            "#,
            seed = with_data(&format!("echo seed {version} >> $DATA/log")),
            init = sh(&format!("echo init {version} >> $DATA/log")),
            store =
                with_data(&format!("echo store {version} $(cat {{{{.service.secrets.key}}}}) >> $DATA/log; {IDLE}")),
        );
        let web = sandbox.expand(&web_stack(port, version, keys));
        sandbox.stack(&(sandbox.expand(&others) + web.strip_prefix("services:\n").unwrap()));
    };
    write("first");
    sandbox.run("start").ok();
    let key = sandbox.run("secrets get key --reveal").ok().stdout.trim().to_owned();
    write("timed");
    let began = Instant::now();
    sandbox.run("start").ok();
    let mut length = began.elapsed();

    let (mut round, mut killed, mut log) = (0, 0, vec![]);
    while killed < kills {
        round += 1;
        let (version, delay) = (format!("v{round}"), length.mul_f64(moment(seed, round)));
        write(&version);
        match sandbox.spawn("start").wait_for(delay) {
            // It was quicker than the one that was timed, so this round doesn't count.
            Ok(finished) => {
                finished.ok();
                length = length.mul_f64(0.95);
            }
            Err(outcome) => {
                killed += 1;
                println!("seed {seed}, round {round}: killed after {delay:?} of {length:?}\n{}", outcome.stderr);
            }
        }
        sandbox.run("start").ok();
        assert_settled(&sandbox, 4, 2);
        http::await_body(&sandbox.address("web", port, 8080), "/", &format!("{version} "));

        let before = std::mem::take(&mut log);
        let wanted = [format!("seed {version}"), format!("init {version}"), format!("store {version} {key}")];
        eventually("the job, the migration and the store have run, with the first secret", || {
            log = inside(&sandbox, "store", "cat $DATA/log");
            wanted.iter().all(|line| log.contains(line))
        });
        assert!(log.starts_with(&before) && log[0] == "seed first", "data was lost: {before:?} became {log:?}");
    }
}
