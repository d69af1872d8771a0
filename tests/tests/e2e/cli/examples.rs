//! The examples for Rust programmers, which `octo-examples` holds.

use std::path::PathBuf;
use std::sync::Arc;

use octo_core::operator::OperatorFactory;
use octo_core::plugin::Plugins;
use octo_core::testing::conformance::Suite;
use octo_tests::{Backend, Sandbox, Status, free_port, http, octoctl, repository, run};

#[path = "../../../../examples/tmux-operator/src/lib.rs"]
mod operator;

/// The example program of this name, in a folder of the sandbox.
fn program(sandbox: &Sandbox, name: &str) -> PathBuf {
    let link = sandbox.home().join(name);
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_octo-examples"), &link).unwrap();
    link
}

fn with_own_tmux() -> Sandbox {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.set_env("TMUX_TMPDIR", sandbox.home());
    sandbox
}

async fn conform(sandbox: &Sandbox, factory: Arc<dyn OperatorFactory>) {
    Suite::new(factory, sandbox.context()).run().await.unwrap_or_else(|error| panic!("{}", error.report(false)));
}

#[tokio::test]
async fn the_tmux_operator_conforms_when_linked() {
    conform(&with_own_tmux(), Arc::new(operator::Tmux)).await;
}

#[tokio::test]
async fn the_tmux_operator_conforms_as_an_executable() {
    let sandbox = with_own_tmux();
    let plugins = octo_plugin::Standard::new(&sandbox.context().environment, &sandbox.state_dir());
    conform(&sandbox, plugins.executable_operator("tmux", program(&sandbox, "octo-operator-tmux"))).await;
}

#[test]
fn the_tmux_operator_runs_the_guestbook_linked_and_as_an_executable() {
    let (mut sandbox, port) = (with_own_tmux(), free_port());
    sandbox.copy_from("examples/guestbook");
    sandbox.set_env("WEB_PORT", port.to_string());
    sandbox.set_env("STORE_PORT", free_port().to_string());
    sandbox.set_env(
        "RUSTUP_HOME",
        std::env::var("RUSTUP_HOME").unwrap_or_else(|_| std::env::var("HOME").unwrap() + "/.rustup"),
    );
    let (own, stock, address) = (program(&sandbox, "tmux-octoctl"), octoctl(), format!("127.0.0.1:{port}"));
    let tmux = |sandbox: &Sandbox, octoctl: &PathBuf, line: &str| {
        run(sandbox.program(octoctl).args(["--operator", "tmux"]).args(line.split(' ')))
    };
    let page = || http::get(&address, "/").unwrap().text();

    tmux(&sandbox, &stock, "start").exits(2).stderr_has("no operator `tmux`");
    tmux(&sandbox, &own, "--set octoctl.scrollbak=1 start").exits(2).stderr_has("scrollbak");
    tmux(&sandbox, &own, "--set octoctl.scrollback=500 start").ok();
    assert_eq!(http::request(&address, "POST", "/", "entry=from+a+window").unwrap().status, 303);
    run(sandbox.program("tmux").args(["-L", "octo-guestbook", "list-windows"])).ok().stdout_has("web-");

    program(&sandbox, "octo-operator-tmux");
    sandbox.set_env("PATH", format!("{}:{}", sandbox.home().display(), std::env::var("PATH").unwrap()));
    let status = || Status::new(tmux(&sandbox, &stock, "status --json").ok().json());
    let before = status();
    assert_eq!(before.service("web").operator, "tmux");
    tmux(&sandbox, &stock, "--set configs.web.title=Windows start").ok();
    assert_eq!(status().replaced_since(&before), ["web"]);
    assert!(page().contains("<h1>Windows</h1>") && page().contains("from a window"), "{}", page());
    tmux(&sandbox, &stock, "rollback").ok();
    assert!(page().contains("<h1>Guestbook</h1>"), "{}", page());
    tmux(&sandbox, &stock, "down --volumes").ok();
    assert!(http::get(&address, "/").is_err());
}

#[test]
fn an_embedding_program_starts_two_projects_side_by_side() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    // Each job waits for the other project's, so one after the other would never end.
    for (own, other) in [("left", "right"), ("right", "left")] {
        let stack = format!(
            r#"
            services:
              meet: {{command: [sh, -c, "touch here; until [ -e ../{other}/here ]; do sleep 0.05; done; echo met {other}"]}}
              app: {{command: [sleep, "1000"], depends_on: {{meet: {{condition: service_completed_successfully}}}}}}
            "#
        );
        sandbox.write(&format!("{own}/octo.yaml"), &stack);
    }
    let mut lines =
        run(sandbox.program(program(&sandbox, "embedding")).args(["left", "right"])).ok().stderr_has("Ready").lines();
    lines.retain(|line| line.starts_with("left") || line.contains("met"));
    lines.sort();
    let expected = [
        "left: 2 to change",
        "left: app is running",
        "left: meet is completed",
        "left: meet said met right",
        "left: revision 1",
        "right: meet said met left",
    ];
    assert_eq!(lines, expected);
    sandbox.run_bare("-c right/octo.yaml status").ok().stdout_has("running");

    let (example, page) = ("examples/embedding/src/main.rs", "docs/embedding.md");
    let [example, page] = [example, page].map(|path| std::fs::read_to_string(repository().join(path)).unwrap());
    assert!(page.contains(&example), "docs/embedding.md should show the example as it is");
}
