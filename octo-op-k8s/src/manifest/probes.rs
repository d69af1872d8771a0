//! Health checks as probes.
//!
//! A container has one probe of each kind. Commands are joined into one, and any further check gets an idle
//! container to hold it, so the pod is ready only when all of them pass.

use octo_core::model::{OnUnhealthy, Span};
use octo_core::operator::{Check, Role, UnitSpec};
use octo_core::{Error, Result, deferred};
use serde_json::{Value, json};

use super::text::{Variables, escape};
use super::{Translation, seconds};
use crate::exec::wrapped;
use crate::json::Json;
use crate::names::fit;

const IDLE: [&str; 3] = ["/bin/sh", "-c", "trap exit TERM; while :; do sleep 3600 & wait; done"];

/// When a check runs and how its results count. Times are in seconds.
#[derive(Clone, Copy)]
struct Timing {
    period: u64,
    timeout: u64,
    successes: u32,
    failures: u32,
    /// The period until it first passes.
    start_period: u64,
    /// How long it may take to pass first.
    patience: u64,
}

impl Timing {
    /// The timing of two commands that run as one.
    fn and(self, other: Self) -> Self {
        Self {
            period: self.period.min(other.period),
            timeout: self.timeout + other.timeout,
            successes: self.successes.max(other.successes),
            failures: self.failures.min(other.failures),
            start_period: self.start_period.min(other.start_period),
            patience: self.patience.max(other.patience),
        }
    }

    fn probes(self, action: &Value, restarts: bool) -> Value {
        let probe = |period: u64, successes: u32, failures: u64| {
            let mut probe = action.clone();
            probe["periodSeconds"] = period.into();
            probe["timeoutSeconds"] = self.timeout.into();
            probe["successThreshold"] = successes.into();
            probe["failureThreshold"] = failures.min(i32::MAX as u64).into();
            probe
        };
        // A startup probe that gives up restarts the container, which `onUnhealthy: report` must not do.
        let tries = if restarts { self.patience / self.start_period + 2 } else { 1_000_000 };
        json!({
            "startupProbe": probe(self.start_period, 1, tries),
            "readinessProbe": probe(self.period, self.successes, self.failures.into()),
            "livenessProbe": restarts.then(|| probe(self.period, 1, self.failures.into())),
        })
    }
}

/// In a check, zero stands for the default too.
fn or_seconds(span: Option<Span>, default: u64) -> u64 {
    seconds(Span::or_seconds(span.filter(|span| !span.0.is_zero()), default))
}

type Environment<'a> = Vec<(&'a str, &'a str)>;

fn checks(member: &UnitSpec) -> Vec<(Check, Timing, Environment<'_>)> {
    let own = member.service.healthcheck.iter().filter_map(|check| {
        let (period, failures) =
            (or_seconds(check.interval, 30), check.retries.filter(|count| *count > 0).unwrap_or(3));
        let grace = check.start_period.map_or(0, |span| span.0.as_secs());
        let timing = Timing {
            period,
            timeout: or_seconds(check.timeout, 30),
            successes: 1,
            failures,
            start_period: or_seconds(check.start_interval, 1),
            patience: grace + period * u64::from(failures),
        };
        Some((Check::Exec(check.command()?), timing, vec![]))
    });
    let steps = member.probes.iter().map(|probe| {
        let step = &probe.step;
        let (period, failures) = (or_seconds(step.interval, 10), step.failure_threshold.unwrap_or(3).max(1));
        let timing = Timing {
            period,
            timeout: or_seconds(step.timeout, 10),
            successes: step.success_threshold.unwrap_or(1).max(1),
            failures,
            start_period: 1,
            patience: period * u64::from(failures),
        };
        (probe.check.clone(), timing, step.env.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect())
    });
    own.chain(steps).filter(|_| member.identity.role == Role::Service).collect()
}

impl Translation<'_> {
    /// The probes of the container `main`, and the containers that hold the checks it has no room for.
    pub(super) fn probes(&mut self, variables: &mut Variables, main: &Value) -> Result<(Value, Vec<Value>)> {
        let member = variables.member;
        let (mut commands, mut others) = (vec![], vec![]);
        for (check, timing, env) in checks(member) {
            match check {
                Check::Exec(words) => commands.push((wrapped(&words, env.into_iter(), None), timing)),
                other => others.push((other, timing, env)),
            }
        }
        let own = if let Some(timing) = commands.iter().map(|(_, timing)| *timing).reduce(Timing::and) {
            let commands: Vec<_> = commands.into_iter().map(|(words, _)| words).collect();
            Some((self.exec_action(variables, &commands)?, timing))
        } else if let Some(at) = others.iter().position(|(check, ..)| !matches!(check, Check::Image { .. })) {
            let (check, timing, _) = others.remove(at);
            Some((self.action(variables, &check)?, timing))
        } else {
            None
        };

        let mut holders = vec![];
        for (number, (check, timing, env)) in others.into_iter().enumerate() {
            let mut variables = Variables::of(member);
            for (name, value) in env {
                self.set_variable(&mut variables, name, value)?;
            }
            let name = holder_name(main["name"].text(), number);
            let mut holder = timing.probes(&self.action(&mut variables, &check)?, false);
            self.patience.insert(name.clone(), timing.patience);
            holder["name"] = name.into();
            holder["command"] = json!(IDLE);
            holder["env"] = variables.into_list().into();
            holder["image"] = if let Check::Image { image, .. } = check { image.into() } else { main["image"].clone() };
            holder["imagePullPolicy"] = main["imagePullPolicy"].clone();
            holder["securityContext"] = main["securityContext"].clone();
            holders.push(holder);
        }
        let Some((action, timing)) = own else { return Ok((json!({}), holders)) };
        self.patience.insert(main["name"].text().to_owned(), timing.patience);
        Ok((timing.probes(&action, member.service.octocompose.on_unhealthy == OnUnhealthy::Restart), holders))
    }

    fn exec_action(&mut self, variables: &mut Variables, commands: &[Vec<String>]) -> Result<Value> {
        let words = self.all_of(variables, commands)?;
        Ok(json!({"exec": {"command": words.iter().map(|word| escape(word)).collect::<Vec<_>>()}}))
    }

    fn action(&mut self, variables: &mut Variables, check: &Check) -> Result<Value> {
        let member = variables.member;
        let public = |text: &str| {
            let step = member.probes.iter().filter(|probe| probe.check == *check).flat_map(|probe| &probe.step.args);
            let is_hidden = step.map(String::as_str).chain([text]).any(|text| member.sensitive.contains(text));
            if is_hidden || deferred::is_deferred(text) {
                return Err(Error::config("a probe of Kubernetes can't hold a secret or a replica's number")
                    .with_hint("make that check a command in `healthcheck`"));
            }
            Ok(text.to_owned())
        };
        Ok(match check {
            Check::Tcp(port) => json!({"tcpSocket": {"port": port}}),
            Check::Http { port, path, tls, .. } => {
                json!({"httpGet": {"port": port, "path": public(path)?, "scheme": if *tls { "HTTPS" } else { "HTTP" }}})
            }
            Check::Grpc { port, service, .. } => json!({"grpc": {"port": port, "service": public(service)?}}),
            Check::Exec(argv) | Check::Image { argv, .. } => self.exec_action(variables, std::slice::from_ref(argv))?,
            _ => return Err(Error::unsupported("Kubernetes can't run one of its health checks")),
        })
    }
}

/// The name of the container that holds a further check of the container `main`.
pub(crate) fn holder_name(main: &str, number: usize) -> String {
    format!("{}--check-{number}", fit(main, 50))
}
