//! Tools as `validate`, `init` and `health`.

use octo_tests::{Backend, Sandbox, eventually, eventually_eq, free_port, on_every_backend};

use super::{example, platform, put_on_path};

#[test]
fn the_manuals_plugin_works() {
    let (mut sandbox, plugin) = (Sandbox::new(Backend::BareMetal), example("plugins.md", "df -Pm"));
    assert_eq!(plugin.lines().count(), 10);
    sandbox.stack(&example("plugins.md", "tool: disk-space"));
    assert_ne!(sandbox.run("start").stderr_has("octo-tool-disk-space").code, 0);
    put_on_path(&mut sandbox, "octo-tool-disk-space", &plugin);
    sandbox.run("start").ok().stderr_has("there is room for app");
    eventually("the service has the variable", || {
        sandbox.logs("app").iter().any(|line| line.split(' ').nth(1).is_some_and(|free| free.parse::<u64>().is_ok()))
    });
    sandbox.edit("octo.yaml", r#""1""#, r#""999999999999""#);
    sandbox.run("start").exits(1).stderr_has(&format!("{} needs 999999999999 MiB free", sandbox.project()));
}

on_every_backend!(tools_validate_prepare_and_probe_a_service);
fn tools_validate_prepare_and_probe_a_service(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    sandbox.script("gate", r#"cat >input; [ "$1" = open ] || { echo "the gate is $1" >&2; exit 3; }"#);
    let stack = r#"
        repos:
          tools:
            shell:
              docker: {image: "@IMAGE@", entrypoint: [sh]}
              baremetal: {binary: {PLATFORM: {path: /bin/sh}}}
        secrets:
          token: {environment: HOME}
        services:
          web:
            image: "@IMAGE@"
            entrypoint: [sh]
            command: [-c, 'echo "given $$BY_TOOL $$BY_RUN"; exec @FIXTURE@ {{.service.address}} v1']
            environment: {TOKEN: "{{.secrets.token}}", OWN: own}
            expose: [PORT]
            octocompose:
              validate: [{tool: ./gate, args: [open]}]
              init:
                - {tool: shell, args: [-c, 'grep -q @PROJECT@ && echo "{\"env\": {\"BY_TOOL\": \"$$OCTO_SERVICE$$TOKEN\"}}"']}
                - {tool: run, args: [-c, 'echo "{\"env\": {\"BY_RUN\": \"$$OWN\"}}"']}
              health:
                - {tool: shell, args: [-c, "@FIXTURE@ --check {{.service.port}}"], interval: 2s, timeout: 30s}
    "#;
    sandbox.stack(&stack.replace("PLATFORM", &platform()).replace("PORT", &free_port().to_string()));
    sandbox.run("start").ok();
    sandbox.await_log("web", "given web own");
    let input: serde_json::Value = serde_json::from_str(&sandbox.read("input")).unwrap();
    assert_eq!(input["services"]["web"]["environment"]["OWN"], "own");
    assert_ne!(input["services"]["web"]["environment"]["TOKEN"], sandbox.home().to_str().unwrap());
    sandbox.run("check").ok().says("gate").says("shell");

    let before = sandbox.status();
    assert_eq!(before.service("web").health, "healthy");
    sandbox.edit("octo.yaml", "[open]", "[shut]");
    sandbox.edit("octo.yaml", "v1", "v2");
    sandbox.run("start").exits(1).stderr_has("the gate is shut");
    sandbox.run("check").exits(1).says("the gate is shut");
    assert_eq!(sandbox.status().ids("web"), before.ids("web"));
}

#[test]
fn a_tool_that_hangs_ends_at_its_timeout_or_with_octoctl() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.script("hang", "sleep 300 & touch started; sleep 300");
    sandbox
        .stack("services: {app: {command: [sleep, '300'], octocompose: {validate: [{tool: ./hang, timeout: 300s}]}}}");
    let none_left = || eventually_eq("the tool has ended", vec![], || sandbox.processes());
    let mut start = sandbox.spawn("start");
    eventually("the tool has started", || sandbox.path("started").exists());
    start.signal(nix::sys::signal::Signal::SIGKILL);
    none_left();
    sandbox.edit("octo.yaml", "300s", "200ms");
    sandbox.run("start").exits(1).stderr_has("/hang").stderr_has("timed out after 200ms");
    none_left();
}
