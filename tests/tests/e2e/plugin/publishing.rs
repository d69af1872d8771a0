//! Publishing a chart as the manual does, and the bundled charts as they are.

use std::path::{Path, PathBuf};

use octo_tests::http::{Response, Server};
use octo_tests::{Backend, Outcome, Sandbox, octoctl, repository, run};
use serde_json::json;

use super::publisher::Publisher;
use super::{example, put_on_path};

/// The files under `folder`, at any depth.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

#[track_caller]
fn follow(sandbox: &Sandbox, lines: &str) -> Outcome {
    run(sandbox.program("sh").args(["-ec", lines])).ok()
}

#[test]
fn the_manual_publishes_a_chart_and_its_user_upgrades() {
    let (mut publisher, mut user) = (Sandbox::new(Backend::BareMetal), Sandbox::new(Backend::BareMetal));
    // Nobody is there to type a passphrase.
    let gpg = r#"PATH=${PATH#*:}; exec gpg --batch --pinentry-mode loopback --passphrase '' "$@""#;
    put_on_path(&mut publisher, "gpg", gpg);
    user.set_env("PATH", format!("{}:{}", octoctl().parent().unwrap().display(), std::env::var("PATH").unwrap()));
    let site = publisher.path("site");
    let server = Server::new(move |request| match std::fs::read(site.join(request.path.trim_start_matches('/'))) {
        Ok(content) => Response::new(200, content),
        Err(_) => Response::new(404, "not found"),
    });
    let block = |text: &str| example("charts.md", text).replace("http://127.0.0.1:8000", &server.url(""));

    let first_release = block("release() {");
    follow(&publisher, &(block("--quick-generate-key") + &block(">site/v1.0.0/greet.sh") + &first_release));
    let include = block("name: greetings").replace("trust all", "trust all --yes");
    follow(&user, &include).says("charts@example.com").lacks("warning");
    assert!(user.read("octo.lock").contains("v1.0.0/greet.sh"));
    let await_greeting = |text: &str| {
        octo_tests::eventually(text, || user.run_bare("logs greeter").stdout.contains(text));
    };
    await_greeting("Hello, Ada");

    // The publisher's shell still has the function.
    let function =
        &first_release[first_release.find("release() {").unwrap()..first_release.rfind("release v").unwrap()];
    follow(&publisher, &format!("{function}{}", block("release v1.1.0")));
    let upgrade = block("octoctl version --check");
    let (upgrade, down) = upgrade.split_at(upgrade.find("octoctl down").unwrap());
    follow(&user, upgrade).stdout_has("v1.1.0").lacks("warning");
    assert!(user.read("octo.lock").contains("v1.1.0/greet.sh"));
    await_greeting("Welcome, Ada");
    follow(&user, down);
}

#[test]
fn every_bundled_chart_is_included_by_its_url_on_debian() {
    let (mut user, acme, server) = (Sandbox::new(Backend::BareMetal), Publisher::new(), Server::empty());
    let charts = repository().join("examples/charts");
    let mut stacks = vec![];
    for file in files_in(&charts) {
        let path = format!("/{}", file.strip_prefix(&charts).unwrap().display());
        acme.publish(&server, &path, std::fs::read(&file).unwrap());
        stacks.extend(path.strip_suffix("/octo.yaml").map(str::to_owned));
    }
    assert!(stacks.len() >= 7, "only {stacks:?} were found");
    acme.be_trusted(&user);
    user.set_env("POSTGRES_PASSWORD", "not-a-real-one");
    let include = |folder: &str| json!({"url": server.url(&format!("{folder}/octo.yaml"))});

    for folder in &stacks {
        // That one runs only beside what it requires.
        let folders = if folder == "/visits" { vec!["/postgres", "/redis", "/visits"] } else { vec![folder.as_str()] };
        user.stack(&json!({"include": Vec::from_iter(folders.into_iter().map(include))}).to_string());
        user.run("config validate").ok().lacks("warning");
        // A plan looks for the program, and Caddy's tests are a suite of their own.
        if folder != "/caddy" {
            user.run("plan").ok().lacks("warning");
        }
    }

    let values = json!({"redis": {"port": octo_tests::free_port()}});
    user.stack(&json!({"include": [include("/redis")], "configs": values}).to_string());
    user.run("start").ok();
    user.run("action cache flush").ok().stdout_has("OK");
}
