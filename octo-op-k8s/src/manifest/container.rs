//! The container of a service.

use k8s_openapi::api::core::v1::{
    Container, ContainerPort, ExecAction, Lifecycle, LifecycleHandler, ResourceRequirements, SleepAction,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use octo_core::model::{ByteSize, Hook, Service};
use octo_core::operator::{Role, UnitSpec};
use octo_core::text::dns_label;
use octo_core::{Error, Result};

use super::pod::DRAIN;
use super::security::{self, Account};
use super::setup::Setup;
use super::text::Variables;
use super::{Translation, network, quota};
use crate::fields::{any_of, strings, unless_empty};

pub(super) const GPU: &str = "nvidia.com/gpu";

/// What one service adds to a pod.
pub(super) struct Containers {
    pub setup: Option<Container>,
    pub main: Container,
    /// They hold its further checks.
    pub holders: Vec<Container>,
    /// The versions of the files that its set-up lays over volumes.
    pub lays: Vec<String>,
}

impl Translation<'_> {
    pub(super) fn containers(&mut self, member: &UnitSpec) -> Result<Containers> {
        let service = &member.service;
        let image = member.prepared.reference.as_ref().or(service.image.as_ref()).ok_or_else(|| {
            Error::config("it has no `image`").with_hint("push an image to a registry, and name it in `image`")
        })?;
        let mut variables = Variables::of(member);
        for (name, value) in service.variables() {
            self.set_variable(&mut variables, name, value)?;
        }
        let command = self.words(&mut variables, service.entrypoint.as_deref().unwrap_or_default())?;
        let args = self.words(&mut variables, service.command.as_deref().unwrap_or_default())?;
        // An empty `entrypoint` clears the image's, which Kubernetes does only for a `command`.
        let clears = service.entrypoint.as_ref().is_some_and(Vec::is_empty);
        let (command, args) = if clears { (args, vec![]) } else { (command, args) };

        let user = Account::of(member)?.other_than_root().map(|user| user.to_string());
        let mut setup = Setup::new(member, user, self.inputs.is_restricted || security::is_hardened(self.unit));
        let mut mounts = self.mounts(&mut variables, &mut setup)?;
        mounts.extend(self.hosts_file(member, &mut setup));
        mounts.extend(self.scheduled_commands(member));
        let ports = service.container_ports().into_iter().filter(|_| member.identity.role == Role::Service);
        let ports = ports.map(|(port, protocol)| ContainerPort {
            container_port: port.into(),
            protocol: network::spelled(protocol),
            ..ContainerPort::default()
        });
        let mut main = Container {
            name: dns_label(&member.identity.service),
            image: Some(image.clone()),
            image_pull_policy: pull_policy(member, image).map(str::to_owned),
            command: any_of(command),
            args: any_of(args),
            working_dir: service.working_dir.as_ref().map(|dir| dir.to_string_lossy().into_owned()),
            ports: any_of(ports),
            volume_mounts: any_of(mounts),
            resources: unless_empty(self.resources(service)),
            security_context: security::of_container(member, self.inputs.is_restricted)?,
            lifecycle: unless_empty(self.lifecycle(&mut variables)?),
            stdin: service.stdin_open.then_some(true),
            stdin_once: (service.stdin_open && !member.identity.role.is_member()).then_some(true),
            tty: service.tty.then_some(true),
            ..Container::default()
        };
        let holders = self.add_probes(&mut variables, &mut main)?;
        main.env = variables.into_list();
        let lays = std::mem::take(&mut setup.lays);
        Ok(Containers { setup: setup.container(&main), main, holders, lays })
    }

    fn resources(&self, service: &Service) -> ResourceRequirements {
        let limits = service.deploy.resources.limits.clone().unwrap_or_default();
        let reserved = service.deploy.resources.reservations.clone().unwrap_or_default();
        let share = service.cpu_quota.map(|quota| quota as f64 / service.cpu_period.unwrap_or(100_000).max(1) as f64);
        let cores = |cpus: Option<f64>| cpus.filter(|cpus| *cpus > 0.0);
        let bytes = |size: Option<ByteSize>| size.map(|size| size.0 as f64).filter(|bytes| *bytes > 0.0);
        let cpu = cores(reserved.cpus);
        let memory = bytes(reserved.memory.or(service.mem_reservation));
        let quota = &self.scope.quota;
        // A default limit below the reservation would make the pod invalid.
        let cpu_limit = cores(limits.cpus.or(service.cpus).or(share)).or(quota.above_default("cpu", cpu));
        let memory_limit = bytes(limits.memory.or(service.mem_limit)).or(quota.above_default("memory", memory));
        // A request that is left out is taken to be the limit, and a mere cap would then have to be free on a node.
        // An autoscaler measures by the request, so there the cap is the best that is known.
        let is_autoscaled = self.unit.service.octocompose.kubernetes.autoscale.is_some();
        let cpu = cpu.or(cpu_limit.map(|limit| if is_autoscaled { limit } else { limit.min(quota::LEAST_CPU) }));
        let memory = memory.or(memory_limit.map(|limit| limit.min(quota::LEAST_MEMORY)));

        let wanted = reserved.devices.iter().filter(|device| device.capabilities.iter().any(|kind| kind == "gpu"));
        let gpus: i64 = wanted.chain(&service.gpus).map(|device| device.count.unwrap_or(1).max(1)).sum();
        let mut limits = quota::amounts(cpu_limit, memory_limit);
        limits.extend((gpus > 0).then(|| (GPU.to_owned(), Quantity(gpus.to_string()))));
        ResourceRequirements { requests: any_of(quota::amounts(cpu, memory)), limits: any_of(limits), claims: None }
    }

    fn lifecycle(&mut self, variables: &mut Variables) -> Result<Lifecycle> {
        let member = variables.member;
        let service = &member.service;
        let hooks = |hooks: &[Hook]| -> Vec<Vec<String>> {
            hooks.iter().filter(|_| member.identity.role.is_member()).map(hook_command).collect()
        };
        let after_start = hooks(&service.post_start);
        let post_start =
            if after_start.is_empty() { None } else { Some(running(self.all_of(variables, &after_start)?)) };

        let before_stop = hooks(&service.pre_stop);
        let mut lines =
            before_stop.iter().map(|words| self.shell_line(variables, words)).collect::<Result<Vec<_>>>()?;
        let signal = service.stop_signal.as_deref().map(|signal| signal.trim_start_matches("SIG"));
        let is_first_process = !self.shares_processes() && self.unit.service.pid.as_deref() != Some("host");
        if let Some(signal) = signal.filter(|signal| is_first_process && !["TERM", "15"].contains(signal)) {
            // The hook ends with the container. Without a shell it fails, and the usual signal is sent.
            let kill = self.shell_line(variables, &["kill".into(), format!("-{signal}"), "1".into()])?;
            lines.push(format!("{kill} && while sleep 1; do :; done"));
        }
        let pre_stop = match (lines.is_empty(), self.drains()) {
            (true, false) => None,
            (true, true) => {
                Some(LifecycleHandler { sleep: Some(SleepAction { seconds: DRAIN }), ..Default::default() })
            }
            (false, drains) => {
                let drain = if drains { format!("sleep {DRAIN}; ") } else { String::new() };
                Some(running(strings(["/bin/sh", "-c", &format!("{drain}{}", lines.join("; "))])))
            }
        };
        Ok(Lifecycle { post_start, pre_stop, ..Lifecycle::default() })
    }
}

/// A digest never moves, so a node that has the image needs no registry, whatever the tag before it is.
fn pull_policy(member: &UnitSpec, image: &str) -> Option<&'static str> {
    match member.service.pull_policy.as_deref() {
        Some("never") if !image.contains('@') => Some("Never"),
        _ if member.prepared.reference.is_some() => Some("IfNotPresent"),
        Some("always") => Some("Always"),
        Some("never") => Some("Never"),
        Some("missing" | "if_not_present") => Some("IfNotPresent"),
        _ => None,
    }
}

fn running(command: Vec<String>) -> LifecycleHandler {
    LifecycleHandler { exec: Some(ExecAction { command: Some(command) }), ..LifecycleHandler::default() }
}

fn hook_command(hook: &Hook) -> Vec<String> {
    let variables = hook.environment.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_deref()?)));
    crate::exec::wrapped(&hook.command, variables, hook.working_dir.as_deref())
}
