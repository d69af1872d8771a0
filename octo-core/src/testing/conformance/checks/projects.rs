//! What concerns a whole project: its neighbours, its volumes, and the loss of its backend.

use super::super::bench::{Bench, IDLE, find, states};
use super::{Checked, skip};
use crate::operator::{Role, State, Unit};
use crate::{Error, ErrorKind, Result};

pub async fn isolation(bench: &Bench<'_>) -> Checked {
    let ours = bench.unit("ours", Role::Service, IDLE).await?;
    let theirs = bench.unit_in(bench.shared, "theirs", Role::Service, IDLE).await?;
    bench.shared.apply(&theirs).await?;
    bench.start(&ours).await?;
    let before = bench.await_up(bench.shared, &theirs).await?;
    bench.expect(
        "the units of a project that has one",
        [ours.identity.name.as_str()],
        names(bench.project.observe().await?),
    );
    let seen = names(bench.shared.observe().await?);
    bench.require(!seen.contains(&ours.identity.name), "the units of another project", "only its own", seen);

    bench.stop(&theirs).await?;
    bench.project.call("remove", bench.operator().remove(&theirs.identity)).await?;
    bench.remove(&ours).await?;
    bench.project.clear().await?;
    let what = "a unit after another project's `stop`, `remove` and `teardown`";
    let after = find(bench.shared, &theirs).await.map_err(|error| error.context(what))?;
    let is_untouched = matches!(&after.instances[..], [only] if only.id == before.id && only.state == State::Running);
    bench.require(is_untouched, what, "the same instance to run", states(&after));
    Ok(())
}

pub async fn volumes(bench: &Bench<'_>) -> Checked {
    let project = bench.project;
    let list = || project.call("volumes", project.operator.volumes());
    let writer = bench.unit_with_data("writer", Role::Job, "echo ran >> \"$DATA/runs\"").await?;
    bench.finish(&writer).await?;
    bench.finish(&writer).await?;
    bench.remove(&writer).await?;
    project.call("teardown", project.operator.teardown(false)).await?;
    if !project.layout.is_host() {
        bench.expect("the listed volumes", [bench.name], list().await?);
    }
    let what = "the volume of a job that ran twice, after `remove` and `teardown`";
    bench.expect(what, ["ran", "ran"], bench.read_data_by_job("runs").await?);
    Error::all(bench.remove_units().await)?;
    project.clear().await?;
    bench.until("the volumes are gone", list, Vec::is_empty).await?;
    Ok(())
}

pub async fn outage(bench: &Bench<'_>) -> Checked {
    if bench.suite.outage.is_none() {
        return skip("the suite was given no way to cause an outage");
    }
    let expect_unavailable = |what: &str, result: Result<String>| {
        let is_unavailable = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable);
        let seen = result.unwrap_or_else(|error| format!("an error of the kind {:?}: {error}", error.kind()));
        bench.require(is_unavailable, what, "an `unavailable` error", format_args!("{seen}"));
    };
    let listed = |units| format!("the list {:?}", names(units));
    let spec = bench.unit("idle", Role::Service, IDLE).await?;
    bench.start(&spec).await?;

    bench.begin_outage().await?;
    expect_unavailable("`observe` in an outage", bench.project.observe().await.map(listed));
    let later = bench.reopen().await.map_err(|error| error.context("an operator must open without its backend"))?;
    expect_unavailable("`observe` of an operator that was opened in an outage", later.observe().await.map(listed));
    expect_unavailable("`stop` in an outage", bench.stop(&spec).await.map(|()| "success".into()));
    bench.end_outage().await?;

    let observe = || async { Ok(bench.project.observe().await.map(names).map_err(|error| error.to_string())) };
    let after = bench.until("the backend answers again", observe, Result::is_ok).await?.unwrap_or_default();
    bench.require(after.contains(&spec.identity.name), "the units after an outage", &spec.identity.name, after);
    Ok(())
}

fn names(units: Vec<Unit>) -> Vec<String> {
    units.into_iter().map(|unit| unit.identity.name).collect()
}
