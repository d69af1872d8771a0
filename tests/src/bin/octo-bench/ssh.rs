//! Deploying to a server, beside Docker Compose over the same ssh.

use octo_tests::Sandbox;

use crate::compose::{EVERY_SECOND, IDLE, compose_up, our_start};
use crate::measure::*;

pub fn run() {
    let [ours, theirs] = [our_start, compose_up].map(|up| {
        let mut sandbox = Sandbox::on_server();
        sandbox.set_env("DOCKER_HOST", "ssh://server");
        let deploy = move |version: u32| {
            let keys = |n: usize| {
                let before =
                    n.checked_sub(1).map(|n| format!("s{n}: {{condition: service_healthy}}")).unwrap_or_default();
                let own = if n == 2 { version } else { 0 };
                let check = format!("healthcheck: {{test: [CMD, 'true'], {EVERY_SECOND}}}");
                format!("{IDLE}, {check}, depends_on: {{{before}}}, environment: {{V: {own}}}")
            };
            sandbox.write("compose.yaml", &services(3, keys));
            up(&sandbox)
        };
        deploy(0);
        deploy
    });
    let mut version = 0;
    let [update, again, their_update, their_again] = medians(5, || {
        version += 1;
        [ours(version), ours(version), theirs(version), theirs(version)]
    });
    compare("over ssh, 3 services with nothing to change", again, ("Compose", their_again), Some(0.25));
    compare("over ssh, an update of one of them", update, ("Compose", their_update), Some(1.0));
}
