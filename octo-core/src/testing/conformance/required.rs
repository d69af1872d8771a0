//! What every operator must do.

use futures::{StreamExt, TryStreamExt};

use super::bench::{Bench, IDLE, texts};
use super::ensure;
use crate::Result;
use crate::operator::{Granularity, Io, LogOptions, Role, State};

pub async fn lifecycle(bench: &Bench<'_>) -> Result<()> {
    let operator = &bench.operator;
    let script = "trap 'echo graceful >> \"$DATA/stops\"; exit 0' TERM; echo up; sleep 3000 & wait";
    let spec = bench.unit_with_data("cycle", Role::Service, script).await?;
    let first = bench.start(&spec).await?;
    ensure!(first.unit == spec.identity, "{:?} was applied, and {:?} is observed", spec.identity, first.unit);

    let second = Bench::open(bench.suite, bench.context.clone()).await?;
    ensure!(second.operator.destination() == operator.destination(), "one context gives two destinations");
    second.apply(&spec).await?;
    let again = second.running(&spec).await?;
    ensure!(again == first, "a second operator applied the running {first:?}, and it became {again:?}");
    let lines = texts(&second.lines(&again, &LogOptions::default()).await?);
    ensure!(lines == ["up"], "applying a running unit started it again: its log is {lines:?}");

    for _ in 0..2 {
        operator.stop(&spec.identity).await?;
        let unit = bench.find(&spec).await?;
        let stopped = match bench.can.granularity {
            Granularity::Replica => matches!(&unit.instances[..], [only] if only.state == State::Stopped),
            Granularity::Workload => unit.stopped && unit.instances.iter().all(|one| one.state.has_ended()),
        };
        ensure!(stopped, "`stop` has returned, and the unit is {unit:?}");
    }
    let reader = bench.unit_with_data("cycle-reader", Role::Job, "cat \"$DATA/stops\"").await?;
    let (_, stops) = bench.finish(&reader).await?;
    ensure!(stops == ["graceful"], "the unit should get SIGTERM once, and time to handle it; it wrote {stops:?}");

    bench.start(&spec).await?;
    ensure!(!bench.find(&spec).await?.has_ended(), "a stopped unit was applied, and still counts as ended");
    bench.remove_units().await?;
    operator.remove(&spec.identity).await.map_err(|error| error.context("removing a missing unit"))?;
    operator.stop(&spec.identity).await.map_err(|error| error.context("stopping a missing unit"))
}

pub async fn isolation(bench: &Bench<'_>, other: &Bench<'_>) -> Result<()> {
    let ours = bench.unit("ours", Role::Service, IDLE).await?;
    let theirs = other.unit("theirs", Role::Service, IDLE).await?;
    let before = bench.start(&ours).await?;
    other.start(&theirs).await?;
    for (side, own) in [(bench, &ours), (other, &theirs)] {
        let seen: Vec<_> = side.operator.observe().await?.into_iter().map(|unit| unit.identity.name).collect();
        ensure!(seen == [own.identity.name.as_str()], "the project {} observes {seen:?}", side.context.project);
    }
    other.operator.stop(&ours.identity).await?;
    other.operator.remove(&ours.identity).await?;
    other.clear().await?;
    let after = bench.find(&ours).await?;
    let untouched = matches!(&after.instances[..], [only] if only.id == before.id && only.state == State::Running);
    ensure!(untouched, "another project's calls left the unit as {after:?}");
    Ok(())
}

pub async fn exit_codes(bench: &Bench<'_>) -> Result<()> {
    for (name, status) in [("passes", 0), ("fails", 7)] {
        let job = bench.unit(name, Role::Job, &format!("echo out; echo err >&2; exit {status}")).await?;
        let (_, mut lines) = bench.finish(&job).await?;
        lines.sort();
        ensure!(lines == ["err", "out"], "a log should hold stdout and stderr, and holds {lines:?}");
        bench.operator.stop(&job.identity).await?;
        let unit = bench.find(&job).await?;
        let ended: Vec<_> = unit.instances.iter().map(|one| (one.state, one.exit_code)).collect();
        ensure!(ended == [(State::after(status), Some(status))], "a job exited with {status}, and is {unit:?}");
    }
    let (io, stdout, _) = Io::captured();
    let step = bench.unit("once", Role::Step, "echo first; echo last; exit 5").await?;
    let ran = (bench.operator.run(&step, io).await?, stdout.text());
    ensure!(ran == (5, "first\nlast\n".into()), "`run` should give 5 and two lines, and gave {ran:?}");
    Ok(())
}

pub async fn inputs(bench: &Bench<'_>) -> Result<()> {
    const AWKWARD: &str = r#"x$$y $(HOME) ${HOME} a%20b "it's" é"#;
    let script = r#"echo "$PLAIN"; echo "$HIDDEN"; echo '$(PLAIN) $$ %n'; cat "$SETTINGS"; cat "$PASSWORD""#;
    let mut job = bench.unit("inputs", Role::Job, script).await?;
    job.service.environment.insert("PLAIN".into(), Some(AWKWARD.into()));
    job.service.environment.insert("HIDDEN".into(), Some("made from a $ecret".into()));
    job.sensitive.insert("made from a $ecret".into());
    bench.add_file(&mut job, "SETTINGS", "one\ntwo\n", false);
    bench.add_file(&mut job, "PASSWORD", "swordfish\n", true);
    let (_, lines) = bench.finish(&job).await?;
    let expected = [AWKWARD, "made from a $ecret", "$(PLAIN) $$ %n", "one", "two", "swordfish"];
    ensure!(lines == expected, "the unit should see {expected:?}, and saw {lines:?}");
    Ok(())
}

pub async fn logs(bench: &Bench<'_>) -> Result<()> {
    let script = "trap 'exit 0' TERM; echo up; echo; echo early; sleep 1.5; echo late; sleep 3000 & wait";
    let mut expected = vec!["up", "", "early", "late"];
    expected.retain(|line| bench.suite.keeps_empty_lines || !line.is_empty());
    let instance = bench.start(&bench.unit("talks", Role::Service, script).await?).await?;
    let following = bench.operator.logs(&instance, &LogOptions { follow: true, ..LogOptions::default() }).await?;
    let followed = texts(&following.take(expected.len()).try_collect::<Vec<_>>().await?);
    ensure!(followed == expected, "following the log should give {expected:?}, and gave {followed:?}");

    let all = bench.lines(&instance, &LogOptions::default()).await?;
    ensure!(texts(&all) == expected, "the log should be {expected:?}, and is {:?}", texts(&all));
    ensure!(all.is_sorted_by_key(|line| line.time), "the log's times go back: {all:?}");
    for tail in [0, 2, 100] {
        let lines = texts(&bench.lines(&instance, &LogOptions { tail: Some(tail), ..LogOptions::default() }).await?);
        ensure!(lines == expected[expected.len().saturating_sub(tail)..], "a tail of {tail} is {lines:?}");
    }
    let since = all[all.len() - 1].time;
    let lines = bench.lines(&instance, &LogOptions { since: Some(since), ..LogOptions::default() }).await?;
    let from_then = &all[all.partition_point(|line| line.time < since)..];
    ensure!(lines == from_then, "the lines since {since} should be {from_then:?}, and are {lines:?}");
    Ok(())
}

pub async fn volumes(bench: &Bench<'_>) -> Result<()> {
    let operator = &bench.operator;
    let writer = bench.unit_with_data("writer", Role::Job, "echo ran >> \"$DATA/runs\"").await?;
    bench.finish(&writer).await?;
    bench.finish(&writer).await?;
    bench.remove_units().await?;
    operator.teardown(false).await?;
    let listed = operator.volumes().await?;
    ensure!(bench.layout.is_host() || listed == ["data"], "the volume `data` is listed as {listed:?}");

    let reader = bench.unit_with_data("reader", Role::Job, "cat \"$DATA/runs\"").await?;
    let (_, runs) = bench.finish(&reader).await?;
    ensure!(runs == ["ran", "ran"], "a job was applied, ended and was applied again; its volume holds {runs:?}");
    bench.clear().await?;
    bench.until("the volumes are gone", || operator.volumes(), Vec::is_empty).await.map(drop)
}
