//! `dev` and Procfiles for plain processes.

use octo_tests::{Backend, Sandbox, free_port, http, run};

use super::{await_count, commit_all, dev, git};

#[test]
fn a_broken_edit_leaves_the_last_version_serving_and_the_rest_going() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let port = free_port();
    let serve =
        |text: &str| sandbox.script("src/serve", &format!("echo {text} > page; exec busybox httpd -f -p {port}"));
    serve("first");
    sandbox.script("lib/other", "exit 3");
    sandbox.stack(&format!(
        r#"
        services:
          web:
            command: [src/serve]
            ports: ["{port}:{port}"]
            develop: {{watch: [{{action: restart, path: src}}]}}
          other: {{command: [lib/other], restart: "no"}}
        "#
    ));
    let running = dev(&sandbox);
    let address = format!("127.0.0.1:{port}");
    running.await_output("error: other");
    http::await_body(&address, "/page", "first");

    sandbox.script("lib/other", "test -t 1 && printf 'on a \\033[1mterminal\\n'; exec sleep 1000");
    running.await_output("other | on a terminal\n");
    sandbox.script("src/serve", "echo it is broken; exit 1");
    running.await_output("error: web");
    http::await_body(&address, "/page", "first");
    sandbox.edit("octo.yaml", "services:", "servises:");
    running.await_output("keeping the last good stack");
    serve("second");
    http::await_body(&address, "/page", "second");

    running.interrupt().ok();
    assert!(http::get(&address, "/page").is_err());
}

#[test]
fn inputs_are_what_git_would_keep_and_a_services_output_sets_nothing_off() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.write(".gitignore", "*.out\ndist/\n");
    for file in ["src/app.py", "src/test_app.py", "src/dist/tracked.js"] {
        sandbox.write(file, "1");
    }
    sandbox.stack(
        r#"
        services:
          app:
            command: [sh, -c, 'echo "has $$(cat src/app.py src/dist/tracked.js)"; date +%N > src/log.out; exec sleep 1000']
            octocompose: {inputs: [src, "!src/test_*.py"]}
        "#,
    );
    commit_all(&sandbox);
    git(&sandbox, &sandbox.dir(), "add -f src/dist/tracked.js");
    let running = dev(&sandbox);
    await_count(&running, "has 11", 1);
    for file in ["src/test_app.py", "src/.app.py.swp", "src/#app.py#", "src/dist/made.js"] {
        sandbox.write(file, "2");
    }
    sandbox.run("plan --exit-code").ok();
    sandbox.write("src/dist/tracked.js", "2");
    await_count(&running, "has 12", 1);
    sandbox.write("src/app.py", "2");
    await_count(&running, "has 22", 1);
    assert_eq!(running.interrupt().ok().stdout.matches("has ").count(), 3);
}

#[test]
fn a_command_that_never_ends_holds_up_no_other_service() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.write("hooked", "1");
    sandbox.write("page", "1");
    sandbox.stack(
        r#"
        services:
          stuck:
            command: [sleep, "1000"]
            develop: {watch: [{action: sync+exec, path: hooked, exec: {command: [sleep, "1000"]}}]}
          app: {command: [sh, -c, 'echo "has $$(cat page)"; exec sleep 1000'], octocompose: {inputs: [page]}}
        "#,
    );
    let running = dev(&sandbox);
    sandbox.write("hooked", "2");
    running.await_output("stuck: running `sleep`");
    sandbox.write("page", "2");
    running.await_output("has 2");
    running.interrupt().ok();
}

#[test]
fn a_procfile_is_a_stack_whose_processes_get_a_port_and_the_callers_variables() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    let port = free_port();
    sandbox.write(".env", &format!("PORT={port}\nFROM_FILE=file\n"));
    sandbox.write(
        "Procfile",
        r#"
        # The release comes first.
        web: echo "$(cat released) $FROM_FILE $FROM_CALLER {{x}}" > page && exec busybox httpd -f -p $PORT
        worker: echo "port $PORT"; exec sleep 1000
        release: echo released > released
        "#,
    );
    sandbox.set_env("FROM_CALLER", "caller");
    sandbox.run("start").ok();
    assert_eq!(http::await_body(&format!("127.0.0.1:{port}"), "/page", "released"), "released file caller {{x}}");
    sandbox.await_log("worker", &format!("port {}", port + 100));

    let before = sandbox.status();
    run(sandbox.command().arg("start").env("TMUX_PANE", "%7").env("SSH_AUTH_SOCK", "/another")).ok();
    assert_eq!(sandbox.status().ids("web"), before.ids("web"));

    let token = "hush-hush-0123456789";
    sandbox.set_env("MY_TOKEN", token);
    sandbox.set_env("ENDS_A_LINE", "line\n");
    sandbox.set_env("WORD", "revision");
    sandbox.run("plan").ok().says("MY_TOKEN").lacks(token);
    sandbox.run("start").ok().says("revision");
    sandbox.run("restart worker").ok();
    assert_eq!(sandbox.run("exec -T worker printenv MY_TOKEN ENDS_A_LINE").ok().stdout, format!("{token}\nline\n\n"));
    sandbox.run_bare("--operator baremetal compose config").ok().stdout_has("MY_TOKEN").lacks(token);
    for command in ["config show", "render"] {
        sandbox.run(command).ok().stdout_has("MY_TOKEN").lacks(token);
        sandbox.run(&format!("{command} --reveal")).ok().stdout_has(token);
    }
    sandbox.run("down --volumes").ok();
    // The second is how it begins in base64.
    let mut search = sandbox.program("grep");
    run(search.args(["-rl", "-e", token, "-e", "aHVzaC1odXNo"]).arg(sandbox.state_dir())).exits(1);

    sandbox.set_env("SHORT", "hunter2pw");
    sandbox.set_env("QUEUE", "background-worker");
    sandbox.write("Procfile", "background-worker: echo bad $MY_TOKEN $SHORT; exit 3\n");
    let failed = sandbox.run("start").exits(1).says("background-worker exited").says("bad <secret> <secret>");
    failed.lacks(token).lacks("hunter2pw");
    sandbox.run("down").ok();

    sandbox.write("Procfile", "worker: echo $PORT; exec sleep 1000\n");
    sandbox.run("start --detach").ok().lacks("octoctl forward");

    sandbox.write("Procfile", "web: true\nno process\n");
    sandbox.run("plan").exits(2).says("Procfile:2");
}
