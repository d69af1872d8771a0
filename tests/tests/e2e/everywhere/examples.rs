//! The stacks under `examples/`, as their pages describe them.

use std::process::Command;
use std::sync::Once;

use octo_tests::{Backend, Sandbox, Status, eventually_eq, free_port, http, lab, on_every_backend, repository, run};

#[test]
fn the_guestbook_compiles_itself_and_keeps_its_entries() {
    let (mut sandbox, port) = (Sandbox::new(Backend::BareMetal), free_port());
    sandbox.copy_from("examples/guestbook");
    sandbox.set_env("WEB_PORT", port.to_string());
    sandbox.set_env("STORE_PORT", free_port().to_string());
    let rustup = std::env::var("RUSTUP_HOME").unwrap_or_else(|_| std::env::var("HOME").unwrap() + "/.rustup");
    sandbox.set_env("RUSTUP_HOME", rustup);
    let address = format!("127.0.0.1:{port}");
    let page = || http::get(&address, "/").unwrap().text();

    sandbox.run_bare("start").ok().says(&format!("http://localhost:{port}"));
    assert_eq!(http::request(&address, "POST", "/", "entry=caf%C3%A9+%3Cb%3E").unwrap().status, 303);
    let before = Status::new(sandbox.run_bare("status --json").ok().json());
    sandbox.run_bare("--set configs.web.title=Visitors start").ok();
    let after = Status::new(sandbox.run_bare("status --json").ok().json());
    assert_eq!(after.replaced_since(&before), ["web"]);
    assert!(page().contains("<h1>Visitors</h1>"), "{}", page());
    sandbox.run_bare("rollback").ok();
    assert!(page().contains("<h1>Guestbook</h1>"), "{}", page());

    sandbox.run_bare("down").ok();
    assert!(http::get(&address, "/").is_err());
    sandbox.run_bare("start").ok();
    assert!(page().contains("<li>café &lt;b></li>"), "{}", page());
    sandbox.run_bare("down --volumes").ok();
    eventually_eq("no process is left", [], || sandbox.processes());
}

/// A copy of `examples/debian` with ports of its own, and its images.
pub struct Debian {
    pub sandbox: Sandbox,
    web_port: u16,
    cache_port: u16,
}

impl Debian {
    pub fn new(backend: Backend) -> Self {
        static IMAGES: Once = Once::new();
        let mut sandbox = Sandbox::new(backend);
        sandbox.copy_from("examples/debian");
        if backend != Backend::BareMetal {
            IMAGES.call_once(|| {
                let mut build = Command::new(repository().join("examples/debian/build-images"));
                let pushed = run(build.env("REGISTRY", lab::registry()).env("DOCKER_HOST", lab::DOCKER_HOST)).ok();
                // So that the stack has to pull them.
                run(lab::docker_command().args(["rmi", "--force"]).args(pushed.lines())).ok();
            });
            sandbox.set_env("REGISTRY", lab::registry());
        }
        let (web_port, cache_port) = (free_port(), free_port());
        for (name, port) in [("WEB_PORT", web_port), ("CACHE_PORT", cache_port), ("DB_PORT", free_port())] {
            sandbox.set_env(name, port.to_string());
        }
        Self { sandbox, web_port, cache_port }
    }

    #[track_caller]
    fn redis(&self, command: &str) -> Vec<String> {
        self.sandbox.run(&format!("exec -T cache redis-cli -p {} {command}", self.cache_port)).ok().lines()
    }

    #[track_caller]
    pub fn sql(&self, statement: &str) -> Vec<String> {
        self.sandbox.run_args(&["exec", "-T", "db", "psql", "-Atc", statement]).ok().lines()
    }
}

on_every_backend!(the_debian_stack_keeps_its_data);

fn the_debian_stack_keeps_its_data(backend: Backend) {
    let stack = Debian::new(backend);
    let sandbox = &stack.sandbox;
    let assert_whole = |greeting: &str| {
        http::await_body(&sandbox.address("web", stack.web_port, 80), "/", greeting);
        assert_eq!(stack.redis("get colour"), ["blue"]);
        assert_eq!(stack.sql("SELECT body FROM notes"), ["kept"]);
    };

    sandbox.run("start").ok().lacks("warning");
    assert_eq!(stack.redis("set colour blue"), ["OK"]);
    stack.sql("INSERT INTO notes VALUES ('kept')");
    assert_whole("Hello from nginx");

    let before = sandbox.status();
    sandbox.edit("octo.yaml", "Hello from nginx", "Welcome");
    sandbox.run("start").ok();
    assert_eq!(sandbox.status().replaced_since(&before), ["web"]);
    assert_whole("Welcome");

    for ending in ["stop", "down"] {
        sandbox.run(ending).ok();
        assert!(sandbox.status().services.iter().all(|service| service.state != "running"), "after {ending}");
        sandbox.run("start").ok();
        assert_whole("Welcome");
    }
    sandbox.run("down --volumes").ok();
    match backend {
        Backend::BareMetal => eventually_eq("no process is left", [], || sandbox.processes()),
        Backend::Docker => {
            assert_eq!(sandbox.containers(), [""; 0]);
            lab::docker(&["volume", "ls"]).ok().lacks(sandbox.project());
        }
        Backend::Kubernetes => {
            eventually_eq("nothing is left", "", || sandbox.kubectl(&["get", "all,pvc", "-o", "name"]).ok().stdout);
        }
    }
}
