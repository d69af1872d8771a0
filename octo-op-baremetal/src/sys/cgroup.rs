//! Limits on memory, CPU time and processes, through control groups of either version.

use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use octo_core::{Error, Result};

use super::process::pids;
use crate::limits::{Controller, Limits};

/// CPU time is allotted for each period of this many microseconds.
const PERIOD: u64 = 100_000;

/// The groups that this process is in.
pub struct Groups {
    root: PathBuf,
    /// As `/proc/PID/cgroup` has them.
    listing: String,
}

/// Where a group can be made.
#[derive(Debug, PartialEq)]
enum Parent {
    V1(PathBuf),
    V2(PathBuf),
}

impl Controller {
    fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Cpu => "cpu",
            Self::Pids => "pids",
        }
    }
}

impl Groups {
    pub fn own() -> Self {
        Self { root: "/sys/fs/cgroup".into(), listing: fs::read_to_string("/proc/self/cgroup").unwrap_or_default() }
    }

    /// Whether this process could put itself into a group that has this controller.
    pub fn offers(&self, controller: Controller) -> bool {
        self.parent(controller, &[]).is_some()
    }

    /// Puts this process into groups called `name`, with those of `limits` that are [offered](Self::offers).
    pub fn enter(&self, name: &str, limits: &Limits) -> Result<()> {
        let wanted = Vec::from_iter(limits.controllers().filter(|controller| self.offers(*controller)));
        let mut groups = vec![];
        for controller in &wanted {
            let Some(parent) = self.parent(*controller, &wanted) else { continue };
            let (Parent::V1(above) | Parent::V2(above)) = &parent;
            if matches!(parent, Parent::V2(_)) && !lists(above, "cgroup.subtree_control", *controller) {
                set(above, "cgroup.subtree_control", &format!("+{}", controller.name()))?;
            }
            let group = above.join(name);
            fs::create_dir_all(&group).map_err(|cause| Error::io("create", &group, &cause))?;
            settings(&parent, *controller, limits).iter().try_for_each(|(file, value)| set(&group, file, value))?;
            groups.push(group);
        }
        groups.iter().try_for_each(|group| set(group, "cgroup.procs", "0"))
    }

    /// Whether the kernel has killed a process of the groups called `name` for their limit on memory.
    pub fn has_run_out_of_memory(&self, name: &str, limits: &Limits) -> bool {
        let wanted = Vec::from_iter(limits.controllers().filter(|controller| self.offers(*controller)));
        let events = match self.parent(Controller::Memory, &wanted) {
            Some(Parent::V1(above)) => read(&above.join(name), "memory.oom_control"),
            Some(Parent::V2(above)) => read(&above.join(name), "memory.events"),
            None => return false,
        };
        events.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0")
    }

    /// Removes the groups called `name`, in which no process is left.
    pub fn remove(&self, name: &str, limits: &Limits) {
        let own = limits.controllers().filter_map(|controller| self.own_v1(controller)).chain(self.own_v2());
        for group in own {
            let candidates = group.ancestors().take_while(|above| above.starts_with(&self.root));
            candidates.for_each(|above| drop(fs::remove_dir(above.join(name))));
        }
    }

    fn path_in(&self, is_meant: impl Fn(&str) -> bool) -> Option<&str> {
        let mut lines = self.listing.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        lines.find(|(controllers, _)| is_meant(controllers)).map(|(_, path)| path.trim_start_matches('/'))
    }

    fn own_v1(&self, controller: Controller) -> Option<PathBuf> {
        let path = self.path_in(|controllers| controllers.split(',').any(|name| name == controller.name()))?;
        Some(self.root.join(controller.name()).join(path))
    }

    fn own_v2(&self) -> Option<PathBuf> {
        Some(self.root.join(self.path_in(str::is_empty)?))
    }

    /// In version 2 a process is in one group, which must also have the controllers that it is used `with`.
    fn parent(&self, controller: Controller, with: &[Controller]) -> Option<Parent> {
        if let Some(own) = self.own_v1(controller) {
            return Some(own).filter(|own| is_writable(own)).map(Parent::V1);
        }
        let needed = || with.iter().copied().chain([controller]).filter(|other| self.own_v1(*other).is_none());
        let hands_down = |group: &Path| {
            // Only the topmost group, which has no type, may both hold processes and hand controllers down.
            let may_enable = !group.join("cgroup.type").exists() || read(group, "cgroup.procs").is_empty();
            let file = if may_enable { "cgroup.controllers" } else { "cgroup.subtree_control" };
            needed().all(|controller| lists(group, file, controller))
        };
        let own = self.own_v2()?;
        let mut upwards = own.ancestors().take_while(|group| group.starts_with(&self.root));
        upwards.find(|group| is_writable(group) && hands_down(group)).map(|group| Parent::V2(group.to_owned()))
    }
}

/// The processes that are in the same groups as `pid`.
pub fn members_like(pid: i32) -> Vec<i32> {
    let groups = |pid: i32| fs::read_to_string(format!("/proc/{pid}/cgroup")).ok();
    let Some(own) = groups(pid) else { return vec![] };
    pids().filter(|other| groups(*other).as_ref() == Some(&own)).collect()
}

fn settings(parent: &Parent, controller: Controller, limits: &Limits) -> Vec<(&'static str, String)> {
    let memory = limits.memory.unwrap_or_default().to_string();
    // The kernel takes no less than a millisecond.
    let quota = ((limits.cpus.unwrap_or_default() * PERIOD as f64) as u64).max(1000);
    match (controller, parent) {
        (Controller::Memory, Parent::V1(_)) => vec![("memory.limit_in_bytes", memory)],
        (Controller::Memory, Parent::V2(_)) => vec![("memory.max", memory)],
        (Controller::Cpu, Parent::V1(_)) => {
            vec![("cpu.cfs_period_us", PERIOD.to_string()), ("cpu.cfs_quota_us", quota.to_string())]
        }
        (Controller::Cpu, Parent::V2(_)) => vec![("cpu.max", format!("{quota} {PERIOD}"))],
        (Controller::Pids, _) => vec![("pids.max", limits.pids.unwrap_or_default().to_string())],
    }
}

fn is_writable(group: &Path) -> bool {
    [group, &group.join("cgroup.procs")].into_iter().all(|path| access(path, AccessFlags::W_OK).is_ok())
}

fn read(group: &Path, file: &str) -> String {
    fs::read_to_string(group.join(file)).unwrap_or_default()
}

fn lists(group: &Path, file: &str, controller: Controller) -> bool {
    read(group, file).split_whitespace().any(|name| name == controller.name())
}

fn set(group: &Path, file: &str, value: &str) -> Result<()> {
    let path = group.join(file);
    fs::write(&path, value).map_err(|cause| Error::io(&format!("write {value} to"), &path, &cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The files are those of a desktop's version 2 tree, in which the user's manager has no `cpu`.
    #[test]
    fn in_version_2_the_group_goes_beside_the_nearest_that_can_have_its_controllers() {
        let root = tempfile::tempdir().unwrap();
        let tree = [
            ("", "1", "cpu memory pids"),
            ("user.slice", "", "cpu memory pids"),
            ("user.slice/app.slice", "", "memory pids"),
            ("user.slice/app.slice/terminal.scope", "42", "memory pids"),
        ];
        for (path, processes, controllers) in tree {
            let group = root.path().join(path);
            fs::create_dir_all(&group).unwrap();
            for (file, value) in
                [("cgroup.procs", processes), ("cgroup.controllers", controllers), ("cgroup.type", "domain")]
            {
                set(&group, file, value).unwrap();
            }
        }
        let groups = Groups { root: root.path().into(), listing: "0::/user.slice/app.slice/terminal.scope\n".into() };
        let memory = Limits { memory: Some(1 << 20), ..Limits::default() };
        groups.enter("small", &memory).unwrap();
        assert_eq!(read(&root.path().join("user.slice/app.slice/small"), "memory.max"), "1048576");
        assert_eq!(read(&root.path().join("user.slice/app.slice"), "cgroup.subtree_control"), "+memory");

        groups.enter("slow", &Limits { cpus: Some(0.5), ..memory }).unwrap();
        let slow = root.path().join("user.slice/slow");
        assert_eq!(
            ["memory.max", "cpu.max", "cgroup.procs"].map(|file| read(&slow, file)),
            ["1048576", "50000 100000", "0"]
        );
    }
}
