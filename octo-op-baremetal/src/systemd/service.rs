//! A unit as a systemd service: its unit file, which everyone may read, and its private file of variables.

use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::Signal;
use octo_core::model::{Restart, Service, Stack, UpdateOrder};
use octo_core::operator::{Finding, KeyLimit, UnitSpec};
use octo_core::{Environment, Error, Result, deferred, files};

use super::record::{ENDED, Record, STOPPED};
use super::{UnitText, command_line, quoted, text, wrapper};
use crate::limits::{self, Limits};
use crate::program::{LIMITS, Program, stop_signal};
use crate::view::View;

/// What systemd itself tells a service, beyond the manager's own variables.
const INJECTED: [&str; 11] = [
    "INVOCATION_ID",
    "JOURNAL_STREAM",
    "LANG",
    "LOGNAME",
    "MANAGERPID",
    "MANAGERPIDFDID",
    "MEMORY_PRESSURE_WATCH",
    "MEMORY_PRESSURE_WRITE",
    "PATH",
    "SHELL",
    "SYSTEMD_EXEC_PID",
];

/// Where a service's own files are, and what the manager would add to its variables.
pub struct Surroundings<'a> {
    /// The systemd unit's name.
    pub name: &'a str,
    pub folder: &'a Path,
    pub variables_file: &'a Path,
    /// The file that holds its [`Program`], and the copy of the launcher that reads it.
    pub program_file: &'a Path,
    pub launcher: &'a Path,
    /// Whether the manager is the system's.
    pub is_system: bool,
    pub inherited: &'a [String],
    /// The project's other units.
    pub others: &'a [Record],
}

pub struct Files {
    pub unit: String,
    pub variables: String,
}

/// The name under which a service's output is in the journal.
pub fn identifier(unit_name: &str) -> &str {
    unit_name.trim_end_matches(".service")
}

pub fn files(spec: &UnitSpec, program: &Program, around: &Surroundings) -> Result<Files> {
    let (service, mut unit) = (&spec.service, UnitText::new());
    let (start, variables) = command(spec, program)?;
    let restart = service.restart_policy();
    unit.section("Unit").set("Description", text(&format!("{} (OctoCompose)", spec.identity.service))?);
    // For a shutdown, when systemd stops all units at once. Of any two, the one that is written later names the other.
    for other in around.others.iter().filter(|other| spec.identity.role.is_member() && other.identity.role.is_member())
    {
        if service.depends_on.contains_key(&other.identity.service) {
            unit.set("After", &other.unit);
        } else if other.depends_on.contains(&spec.identity.service) && !other.is_borrowed {
            unit.set("Before", &other.unit);
        }
    }
    match restart {
        Restart::OnFailure(Some(limit)) => {
            unit.set("StartLimitIntervalSec", "infinity").set("StartLimitBurst", limit.saturating_add(1))
        }
        _ => unit.set("StartLimitIntervalSec", 0),
    };

    unit.section("Service").set("Type", "exec");
    let dir = text(&program.dir.to_string_lossy())?;
    if is_wrapped(program) {
        let path = |path: &Path| path.to_string_lossy().into_owned();
        let wrapper = |flag: &str| command_line(&[path(around.launcher), flag.to_owned(), path(around.program_file)]);
        // The wrapper itself becomes the user, and finds a folder that has moved.
        unit.set("ExecStart", format!("!{} {start}", wrapper(wrapper::ENTER)))
            .set("WorkingDirectory", format!("-{dir}"));
        unit.set("ExecStopPost", format!("-+{}", wrapper(wrapper::LEAVE)));
    } else {
        unit.set("ExecStart", start).set("WorkingDirectory", dir);
    }
    let pattern = around.variables_file.to_string_lossy();
    let pattern: String =
        pattern.chars().flat_map(|c| "*?[\\".contains(c).then_some('\\').into_iter().chain([c])).collect();
    unit.set("EnvironmentFile", text(&pattern)?);
    let unwanted = INJECTED.into_iter().chain(around.inherited.iter().map(String::as_str));
    let unwanted = unwanted.filter(|name| is_plain(name) && !program.env.contains_key(*name));
    unit.set("UnsetEnvironment", Vec::from_iter(std::collections::BTreeSet::from_iter(unwanted)).join(" "));
    if let Some(account) = &program.account {
        unit.set("User", account.uid).set("Group", account.gid);
    }
    unit.set("UMask", "0022").set("IgnoreSIGPIPE", "no").set("OOMPolicy", "continue");
    let signal = stop_signal(service)?;
    unit.set("KillSignal", signal.as_str()).set("TimeoutStopSec", span(service.grace_period()));
    unit.set("TimeoutStopFailureMode", "kill");
    restarts(&mut unit, service);
    resources(&mut unit, service, around.is_system);
    if let Some(tag) = program.tag {
        unit.set("LimitRTTIME", format!("{tag}:infinity"));
    }
    unit.set("StandardOutput", "journal")
        .set("StandardError", "inherit")
        .set("SyslogIdentifier", identifier(around.name));
    // An interval of 0 would mean the journal's own limit, and not none.
    unit.set("SyslogLevelPrefix", "no").set("LogRateLimitIntervalSec", "1ms").set("LogRateLimitBurst", 1_000_000);

    bookkeeping(&mut unit, restart, signal, around.folder);
    Ok(Files { unit: unit.finish(), variables })
}

/// Whether it starts through the [`wrapper`].
pub fn is_wrapped(program: &Program) -> bool {
    program.view.as_ref().is_some_and(View::has_kept)
}

/// What the unit has for `name`, the first word of `program`. The wrapper searches the service's PATH, and systemd doesn't.
fn first_word(name: &String, program: &Program) -> String {
    if is_wrapped(program) {
        return name.clone();
    }
    let environment: Environment = program.env.clone().into_iter().collect();
    let found = environment.find_program(name, &program.dir);
    let pinned =
        program.view.as_ref().filter(|view| view.code.word == *name).and_then(|view| view.code.program.clone());
    // By now PATH, or a link, may lead to another.
    let is_other =
        |pinned: &PathBuf| pinned.exists() && found.as_ref().is_none_or(|it| files::real_path(it) != *pinned);
    pinned.filter(is_other).or(found).map_or(name.clone(), |path| path.display().to_string())
}

/// Has the unit keep the files [`STOPPED`] and [`ENDED`] in `folder`, and stop its main process first.
fn bookkeeping(unit: &mut UnitText, restart: Restart, signal: Signal, folder: &Path) {
    const COUNT: &str = r#"n=0; [ -s "$0" ] && read n _ <"$0""#;

    let shell = |script: String, file| {
        command_line(&["/bin/sh".into(), "-c".into(), script, folder.join(file).to_string_lossy().into_owned()])
    };
    // Only a unit that is told to stop still has a main process by then.
    // The others get the signal from systemd, once this has ended.
    let stop = format!(
        r#"PATH=/usr/bin:/bin:/run/current-system/sw/bin; umask 77; echo $MAINPID >"$0"; kill -{} $MAINPID 2>&- && while kill -0 $MAINPID 2>&-; do sleep 0.02; done"#,
        signal as i32
    );
    unit.set("ExecStop", format!("-+{}", shell(stop, STOPPED)));
    let ending = format!(
        r#"[ "$SERVICE_RESULT" = exec-condition ] && exit; umask 77; {COUNT}; echo $((n+1)) $EXIT_CODE $EXIT_STATUS >"$0""#
    );
    unit.set("ExecStopPost", format!("-+{}", shell(ending, ENDED)));
    if let Restart::OnFailure(Some(limit)) = restart {
        // systemd forgets its own count of starts whenever anyone has it reload.
        unit.set("ExecCondition", format!("+{}", shell(format!("{COUNT}; [ $n -le {limit} ]"), ENDED)));
    }
}

/// The value of `ExecStart=`, and the file of variables.
///
/// An argument that holds a secret, and a variable whose name systemd refuses, travel in variables of our own,
/// which `env` removes again.
fn command(spec: &UnitSpec, program: &Program) -> Result<(String, String)> {
    let (name, args) = program.argv.split_first().ok_or_else(|| Error::config("there is no command to run"))?;
    let path = first_word(name, program);
    let mut carried = vec![];
    let mut carry = |value: String| {
        carried.push((format!("OCTO_WORD_{}", carried.len()), value));
        format!("${{OCTO_WORD_{}}}", carried.len() - 1)
    };
    // The unit's own steps run as root, and must not load another user's libraries.
    let is_direct = |name: &str| is_plain(name) && !(name.starts_with("LD_") && program.account.is_some());
    let odd = program.env.iter().filter(|(name, _)| !is_direct(name));
    let settings: Vec<_> = odd.map(|(name, value)| carry(format!("{name}={value}"))).collect();
    let literal = |word: &str| quoted(&word.replace('$', "$$"));
    let path_word = if spec.sensitive.contains(name) { carry(path.clone()) } else { literal(&path) };
    let args: Vec<_> =
        args.iter().map(|arg| if spec.sensitive.contains(arg) { carry(arg.clone()) } else { literal(arg) }).collect();

    let mut words = vec![];
    if carried.is_empty() && is_wrapped(program) {
        words.push(path_word);
    } else if carried.is_empty() && path.starts_with('/') {
        words.push(quoted(&path));
    } else {
        words.push("/usr/bin/env".to_owned());
        words.extend(carried.iter().map(|(name, _)| format!("-u {name}")).chain(["--".into()]).chain(settings));
        // `env` would take such a path for a variable.
        words.extend(path.contains('=').then(|| "/usr/bin/nice -n 0 --".to_owned()));
        words.push(path_word);
    }
    words.extend(args);
    let own = program.env.iter().filter(|(name, _)| is_direct(name));
    let assignment = |(name, value): (&String, &String)| {
        let escaped = value.chars().flat_map(|c| "\"\\$`".contains(c).then_some('\\').into_iter().chain([c]));
        format!("{name}=\"{}\"\n", escaped.collect::<String>())
    };
    Ok((words.join(" "), own.chain(carried.iter().map(|(name, value)| (name, value))).map(assignment).collect()))
}

fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// To systemd, no time at all means no limit.
fn span(time: Duration) -> String {
    format!("{}ms", time.as_millis().max(1))
}

fn restarts(unit: &mut UnitText, service: &Service) {
    match service.restart_policy() {
        Restart::No => return,
        // systemd counts an end by one of these signals as a success.
        Restart::OnFailure(_) => {
            unit.set("Restart", "on-failure").set("RestartForceExitStatus", "SIGHUP SIGINT SIGPIPE SIGTERM")
        }
        _ => unit.set("Restart", "always"),
    };
    let delay = service.deploy.restart_policy.as_ref().and_then(|policy| policy.delay);
    unit.set("RestartSec", span(delay.map_or(Duration::from_millis(250), |delay| delay.0)));
}

fn resources(unit: &mut UnitText, service: &Service, is_system: bool) {
    let amount = |limit: i64| if limit < 0 { "infinity".to_owned() } else { limit.to_string() };
    for (key, _) in LIMITS {
        if let Some((soft, hard)) = service.ulimits.get(key).map(|limit| limit.limits()) {
            unit.set(&format!("Limit{}", key.to_ascii_uppercase()), format!("{}:{}", amount(soft), amount(hard)));
        }
    }
    let limits = Limits::of(service);
    let reserved = reserved_memory(service);
    if reserved.is_some() && is_system {
        // A group is protected no more than those above it, and `system.slice` isn't.
        unit.set("Slice", "-.slice");
    }
    let settings = [
        ("MemoryMax", limits.memory),
        ("MemoryLow", reserved),
        ("TasksMax", limits.pids),
        // The default is 1,024 shares, and a weight of 100.
        (
            "CPUWeight",
            service
                .cpu_shares
                .filter(|shares| *shares > 0)
                .map(|shares| (shares.saturating_mul(100) / 1024).clamp(1, 10_000)),
        ),
    ];
    for (key, value) in settings {
        if let Some(value) = value.filter(|value| *value != 0) {
            unit.set(key, amount(value));
        }
    }
    if let Some(cpus) = limits.cpus {
        unit.set("CPUQuota", format!("{}%", (cpus * 100.0).ceil()));
    }
    if let Some(cpus) = &service.cpuset {
        unit.set("CPUAffinity", quoted(cpus));
    }
    if let Some(adjustment) = service.oom_score_adj {
        unit.set("OOMScoreAdjust", adjustment);
    }
}

fn reserved_memory(service: &Service) -> Option<i64> {
    let reserved = service.deploy.resources.reservations.as_ref().and_then(|reserved| reserved.memory);
    reserved.or(service.mem_reservation).map(|size| size.0).filter(|bytes| *bytes > 0)
}

/// A warning for memory that a user's manager is to set aside.
pub fn unprotected(stack: &Stack, name: &str) -> Option<Finding> {
    let service = stack.services.get(name)?;
    let path = ["services", name, if service.mem_reservation.is_some() { "mem_reservation" } else { "deploy" }];
    let message = format!("{name}: a user's manager sets memory aside only as far as its own slices have `MemoryLow`");
    reserved_memory(service).map(|_| Finding::warning(&path, message, "have root set that, or run the stack as root"))
}

/// A variable whose name systemd refuses is an argument of `env` for a moment, which every user can read.
pub fn exposed_secret(stack: &Stack, name: &str) -> Option<Finding> {
    let mut variables = stack.services.get(name)?.variables();
    let (variable, _) = variables.find(|(variable, value)| !is_plain(variable) && deferred::is_secret(value))?;
    let message =
        format!("{name}: systemd can't set `{variable}` without showing its secret to every user of the host");
    let hint = "name it with letters, digits and `_`, give the secret in a file, or use `supervisor: builtin`";
    Some(Finding::error(&["services", name, "environment", variable], message, hint))
}

/// The keys that a systemd service can't honour.
pub fn key_limits() -> Vec<KeyLimit> {
    let honoured = ["cpu_shares", "cpuset", "deploy.resources.reservations", "mem_reservation", "oom_score_adj"];
    let mut limits = KeyLimit::for_processes();
    limits.retain(|limit| !honoured.iter().chain(&limits::KEYS).any(|key| *key == limit.key));
    let reservations = ["deploy.resources.reservations.cpus", "deploy.resources.reservations.devices"];
    limits.extend(KeyLimit::ignored(&reservations, "systemd sets only memory aside; remove it"));
    limits
}

/// Whether `name` can only mean one unit: `systemctl` reads patterns and paths too.
pub fn is_unit_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c))
}

/// What is wrong with a service that stands for an existing unit.
pub fn borrowing(stack: &Stack, name: &str) -> Option<Finding> {
    let service = stack.services.get(name)?;
    let (unit, path) =
        (service.octocompose.systemd.unit.as_ref()?, ["services", name, "octocompose", "systemd", "unit"]);
    if !is_unit_name(unit) {
        return Some(Finding::error(&path, format!("`{unit}` is not the name of a unit"), "write it as nginx.service"));
    }
    if service.replicas() > 1 || service.update_config().order == Some(UpdateOrder::StartFirst) {
        return Some(Finding::error(&path, format!("{unit} can only run once"), "remove `replicas` and `order`"));
    }
    let message = format!("{unit} runs as its own file says, whatever command, user and restart policy are given here");
    (!service.argv().is_empty() || service.user.is_some() || service.restart_policy() != Restart::No)
        .then(|| Finding::warning(&path, message, format!("change those with `systemctl edit {unit}`")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_refused_only_under_a_name_that_systemd_cant_set() {
        let secret = deferred::Value::Secret("password".into()).placeholder();
        let is_refused = |variable: &str, value: &str| {
            let stack = serde_json::json!({"services": {"db": {"environment": {variable: value}}}});
            exposed_secret(&serde_json::from_value(stack).unwrap(), "db").is_some()
        };
        assert!(is_refused("db.password", &secret));
        assert!(!is_refused("DB_PASSWORD", &secret));
        assert!(!is_refused("discovery.type", "single-node"));
    }
}
