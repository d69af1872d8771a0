//! Loading, merging and resolving files.

mod cases;
mod docs;
mod fuzz;
mod keys;
mod limits;
mod saved;

use octo_tests::{Backend, Outcome, Sandbox};

fn sandbox() -> Sandbox {
    Sandbox::new(Backend::BareMetal)
}

#[track_caller]
fn show(sandbox: &Sandbox) -> Outcome {
    sandbox.run_bare("-p shop config show --format json")
}
