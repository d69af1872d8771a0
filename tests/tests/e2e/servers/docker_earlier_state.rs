//! An earlier release kept a Docker deployment's documents in each caller's state folder.

use octo_tests::{Backend, Sandbox, lab, run, server};

use super::{User, inside};

const STACK: &str = r#"
    name: "@PROJECT@"
    secrets: {password: {generate: {}}}
    services:
      web:
        image: "@BUSYBOX@"
        command: [sleep, "600"]
        stop_grace_period: 0s
        environment: {V: "${V:-1}", PASSWORD: "{{.secrets.password}}"}
"#;

/// Takes the documents from the engine to the user's state folder, under the names that they had there.
fn as_earlier_release(user: &User) -> std::path::PathBuf {
    let operator = user.state_dir().join("projects").join(user.sandbox.project()).join("docker-compose");
    let mut folders = operator.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let folder = folders.find(|folder| folder.join("deployment").exists()).unwrap();
    let store = server::stores_of(lab::DOCKER_HOST).join(user.sandbox.project());
    let unpack = r#"for file in $(ls -tr "$0"/documents/*); do tar xzf "$file" -C "$1"; done; rm -r "$0" "$1/index.json"; rm -f "$1/ledger""#;
    run(user.sandbox.program("sh").args(["-ec", unpack]).arg(store).arg(&folder)).ok();
    folder
}

#[test]
fn the_history_moves_whole_at_the_first_change() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(STACK);
    let laptop = User::of(&sandbox, "laptop");
    laptop.check_out().run("start").ok();
    let laptop = laptop.with("V", "2");
    laptop.run("start").ok();
    let before = (inside(&sandbox, "web", "hostname; echo $PASSWORD"), laptop.run("history --json").ok().json());
    let folder = as_earlier_release(&laptop);

    laptop.run("plan --exit-code").ok();
    assert!(folder.join("secrets").exists());
    // It knows no password, and must not make one.
    let ci = User::of(&sandbox, "ci");
    assert_eq!(ci.run("-p @PROJECT@ status --json").ok().json()["services"][0]["state"], "running");
    ci.check_out().run("start").exits(1).stderr_has("`password` is lost").stderr_has("state folder");

    laptop.run("start").ok().stdout_has("up to date at revision 2").stderr_has("moved the history");
    assert!(!folder.join("secrets").exists() && !folder.join("revision-1").exists());
    assert_eq!((inside(&sandbox, "web", "hostname; echo $PASSWORD"), ci.run("history --json").ok().json()), before);
    ci.run("rollback").ok();
    assert_eq!(inside(&sandbox, "web", "echo $V"), "1");
}

#[test]
fn of_two_histories_the_one_that_runs_wins_whoever_comes_first() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(STACK);
    let laptop = User::of(&sandbox, "laptop");
    laptop.check_out().run("start").ok();
    let stale = as_earlier_release(&laptop);
    sandbox.docker(&["rm", "--force", &sandbox.expand("@PROJECT@-web-1")]).ok();
    let ci = User::of(&sandbox, "ci").with("V", "2");
    ci.check_out().run("start").ok();
    as_earlier_release(&ci);
    let running = inside(&sandbox, "web", "hostname; echo $PASSWORD");

    for command in ["start", "restart", "rollback"] {
        laptop.run(command).exits(1).stderr_has("another state folder has deployed web since");
        assert_eq!(inside(&sandbox, "web", "hostname; echo $PASSWORD"), running);
    }
    ci.run("start").ok().stdout_has("up to date");
    laptop.run("start").ok().stderr_has("has a history already");
    assert_eq!(inside(&sandbox, "web", "echo $V $PASSWORD"), format!("1 {}", running.lines().nth(1).unwrap()));
    assert!(stale.join("superseded/secrets").exists());
}

#[test]
fn a_stale_history_lends_no_password_to_one_that_its_own_caller_has_begun() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox
        .stack(&format!("{STACK}      other: {{image: '@BUSYBOX@', command: [sleep, '600'], stop_grace_period: 0s}}"));
    let laptop = User::of(&sandbox, "laptop");
    laptop.check_out().run("start web").ok();
    as_earlier_release(&laptop);
    sandbox.docker(&["rm", "--force", &sandbox.expand("@PROJECT@-web-1")]).ok();
    let ci = User::of(&sandbox, "ci");
    ci.check_out().run("start web").ok();
    as_earlier_release(&ci);
    let password = inside(&sandbox, "web", "echo $PASSWORD");

    laptop.run("start other").ok();
    laptop.run("start").exits(1).stderr_has("`password` is lost");
    ci.run("start").ok();
    laptop.run("start").ok();
    assert_eq!(inside(&sandbox, "web", "echo $PASSWORD"), password);
}
