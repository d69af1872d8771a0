//! `logs`.

use futures::{StreamExt, TryStreamExt};

use super::super::bench::{Bench, texts};
use super::{Checked, skip};
use crate::operator::{InstanceRef, LogLine, LogOptions, Role};
use crate::{Result, Timestamp};

/// Prints `up`, and then counts from 1 without end.
pub const COUNTER: &str = "trap 'exit 0' TERM; echo up; n=0; while :; do sleep 0.2; n=$((n + 1)); echo $n; done";

const FOLLOW: LogOptions = LogOptions { follow: true, tail: None, since: None };

pub async fn lines(bench: &Bench<'_>) -> Checked {
    let script = "trap 'exit 0' TERM; echo up; echo early; sleep 1; echo late; sleep 3000 & wait";
    let expected = ["up", "early", "late"];
    let instance = bench.start(&bench.unit("talks", Role::Service, script).await?).await?;
    let follow = async { bench.operator().logs(&instance, &FOLLOW).await?.take(expected.len()).try_collect().await };
    let followed: Vec<_> = bench.project.call("logs", follow).await?;
    bench.expect("the followed log", expected, texts(&followed));
    bench.await_line(&instance, "late").await?;
    let all = bench.lines(&instance, &LogOptions::default()).await?;
    bench.expect("the log", expected, texts(&all));
    expect_since(bench, &instance, &all).await?;
    for tail in [0, 2, 100] {
        let lines = bench.lines(&instance, &LogOptions { tail: Some(tail), ..LogOptions::default() }).await?;
        bench.expect(&format!("a tail of {tail}"), &expected[expected.len().saturating_sub(tail)..], texts(&lines));
    }
    Ok(())
}

pub async fn follow(bench: &Bench<'_>) -> Checked {
    let instance = bench.start(&bench.unit("counts", Role::Service, COUNTER).await?).await?;
    let follow = async {
        let mut followed = bench.operator().logs(&instance, &FOLLOW).await?;
        let mut lines = Vec::from_iter(followed.try_next().await?);
        // Some of these are written only after the log was opened.
        let count = bench.lines(&instance, &LogOptions::default()).await?.len() + 3;
        lines.extend(followed.take(count).try_collect::<Vec<_>>().await?);
        Ok((count, lines))
    };
    let (count, lines) = bench.project.call("logs", follow).await?;
    let expected = Vec::from_iter(["up".to_owned()].into_iter().chain((1..=count).map(|number| number.to_string())));
    bench.expect("the followed log", expected, texts(&lines));
    Ok(())
}

/// The log, once it has more than `count` lines.
pub async fn await_more(bench: &Bench<'_>, instance: &InstanceRef, count: usize) -> Result<Vec<LogLine>> {
    let read = || async { bench.lines(instance, &LogOptions::default()).await };
    bench.until("the unit logs more", read, |lines| lines.len() > count).await
}

pub async fn times(bench: &Bench<'_>) -> Checked {
    let instance = bench.start(&bench.unit("counts", Role::Service, COUNTER).await?).await?;
    let before = bench.lines(&instance, &LogOptions::default()).await?;
    // So many take more than a second, which is as exact as some backends' times are.
    let all = await_more(bench, &instance, before.len() + 6).await?;
    let times = |lines: &[LogLine]| Vec::from_iter(lines.iter().map(|line| line.time));
    let last = all[all.len() - 1].time;
    bench.expect("the times of lines that were read before", times(&before), times(&all[..before.len()]));
    let rises = all.is_sorted_by_key(|line| line.time) && all[0].time < last;
    bench.require(rises, "the times of lines that were written one after another", "them to rise", times(&all));
    let is_recent = Timestamp::now().duration_since(last).as_hours() == 0;
    bench.require(is_recent, "the time of a new line", "about the present", last);
    Ok(expect_since(bench, &instance, &all).await?)
}

/// Expects the lines since the time of the last of `all` to begin with those of `all` that aren't older.
async fn expect_since(bench: &Bench<'_>, instance: &InstanceRef, all: &[LogLine]) -> Result<()> {
    let since = all.last().map(|line| line.time);
    let expected = &all[all.partition_point(|line| Some(line.time) < since)..];
    let mut recent = bench.lines(instance, &LogOptions { since, ..LogOptions::default() }).await?;
    recent.truncate(expected.len());
    bench.expect("the first lines since the time of the last", texts(expected), texts(&recent));
    Ok(())
}

pub async fn text(bench: &Bench<'_>) -> Checked {
    const LONG: usize = 70_000;
    let script = format!(
        r#"printf '  a\tb \\n \\ %%s -e\n\033[31mé\033[0m\rover\n'; head -c {LONG} /dev/zero | tr '\0' x; printf '\nno end'"#
    );
    let mut lines = bench.output(&bench.unit("job", Role::Job, &script).await?).await?;
    for line in lines.iter_mut().filter(|line| line.len() > 100 && line.bytes().all(|byte| byte == b'x')) {
        *line = format!("{} times x", line.len());
    }
    let expected = ["  a\tb \\n \\ %s -e", "\x1b[31mé\x1b[0m\rover", &format!("{LONG} times x"), "no end"];
    bench.expect("the log", expected, lines);
    Ok(())
}

pub async fn blanks(bench: &Bench<'_>) -> Checked {
    let job = bench.unit("job", Role::Job, "echo first; echo; echo 'last  '").await?;
    bench.expect("the log", ["first", "", "last  "], bench.output(&job).await?);
    Ok(())
}

pub async fn bytes(bench: &Bench<'_>) -> Checked {
    let (_, lines) = bench.finish(&bench.unit("job", Role::Job, r"printf 'caf\351 \377\n'").await?).await?;
    if bench.project.can.images && matches!(&lines[..], [only] if only.bytes == "caf\u{fffd} \u{fffd}".as_bytes()) {
        return skip("they were replaced, which a container engine does itself if it stores logs as JSON");
    }
    let escaped = Vec::from_iter(lines.iter().map(|line| line.bytes.escape_ascii().to_string()));
    bench.expect("the log", [r"caf\xe9 \xff"], escaped);
    Ok(())
}
