//! Executables as tools.

use std::time::Duration;

use octo_core::plugin::{Plugins, Tool, ToolCall};
use octo_tests::{Backend, Sandbox, eventually, eventually_eq};

use super::{plugins, refused, wait};

/// Leaves one process in its group, and one in a session of its own.
const FAMILY: &str = "(sleep 300 &); setsid sh -c 'touch started; exec sleep 300' & wait";

fn call(sandbox: &Sandbox, script: &str) -> ToolCall {
    let mut call =
        ToolCall::new(Tool::Executable(sandbox.script("tool", script)), sandbox.dir(), Duration::from_secs(60));
    call.env = sandbox.context().environment;
    call
}

#[test]
fn output_is_bounded_and_nothing_is_left_running() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let (plugins, none_left) = (plugins(&sandbox), || eventually_eq("all have ended", vec![], || sandbox.processes()));

    let mut chatty = call(&sandbox, r#"sleep 300 & head -c 5000000 /dev/zero; echo "$1"; head -c 2 >&2; kill -9 $$"#);
    (chatty.args, chatty.stdin) = (vec!["a $b".into()], vec![b'x'; 1 << 20].into());
    let output = wait(plugins.run_tool(&chatty)).unwrap();
    assert_eq!((output.status, output.stdout.len(), output.stderr.as_str()), (137, 1 << 20, "xx"));
    assert!(output.stdout.ends_with("a $b\n"));
    none_left();

    let (hanging, other) = (call(&sandbox, FAMILY), plugins.clone());
    let task = wait(async { [tokio::spawn(async move { other.run_tool(&hanging).await })] });
    eventually("the tool has started", || sandbox.path("started").exists());
    task[0].abort();
    none_left();

    let mut slow = call(&sandbox, "sleep 300 & sleep 300");
    slow.timeout = Duration::from_millis(200);
    refused(wait(plugins.run_tool(&slow)), "timed out after 200ms");
    none_left();

    slow.tool = Tool::Executable(sandbox.write("text", "not a program"));
    refused(wait(plugins.run_tool(&slow)), "chmod +x");
}
