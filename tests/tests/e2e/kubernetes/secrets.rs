//! What is secret stands in no object but a Secret.

use octo_tests::eventually;

use super::{inside, sandbox};

#[test]
fn text_that_repeats_a_secret_and_a_runs_variables_are_only_in_secrets() {
    let sandbox = sandbox(
        r#"
        secrets: {password: {file: word}}
        configs:
          login: {content: "{{if eq .service.replica 0}}password{{end}}=${PASSWORD}"}
          written: {file: written.conf}
        services:
          db:
            image: "@BUSYBOX@"
            command: [sh, -c, 'echo "$$0" >/tmp/word; trap exit TERM; sleep 3000 & wait', "${PASSWORD}"]
            environment: {URL: "db://me:${PASSWORD}@db"}
            configs: [login, written]
            healthcheck: {test: "grep -q ${PASSWORD} /tmp/word", interval: 1s}
            post_start: [{command: ["true"], environment: {WORD: "${PASSWORD}"}}]
            octocompose: {actions: {dump: {command: [echo, "${PASSWORD}"], schedule: "0 0 1 1 *"}}}
        "#,
    );
    sandbox.write(".env", "PASSWORD=hush-hush");
    sandbox.write("word", "hush-hush\n");
    sandbox.write("written.conf", "first hush-hush");
    sandbox.run("render").ok().lacks("hush");
    sandbox.run("config show").ok().lacks("hush");
    sandbox.run("start").ok();
    let seen = ["hush-hush", "db://me:hush-hush@db", "password=hush-hush"];
    assert_eq!(inside(&sandbox, "db", "cat /tmp/word; echo $URL; cat /login"), seen);

    let _run = sandbox.spawn("run -T -e TOKEN=hush-typed db sleep 3000");
    eventually("the run has its Job", || !super::ours(&sandbox, "jobs").is_empty());
    sandbox
        .kubectl(&["get", "deployments,statefulsets,jobs,cronjobs,pods,configmaps", "-o", "yaml"])
        .ok()
        .says("TOKEN")
        .lacks("hush");
    sandbox.run("run -T -e TOKEN=hush-typed db env").ok().says("hush-typed");

    // It goes by what is stored, and the secret's file is read again.
    sandbox.write("word", "another");
    sandbox.write("written.conf", "second hush-hush");
    sandbox.run("restart").ok();
    assert_eq!(inside(&sandbox, "db", "cat /written"), ["second hush-hush"]);
    assert_eq!(inside(&sandbox, "db", "cat /tmp/word; echo $URL; cat /login"), seen);
    sandbox.kubectl(&["get", "deployments,statefulsets,cronjobs,configmaps", "-o", "yaml"]).ok().lacks("hush");
}

#[test]
fn a_large_folder_that_holds_a_secrets_value_is_not_pushed() {
    let sandbox =
        sandbox("secrets: {key: {environment: KEY}}\nservices: {web: {<<: *idle, volumes: ['./site:/site:ro']}}");
    sandbox.write(".env", "KEY=hush-hush-hush");
    sandbox.write("site/local.conf", "key=hush-hush-hush");
    sandbox.write_bytes("site/large", &[b'x'; 1 << 20]);
    sandbox.run("start").exits(2).says("local.conf is secret").lacks("pushing");
}

#[test]
fn a_secret_is_read_from_the_namespace_or_from_the_stacks_own_objects() {
    let sandbox = sandbox(
        "
        secrets: {pin: {kubernetes: login}}
        services: {app: {<<: *idle, environment: {PIN: '{{.secrets.pin}}'}}}
        ",
    );
    sandbox.run("config validate").exits(2).stderr_has("write `kubernetes: NAME/KEY`");
    sandbox.edit("octo.yaml", "kubernetes: login", "kubernetes: login/pin");
    sandbox.run_bare("--operator docker config validate").exits(2).stderr_has("the stack needs one such target");
    super::create_namespace(&sandbox);
    sandbox.run("start").exits(1).stderr_has("there is no Secret login");
    sandbox.kubectl(&["create", "secret", "generic", "login", "--from-literal=pin=hush-one"]).ok();
    sandbox.run("start").ok().lacks("hush");
    assert_eq!(inside(&sandbox, "app", "echo $PIN"), ["hush-one"]);

    sandbox.write("own.yaml", "{apiVersion: v1, kind: Secret, metadata: {name: own}, stringData: {pin: hush-two}}");
    sandbox.edit("octo.yaml", "login/pin}}", "own/pin}}\noctoctl: {manifests: [own.yaml]}");
    sandbox.run("start").ok().lacks("hush");
    assert_eq!(inside(&sandbox, "app", "echo $PIN"), ["hush-two"]);
    sandbox.run("rollback").ok();
    assert_eq!(inside(&sandbox, "app", "echo $PIN"), ["hush-one"]);
}

#[test]
fn a_label_that_holds_a_secret_is_printed_only_when_revealed() {
    let sandbox = sandbox(
        "
        secrets: {token: {environment: TOKEN}}
        services: {app: {<<: *idle, secrets: [token], annotations: {login: 'me:${TOKEN}'}, labels: {login: '${TOKEN}'}}}
        ",
    );
    sandbox.write(".env", "TOKEN=hush-hush-hush");
    sandbox.run("config show").ok().lacks("hush").stdout_has("me:<secret>");
    sandbox.run("render").ok().lacks("hush").stdout_has(r#"masked: "me:<secret>""#);
    sandbox.run("render --reveal").ok().stdout_has("me:hush-hush-hush").stderr_has("shows the value of the secret");
}
