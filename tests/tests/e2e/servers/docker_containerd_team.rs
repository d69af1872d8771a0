//! One engine has one deployment of a project, whoever calls and however they reach it.

use nix::sys::signal::Signal;
use octo_tests::{Sandbox, eventually, lab, run, server, spawn};

use super::{User, commit, inside};

const STACK: &str = r#"
    name: "@PROJECT@"
    octoctl: {network: "@PROJECT@-own"}
    secrets: {password: {generate: {}}}
    services:
      web:
        image: "@BUSYBOX@"
        command: [sh, -c, "echo version $$V; exec sleep 600"]
        stop_grace_period: 0s
        environment: {V: "${V:-1}", PASSWORD: "{{.secrets.password}}"}
        volumes: [/own]
        healthcheck: {test: [CMD, test, "!", -e, /own/closed], interval: 1s, retries: 1000}
"#;

#[test]
fn callers_share_the_history_the_password_and_the_anonymous_volumes() {
    let sandbox = Sandbox::on_server();
    sandbox.stack(STACK);
    let first = commit(&sandbox, "octo.yaml");
    let laptop = User::of(&sandbox, "laptop");
    let ci = User::of(&sandbox, "ci").with("DOCKER_HOST", &server::socket());
    laptop.check_out().run("start").ok();
    let password = inside(&sandbox, "web", "echo kept >/own/file; echo $PASSWORD");

    ci.check_out().run("start").ok().stdout_has("up to date at revision 1");
    let ci = ci.with("V", "2");
    ci.run("start").ok().stdout_has("revision 2");
    laptop.run("restart").ok();
    assert_eq!(inside(&sandbox, "web", "echo $V $PASSWORD"), format!("2 {password}"));
    laptop.run("stop").ok();
    assert_eq!(ci.run("status --json").ok().json()["services"][0]["state"], "stopped");
    laptop.run("down").ok();
    ci.run("start").ok();
    assert_eq!(inside(&sandbox, "web", "cat /own/file; echo $PASSWORD"), format!("kept\n{password}"));

    // No checkout, no state, and another login.
    let colleague = User::of(&sandbox, "colleague").with("DOCKER_HOST", "ssh://colleague@server");
    colleague.run("-p @PROJECT@ logs").ok().stdout_has("version 2");
    colleague.run("-p @PROJECT@ rollback 1").ok();
    assert_eq!(inside(&sandbox, "web", "echo $V $PASSWORD"), format!("1 {password}"));
    let networks =
        sandbox.docker(&["inspect", "-f", "{{.HostConfig.NetworkMode}}", &sandbox.expand("@PROJECT@-web-1")]);
    assert_eq!(networks.ok().lines(), [sandbox.expand("@PROJECT@-own")]);
    let history = colleague.run("-p @PROJECT@ history --json").ok().json();
    let revisions = history["revisions"].as_array().unwrap();
    assert_eq!(Vec::from_iter(revisions.iter().map(|it| &it["author"]["user"])), ["laptop", "ci", "ci", "colleague"]);
    assert!(revisions.iter().all(|it| it["commit"] == first.as_str()), "{history}");
    User::of(&sandbox, "visitor").run("ls").ok().stdout_has(sandbox.project());
    colleague.run("-p no-such-project status").exits(1).stderr_has("there is no project no-such-project on");
    run(ci.command("ls").env("DOCKER_HOST", lab::DOCKER_HOST)).ok().stdout_has("not selected").lacks("unreachable");

    // Neither the callers nor, in the end, the engine keep the password.
    let holders = |dir: &std::path::Path| {
        let search =
            r#"find "$0" -type f | while read -r file; do zcat -f "$file" | grep -qF "$1" && echo "$file"; done; true"#;
        let stored = run(sandbox.program("sh").args(["-c", r#"printf %s "$0" | base64"#, &password])).ok().stdout;
        run(sandbox.program("sh").args(["-c", search]).arg(dir).arg(stored.trim())).ok().lines()
    };
    let store = server::stores_of(&server::socket()).join(sandbox.project());
    assert_eq!((holders(&sandbox.home()), holders(&store).is_empty()), (vec![], false));
    colleague.run("-p @PROJECT@ down --volumes").ok();
    assert_eq!((holders(&store), sandbox.containers()), (vec![], vec![]));
}

#[test]
fn only_start_brings_back_a_version_that_a_colleague_has_rolled_back() {
    let sandbox = Sandbox::on_server();
    sandbox.stack(&format!("{STACK}      task: {{image: '@BUSYBOX@', depends_on: [web], profiles: [tools]}}"));
    let first = User::of(&sandbox, "first");
    first.check_out().run("start").ok();
    let second = User::of(&sandbox, "second").with("V", "2");
    second.check_out().run("start").ok();
    first.run("rollback").ok();
    let before = inside(&sandbox, "web", "echo $V $PASSWORD");
    for line in ["secrets rotate --force password", "scale web=2", "run task true"] {
        second.run(line).exits(2).stderr_has("web was rolled back by first@");
        assert_eq!(inside(&sandbox, "web", "echo $V $PASSWORD"), before, "{line}");
    }
    first.run("run task true").ok();
    first.run("secrets rotate --force password").ok();
    let after = inside(&sandbox, "web", "echo $V $PASSWORD");
    assert!(after.starts_with("1 ") && after != before, "{after}");
    let failing = User::of(&sandbox, "failing");
    let stack = sandbox.read("octo.yaml").replace("exec sleep 600", "exit 1");
    std::fs::write(failing.dir().join("octo.yaml"), stack).unwrap();
    failing.run("start").exits(1).stderr_has("rolled back");
    second.run("scale web=2").exits(2).stderr_has("web was rolled back by first@");
    second.run("start").ok();
    first.run("secrets rotate --force password").ok();
}

#[test]
fn a_one_off_goes_when_its_terminal_closes_but_not_under_nohup() {
    let sandbox = Sandbox::on_server();
    sandbox.stack(STACK);
    let script = "echo begun; until [ -e /go ]; do sleep 0.1; done";
    let mut hung_up = spawn(sandbox.command().args(["run", "web", "sh", "-c", script]));
    hung_up.await_output("begun");
    hung_up.signal(Signal::SIGHUP);
    hung_up.wait().exits(130);
    assert_eq!(sandbox.containers(), [""; 0]);

    let mut immune =
        spawn(sandbox.program("nohup").arg(octo_tests::octoctl()).args(["run", "web", "sh", "-c", script]));
    immune.await_output("begun");
    immune.signal(Signal::SIGHUP);
    sandbox.docker(&["exec", &sandbox.containers()[0], "touch", "/go"]).ok();
    immune.wait().ok();
}

#[test]
fn status_tells_that_the_old_version_serves_during_an_update() {
    let sandbox = Sandbox::on_server();
    let stack = STACK.replace("volumes: [/own]", "deploy: {update_config: {order: start-first}}");
    sandbox.stack(&stack.replace(r#"[CMD, test, "!", -e, /own/closed]"#, "'test $$V = 1'"));
    sandbox.run("start").ok();
    let update = spawn(sandbox.command().env("V", "2").arg("start"));
    eventually("both versions run", || sandbox.status().services[0].instances.len() == 2);
    sandbox.run("status").ok().stdout_has("another version still runs");
    update.kill();
}

#[test]
fn a_refusal_names_the_holder_and_the_lock_dies_with_one_on_another_machine() {
    let sandbox = Sandbox::on_server();
    sandbox.stack(STACK);
    let ci = User::of(&sandbox, "ci").with("V", "3");
    ci.check_out().run("start").ok();
    inside(&sandbox, "web", "touch /own/closed");

    // Nobody can see whether a process of another namespace lives.
    let mut elsewhere = sandbox.program("unshare");
    elsewhere.args(["--pid", "--fork", "--kill-child"]).arg(octo_tests::octoctl()).arg("start");
    let holder = spawn(elsewhere.env("USER", "laptop").env("V", "2"));
    holder.await_output("web: starting");
    ci.run("start").exits(1).stderr_has("another command is changing this stack: start (laptop@");
    ci.run("status").ok();

    let queued = ci.spawn("start --wait-lock 5m");
    queued.await_output("waiting for start (laptop@");
    holder.kill();
    eventually("the queued start has taken over", || queued.stderr().contains("Starting"));
    eventually("its version can be let through", || {
        let line = r#"[ "$V" = 3 ] && rm /own/closed"#;
        sandbox.docker(&["exec", &sandbox.expand("@PROJECT@-web-1"), "sh", "-c", line]).code == 0
    });
    queued.wait().ok();
    let claims = sandbox.docker(&["ps", "-aq", "--filter", &sandbox.expand("label=dev.octocompose.lock=@PROJECT@")]);
    assert_eq!(claims.ok().stdout, "");
}

#[test]
fn an_image_that_only_this_machine_has_is_sent_and_sent_again_when_it_is_rebuilt() {
    let sandbox = Sandbox::on_server();
    // Cleans up on this machine's engine.
    let here = Sandbox::new(octo_tests::Backend::Docker);
    let image = format!("unpublished.invalid/{}-{}", here.project(), sandbox.project());
    sandbox.stack(&format!("services: {{app: {{image: {image}, command: [sleep, '600'], stop_grace_period: 0s}}}}"));
    for (round, version) in ["1", "2", "1"].into_iter().enumerate() {
        here.write("version", version);
        here.write("Dockerfile", "FROM @BUSYBOX@\nCOPY version /\n");
        let tag = format!("{}:{round}", here.project());
        lab::docker(&["build", "--no-cache", "--tag", &image, "--tag", &tag, here.dir().to_str().unwrap()]).ok();
        sandbox.run("start").ok().stderr_has("from this machine's engine");
        assert_eq!(inside(&sandbox, "app", "cat /version"), version);
        sandbox.run("start").ok().stdout_has("up to date").lacks("from this machine's engine");
    }
}

#[test]
fn each_failure_of_ssh_names_its_cause() {
    let mut sandbox = Sandbox::on_server();
    sandbox.stack("services: {app: {image: '@BUSYBOX@', command: [sleep, '600']}}");
    let lab_ssh = server::path("/").parent().unwrap().join("bin/ssh").display().to_string();
    sandbox.set_env("PATH", format!("{}:{}", sandbox.path("bin").display(), std::env::var("PATH").unwrap()));
    let start = |operator: &str, host: &str, options: &str| {
        sandbox.script("bin/ssh", &format!("exec {lab_ssh} {options} \"$@\""));
        sandbox.run_bare(&format!("--operator {operator} --set octoctl.host={host} start")).exits(1)
    };
    for operator in ["docker", "baremetal"] {
        start(operator, "ssh://server", "-o UserKnownHostsFile=/dev/null").stderr_has("its host key is unknown");
        start(operator, "ssh://nobody@server", "").stderr_has("it refuses the login").stderr_has("ssh-copy-id");
        start(operator, "ssh://server:1", "").stderr_has("it doesn't answer");
    }
    start("podman", "ssh://server", "").stderr_has("`podman` is not installed there");
    start("docker", "ssh://server/run/none.sock", "").stderr_has("the engine doesn't run there");

    let other_cpu = if cfg!(target_arch = "aarch64") { 62 } else { 183 };
    let program = sandbox.write_bytes("other", &[&b"\x7fELF"[..], &[0; 14], &[other_cpu, 0]].concat());
    let mut command = sandbox.bare_command();
    command
        .env("OCTO_SERVER_PROGRAM", program)
        .args("--operator baremetal --set octoctl.host=ssh://server start".split(' '));
    run(&mut command).exits(1).stderr_has("runs Linux").stderr_has("and this octoctl is for Linux");
}

#[test]
fn a_boot_brings_back_no_version_beside_its_successor() {
    let server = octo_tests::OwnServer::boot();
    let sandbox = server.sandbox();
    let stack = STACK.replace("@BUSYBOX@", &lab::busybox());
    sandbox.stack(&stack.replace("volumes: [/own]", "restart: always\n        volumes: [/own]"));
    let docker = |line: &str| server.shell(&sandbox.expand(&format!("docker {line}"))).ok().lines();
    let user = User::of(&sandbox, "laptop").with("DOCKER_HOST", "ssh://server");
    user.check_out().run("start").ok();
    docker("exec @PROJECT@-web-1 touch /own/closed");
    let user = user.with("V", "2");
    user.run("start --no-rollback --timeout 1s").exits(1);
    server.reboot();
    let running = || docker("ps --format {{.Names}} --filter label=com.docker.compose.project=@PROJECT@");
    eventually("the new version is back", || !running().is_empty());
    assert_eq!(running(), [sandbox.expand("@PROJECT@-web-1")]);

    docker("exec @PROJECT@-web-1 rm /own/closed");
    user.run("rollback").ok();
    assert_eq!(docker("inspect -f {{.HostConfig.RestartPolicy.Name}} @PROJECT@-web-1"), ["always"]);
}

#[test]
fn a_failed_update_leaves_a_service_that_an_interrupted_one_has_added() {
    let sandbox = Sandbox::on_server();
    let db = "      db: {image: '@BUSYBOX@', command: [sleep, '600'], stop_grace_period: 0s, healthcheck: {test: 'test -e /ok', interval: 1s, retries: 1000}}";
    sandbox.stack(STACK);
    sandbox.run("start").ok();
    sandbox.stack(&format!("{STACK}{db}"));
    let interrupted = sandbox.spawn("start");
    eventually("db runs", || sandbox.status().services.iter().any(|it| it.name == "db" && it.state == "running"));
    interrupted.kill();
    let before = inside(&sandbox, "db", "touch /ok; hostname");
    run(sandbox.command().env("V", "2").args(["start", "web"])).ok();

    sandbox.edit("octo.yaml", "exec sleep 600", "exit 1");
    sandbox.run("start").exits(1).stderr_has("rolled back");
    assert_eq!(inside(&sandbox, "db", "hostname"), before);
}
