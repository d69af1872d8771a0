//! The names that the cluster's DNS would lead from a named instance to another's Service.
//!
//! A service without a known port has no address to put into `/etc/hosts`, and the namespace's own search domain comes
//! before the instance's.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Service;
use octo_core::operator::{Role, UnitSpec};
use octo_core::text::dns_label;
use octo_core::{Error, Result};

use crate::api::{Kind, Marks};
use crate::manifest::hosts::Host;
use crate::manifest::{self, members, network};
use crate::names::{HOSTS, PART_OF, STACK, is_service_name, tag};
use crate::operator::Cluster;
use crate::snapshot::Snapshot;

const ADD_A_PORT: &str = "add the port that it listens on to its `expose`";

impl Cluster {
    /// Those names of the instance's `services` that would lead to another's.
    async fn shadowed(&self, services: &[&Service]) -> Result<BTreeSet<String>> {
        let is_headless = |service: &&&Service| {
            service.spec.as_ref().is_some_and(|spec| spec.cluster_ip.as_deref() == Some(network::HEADLESS))
        };
        let names = services.iter().filter(is_headless).flat_map(|service| service.annotation(HOSTS).split(' '));
        let mut names = BTreeSet::from_iter(names.filter(|name| is_service_name(name)).map(str::to_owned));
        if self.scope.instance.is_none() || names.is_empty() {
            return Ok(BTreeSet::new());
        }
        // The stack that a copy was made of may be started at any time.
        if self.scope.original.is_none() {
            let others = self.api.list_metadata(Kind::Service, &format!("{STACK}!={}", self.scope.id)).await?;
            names.retain(|name| others.iter().any(|other| other.name.as_ref() == Some(name)));
        }
        Ok(names)
    }

    /// Refuses a unit whose settings have such a name for a host.
    pub async fn refuse_shadowed(&self, units: &[&UnitSpec], snapshot: &Snapshot) -> Result<()> {
        let wanted = units.iter().flat_map(|unit| network::services(&self.scope, unit, manifest::kind_of(unit)));
        let wanted = Vec::from_iter(wanted);
        let staying = snapshot.services().filter(|live| wanted.iter().all(|it| it.name() != live.name()));
        let mut errors = vec![];
        for name in self.shadowed(&Vec::from_iter(staying.chain(&wanted))).await? {
            let users = units.iter().flat_map(|unit| members(unit));
            for user in users.filter(|user| dns_label(&user.identity.service) != name) {
                let service = &user.identity.service;
                let why =
                    format!("without a known port, that name is another's in the namespace {}", self.scope.namespace);
                if names_host(user, &name) {
                    errors.push(Error::config(format!("{service} names `{name}`; {why}")).with_hint(ADD_A_PORT));
                } else if user.service.depends_on.contains_key(&name) {
                    let warning = Error::config(format!("{service} can't reach `{name}`; {why}"));
                    self.reporter.warn(warning.with_hint(ADD_A_PORT));
                }
            }
        }
        Error::all(errors)
    }

    /// In a copy: the names of the stack's own Services that none of the copy's stands for, as when it hasn't started that.
    async fn only_the_originals(&self, snapshot: &Snapshot) -> Result<Vec<String>> {
        let Some(original) = self.scope.original.as_ref().filter(|_| self.scope.instance.is_some()) else {
            return Ok(vec![]);
        };
        let theirs = self.api.list_metadata(Kind::Service, &format!("{PART_OF}={}", tag(original))).await?;
        let own = BTreeSet::from_iter(snapshot.services().flat_map(|service| service.annotation(HOSTS).split(' ')));
        let declared = self.scope.declared.iter().map(|name| dns_label(name));
        Ok(theirs
            .into_iter()
            .filter_map(|meta| meta.name)
            .chain(declared)
            .filter(|name| !own.contains(name.as_str()))
            .collect())
    }

    /// The entry that leads such names nowhere, since a program may have one in its code.
    pub async fn dead_end(&self, unit: &UnitSpec, snapshot: &Snapshot) -> Result<Option<Host>> {
        let mut names = self.shadowed(&Vec::from_iter(snapshot.services())).await?;
        names.extend(self.only_the_originals(snapshot).await?);
        // It is the pod's own host name.
        if unit.identity.role == Role::Service && manifest::kind_of(unit) != Kind::StatefulSet {
            names.remove(&dns_label(&unit.identity.service));
        }
        Ok(Host::nowhere(Vec::from_iter(names)))
    }
}

/// Whether one of the unit's variables is `host`, or a variable or word has it in a URL.
fn names_host(unit: &UnitSpec, host: &str) -> bool {
    let values = Vec::from_iter(unit.service.variables().map(|(_, value)| value.to_owned()));
    let is_in_url = |text: &String| {
        let mut authorities = text.split("//").skip(1).chain(text.split('@').skip(1));
        authorities.any(|rest| rest.split(['/', ':', '?', ' ']).next() == Some(host))
    };
    values.iter().any(|value| value == host) || values.iter().chain(&unit.service.argv()).any(is_in_url)
}
