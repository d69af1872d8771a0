//! A program that embeds the engine, runs the agent as a task, and has no hook for fronts.

use octo_core::engine::ApplyOptions;
use octo_core::{Engine, Source};
use octo_op_baremetal::{BareMetal, Launcher};
use octo_tests::{Backend, Traffic, on_this_host};

use super::{Site, fronts, version_at};

on_this_host!(an_agent_that_is_a_task_runs_the_front_itself);

fn an_agent_that_is_a_task_runs_the_front_itself(backend: Backend) {
    let mut site = Site::on(backend);
    site.rest = format!("octoctl: {{operator: {}}}\n", backend.operator());
    let launcher = Launcher::helper(octo_tests::fixture().with_file_name("octo-keeper"));
    let engine = Engine::new(site.sandbox.context().environment).unwrap();
    let plugins = octo_plugin::Standard::new(engine.environment(), engine.state_dir());
    let engine = engine
        .with_plugins(plugins)
        .with_operator(BareMetal::new(launcher))
        .with_operator(octo_op_docker::Docker::new());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let load = |version: &str| {
        site.write(version);
        runtime.block_on(engine.load(&Source::in_dir(site.sandbox.dir()))).unwrap()
    };

    let first = load("v1");
    let deployment = first.deployment().clone();
    let agent = runtime.spawn(async move { deployment.run_agent().await });
    runtime.block_on(first.apply(&ApplyOptions::default())).unwrap();
    let traffic = Traffic::on(&site.address(), &site.address());
    runtime.block_on(load("v2").apply(&ApplyOptions::default())).unwrap();
    assert_eq!(version_at(&site.address()), "v2");
    traffic.finish().assert_none_lost();
    assert!(fronts(&site.sandbox).is_empty());

    runtime.block_on(first.deployment().down(false)).unwrap();
    runtime.block_on(agent).unwrap().unwrap();
    assert!(std::net::TcpStream::connect(site.address()).is_err());
}
