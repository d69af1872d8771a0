//! Secrets on their way from a store to a service.

use octo_tests::{Backend, Running, Sandbox, eventually, free_port, on_every_backend, run};
use serde_json::json;

use super::vault::Vault;
use crate::safety::secrets::{CANARY, CANARY_IN_BASE64};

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
