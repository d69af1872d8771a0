//! The Kubernetes controller in the lab's cluster, installed as `octoctl controller manifests` says.

use std::sync::Once;

use serde_json::Value;

use crate::{Backend, Outcome, Running, Sandbox, eventually_ok, lab, octoctl, run};

/// A controller of its own for the namespace of a sandbox. Dropping it removes both.
pub struct Installed {
    /// Its namespace holds the Stacks.
    pub sandbox: Sandbox,
    /// The controller's own namespace.
    pub home: String,
}

impl Installed {
    /// Runs `replicas` pods that watch the sandbox's namespace. `flags` are further ones of `manifests`.
    pub fn new(replicas: u32, flags: &str) -> Self {
        Self::with_flags(replicas, &format!("--watch=@PROJECT@ {flags}"))
    }

    /// As [`Installed::new`] with only `flags`, which must keep it away from other tests' Stacks.
    pub fn with_flags(replicas: u32, flags: &str) -> Self {
        let sandbox = Sandbox::new(Backend::Kubernetes);
        let installed = Self { home: format!("{}-system", sandbox.project()), sandbox };
        let Self { sandbox, home } = &installed;
        let image = if replicas == 0 { lab::busybox() } else { lab::image("octoctl", &[octoctl()]) };
        let line = sandbox.expand(&format!("controller manifests --namespace={home} --image={image} {flags}"));
        let printed = sandbox.run_bare(&line).ok().stdout;
        let (definitions, rest): (Vec<_>, Vec<_>) =
            printed.split("---\n").partition(|document| document.contains("kind: CustomResourceDefinition"));
        define(&definitions.join("---\n"));
        sandbox.kubectl(&["create", "namespace", sandbox.project()]).ok();
        // In the lab's image a program has the path that it has on this host.
        let rest = rest.join("---\n").replace("- octoctl\n", &format!("- {}\n", octoctl().display()));
        kubectl_with(&["create", "-f", "-"], &rest.replace("replicas: 2\n", &format!("replicas: {replicas}\n"))).ok();
        installed
    }

    /// Runs `kubectl apply` in the sandbox's namespace on [expanded](Sandbox::expand) text.
    pub fn apply(&self, text: &str) -> Outcome {
        kubectl_with(&["--namespace", self.sandbox.project(), "apply", "-f", "-"], &self.sandbox.expand(text))
    }

    /// An object of the sandbox's namespace, such as `stack/shop`.
    #[track_caller]
    pub fn get(&self, object: &str) -> Value {
        self.sandbox.kubectl(&["get", object, "-o", "json"]).ok().json()
    }

    /// Runs `kubectl` in the controller's own namespace.
    #[track_caller]
    pub fn at_home(&self, args: &[&str]) -> Outcome {
        run(lab::kubectl_command().args(["--namespace", &self.home]).args(args))
    }

    /// The process of one of its pods. The lab's node is this host.
    #[track_caller]
    pub fn process_of(&self, pod: &str) -> u32 {
        let holds = |pid: u32, file: &str, entry: String| {
            let content = std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
            content.split(|byte| *byte == 0).any(|found| found == entry.as_bytes())
        };
        let is_it = |pid: &u32| {
            holds(*pid, "cmdline", format!("--namespace={}", self.home))
                && holds(*pid, "environ", format!("HOSTNAME={pod}"))
        };
        let pids =
            std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let [pid] = pids.filter(is_it).collect::<Vec<_>>()[..] else { panic!("{pod} has not exactly one process") };
        pid
    }

    /// The name of the pod that holds the Lease, or held it last.
    #[track_caller]
    pub fn leader(&self) -> String {
        let holder = r"jsonpath={.items[0].metadata.annotations.octocompose\.dev/holder}";
        eventually_ok("a pod leads", || {
            let found = self.at_home(&["get", "leases", "-o", holder]);
            if found.code == 0 && !found.stdout.is_empty() { Ok(found.stdout) } else { Err(found) }
        })
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        let kubectl = |namespace: &str, line: &str| {
            let output = lab::kubectl_command().args(["--namespace", namespace]).args(line.split(' ')).output();
            output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
        };
        let (home, project) = (self.home.as_str(), self.sandbox.project());
        if std::thread::panicking() {
            let log = kubectl(home, "logs --prefix --tail=60 -l app.kubernetes.io/name=octocompose-controller");
            let (stacks, own) = ("get stacks,stackactions,pods -o wide", "get pods,events");
            eprintln!("{}{}{log}", kubectl(project, stacks), kubectl(home, own));
        }
        // A finalizer would keep its namespace for ever, and a Stack that is being deleted can't get a new one.
        kubectl(home, "delete --wait=false deployment octocompose-controller");
        kubectl(project, "delete --wait=false stacks --all");
        for stack in kubectl(project, "get stacks -o name").lines() {
            kubectl(project, &format!(r#"patch {stack} --type=merge -p {{"metadata":{{"finalizers":null}}}}"#));
        }
        kubectl(
            home,
            &format!("delete --ignore-not-found clusterrole,clusterrolebinding octocompose-controller:{home}"),
        );
    }
}

/// The definitions belong to the whole cluster, so they are applied once, and stay.
fn define(definitions: &str) {
    static DEFINED: Once = Once::new();
    DEFINED.call_once_force(|_| {
        let turn = crate::lock_file("controller-definitions");
        turn.lock().unwrap();
        kubectl_with(&["apply", "--server-side", "-f", "-"], definitions).ok();
        eventually_ok("the cluster serves Stacks", || {
            let listed = lab::kubectl(&["get", "stacks,stackactions"]);
            if listed.code == 0 { Ok(()) } else { Err(listed) }
        });
    });
}

fn kubectl_with(args: &[&str], input: &str) -> Outcome {
    Running::with_input(lab::kubectl_command().args(args), input.as_bytes()).wait()
}
