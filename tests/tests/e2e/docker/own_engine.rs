//! An engine that belongs to the test, and so may be restarted.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use octo_tests::{Backend, Outcome, PATIENCE, Running, Sandbox, eventually_eq, eventually_ok, lab, run, spawn};

/// The first process of new PID, mount and network namespaces. The engine runs while the file `wanted` exists, and
/// all that it keeps is in a `/run` of its own.
const KEEPER: &str = r#"
    set -e
    mount -t tmpfs tmpfs /run
    [ ! -d /etc/docker ] || mount -t tmpfs tmpfs /etc/docker
    ip link set lo up
    while :; do
      until [ -e wanted ]; do sleep 0.1; done
      dockerd --host "unix://$PWD/socket" --data-root /run/data --storage-driver vfs --bridge none \
        --iptables=false --ip6tables=false "$@" >>log 2>&1 &
      while [ -e wanted ]; do sleep 0.1; done
      kill $! && wait $! || true
      touch ended
    done
"#;

struct Engine {
    dir: PathBuf,
    keeper: Running,
}

impl Engine {
    /// Starts an engine that has BusyBox, and makes it the sandbox's.
    fn of(sandbox: &mut Sandbox, flags: &str) -> Self {
        let (dir, keeper) = (sandbox.path("engine"), sandbox.script("engine/keeper", KEEPER));
        let mut unshare = sandbox.program("unshare");
        unshare.current_dir(&dir).args(["--net", "--pid", "--mount-proc", "--propagation=slave", "--kill-child"]);
        let engine = Self { keeper: spawn(unshare.arg(keeper).args(flags.split_whitespace())), dir };
        engine.start();
        let image = engine.dir.join("image").display().to_string();
        lab::docker(&["save", "--output", &image, &lab::busybox()]).ok();
        engine.docker(&["load", "--input", &image]).ok();
        sandbox.set_env("DOCKER_HOST", engine.address());
        engine
    }

    fn address(&self) -> String {
        format!("unix://{}/socket", self.dir.display())
    }

    fn docker(&self, args: &[&str]) -> Outcome {
        run(lab::docker_command().env("DOCKER_HOST", self.address()).args(args))
    }

    /// The names of all its containers, sorted, without `PROJECT-`.
    fn containers(&self, sandbox: &Sandbox) -> Vec<String> {
        let listed = self.docker(&["ps", "--all", "--format", "{{.Names}}"]).ok().lines();
        let mut names: Vec<_> =
            listed.iter().map(|name| name.replace(&format!("{}-", sandbox.project()), "")).collect();
        // It is the engine's, and no project's.
        names.retain(|name| name != "octocompose-store");
        names.sort();
        names
    }

    fn start(&self) {
        std::fs::write(self.dir.join("wanted"), "").unwrap();
        eventually_ok("the engine answers", || match self.docker(&["version"]).code {
            0 => Ok(()),
            _ => Err(self.keeper.stderr() + &std::fs::read_to_string(self.dir.join("log")).unwrap_or_default()),
        });
    }

    /// Shuts it down as `systemctl stop docker` does, and says whether it ended.
    fn stop(&self) -> bool {
        let (began, ran) = (Instant::now(), std::fs::remove_file(self.dir.join("wanted")).is_ok());
        while ran && std::fs::remove_file(self.dir.join("ended")).is_err() {
            if began.elapsed() > PATIENCE {
                return false;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        true
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // An engine that is only killed leaves its containers' control groups behind.
        self.stop();
    }
}

#[test]
fn the_loop_brings_back_what_a_restart_of_the_engine_ended_and_nothing_else() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    let engine = Engine::of(&mut sandbox, "");
    sandbox.stack(
        r#"
        x-polite: &polite
          image: "@BUSYBOX@"
          command: [sh, -c, "trap 'exit 0' TERM; echo up; sleep 600 & wait"]
          stop_grace_period: 1s
        services:
          polite: *polite
          lasting: {<<: *polite, restart: always}
          paused: *polite
          once: {image: "@BUSYBOX@", command: [echo, once]}
        "#,
    );
    let mut running = sandbox.spawn("reconcile");
    running.await_output("revision 1 is ready");
    sandbox.run("stop paused").ok();
    let states = || sandbox.status().services.into_iter().map(|service| service.state).collect::<Vec<_>>();
    let wanted = ["running", "completed", "stopped", "running"];
    eventually_eq("the stack has settled", wanted, states);

    // A repair shows that the loop is watching.
    engine.docker(&["rm", "--force", &format!("{}-lasting-1", sandbox.project())]).ok();
    running.await_output("lasting was repaired");

    assert!(engine.stop());
    running.await_output("can't reach the Docker engine");
    engine.start();
    eventually_eq("what ran runs again", wanted, states);
    eventually_eq("it has started a second time", ["up", "up"], || sandbox.logs("polite"));
    assert_eq!(sandbox.logs("once"), ["once"]);
    assert_eq!(engine.containers(&sandbox), ["lasting-1", "once-1", "paused-1", "polite-1"]);
    assert!(!running.has_ended());
}

#[test]
fn an_update_that_a_restart_of_the_engine_cuts_into_is_finished_by_the_next_start() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    let engine = Engine::of(&mut sandbox, "");
    sandbox.stack(
        r#"
        services:
          db:
            image: "@BUSYBOX@"
            command: [sh, -c, "echo $$0 | tee -a /named/log >>/anonymous/log; echo $$0; exec sleep 600", v1]
            stop_grace_period: 0s
            healthcheck: {test: [CMD, test, -e, /gate/v1], interval: 1s, timeout: 60s, retries: 200}
            volumes: [data:/named, /anonymous, ./gate:/gate]
        volumes: {data: {}}
        "#,
    );
    sandbox.write("gate/v1", "");
    sandbox.run("start").ok();
    sandbox.await_log("db", "v1");
    sandbox.edit("octo.yaml", "v1", "v2");
    let update = sandbox.spawn("start");
    sandbox.await_log("db", "v2");

    assert!(engine.stop());
    engine.start();
    // It has given up on the engine, or found the new version ended.
    update.wait().exits(1).stderr_has("hint");
    sandbox.write("gate/v2", "");
    sandbox.run("start").ok();
    sandbox.run("plan --exit-code").ok();
    assert_eq!(engine.containers(&sandbox), ["db-1"]);
    for log in ["/named/log", "/anonymous/log"] {
        eventually_ok("both versions have written to the volume", || {
            let read = sandbox.run_args(&["exec", "-T", "db", "cat", log]).ok();
            if read.stdout.starts_with("v1\nv2\n") && read.stdout.ends_with("v2\n") { Ok(()) } else { Err(read) }
        });
    }
    assert_eq!(engine.docker(&["volume", "ls", "--quiet"]).ok().lines().len(), 2);
}

#[test]
fn an_engine_behind_tls_is_verified_and_shown_the_clients_certificate() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    let script = r#"
        set -e
        new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "$@"; }
        for dir in trusted other; do
          mkdir $dir
          new -subj /CN=authority -keyout $dir/ca.key -out $dir/ca.pem
          new -subj /CN=engine -CA $dir/ca.pem -CAkey $dir/ca.key -keyout $dir/key.pem -out $dir/cert.pem \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
        done
    "#;
    run(sandbox.program("sh").args(["-c", script])).ok();
    let files = "--tlscacert ../trusted/ca.pem --tlscert ../trusted/cert.pem --tlskey ../trusted/key.pem";
    let engine = Engine::of(&mut sandbox, &format!("--host tcp://127.0.0.1:2376 --tlsverify {files}"));
    sandbox.set_env("DOCKER_HOST", "tcp://127.0.0.1");
    sandbox.set_env("DOCKER_TLS_VERIFY", "1");
    sandbox.stack("services: {app: {image: '@BUSYBOX@', command: [sleep, '600'], stop_grace_period: 0s}}");
    // The port is in the engine's network namespace.
    let octoctl = |certificates: &str, line: &str| {
        let mut nsenter = sandbox.program("nsenter");
        nsenter.arg(format!("--net=/proc/{}/ns/net", engine.keeper.pid())).arg(octo_tests::octoctl());
        Running::with_input(nsenter.env("DOCKER_CERT_PATH", certificates).args(line.split(' ')), b"hello").wait()
    };
    octoctl("other", "start").exits(1).stderr_has("tcp://127.0.0.1:2376").stderr_has("certificate");
    octoctl("missing", "start").exits(1).stderr_has("missing");
    octoctl("trusted", "start").ok();
    octoctl("trusted", "exec -T app tr a-z A-Z").ok().stdout_has("HELLO");
    assert_eq!(engine.containers(&sandbox), ["app-1"]);
    // BuildKit's session has a connection of its own.
    sandbox.edit("octo.yaml", "app: {", "app: {build: app, pull_policy: never, ");
    sandbox.edit("octo.yaml", &format!("image: '{}', ", lab::busybox()), "");
    sandbox.write("app/Dockerfile", "FROM @BUSYBOX@\nCOPY Dockerfile /built\n");
    octoctl("trusted", "start").ok();
    octoctl("trusted", "exec -T app cat /built").ok().stdout_has("COPY");
}

#[test]
fn a_front_comes_back_with_its_engine_and_needs_no_command() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    let engine = Engine::of(&mut sandbox, "");
    sandbox.stack(
        r#"
        services:
          web:
            image: "@BUSYBOX@"
            command: [sh, -c, "mkdir -p /www; echo served >/www/index.html; exec httpd -f -p 80 -h /www"]
            init: true
            restart: unless-stopped
            ports: ["8080:80"]
            deploy: {update_config: {order: start-first}}
        "#,
    );
    sandbox.run("start").ok();
    assert!(engine.stop());
    engine.start();
    let network = sandbox.expand("@PROJECT@_default");
    for (network, url) in [("host", "http://127.0.0.1:8080"), (&network, "http://web")] {
        let get = ["run", "--rm", "--network", network, &lab::busybox(), "timeout", "20", "wget", "-qO-", url];
        eventually_eq(url, "served\n", || engine.docker(&get).stdout);
    }
    sandbox.run("plan --exit-code").ok();
    sandbox.run("down").ok();
    eventually_eq("nothing is left", [""; 0], || engine.containers(&sandbox));
}
