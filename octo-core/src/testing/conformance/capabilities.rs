//! What an operator must do if it declares it.

use std::time::Duration;

use futures::StreamExt;

use super::bench::{Bench, IDLE};
use super::ensure;
use crate::model::{FileReference, Healthcheck, Port, Restart, Span};
use crate::operator::{Command, Health, Io, Role, State, Unit, UnitFile};
use crate::{Error, Result, files};

pub async fn workloads(bench: &Bench<'_>) -> Result<()> {
    let mut spec = bench.unit("rolls", Role::Service, IDLE).await?;
    let first = bench.start(&spec).await?;
    spec.replicas = 2;
    bench.start(&spec).await?;
    let scaled = bench.find(&spec).await?;
    let kept = scaled.instances.iter().any(|instance| instance.id == first.id);
    ensure!(kept && scaled.desired == Some(2), "scaling to two should keep {}, and gave {scaled:?}", first.id);

    let next = bench.unit("rolls", Role::Service, &format!("echo next; {IDLE}")).await?;
    let replaced = bench.start(&next).await?;
    ensure!(replaced.unit == next.identity, "{:?} was applied, and {:?} is observed", next.identity, replaced.unit);
    bench.await_line(&replaced, "next").await
}

pub async fn images(bench: &Bench<'_>) -> Result<()> {
    let outside = bench.context.state_dir.join("of-the-host");
    files::create_private_dir(&bench.context.state_dir)?;
    files::replace(&outside, b"", false)?;
    let mut job = bench.unit("contained", Role::Job, "test -e \"$OUTSIDE\" || echo contained").await?;
    job.service.environment.insert("OUTSIDE".into(), Some(outside.display().to_string()));
    let finished = bench.finish(&job).await;
    files::remove(&outside)?;
    ensure!(finished?.1 == ["contained"], "a unit that runs from an image sees the host's files");
    Ok(())
}

pub async fn restarts(bench: &Bench<'_>) -> Result<()> {
    let script = format!("test ! -e \"$DATA/crashed\" && touch \"$DATA/crashed\" && exit 3; {IDLE}");
    let mut spec = bench.unit_with_data("crashes", Role::Service, &script).await?;
    spec.service.restart = Some(Restart::Always);
    bench.apply(&spec).await?;
    let back = |unit: &Unit| unit.instances.iter().any(|one| one.state == State::Running && one.restarts == 1);
    bench.await_unit(&spec, "runs again, with one restart counted", back).await?;
    bench.await_line(&bench.running(&spec).await?, "up").await
}

pub async fn health(bench: &Bench<'_>) -> Result<()> {
    let mut specs = vec![];
    for (name, test) in [("sick", "false"), ("well", "true")] {
        let mut spec = bench.unit(name, Role::Service, IDLE).await?;
        let (test, interval) = (vec!["CMD".into(), test.into()], Some(Span(Duration::from_secs(1))));
        spec.service.healthcheck = Some(Healthcheck { test, interval, ..Healthcheck::default() });
        bench.apply(&spec).await?;
        // Stopping a shell before it has set its trap would take the whole grace period.
        let runs = |unit: &Unit| unit.instances.iter().any(|one| one.state == State::Running);
        let unit = bench.await_unit(&spec, "runs", runs).await?;
        bench.await_line(&unit.refer_to(&unit.instances[0]), "up").await?;
        specs.push(spec);
    }
    let is = |unit: &Unit, wanted: &[Health]| unit.instances.iter().any(|one| wanted.contains(&one.health));
    bench.await_unit(&specs[1], "is healthy", |unit| is(unit, &[Health::Healthy])).await?;
    let failing = |unit: &Unit| is(unit, &[Health::Starting, Health::Unhealthy]);
    bench.await_unit(&specs[0], "shows that its check fails", failing).await.map(drop)
}

pub async fn exec(bench: &Bench<'_>) -> Result<()> {
    let mut spec = bench.unit("host", Role::Service, IDLE).await?;
    spec.service.environment.insert("OWN".into(), Some("own".into()));
    let instance = bench.start(&spec).await?;

    let mut command = Command::new(["sh", "-c", "echo \"$OWN $ADDED\"; echo err >&2; exit 4"]);
    command.env.insert("ADDED".into(), "a $b".into());
    let (io, stdout, stderr) = Io::captured();
    let ran = (bench.operator.exec(&instance, &command, io).await?, stdout.text(), stderr.text());
    let expected = (4, "own a $b\n".to_owned(), "err\n".to_owned());
    ensure!(ran == expected, "`exec` should give {expected:?}, and gave {ran:?}");

    let (io, stdout, _) = Io::captured();
    let status = bench.operator.exec(&instance, &Command::new(["cat"]), io.with_stdin(&b"input\n"[..])).await?;
    ensure!(status == 0 && stdout.text() == "input\n", "`cat` gave {status} and {:?} for its input", stdout.text());

    let command = Command { timeout: Some(Span(Duration::from_millis(300))), ..Command::new(["sleep", "3000"]) };
    let late = bench.operator.exec(&instance, &command, Io::captured().0).await;
    ensure!(late.is_err(), "a command that passes its timeout should be an error, and gave {late:?}");
    Ok(())
}

pub async fn watch(bench: &Bench<'_>) -> Result<()> {
    let job = bench.unit("watched", Role::Job, "sleep 0.5").await?;
    let mut wakeups = bench.operator.watch().await?;
    bench.apply(&job).await?;
    loop {
        let woken = tokio::time::timeout(bench.suite.patience, wakeups.next()).await;
        ensure!(woken == Ok(Some(())), "no wake-up followed the end of a job");
        if bench.find(&job).await?.has_ended() {
            return Ok(());
        }
    }
}

pub async fn front(bench: &Bench<'_>) -> Result<()> {
    // The test holds the published port, as the front would.
    let held = std::net::TcpListener::bind("127.0.0.1:0").and_then(|held| Ok((held.local_addr()?.port(), held)));
    let (published, _held) = held.map_err(Error::failed)?;
    let mut spec = bench.unit("fronted", Role::Service, IDLE).await?;
    let (host_ip, text) = (Some("127.0.0.1".into()), Some(published.to_string()));
    spec.service.ports.push(Port { target: 8080, host_ip, published: text, ..Port::default() });
    spec.fronted.insert(8080);
    if bench.layout.is_host() {
        let unused = (11_000..12_000).find(|port| std::net::TcpStream::connect(("127.0.0.1", *port)).is_err());
        spec.identity.listen.extend(unused.map(|port| (8080, port)));
    }
    let route = bench.operator.reach(&bench.start(&spec).await?, 8080).await?;
    ensure!(![0, published].contains(&route.port), "the route to a fronted port is {route:?}");
    Ok(())
}

pub async fn sidecars(bench: &Bench<'_>) -> Result<()> {
    let mut owner = bench.unit("owner", Role::Service, IDLE).await?;
    let mut sidecar = bench.unit("sidecar", Role::Service, &format!("echo beside; {IDLE}")).await?;
    sidecar.service.network_mode = Some("service:owner".into());
    sidecar.service.networks.clear();
    sidecar.networks.clear();
    owner.sidecars.push(sidecar.clone());
    bench.start(&owner).await?;
    let instance = bench.running(&sidecar).await?;
    ensure!(instance.unit == sidecar.identity, "the sidecar is observed as {:?}", instance.unit);
    bench.await_line(&instance, "beside").await
}

pub async fn external_secrets(bench: &Bench<'_>) -> Result<()> {
    const NAME: &str = "kept-at-the-backend";
    let mut spec = bench.unit("refers", Role::Service, IDLE).await?;
    spec.service.secrets.push(FileReference { source: "key".into(), ..FileReference::default() });
    spec.external_secrets.insert("key".into(), NAME.into());
    let (path, external) = ("/run/secrets/key".into(), Some(NAME.into()));
    spec.files.push(UnitFile { path, mode: 0o444, secret: true, external, ..UnitFile::default() });
    let rendered = serde_json::Value::from(bench.operator.render(&[spec])?).to_string();
    ensure!(rendered.contains(NAME), "what is rendered doesn't refer to the secret {NAME}: {rendered}");
    Ok(())
}

pub async fn schedules(bench: &Bench<'_>) -> Result<()> {
    let mut spec = bench.unit("yearly", Role::Schedule, "true").await?;
    spec.schedule = Some("0 3 29 2 *".into());
    for _ in 0..2 {
        bench.apply(&spec).await?;
        let found = bench.find(&spec).await?;
        ensure!(found.identity == spec.identity, "the schedule is observed as {:?}", found.identity);
    }
    Ok(())
}
