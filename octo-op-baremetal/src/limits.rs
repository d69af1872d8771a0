//! How much memory, CPU time and processes a service may use.

use octo_core::model::Service;
use octo_core::operator::Finding;
use serde::{Deserialize, Serialize};

use crate::sys::cgroup::Groups;

/// The keys that set them.
pub const KEYS: [&str; 4] = ["cpus", "deploy.resources.limits", "mem_limit", "pids_limit"];

/// Unset means no limit.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// In bytes.
    pub memory: Option<i64>,
    pub cpus: Option<f64>,
    pub pids: Option<i64>,
}

#[derive(Clone, Copy)]
pub enum Controller {
    Memory,
    Cpu,
    Pids,
}

impl Limits {
    pub fn of(service: &Service) -> Self {
        let limits = service.deploy.resources.limits.clone().unwrap_or_default();
        Self {
            memory: limits.memory.or(service.mem_limit).map(|size| size.0).filter(|bytes| *bytes > 0),
            cpus: limits.cpus.or(service.cpus).filter(|cpus| *cpus > 0.0),
            pids: limits.pids.or(service.pids_limit).filter(|count| *count > 0),
        }
    }

    /// Those that it takes to enforce them.
    pub fn controllers(&self) -> impl Iterator<Item = Controller> + use<> {
        let memory = self.memory.map(|_| Controller::Memory);
        [memory, self.cpus.map(|_| Controller::Cpu), self.pids.map(|_| Controller::Pids)].into_iter().flatten()
    }
}

/// A warning for each limit of the service that the built-in supervisor can't enforce here.
pub fn unenforced(name: &str, service: &Service) -> Vec<Finding> {
    let warn = |controller| {
        let (what, key, is_set) = match controller {
            Controller::Memory => ("memory", "mem_limit", service.mem_limit.is_some()),
            Controller::Cpu => ("CPU time", "cpus", service.cpus.is_some()),
            Controller::Pids => ("processes", "pids_limit", service.pids_limit.is_some()),
        };
        let path = ["services", name, if is_set { key } else { "deploy" }];
        let message = format!("{name}: its limit on {what} is ignored, as this user can make no cgroup for it");
        Finding::warning(
            &path,
            message,
            "run as root, under `systemd-run --user --scope`, or with `supervisor: systemd`",
        )
    };
    Limits::of(service).controllers().filter(|controller| !Groups::own().offers(*controller)).map(warn).collect()
}
