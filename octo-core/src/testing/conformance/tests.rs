//! The suite on the operator in memory. `tests/tests/e2e/plugin/conformance.rs` plants bugs in a real one.

use super::*;
use crate::ErrorKind;
use crate::operator::Granularity;
use crate::testing::{Fault, Memory};

/// The checks whose units the shell in memory can read.
const IN_MEMORY: &str =
    "apply stop exit-status run inputs logs log-blanks isolation volumes outage restarts exec watch";
const WITH_WORKLOADS: &str = "workloads images health schedules";

fn suite(memory: &Memory, scratch: &tempfile::TempDir, checks: &str) -> Suite {
    let context = Context::new("shop", scratch.path(), scratch.path().join("state"));
    let switch = |is_unavailable| {
        let memory = memory.clone();
        move || {
            memory.set_unavailable(is_unavailable);
            std::future::ready(Ok(()))
        }
    };
    let suite = Suite::new(Arc::new(memory.clone()), context).with_outage(switch(true), switch(false));
    suite.with_image("shell").only(checks.split(' '))
}

fn names(report: &Report, outcome: Outcome) -> Vec<&str> {
    report.with_outcome(outcome).map(|verdict| verdict.check.as_str()).collect()
}

async fn conforms(granularity: Granularity, checks: &str) {
    let memory = Memory::new(granularity);
    let report = suite(&memory, &tempfile::tempdir().unwrap(), checks).report().await.unwrap();
    report.to_result().unwrap();
    assert_eq!(names(&report, Outcome::Passed).len(), checks.split(' ').count() + 1, "{report:#?}");
    assert_eq!(memory.units(), []);
}

#[tokio::test]
async fn memory_conforms_with_replicas_and_with_workloads() {
    let all = format!("{IN_MEMORY} {WITH_WORKLOADS}");
    tokio::join!(conforms(Granularity::Replica, IN_MEMORY), conforms(Granularity::Workload, &all));
}

#[tokio::test]
async fn every_declared_capability_that_is_missing_fails_by_name_and_an_undeclared_one_cannot_be_chosen() {
    let memory = Memory::default().with_capabilities(|can| {
        can.sidecars = true;
        can.create = true;
    });
    let scratch = tempfile::tempdir().unwrap();
    let undeclared = suite(&memory, &scratch, "health run").run().await.unwrap_err();
    assert_eq!(undeclared.message(), "the check `health` can't run: the operator doesn't declare `health`");
    let suite = suite(&memory, &scratch, "sidecars create run");
    let report = suite.report().await.unwrap();
    assert_eq!(names(&report, Outcome::Passed), ["run", "clean-up"]);
    let error = suite.run().await.unwrap_err();
    assert_eq!(error.message(), "conformance checks failed: `create`, `sidecars`");
    assert_eq!(error.details().len(), 2);
    assert_eq!(memory.units(), []);
}

#[tokio::test]
async fn a_call_that_fails_or_hangs_fails_its_check_and_leaves_nothing() {
    for (fault, complaint) in [(Fault::FailAfter, "as the test asked"), (Fault::HangAfter, "didn't return within 2s")] {
        let memory = Memory::default();
        memory.fault_after(1, fault);
        let scratch = tempfile::tempdir().unwrap();
        let error = suite(&memory, &scratch, "apply").with_patience(Duration::from_secs(2)).run().await.unwrap_err();
        assert!(
            error.details()[0].starts_with("apply: `apply`") && error.details()[0].contains(complaint),
            "{error:?}"
        );
        assert_eq!(memory.units(), []);
    }
}

#[tokio::test]
async fn a_suite_that_is_cancelled_in_an_outage_ends_that_and_leaves_nothing() {
    let memory = Memory::default();
    let cancel = Cancel::default();
    let begin = {
        let memory = memory.clone();
        let cancel = cancel.clone();
        move || {
            memory.set_unavailable(true);
            cancel.cancel();
            std::future::pending()
        }
    };
    let scratch = tempfile::tempdir().unwrap();
    let mut suite = suite(&memory, &scratch, "outage").with_cancel(cancel);
    let end = suite.outage.take().unwrap().end;
    let error = suite.with_outage(begin, end).run().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert_eq!(memory.units(), []);
}
