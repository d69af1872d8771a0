//! Starting and updating containers, beside Docker Compose.

use std::time::Duration;

use octo_tests::{Backend, NGINX, Sandbox, Traffic, free_port, http, lab, nginx_settings, webserver};

use crate::measure::*;

pub const IDLE: &str = "image: '@BUSYBOX@', command: [sleep, '3600'], stop_signal: SIGKILL";
pub const EVERY_SECOND: &str = "interval: 1s, timeout: 5s";

pub fn compose_up(sandbox: &Sandbox) -> Duration {
    time(sandbox.program("docker-compose").args(["up", "-d", "--wait"]))
}

pub fn our_start(sandbox: &Sandbox) -> Duration {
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
    compare("a chain of 10 containers with 1 s checks", first, ("Compose", their_first), Some(0.15));
    compare("the same with nothing to change", again, ("Compose", their_again), Some(0.05));
    let [first, _, their_first, _] = both_twice(&services(20, |_| IDLE.into()));
    compare("20 independent containers", first, ("Compose", their_first), Some(0.45));
}

pub fn update_under_load() {
    let [ours, theirs] = [our_start, compose_up].map(|up| {
        let sandbox = Sandbox::new(Backend::Docker);
        let ports = [free_port(), free_port()];
        let [http1, http2] = ports.map(|port| format!("127.0.0.1:{port}"));
        let settings = sandbox.write("nginx.conf", &nginx_settings("0.0.0.0", ports, "/tmp", "web:8000"));
        let image = lab::web_image();
        let nginx = format!(
            "image: {image}, command: [{NGINX}, -e, stderr, -c, /nginx.conf], volumes: ['{}:/nginx.conf:ro'], \
             ports: ['{http1}:{}', '{http2}:{}'], depends_on: [web]",
            settings.display(),
            ports[0],
            ports[1]
        );
        let update = |version: u32| {
            let web = format!(
                "image: {image}, command: [{:?}, '0.0.0.0:8000', v{version}], \
                 healthcheck: {{test: [CMD, wget, -qO-, 'http://127.0.0.1:8000'], {EVERY_SECOND}}}, \
                 deploy: {{update_config: {{order: start-first}}}}",
                webserver()
            );
            sandbox.write("compose.yaml", &format!("services: {{web: {{{web}}}, nginx: {{{nginx}}}}}"));
            up(&sandbox);
            http::await_body(&http1, "/", &format!("v{version} "));
        };
        update(0);
        let traffic = Traffic::on(&http1, &http2);
        (1..=10).for_each(update);
        let tally = traffic.finish();
        (tally.lost.len(), tally.lost.len() + tally.answered)
    });
    let lost = |(lost, all): (usize, usize)| format!("{lost} of {all}");
    let text = format!("{} (Compose: {})", lost(ours), lost(theirs));
    state("requests lost in 10 updates on Docker, kept alive through nginx", &text, Some(("0", ours.0 == 0)));
}
