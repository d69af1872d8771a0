//! What the pods of a Stack may not be. The controller creates them, so the cluster can't tell who asked.
//!
//! The rules are those of the baseline Pod Security Standard, and some more against reaching other identities and
//! nodes. They are held against the finished workload, so it makes no difference which key or patch set a field.

use octo_core::{Error, Result};
use serde_json::Value;

use crate::json::{items, text};
use crate::manifest::security::SAFE_SYSCTLS;

/// What container runtimes grant anyway.
const CAPABILITIES: [&str; 13] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];
const VOLUME_KEYS: [&str; 8] =
    ["name", "configMap", "downwardAPI", "emptyDir", "image", "persistentVolumeClaim", "projected", "secret"];
const PROJECTIONS: [&str; 4] = ["clusterTrustBundle", "configMap", "downwardAPI", "secret"];
const HANDLERS: [&str; 5] =
    ["/startupProbe", "/readinessProbe", "/livenessProbe", "/lifecycle/postStart", "/lifecycle/preStop"];

/// The rules for one namespace.
pub(crate) struct Policy {
    namespace: String,
    accounts: Vec<String>,
}

impl Policy {
    /// `allowed` holds service accounts as `NAMESPACE/NAME`.
    pub(super) fn new(namespace: &str, allowed: &[String]) -> Self {
        let own = allowed.iter().filter_map(|account| account.strip_prefix(namespace)?.strip_prefix('/'));
        Self { namespace: namespace.to_owned(), accounts: own.map(str::to_owned).collect() }
    }

    /// Refuses a workload that breaks a rule.
    pub fn admit(&self, service: &str, workload: &Value) -> Result<()> {
        let spec = workload.pointer("/spec/jobTemplate/spec").filter(|_| workload["kind"] == "CronJob");
        let spec = spec.unwrap_or(&workload["spec"]);
        let pod = &spec["template"]["spec"];
        let mut found = Found::default();
        found.workload(workload, spec);
        found.pod(&spec["template"]);
        let containers = ["containers", "initContainers", "ephemeralContainers"].map(|list| items(&pod[list]));
        containers.into_iter().flatten().for_each(|container| found.container(container));
        let refusal = |what: String| {
            Error::config(format!("{service}: a Stack can't set {what}"))
                .with_hint("its pods get nothing of the node; deploy this service with `octoctl start` instead")
        };
        let account = self.forbidden_account(pod).map(|account| {
            Error::config(format!("{service}: a Stack can't use the service account `{account}`")).with_hint(format!(
                "the controller allows it with --allow-service-account {}/{account}",
                self.namespace
            ))
        });
        Error::all(found.0.into_iter().map(refusal).chain(account))
    }

    /// The account that the pod names or gets credentials of, unless it is allowed.
    fn forbidden_account<'a>(&self, pod: &'a Value) -> Option<&'a str> {
        let named = ["serviceAccountName", "serviceAccount"].map(|key| text(&pod[key]));
        let named = named.into_iter().find(|name| !name.is_empty());
        let mut projections = items(&pod["volumes"]).iter().flat_map(|volume| items(&volume["projected"]["sources"]));
        let has_credentials = pod["automountServiceAccountToken"] != false
            || projections.any(|source| keys(source).any(|key| !PROJECTIONS.contains(&key)));
        let account = named.or(has_credentials.then_some("default"))?;
        (!self.accounts.iter().any(|allowed| allowed == account)).then_some(account)
    }
}

/// The forbidden things that were found.
#[derive(Default)]
struct Found(std::collections::BTreeSet<String>);

impl Found {
    fn note(&mut self, is_there: bool, what: &str) {
        self.0.extend(is_there.then(|| what.to_owned()));
    }

    fn fields(&mut self, object: &Value, names: &[&str]) {
        self.0.extend(names.iter().filter(|name| is_set(&object[**name])).map(|name| format!("`{name}`")));
    }

    fn workload(&mut self, workload: &Value, spec: &Value) {
        for metadata in [&workload["metadata"], &spec["template"]["metadata"]] {
            self.fields(metadata, &["finalizers"]);
        }
        self.note(items(&workload["metadata"]["ownerReferences"]).len() > 1, "`ownerReferences`");
        for claim in items(&spec["volumeClaimTemplates"]) {
            self.fields(&claim["spec"], &["volumeName", "selector", "dataSourceRef"]);
        }
    }

    fn pod(&mut self, template: &Value) {
        let pod = &template["spec"];
        self.fields(pod, &["hostNetwork", "hostPID", "hostIPC", "nodeName"]);
        self.note(text(&pod["priorityClassName"]).starts_with("system-"), "a `priorityClassName` of the system");
        let sources = items(&pod["volumes"]).iter().flat_map(keys).filter(|key| !VOLUME_KEYS.contains(key));
        self.0.extend(sources.map(|key| format!("a `{key}` volume")));
        let sysctls = items(&pod["securityContext"]["sysctls"]).iter().map(|sysctl| text(&sysctl["name"]));
        self.0.extend(sysctls.filter(|name| !SAFE_SYSCTLS.contains(name)).map(|name| format!("the sysctl `{name}`")));
        let is_profile = |key: &str| key.starts_with("container.apparmor.security.beta.kubernetes.io/");
        self.note(keys(&template["metadata"]["annotations"]).any(is_profile), "an AppArmor annotation");
        self.security(&pod["securityContext"]);
    }

    fn container(&mut self, container: &Value) {
        self.security(&container["securityContext"]);
        items(&container["ports"]).iter().for_each(|port| self.fields(port, &["hostPort"]));
        // The kubelet would make these requests, from the node's network.
        let mut handlers = HANDLERS.iter().filter_map(|path| container.pointer(path));
        let is_aimed = |handler: &Value| is_set(&handler["httpGet"]["host"]) || is_set(&handler["tcpSocket"]["host"]);
        self.note(handlers.any(is_aimed), "the `host` of a probe or hook");
    }

    fn security(&mut self, context: &Value) {
        self.fields(context, &["privileged", "seLinuxOptions"]);
        self.fields(&context["windowsOptions"], &["hostProcess"]);
        self.note(is_set(&context["procMount"]) && context["procMount"] != "Default", "`procMount`");
        for profile in ["seccompProfile", "appArmorProfile"] {
            self.note(context[profile]["type"] == "Unconfined", &format!("an unconfined `{profile}`"));
        }
        let added = items(&context["capabilities"]["add"]).iter().map(text);
        self.0.extend(added.filter(|name| !CAPABILITIES.contains(name)).map(|name| format!("the capability {name}")));
    }
}

fn is_set(value: &Value) -> bool {
    !value.is_null() && *value != false && *value != 0 && *value != ""
}

fn keys(object: &Value) -> impl Iterator<Item = &str> {
    object.as_object().into_iter().flat_map(|fields| fields.keys()).map(String::as_str)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::json::merge;

    /// What is refused of a plain pod with `patch` over its spec. It is the same in every kind of workload.
    fn refusal(patch: &Value) -> Option<String> {
        let mut pod = json!({"automountServiceAccountToken": false, "containers": [{"name": "web"}]});
        merge(&mut pod, patch);
        let spec = json!({"template": {"spec": pod}});
        let policy = Policy::new("shop", &["shop/reader".into(), "other/writer".into(), "shop-2/admin".into()]);
        let [direct, scheduled] =
            [json!({"kind": "Job", "spec": spec}), json!({"kind": "CronJob", "spec": {"jobTemplate": {"spec": spec}}})]
                .map(|workload| policy.admit("web", &workload).err().map(|error| error.message().to_owned()));
        assert_eq!(direct, scheduled);
        direct
    }

    #[test]
    fn nothing_of_the_node_and_no_other_identity_is_admitted() {
        let in_container = |mut part: Value| {
            part["name"] = "helper".into();
            json!({"initContainers": [part]})
        };
        let token = json!({"name": "v", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}});
        for (patch, named) in [
            (json!({"hostNetwork": true}), "`hostNetwork`"),
            (json!({"hostPID": true}), "`hostPID`"),
            (json!({"hostIPC": true}), "`hostIPC`"),
            (json!({"nodeName": "one"}), "`nodeName`"),
            (json!({"priorityClassName": "system-node-critical"}), "`priorityClassName`"),
            (json!({"volumes": [{"name": "v", "hostPath": {"path": "/data"}}]}), "`hostPath` volume"),
            (json!({"volumes": [{"name": "v", "nfs": {}}]}), "`nfs` volume"),
            (json!({"securityContext": {"sysctls": [{"name": "kernel.msgmax"}]}}), "`kernel.msgmax`"),
            (json!({"securityContext": {"seccompProfile": {"type": "Unconfined"}}}), "`seccompProfile`"),
            (in_container(json!({"securityContext": {"privileged": true}})), "`privileged`"),
            (in_container(json!({"securityContext": {"procMount": "Unmasked"}})), "`procMount`"),
            (in_container(json!({"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}})), "NET_ADMIN"),
            (in_container(json!({"ports": [{"hostPort": 80}]})), "`hostPort`"),
            (in_container(json!({"lifecycle": {"preStop": {"httpGet": {"host": "db"}}}})), "`host`"),
            (json!({"serviceAccountName": "writer"}), "`writer`"),
            (json!({"serviceAccount": "admin"}), "`admin`"),
            (json!({"automountServiceAccountToken": null}), "`default`"),
            (json!({"volumes": [token]}), "`default`"),
        ] {
            assert!(refusal(&patch).is_some_and(|message| message.contains(named)), "{patch}: {:?}", refusal(&patch));
        }
        for patch in [
            json!({"hostNetwork": false, "nodeSelector": {"disk": "ssd"}, "volumes": [{"name": "v", "emptyDir": {}}]}),
            json!({"serviceAccountName": "reader", "automountServiceAccountToken": null, "volumes": [token]}),
            in_container(json!({"securityContext": {"capabilities": {"add": ["CHOWN"], "drop": ["ALL"]}}})),
        ] {
            assert_eq!(refusal(&patch), None);
        }
    }
}
