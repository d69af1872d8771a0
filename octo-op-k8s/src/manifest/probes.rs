//! Health checks as probes.
//!
//! A container has one probe of each kind. Commands are joined into one, and any further check gets an idle
//! container to hold it, so the pod is ready only when all of them pass.

use k8s_openapi::api::core::v1::{Container, ExecAction, GRPCAction, HTTPGetAction, Probe, TCPSocketAction};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use octo_core::model::{OnUnhealthy, Span};
use octo_core::operator::{Check, Role, UnitSpec};
use octo_core::{Error, Result, deferred};

use super::text::{Variables, escape};
use super::{Translation, seconds};
use crate::exec::wrapped;
use crate::fields::strings;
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

    /// Gives `container` the probes that do `action` with this timing.
    fn set_probes(self, container: &mut Container, action: &Probe, restarts: bool) {
        let bounded = |count: u64| Some(count.min(i32::MAX as u64) as i32);
        let probe = |period: u64, successes: u32, failures: u64| Probe {
            period_seconds: bounded(period),
            timeout_seconds: bounded(self.timeout),
            success_threshold: bounded(successes.into()),
            failure_threshold: bounded(failures),
            ..action.clone()
        };
        // A startup probe that gives up restarts the container, which `onUnhealthy: report` must not do.
        let tries = if restarts { self.patience / self.start_period + 2 } else { 1_000_000 };
        container.startup_probe = Some(probe(self.start_period, 1, tries));
        container.readiness_probe = Some(probe(self.period, self.successes, self.failures.into()));
        container.liveness_probe = restarts.then(|| probe(self.period, 1, self.failures.into()));
    }
}

/// In a check, zero stands for the default too.
fn or_seconds(span: Option<Span>, default: u64) -> u64 {
    seconds(Span::or_seconds(span.filter(|span| !span.0.is_zero()), default)) as u64
}

type Environment<'a> = Vec<(&'a str, &'a str)>;

fn checks(member: &UnitSpec) -> Vec<(Check, Timing, Environment<'_>)> {
    let own = [member.prepared.healthcheck_of(&member.service)].into_iter().filter_map(|check| {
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
    /// Gives the container `main` its probes. The result holds the checks that it has no room for.
    pub(super) fn add_probes(&mut self, variables: &mut Variables, main: &mut Container) -> Result<Vec<Container>> {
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
            let action = self.action(&mut variables, &check)?;
            let mut holder = Container {
                name: holder_name(&main.name, number),
                command: Some(strings(IDLE)),
                env: variables.into_list(),
                image: if let Check::Image { image, .. } = check { Some(image) } else { main.image.clone() },
                image_pull_policy: main.image_pull_policy.clone(),
                security_context: main.security_context.clone(),
                ..Container::default()
            };
            timing.set_probes(&mut holder, &action, false);
            self.patience.insert(holder.name.clone(), timing.patience);
            holders.push(holder);
        }
        if let Some((action, timing)) = own {
            self.patience.insert(main.name.clone(), timing.patience);
            timing.set_probes(main, &action, member.service.octocompose.on_unhealthy == OnUnhealthy::Restart);
        }
        Ok(holders)
    }

    fn exec_action(&mut self, variables: &mut Variables, commands: &[Vec<String>]) -> Result<Probe> {
        let command = Some(self.all_of(variables, commands)?.iter().map(|word| escape(word)).collect());
        Ok(Probe { exec: Some(ExecAction { command }), ..Probe::default() })
    }

    fn action(&mut self, variables: &mut Variables, check: &Check) -> Result<Probe> {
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
        let number = |port: &u16| IntOrString::Int((*port).into());
        Ok(match check {
            Check::Tcp(port) => {
                Probe { tcp_socket: Some(TCPSocketAction { port: number(port), host: None }), ..Probe::default() }
            }
            Check::Http { port, path, tls, .. } => {
                let scheme = Some(if *tls { "HTTPS" } else { "HTTP" }.to_owned());
                let get = HTTPGetAction { port: number(port), path: Some(public(path)?), scheme, ..Default::default() };
                Probe { http_get: Some(get), ..Probe::default() }
            }
            Check::Grpc { port, service, .. } => {
                let call = GRPCAction { port: (*port).into(), service: Some(public(service)?), ..Default::default() };
                Probe { grpc: Some(call), ..Probe::default() }
            }
            Check::Exec(argv) | Check::Image { argv, .. } => self.exec_action(variables, std::slice::from_ref(argv))?,
            _ => return Err(Error::unsupported("Kubernetes can't run one of its health checks")),
        })
    }
}

/// The name of the container that holds a further check of the container `main`.
pub(crate) fn holder_name(main: &str, number: usize) -> String {
    format!("{}--check-{number}", fit(main, 50))
}
