//! The container of a service.

use octo_core::model::{ByteSize, Hook, Service};
use octo_core::operator::{Role, UnitSpec};
use octo_core::text::dns_label;
use octo_core::{Error, Result};
use serde_json::{Value, json};

use super::pod::DRAIN;
use super::text::Variables;
use super::{Translation, quota, security};
use crate::json::merge;

impl Translation<'_> {
    /// The container of `member`, then those that hold its further checks.
    pub(super) fn containers(&mut self, member: &UnitSpec) -> Result<Vec<Value>> {
        let service = &member.service;
        let image = service.image.as_ref().ok_or_else(|| {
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

        let ports = service.container_ports().into_iter().filter(|_| member.identity.role == Role::Service);
        let ports =
            ports.map(|(port, protocol)| json!({"containerPort": port, "protocol": protocol.as_str().to_uppercase()}));
        let pull_policy = match service.pull_policy.as_deref() {
            Some("always") => Some("Always"),
            Some("never") => Some("Never"),
            Some("missing" | "if_not_present") => Some("IfNotPresent"),
            _ => None,
        };
        let mut container = json!({
            "name": dns_label(&member.identity.service),
            "image": image,
            "imagePullPolicy": pull_policy,
            "command": command,
            "args": args,
            "workingDir": service.working_dir.as_ref().map(|dir| dir.to_string_lossy()),
            "ports": ports.collect::<Vec<_>>(),
            "volumeMounts": self.mounts(&mut variables)?,
            "resources": self.resources(service),
            "securityContext": security::of_container(service)?,
            "lifecycle": self.lifecycle(&mut variables)?,
            "stdin": service.stdin_open.then_some(true),
            "stdinOnce": (service.stdin_open && !member.identity.role.is_member()).then_some(true),
            "tty": service.tty.then_some(true),
        });
        let (probes, holders) = self.probes(&mut variables, &container)?;
        merge(&mut container, &probes);
        container["env"] = variables.into_list().into();
        Ok([vec![container], holders].concat())
    }

    fn resources(&self, service: &Service) -> Value {
        let limits = service.deploy.resources.limits.clone().unwrap_or_default();
        let reserved = service.deploy.resources.reservations.clone().unwrap_or_default();
        let share = service.cpu_quota.map(|quota| quota as f64 / service.cpu_period.unwrap_or(100_000).max(1) as f64);
        let cores = |cpus: Option<f64>| cpus.filter(|cpus| *cpus > 0.0);
        let bytes = |size: Option<ByteSize>| size.map(|size| size.0 as f64).filter(|bytes| *bytes > 0.0);
        let (cpu, memory) = (cores(reserved.cpus), bytes(reserved.memory.or(service.mem_reservation)));
        let quota = &self.scope.quota;
        // A default limit below the reservation would make the pod invalid.
        let cpu_limit = cores(limits.cpus.or(service.cpus).or(share)).or(quota.above_default("cpu", cpu));
        let memory_limit = bytes(limits.memory.or(service.mem_limit)).or(quota.above_default("memory", memory));

        let wanted = reserved.devices.iter().filter(|device| device.capabilities.iter().any(|kind| kind == "gpu"));
        let gpus: i64 = wanted.chain(&service.gpus).map(|device| device.count.unwrap_or(1).max(1)).sum();
        json!({
            "requests": {"cpu": cpu.map(quota::cores), "memory": memory.map(quota::bytes)},
            "limits": {
                "cpu": cpu_limit.map(quota::cores),
                "memory": memory_limit.map(quota::bytes),
                "nvidia.com/gpu": (gpus > 0).then(|| gpus.to_string()),
            },
        })
    }

    fn lifecycle(&mut self, variables: &mut Variables) -> Result<Value> {
        let member = variables.member;
        let service = &member.service;
        let hooks = |hooks: &[Hook]| -> Vec<Vec<String>> {
            hooks.iter().filter(|_| member.identity.role.is_member()).map(hook_command).collect()
        };
        let (after_start, before_stop) = (hooks(&service.post_start), hooks(&service.pre_stop));
        let post_start = if after_start.is_empty() { vec![] } else { self.all_of(variables, &after_start)? };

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
            (true, false) => Value::Null,
            (true, true) => json!({"sleep": {"seconds": DRAIN}}),
            (false, drains) => {
                let drain = if drains { format!("sleep {DRAIN}; ") } else { String::new() };
                json!({"exec": {"command": ["/bin/sh", "-c", format!("{drain}{}", lines.join("; "))]}})
            }
        };
        Ok(json!({"postStart": {"exec": {"command": post_start}}, "preStop": pre_stop}))
    }
}

fn hook_command(hook: &Hook) -> Vec<String> {
    let variables = hook.environment.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_deref()?)));
    crate::exec::wrapped(&hook.command, variables, hook.working_dir.as_deref())
}
