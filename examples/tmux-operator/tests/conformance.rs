use std::sync::Arc;

use octo_core::operator::Context;
use octo_core::testing::conformance::Suite;

#[tokio::test]
async fn it_conforms() -> octo_core::Result<()> {
    let scratch = tempfile::tempdir().unwrap();
    let mut context = Context::new("conformance", scratch.path(), scratch.path().join("state"));
    context.environment = octo_core::Environment::from_process();
    context.environment.set("TMUX_TMPDIR", scratch.path().display().to_string());
    Suite::new(Arc::new(tmux_operator::Tmux), context).run().await
}
