use futures::executor::block_on;
use futures::{StreamExt, TryStreamExt};
use octo_core::engine::ApplyOptions;
use octo_core::operator::LogOptions;
use octo_core::{Engine, ErrorKind};
use octo_tests::{Backend, Sandbox, eventually, eventually_eq, on_every_backend};
use serde_json::json;

use super::{runtime, scope, source};

on_every_backend!(a_handle_outlives_its_first_runtime_and_data_stays_text);

fn a_handle_outlives_its_first_runtime_and_data_stays_text(backend: Backend) {
    const TEXT: &str = "pa$word $HOME ${X:?} $$ $(id) {{.projectID}}";
    let sandbox = Sandbox::new(backend);
    let stack = r#"
        services:
          app:
            image: "@BUSYBOX@"
            command: [sh, -c, 'trap exit TERM; echo "$$TEXT"; while sleep 0.1; do :; done']
    "#;
    let source = source(&sandbox, stack).with_data(json!({"services": {"app": {"environment": {"TEXT": TEXT}}}}));
    let engine = scope().with_environment(sandbox.context().environment).engine().unwrap();

    // One runtime stays, and is never driven again. The next is dropped, and the rest has none.
    let idle = runtime();
    let project = idle.block_on(engine.load(&source)).unwrap();
    idle.block_on(project.apply(&ApplyOptions::default())).unwrap();
    let deployment = project.deployment();
    let mut options = LogOptions::default();
    options.follow = true;
    let mut lines = runtime().block_on(deployment.logs(&[], &options)).unwrap();
    assert_eq!(String::from_utf8_lossy(&block_on(lines.try_next()).unwrap().unwrap().line.bytes), TEXT);
    let status = block_on(deployment.watch_status(&[]).next()).unwrap().unwrap();
    assert_eq!(status.services[0].state.as_str(), "running");
    block_on(deployment.down(true)).unwrap();
    assert!(block_on(deployment.status(&[])).unwrap().services.iter().all(|it| it.instances.is_empty()));
}

#[test]
fn an_agent_in_the_process_comes_back_whenever_a_change_needs_it() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let engine = scope().with_environment(sandbox.context().environment).engine().unwrap();
    let checked = r#"
        services:
          app:
            command: [sh, -c, 'echo >>starts; touch well; exec sleep 1000']
            healthcheck: {test: [CMD, test, -e, well], interval: 50ms, retries: 2, start_period: 60s}
            octocompose: {onUnhealthy: restart}
    "#;
    let apply = |text| {
        let project = block_on(engine.load(&source(&sandbox, text))).unwrap();
        block_on(project.apply(&ApplyOptions::default())).unwrap();
        project
    };
    for _ in 0..2 {
        let project = apply(checked);
        let before = sandbox.read("starts").len();
        // Until the agent has seen a pass, a failure counts as part of the start.
        eventually("the agent restarts it", || {
            let _ = std::fs::remove_file(sandbox.path("well"));
            std::thread::sleep(std::time::Duration::from_millis(500));
            sandbox.read("starts").len() > before || std::fs::write(sandbox.path("well"), "").is_err()
        });
        assert!(!sandbox.processes().iter().any(|(_, command)| command.contains(" agent ")));
        apply("services: {app: {command: [sleep, '1000']}}");
        eventually_eq("the agent ends", false, || project.deployment().dir().join("agent.socket").exists());
    }
}

#[test]
fn a_missing_plugin_is_an_error_at_load() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let launcher = octo_op_baremetal::Launcher::hook();
    let engine = Engine::new(sandbox.context().environment).unwrap();
    let engine = engine.with_operator(octo_op_baremetal::BareMetal::new(launcher));
    let cases = [
        ("    octocompose: {health: [{tool: check-tcp, args: ['80']}]}", "built-in checks", 4),
        ("    octocompose: {init: [{tool: check-server-url, args: ['https://a.test']}]}", "over TLS", 4),
        ("    expose: [80]\n    scale: 2", "the front", 2),
        ("octoctl:\n  notify: [{webhook: 'http://127.0.0.1/'}]", "webhooks", 5),
        ("secrets:\n  key: {tool: vault-client, args: [a]}", "Vault", 5),
    ];
    for (rest, lacking, line) in cases {
        let text = format!("services:\n  app:\n    command: [app, '{{{{.service.name}}}}']\n{rest}");
        let error = block_on(engine.load(&source(&sandbox, &text))).unwrap_err();
        assert_eq!((error.kind(), error.place().unwrap().line), (ErrorKind::Unsupported, line), "{error:?}");
        let unwrapped = format!("{error:?}");
        assert!(unwrapped.starts_with("this program can't") && unwrapped.contains(lacking), "{unwrapped}");
        assert!(unwrapped.ends_with("hint: give the engine `octo_plugin::Standard`"), "{unwrapped}");
    }
}
