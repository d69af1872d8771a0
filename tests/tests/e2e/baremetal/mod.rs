//! The bare-metal operator, against real processes.

mod operator;
mod systemd;

use std::sync::Arc;

use octo_core::operator::UnitSpec;
use octo_op_baremetal::{BareMetal, Launcher};
use octo_tests::Sandbox;

fn launcher() -> Launcher {
    Launcher::helper(octo_tests::fixture().with_file_name("octo-keeper"))
}

fn factory() -> Arc<BareMetal> {
    Arc::new(BareMetal::new(launcher()))
}

fn unit(sandbox: &Sandbox, name: &str, argv: &[&str]) -> UnitSpec {
    let mut unit = UnitSpec::default();
    (unit.identity.name, unit.identity.service, unit.dir) = (name.into(), name.into(), sandbox.dir());
    unit.service.command = Some(argv.iter().map(|word| (*word).to_owned()).collect());
    unit.service.environment.insert("PATH".into(), Some("/usr/bin:/bin".into()));
    unit
}
