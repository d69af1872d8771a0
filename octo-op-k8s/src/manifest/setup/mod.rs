//! A container's set-up: what Docker does for a container before it starts, and Kubernetes doesn't.
//!
//! It is a shell script in an init container of the service's own image, so no other image is needed. It runs again
//! whenever the pod's network is made anew, and then changes nothing that a service has written.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, EnvVar, EnvVarSource, ObjectFieldSelector, SecurityContext, VolumeMount};
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};

use super::quote;
use super::text::escape;
use crate::fields::{any_of, strings};
use crate::names::fit;

/// Ends the name of a set-up's container.
pub(crate) const SUFFIX: &str = "--setup";
/// The variable that holds the pod's address.
pub(super) const POD_ADDRESS: &str = "OCTO_POD_IP";

/// One thing that a set-up does: a function of one of the scripts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Task {
    Fill,
    Give,
    SetFolder,
    Unpack,
    MakeRoom,
    Link,
    Seed,
    Lay,
    Hosts,
}

impl Task {
    /// Its function's name, and the scripts that define that.
    fn function(self) -> (&'static str, &'static [&'static str]) {
        const FILES: &str = include_str!("files.sh");
        const LOCK: &str = include_str!("lock.sh");
        match self {
            Self::Fill => ("fill", &[FILES, LOCK, include_str!("fill.sh")]),
            Self::Give => ("give", &[FILES]),
            Self::SetFolder => ("set_folder", &[FILES]),
            Self::Unpack => ("unpack", &[FILES]),
            Self::MakeRoom => ("make_room", &[FILES]),
            Self::Link => ("make_link", &[FILES]),
            Self::Seed => ("seed", &[FILES]),
            Self::Lay => ("lay", &[FILES, LOCK, include_str!("lay.sh")]),
            Self::Hosts => ("write_hosts", &[include_str!("hosts.sh")]),
        }
    }
}

pub(super) struct Setup {
    /// The image has a shell.
    pub is_possible: bool,
    /// It is possible, and runs as root. Otherwise it runs as the service does.
    pub is_root: bool,
    /// The user of the service, unless that is root.
    user: Option<String>,
    /// What it runs from, if not from the service's image.
    pub image: Option<String>,
    /// The versions of the files that it lays over volumes.
    pub lays: Vec<String>,
    calls: Vec<(Task, Vec<String>)>,
    mounts: Vec<VolumeMount>,
}

impl Setup {
    pub fn new(member: &UnitSpec, user: Option<String>, is_confined: bool) -> Self {
        let is_possible = member.prepared.config.as_ref().is_some_and(|image| image.shell);
        let is_root = is_possible && !is_confined;
        Self { is_possible, is_root, user, image: None, lays: vec![], calls: vec![], mounts: vec![] }
    }

    /// Fails, with the way out, if the service can't do `what` for want of a set-up.
    pub fn require(&self, what: &str, hint: &str) -> Result<()> {
        if self.is_possible {
            return Ok(());
        }
        Err(Error::config(format!("on Kubernetes it needs `/bin/sh` in its image to {what}")).with_hint(hint))
    }

    /// Mounts the whole of a volume, writable, and gives its path.
    pub fn see(&mut self, volume: &VolumeMount) -> String {
        let mount_path = format!("/.octocompose/{}", volume.name);
        if self.mounts.iter().all(|known| known.name != volume.name) {
            self.mounts.push(VolumeMount {
                name: volume.name.clone(),
                mount_path: mount_path.clone(),
                ..Default::default()
            });
        }
        mount_path
    }

    pub fn add(&mut self, task: Task, arguments: &[&str]) {
        self.calls.push((task, strings(arguments.iter().copied())));
    }

    /// Gives `path`, and perhaps all in it, to the service's user, if it is root's.
    pub fn give_to_user(&mut self, path: &str, is_recursive: bool) {
        if let Some(user) = self.user.clone().filter(|_| self.is_root) {
            self.add(Task::Give, &[&user, path, if is_recursive { "all" } else { "top" }]);
        }
    }

    /// Gives a folder in memory the options that Kubernetes has no fields for.
    pub fn set_folder(&mut self, folder: &VolumeMount, mode: Option<&str>, uid: Option<&str>, gid: Option<&str>) {
        if self.is_root && mode.or(uid).or(gid).is_some() {
            let path = self.see(folder);
            let owner = format!("{}:{}", uid.unwrap_or("0"), gid.unwrap_or("0"));
            self.add(Task::SetFolder, &[&path, mode.unwrap_or("1777"), &owner]);
        }
    }

    /// The init container for `main`, unless there is nothing to do.
    pub fn container(self, main: &Container) -> Option<Container> {
        if self.calls.is_empty() {
            return None;
        }
        let needs_root = self.is_root && self.calls.iter().any(|(task, _)| *task != Task::Hosts);
        let as_root = SecurityContext {
            run_as_user: Some(0),
            run_as_group: Some(0),
            run_as_non_root: Some(false),
            allow_privilege_escalation: Some(false),
            ..SecurityContext::default()
        };
        let address = ObjectFieldSelector { api_version: Some("v1".to_owned()), field_path: "status.podIP".to_owned() };
        let value_from = Some(EnvVarSource { field_ref: Some(address), ..EnvVarSource::default() });
        let address = EnvVar { name: POD_ADDRESS.to_owned(), value_from, value: None };
        // Its limits count only where they are above the service's, so with the same ones it takes no further quota.
        let mut resources = main.resources.clone();
        resources.iter_mut().flat_map(|it| &mut it.limits).for_each(|limits| _ = limits.remove(super::container::GPU));
        Some(Container {
            name: format!("{}{SUFFIX}", fit(&main.name, 50)),
            command: Some(strings(["/bin/sh", "-ec", &escape(&self.script())])),
            working_dir: Some("/".to_owned()),
            env: self.calls.iter().any(|(task, _)| *task == Task::Hosts).then(|| vec![address]),
            image: self.image.or_else(|| main.image.clone()),
            image_pull_policy: main.image_pull_policy.clone(),
            volume_mounts: any_of(self.mounts),
            resources,
            security_context: if needs_root { Some(as_root) } else { main.security_context.clone() },
            termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
            ..Container::default()
        })
    }

    fn script(&self) -> String {
        let mut seen = BTreeSet::new();
        let scripts = self.calls.iter().flat_map(|(task, _)| task.function().1).filter(|script| seen.insert(**script));
        let lines = scripts.flat_map(|script| script.lines()).map(str::trim);
        let definitions = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(str::to_owned);
        let call = |(task, arguments): &(Task, Vec<String>)| {
            let words = arguments.iter().map(|argument| quote(argument));
            Vec::from_iter([task.function().0.to_owned()].into_iter().chain(words)).join(" ")
        };
        // An image's own PATH may leave the system's programs out.
        let path = "PATH=$PATH:/usr/bin:/bin".to_owned();
        Vec::from_iter([path].into_iter().chain(definitions).chain(self.calls.iter().map(call))).join("\n")
    }
}
