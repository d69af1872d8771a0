//! What plain processes can't honour, beyond whole keys.

use octo_core::Error;
use octo_core::model::{MountKind, Service, Stack};
use octo_core::operator::Finding;
use octo_core::text;

use crate::program::{LIMITS, stop_signal};

const MOVE_IT: &str = "move it under `octocompose.operators.docker-compose`";

/// The findings about `services` that hold under either supervisor.
pub fn findings(stack: &Stack, services: &[&str]) -> Vec<Finding> {
    let known = services.iter().filter_map(|name| Some((*name, stack.services.get(*name)?)));
    let all = known
        .flat_map(|(name, service)| [mounts(stack, name, service), network(name, service), process(name, service)]);
    all.flatten().collect()
}

fn mounts(stack: &Stack, name: &str, service: &Service) -> Vec<Finding> {
    let mut found = vec![];
    for (index, mount) in service.volumes.iter().enumerate() {
        let (path, target) = (["services", name, "volumes", &index.to_string()], &mount.target);
        match (mount.kind.unwrap_or_default(), &mount.source) {
            // The engine checks that the process is told where those are.
            (MountKind::Volume, _) => {}
            (MountKind::Bind, Some(source)) if source.trim_end_matches('/') == target.trim_end_matches('/') => {}
            (MountKind::Bind, Some(source)) => {
                let message = format!("a process finds {source} there, and not at {target}");
                found.push(Finding::warning(&path, message, format!("give the program that path, and {MOVE_IT}")));
            }
            _ => {
                let message = format!("nothing is mounted at {target} for a process");
                found.push(Finding::warning(&path, message, format!("use a named volume, or {MOVE_IT}")));
            }
        }
        if let Some(key) = mount.named_volume().filter(|_| mount.read_only) {
            let message = format!("a process may write to the read-only volume at {target}");
            let hint = format!("run it as a `user` who doesn't own the volume; or remove `:ro`, or {MOVE_IT}");
            let finding = if may_write(stack, service, key) { Finding::error } else { Finding::warning };
            found.push(finding(&path, message, hint));
        }
    }
    found
}

/// Whether the service runs as the caller, as root, or as the user of a service that writes to the volume `key`.
fn may_write(stack: &Stack, service: &Service, key: &str) -> bool {
    let user_of = |service: &Service| Some(service.user.as_ref()?.split(':').next()?.to_owned());
    let Some(user) = user_of(service) else { return true };
    let writes = |other: &&Service| other.volumes.iter().any(|it| !it.read_only && it.named_volume() == Some(key));
    let mut writers = stack.services.values().filter(writes).filter_map(user_of);
    user == "root" || user == "0" || writers.any(|writer| writer == user)
}

fn network(name: &str, service: &Service) -> Vec<Finding> {
    let is_plain = |(key, attachment): (&String, &Option<_>)| {
        key == "default" && attachment.as_ref().is_none_or(|set| *set == octo_core::model::Attachment::default())
    };
    let warning =
        || Finding::warning(&["services", name, "networks"], "all processes share the host's network", MOVE_IT);
    Vec::from_iter((!service.networks.iter().all(is_plain)).then(warning))
}

fn process(name: &str, service: &Service) -> Vec<Finding> {
    let refuse = |error: Error| {
        Finding::error(&["services", name, "stop_signal"], error.message(), error.hint().unwrap_or_default())
    };
    let mut found: Vec<_> = stop_signal(service).err().map(refuse).into_iter().collect();
    for (key, limit) in &service.ulimits {
        let (path, (soft, hard)) = (["services", name, "ulimits", key], limit.limits());
        if ["locks", "rttime"].contains(&key.as_str()) {
            found.push(Finding::warning(&path, format!("the limit `{key}` is not applied to a process"), MOVE_IT));
        } else if !LIMITS.iter().any(|(known, _)| known == key) {
            let hint = text::suggest(key, LIMITS.map(|(known, _)| known));
            found.push(Finding::error(&path, format!("there is no limit `{key}`"), hint));
        } else if hard >= 0 && !(0..=hard).contains(&soft) {
            found.push(Finding::error(&path, "the soft limit is above the hard one", "raise `hard`, or lower `soft`"));
        }
    }
    found
}
