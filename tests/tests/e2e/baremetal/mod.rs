//! The bare-metal operator, against real processes.

mod operator;

use std::sync::Arc;

use octo_op_baremetal::{BareMetal, Launcher};

fn launcher() -> Launcher {
    Launcher::helper(octo_tests::fixture().with_file_name("octo-keeper"))
}

fn factory() -> Arc<BareMetal> {
    Arc::new(BareMetal::new(launcher()))
}
