//! Kinds of fault that users of other tools have reported.

use std::collections::BTreeMap;
use std::process::Command;

use octo_core::Timestamp;
use octo_tests::{Backend, Sandbox, eventually, eventually_eq, free_port, lab, on_every_backend, run};

use super::{IDLE, assert_settled, inside, sh, with_data};

on_every_backend!(
    a_failed_job_fails_the_start_at_once,
    a_completed_job_is_not_run_again,
    only_a_real_change_replaces_a_service,
    a_process_sees_exactly_what_the_file_says,
    restarts_while_a_service_waits_leave_one_instance,
    plan_writes_nothing,
    a_hanging_probe_is_killed,
    followed_logs_survive_a_restart,
    dependants_end_before_dependencies_are_signalled,
);

fn a_failed_job_fails_the_start_at_once(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    // `slow` never ends, so a start that waited for it would never return.
    sandbox.stack(&format!(
        r#"
        services:
          slow: {{image: "@BUSYBOX@", command: {idle}, stop_grace_period: 1s}}
          migrate: {{image: "@BUSYBOX@", command: {migrate}}}
          app:
            image: "@BUSYBOX@"
            command: {idle}
            depends_on:
              slow: {{condition: service_completed_successfully}}
              migrate: {{condition: service_completed_successfully}}
        "#,
        idle = sh(IDLE),
        migrate = sh("echo table $((40 + 2)) is locked; exit 1"),
    ));
    sandbox.run("start").exits(1).stderr_has("migrate").stderr_has("table 42 is locked");
    assert_eq!(sandbox.status().ids("app"), [""; 0]);
}

fn a_completed_job_is_not_run_again(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    sandbox.stack(&format!(
        r#"
        volumes: {{data: }}
        services:
          seed: {{{seed}}}
          app: {{{app}, depends_on: {{seed: {{condition: service_completed_successfully}}}}}}
        "#,
        seed = with_data("echo first >> $DATA/runs"),
        app = with_data(IDLE),
    ));
    let runs = || inside(&sandbox, "app", "cat $DATA/runs");
    sandbox.run("start").ok();
    sandbox.run("start").ok();
    assert_eq!(runs(), ["first"]);
    let status = sandbox.status();
    let seed = status.service("seed");
    assert_eq!((seed.state.as_str(), seed.instances[0].exit_code), ("completed", Some(0)));

    sandbox.edit("octo.yaml", "echo first", "echo changed");
    sandbox.run("start").ok();
    sandbox.run("restart seed").ok();
    assert_eq!(runs(), ["first", "changed", "changed"]);
}

fn only_a_real_change_replaces_a_service(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    sandbox.write("site.conf", "colour=blue\n");
    sandbox.write("old.env", "MODE=fast\n");
    sandbox.stack(&format!(
        r#"
        configs:
          site: {{file: site.conf}}
        services:
          reader: {{image: "@BUSYBOX@", command: {reader}, configs: [site]}}
          other: {{image: "@BUSYBOX@", command: {idle}, env_file: old.env, depends_on: [reader]}}
        "#,
        reader = sh(&format!("cat {{{{.service.configs.site}}}}; {IDLE}")),
        idle = sh(IDLE),
    ));
    sandbox.run("start").ok();
    let first = sandbox.status();

    sandbox.write("site.conf", "colour=green\n");
    sandbox.run("start").ok();
    sandbox.await_log("reader", "colour=green");
    let second = sandbox.status();
    assert_eq!(second.replaced_since(&first), ["reader"]);

    std::fs::rename(sandbox.path("old.env"), sandbox.path("new.env")).unwrap();
    sandbox.edit("octo.yaml", "old.env", "new.env");
    sandbox.run("plan --exit-code").ok();
    sandbox.run("start").ok();
    assert_eq!(sandbox.status().replaced_since(&second), [""; 0]);
}

fn a_process_sees_exactly_what_the_file_says(backend: Backend) {
    let mut sandbox = Sandbox::new(backend);
    sandbox.stack(&format!(
        r#"
        services:
          app:
            image: "@BUSYBOX@"
            command: {show}
            environment: {{OLD: here, PW: "x$$$$y", REF: "$$(PW)", URL: "a%20b", DIR: 'c:\'}}
        "#,
        show =
            sh(&format!(r#"printf '%s|' "${{OLD-unset}}" "${{LEAK-unset}}" "$PW" "$REF" "$URL" "$DIR"; echo; {IDLE}"#)),
    ));
    sandbox.run("start").ok();
    sandbox.await_log("app", r"here|unset|x$$y|$(PW)|a%20b|c:\|");

    sandbox.edit("octo.yaml", "OLD: here, ", "");
    sandbox.set_env("LEAK", "from the shell");
    sandbox.set_env("OLD", "from the shell");
    sandbox.run("start").ok();
    sandbox.await_log("app", r"unset|unset|x$$y|$(PW)|a%20b|c:\|");
}

fn restarts_while_a_service_waits_leave_one_instance(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    sandbox.stack(&format!(
        r#"
        volumes: {{data: }}
        services:
          db: {{{db}, healthcheck: {{test: "test -e $$DATA/open", interval: 1s, timeout: 30s, retries: 300}}}}
          api:
            image: "@IMAGE@"
            command: ["@FIXTURE@", "{port}", v1]
            depends_on: {{db: {{condition: service_healthy}}}}
        "#,
        db = with_data(IDLE),
        port = free_port(),
    ));
    let start = sandbox.spawn("start");
    sandbox.await_log("db", "up");
    let restarts = [sandbox.spawn("restart api"), sandbox.spawn("restart api")];
    assert_eq!(sandbox.status().ids("api"), [""; 0]);

    inside(&sandbox, "db", "touch $DATA/open");
    start.wait().ok();
    for restart in restarts {
        let ended = restart.wait();
        assert!(ended.code == 0 || ended.stderr.contains("another"), "it should wait its turn or say why not\n{ended}");
    }
    assert_settled(&sandbox, 2, 1);
}

/// All that a writing call would change, in the state folder and at the backend.
fn footprint(sandbox: &Sandbox) -> Vec<String> {
    let mut find = Command::new("find");
    let files = find.arg(sandbox.state_dir().parent().unwrap()).args(["-type", "f", "-printf", "%P %s %T@\n"]);
    let mut seen = run(files).ok().lines();
    match sandbox.backend() {
        Backend::BareMetal => seen.extend(sandbox.processes().iter().map(|process| format!("{process:?}"))),
        Backend::Docker => {
            let name = format!("name={}", sandbox.project());
            seen.extend(lab::docker(&["ps", "-a", "-f", &name, "--format", "{{.ID}} {{.State}}"]).ok().lines());
            seen.extend(["network", "volume"].map(|kind| lab::docker(&[kind, "ls", "-q", "-f", &name]).ok().stdout));
        }
        Backend::Kubernetes => {
            // The cluster itself rewrites the status of workloads, which leaves their generation alone.
            for (kinds, version) in
                [("secrets,services,leases", "resourceVersion"), ("deployments,pods,pvc", "generation")]
            {
                let columns = format!("custom-columns=A:metadata.name,B:metadata.uid,C:metadata.{version}");
                seen.extend(sandbox.kubectl(&["get", kinds, "--no-headers", "-o", &columns]).ok().lines());
            }
            seen.push(
                sandbox
                    .kubectl(&["get", "namespace", sandbox.project(), "--ignore-not-found", "-o", "name"])
                    .ok()
                    .stdout,
            );
        }
    }
    seen.sort();
    seen
}

fn plan_writes_nothing(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    sandbox.stack(
        r#"
        secrets:
          key: {generate: {length: 16}}
        volumes: {data: }
        services:
          app:
            image: "@BUSYBOX@"
            command: [sleep, "3000"]
            stop_grace_period: 1s
            environment: {KEY: "{{.secrets.key}}", DATA: "{{.service.volumes.data}}", MODE: first}
            volumes: ["data:/data"]
        "#,
    );
    let assert_only_reads = || {
        let before = footprint(&sandbox);
        sandbox.run("plan --exit-code").exits(3).stdout_has("app");
        sandbox.run("start --dry-run").ok();
        assert_eq!(footprint(&sandbox), before);
    };
    assert_only_reads();
    sandbox.run("start").ok();
    sandbox.edit("octo.yaml", "MODE: first", "MODE: second");
    assert_only_reads();
}

fn a_hanging_probe_is_killed(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    // The processes of every backend are among this host's, so the probe's are known by their argument.
    let seconds = format!("3000.{}", free_port());
    let probe = format!("test -e $$DATA/hang || exit 0; echo probe >> $$DATA/probes; exec sleep {seconds}");
    sandbox.stack(&format!(
        r#"
        volumes: {{data: }}
        services:
          app: {{{app}, healthcheck: {{test: "{probe}", interval: 1s, timeout: 1s, retries: 2, start_period: 2m}}}}
        "#,
        app = with_data(IDLE),
    ));
    sandbox.run("start").ok();
    inside(&sandbox, "app", "touch $DATA/probes $DATA/hang");
    eventually("four probes have hung", || inside(&sandbox, "app", "cat $DATA/probes").len() >= 4);
    eventually_eq("app is unhealthy", "unhealthy", || sandbox.status().service("app").health.clone());
    eventually("at most one probe is left", || {
        let lines =
            std::fs::read_dir("/proc").unwrap().flatten().flat_map(|entry| std::fs::read(entry.path().join("cmdline")));
        lines.filter(|line| *line == format!("sleep\0{seconds}\0").as_bytes()).count() <= 1
    });
}

/// The numbers that each run of a service has printed, by `SERVICE RUN`, in the order of the log.
fn counts(log: &str) -> BTreeMap<&str, Vec<&str>> {
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    for line in log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
        let (run, number) = line.rsplit_once(' ').unwrap_or_else(|| panic!("a strange line: {line:?}"));
        runs.entry(run).or_default().push(number);
    }
    runs
}

fn followed_logs_survive_a_restart(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let counter = |name: &str| {
        let count = format!("while [ -z \"$done\" ]; do n=$((n + 1)); echo {name} $run $n; sleep 0.1; done");
        sh(&format!(
            "exec 2>/dev/null; trap done=1 TERM; read run < /proc/sys/kernel/random/uuid; {count}; echo {name} $run end; sleep 1"
        ))
    };
    sandbox.stack(&format!(
        r#"
        services:
          one: {{image: "@BUSYBOX@", command: {}, stop_grace_period: 1m}}
          two: {{image: "@BUSYBOX@", command: {}, stop_grace_period: 1m}}
        "#,
        counter("one"),
        counter("two"),
    ));
    sandbox.run("start").ok();
    let follower = sandbox.spawn("logs --follow --no-prefix");
    let runs_past_five = || counts(&follower.stdout()).values().filter(|numbers| numbers.len() > 5).count();
    eventually_eq("both services are followed", 2, runs_past_five);
    sandbox.run("restart one").ok();
    eventually_eq("the new run is followed too", 3, runs_past_five);
    follower.await_output(" end\n");

    let followed = follower.kill().stdout;
    for (run, numbers) in counts(&followed) {
        let numbers = numbers.strip_suffix(&["end"]).unwrap_or(&numbers);
        let expected: Vec<_> = (1..=numbers.len()).map(|number| number.to_string()).collect();
        assert_eq!(numbers, expected, "the lines of {run}");
    }
    let history = sandbox.run("logs --timestamps --no-prefix").ok().stdout_has("one ").stdout_has("two ");
    let times = history.stdout.lines().map(|line| line.split(' ').next().unwrap().parse::<Timestamp>().unwrap());
    assert!(times.is_sorted(), "{history}");
}

fn dependants_end_before_dependencies_are_signalled(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let service = |name: &str, pause: &str| {
        let on_stop =
            format!("echo {name} signalled >> $DATA/order; sleep {pause}; echo {name} ends >> $DATA/order; exit");
        with_data(&format!("trap '{on_stop}' TERM; echo up; sleep 3000 & wait")) + ", stop_grace_period: 1m"
    };
    sandbox.stack(&format!(
        r#"
        volumes: {{data: }}
        services:
          db: {{{}}}
          api: {{{}, depends_on: [db]}}
          web: {{{}, depends_on: [api]}}
        "#,
        service("db", "0"),
        service("api", "0.5"),
        service("web", "1"),
    ));
    sandbox.run("start").ok();
    ["db", "api", "web"].iter().for_each(|name| sandbox.await_log(name, "up"));
    sandbox.run("stop").ok();
    assert!(sandbox.status().services.iter().all(|service| service.state == "stopped"));

    let order = sandbox.run_args(&["run", "-T", "db", "sh", "-c", "cat $DATA/order"]).ok().lines();
    assert_eq!(order, ["web signalled", "web ends", "api signalled", "api ends", "db signalled", "db ends"]);
}
