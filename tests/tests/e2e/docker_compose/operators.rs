//! What both grammars do with single instances, on each backend.

use nix::sys::signal::Signal;
use octo_tests::{Backend, Running, Sandbox, eventually_eq, octoctl, on_every_backend, run, spawn};

use crate::everywhere::{IDLE, inside, sh};

on_every_backend!(composes_commands_work_or_say_why_not, a_one_off_gets_signals_and_leaves_nothing, signal_and_cp);

/// What the backend itself has of one-offs.
fn one_offs(sandbox: &Sandbox) -> Vec<String> {
    let all = match sandbox.backend() {
        Backend::BareMetal => sandbox.processes().into_iter().map(|(_, line)| line).collect(),
        Backend::Docker => sandbox.containers(),
        Backend::Kubernetes => sandbox.kubectl(&["get", "pods,jobs", "-o", "name"]).ok().lines(),
    };
    all.into_iter().filter(|name| name.contains("-run-") || name.contains("sleep 2999")).collect()
}

fn composes_commands_work_or_say_why_not(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let web = format!(r#"image: "@BUSYBOX@", command: {}, environment: {{V: "${{V:-1}}"}}"#, sh(IDLE));
    let tests = format!(r#"image: "@BUSYBOX@", command: {}, restart: "no""#, sh("sleep 1; echo ran; exit 3"));
    sandbox.write("compose.yaml", &format!("services: {{web: {{{web}}}, tests: {{{tests}, profiles: [tests]}}}}"));
    let compose = |line: &str| sandbox.run(&format!("compose {line}"));
    compose("up --wait").ok();
    let listed = compose("ps --format json").ok().json();
    assert_eq!([&listed["Service"], &listed["State"]], ["web", "running"]);
    assert_eq!(compose("ps -q").ok().lines(), sandbox.run("status --quiet").ok().lines());
    sandbox.await_log("web", "up");
    compose("logs").ok().stdout_has("| up");

    sandbox.write(".env", "V=2\n");
    compose("stop").ok();
    assert_eq!(compose("ps -q").ok().stdout, "");
    compose("start --wait").ok();
    assert_eq!(inside(&sandbox, "web", "echo $V"), ["1"]);
    compose("up --wait").ok();
    assert_eq!(inside(&sandbox, "web", "echo $V"), ["2"]);
    compose("restart").ok();
    compose("exec -T web true").ok();
    compose("up --exit-code-from tests tests").exits(3).stdout_has("| ran");

    for line in ["pause", "top", "stats --no-stream", "create", "events", "run -d web"] {
        if backend != Backend::Docker {
            compose(line).exits(1).stderr_has("can't");
        }
    }
    if backend == Backend::Kubernetes {
        compose("up --exit-code-from web").exits(1).stderr_has("restart");
        compose("up -d -V").exits(1).stderr_has("can't renew");
    }
    compose("--profile tests down").ok();
    assert_eq!(compose("ps -aq").ok().stdout, "");
}

fn a_one_off_gets_signals_and_leaves_nothing(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    // No test could wait that grace period out.
    sandbox.stack(r#"services: {app: {image: "@BUSYBOX@", command: ["true"], stop_grace_period: 1h}}"#);
    let start = |words: &[&str], traps: &str| -> Running {
        let script = format!("{traps}; echo ready; sleep 2999 & while :; do wait; done");
        let running = spawn(sandbox.command().args(words).args(["app", "sh", "-c", &script]));
        running.await_output("ready");
        running
    };
    for (words, signal) in [(&["run"][..], Signal::SIGTERM), (&["compose", "run", "--rm"], Signal::SIGINT)] {
        let mut running = start(words, "trap 'echo told' USR1; trap 'echo tidied; exit 7' TERM INT");
        running.signal(Signal::SIGUSR1);
        running.await_output("told");
        running.signal(signal);
        running.wait().exits(7).stdout_has("tidied");
        eventually_eq("nothing is left", [""; 0], || one_offs(&sandbox));
    }

    let mut stubborn = start(&["run"], "trap 'echo ignored' TERM");
    stubborn.signal(Signal::SIGTERM);
    stubborn.await_output("ignored");
    // One that follows the first too closely counts as its echo.
    std::thread::sleep(std::time::Duration::from_millis(200));
    stubborn.signal(Signal::SIGTERM);
    stubborn.wait().exits(130);
    eventually_eq("nothing is left", [""; 0], || one_offs(&sandbox));

    start(&["run"], "trap 'exit 0' TERM").kill();
    sandbox.run("down").ok();
    eventually_eq("nothing is left", [""; 0], || one_offs(&sandbox));
}

fn signal_and_cp(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let script = "trap 'echo reloaded' HUP; trap 'exit 0' TERM; echo up; sleep 3000 & while :; do wait; done";
    let data = r#"volumes: ["data:/data"], environment: {DATA: "{{.service.volumes.data}}"}"#;
    let app = format!(r#"image: "@BUSYBOX@", {data}, command: {}"#, sh(script));
    sandbox.stack(&format!("{{services: {{app: {{{app}}}}}, volumes: {{data: }}}}"));
    sandbox.run("start").ok();
    sandbox.await_log("app", "up");
    let before = sandbox.status();
    sandbox.run("signal HUP app").ok();
    sandbox.await_log("app", "reloaded");
    assert_eq!(sandbox.status().replaced_since(&before), [""; 0]);

    let data = &inside(&sandbox, "app", "echo $DATA")[0];
    sandbox.write_bytes("site/a $b; c", b"\0\xff");
    sandbox.run_args(&["cp", "site", &format!("app:{data}")]).ok();
    assert_eq!(inside(&sandbox, "app", "ls $DATA/site"), ["a $b; c"]);
    sandbox.run_args(&["compose", "cp", &format!("app:{data}/site"), "back"]).ok();
    assert_eq!(std::fs::read(sandbox.path("back/a $b; c")).unwrap(), b"\0\xff");
    sandbox.run_args(&["cp", &format!("app:{data}/missing"), "back"]).exits(1).stderr_has("missing");

    sandbox.write("clash/file/inner", "");
    inside(&sandbox, "app", "echo precious >$DATA/file; ln -s end $DATA/link");
    sandbox.run_args(&["cp", "clash/.", &format!("app:{data}")]).exits(1).stderr_has("in the way");
    let pipe_to = |dir: &str| {
        let mut shell = sandbox.program("sh");
        shell.args(["-c", r#"tar -cC clash . | "$@""#, "sh"]).arg(octoctl()).args(sandbox.command().get_args());
        run(shell.args(["cp", "-", &format!("app:{dir}")]))
    };
    pipe_to(data).exits(1);
    inside(&sandbox, "app", "mkdir $DATA/linked; ln -s ../site $DATA/linked/file");
    pipe_to(&format!("{data}/linked")).exits(1);
    pipe_to(&format!("{data}/site")).ok();
    assert_eq!(inside(&sandbox, "app", "ls $DATA/site/file"), ["inner"]);
    sandbox.write("note", "linked\n");
    sandbox.run_args(&["cp", "note", &format!("app:{data}/link")]).ok();
    assert_eq!(inside(&sandbox, "app", "cat $DATA/file $DATA/end"), ["precious", "linked"]);
    let archive = sandbox.run_args(&["cp", &format!("app:{data}/file"), "-"]).ok().stdout;
    assert!(archive.starts_with("file\0"), "{archive:?}");
}
