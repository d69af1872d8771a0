use std::collections::BTreeSet;
use std::net::TcpStream;
use std::process::Command;
use std::sync::Barrier;

use futures::executor::block_on;
use octo_core::Source;
use octo_core::engine::ApplyOptions;
use octo_tests::{
    Backend, Sandbox, eventually, eventually_eq, is_rerun, lab, on_every_backend, repository, rerun_in, run, spawn,
};

use super::{fixture, runtime, scope, source};

on_every_backend!(a_scoped_stack_ends_with_an_owner_that_is_killed);

/// All that the backend and this host have of the sandbox's projects.
fn remains(sandbox: &Sandbox) -> Vec<String> {
    let mut found = Vec::from_iter(sandbox.processes().into_iter().map(|(_, command)| command));
    let folders = sandbox.state_dir().join("projects").read_dir().into_iter().flatten().flatten();
    found.extend(folders.map(|folder| folder.path().display().to_string()));
    let named = format!("name={}", sandbox.project());
    match sandbox.backend() {
        Backend::BareMetal => {}
        Backend::Docker => {
            found.extend(sandbox.containers());
            found.extend(
                ["volume", "network"].iter().flat_map(|kind| sandbox.docker(&[kind, "ls", "-qf", &named]).lines()),
            );
        }
        Backend::Kubernetes => {
            let listed = run(lab::kubectl_command().args(["get", "namespaces", "--no-headers"])).ok().lines();
            found.extend(listed.into_iter().filter(|it| it.contains(sandbox.project()) && it.contains("Active")));
        }
    }
    found
}

#[test]
fn debian_sixteen_fixtures_run_side_by_side_and_leave_nothing() {
    if !is_rerun() {
        let sandbox = Sandbox::new(Backend::BareMetal);
        run(rerun_in(&mut sandbox.program("env"))).ok().stdout_has("1 passed");
        eventually_eq("nothing is left", [""; 0], || remains(&sandbox));
        let read = |path| std::fs::read_to_string(repository().join(path)).unwrap();
        assert!(read("docs/embedding.md").contains(&read("examples/embedding/tests/fixture/mod.rs")));
        return;
    }
    let all_run = Barrier::new(16);
    let test = || {
        let started = runtime().block_on(fixture::redis());
        all_run.wait();
        let (stack, url) = started.unwrap();
        let ask = |words: &[&str]| run(Command::new("redis-cli").args(["-u", &url]).args(words)).ok().stdout;
        assert_eq!(ask(&["incr", "visits"]), "1\n");
        assert!(ask(&["config", "get", "dir"]).contains("scoped-"));
        let (login, address) = url.split_once('@').unwrap();
        run(Command::new("redis-cli").args(["-u", &format!("redis://{address}"), "ping"])).says("NOAUTH");
        drop(stack);
        assert!(TcpStream::connect(address).is_err(), "the drop must wait for the end");
        login.to_owned()
    };
    let logins: BTreeSet<_> = std::thread::scope(|threads| {
        Vec::from_iter((0..16).map(|_| threads.spawn(test))).into_iter().map(|it| it.join().unwrap()).collect()
    });
    assert_eq!(logins.len(), 16);
}

const WITH_DATA: &str = r#"
    volumes: {data: }
    services:
      app:
        image: "@BUSYBOX@"
        command: [sh, -c, 'trap exit TERM; touch "$$0/file"; while sleep 0.1; do :; done', "{{.service.volumes.data}}"]
        volumes: [data:/data]
"#;

fn a_scoped_stack_ends_with_an_owner_that_is_killed(backend: Backend) {
    if is_rerun() {
        let _stack = block_on(scope().start(&Source::in_dir("."))).unwrap();
        println!("it runs");
        return std::thread::sleep(octo_tests::PATIENCE);
    }
    let sandbox = Sandbox::new(backend);
    let settings = format!("octoctl: {{operator: {}}}\n", backend.operator());
    sandbox.stack(&(settings + &sandbox.expand(WITH_DATA)));
    let owner = spawn(rerun_in(&mut sandbox.program("env")));
    owner.await_output("it runs");
    assert!(remains(&sandbox).len() > 3, "{:?}", remains(&sandbox));
    owner.kill();
    eventually_eq("nothing is left", [""; 0], || remains(&sandbox));
}

#[test]
fn a_scope_removes_what_fails_or_is_aborted_and_spares_the_stack_itself() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let scope = scope().with_environment(sandbox.context().environment);
    let lasting = block_on(scope.engine().unwrap().load(&source(&sandbox, WITH_DATA))).unwrap();
    block_on(lasting.apply(&ApplyOptions::default())).unwrap();
    let before = || BTreeSet::from_iter(remains(&sandbox).into_iter().filter(|it| !it.starts_with("sleep 0.1")));
    let lasting_only = before();

    block_on(block_on(scope.start(&source(&sandbox, WITH_DATA))).unwrap().remove()).unwrap();
    let failing = source(&sandbox, "services: {ok: {command: [sleep, '1000']}, bad: {command: [sh, -c, 'exit 3']}}");
    let error = block_on(scope.start(&failing)).unwrap_err();
    assert!(error.message().contains("bad") && !format!("{error:?}").contains("octoctl"), "{error:?}");

    let never_ready = "services: {app: {command: [sh, -c, 'touch began; exec sleep 1000'], healthcheck: {test: 'false', retries: 1000}}}";
    let never_ready = source(&sandbox, never_ready);
    let tasks = tokio::runtime::Runtime::new().unwrap();
    let task = tasks.spawn(async move { scope.start(&never_ready).await });
    eventually("it has begun", || sandbox.path("began").exists());
    task.abort();
    assert!(block_on(task).unwrap_err().is_cancelled());

    eventually_eq("only the stack itself is left", lasting_only, before);
    let volume = sandbox.state_dir().join("projects").join(sandbox.project()).join("baremetal/volumes/data/file");
    assert!(volume.exists());
}

#[test]
fn a_drop_does_not_wait_for_a_change_that_only_its_own_thread_can_end() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let scope = scope().with_environment(sandbox.context().environment);
    let never_ready = "services: {app: {command: [sh, -c, 'touch began; exec sleep 1000'], healthcheck: {test: 'false', retries: 1000}}}";
    runtime().block_on(async {
        let stack = scope.load(&source(&sandbox, never_ready)).await.unwrap();
        let project = octo_core::Project::clone(&stack);
        tokio::spawn(async move { project.apply(&ApplyOptions::default()).await });
        while !sandbox.path("began").exists() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    });
    eventually_eq("nothing is left", [""; 0], || remains(&sandbox));
}

#[test]
fn a_process_that_never_listens_fails_a_scopes_start() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let mute = source(&sandbox, "services: {mute: {command: [sleep, '300'], expose: [6379]}}");
    let error = block_on(scope().with_environment(sandbox.context().environment).start(&mute)).unwrap_err();
    assert!(error.message().contains("mute is not ready: it doesn't listen"), "{error}");
    eventually_eq("nothing is left", [""; 0], || remains(&sandbox));
}
