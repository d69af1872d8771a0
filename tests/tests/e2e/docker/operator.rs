//! The operator on its own, without the engine of OctoCompose.

use std::sync::Arc;

use octo_core::testing::conformance::Suite;
use octo_op_docker::Docker;
use octo_tests::{Backend, Sandbox, lab};

#[tokio::test]
async fn conforms() {
    let sandbox = Sandbox::new(Backend::Docker);
    Suite::new(Arc::new(Docker::new()), sandbox.context()).with_image(lab::busybox()).run().await.unwrap();
}
