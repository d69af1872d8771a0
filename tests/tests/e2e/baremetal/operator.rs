//! The library by itself, as an embedder uses it.

use std::sync::Arc;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_core::operator::{Command, Io, Operator, OperatorFactory, Role, State};
use octo_core::testing::conformance::Suite;
use octo_op_baremetal::Background;
use octo_tests::{Backend, Sandbox, eventually, eventually_eq, is_alive};

use super::{factory, launcher, unit};

async fn open(sandbox: &Sandbox) -> Arc<dyn Operator> {
    factory().open(&sandbox.context()).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_builtin_supervisor_conforms_and_leaves_no_process() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    Suite::new(factory(), sandbox.context()).run().await.unwrap();
    eventually_eq("the supervisor exits", vec![], || sandbox.processes());
}

#[tokio::test]
async fn looking_at_nothing_writes_nothing() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let operator = open(&sandbox).await;
    assert_eq!(operator.observe().await.unwrap(), []);
    drop(operator.watch().await.unwrap());
    operator.remove(&unit(&sandbox, "absent", &[]).identity).await.unwrap();
    Background::new(launcher(), sandbox.state_dir()).stop().await.unwrap();
    assert!(!sandbox.state_dir().exists());
}

#[tokio::test]
async fn a_record_of_a_newer_release_is_an_error_and_no_hang() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let record = sandbox.state_dir().join("keeper/units/later/record");
    octo_core::files::replace(&record, br#"{"format": 99}"#, false).unwrap();
    let error = open(&sandbox).await.apply(&unit(&sandbox, "app", &["true"])).await.unwrap_err();
    assert!(error.message().contains("a newer OctoCompose"), "{error}");
}

#[tokio::test]
async fn a_program_that_cant_be_executed_is_an_error_and_is_not_retried() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let operator = open(&sandbox).await;
    let mut missing = unit(&sandbox, "missing", &["no-such-program"]);
    missing.service.restart = Some(octo_core::model::Restart::Always);
    let error = operator.apply(&missing).await.unwrap_err();
    assert!(error.message().starts_with("can't run no-such-program: No such file"), "{error}");
    let instance = operator.observe().await.unwrap().remove(0).instances.remove(0);
    assert_eq!((instance.state, instance.exit_code), (State::Failed, Some(127)));

    sandbox.script("unix", "");
    octo_tests::run(sandbox.program("sh").args(["-c", r"sed 's/$/\r/' unix >windows; chmod +x windows"])).ok();
    let error = operator.apply(&unit(&sandbox, "windows", &["./windows"])).await.unwrap_err();
    assert!(error.message().contains(r#"no "/bin/sh\r""#), "{error}");
    assert_eq!(error.hint(), Some("save it with Unix line ends"));

    let mut lost = unit(&sandbox, "lost", &["true"]);
    lost.service.working_dir = Some("nowhere".into());
    let error = operator.run(&lost, Io::captured().0).await.unwrap_err();
    assert!(error.message().starts_with("can't enter") && error.message().contains("nowhere"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn commands_get_a_terminal_and_end_with_their_caller() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let operator = open(&sandbox).await;
    operator.apply(&unit(&sandbox, "host", &["sleep", "300"])).await.unwrap();
    let host = operator.observe().await.unwrap().remove(0);
    let instance = host.refer_to(&host.instances[0]);

    let (io, stdout, _) = Io::captured();
    let mut io = io.with_stdin(&b"typed\n"[..]);
    io.terminal = Some(tokio::sync::watch::channel((91, 17)).1);
    let command = Command::new(["sh", "-c", "read line; echo \"got $line $(stty size </dev/tty)\""]);
    assert_eq!(operator.exec(&instance, &command, io).await.unwrap(), 0);
    assert!(stdout.text().ends_with("got typed 17 91\r\n"), "{:?}", stdout.text());

    let mut once = unit(&sandbox, "once", &["sh", "-c", "sleep 302 & wait"]);
    once.identity.role = Role::Run;
    let both = tokio::spawn({
        let (operator, probe) = (operator.clone(), Command::new(["sh", "-c", "sleep 301 & wait"]));
        async move {
            tokio::join!(operator.exec(&instance, &probe, Io::captured().0), operator.run(&once, Io::captured().0))
        }
    });
    let sleepers = || sandbox.processes().iter().filter(|(_, line)| line.starts_with("sleep 30")).count();
    eventually_eq("both commands run", 3, sleepers);
    both.abort();
    eventually_eq("only the service is left", 1, sleepers);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_volatile_unit_leaves_its_secrets_off_the_disk() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let operator = open(&sandbox).await;
    let mut asks = unit(&sandbox, "asks", &["sh", "-c", "echo \"$ANSWER $(cat \"$FILE\")\" >seen; exec sleep 300"]);
    let mut file = octo_core::operator::UnitFile::default();
    (file.path, file.content, file.mode) = (sandbox.state_dir().join("files/asks/key"), b"sesame".into(), 0o400);
    asks.service.environment.insert("ANSWER".into(), Some("sesame".into()));
    asks.service.environment.insert("FILE".into(), Some(file.path.display().to_string()));
    (asks.volatile, asks.files) = (true, vec![file]);
    operator.apply(&asks).await.unwrap();
    eventually_eq("the unit has both", "sesame sesame\n", || sandbox.read("seen"));
    octo_tests::run(sandbox.program("grep").args(["-r", "sesame"]).arg(sandbox.state_dir())).exits(1);

    let links = ["files/asks", "keeper/units/asks/program"];
    let in_memory = links.map(|link| std::fs::read_link(sandbox.state_dir().join(link)).unwrap());
    operator.remove(&asks.identity).await.unwrap();
    assert!(!in_memory.iter().any(|path| path.exists()), "{in_memory:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_background_program_comes_back_after_a_kill_but_not_after_success() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let background = Background::new(launcher(), sandbox.state_dir());
    let script = sandbox.expand("cd @DIR@; trap 'exit 0' USR1; echo $$ >>pids; sleep 300 & wait");
    let (argv, env) = (["sh".into(), "-c".into(), script], sandbox.context().environment);
    let pids = || sandbox.read("pids").lines().map(|pid| Pid::from_raw(pid.parse().unwrap())).collect::<Vec<_>>();
    for _ in 0..2 {
        background.ensure(&argv, &env).await.unwrap();
    }
    eventually_eq("it starts", 1, || pids().len());
    assert_eq!(open(&sandbox).await.observe().await.unwrap(), []);

    kill(pids()[0], Signal::SIGKILL).unwrap();
    eventually_eq("it comes back", 2, || pids().len());
    background.stop().await.unwrap();
    assert!(!is_alive(pids()[1].as_raw().cast_unsigned()));

    background.ensure(&argv, &env).await.unwrap();
    drop(background);
    eventually_eq("it starts again", 3, || pids().len());
    kill(pids()[2], Signal::SIGUSR1).unwrap();
    eventually("it and the supervisor exit", || sandbox.processes().is_empty());
    assert!(!sandbox.state_dir().join("keeper/units/_background/program").is_symlink(), "its variables are forgotten");
    Background::new(launcher(), sandbox.state_dir()).stop().await.unwrap();
    assert_eq!(pids().len(), 3);
}
