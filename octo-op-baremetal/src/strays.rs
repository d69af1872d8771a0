//! Finds the processes that use a project's volumes, and that the chosen supervisor has no record of.
//!
//! Records can be lost, so each process carries the evidence: a huge soft limit on real-time CPU use, which it never
//! reaches and its descendants inherit. One part of the number stands for the folder of its volumes, and the other
//! for the records that it was started from. A process without that tag is found through its keeper, while that lives.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use octo_core::operator::{Stray, Unit};
use octo_core::{Error, Result, files, text};

use crate::factory::Supervisor;
use crate::sys::process::{has_ended, pids, tag_on};
use crate::sys::supervisor::children_of_lost_keeper;

const RECORDS_BITS: u32 = 28;
const RECORDS_DIGITS: usize = RECORDS_BITS as usize / 4;

/// The tags of one project's processes.
#[derive(Clone)]
pub struct Tags {
    project: String,
    state_dir: PathBuf,
    /// What all of them share.
    volumes: u64,
}

impl Tags {
    pub fn new(project: &str, state_dir: &Path, volumes: &Path) -> Self {
        let digest = text::sha256(volumes.as_os_str().as_encoded_bytes());
        let volumes = u64::from_str_radix(&digest[..8], 16).unwrap_or(0) | 1 << 33;
        Self { project: project.to_owned(), state_dir: state_dir.to_owned(), volumes }
    }

    /// A link whose text is a random number. It lies among the records, so it is lost and restored with them.
    fn link(&self, supervisor: Supervisor) -> PathBuf {
        self.state_dir.join(supervisor.folder()).join(".tag")
    }

    fn existing(&self, supervisor: Supervisor) -> Option<u64> {
        let number = u64::from_str_radix(std::fs::read_link(self.link(supervisor)).ok()?.to_str()?, 16).ok()?;
        Some(self.volumes << RECORDS_BITS | number)
    }

    /// The tag for the processes of `supervisor`.
    pub fn of(&self, supervisor: Supervisor) -> Result<u64> {
        if let Some(tag) = self.existing(supervisor) {
            return Ok(tag);
        }
        let link = self.link(supervisor);
        files::create_private_dir(&self.state_dir.join(supervisor.folder()))?;
        // Another command may be quicker, and then its number holds.
        let made = symlink(text::random(RECORDS_DIGITS, "0123456789abcdef"), &link);
        let unreadable = || made.err().unwrap_or_else(|| std::io::ErrorKind::InvalidData.into());
        self.existing(supervisor).ok_or_else(|| Error::io("create", &link, &unreadable()))
    }

    /// The processes whose records neither supervisor has, and the `units` of the `other` one that run.
    pub fn strays(&self, other: Supervisor, units: &[Unit]) -> Vec<Stray> {
        self.unrecorded().into_iter().chain(self.supervised_by(other, units)).collect()
    }

    fn unrecorded(&self) -> Option<Stray> {
        let known = [Supervisor::Builtin, Supervisor::Systemd].map(|supervisor| self.existing(supervisor));
        let abandoned = children_of_lost_keeper(&self.state_dir.join(Supervisor::Builtin.folder()));
        let is_stray = |pid: &i32| {
            let Some(tag) = tag_on(*pid) else { return false };
            let is_ours = tag >> RECORDS_BITS == self.volumes || abandoned.contains(pid);
            is_ours && !known.contains(&Some(tag)) && !has_ended(*pid)
        };
        let strays: Vec<String> = pids().filter(is_stray).map(|pid| pid.to_string()).collect();
        if strays.is_empty() {
            return None;
        }
        let project = &self.project;
        let mut stray = Stray::default();
        stray.description =
            format!("processes of {project} still run from a state folder that was lost, or from another one");
        stray.hint = format!(
            "if that folder exists, run `octoctl down` with OCTO_STATE_DIR set to it; else end them with `kill {}`, or \
             under systemd by stopping the units `octo-{project}.*`",
            strays.join(" ")
        );
        Some(stray)
    }

    fn supervised_by(&self, other: Supervisor, units: &[Unit]) -> Option<Stray> {
        let running = units.iter().find(|unit| !unit.has_ended())?;
        let (service, name) = (&running.identity.service, other.name());
        let mut stray = Stray::default();
        stray.description = format!("{service} still runs under `supervisor: {name}`");
        stray.hint = format!("take it down first, with `octoctl --set octoctl.supervisor={name} down`");
        stray.destination = Some(other.destination().id);
        Some(stray)
    }
}
