//! A volume with one writer never has two.

use std::collections::BTreeSet;
use std::path::Path;

use octo_tests::{Backend, Sandbox, beside_systemd, eventually, lab, on_every_backend, run};

use super::{assert_running, running, write};
use crate::everywhere::{inside, sh};

on_every_backend!(a_volume_passes_from_one_writer_to_the_next);

/// The keys of a service that signs `$DATA/log` many times a second, also while it takes a second to end.
fn writer() -> String {
    let script = "me=$(cat /proc/sys/kernel/random/uuid); sign() { echo $me >>$DATA/log; sleep 0.1; }; \
                  trap 'for _ in 1 2 3 4 5 6 7 8 9 0; do sign; done; exit' TERM; while :; do sign; done";
    format!("image: '@BUSYBOX@', command: {}", sh(script))
}

/// Asserts that `count` writers have signed the log, each after the last one had ended.
#[track_caller]
fn assert_took_turns(sandbox: &Sandbox, service: &str, count: usize) {
    let turns = inside(sandbox, service, "sleep 1.5; uniq $DATA/log");
    assert_eq!(turns.len(), count, "{turns:?}");
}

/// Asserts that no writer has signed the log again after another one had.
#[track_caller]
fn assert_never_wrote_at_once(sandbox: &Sandbox, service: &str) {
    let turns = inside(sandbox, service, "sleep 1.5; uniq $DATA/log");
    let writers: BTreeSet<&String> = turns.iter().collect();
    assert!(!turns.is_empty());
    assert_eq!(turns.len(), writers.len(), "{turns:?}");
}

fn a_volume_passes_from_one_writer_to_the_next(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let keys = "volumes: ['db:/data'], environment: {DATA: '{{.service.volumes.db}}'}, \
                deploy: {update_config: {order: start-first}}";
    let stack = |services: &str| format!("volumes: {{db: }}\nx-db: &db {{{}, {keys}}}\nservices: {services}", writer());
    let start = |services: &str| {
        write(&sandbox, "octo.yaml", &stack(services));
        sandbox.run("start").ok();
    };
    start("{first: *db}");
    sandbox.run("start --force").ok();
    sandbox.run("scale first=2").exits(2).stderr_has("ReadWriteMany");
    start("{first: *idle, second: *db}");
    start("{third: *db}");

    write(&sandbox, "other.yaml", &stack("{fourth: *db}"));
    sandbox.run("-c other.yaml start").exits(2).stderr_has("while third still does");
    sandbox.run("-c other.yaml start --remove-orphans").ok();
    assert_took_turns(&sandbox, "fourth", 5);

    sandbox.run("-c other.yaml stop").ok();
    sandbox.run("start").ok();
    for line in ["-c other.yaml start", "-c other.yaml restart"] {
        sandbox.run(line).exits(2).stderr_has("while third still does");
    }
    assert_took_turns(&sandbox, "third", 6);

    sandbox.run("stop").ok();
    sandbox.run("restart third fourth").exits(2).stderr_has("together with");
    sandbox.run("restart third").ok();
    assert_took_turns(&sandbox, "third", 7);
}

/// A stack in which `service` writes to the volume `db`.
fn holder(service: &str, keys: &str) -> String {
    let mount = "volumes: ['db:/data'], environment: {DATA: '{{.service.volumes.db}}'}";
    format!("volumes: {{db: }}\nservices: {{{service}: {{<<: *idle, {mount}, {keys}}}}}")
}

fn crash(sandbox: &Sandbox, service: &str) {
    run(sandbox.program("kill").arg(&running(sandbox)[service])).ok();
    eventually("it has ended", || sandbox.status().service(service).state != "running");
}

/// Does what autostart does after a reboot.
fn boot(sandbox: &Sandbox) {
    let listed = sandbox.run_bare("ls --json").ok().json();
    let own = listed.as_array().unwrap().iter().find(|row| row["project"] == sandbox.project()).unwrap();
    sandbox.run_bare(&format!("boot {}", own["state_dir"].as_str().unwrap())).ok();
}

#[test]
fn a_writer_that_has_lost_its_volume_does_not_come_back_at_boot() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    write(&sandbox, "octo.yaml", &holder("old", ""));
    write(&sandbox, "other.yaml", &holder("new", ""));
    sandbox.run("start").ok();
    crash(&sandbox, "old");
    sandbox.run("-c other.yaml start").ok().stderr_has("old doesn't run, and stays stopped");
    sandbox.run("restart old").exits(2).stderr_has("while new still does");
    crash(&sandbox, "new");
    boot(&sandbox);
    assert_running(&sandbox, &["new"]);

    crash(&sandbox, "new");
    sandbox.run("restart old").ok().stderr_has("new doesn't run, and stays stopped");
    crash(&sandbox, "old");
    boot(&sandbox);
    assert_running(&sandbox, &["old"]);
}

#[test]
fn services_of_one_file_share_their_volume_whichever_environment_started_them() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let keys = "<<: *idle, volumes: ['db:/data'], environment: {DATA: '{{.service.volumes.db}}'}";
    write(&sandbox, "octo.yaml", &format!("volumes: {{db: }}\nservices: {{app: {{{keys}}}, worker: {{{keys}}}}}"));
    sandbox.write(".env.prod", "");
    sandbox.write(".env.debug", "");
    sandbox.run("--env prod start").ok();
    sandbox.run("--env debug start app").ok();
    crash(&sandbox, "app");
    crash(&sandbox, "worker");
    boot(&sandbox);
    assert_running(&sandbox, &["app", "worker"]);
    for line in ["stop", "restart", "stop app", "--env debug start app"] {
        sandbox.run(line).ok();
    }
    assert_running(&sandbox, &["app", "worker"]);
}

#[test]
fn a_stopped_writer_that_docker_starts_at_boot_keeps_its_volume() {
    let sandbox = Sandbox::new(Backend::Docker);
    write(&sandbox, "octo.yaml", &holder("old", "restart: always"));
    write(&sandbox, "other.yaml", &holder("new", ""));
    sandbox.run("start").ok();
    sandbox.run("stop").ok();
    sandbox.run("-c other.yaml start").exits(2).stderr_has("`octoctl down old`");
    assert_running(&sandbox, &[]);
    sandbox.run("-c other.yaml down old").ok();
    sandbox.run("-c other.yaml start").ok();
    assert_running(&sandbox, &["new"]);
}

#[test]
fn an_anonymous_docker_volume_has_one_writer_under_start_first() {
    let sandbox = Sandbox::new(Backend::Docker);
    let keys = "volumes: [/data], environment: {DATA: /data}, deploy: {update_config: {order: start-first}}";
    sandbox.stack(&format!("services: {{db: {{{}, {keys}}}}}", writer()));
    sandbox.run("start").ok();
    sandbox.run("plan --force").ok().says("gap");
    sandbox.run("start --force").ok();
    assert_took_turns(&sandbox, "db", 2);
}

/// Writes a stack whose writer `db` has these further keys, and gives its image, which the registry lacks.
fn write_with_late_image(sandbox: &Sandbox, keys: &str) -> String {
    let image = format!("{}/{}:late", lab::registry(), sandbox.project());
    // Described, it isn't read, so it is the node that fails to pull it.
    let described = "octocompose: {kubernetes: {image_config: {shell: false}}}";
    let keys = format!("volumes: ['db:/data'], environment: {{DATA: /data}}, {described}, {keys}");
    sandbox
        .stack(&format!("volumes: {{db: }}\nservices: {{db: {{{}, {keys}}}}}", writer().replace("@BUSYBOX@", &image)));
    image
}

fn push_busybox_as(image: &str) {
    lab::docker(&["tag", &lab::busybox(), image]).ok();
    let pushed = lab::docker(&["push", image]);
    lab::docker(&["rmi", image]).ok();
    pushed.ok();
}

#[test]
fn a_retry_on_kubernetes_waits_for_the_pod_that_it_replaces() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    // While the hook runs, the pod writes and doesn't count as started.
    let image = write_with_late_image(&sandbox, "post_start: [{command: [sleep, '6']}]");
    sandbox.run("start").exits(1);

    push_busybox_as(&image);
    let started = || sandbox.kubectl(&["get", "events", "--field-selector=reason=Started", "-o", "name"]).ok().lines();
    eventually("the first pod has got its image", || !started().is_empty());
    sandbox.run("start").ok();
    assert_never_wrote_at_once(&sandbox, "db");
}

#[test]
fn a_retry_on_kubernetes_is_not_failed_by_the_pod_that_it_replaces() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    let image = write_with_late_image(&sandbox, "");
    sandbox.run("start").exits(1).stderr_has("can't start");

    // A pause prolongs the moment in which the cluster has seen the retry, and has yet to delete the old pod.
    // Under this manager's name it isn't drift, which `start` would undo.
    let rollout = |verb| sandbox.kubectl(&["rollout", verb, "deployment/db", "--field-manager=octocompose-test"]).ok();
    let deployment = || sandbox.kubectl(&["get", "deployment/db", "-o", "json"]).ok().json();
    rollout("pause");
    let template = deployment()["spec"]["template"].clone();
    let retry = sandbox.spawn("start");
    eventually("the cluster has seen the retry", || {
        let now = deployment();
        now["spec"]["template"] != template && now["status"]["observedGeneration"] == now["metadata"]["generation"]
    });
    push_busybox_as(&image);
    rollout("resume");
    retry.wait().ok();
    // The old pod may have got the image too, just before its end.
    assert_never_wrote_at_once(&sandbox, "db");
}

const DB: &str = "octoctl: {volume_path: data}\nvolumes: {db: }\nservices: {db: {<<: *stores, volumes: ['db:/data']}}";

#[test]
fn nothing_starts_beside_the_processes_of_a_lost_state_folder() {
    assert_lost_state_is_noticed(DB, "rm -r state");
}

/// A keeper that has outlived an upgrade may not tag what it starts.
#[test]
fn nothing_starts_beside_the_untagged_processes_of_a_lost_state_folder() {
    let untagged = "<<: *stores, entrypoint: [prlimit, --rttime=unlimited]";
    for loss in ["rm -r state", "mv state moved"] {
        assert_lost_state_is_noticed(&DB.replace("<<: *stores", untagged), loss);
    }
}

fn assert_lost_state_is_noticed(stack: &str, loss: &str) {
    let sandbox = Sandbox::new(Backend::BareMetal);
    write(&sandbox, "octo.yaml", stack);
    sandbox.run("start").ok();
    let table = inside(&sandbox, "db", "echo row >$DATA/table; echo $DATA/table").concat();
    let before = running(&sandbox);
    run(sandbox.program("sh").args(["-c", loss]).current_dir(sandbox.state_dir().parent().unwrap())).ok();

    sandbox.run("down --volumes").exits(1).stderr_has("still run");
    assert!(Path::new(&table).exists());
    let refusal = sandbox.run("start").exits(1).stderr_has("still run").stderr;
    assert_eq!(running(&sandbox), before);

    let remedy = refusal.split('`').find(|words| words.starts_with("kill ")).unwrap();
    // Its status says nothing: a process may follow its parent before `kill` comes to it.
    run(sandbox.program("sh").args(["-c", remedy]));
    eventually("the remedy has ended them all", || sandbox.processes().iter().all(|(_, line)| !line.contains("sleep")));
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "db", "cat $DATA/table"), ["row"]);
}

#[test]
fn systemd_and_the_built_in_supervisor_never_share_a_volume() {
    let Some(sandbox) = beside_systemd() else { return };
    write(&sandbox, "octo.yaml", DB);
    let under = |supervisor: &str, line: &str| sandbox.run(&format!("--set octoctl.supervisor={supervisor} {line}"));
    for (old, new) in [("builtin", "systemd"), ("systemd", "builtin")] {
        under(old, "start").ok();
        let before = running(&sandbox);
        for line in ["start", "down --volumes"] {
            under(new, line).exits(1).stderr_has(&format!("octoctl.supervisor={old} down"));
        }
        assert_eq!(running(&sandbox), before);
        assert!(sandbox.path(&format!("data/{}/db", sandbox.project())).exists());
        under(old, "down").ok();
    }
}

#[test]
fn neither_a_held_count_nor_half_a_hand_over_leaves_two_writers() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let writer = "{<<: *idle, volumes: ['db:/data'], environment: {DATA: '{{.service.volumes.db}}'}}";
    let give_to = |first: &str, second: &str| {
        write(&sandbox, "octo.yaml", &format!("volumes: {{db: }}\nservices: {{first: {first}, second: {second}}}"));
    };
    give_to(writer, "*idle");
    sandbox.run("start").ok();
    sandbox.run("scale second=2").ok();
    sandbox.run("stop first").ok();
    give_to("*idle", writer);
    sandbox.run("start").exits(2).stderr_has("2 replicas of second");
    sandbox.run("scale second=1").exits(2).stderr_has("while first still has it");
}
