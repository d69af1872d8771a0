//! Secrets on their way from a store to a service, and nowhere else.

use std::os::unix::fs::PermissionsExt;

use octo_tests::{Backend, Running, Sandbox, eventually, free_port, lab, on_every_backend, run};
use serde_json::json;

use super::vault::Vault;
use super::{example, put_on_path};

/// Its length is a multiple of three, so its base64 is the same whatever follows.
const CANARY: &str = "canary-7f3a9c1e5b2";
const CANARY_IN_BASE64: &str = "Y2FuYXJ5LTdmM2E5YzFlNWIy";

on_every_backend!(vault_feeds_services_and_a_rotation_replaces_only_its_users);
fn vault_feeds_services_and_a_rotation_replaces_only_its_users(backend: Backend) {
    let mut sandbox = Sandbox::new(backend);
    let vault = Vault::start(&sandbox, &[]);
    sandbox.set_env("VAULT_ADDR", &vault.address);
    sandbox.set_env("VAULT_TOKEN", "root");
    let store = |api: &str| vault.write("secret/data/shop", json!({"data": {"api": api, "smtp-password": "mail"}}));
    store("first");
    sandbox.stack(
        r#"
        octoctl:
          secrets: {tool: vault-client, args: [--path, secret/shop]}
        secrets:
          api: {}
          smtp: {name: smtp-password}
        x-base: &base {image: "@BUSYBOX@", stop_grace_period: 1s}
        services:
          web:
            <<: *base
            command: [sh, -c, 'echo "has $$API$$VAULT_TOKEN."; exec sleep 300']
            environment: {API: "{{.secrets.api}}"}
          mail:
            <<: *base
            command: [sh, -c, 'echo "has $$(cat {{.service.secrets.smtp}})$$API."; exec sleep 300']
            secrets: [smtp]
        "#,
    );
    sandbox.run("start").ok();
    sandbox.await_log("web", "has first.");
    sandbox.await_log("mail", "has mail.");
    sandbox.run("secrets list").ok().stdout_has("api").lacks("first");
    assert_eq!(sandbox.run("secrets get api").ok().lines(), ["first"]);

    let before = sandbox.status();
    store("second");
    sandbox.run("secrets rotate api").ok();
    sandbox.await_log("web", "has second.");
    let after = sandbox.status();
    assert_eq!(after.replaced_since(&before), ["web"]);

    drop(vault);
    sandbox.edit("octo.yaml", "sleep 300", "sleep 400");
    sandbox.run("start").exits(1).stderr_has("can't reach Vault");
    assert!(sandbox.status().replaced_since(&after).is_empty());
}

#[test]
fn vault_is_a_process_of_the_stack() {
    vault_in_the_stack(Backend::BareMetal);
}

#[test]
fn vault_is_a_docker_container_of_the_stack() {
    vault_in_the_stack(Backend::Docker);
}

fn vault_in_the_stack(backend: Backend) {
    let mut sandbox = Sandbox::new(backend);
    let program = sandbox.context().environment.find_program("vault", &sandbox.dir()).unwrap().canonicalize().unwrap();
    sandbox.set_env("VAULT_TOKEN", "root");
    // The program is mounted: an image of it would take longer to make than all of the test.
    let stack = r#"
        octoctl:
          secrets:
            tool: vault-client
            args: [--address, "http://{{.endpoints.vault.address}}", --path, secret/shop]
            depends: [vault]
        secrets:
          api: {}
        configs:
          settings: {content: disable_clustering = true}
        x-vault: &vault
          image: "@IMAGE@"
          entrypoint: [PROGRAM]
          environment: {VAULT_ADDR: "http://{{.endpoints.vault.address}}", VAULT_TOKEN: root}
        services:
          vault:
            <<: *vault
            command: [server, -dev, -dev-root-token-id=root, -dev-no-store-token, "-config={{.service.configs.settings}}",
                      "-dev-listen-address=LISTEN:{{.service.port}}"]
            configs: [settings]
            expose: [PORT]
            octocompose:
              operators: {docker-compose: {volumes: ["PROGRAM:PROGRAM:ro"]}}
              health: [{tool: run, args: [kv, put, secret/shop, api=inside], interval: 1s, timeout: 30s, failureThreshold: 60}]
          web:
            image: "@BUSYBOX@"
            command: [sh, -c, 'echo "has $$API"; exec sleep 300']
            environment: {API: "{{.secrets.api}}"}
    "#;
    let stack = stack.replace("LISTEN", if backend == Backend::BareMetal { "127.0.0.1" } else { "0.0.0.0" });
    sandbox.stack(&stack.replace("PORT", &free_port().to_string()).replace("PROGRAM", program.to_str().unwrap()));
    sandbox.run("plan").ok();
    sandbox.run("start").ok();
    sandbox.await_log("web", "has inside");
    let before = sandbox.status();
    sandbox.run("start").ok();
    assert!(sandbox.status().replaced_since(&before).is_empty());
}

on_every_backend!(a_canary_shows_nowhere);
fn a_canary_shows_nowhere(backend: Backend) {
    let mut sandbox = Sandbox::new(backend);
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
          notify: [{tool: ./page}]
        secrets:
          canary: {tool: ./source}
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
        "#,
    );
    let clean = |place: &str, text: &str| {
        assert!(!text.contains(CANARY) && !text.contains(CANARY_IN_BASE64), "the canary is in {place}:\n{text}");
    };
    let silent = |line: &str, status: i32| {
        let outcome = sandbox.run(&format!("--verbose {line}")).exits(status);
        clean(line, &(outcome.stdout + &outcome.stderr));
    };
    silent("plan", 0);
    silent("start", 0);
    sandbox.await_log("app", &format!("got {}", CANARY.len()));
    silent("action app --json", 0);
    silent("action app blab", 1);
    silent("action app nightly", 0);
    sandbox.edit("octo.yaml", "@db", "@other");
    sandbox.edit("octo.yaml", r#""0"]"#, r#""1"]"#);
    silent("plan --json", 0);
    silent("start", 1);
    let readers =
        ["plan", "config show", "config diff", "render", "status --json", "history", "history --json", "events --json"];
    readers
        .into_iter()
        .chain(["config diff 1 2", "logs", "secrets list", "ls", "check"])
        .for_each(|line| silent(line, 0));
    sandbox.run("config show --reveal").ok().stdout_has(CANARY);
    eventually("an event was sent", || sandbox.read("paged").contains("failed"));
    clean("a tool's input or an event", &(sandbox.read("input") + &sandbox.read("paged")));

    let holders = run(sandbox
        .program("grep")
        .args(["-rlF", "-D", "skip", "-e", CANARY, "-e", CANARY_IN_BASE64])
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
    match backend {
        Backend::BareMetal => {}
        Backend::Docker => {
            assert!(!sandbox.containers().is_empty());
            for container in sandbox.containers() {
                clean(
                    "labels",
                    &lab::docker(&["inspect", "--format", "{{json .Config.Labels}}", &container]).ok().stdout,
                );
            }
        }
        Backend::Kubernetes => {
            let kinds = "all,configmaps,events,leases,persistentvolumeclaims,serviceaccounts,controllerrevisions";
            clean("the cluster", &sandbox.kubectl(&["get", kinds, "-o", "json"]).ok().stdout_has("Deployment").stdout);
            clean(
                "a Secret's labels",
                &sandbox.kubectl(&["get", "secrets", "-o", "jsonpath={..metadata}"]).ok().stdout,
            );
        }
    }
}

#[test]
fn prompts_are_asked_on_a_terminal_and_a_variable_is_never_stored() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack(
        r#"
        octoctl:
          prompts: [{name: The pin, type: password, var: PIN}]
        services:
          app:
            command: [sh, -c, 'echo "got $${#PIN}"; exec sleep 300']
            environment: {PIN: "{{.env.PIN}}"}
        "#,
    );
    sandbox.run("start").exits(2).stderr_has("set PIN");
    let line = format!("'{}' start", octo_tests::octoctl().display());
    let mut terminal = sandbox.program("script");
    Running::with_input(terminal.args(["-qec", &line, "/dev/null"]), format!("{CANARY}\n").as_bytes())
        .wait()
        .ok()
        .says("The pin");
    sandbox.await_log("app", &format!("got {}", CANARY.len()));
    let mut search = sandbox.program("grep");
    run(search.args(["-rlF", "-D", "skip", "-e", CANARY, "-e", CANARY_IN_BASE64]).arg(sandbox.state_dir())).exits(1);
}

#[test]
fn a_source_gets_prompted_variables_and_is_installed_only_by_a_change() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.script("source", r#"echo "{\"secrets\": {\"api\": \"for-$TOKEN\"}}""#);
    let stack = r#"
        octoctl:
          prompts: [{name: The token, type: text, var: TOKEN}]
        repos:
          tools: {source: {baremetal: {binary: {PLATFORM: {path: source}}}}}
        secrets:
          api: {tool: source}
        services:
          app:
            command: [sh, -c, 'echo "has $$API"; exec sleep 300']
            environment: {API: "{{.secrets.api}}"}
    "#;
    sandbox.stack(&stack.replace("PLATFORM", &super::platform()));
    sandbox.run("plan").ok().stdout_has("create app");
    sandbox.run("start").exits(2).stderr_has("set TOKEN");
    let line = format!("'{}' start", octo_tests::octoctl().display());
    Running::with_input(sandbox.program("script").args(["-qec", &line, "/dev/null"]), b"typed\n").wait().ok();
    sandbox.await_log("app", "has for-typed");
}

#[test]
fn a_generated_secret_lasts_as_long_as_the_volumes() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack(
        r#"
        octoctl: {volume_path: data}
        secrets:
          password: {generate: {length: 20, alphabet: abc}}
        volumes: {db: }
        services:
          db:
            command: [sleep, "300"]
            environment: {PASSWORD: "{{.secrets.password}}", DATA: "{{.service.volumes.db}}"}
            volumes: ["db:/data"]
        "#,
    );
    let after = |lines: &[&str]| {
        lines.iter().for_each(|line| drop(sandbox.run(line).ok()));
        sandbox.run("secrets get password").ok().stdout
    };
    sandbox.run("secrets get password").exits(1).stderr_has("no value yet");
    let first = after(&["start"]);
    assert!(first.len() == 20 && first.chars().all(|c| "abc".contains(c)), "{first}");
    assert_eq!(after(&["down", "start"]), first);
    sandbox.run("secrets rotate password").exits(2).stderr_has("--force");
    assert_eq!(after(&[]), first);
    assert_ne!(after(&["secrets rotate --force password"]), first);
    assert_eq!(after(&["rollback"]), first);
    assert_ne!(after(&["down --volumes", "start"]), first);

    sandbox.write(&format!("data/{}/db/table", sandbox.project()), "rows");
    sandbox.run("down").ok();
    eventually("nothing writes to the state any more", || sandbox.processes().is_empty());
    std::fs::remove_dir_all(sandbox.state_dir()).unwrap();
    sandbox.run("start").exits(1).stderr_has("is lost, but the volume `db` still exists");
    after(&["secrets rotate --force password"]);
}
