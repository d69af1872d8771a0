//! `develop.watch` for containers. What they hold is asked of the engine or the cluster.

use std::fs;
use std::os::unix::fs::symlink;

use octo_tests::{Backend, Outcome, Sandbox, eventually_eq, run};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::{await_count, dev};

const DOCKERFILE: &str = "FROM @BUSYBOX@\nCOPY version /\nCOPY src /app\n";
/// Lists the files and links of the current folder, with what they hold.
const LIST: &str = r#"{ find . -type f -exec md5sum {} +; find . ! -type f; } | grep -v '/own' | LC_ALL=C sort"#;

fn inside(sandbox: &Sandbox, script: &str) -> Outcome {
    match sandbox.backend() {
        Backend::Kubernetes => sandbox.kubectl(&["exec", "deployment/web", "--", "sh", "-c", script]),
        _ => {
            let name = format!("name={}-web", sandbox.project());
            let running = sandbox.docker(&["ps", "-q", "--filter", &name]).ok().lines();
            sandbox.docker(&["exec", running.first().map_or("none", String::as_str), "sh", "-c", script])
        }
    }
}

#[track_caller]
fn await_inside(sandbox: &Sandbox, script: &str, expected: &str) {
    eventually_eq(script, expected, || inside(sandbox, script).stdout);
}

#[track_caller]
fn await_equal_trees(sandbox: &Sandbox) {
    let here = run(sandbox.program("sh").args(["-c", LIST]).current_dir(sandbox.path("src"))).ok().stdout;
    await_inside(sandbox, &format!("cd /app && {LIST}"), &here);
}

fn every_action(sandbox: &Sandbox) {
    sandbox.write("Dockerfile", DOCKERFILE);
    for (file, text) in [("version", "1"), ("src/a", "1"), ("src/gone", ""), ("conf/c", "1"), ("hooked/h", "1")] {
        sandbox.write(file, text);
    }
    sandbox.stack(
        r#"
        secrets: {key: {file: src/key}}
        services:
          web:
            build: .
            init: true
            command: [sh, -c, 'cat /conf/c > /seen; echo own > /app/own; exec sleep 1000']
            develop:
              watch:
                - {action: sync, path: src, target: /app, ignore: [cache/]}
                - {action: sync+restart, path: conf, target: /conf}
                - {action: sync+exec, path: hooked, target: /hooked, exec: {command: [cp, /hooked/h, /ran]}}
                - {action: rebuild, path: version}
        "#,
    );
    sandbox.write(".dockerignore", "src/key\n");
    sandbox.write("src/key", "secret");
    let running = dev(sandbox);
    await_inside(sandbox, "cat /seen /ran", "11");

    for file in ["src/cache/x", "src/.a.swp", "src/a~", "src/it's $(a) \"b\""] {
        sandbox.write(file, "x");
    }
    sandbox.write("src/a", "2");
    fs::remove_file(sandbox.path("src/gone")).unwrap();
    await_inside(sandbox, "cd /app; cat a; ls -A", "2a\nit's $(a) \"b\"\nown\n");
    sandbox.write("hooked/h", "2");
    await_inside(sandbox, "cat /ran", "2");
    sandbox.write("conf/c", "2");
    await_inside(sandbox, "cat /seen /app/a", "22");

    sandbox.write("Dockerfile", &format!("{DOCKERFILE}COPY missing /\n"));
    sandbox.write("version", "2");
    running.await_output("error: ");
    sandbox.write("src/a", "3");
    await_inside(sandbox, "cat /version /app/a", "13");
    sandbox.write("Dockerfile", DOCKERFILE);
    await_inside(sandbox, "cat /version /app/a /seen", "232");

    running.interrupt().ok();
    assert_eq!(sandbox.status().service("web").state, "stopped");
}

#[test]
fn every_action_works_on_docker() {
    every_action(&Sandbox::new(Backend::Docker));
}

#[test]
fn every_action_works_on_docker_with_containerd_over_ssh() {
    every_action(&Sandbox::on_server());
}

#[test]
fn every_action_works_on_kubernetes() {
    every_action(&Sandbox::new(Backend::Kubernetes).also(Backend::Docker));
}

fn synced_stack() -> Sandbox {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write("src/first", "1");
    sandbox.write(
        "compose.yaml",
        r#"
        services:
          web:
            image: "@BUSYBOX@"
            command: [sh, -c, 'mkdir -p /app; echo own >> /app/own; echo serving; exec sleep 1000']
            stop_grace_period: 0s
            develop: {watch: [{action: sync, path: src, target: /app}]}
        "#,
    );
    sandbox
}

#[test]
fn after_a_thousand_edits_restarts_and_kills_docker_holds_the_sources() {
    let sandbox = synced_stack();
    let mut running = dev(&sandbox);
    let container = format!("{}-web-1", sandbox.project());
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[20; 32]);
    let source = sandbox.path("src");
    for step in 0..1000 {
        let mut place = || {
            let names = (0..random.random_range(1..=3)).map(|_| ["a", "b", "c d", "é"][random.random_range(0..4)]);
            names.fold(source.clone(), |path, name| path.join(name))
        };
        let (path, other) = (place(), place());
        // A step that the tree doesn't allow, such as a folder beneath a file, is no edit.
        let _ = fs::create_dir_all(path.parent().unwrap());
        let _ = match random.random_range(0..100) {
            0 => {
                running.kill();
                running = sandbox.spawn("dev");
                Ok(())
            }
            1 => {
                sandbox.docker(&["restart", "-t", "0", &container]).ok();
                Ok(())
            }
            2..5 => symlink(["a", "b"][step % 2], path),
            5..20 => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
            20..40 => fs::rename(other, path),
            _ => fs::write(path, step.to_string().repeat(random.random_range(0..2000))),
        };
        std::thread::sleep(std::time::Duration::from_millis(random.random_range(0..16)));
        if step % 250 == 249 {
            await_equal_trees(&sandbox);
        }
    }
    assert!(inside(&sandbox, "cat /app/own").ok().lines().len() > 1, "the container's own file has stayed");
}

#[test]
fn what_a_link_leads_to_stays_and_edits_made_while_docker_was_down_arrive() {
    let sandbox = synced_stack();
    sandbox.write("src/a/x", "kept");
    let running = dev(&sandbox);
    await_equal_trees(&sandbox);
    fs::rename(sandbox.path("src/a"), sandbox.path("src/b"))
        .and_then(|()| symlink("b", sandbox.path("src/a")))
        .unwrap();
    await_equal_trees(&sandbox);
    running.interrupt().ok();
    sandbox.write("src/later", "2");
    fs::remove_file(sandbox.path("src/first")).unwrap();
    let _running = dev(&sandbox);
    await_equal_trees(&sandbox);
}

#[test]
fn data_that_a_docker_container_has_written_is_neither_replaced_unasked_nor_deleted() {
    let sandbox = synced_stack();
    sandbox.edit("compose.yaml", "    develop:", "    volumes: [./data:/app]\n    secrets: [key]\n    develop:");
    sandbox.edit("compose.yaml", "services:", "secrets: {key: {environment: KEY}}\nservices:");
    sandbox.edit("compose.yaml", "/app}]", "/app}, {action: sync, path: ., target: /all}]");
    for (file, text) in [("data/first", "real"), ("src/live", "seed "), ("src/plain", ""), ("dev.env", "KEY=hidden")] {
        sandbox.write(file, text);
    }
    symlink("dev.env", sandbox.path(".env")).unwrap();
    fs::hard_link(sandbox.path("dev.env"), sandbox.path("linked")).unwrap();
    let running = dev(&sandbox);
    running.await_output("differ from yours");
    await_inside(&sandbox, "cat /app/first /app/live; ls -A /all", "realseed compose.yaml\nsrc\n");
    inside(&sandbox, "printf written >> /app/live").ok();
    ["src/live", "src/plain"].iter().for_each(|file| fs::remove_file(sandbox.path(file)).unwrap());
    sandbox.write("src/first", "edited ");
    await_inside(&sandbox, "cd /app; cat first live; ls", "edited seed writtenfirst\nlive\nown\n");
    sandbox.write("src/live", "seed ");
    run(sandbox.program("chmod").args(["+x", "src/live"])).ok();
    sandbox.write("src/plain", "back");
    await_inside(&sandbox, "cd /app; cat live plain", "seed writtenback");
}

#[test]
fn docker_compose_watch_leaves_containers_running_and_up_watch_stops_them() {
    let sandbox = synced_stack();
    sandbox.run("compose up -d --watch").exits(1).says("stays until it is interrupted");
    let watch = sandbox.spawn("compose watch");
    watch.await_output("Watch enabled");
    sandbox.write("src/first", "2");
    await_inside(&sandbox, "cat /app/first", "2");
    watch.interrupt().ok();
    inside(&sandbox, "true").ok();

    sandbox.write("src/first", "3");
    let up = sandbox.spawn("compose up --watch --force-recreate");
    await_count(&up, "| serving", 1);
    await_inside(&sandbox, "cat /app/first", "3");
    up.interrupt().exits(130);
    assert_eq!(sandbox.status().service("web").state, "stopped");
}
