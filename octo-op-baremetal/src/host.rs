//! A deployment's volumes and files on this host, under either supervisor.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nix::unistd::geteuid;
use octo_core::code::Code;
use octo_core::event::Reporter;
use octo_core::model::Protocol;
use octo_core::operator::{Command, Context, Identity, Layout, Published, Role, UnitFiles, UnitSpec};
use octo_core::{Environment, Error, Result, files, text};

use crate::account::Account;
use crate::factory::Supervisor;
use crate::loan::Loan;
use crate::program::{Program, stop_signal};
use crate::strays::Tags;
use crate::sys::acl;
use crate::view::View;
use crate::volumes::Volumes;

/// Where root's volumes and files go instead of its home folder, which no other user can enter.
const SHARED: &str = "/var/lib/octocompose";

#[derive(Clone)]
pub struct Host {
    /// The variables of whoever called us.
    caller: Environment,
    pub volumes: Volumes,
    files: PathBuf,
    /// Holds `views` and `written`.
    base: PathBuf,
    cache: Option<PathBuf>,
    /// What other users need of the cache.
    loans: PathBuf,
    /// Folders in these are ours, so we may let other users pass through them.
    own: Vec<PathBuf>,
    supervisor: Supervisor,
    pub tags: Tags,
    is_copy: bool,
    reporter: Reporter,
    /// The units whose writes have been told of.
    told: Arc<Mutex<BTreeSet<String>>>,
}

impl Host {
    pub fn new(context: &Context, volume_path: Option<&Path>, supervisor: Supervisor) -> Self {
        let state = &context.state_dir;
        let base = if geteuid().is_root() && state.starts_with("/root") {
            let id = text::sha256(state.as_os_str().as_encoded_bytes());
            Path::new(SHARED).join(format!("{}-{}", context.project, &id[..8]))
        } else {
            state.clone()
        };
        let chosen = volume_path.map(|path| context.dir.join(path).join(&context.project).components().collect());
        let volumes: PathBuf = chosen.unwrap_or_else(|| base.join("volumes"));
        let own = [SHARED.into(), base.clone(), volumes.clone()].into_iter().chain(context.environment.state_dir());
        let (files, loans, cache) = (base.join("files"), base.join("lent"), context.cache_dir.clone());
        let tags = Tags::new(&context.project, state, &volumes);
        Self {
            caller: context.environment.clone(),
            is_copy: context.copy.is_some(),
            own: own.collect(),
            volumes: Volumes::new(volumes, state),
            files,
            base,
            cache,
            loans,
            supervisor,
            tags,
            reporter: context.reporter.clone(),
            told: Arc::default(),
        }
    }

    pub fn layout(&self) -> Layout {
        Layout::host(&self.volumes.root, &self.files)
    }

    /// What `unit` runs, or why it can't.
    pub fn program(&self, unit: &UnitSpec) -> Result<Program> {
        Ok(self.program_and_loan(unit)?.0)
    }

    fn program_and_loan(&self, unit: &UnitSpec) -> Result<(Program, Option<Loan>)> {
        checked_name(&unit.identity.name)?;
        stop_signal(&unit.service)?;
        let mut program = Program::of(unit).with_user(unit.service.user.as_deref(), &self.caller)?;
        program.volumes = unit.volumes.keys().map(|key| self.volumes.root.join(key)).collect();
        program.view = unit.code.clone().map(|code| self.view(&unit.identity.name, code));
        let loan = self.borrow(&mut program);
        Ok((program, loan))
    }

    fn view(&self, unit: &str, code: Code) -> View {
        View { code, dir: self.base.join("views").join(unit), written: self.base.join("written").join(unit) }
    }

    /// Warns if the unit, which has just started, works in a mirror.
    pub fn tell_of_mirror(&self, unit: &Identity) {
        if self.view(&unit.name, Code::default()).is_mirror() {
            let message =
                format!("{} works in a mirror of its folder, which has the files of its revision", unit.service);
            let hint = "others, its replicas too, see the files and sockets that it creates there only once it ends; deploy to end this";
            self.reporter.warn(Error::failed(message).with_hint(hint));
        }
    }

    /// Warns, once, if the unit has written something that could not go to the user's folder.
    pub fn tell_of_writes(&self, unit: &Identity) {
        let written = self.view(&unit.name, Code::default()).written;
        if written.exists() && self.told.lock().is_ok_and(|mut told| told.insert(unit.name.clone())) {
            let message = format!(
                "{} wrote files that would overwrite others in its folder; they are kept in {}{}",
                unit.service,
                written.display(),
                if self.is_copy { ", which is deleted with this copy" } else { "" }
            );
            self.reporter.warn(
                Error::failed(message).with_hint("take what you need, and remove it; data is safest in a volume"),
            );
        }
    }

    /// A name for the unit's cgroup that no other deployment's has.
    pub fn cgroup_name(&self, unit: &str) -> String {
        format!("octo-{unit}-{}", &text::sha256(self.base.as_os_str().as_encoded_bytes())[..8])
    }

    /// `command`, ready to run in the surroundings of a unit's program.
    pub fn command(&self, within: Program, command: &Command) -> Result<Program> {
        let mut program = within.running(command, &self.caller)?;
        // The unit has no copies to share, so the command gets its own.
        if let Some(view) = program.view.as_mut().filter(|view| command.pinned && !view.dir.exists()) {
            view.dir.add_extension(text::random_id());
            program.is_command = false;
        }
        let loan = self.borrow(&mut program);
        program.guest().map_or(Ok(()), |guest| self.lend(loan, guest))?;
        Ok(program)
    }

    /// Points a program of another user away from the cache, at what it is lent.
    fn borrow(&self, program: &mut Program) -> Option<Loan> {
        let mut loan = Loan::new(self.cache.as_ref()?, &self.loans, program.guest()?.gid);
        loan.redirect_program(program);
        Some(loan)
    }

    fn lend(&self, loan: Option<Loan>, guest: &Account) -> Result<()> {
        let Some(loan) = loan.filter(|loan| !loan.is_empty()) else { return Ok(()) };
        loan.grant()?;
        self.open_way(&self.loans, guest)
    }

    /// Refuses a change in which a unit could never start.
    pub fn admit(&self, units: &[UnitSpec]) -> Result<()> {
        Error::all(units.iter().filter_map(|unit| Some(self.program(unit).err()?.context(&unit.identity.service))))
    }

    /// Writes the unit's files and hands its volumes to its user.
    pub fn furnish(&self, unit: &UnitSpec) -> Result<Program> {
        let (mut program, mut loan) = self.program_and_loan(unit)?;
        program.tag = Some(self.tags.of(self.supervisor)?);
        let guest = program.guest();
        if !unit.files.is_empty() {
            let mut wanted = unit.files.clone();
            for file in &mut wanted {
                if let (Some(loan), Ok(text)) = (&mut loan, str::from_utf8(&file.content)) {
                    file.content = loan.redirect(text).into_bytes();
                }
            }
            files::create_private_dir(&self.files)?;
            guest.map_or(Ok(()), |guest| self.open_way(&self.files, guest))?;
            UnitFiles::at(&self.files).write_for(unit, &wanted, guest.map(|guest| (guest.uid, guest.gid)))?;
        }
        let Some(guest) = guest else { return Ok(program) };
        self.lend(loan, guest)?;
        if program.view.as_ref().is_some_and(View::has_kept) {
            let views = self.base.join("views");
            // Most starts need no copies, so a folder that is closed to its user must not refuse them.
            let _ = files::create_private_dir(&views).and_then(|()| self.open_way(&views, guest));
        }
        for (key, volume) in &unit.volumes {
            let mut folder = self.volumes.root.join(key);
            if volume.octocompose.per_replica {
                folder.push(unit.identity.replica.to_string());
            }
            // As in a container, a volume belongs to the first user who gets it.
            let Ok(found) = folder.symlink_metadata() else { continue };
            self.open_way(folder.parent().unwrap_or(&self.volumes.root), guest)?;
            // A one-off takes no data from its service.
            let is_unclaimed =
                || unit.identity.role != Role::Run || folder.read_dir().is_ok_and(|mut it| it.next().is_none());
            if found.is_dir() && found.uid() == geteuid().as_raw() && is_unclaimed() {
                lchown(&folder, Some(guest.uid), Some(guest.gid))
                    .map_err(|cause| Error::io("hand over", &folder, &cause))?;
            } else if found.is_dir() && found.uid() != guest.uid {
                acl::grant(&folder, guest.uid, acl::READ).map_err(|cause| {
                    Error::io("share", &folder, &cause).with_hint(
                        "run the volume's services as one user, or keep it on a file system with access lists",
                    )
                })?;
            }
        }
        Ok(program)
    }

    /// Makes the volumes ready for a change. `programs` gives what each unit runs, by its name.
    pub fn prepare_volumes(&self, units: &[UnitSpec], programs: impl FnOnce() -> Vec<(String, Program)>) -> Result<()> {
        self.volumes.refuse_move(units)?;
        self.volumes.close(|| {
            let user = |(name, program): (String, Program)| {
                Some((program.account.as_ref()?.uid, self.all_told(&name, program)))
            };
            programs().into_iter().filter_map(user).collect()
        })
    }

    /// Every text that a unit was given, and so every path that it knows.
    fn all_told(&self, name: &str, program: Program) -> Vec<String> {
        let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let configs = entries(self.files.join(name)).flat_map(entries).filter_map(|file| fs::read_to_string(file).ok());
        program.into_texts().chain(configs).collect()
    }

    /// Once a replica that ran `gone` has been removed: closes to its user the volumes that its other `programs` lack.
    pub fn withdraw_access(&self, gone: Option<Program>, programs: impl FnOnce() -> Vec<(String, Program)>) {
        let Some(uid) = gone.as_ref().and_then(Program::guest).map(|guest| guest.uid) else { return };
        let own = programs().into_iter().filter(|(_, program)| program.guest().is_some_and(|guest| guest.uid == uid));
        self.volumes.withdraw(uid, &Vec::from_iter(own.flat_map(|(name, program)| self.all_told(&name, program))));
    }

    /// Removes the unit's files, and its copies of code.
    pub fn clear(&self, name: &str) -> Result<()> {
        self.view(checked_name(name)?, Code::default()).leave()?;
        UnitFiles::at(&self.files).remove(name)
    }

    /// Removes what was lent, and our folders if they are empty.
    pub fn tidy(&self) {
        self.volumes.close_again();
        let _ = files::remove(&self.loans);
        let _ = fs::remove_dir(&self.files);
        let _ = fs::remove_dir(self.base.join("views"));
        if self.base.starts_with(SHARED) {
            let _ = fs::remove_dir(self.base.join("volumes"));
            let _ = fs::remove_dir(&self.base);
        }
    }

    /// Lets `guest` pass through to `folder`. What else lies on the way stays owner-only.
    fn open_way(&self, folder: &Path, guest: &Account) -> Result<()> {
        for step in folder.ancestors() {
            let found = step.metadata().map_err(|cause| Error::io("read", step, &cause))?;
            let bit = match (found.uid() == guest.uid, guest.groups.contains(&found.gid())) {
                (true, _) => 0o100,
                (_, true) => 0o010,
                _ => 0o001,
            };
            let is_ours = self.own.iter().any(|own| step.starts_with(own));
            // With an access list, the group's bits only bound what that list gives.
            if found.mode() & bit != 0 && !(is_ours && bit == 0o010) {
                continue;
            }
            if !is_ours {
                return Err(Error::failed(format!("its user can't enter {}", step.display()))
                    .with_hint("allow that with `chmod o+x`, or move OCTO_STATE_DIR or `octoctl.volume_path`"));
            }
            let opened = match acl::grant(step, guest.uid, acl::PASS) {
                Err(cause) if cause.kind() == io::ErrorKind::Unsupported => {
                    fs::set_permissions(step, Permissions::from_mode(found.mode() | 0o011))
                }
                granted => granted,
            };
            opened.map_err(|cause| Error::io("open up", step, &cause))?;
        }
        Ok(())
    }
}

/// `name`, if it is safe as the name of a file and of a systemd unit.
pub fn checked_name(name: &str) -> Result<&str> {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let valid = plain && name.starts_with(|c: char| c.is_ascii_alphanumeric());
    valid.then_some(name).ok_or_else(|| Error::usage(format!("`{name}` can't be the name of a unit")))
}

/// Where the ports of `unit` are reached, apart from those that the front holds.
pub fn published(unit: &UnitSpec) -> Vec<Published> {
    let direct = unit
        .service
        .container_ports()
        .into_iter()
        .filter(|(target, protocol)| *protocol == Protocol::Sctp || !unit.fronted.contains(target));
    let describe = |(target, protocol): (u16, Protocol)| {
        let mut ports = unit.service.ports.iter();
        let mapped = ports.find(|port| port.target == target && port.protocol.unwrap_or_default() == protocol);
        let chosen = unit.identity.listen.get(&target).copied();
        let chosen = chosen.filter(|_| protocol == Protocol::Tcp || mapped.is_some_and(|port| port.fixed().is_none()));
        let mut published = Published::default();
        (published.target, published.protocol) = (target, protocol);
        published.port = chosen.or(mapped.and_then(|port| port.fixed())).unwrap_or(target);
        published.host = mapped.map_or("127.0.0.1", |port| port.host_ip.as_deref().unwrap_or("0.0.0.0")).to_owned();
        published
    };
    direct.map(describe).collect()
}
