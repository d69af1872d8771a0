//! Secrets, and values from variables, reach their service and nothing else.

use std::os::unix::fs::PermissionsExt;

use octo_tests::http::Server;
use octo_tests::{Backend, Running, Sandbox, beside_systemd, eventually, lab, on_every_backend, run};

use super::{running, write};
use crate::everywhere::inside;
use crate::plugin::{example, put_on_path};

/// Its length is a multiple of three, so its base64 is the same whatever follows.
pub const CANARY: &str = "canary-7f3a9c1e5b2";
pub const CANARY_IN_BASE64: &str = "Y2FuYXJ5LTdmM2E5YzFlNWIy";

/// A secret of several lines, as a key file is.
const KEY: [&str; 2] = ["first-line-4d1c8e", "second-line-b07a52"];

#[track_caller]
fn assert_clean(place: &str, text: &str) {
    for secret in [CANARY, CANARY_IN_BASE64].iter().chain(&KEY) {
        assert_eq!(text.lines().find(|line| line.contains(secret)), None, "in {place}");
    }
}

on_every_backend!(a_canary_shows_nowhere);
fn a_canary_shows_nowhere(backend: Backend) {
    follow_the_canary(Sandbox::new(backend));
}

#[test]
fn a_canary_shows_nowhere_under_systemd() {
    let Some(mut sandbox) = beside_systemd() else { return };
    sandbox.write("octo.units.yaml", "octoctl: {supervisor: systemd}");
    sandbox.set_env("OCTO_ENV", "units");
    follow_the_canary(sandbox);
}

fn follow_the_canary(mut sandbox: Sandbox) {
    let webhook = Server::new(|_| octo_tests::http::Response::new(200, ""));
    sandbox.set_env("HOOK", webhook.url("/"));
    sandbox.write("key.pem", &(KEY.join("\n") + "\n"));
    put_on_path(&mut sandbox, "pass", &format!("echo {CANARY}"));
    sandbox.script("source", &example("secrets.md", "pass show"));
    sandbox.script(
        "blab",
        r#"cat >input; echo "{\"level\": \"warn\", \"message\": \"saw $1\"}"; printf %s "$1" | base64 >&2; exit "$2""#,
    );
    sandbox.script("page", r#"echo "$OCTO_EVENT" >>paged"#);
    sandbox.stack(
        r#"
        octoctl:
          notify: [{tool: ./page}, {webhook: "${HOOK}"}]
        secrets:
          canary: {tool: ./source}
          key: {file: key.pem}
        configs:
          settings: {content: "key={{.secrets.canary}}"}
        services:
          app:
            image: "@BUSYBOX@"
            entrypoint: [sh, -c]
            command:
              - 'test "$$0" = "$$PLAIN" && grep -q "$$0" {{.service.secrets.canary}} && grep -q "$$0" {{.service.configs.settings}} && echo "got $${#0}" && exec sleep 300'
              - "{{.secrets.canary}}"
            environment: {PLAIN: "{{.secrets.canary}}", URL: "db://u:{{.secrets.canary}}@db", CODED: "{{.secrets.canary | b64enc}}"}
            secrets: [canary]
            configs: [settings]
            stop_grace_period: 1s
            healthcheck: {test: [CMD, test, -n, "{{.secrets.canary}}"], interval: 1s, timeout: 30s}
            octocompose:
              init: [{tool: ./blab, args: ["{{.secrets.canary}}", "0"]}]
              actions:
                blab: {tool: ./blab, args: ["user:{{.secrets.canary}}", "3"]}
                nightly: {command: [test, -n, "{{.secrets.canary}}"], in: unit, schedule: "0 0 29 2 *"}
                lines: {tool: ./blab, args: ["{{.secrets.key}}", "3"]}
                missing: {command: ["/no/{{.secrets.canary}}", "{{.secrets.key}}"]}
          moody:
            image: "@BUSYBOX@"
            command: [sleep, "300"]
            environment: {KEY: "{{.secrets.key}}", SICK: "{{.service.volumes.mood}}/sick"}
            volumes: ["mood:/mood"]
            stop_grace_period: 1s
            healthcheck:
              test: [CMD, sh, -c, 'echo "$$KEY"; test ! -e "$$SICK"']
              interval: 1s
              timeout: 30s
              retries: 1
        volumes: {mood: }
        "#,
    );
    let silent = |line: &str, status: i32| {
        let outcome = sandbox.run(&format!("--verbose {line}")).exits(status);
        assert_clean(line, &(outcome.stdout + &outcome.stderr));
    };
    silent("plan", 0);
    silent("start", 0);
    sandbox.await_log("app", &format!("got {}", CANARY.len()));
    silent("action app --json", 0);
    silent("action app blab", 1);
    silent("action app nightly", 0);
    silent("action app lines", 1);
    silent("action app missing", 1);
    silent("check", 0);

    inside(&sandbox, "moody", "touch $SICK");
    eventually("the check fails", || sandbox.status().service("moody").ready == 0);
    silent("status", 0);
    silent("status --json", 0);
    silent("check moody", 1);
    inside(&sandbox, "moody", "rm $SICK");
    eventually("the check passes", || sandbox.status().service("moody").ready == 1);

    // A command that can't be started is repeated by whatever tried. One that fails has its last lines shown.
    let written = sandbox.read("octo.yaml");
    for command in [r#"["/no/{{.secrets.canary}}"]"#, r#"["{{.secrets.key}}"]"#, r#"[sh, -c, 'echo "$$KEY"; exit 1']"#]
    {
        // A process's check runs beside it, and could pass before its end is noticed.
        let watched = format!("{command}\n    deploy: {{update_config: {{monitor: 30s}}}}");
        sandbox.edit("octo.yaml", r#"[sleep, "300"]"#, &watched);
        silent("start", 1);
        silent("status --json", 0);
        silent("logs --previous moody", 0);
        sandbox.write_bytes("octo.yaml", written.as_bytes());
    }

    sandbox.edit("octo.yaml", "@db", "@other");
    sandbox.edit("octo.yaml", r#""0"]"#, r#""1"]"#);
    silent("plan --json", 0);
    silent("start", 1);
    let with_json = ["plan", "config diff", "config diff 1 2", "status", "history", "events", "secrets list", "ls"];
    for line in with_json {
        silent(line, 0);
        silent(&format!("{line} --json"), 0);
    }
    // For a cluster, a step of this machine is rendered only where it may be left out.
    silent("render", if sandbox.backend() == Backend::Kubernetes { 2 } else { 0 });
    sandbox.edit("octo.yaml", "init: [", "validate: [");
    silent("render", 0);
    sandbox.edit("octo.yaml", "validate: [", "init: [");
    for line in ["config show", "config validate", "graph", "logs app", "start --dry-run"] {
        silent(line, 0);
    }
    sandbox.run("config show --reveal").ok().stdout_has(CANARY);
    eventually("an event was sent", || sandbox.read("paged").contains("failed"));
    assert_clean("a tool's input or an event", &(sandbox.read("input") + &sandbox.read("paged")));
    let posted = || webhook.requests().into_iter().map(|request| request.body).collect::<String>();
    eventually("an event was posted", || posted().contains("failed"));
    assert_clean("a webhook's request", &posted());

    let holders = run(sandbox
        .program("grep")
        .args(["-rlF", "-D", "skip", "-e", CANARY, "-e", CANARY_IN_BASE64, "-e", KEY[1]])
        .arg(sandbox.state_dir()));
    for file in holders.lines() {
        let name = file.strip_prefix(sandbox.state_dir().to_str().unwrap()).unwrap();
        assert!(
            !["log", "event", "revision", "history"]
                .iter()
                .any(|word| name.replace(sandbox.project(), "").contains(word)),
            "{name}"
        );
        let private =
            |path: &std::path::Path| path.metadata().is_ok_and(|found| found.permissions().mode() & 0o077 == 0);
        assert!(std::path::Path::new(&file).ancestors().any(private), "others can read {name}");
    }
    match sandbox.backend() {
        Backend::BareMetal => {}
        Backend::Docker => {
            assert!(!sandbox.containers().is_empty());
            for container in sandbox.containers() {
                assert_clean(
                    "labels",
                    &lab::docker(&["inspect", "--format", "{{json .Config.Labels}}", &container]).ok().stdout,
                );
            }
        }
        Backend::Kubernetes => {
            let kinds = "all,configmaps,leases,persistentvolumeclaims,serviceaccounts,controllerrevisions";
            assert_clean(
                "the cluster",
                &sandbox.kubectl(&["get", kinds, "-o", "json"]).ok().stdout_has("Deployment").stdout,
            );
            // The kubelet records what a probe has printed, and a command that it can't start.
            let events = sandbox.kubectl(&["get", "events", "--field-selector=source!=kubelet", "-o", "json"]);
            assert_clean("the cluster's events", &events.ok().stdout);
            assert_clean(
                "a Secret's labels",
                &sandbox.kubectl(&["get", "secrets", "-o", "jsonpath={..metadata}"]).ok().stdout,
            );
        }
    }
}

on_every_backend!(a_plan_shows_that_a_variable_changed_and_not_its_value);
fn a_plan_shows_that_a_variable_changed_and_not_its_value(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let write_version = |version: &str| {
        sandbox.write(".env", &format!("PASSWORD=dot-{version}"));
        sandbox.write("app.env", &format!("TOKEN=file-{version}"));
        let variables = format!("{{URL: 'db://u:${{PASSWORD}}@db', PASSWORD: null, MODE: plain-{version}}}");
        write(
            &sandbox,
            "octo.yaml",
            &format!("services: {{app: {{<<: *idle, env_file: app.env, environment: {variables}}}}}"),
        );
    };
    let assert_hides = |line: &str| {
        let shown = sandbox.run(line).ok().stdout_has("URL").stdout_has("TOKEN").stdout_has("plain-new");
        shown.lacks("dot-").lacks("file-");
        sandbox.run(&format!("{line} --reveal")).ok().stdout_has("dot-old").stdout_has("file-new");
    };
    write_version("old");
    sandbox.run("start").ok();
    write_version("new");
    ["plan", "plan --json", "start --dry-run", "config diff"].into_iter().for_each(assert_hides);
    sandbox.run("start").ok().lacks("dot-");
    ["config diff 1 2", "config diff 1 2 --json", "rollback --dry-run"].into_iter().for_each(assert_hides);
}

#[test]
fn a_value_that_moved_into_a_variable_is_hidden_from_then_on() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let keys = "environment: {PASSWORD: private-old}, deploy: {labels: {auth: private-old}}";
    write(&sandbox, "octo.yaml", &format!("services: {{app: {{<<: *idle, {keys}}}}}"));
    sandbox.run("start").ok();
    sandbox.edit("octo.yaml", "private-old", "'${PASSWORD}'");
    sandbox.write(".env", "PASSWORD=private-new");
    sandbox.run("plan").ok().stdout_has("deploy.labels.auth").lacks("private-");
    sandbox.write(".env", "PASSWORD=private-old");
    sandbox.run("start").ok();
    write(&sandbox, "octo.yaml", "services: {app: *idle}");
    sandbox.run("plan").ok().stdout_has("PASSWORD").lacks("private-");
}

on_every_backend!(a_variable_that_repeats_a_secret_is_not_shown);
fn a_variable_that_repeats_a_secret_is_not_shown(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    sandbox.write(".env", &format!("PASSWORD={CANARY}"));
    let stack = "secrets: {key: {environment: PASSWORD}}\nservices: {app: {<<: *idle, env_file: .env}}";
    write(&sandbox, "octo.yaml", stack);
    for line in ["config show", "render"] {
        sandbox.run(line).ok().stdout_has("PASSWORD").lacks(CANARY).lacks(CANARY_IN_BASE64);
    }
}

#[test]
fn an_actions_error_output_hides_what_is_computed_from_a_secret() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let stack = r#"
        secrets: {key: {generate: {}}}
        services:
          app:
            <<: *idle
            environment: {LOUD: "{{.secrets.key | upper}}"}
            octocompose: {actions: {blab: {command: [sh, -c, 'echo "has $$LOUD" >&2']}}}
    "#;
    write(&sandbox, "octo.yaml", stack);
    sandbox.run("start").ok();
    sandbox.run("action app blab").ok().stderr_has("has <secret>");
}

#[test]
fn a_secret_in_arguments_gets_a_warning() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack("secrets: {key: {generate: {}}}\nservices: {app: {command: [app, '--key={{.secrets.key}}']}}");
    sandbox.run("config validate").ok().stderr_has("a secret is in a process's arguments");
}

#[test]
fn rendered_kubernetes_manifests_wait_for_their_secret() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    let stack =
        "secrets: {key: {generate: {}}}\nservices: {db: {<<: *idle, environment: {PASSWORD: '{{.secrets.key}}'}}}";
    write(&sandbox, "octo.yaml", stack);
    let rendered = sandbox.run("render").ok().stderr_has("Secret/db").stderr_has("made from key").lacks("kind: Secret");
    Running::with_input(lab::kubectl_command().args(["apply", "-f", "-"]), rendered.stdout.as_bytes()).wait().ok();
    eventually("the pod lacks its Secret", || {
        sandbox.kubectl(&["get", "pods"]).ok().stdout.contains("CreateContainerConfigError")
    });
}

#[test]
fn other_rendered_documents_hold_no_text_in_a_secrets_place() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let stack =
        "secrets: {key: {generate: {}}}\nservices: {db: {<<: *idle, environment: {PASSWORD: '{{.secrets.key}}'}}}";
    write(&sandbox, "octo.yaml", stack);
    sandbox.run("render").ok().stdout_has("masked:").stderr_has("the secret `key`");
}

#[test]
fn a_bound_folder_puts_nothing_into_a_kubernetes_config_map() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    sandbox.write(".env", &format!("PASSWORD={CANARY}"));
    sandbox.write(".git/config", KEY[0]);
    write(&sandbox, "octo.yaml", "services: {app: {<<: *idle, volumes: ['.:/app:ro']}}");
    assert_clean("the manifests", &sandbox.run("render").ok().stdout);
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "app", "cat /app/.env; echo; ls /app/.git; true"), [format!("PASSWORD={CANARY}")]);
    assert_clean("a ConfigMap", &sandbox.kubectl(&["get", "configmaps", "-o", "json"]).ok().stdout);
}

#[test]
fn a_config_that_repeats_a_secrets_variable_is_not_rendered_for_kubernetes() {
    let mut sandbox = Sandbox::new(Backend::Kubernetes);
    sandbox.set_env("TOKEN", CANARY);
    let stack = "secrets: {token: {environment: TOKEN}}\nconfigs: {login: {content: 'x=${TOKEN}'}}\n\
                 services: {app: {<<: *idle, secrets: [token], configs: [login]}}";
    write(&sandbox, "octo.yaml", stack);
    for command in ["render", "config"] {
        assert_clean(command, &sandbox.run(command).ok().stdout);
    }
}

#[test]
fn a_large_bound_folder_takes_no_secret_to_the_registry_of_kubernetes() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    sandbox.write("site/.env", &format!("PASSWORD={CANARY}"));
    sandbox.write_bytes("site/film", &vec![0; 2 << 20]);
    write(&sandbox, "octo.yaml", "services: {app: {<<: *idle, volumes: ['./site:/site:ro']}}");
    for command in ["render", "start"] {
        sandbox.run(command).exits(2).stderr_has("site/.env is secret");
    }
    std::fs::rename(sandbox.path("site/.env"), sandbox.path("site/credentials.json")).unwrap();
    for line in ["init -q", "add site/film"] {
        run(sandbox.program("git").args(line.split(' '))).ok();
    }
    sandbox.run("start").exits(2).stderr_has("git doesn't track").stderr_has("site/credentials.json");
    let listed = octo_tests::http::get(&octo_tests::lab::registry(), "/v2/_catalog?n=1000").unwrap().text();
    assert!(!listed.contains(sandbox.project()), "{listed}");

    std::fs::remove_file(sandbox.path("site/credentials.json")).unwrap();
    sandbox.run("render").ok().stdout_has(":files-");
}

#[test]
fn a_link_out_of_a_bound_folder_sends_kubernetes_nothing() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    sandbox.write("private/key", CANARY);
    sandbox.write("site/page", "hello");
    write(&sandbox, "octo.yaml", "services: {app: {<<: *idle, volumes: ['./site:/site:ro']}}");
    let link = |target: &str| run(sandbox.program("ln").args(["-sfn", target, "site/link"])).ok();
    for target in ["../private", "../private/key"] {
        link(target);
        sandbox.run("start").ok();
        assert_eq!(inside(&sandbox, "app", "readlink /site/link; cat /site/link /site/link/key; true"), [target]);
    }
    link("page");
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "app", "cat /site/link"), ["hello"]);
}

#[test]
fn a_lost_secret_is_not_replaced_under_a_docker_service_that_writes_to_a_bound_folder() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write("data/table", "rows");
    let stack =
        "secrets: {key: {generate: {}}}\nservices: {db: {<<: *idle, secrets: [key], volumes: ['./data:/data']}}";
    write(&sandbox, "octo.yaml", stack);
    sandbox.run("start").ok();
    let before = running(&sandbox);
    std::fs::remove_dir_all(octo_tests::server::stores_of(lab::DOCKER_HOST).join(sandbox.project())).unwrap();
    for _ in 0..2 {
        sandbox.run("start").exits(1).stderr_has("`key` is lost").stderr_has("to which db writes");
    }
    assert_eq!(running(&sandbox), before);
    sandbox.run("secrets rotate --force key").ok();
}
