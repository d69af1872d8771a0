//! The `caddy` chart, with the real Caddy and certificates from Pebble.

mod certificates;
mod consumers;
mod input;

use std::time::Duration;

use octo_tests::acme::{self, Pebble, Site};
use octo_tests::{Backend, Sandbox, free_port, lab, repository, run, webserver};
use serde_json::{Value, json};

/// A stack that includes the chart, and its certificate authority.
struct Stack {
    sandbox: Sandbox,
    pebble: Pebble,
    /// The published ports for HTTP and HTTPS.
    ports: [u16; 2],
    file: Value,
}

/// Gives the sandbox's folder a copy of the charts, as `charts`.
fn with_charts(sandbox: Sandbox) -> Sandbox {
    run(sandbox.program("cp").arg("-R").arg(repository().join("examples/charts")).arg(".")).ok();
    sandbox
}

impl Stack {
    fn new(backend: Backend) -> Self {
        Self::with_lifetime(backend, acme::LONG)
    }

    fn with_lifetime(backend: Backend, lifetime: Duration) -> Self {
        let (sandbox, ports) = (with_charts(Sandbox::new(backend)), [free_port(), free_port()]);
        let pebble = match backend {
            Backend::BareMetal => Pebble::start("127.0.0.1", ports, lifetime),
            Backend::Docker => Pebble::start(&lab::this_host(), ports, lifetime),
            Backend::Kubernetes => Pebble::start(&lab::this_host(), [80, 443], lifetime),
        };
        let mut file = json!({
            "include": [{"url": "charts/caddy/octo.yaml"}],
            "configs": {"caddy": {
                "http_port": ports[0], "https_port": ports[1], "sites_port": free_port(),
                "email": "admin@example.test", "directory": pebble.directory(), "ca": pebble.ca(),
            }},
        });
        if backend != Backend::Kubernetes {
            file["configs"]["caddy"]["listen"] = "127.0.0.1".into();
        }
        if backend != Backend::BareMetal {
            file["configs"]["caddy"]["image"] = acme::caddy_image().into();
        }
        if backend == Backend::Docker {
            // Docker would pass the name of a stopped service on to this host's name servers.
            file["services"]["caddy"]["dns"] = json!(["127.0.0.1"]);
        }
        Self { sandbox, pebble, ports, file }
    }

    /// Adds the [`webserver`] as a consumer with the host `NAME.example.test`. It answers `NAME-1`.
    fn add(&mut self, name: &str) {
        let site = json!({"interface": "ingress", "data": {"host": format!("{name}.example.test")}});
        let check =
            json!({"tool": "check-tcp", "args": ["{{.service.port}}"], "interval": "1s", "failureThreshold": 60});
        let mut service = json!({
            "command": [webserver(), "{{.service.address}}", format!("{name}-1")],
            "expose": [free_port()],
            "octocompose": {"requires": {"site": site}, "health": [check]},
        });
        if self.sandbox.backend() != Backend::BareMetal {
            service["image"] = lab::web_image().into();
        }
        self.file["services"][name] = service;
    }

    #[track_caller]
    fn start(&self) {
        self.sandbox.stack(&self.file.to_string());
        self.sandbox.run("start").ok().lacks("warning");
        self.pebble.resolve_to(self.http_address().split(':').next().unwrap());
    }

    fn http_address(&self) -> String {
        self.sandbox.address("caddy", self.ports[0], 80)
    }

    fn site(&self, name: &str) -> Site {
        self.pebble.site(&self.sandbox.address("caddy", self.ports[1], 443), &format!("{name}.example.test"))
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}\n{}", self.sandbox.run("logs --tail 40"), self.pebble.log());
        }
    }
}
