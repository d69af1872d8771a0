//! The libraries in a program that has no `main` of its own, and many runtimes.

// A link into examples/.
mod fixture;
mod handles;
mod scopes;

use octo_core::engine::Scope;
use octo_core::{Engine, Source};
use octo_op_baremetal::{BareMetal, Launcher};
use octo_tests::Sandbox;
use serde_json::json;

fn scope() -> Scope {
    octo_core::scope!(equip)
}

fn equip(engine: Engine) -> Engine {
    octo_plugin::Standard::add_to(engine)
        // What it prints must not disturb the helpers.
        .with_reporter(octo_core::event::Reporter::new(|progress| println!("{progress:?}")))
        .with_operator(BareMetal::new(Launcher::hook()))
        .with_operator(octo_op_docker::Docker::new())
        .with_operator(octo_op_k8s::Kubernetes::new())
}

/// The stack in `text`, on the sandbox's operator.
fn source(sandbox: &Sandbox, text: &str) -> Source {
    let settings = json!({"octoctl": {"operator": sandbox.backend().operator()}});
    Source::in_dir(sandbox.dir()).with_text(sandbox.expand(text)).with_data(settings)
}

/// A runtime as `#[tokio::test]` makes it.
fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}
