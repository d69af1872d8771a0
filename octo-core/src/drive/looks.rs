//! When the driver looks at the backends, and at how much.
//!
//! A look at everything costs as much as the stack is large. Where operators can narrow it, the driver looks at once
//! only at the services that it is working on, and at the rest for a tenth of its time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::observer::forward_wakeups;
use super::site::Site;
use super::{exposure, health};
use crate::model::Map;
use crate::operator::{Health, State};
use crate::plan::agenda::Agenda;
use crate::plan::snapshot::{Seen, Snapshot};
use crate::plan::world::{Authority, World};
use crate::revision::entry::Entry;

/// A look even without a wake-up, in case a backend drops one.
const SAFETY_LOOK: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(500);
/// With more services than this to look at, a look at all of them is as cheap.
const MOST_NARROWED: usize = 32;
const LONGEST_REST: Duration = Duration::from_millis(50);

pub(super) struct Looks {
    site: Arc<Site>,
    /// The services that must be observed anew before they are planned.
    pub stale: BTreeSet<String>,
    /// When everything is looked at next.
    full_at: Instant,
    /// A wake-up brings that forward, but not to before this.
    rested_at: Instant,
    /// Unset once an operator has said that it can't narrow a look.
    can_narrow: bool,
    wakeups: Arc<Notify>,
    watchers: JoinSet<()>,
    /// The wanted versions of the services that have a private port.
    guarded: Map<Arc<Entry>>,
    ports_at: Option<Instant>,
}

impl Looks {
    pub fn new(site: &Arc<Site>) -> Self {
        Self {
            site: site.clone(),
            stale: BTreeSet::new(),
            full_at: Instant::now(),
            rested_at: Instant::now(),
            can_narrow: true,
            wakeups: Arc::default(),
            watchers: JoinSet::new(),
            guarded: Map::new(),
            ports_at: None,
        }
    }

    /// Has the backends' own events wake the driver from now on.
    pub fn watch(&mut self) {
        if self.watchers.is_empty() {
            for target in self.site.targets.values() {
                let wakeups = self.wakeups.clone();
                self.watchers.spawn(forward_wakeups(target.operator.clone(), move || wakeups.notify_one()));
            }
        }
    }

    /// Makes the next look one at everything.
    pub fn expire(&mut self) {
        self.full_at = Instant::now();
    }

    fn is_full_due(&self) -> bool {
        self.full_at <= Instant::now()
    }

    /// Returns when there is reason to look. Safe to cancel.
    pub async fn due(&mut self, agenda: &Agenda) {
        tokio::select! {
            biased;
            () = sleep_until(self.ports_at.map_or(self.full_at, |ports| ports.min(self.full_at))) => {}
            () = self.wakeups.notified() => {
                self.full_at = self.full_at.min(self.rested_at);
                if self.can_narrow && agenda.on_trial().len() <= MOST_NARROWED {
                    self.stale.extend(agenda.on_trial().iter().cloned());
                }
            }
        }
    }

    /// Begins with another goal: judges what was last seen by that one's checks and ports.
    pub fn reset(&mut self, world: &mut World) {
        let is_guarded = |entry: &&Arc<Entry>| {
            let guards = world.is_changing(&entry.name) || world.orders.authority == Authority::Supervise;
            guards && exposure::has_private_port(&self.site, entry)
        };
        let entries = world.wanted().into_iter().flat_map(|revision| revision.entries.values());
        self.guarded = entries.filter(is_guarded).map(|entry| (entry.name.clone(), entry.clone())).collect();
        self.ports_at = (!self.guarded.is_empty()).then(Instant::now);
        let mut seen = std::mem::take(&mut world.snapshot);
        self.judge(world, &mut seen);
        world.snapshot = seen;
    }

    pub fn is_guarding(&self) -> bool {
        !self.guarded.is_empty()
    }

    /// Brings `world` up to date as far as is due. Tells whether that was a look at everything.
    pub async fn look(&mut self, world: &mut World, agenda: &mut Agenda) -> bool {
        let stale = Vec::from_iter(std::mem::take(&mut self.stale));
        if !self.is_full_due() {
            if stale.is_empty() {
                self.look_at_ports(world, agenda);
                return false;
            }
            if let Some(seen) = self.narrowed(&stale, world).await {
                self.take_in(world, agenda, seen, stale);
                self.look_at_ports(world, agenda);
                return false;
            }
        }
        if !self.can_narrow {
            // Under a storm of wake-ups, leave the backend half of its time.
            sleep_until(self.rested_at).await;
        }
        let began = Instant::now();
        let mut seen = self.site.look().await;
        let lost = std::mem::take(&mut seen.lost);
        self.full_at = Instant::now() + if lost.is_empty() { SAFETY_LOOK } else { RETRY };
        if !lost.keys().eq(world.snapshot.lost.keys()) {
            agenda.touch_all();
        }
        world.snapshot.lost = lost;
        let names: BTreeSet<&String> = seen.services.keys().chain(world.snapshot.services.keys()).collect();
        let names = names.into_iter().cloned().collect();
        self.take_in(world, agenda, seen, names);
        self.plan_look_at_ports(world);
        let narrows = self.can_narrow && !agenda.is_at_rest();
        self.rested_at = Instant::now() + if narrows { 9 * began.elapsed() } else { began.elapsed().min(LONGEST_REST) };
        true
    }

    async fn narrowed(&mut self, services: &[String], world: &World) -> Option<Snapshot> {
        if !self.can_narrow || services.len() > MOST_NARROWED || !world.snapshot.lost.is_empty() {
            return None;
        }
        let mut seen = Snapshot::default();
        for (name, target) in self.site.targets.iter() {
            // A look at everything tells of the trouble.
            let units = target.operator.observe_services(services).await.ok()?;
            if units.is_none() {
                self.can_narrow = false;
                self.rested_at = Instant::now();
            }
            units?.into_iter().for_each(|unit| seen.add(Seen::new(name, unit)));
        }
        Some(seen)
    }

    /// Replaces what is known of `services`, and has those planned again that differ.
    fn take_in(&self, world: &mut World, agenda: &mut Agenda, mut seen: Snapshot, services: Vec<String>) {
        self.judge(world, &mut seen);
        for name in services {
            let units = seen.services.remove(&name);
            if units.as_ref() != world.snapshot.services.get(&name) {
                agenda.touch(&name);
                match units {
                    Some(units) => world.snapshot.services.insert(name, units),
                    None => world.snapshot.services.remove(&name),
                };
            }
        }
    }

    /// Adds what only this host knows: the verdicts of its probes, and who listens where.
    fn judge(&self, world: &World, snapshot: &mut Snapshot) {
        for (name, units) in &mut snapshot.services {
            for seen in units.iter_mut().filter(|seen| seen.has_instance(State::Running)) {
                let entry = world.entry(name).filter(|entry| seen.is_of(entry)).or_else(|| Some(world.owner(seen)?.1));
                seen.health = entry.map_or(Health::None, |entry| health::of_unit(&self.site, entry, &seen.unit));
            }
        }
        exposure::mark(&self.site, &self.guarded, snapshot);
    }

    /// A port may open at any time, and no backend tells of that.
    fn look_at_ports(&mut self, world: &mut World, agenda: &mut Agenda) {
        if self.ports_at.is_some_and(|due| due <= Instant::now()) {
            exposure::mark(&self.site, &self.guarded, &mut world.snapshot).iter().for_each(|name| agenda.touch(name));
            self.plan_look_at_ports(world);
        }
    }

    fn plan_look_at_ports(&mut self, world: &World) {
        self.ports_at = self.is_guarding().then(|| Instant::now() + exposure::pause(world));
    }
}
