//! `logs --follow` where `--tail` cuts into lines that were written at one time.

use octo_tests::{Backend, Sandbox, eventually_eq, on_every_backend};

on_every_backend!(a_followed_tail_doubles_no_line_of_a_burst);

fn a_followed_tail_doubles_no_line_of_a_burst(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    sandbox.stack(
        r#"
        services:
          talker:
            image: "@BUSYBOX@"
            command: [sh, -c, 'seq 50; until rm "$$0" 2>/dev/null; do sleep 0.05; done; echo more; exec sleep 600', go]
            stop_grace_period: 1s
        "#,
    );
    sandbox.run("start").ok();
    sandbox.await_log("talker", "50");
    let follower = sandbox.spawn("logs --follow --tail 2 --no-prefix");
    follower.await_output("50");
    sandbox.run("exec -T talker touch go").ok();
    eventually_eq("each line comes once", "49\n50\nmore\n", || follower.stdout());
    sandbox.run("logs taker").exits(2).says("did you mean `talker`?");
}
