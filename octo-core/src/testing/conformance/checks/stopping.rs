//! `stop` and `remove`.

use std::time::Duration;

use super::super::bench::{Bench, states};
use super::Checked;
use crate::Result;
use crate::model::Span;
use crate::operator::{Granularity, Role, State, UnitSpec};

/// Shows in the check's volume that its shell is alive.
const BEAT: &str = r#"while echo >> "$DATA/beats"; do sleep 0.2; done"#;
const SHORT_GRACE: Option<Span> = Some(Span(Duration::from_secs(1)));

pub async fn stop(bench: &Bench<'_>) -> Checked {
    let script = r#"trap 'echo graceful >> "$DATA/stops"; exit 0' TERM; echo up; sleep 3000 & wait"#;
    let spec = bench.unit_with_data("idle", Role::Service, script).await?;
    bench.start(&spec).await?;
    for call in ["the unit after `stop`", "the unit after a second `stop`"] {
        bench.stop(&spec).await?;
        let unit = bench.find(&spec).await?;
        let is_stopped = match bench.project.can.granularity {
            Granularity::Replica => matches!(&unit.instances[..], [only] if only.state == State::Stopped),
            Granularity::Workload => unit.stopped && unit.instances.iter().all(|one| one.state.has_ended()),
        };
        bench.require(is_stopped, call, "it to be stopped", states(&unit));
    }
    bench.expect("what the unit wrote at each SIGTERM", ["graceful"], bench.read_data_by_job("stops").await?);

    bench.start(&spec).await?;
    let unit = bench.find(&spec).await?;
    bench.require(!unit.has_ended(), "a stopped unit that was applied again", "it to run", unit);
    Ok(())
}

pub async fn waits(bench: &Bench<'_>) -> Checked {
    let script =
        r#"trap 'trap "" TERM; sleep 2; echo finished >> "$DATA/end"; exit 0' TERM; echo up; sleep 3000 & wait"#;
    let mut spec = bench.unit_with_data("slow", Role::Service, script).await?;
    spec.service.stop_grace_period = None;
    bench.start(&spec).await?;
    let began = std::time::Instant::now();
    bench.stop(&spec).await?;
    // Reading may take a job of its own, and so longer than the unit needs.
    let is_early = began.elapsed() < Duration::from_secs(2);
    if is_early || bench.read_data("end").await?.is_empty() {
        let fate = if bench.sees_processes_of(&spec) { "it still ran" } else { "it hadn't finished" };
        bench.fault(format!(
            "a unit that needs 2s of the default grace period: expected `stop` to wait for it, saw that {fate}"
        ));
    }
    Ok(())
}

pub async fn kills(bench: &Bench<'_>) -> Checked {
    let mut spec = bench.unit_with_data("deaf", Role::Service, &format!("trap '' TERM; echo up; {BEAT}")).await?;
    spec.service.stop_grace_period = SHORT_GRACE;
    ends_all(bench, &spec, "`stop` of a unit that ignores SIGTERM, with a grace period of 1s", bench.stop(&spec)).await
}

pub async fn children(bench: &Bench<'_>) -> Checked {
    let script = format!("trap 'exit 0' TERM; (trap '' TERM; echo up; {BEAT}) & wait");
    let mut spec = bench.unit_with_data("parent", Role::Service, &script).await?;
    spec.service.stop_grace_period = SHORT_GRACE;
    ends_all(bench, &spec, "`stop` of a unit whose child ignores SIGTERM", bench.stop(&spec)).await
}

pub async fn signal(bench: &Bench<'_>) -> Checked {
    let trap = |signal| format!(r#"trap 'echo SIG{signal} >> "$DATA/signals"; exit 0' {signal}"#);
    let script = format!("{}; {}; echo up; sleep 3000 & wait", trap("TERM"), trap("USR1"));
    let mut spec = bench.unit_with_data("idle", Role::Service, &script).await?;
    spec.service.stop_signal = Some("SIGUSR1".into());
    bench.start(&spec).await?;
    bench.stop(&spec).await?;
    bench.expect("the signals that the unit got", ["SIGUSR1"], bench.read_data("signals").await?);
    Ok(())
}

pub async fn remove(bench: &Bench<'_>) -> Checked {
    let spec = bench.unit_with_data("beats", Role::Service, &format!("trap 'exit 0' TERM; echo up; {BEAT}")).await?;
    ends_all(bench, &spec, "`remove` of a running unit", bench.remove(&spec)).await?;
    for repeated in [bench.remove(&spec).await, bench.stop(&spec).await] {
        bench.require(
            repeated.is_ok(),
            "a call about a missing unit",
            "no error",
            repeated.map_err(|it| it.to_string()),
        );
    }
    Ok(())
}

/// Starts a unit that [beats](BEAT), and expects `end` to leave none of its processes.
async fn ends_all(bench: &Bench<'_>, spec: &UnitSpec, what: &str, end: impl Future<Output = Result<()>>) -> Checked {
    bench.start(spec).await?;
    let is_in_sight = bench.sees_processes_of(spec);
    end.await.map_err(|error| error.context(what))?;
    if is_in_sight {
        let left = bench.survivors().await;
        bench.require(left.is_empty(), what, "no process to be left", left);
    } else {
        let script = r#"touch "$DATA/beats"; wc -l < "$DATA/beats"; sleep 1; wc -l < "$DATA/beats""#;
        let beats = bench.output(&bench.unit_with_data("listener", Role::Job, script).await?).await?;
        let is_still = matches!(&beats[..], [before, after] if before == after);
        bench.require(is_still, what, "its count of heartbeats to stay the same", beats);
    }
    Ok(())
}
