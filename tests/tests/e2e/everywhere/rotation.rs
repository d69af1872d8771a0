//! A secret that a service keeps in its data, and is told of by an action.

use octo_tests::{Backend, Sandbox, on_every_backend};

use super::{IDLE, inside, sh};

on_every_backend!(the_data_has_the_password_that_its_users_have);

fn the_data_has_the_password_that_its_users_have(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let data = r#"image: "@IMAGE@", volumes: ["data:/data"]"#;
    let variables = r#"environment: {DATA: "{{.service.volumes.data}}", KEY: "{{.secrets.key}}"}"#;
    let db = sh(&format!("[ -e $DATA/key ] || echo $KEY > $DATA/key; {IDLE}"));
    let tell =
        sh("[ ! -e $DATA/refuse ] && [ $(cat $DATA/key) = $OCTO_SECRET_OLD ] && echo $OCTO_SECRET_NEW > $DATA/key");
    // A client with a key that the data lacks ends at once.
    let client = sh(&format!("[ $(cat $DATA/key) = $KEY ] || exit 9; {IDLE}"));
    sandbox.stack(&format!(
        "
        secrets: {{key: {{generate: {{}}}}}}
        volumes: {{data: }}
        services:
          db: {{{data}, {variables}, command: {db}, octocompose: {{actions: {{tell: {{command: {tell}, on: [rotate]}}}}}},
               healthcheck: {{test: [CMD-SHELL, 'grep -q $$KEY $$DATA/key'], interval: 1s}}}}
          client: {{{data}, {variables}, command: {client}, depends_on: {{db: {{condition: service_healthy}}}},
                   octocompose: {{actions: {{tell: {{command: ['true'], on: [rotate]}}}}}}}}
        "
    ));
    let key = || {
        let key = sandbox.run("secrets get key").ok().stdout;
        assert_eq!(inside(&sandbox, "client", "echo $KEY; cat $DATA/key"), [key.as_str(); 2]);
        key
    };
    sandbox.run("start").ok();
    let first = key();
    sandbox.run("secrets rotate key").ok();
    assert_ne!(key(), first);
    sandbox.run("rollback").ok();
    assert_eq!(key(), first);

    inside(&sandbox, "db", "touch $DATA/refuse");
    let before = sandbox.status();
    sandbox.run("secrets rotate key").exits(1).stderr_has("tell");
    assert_eq!(key(), first);
    assert_eq!(sandbox.status().replaced_since(&before), [""; 0]);
    inside(&sandbox, "db", "rm $DATA/refuse");

    // The check passes only once the action has run.
    sandbox.run("stop").ok();
    sandbox.run("secrets rotate key").ok();
    assert_ne!(key(), first);
    sandbox.run("down --volumes").ok();
    sandbox.run("start").ok();
    key();
}

#[test]
fn every_replica_is_told_and_a_timeout_is_undone() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let db = sh(&format!("[ -e $DATA/key ] || echo $KEY > $DATA/key; echo $DATA >> folders; {IDLE}"));
    let tell = sh("echo $OCTO_SECRET_NEW > $DATA/key; if rm hang; then sleep 600; fi");
    sandbox.write("key", "one");
    sandbox.stack(&format!(
        r#"
        secrets: {{key: {{file: key}}}}
        volumes: {{data: {{octocompose: {{per_replica: true}}}}}}
        services:
          client: {{command: {}, environment: {{KEY: "{{{{.secrets.key}}}}"}}}}
          db:
            command: {db}
            scale: 2
            volumes: ["data:/data"]
            environment: {{DATA: "{{{{.service.volumes.data}}}}", KEY: "{{{{.secrets.key}}}}"}}
            octocompose: {{actions: {{tell: {{command: {tell}, on: [rotate], timeout: 5s}}}}}}
        "#,
        sh(IDLE)
    ));
    sandbox.run("start").ok();
    let folders = sandbox.read("folders");
    let keys = || Vec::from_iter(folders.lines().map(|folder| sandbox.read(&format!("{folder}/key"))));

    sandbox.write("key", "two");
    sandbox.run("start client").exits(2).stderr_has("db hasn't been told");
    sandbox.write("hang", "");
    sandbox.run("start").exits(1).stderr_has("rolled back");
    assert_eq!(keys(), ["one\n"; 2]);
    sandbox.run("start").ok();
    assert_eq!(keys(), ["two\n"; 2]);
}
