//! The operator and its store, used as a library.

use std::sync::Arc;

use octo_core::ErrorKind;
use octo_core::operator::OperatorFactory;
use octo_core::testing::conformance::Suite;
use octo_op_k8s::Kubernetes;
use octo_tests::{Backend, Sandbox, lab};

#[tokio::test(flavor = "multi_thread")]
async fn conforms() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    Suite::new(Arc::new(Kubernetes::new()), sandbox.context()).with_image(lab::busybox()).run().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_lock_outwaits_a_dead_holder_and_tells_when_it_is_taken() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    let open = async || Kubernetes::new().open(&sandbox.context()).await.unwrap().store().unwrap();
    let (first, second) = (open().await, open().await);
    assert_eq!(first.get("history").await.unwrap(), None);
    lab::kubectl(&["get", "namespace", sandbox.project()]).exits(1);

    let lock = first.lock("start on one").await.unwrap();
    let refusal = second.lock("start on two").await.err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::Locked);
    assert!(refusal.message().contains("start on one"), "{refusal}");

    // This holder never renews, as one that was killed.
    let lease = format!("lease/octocompose.{}.lock", sandbox.project());
    sandbox.kubectl(&["patch", &lease, "--type=merge", "-p", r#"{"spec": {"holderIdentity": "dead"}}"#]).ok();
    lock.lost().await;
    second.lock("start on two").await.unwrap().release().await;

    let content = "a line that compresses well\n".repeat(100_000);
    first.put("history", content.as_bytes()).await.unwrap();
    assert_eq!(second.get("history").await.unwrap().unwrap(), content.as_bytes());
}
