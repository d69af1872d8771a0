//! Units that end by themselves.

use super::super::bench::{Bench, states, texts};
use super::{Checked, skip};
use crate::operator::{Io, Role, State};

pub async fn status(bench: &Bench<'_>) -> Checked {
    for status in [0, 7] {
        let job = bench.unit(&status.to_string(), Role::Job, &format!("echo out; echo err >&2; exit {status}")).await?;
        let (ended, lines) = bench.finish(&job).await?;
        let expected = [(State::after(status), Some(status))];
        bench.expect(&format!("a job that exited with {status}"), expected, states(&ended));
        let mut lines = texts(&lines);
        lines.sort();
        bench.expect("the log of a job that wrote to stdout and stderr", ["err", "out"], lines);
        bench.stop(&job).await?;
        bench.expect("a job that had ended, after `stop`", states(&ended), states(&bench.find(&job).await?));
    }
    Ok(())
}

pub async fn signal(bench: &Bench<'_>) -> Checked {
    for (name, number) in [("KILL", 9), ("TERM", 15)] {
        let mut job =
            bench.unit(&number.to_string(), Role::Job, &format!("echo $$; kill -s {name} $$; sleep 5")).await?;
        job.service.init = bench.project.can.images.then_some(true);
        let (ended, lines) = bench.finish(&job).await?;
        if texts(&lines) == ["1"] {
            return skip("the unit is the first process of its container even with `init`, and can't signal itself");
        }
        bench.expect(&format!("a job that SIG{name} ended"), [(State::Failed, Some(128 + number))], states(&ended));
    }
    Ok(())
}

pub async fn run(bench: &Bench<'_>) -> Checked {
    let (io, stdout, _) = Io::captured();
    let step = bench.unit("once", Role::Step, "echo first; echo last; exit 5").await?;
    bench.project.begin(&step).await?;
    bench.expect("the status", 5, bench.project.call("run", bench.operator().run(&step, io)).await?);
    bench.expect("the output", "first\nlast\n", stdout.text());
    Ok(())
}
