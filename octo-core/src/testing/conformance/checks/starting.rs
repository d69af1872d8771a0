//! `apply`.

use futures::future::join_all;
use tokio::time::Instant;

use super::super::bench::{Bench, IDLE, describe, texts};
use super::{Checked, skip};
use crate::operator::{LogOptions, Role};

pub async fn apply(bench: &Bench<'_>) -> Checked {
    let spec = bench.unit("idle", Role::Service, IDLE).await?;
    let first = bench.start(&spec).await?;
    bench.expect("the observed identity", &spec.identity, &first.unit);

    let before = bench.processes_of(&spec);
    let second = bench.reopen().await?;
    bench.expect("a second operator's destination", bench.operator().destination(), second.operator.destination());
    second.apply(&spec).await?;
    let again = bench.await_up(&second, &spec).await?;
    bench.expect("the instance after a second operator applied the running unit", &first.id, &again.id);
    // A second start needs a moment to show.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    let lines = texts(&bench.lines(&again, &LogOptions::default()).await?);
    bench.expect("the log of a running unit that was applied again", ["up"], lines);
    let after = bench.processes_of(&spec);
    let are_kept = before.is_empty() || before.iter().any(|process| after.contains(process));
    bench.require(are_kept, "the processes of a running unit that was applied again", &format!("{before:?}"), after);
    Ok(())
}

/// Cuts `apply` short at moments that are spread over the time which it takes.
pub async fn resume(bench: &Bench<'_>) -> Checked {
    // Each cut costs a unit, and containers are dear.
    let cuts: u32 = if bench.project.can.images { 4 } else { 10 };
    let whole = bench.unit("whole", Role::Service, IDLE).await?;
    bench.project.begin(&whole).await?;
    let began = Instant::now();
    bench.project.call("apply", bench.operator().apply(&whole)).await?;
    let mut length = began.elapsed();

    let mut units = vec![(whole, "that was not cut short".to_owned())];
    let mut was_cut = false;
    // The latest moment is first: if `apply` has become quicker since it set up the backend, that corrects `length`.
    for cut in (0..cuts).rev() {
        let spec = bench.unit(&cut.to_string(), Role::Service, IDLE).await?;
        let moment = length * (2 * cut + 1) / (2 * cuts);
        // Dropping an executable operator kills it. One call is only cancelled, and its operator goes on.
        let doomed = if cut == cuts / 2 { None } else { Some(bench.reopen().await?) };
        let project = doomed.as_ref().unwrap_or(bench.project);
        project.begin(&spec).await?;
        let began = Instant::now();
        match tokio::time::timeout(moment, project.call("apply", project.operator.apply(&spec))).await {
            Ok(applied) => length = applied.map(|()| began.elapsed().min(length))?,
            Err(_) => was_cut = true,
        }
        drop(doomed);
        let which = format!("that was cut short after {moment:.1?} and repeated");
        match bench.project.apply(&spec).await {
            Ok(()) => units.push((spec, which)),
            Err(error) => bench.fault(format!("an `apply` {which}: {}", describe(&error))),
        }
    }
    let started = join_all(Vec::from_iter(units.iter().map(|(spec, _)| bench.await_up(bench.project, spec)))).await;
    for ((_, which), started) in units.iter().zip(started) {
        if let Err(error) = started {
            bench.fault(format!("an `apply` {which}: {}", describe(&error)));
        }
    }
    crate::Error::all(bench.remove_units().await)?;
    let left = bench.survivors().await;
    bench.require(left.is_empty(), "processes after `remove`, as of a unit that was started twice", "none", left);
    if was_cut { Ok(()) } else { skip("`apply` always returned before it could be cut short") }
}
