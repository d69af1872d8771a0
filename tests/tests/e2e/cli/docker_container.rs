//! octoctl as a real container's first process.

use std::process::Command;

use octo_tests::{Backend, Sandbox, Status, eventually, lab, octoctl, run};

#[test]
fn three_services_run_under_octoctl_as_pid_1() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.script("serve", super::SERVICE);
    sandbox.stack(
        r#"
        name: inside
        services:
          db: {command: [./serve, db]}
          api: {command: [./serve, api, "0.3"], depends_on: [db]}
          web: {command: [./serve, web, "0.6"], depends_on: [api]}
        "#,
    );
    sandbox.write("layer.yaml", "services: {api: {environment: {GREETING: layered}}}");

    // Mounting the program and its libraries is much quicker than an image with a debug build.
    let linked = run(Command::new("ldd").arg(octoctl())).ok().stdout;
    let libraries = linked.split_whitespace().filter(|word| word.starts_with('/'));
    let mut mounts: Vec<_> = libraries.map(|path| format!("--volume={path}:{path}:ro")).collect();
    mounts.push(format!("--volume={}:/bin/octoctl:ro", octoctl().display()));
    mounts.push(format!("--volume={}:/stack", sandbox.dir().display()));
    mounts.push(format!("--volume={}-state:/state", sandbox.project()));
    let container = |name: &str, how: &str, args: &[&str]| {
        let mut docker = lab::docker_command();
        docker.args(["run", how, "--name", name, "--network=none", "--workdir=/stack", "--env=OCTO_STATE_DIR=/state"]);
        run(docker.args(&mounts).arg(lab::busybox()).arg("octoctl").args(args)).ok()
    };
    let name = sandbox.project();
    let exec = |args: &[&str]| lab::docker(&[&["exec", name], args].concat()).ok();
    let logged = |text: &str, times: usize| {
        eventually(text, || lab::docker(&["logs", name]).stdout.matches(text).count() == times);
    };
    container(name, "--detach", &["start", "--foreground"]);
    for text in ["up db", "up api", "up web", "revision 1"] {
        logged(text, 1);
    }

    // An orphan falls to the first process; it stays in /proc until that reaps it.
    let orphan = exec(&["sh", "-c", "sleep 0.2 >/dev/null 2>&1 & echo $!"]).stdout;
    eventually("the orphan is reaped", || !exec(&["ls", "/proc"]).lines().contains(&orphan.trim().to_owned()));

    let before = Status::new(exec(&["octoctl", "status", "--json"]).json());
    exec(&["octoctl", "restart", "db"]);
    logged("up db", 2);
    exec(&["octoctl", "-c", "octo.yaml", "-c", "layer.yaml", "start"]);
    logged("up api layered", 1);
    let after = Status::new(exec(&["octoctl", "status", "--json"]).json());
    assert_eq!(after.ids("web"), before.ids("web"));

    // A sidecar shares the state folder, and no process ids.
    let sidecar = format!("{name}-sidecar");
    let seen = Status::new(container(&sidecar, "--rm", &["status", "--json"]).json());
    assert_eq!(seen.service("web").state, "running");
    container(&format!("{sidecar}-2"), "--rm", &["restart", "web"]);
    logged("up web", 2);
    eventually("no zombie is left", || !exec(&["sh", "-c", "cat /proc/[0-9]*/stat; true"]).stdout.contains(") Z "));
    lab::docker(&["kill", "--signal=USR1", name]).ok();
    logged("USR1 in api", 1);

    let stop = |round: usize| {
        sandbox.write("stopped", "");
        lab::docker(&["stop", "--time=80", name]).ok();
        assert_eq!(sandbox.read("stopped"), "web\napi\ndb\n");
        assert_eq!(lab::docker(&["inspect", "--format={{.State.ExitCode}}", name]).ok().stdout, "0\n");
        logged("bye from db", 1 + round);
    };
    stop(1);

    // The state of the last run is still there, with process ids that now mean others.
    lab::docker(&["start", name]).ok();
    logged("up db", 3);
    logged("up web", 3);
    logged("| up api\n", 2);
    stop(2);
}
