//! Schedules. One whose command runs in an instance is a CronJob of kubectl, with an account that may do just that.

use k8s_openapi::ByteString;
use k8s_openapi::api::batch::v1::{CronJob, CronJobSpec, JobSpec, JobTemplateSpec};
use k8s_openapi::api::core::v1::{
    Capabilities, Container, KeyToPath, PodSpec, PodTemplateSpec, Secret, SecretProjection, SecurityContext,
    ServiceAccount, VolumeMount, VolumeProjection,
};
use k8s_openapi::api::rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject};
use kube::api::ObjectMeta;
use octo_core::operator::{Command, UnitSpec};
use octo_core::text::dns_label;
use octo_core::{Result, deferred};
use serde_json::json;

use super::mounts::private_name;
use super::text::escape;
use super::{Manifest, Manifests, Translation, identities, pod, seconds, security};
use crate::exec::{KILL_MARKED, script, wrapped};
use crate::fields::{required, strings};
use crate::names::{SHORT_NAME, Scope, UNITS, annotate, fit};

/// Where an instance has the scheduled commands that hold a secret. The words of an exec are in the audit log.
const COMMANDS: &str = "/run/octocompose-schedules";
const COMMAND_KEY: &str = "command";
/// How long a run's pod gets beyond the command's own time, to be started and to connect.
const ALLOWANCE: i64 = 120;

pub(super) fn cron_job(mut metadata: ObjectMeta, unit: &UnitSpec, mut job: JobSpec) -> CronJob {
    metadata.name = metadata.name.map(|name| fit(&name, SHORT_NAME));
    // A run that never ended would keep all later ones from starting.
    job.active_deadline_seconds = job.active_deadline_seconds.or(unit.timeout.map(|span| seconds(span.0).into()));
    let spec = CronJobSpec {
        schedule: unit.schedule.clone().unwrap_or_default(),
        time_zone: Some("Etc/UTC".to_owned()),
        concurrency_policy: Some("Forbid".to_owned()),
        job_template: JobTemplateSpec { spec: Some(job), metadata: None },
        ..CronJobSpec::default()
    };
    CronJob { metadata, spec: required(spec), status: None }
}

fn command_secret(scope: &Scope, schedule: &str) -> String {
    format!("{}--command", scope.name(schedule))
}

pub(super) fn in_instance(scope: &Scope, unit: &UnitSpec, command: &Command) -> Result<Manifests> {
    let name = scope.name(&unit.identity.name);
    let meta = |name: &str| scope.meta(name, Some(&unit.identity));
    // No account that a user has made for a service can have this name.
    let account = format!("{name}--exec");
    let service = scope.service_name(unit.service.network_owner().unwrap_or(&unit.identity.service));
    let mut parts = rights(meta(&account), &service);

    let mut words = if command.sensitive {
        let text = format!("octo_nl='\n'\n{}", deferred::masked(&script(command, false)));
        let data = Some([(COMMAND_KEY.to_owned(), ByteString(text.into_bytes()))].into());
        let secret = Secret { metadata: meta(&command_secret(scope, &unit.identity.name)), data, ..Secret::default() };
        parts.push(Manifest::of(&secret));
        strings(["/bin/sh", &format!("{COMMANDS}/{name}")])
    } else {
        wrapped(&command.argv, command.env.iter().map(|(name, value)| (name.as_str(), value.as_str())), None)
    };
    if let Some(limit) = command.timeout {
        words = with_limit(words, seconds(limit.0));
    }
    let container = dns_label(&unit.identity.service);
    let exec = strings(["exec", &format!("service/{service}"), "--container", &container, "--"]);
    let kubectl = Container {
        name: container,
        image: Some(scope.kubectl_image.clone()),
        args: Some(exec.iter().chain(&words).map(|word| escape(&deferred::masked(word))).collect()),
        security_context: Some(SecurityContext {
            run_as_user: Some(65532),
            run_as_non_root: Some(true),
            allow_privilege_escalation: Some(false),
            capabilities: Some(Capabilities { drop: Some(strings(["ALL"])), add: None }),
            ..SecurityContext::default()
        }),
        ..Container::default()
    };
    let spec = PodSpec {
        containers: vec![kubectl],
        restart_policy: Some("Never".to_owned()),
        service_account_name: Some(account),
        enable_service_links: Some(false),
        image_pull_secrets: pod::pull_secrets(unit),
        security_context: Some(security::usual_pod()),
        ..PodSpec::default()
    };
    let job = JobSpec {
        template: PodTemplateSpec { metadata: Some(pod::marks(scope, unit)), spec: Some(spec) },
        backoff_limit: Some(0),
        active_deadline_seconds: command.timeout.map(|limit| i64::from(seconds(limit.0)) + ALLOWANCE),
        ..JobSpec::default()
    };
    let mut metadata = meta(&name);
    annotate(&mut metadata, UNITS, json!(identities(unit)).to_string());
    Ok(Manifests {
        claims: vec![],
        parts,
        workload: Manifest::of(&cron_job(metadata, unit, job)),
        claim_templates: vec![],
    })
}

/// `words` under a shell that kills all their processes after `limit` seconds. The end of the CronJob's pod ends none.
fn with_limit(words: Vec<String>, limit: i32) -> Vec<String> {
    let script = format!(
        r#"kill=$0 mark=OCTO_RUN=$$.$(date +%s)
(sleep {limit} && /bin/sh -c "$kill" "$mark") >/dev/null 2>&1 &
timer=$!
(export "$mark"; exec "$@")
status=$?
kill $timer 2>/dev/null
exit $status"#
    );
    [strings(["/bin/sh", "-c", &script, KILL_MARKED]), words].concat()
}

/// An account that may run commands in pods, and find those of `service`. A role can't choose pods by their labels.
fn rights(metadata: ObjectMeta, service: &str) -> Vec<Manifest> {
    let rule = |resource: &str, verbs: &[&str]| PolicyRule {
        api_groups: Some(strings([""])),
        resources: Some(strings([resource])),
        verbs: strings(verbs.iter().copied()),
        ..PolicyRule::default()
    };
    let own_service = PolicyRule { resource_names: Some(strings([service])), ..rule("services", &["get"]) };
    let rules = vec![own_service, rule("pods", &["get", "list", "watch"]), rule("pods/exec", &["get", "create"])];
    let name = metadata.name.clone().unwrap_or_default();
    let subject = Subject {
        kind: "ServiceAccount".to_owned(),
        name: name.clone(),
        namespace: metadata.namespace.clone(),
        api_group: None,
    };
    let role_ref =
        RoleRef { api_group: required("rbac.authorization.k8s.io".to_owned()), kind: "Role".to_owned(), name };
    vec![
        Manifest::of(&ServiceAccount { metadata: metadata.clone(), ..ServiceAccount::default() }),
        Manifest::of(&Role { metadata: metadata.clone(), rules: Some(rules) }),
        Manifest::of(&RoleBinding { metadata, role_ref, subjects: Some(vec![subject]) }),
    ]
}

impl Translation<'_> {
    /// The mount in which an instance finds its schedules' secret commands. They change without a new pod.
    pub(super) fn scheduled_commands(&mut self, member: &UnitSpec) -> Option<VolumeMount> {
        let source = |schedule: &String| {
            let item = KeyToPath { key: COMMAND_KEY.to_owned(), path: self.scope.name(schedule), ..Default::default() };
            let name = command_secret(self.scope, schedule);
            let secret = Some(SecretProjection { name, items: Some(vec![item]), optional: Some(true) });
            VolumeProjection { secret, ..VolumeProjection::default() }
        };
        let sources = crate::fields::any_of(member.secret_schedules.iter().map(source))?;
        let mount = self.projected(private_name("schedules", member, COMMANDS), sources);
        Some(VolumeMount { mount_path: COMMANDS.to_owned(), ..mount })
    }
}
