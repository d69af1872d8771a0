//! The real backends: a Docker engine, an image registry and a Kubernetes cluster, as `tests/lab/cluster` starts them.
//!
//! They are named by `OCTO_TEST_KUBECONFIG`, `OCTO_TEST_REGISTRY` and `OCTO_TEST_NODE`. The user's own `KUBECONFIG`
//! is never read. A test that asks for a missing backend fails.

use std::net::UdpSocket;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Outcome, http, run};

/// The engine that tests use.
pub const DOCKER_HOST: &str = "unix:///var/run/docker.sock";

pub(crate) fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("this test needs the lab, and {name} is not set: use tests/run"))
}

/// The kubeconfig of the cluster's administrator.
pub fn kubeconfig() -> PathBuf {
    variable("OCTO_TEST_KUBECONFIG").into()
}

/// The `HOST:PORT` of the registry, which is the same for Docker and the cluster.
pub fn registry() -> String {
    variable("OCTO_TEST_REGISTRY")
}

/// The address of the cluster's node.
pub fn node() -> String {
    variable("OCTO_TEST_NODE")
}

/// The address at which containers and pods reach this host.
pub fn this_host() -> String {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.connect((node(), 9)).unwrap();
    socket.local_addr().unwrap().ip().to_string()
}

/// An image with BusyBox alone.
pub fn busybox() -> String {
    format!("{}/busybox:lab", registry())
}

/// An image with BusyBox, and the [fixture](crate::fixture) at the same path as on this host.
pub fn fixture_image() -> String {
    image("fixture", &[crate::fixture()])
}

/// An image with BusyBox, nginx and the [web server](crate::webserver), each at the same path as on this host.
pub fn web_image() -> String {
    image("webserver", &[crate::webserver(), crate::NGINX.into()])
}

/// An image with BusyBox, and PostgreSQL at the same paths as on this host.
pub fn postgres_image() -> String {
    let home = std::fs::read_dir("/usr/lib/postgresql").unwrap().map(|entry| entry.unwrap().path()).max().unwrap();
    let programs = ["postgres", "initdb", "psql", "pg_isready", "pg_dump", "pg_restore"];
    let mut paths = Vec::from(programs.map(|name| home.join("bin").join(name)));
    paths.extend(["lib/plpgsql.so", "lib/dict_snowball.so"].map(|name| home.join(name)));
    paths.push(PathBuf::from("/usr/share/postgresql").join(home.file_name().unwrap()));
    paths.extend(["/usr/share/zoneinfo/UTC", "/usr/bin/setpriv"].map(PathBuf::from));
    image("chart-postgres", &paths)
}

/// An image in the registry with BusyBox, and these programs or folders with their libraries, at the same paths as
/// on this host. It is built once, and again when one of them changes.
pub fn image(name: &str, paths: &[impl AsRef<Path>]) -> String {
    let stamp = |path: &Path| {
        let file = path.metadata().unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        format!("{path:?} {} {:?}", file.len(), file.modified().unwrap())
    };
    let stamps: String = paths.iter().map(|path| stamp(path.as_ref())).collect();
    let tag = &octo_core::text::sha256(stamps)[..12];
    let building = crate::lock_file(&format!("image-{name}-{tag}"));
    building.lock().unwrap();
    let listed = http::get(&registry(), &format!("/v2/{name}/tags/list")).expect("the lab's registry answers");
    if !listed.text().contains(tag) {
        let mut build = Command::new(crate::repository().join("tests/lab/cluster"));
        run(build.args(["image", &format!("{name}:{tag}")]).args(paths.iter().map(AsRef::as_ref))).ok();
    }
    format!("{}/{name}:{tag}", registry())
}

/// A `docker` command for the local engine, whatever the user's context is.
pub fn docker_command() -> Command {
    let mut command = Command::new("docker");
    command.env("DOCKER_HOST", DOCKER_HOST).env_remove("DOCKER_CONTEXT");
    command
}

/// Runs `docker`.
#[track_caller]
pub fn docker(args: &[&str]) -> Outcome {
    run(docker_command().args(args))
}

/// A `kubectl` command for the cluster.
pub fn kubectl_command() -> Command {
    let mut command = Command::new("kubectl");
    command.env("KUBECONFIG", kubeconfig());
    command
}

/// Runs `kubectl`.
#[track_caller]
pub fn kubectl(args: &[&str]) -> Outcome {
    run(kubectl_command().args(args))
}

/// A volume that is as a new block device is: root's, with `lost+found`, and given to a pod's group by the kubelet.
/// Those of the lab's storage class are plain folders, which only root can give to another user.
pub struct Disk(String);

impl Disk {
    /// The claim `claim` of `namespace` will get it.
    pub fn for_claim(namespace: &str, claim: &str) -> Self {
        let name = format!("{namespace}-{claim}");
        std::fs::create_dir_all(Self::folder(&name).join("lost+found")).unwrap();
        let anywhere =
            serde_json::json!([{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}]);
        let volume = serde_json::json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": name},
            "spec": {
                "capacity": {"storage": "1Gi"},
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": "standard",
                "claimRef": {"namespace": namespace, "name": claim},
                "local": {"path": format!("/tmp/hostpath_pv/{name}")},
                "nodeAffinity": {"required": {"nodeSelectorTerms": anywhere}},
            },
        });
        crate::Running::with_input(kubectl_command().args(["create", "-f", "-"]), volume.to_string().as_bytes())
            .wait()
            .ok();
        Self(name)
    }

    fn folder(name: &str) -> PathBuf {
        kubeconfig().with_file_name("volumes").join(name)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        kubectl(&["delete", "--wait=false", "persistentvolume", &self.0]);
        let _ = std::fs::remove_dir_all(Self::folder(&self.0));
    }
}
