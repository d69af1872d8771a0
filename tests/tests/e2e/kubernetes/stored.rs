//! What the first release left in a cluster. A folder under `stored` is never changed.

use octo_tests::controller::Installed;
use octo_tests::{Backend, Sandbox, eventually, run};

use super::create_namespace;

const STACK: &str = r#"
    secrets: {key: {generate: {length: 16}}}
    volumes: {data: {}}
    services:
      db:
        image: "@BUSYBOX@"
        command: [sh, -c, "trap exit TERM; sleep 3000 & wait"]
        environment: {KEY: "{{.secrets.key}}"}
        volumes: ["data:/data", /cache]
"#;

/// Makes the project `first` as that release deployed [`STACK`].
fn deploy(sandbox: &Sandbox) {
    sandbox.stack(STACK);
    let stored = [
        ("revision-1", include_str!("stored/1/revision-1")),
        ("secrets", include_str!("stored/1/secrets")),
        ("state", include_str!("stored/1/state")),
    ];
    for (key, content) in stored {
        let path = sandbox.write("content", content);
        run(sandbox.program("gzip").arg("-f").arg(&path)).ok();
        let name = format!("octocompose.first.{key}");
        let file = format!("--from-file={}.gz", path.display());
        sandbox.kubectl(&["create", "secret", "generic", &name, "--type=octocompose.dev/store.v1", &file]).ok();
    }
    let objects = sandbox.write("objects.json", include_str!("stored/1/objects"));
    sandbox.kubectl(&["apply", "--server-side", "--field-manager=octocompose", "-f", objects.to_str().unwrap()]).ok();
    sandbox.kubectl(&["rollout", "status", "deployment/db"]).ok();
}

#[test]
fn an_upgrade_replaces_no_pod_and_no_command_drops_what_is_only_in_one() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    create_namespace(&sandbox);
    deploy(&sandbox);
    let octoctl = |line: &str| run(sandbox.unnamed_command().args(["-p", "first"]).args(line.split(' ')));
    let inside =
        |script: &str| sandbox.kubectl(&["exec", "deployment/db", "-c", "db", "--", "sh", "-c", script]).ok().lines();
    let before = inside("echo kept >/data/word; echo passing >/cache/word; echo $KEY; hostname");
    octoctl("plan --exit-code").ok();
    octoctl("start").ok().says("up to date").says("/cache in its pod alone");

    for command in ["restart", "stop", "down", "scale db=0"] {
        octoctl(command).exits(2).says("/cache in its pod alone");
    }
    let step = "{image: '@BUSYBOX@', octocompose: {init: [{tool: run, args: ['true'], stops: [db]}]}}";
    sandbox.write("more.yaml", &format!("services: {{other: {step}}}"));
    octoctl("-c octo.yaml -c more.yaml start").exits(2).says("/cache in its pod alone");
    // A name for the volume would start it empty too.
    sandbox.edit("octo.yaml", ", /cache]", ", 'cache:/cache']");
    sandbox.edit("octo.yaml", "{data: {}}", "{data: {}, cache: {}}");
    octoctl("plan").exits(2).says("/cache in its pod alone");
    octoctl("start").exits(2).says("octoctl stop --force db");
    assert_eq!(inside("echo $KEY; hostname"), before);

    octoctl("stop --force db").ok();
    octoctl("start").ok();
    assert_eq!(inside("echo $KEY; cat /data/word"), [&before[0], "kept"]);
}

#[test]
fn deleting_a_stack_that_was_refused_leaves_what_ran_before_it() {
    let installed = Installed::new(1, "");
    let sandbox = &installed.sandbox;
    deploy(sandbox);
    let pods = || sandbox.kubectl(&["get", "pods", "-o", "name"]).ok().lines();
    let before = pods();
    let rendered = run(sandbox.unnamed_command().args(["-p", "first", "render", "--as", "stack", "--reveal"])).ok();
    installed.apply(&rendered.stdout).ok();
    eventually("it is refused", || installed.get("stack/first")["status"].to_string().contains("in its pod alone"));
    sandbox.kubectl(&["delete", "stack/first"]).ok();
    assert_eq!(pods(), before);
    assert_eq!(installed.get("deployment/db")["spec"]["replicas"], 1);
}
