//! What an operator must do if it declares or implements it.

use std::time::Duration;

use futures::StreamExt;
use nix::sys::signal::Signal;

use super::super::bench::{Bench, IDLE, set, states};
use super::logs::{COUNTER, await_more};
use super::{Checked, if_supported};
use crate::files::Scratch;
use crate::model::{FileReference, Healthcheck, Restart, Span};
use crate::operator::{Command, Health, Io, LogOptions, Role, State, Unit, UnitFile};
use crate::{ErrorKind, files};

pub async fn workloads(bench: &Bench<'_>) -> Checked {
    let mut spec = bench.unit("rolls", Role::Service, IDLE).await?;
    let first = bench.start(&spec).await?;
    spec.replicas = 2;
    bench.start(&spec).await?;
    let scaled = bench.find(&spec).await?;
    let ids = Vec::from_iter(scaled.instances.iter().map(|instance| &instance.id));
    bench.require(ids.contains(&&first.id), "the instances after scaling to two", &format!("{} too", first.id), ids);
    bench.expect("`desired` after scaling to two", Some(2), scaled.desired);

    let next = bench.unit("rolls", Role::Service, &format!("echo next; {IDLE}")).await?;
    let replaced = bench.start(&next).await?;
    bench.expect("the identity after an update", &next.identity, &replaced.unit);
    Ok(bench.await_line(&replaced, "next").await?)
}

pub async fn images(bench: &Bench<'_>) -> Checked {
    let outside = Scratch(bench.project.context.dir.join("of-the-host"));
    files::replace(&outside.0, b"", false)?;
    let mut job = bench.unit("job", Role::Job, "test -e \"$OUTSIDE\" || echo contained").await?;
    set(&mut job, "OUTSIDE", outside.0.display());
    bench.expect("what a unit says that looks for a file of the host", ["contained"], bench.output(&job).await?);
    Ok(())
}

pub async fn restarts(bench: &Bench<'_>) -> Checked {
    let script = format!("test ! -e \"$DATA/crashed\" && touch \"$DATA/crashed\" && exit 3; {IDLE}");
    let mut spec = bench.unit_with_data("crashes", Role::Service, &script).await?;
    spec.service.restart = Some(Restart::Always);
    bench.project.apply(&spec).await?;
    let is_back = |unit: &Unit| unit.instances.iter().any(|one| one.state == State::Running && one.restarts == 1);
    bench.await_unit(&spec, "runs again, with one restart counted", is_back).await?;
    bench.await_up(bench.project, &spec).await?;
    Ok(())
}

pub async fn health(bench: &Bench<'_>) -> Checked {
    let cases = [
        ("sick", "false", "shows that its check fails", &[Health::Starting, Health::Unhealthy][..]),
        ("well", "true", "is healthy", &[Health::Healthy]),
    ];
    for (name, test, what, wanted) in cases {
        let mut spec = bench.unit(name, Role::Service, IDLE).await?;
        let test = vec!["CMD".into(), test.into()];
        let interval = Some(Span(Duration::from_secs(1)));
        spec.service.healthcheck = Some(Healthcheck { test, interval, ..Healthcheck::default() });
        bench.project.apply(&spec).await?;
        // Stopping a shell before it has set its trap would take the whole grace period.
        let runs = |unit: &Unit| unit.instances.iter().any(|one| one.state == State::Running);
        let unit = bench.await_unit(&spec, "runs", runs).await?;
        bench.await_line(&unit.refer_to(&unit.instances[0]), "up").await?;
        bench.await_unit(&spec, what, |unit| unit.instances.iter().any(|one| wanted.contains(&one.health))).await?;
    }
    Ok(())
}

pub async fn exec(bench: &Bench<'_>) -> Checked {
    let mut spec = bench.unit("idle", Role::Service, IDLE).await?;
    set(&mut spec, "OWN", "own");
    let instance = bench.start(&spec).await?;

    let mut command = Command::new(["sh", "-c", "echo \"$OWN $ADDED\"; echo err >&2; exit 4"]);
    command.env.insert("ADDED".into(), "a $b".into());
    let (io, stdout, stderr) = Io::captured();
    bench.expect("the status", 4, bench.project.call("exec", bench.operator().exec(&instance, &command, io)).await?);
    bench.expect("stdout", "own a $b\n", stdout.text());
    bench.expect("stderr", "err\n", stderr.text());

    let (io, stdout, _) = Io::captured();
    let cat = Command::new(["cat"]);
    let call = bench.operator().exec(&instance, &cat, io.with_stdin(&b"input\n"[..]));
    bench.expect("the status of `cat`", 0, bench.project.call("exec", call).await?);
    bench.expect("what `cat` made of its input", "input\n", stdout.text());

    let command = Command { timeout: Some(Span(Duration::from_millis(300))), ..Command::new(["sleep", "3000"]) };
    let call = async { Ok(bench.operator().exec(&instance, &command, Io::captured().0).await) };
    let late = bench.project.call("exec", call).await?;
    bench.require(late.is_err(), "a command that passes its timeout", "an error", late);
    Ok(())
}

pub async fn watch(bench: &Bench<'_>) -> Checked {
    let job = bench.unit("job", Role::Job, "sleep 0.5").await?;
    let mut wakeups = bench.project.call("watch", bench.operator().watch()).await?;
    bench.project.apply(&job).await?;
    while tokio::time::timeout(bench.suite.patience, wakeups.next()).await == Ok(Some(())) {
        if bench.find(&job).await?.has_ended() {
            return Ok(());
        }
    }
    bench.fault("the end of a job: expected a wake-up, saw none".into());
    Ok(())
}

pub async fn create(bench: &Bench<'_>) -> Checked {
    let spec = bench.unit("idle", Role::Service, IDLE).await?;
    bench.project.begin(&spec).await?;
    bench.project.call("create", bench.operator().create(&spec)).await?;
    let unit = bench.find(&spec).await?;
    let is_pending = matches!(&unit.instances[..], [only] if only.state == State::Pending);
    bench.require(is_pending && !bench.sees_processes_of(&spec), "a created unit", "it to be pending", states(&unit));
    bench.start(&spec).await?;
    Ok(())
}

pub async fn signal(bench: &Bench<'_>) -> Checked {
    let script = "trap 'echo signalled' USR2; trap 'exit 0' TERM; echo up; sleep 3000 & wait; wait";
    let instance = bench.start(&bench.unit("idle", Role::Service, script).await?).await?;
    if_supported(bench.project.call("signal", bench.operator().signal(&instance, Signal::SIGUSR2 as i32)).await)?;
    Ok(bench.await_line(&instance, "signalled").await?)
}

pub async fn pause(bench: &Bench<'_>) -> Checked {
    let spec = bench.unit("counts", Role::Service, COUNTER).await?;
    let instance = bench.start(&spec).await?;
    let set_paused = |is_paused| bench.project.call("set_paused", bench.operator().set_paused(&instance, is_paused));
    if_supported(set_paused(true).await)?;
    let paused = Vec::from_iter(bench.find(&spec).await?.instances.iter().map(|one| one.paused));
    bench.expect("`paused` of its instances", [true], paused);
    let counts = || async {
        let before = bench.lines(&instance, &LogOptions::default()).await?.len();
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok((before, bench.lines(&instance, &LogOptions::default()).await?.len()))
    };
    let frozen =
        bench.until("the paused unit logs nothing for a second", counts, |(before, after)| before == after).await;
    set_paused(false).await?;
    await_more(bench, &instance, frozen?.1).await?;
    Ok(())
}

pub async fn usage(bench: &Bench<'_>) -> Checked {
    let instance = bench.start(&bench.unit("idle", Role::Service, IDLE).await?).await?;
    let memory = || async {
        match bench.project.call("usage", bench.operator().usage(&instance)).await {
            // A backend may measure only now and then.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
            usage => usage.map(|usage| usage.memory),
        }
    };
    if_supported(bench.until("the unit has memory", memory, |bytes| *bytes > 0).await).map(drop)
}

pub async fn sidecars(bench: &Bench<'_>) -> Checked {
    let mut owner = bench.unit("owner", Role::Service, IDLE).await?;
    let mut sidecar = bench.unit("beside", Role::Service, &format!("echo beside; {IDLE}")).await?;
    bench.forget(&sidecar);
    sidecar.service.network_mode = Some(format!("service:{}", owner.identity.service));
    sidecar.service.networks.clear();
    sidecar.networks.clear();
    owner.sidecars.push(sidecar.clone());
    bench.start(&owner).await?;
    let instance = bench.await_up(bench.project, &sidecar).await?;
    bench.expect("the sidecar's identity", &sidecar.identity, &instance.unit);
    Ok(bench.await_line(&instance, "beside").await?)
}

pub async fn external_secrets(bench: &Bench<'_>) -> Checked {
    const NAME: &str = "kept-at-the-backend";
    let mut spec = bench.unit("idle", Role::Service, IDLE).await?;
    spec.service.secrets.push(FileReference { source: "key".into(), ..FileReference::default() });
    spec.external_secrets.insert("key".into(), NAME.into());
    let external = Some(NAME.into());
    spec.files.push(UnitFile {
        path: "/run/secrets/key".into(),
        mode: 0o444,
        secret: true,
        external,
        ..UnitFile::default()
    });
    let rendered = serde_json::Value::from(bench.operator().render(&[spec])?).to_string();
    bench.require(rendered.contains(NAME), "what is rendered", &format!("it to name {NAME}"), rendered);
    Ok(())
}

pub async fn schedules(bench: &Bench<'_>) -> Checked {
    let mut spec = bench.unit("yearly", Role::Schedule, "true").await?;
    spec.schedule = Some("0 3 29 2 *".into());
    for _ in 0..2 {
        bench.project.apply(&spec).await?;
        bench.expect("the schedule's identity", &spec.identity, &bench.find(&spec).await?.identity);
    }
    Ok(())
}
