//! `supervisor: systemd` and autostart, under a real user manager.

use std::process::Command;

use futures::{FutureExt, StreamExt};
use octo_core::operator::{Context, OperatorFactory, Role, State};
use octo_core::testing::conformance::Suite;
use octo_tests::{Backend, Outcome, Sandbox, repository, run};

use super::{factory, unit};

/// A sandbox beside the lab's manager. Outside the lab, the calling test is run again inside, and this is `None`.
fn beside_systemd() -> Option<Sandbox> {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let (config, runtime) = (variable("XDG_CONFIG_HOME"), variable("XDG_RUNTIME_DIR"));
    if runtime != format!("{config}/run") {
        let mut again = Command::new(repository().join("tests/lab/with-systemd"));
        again.arg(std::env::current_exe().unwrap()).args(["--exact", std::thread::current().name().unwrap()]);
        run(&mut again).ok().stdout_has("1 passed");
        return None;
    }
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.set_env("XDG_CONFIG_HOME", config);
    sandbox.set_env("XDG_RUNTIME_DIR", runtime);
    Some(sandbox)
}

fn context(sandbox: &Sandbox) -> Context {
    let mut context = sandbox.context();
    context.keys.insert("supervisor".into(), "systemd".into());
    context
}

fn systemctl(sandbox: &Sandbox, args: &[&str]) -> Outcome {
    run(sandbox.program("systemctl").arg("--user").args(args))
}

#[tokio::test]
async fn units_conform() {
    let Some(sandbox) = beside_systemd() else { return };
    Suite::new(factory(), context(&sandbox)).dropping_empty_lines().run().await.unwrap();
    assert_eq!(
        systemctl(&sandbox, &["list-unit-files", "--no-legend", &format!("*{}*", sandbox.project())]).stdout,
        ""
    );
}

#[tokio::test]
async fn a_failed_exec_is_an_error_and_looking_wakes_no_watcher() {
    let Some(sandbox) = beside_systemd() else { return };
    let operator = factory().open(&context(&sandbox)).await.unwrap();
    let mut lost = unit(&sandbox, "lost", &["true"]);
    lost.service.working_dir = Some("nowhere".into());
    lost.service.restart = Some(octo_core::model::Restart::Always);
    assert_eq!(operator.apply(&lost).await.unwrap_err().message(), "systemd can't enter its working folder");
    assert_eq!(operator.observe().await.unwrap()[0].instances[0].state, State::Failed);
    operator.remove(&lost.identity).await.unwrap();

    let mut job = unit(&sandbox, "job", &["true"]);
    job.identity.role = Role::Job;
    operator.apply(&job).await.unwrap();
    while !operator.observe().await.unwrap()[0].has_ended() {}
    operator.observe().await.unwrap();
    let mut wakeups = operator.watch().await.unwrap();
    for _ in 0..3 {
        assert_eq!(operator.observe().await.unwrap()[0].instances[0].state, State::Completed);
    }
    assert_eq!(wakeups.next().now_or_never(), None);
    operator.remove(&job.identity).await.unwrap();
    assert_eq!(tokio::time::timeout(octo_tests::PATIENCE, wakeups.next()).await, Ok(Some(())));
}
