//! Users, capabilities and confinement.

use k8s_openapi::api::core::v1::{
    AppArmorProfile, Capabilities, PodSecurityContext, SeccompProfile, SecurityContext, Sysctl,
};
use octo_core::model::{ImageConfig, Service};
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};

use super::members;
use crate::fields::{any_of, strings, unless_empty};

/// The kernel settings that every kubelet allows.
pub(crate) const SAFE_SYSCTLS: [&str; 10] = [
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_syncookies",
];

/// Whom a container runs as. What is unset is left to the container runtime.
#[derive(Clone, Copy, Default)]
pub(super) struct Account {
    pub user: Option<u32>,
    pub group: Option<u32>,
}

impl Account {
    /// The account that `USER[:GROUP]` stands for in `image`.
    fn named(both: &str, image: Option<&ImageConfig>) -> Result<Self> {
        let (user, group) = both.split_once(':').unwrap_or((both, ""));
        let known = image.and_then(|image| image.users.get(user)?.split_once(':'));
        let own = match known {
            Some((uid, gid)) => Self { user: uid.parse().ok(), group: gid.parse().ok() },
            None if user.is_empty() => Self::default(),
            None => Self { user: Some(number("user", user, image)?), group: None },
        };
        Ok(if group.is_empty() { own } else { Self { group: Some(group_id(group, image)?), ..own } })
    }

    /// The one of the member's `user`, else of its image's, if that can be told.
    pub fn of(member: &UnitSpec) -> Result<Self> {
        let image = member.prepared.config.as_ref();
        match (&member.service.user, image.and_then(|image| image.user.as_ref())) {
            (Some(own), _) => Self::named(own, image),
            (None, Some(theirs)) => Ok(Self::named(theirs, image).unwrap_or_default()),
            (None, None) => Ok(Self::default()),
        }
    }

    /// Its user, unless that is root or unknown.
    pub fn other_than_root(self) -> Option<u32> {
        self.user.filter(|user| *user != 0)
    }
}

fn group_id(name: &str, image: Option<&ImageConfig>) -> Result<u32> {
    image.and_then(|image| image.groups.get(name)).map_or_else(|| number("group", name, image), |id| Ok(*id))
}

fn number(what: &str, name: &str, image: Option<&ImageConfig>) -> Result<u32> {
    match name {
        "root" => Ok(0),
        "nobody" | "nogroup" => Ok(65534),
        _ => name.parse().map_err(|_| {
            let why =
                if image.is_some() { "its image has no" } else { "its image was not read, so nothing tells of a" };
            Error::config(format!("{why} {what} `{name}`"))
                .with_hint("write the number that it has in the image, as in `user: \"1000:1000\"`")
        }),
    }
}

/// An entry of `security_opt`.
#[derive(PartialEq)]
pub(crate) enum SecurityOption {
    NoNewPrivileges,
    NoSeccomp,
    NoAppArmor,
    AppArmor(String),
    /// It says what holds anyway.
    Usual,
    /// It only loosens, and has no match.
    Ignored,
}

impl SecurityOption {
    pub fn parse(entry: &str) -> Result<Self> {
        Ok(match entry.split_once([':', '=']).unwrap_or((entry, "true")) {
            ("no-new-privileges", "true") => Self::NoNewPrivileges,
            ("no-new-privileges", _) => Self::Usual,
            ("seccomp", "unconfined") => Self::NoSeccomp,
            ("apparmor", "unconfined") => Self::NoAppArmor,
            ("apparmor", profile) => Self::AppArmor(profile.to_owned()),
            ("label", "disable") | ("systempaths", "unconfined") => Self::Ignored,
            _ => {
                return Err(Error::config(format!("Kubernetes has no security option `{entry}`"))
                    .with_hint("set the container's securityContext in `octocompose.kubernetes.patch`"));
            }
        })
    }
}

fn capability_names(capabilities: &[String]) -> Option<Vec<String>> {
    any_of(capabilities.iter().map(|name| name.to_uppercase().trim_start_matches("CAP_").to_owned()))
}

/// Whether the member asks to have nothing of root's, as clusters with a strict policy demand. Then its set-up has none.
pub(crate) fn is_hardened(member: &UnitSpec) -> bool {
    let service = &member.service;
    let drops_all = service.cap_drop.iter().any(|name| name.eq_ignore_ascii_case("ALL"));
    let is_patched = service
        .octocompose
        .kubernetes
        .patch
        .as_ref()
        .is_some_and(|it| it.to_string().contains("\"runAsNonRoot\":true"));
    is_patched || (drops_all && Account::of(member).is_ok_and(|account| account.other_than_root().is_some()))
}

pub(super) fn of_container(member: &UnitSpec, is_restricted: bool) -> Result<Option<SecurityContext>> {
    let service: &Service = &member.service;
    let account = Account::of(member)?;
    // The kubelet can tell that an image's user isn't root only by a number.
    let is_told = service.user.is_some() || is_restricted || is_hardened(member);
    let told = if is_told { account } else { Account::default() };
    let mut context = SecurityContext {
        run_as_user: told.user.map(i64::from),
        run_as_group: told.group.map(i64::from),
        run_as_non_root: told.other_than_root().map(|_| true),
        privileged: service.privileged.then_some(true),
        read_only_root_filesystem: service.read_only.then_some(true),
        capabilities: unless_empty(Capabilities {
            add: capability_names(&service.cap_add),
            drop: capability_names(&service.cap_drop),
        }),
        ..SecurityContext::default()
    };
    let apparmor = |kind: &str, localhost_profile| Some(AppArmorProfile { type_: kind.to_owned(), localhost_profile });
    for entry in &service.security_opt {
        match SecurityOption::parse(entry)? {
            SecurityOption::NoNewPrivileges => context.allow_privilege_escalation = Some(false),
            SecurityOption::NoSeccomp => context.seccomp_profile = seccomp("Unconfined"),
            SecurityOption::NoAppArmor => context.app_armor_profile = apparmor("Unconfined", None),
            SecurityOption::AppArmor(profile) => context.app_armor_profile = apparmor("Localhost", Some(profile)),
            SecurityOption::Usual | SecurityOption::Ignored => {}
        }
    }
    // Nothing else is admitted there, and a process that isn't root's has no capability to lose.
    if is_restricted && account.other_than_root().is_some() && !service.privileged {
        context.allow_privilege_escalation = Some(false);
        context.capabilities.get_or_insert_default().drop = Some(strings(["ALL"]));
    }
    Ok(unless_empty(context))
}

fn seccomp(kind: &str) -> Option<SeccompProfile> {
    Some(SeccompProfile { type_: kind.to_owned(), localhost_profile: None })
}

/// Docker confines a container in this way unless it is told not to.
pub(crate) fn usual_pod() -> PodSecurityContext {
    PodSecurityContext { seccomp_profile: seccomp("RuntimeDefault"), ..PodSecurityContext::default() }
}

/// With `needs_group`, something that is mounted is root's, so another user reaches it through a group.
pub(super) fn of_pod(unit: &UnitSpec, needs_group: bool) -> Result<PodSecurityContext> {
    let account = Account::of(unit)?;
    let private = members(unit).flat_map(|member| &member.files).filter(|file| file.mode & 0o004 == 0);
    let named = private.filter_map(|file| file.gid.or(file.uid)).next();
    let is_needed = needs_group || (unit.prepared.config.is_none() && !unit.service.volumes.is_empty());
    let own = account.other_than_root().filter(|_| is_needed).map(|user| account.group.unwrap_or(user));
    let files_group = own.or(named.filter(|id| *id != 0));
    let groups = unit.service.group_add.iter().map(|name| group_id(name, unit.prepared.config.as_ref()).map(i64::from));
    let sysctls = unit.service.sysctls.iter().filter(|(name, _)| SAFE_SYSCTLS.contains(&name.as_str()));
    Ok(PodSecurityContext {
        fs_group: files_group.map(i64::from),
        fs_group_change_policy: files_group.map(|_| "OnRootMismatch".to_owned()),
        supplemental_groups: any_of(groups.collect::<Result<Vec<_>>>()?),
        sysctls: any_of(sysctls.map(|(name, value)| Sysctl { name: name.clone(), value: value.clone() })),
        ..usual_pod()
    })
}
