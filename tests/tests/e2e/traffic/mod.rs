//! What real clients see while a service changes: kept-alive ones, a proxy in the stack, and all after a crash.

mod docker_names;
mod embedded;
mod kubernetes;
mod outages;
mod ports;
mod updates;

use octo_tests::{Backend, NGINX, Sandbox, free_port, http, lab, nginx_settings, webserver};

const START_FIRST: &str = "deploy: {update_config: {order: start-first}}";
const CHECK: &str = "octocompose: {health: [{tool: check-server-url, args: ['http://127.0.0.1:{{.service.port}}/'], \
                     interval: 500ms, timeout: 20s, failureThreshold: 4}]}";

/// A stack whose `web` is the [`webserver`], which keeps connections alive and ends at once on SIGTERM.
struct Site {
    sandbox: Sandbox,
    port: u16,
    /// The keys of `web`, besides its program.
    keys: Vec<String>,
    /// What follows `web` in the file.
    rest: String,
}

impl Site {
    /// It is published, checked, and starts first.
    fn new(sandbox: Sandbox) -> Self {
        let port = free_port();
        let host = if sandbox.is_on_server() { "" } else { "127.0.0.1:" };
        let keys = vec![format!("ports: ['{host}{port}:8000']"), START_FIRST.to_owned(), CHECK.to_owned()];
        Self { sandbox, port, keys, rest: String::new() }
    }

    fn on(backend: Backend) -> Self {
        Self::new(Sandbox::new(backend))
    }

    /// Replaces the key that `entry` begins with, or adds it.
    fn set(&mut self, entry: &str) {
        self.unset(entry.split(':').next().unwrap());
        self.keys.push(entry.to_owned());
    }

    fn unset(&mut self, key: &str) {
        self.keys.retain(|entry| !entry.starts_with(&format!("{key}:")));
    }

    fn image(&self) -> String {
        match self.sandbox.backend() {
            Backend::BareMetal => "unused".to_owned(),
            _ => lab::web_image(),
        }
    }

    fn write(&self, version: &str) {
        let is_told = self.keys.iter().any(|entry| entry.starts_with("ports:") || entry.starts_with("expose:"));
        let address = if is_told { "{{.service.address}}" } else { "0.0.0.0:8000" };
        let program = format!("image: {}, command: [{:?}, '{address}', {version}]", self.image(), webserver());
        self.sandbox.stack(&format!("services:\n  web: {{{program}, {}}}\n{}", self.keys.join(", "), self.rest));
    }

    #[track_caller]
    fn deploy(&self, version: &str) -> octo_tests::Outcome {
        self.write(version);
        self.sandbox.run("start")
    }

    fn address(&self) -> String {
        self.sandbox.address("web", self.port, 8000)
    }

    /// Puts nginx before `web`, with a plain `proxy_pass`. Gives its addresses for HTTP/1.1 and HTTP/2.
    fn behind_nginx(&mut self, upstream: &str) -> [String; 2] {
        let ports = [free_port(), free_port()];
        let [first, second] = ports;
        let is_process = self.sandbox.backend() == Backend::BareMetal;
        let (host, dir) = if is_process { ("127.0.0.1", "@DIR@") } else { ("0.0.0.0", "/tmp") };
        let settings = nginx_settings(host, ports, dir, upstream);
        self.rest = format!(
            "  nginx:\n    image: {}\n    command: [{NGINX}, -e, stderr, -c, '{{{{.service.configs.nginx}}}}']\n    \
             ports: ['127.0.0.1:{first}:{first}', '127.0.0.1:{second}:{second}']\n    configs: [nginx]\n    \
             depends_on: [web]\nconfigs:\n  nginx: {{content: '{settings}'}}\n",
            self.image()
        );
        ports.map(|port| format!("127.0.0.1:{port}"))
    }
}

/// The version that answers one request on a new connection.
#[track_caller]
fn version_at(address: &str) -> String {
    let answer = http::get(address, "/").unwrap();
    assert_eq!(answer.status, 200, "{}", answer.text());
    answer.text().split(' ').next().unwrap().to_owned()
}

/// The sandbox's processes that are a front.
fn fronts(sandbox: &Sandbox) -> Vec<u32> {
    sandbox.processes().into_iter().filter(|(_, line)| line.contains(" --octo-front ")).map(|(pid, _)| pid).collect()
}
