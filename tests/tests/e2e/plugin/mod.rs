//! Tools, downloads, signatures, secret stores, charts and executable operators.

mod actions;
mod charts;
mod checks;
mod conformance;
mod install;
mod notify;
mod operators;
pub mod publisher;
mod publishing;
mod relations;
mod replies;
mod secrets;
mod signatures;
mod steps;
mod tools;
mod users;
mod vault;
mod versions;

use std::fmt::Debug;

use octo_core::Error;
use octo_plugin::Standard;
use octo_tests::Sandbox;
use serde_json::Value;

/// The plugins as `octoctl` makes them in `sandbox`.
fn plugins(sandbox: &Sandbox) -> Standard {
    Standard::new(&sandbox.context().environment, &sandbox.state_dir())
}

pub fn wait<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: std::sync::LazyLock<tokio::runtime::Runtime> = std::sync::LazyLock::new(|| {
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
    });
    RUNTIME.block_on(work)
}

fn from_json<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// Asserts that `result` is an error whose report holds `text`.
#[track_caller]
pub fn refused<T: Debug>(result: Result<T, Error>, text: &str) -> Error {
    let error = result.expect_err(text);
    assert!(error.report(false).contains(text), "no {text:?} in:\n{}", error.report(false));
    error
}

/// This host's key under `binary`.
fn platform() -> String {
    let (os, arch) = octo_core::model::platform();
    format!("{os}_{arch}")
}

/// The first fenced block of a page under `docs/` that holds `text`.
pub fn example(page: &str, text: &str) -> String {
    let page = std::fs::read_to_string(octo_tests::repository().join("docs").join(page)).unwrap();
    let block = page.split("```").skip(1).step_by(2).find(|block| block.contains(text)).expect(text);
    block.split_once('\n').unwrap().1.to_owned()
}

/// Puts an executable on the sandbox's PATH.
pub fn put_on_path(sandbox: &mut Sandbox, name: &str, script: &str) {
    sandbox.script(&format!("bin/{name}"), script);
    sandbox.set_env("PATH", format!("{}:{}", sandbox.path("bin").display(), std::env::var("PATH").unwrap()));
}
