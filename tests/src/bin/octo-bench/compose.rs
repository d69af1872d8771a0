//! Starting and updating containers, beside Docker Compose.

use std::time::Duration;

use octo_tests::{Backend, Load, Sandbox, free_port, http};

use crate::measure::*;

const IDLE: &str = "image: '@BUSYBOX@', command: [sleep, '3600'], stop_signal: SIGKILL";
const EVERY_SECOND: &str = "interval: 1s, timeout: 5s";

fn compose_up(sandbox: &Sandbox) -> Duration {
    time(sandbox.program("docker-compose").args(["up", "-d", "--wait"]))
}

fn our_start(sandbox: &Sandbox) -> Duration {
    time_ours(sandbox, "start")
}

/// The first start and the one with nothing to change, ours and then Compose's.
fn both_twice(stack: &str) -> [Duration; 4] {
    medians(3, || {
        let [[first, again], [their_first, their_again]] = [our_start, compose_up].map(|up| {
            let sandbox = Sandbox::new(Backend::Docker);
            sandbox.write("compose.yaml", stack);
            [up(&sandbox), up(&sandbox)]
        });
        [first, again, their_first, their_again]
    })
}

pub fn run() {
    let link = |n: usize| {
        let before = n.checked_sub(1).map(|n| format!("s{n}: {{condition: service_healthy}}")).unwrap_or_default();
        format!("{IDLE}, healthcheck: {{test: [CMD, 'true'], {EVERY_SECOND}}}, depends_on: {{{before}}}")
    };
    let [first, again, their_first, their_again] = both_twice(&services(10, link));
    compare("a chain of 10 containers with 1 s checks", first, ("Compose", their_first), Some(0.4));
    compare("the same with nothing to change", again, ("Compose", their_again), Some(0.05));
    let [first, _, their_first, _] = both_twice(&services(20, |_| IDLE.into()));
    compare("20 independent containers", first, ("Compose", their_first), Some(1.0));
}

pub fn update_under_load() {
    let [ours, theirs] = [our_start, compose_up].map(|up| {
        let (sandbox, port) = (Sandbox::new(Backend::Docker), free_port());
        let update = |version: u32| {
            let keys = format!(
                "image: '@IMAGE@', command: ['@FIXTURE@', '8080', v{version}], ports: ['127.0.0.1:{port}:8080'], \
                 healthcheck: {{test: [CMD, '@FIXTURE@', --check, '8080'], {EVERY_SECOND}}}, \
                 deploy: {{update_config: {{order: start-first}}}}"
            );
            sandbox.write("compose.yaml", &services(1, |_| keys.clone()));
            up(&sandbox);
            http::await_body(&format!("127.0.0.1:{port}"), "/", &format!("v{version} "));
        };
        update(0);
        let load = Load::on(&format!("127.0.0.1:{port}"));
        (1..=10).for_each(update);
        let answers = load.finish();
        (answers.iter().filter(|answer| answer.is_err()).count(), answers.len())
    });
    let lost = |(lost, all): (usize, usize)| format!("{lost} of {all}");
    let text = format!("{} (Compose: {})", lost(ours), lost(theirs));
    state("requests lost in 10 updates on Docker", &text, Some(("0", ours.0 == 0)));
}
