//! The planner on plain data.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::agenda::Agenda;
use super::conclude::{self, Recovery};
use super::edit::{self, Deploy};
use super::progress::{Attempts, Stage};
use super::service::{OUTAGE, plan};
use super::snapshot::Seen;
use super::step::Step;
use super::world::{Authority, World, later};
use crate::event::Wait;
use crate::model::Map;
use crate::operator::target::Target;
use crate::operator::{Instance, State, Unit};
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::goal::{ChangeKind, OnFailure, Run};
use crate::state::history::Outcome;
use crate::{Error, Timestamp};

const NOTHING: [&str; 0] = [];

/// A world with two targets, whose backend is the test.
struct Scene {
    world: World,
    agenda: Agenda,
    now: Timestamp,
    in_flight: Vec<(String, Step)>,
}

impl Scene {
    /// With `services` started and good. Each one's `image` stands for its version.
    fn running(services: &Value) -> Self {
        let target = |name: &str| (name.to_owned(), Target::unreachable("none", "", Error::failed("no call is made")));
        let mut world = World::new(Arc::new(Map::from([target(""), target("far")])));
        world.orders.authority = Authority::Change;
        let mut scene = Self { world, agenda: Agenda::default(), now: Timestamp::UNIX_EPOCH, in_flight: vec![] };
        scene.want(services);
        scene.complete();
        scene
    }

    fn want(&mut self, services: &Value) {
        self.want_only(services, &Vec::from_iter(services.as_object().unwrap().keys().map(String::as_str)));
    }

    fn want_only(&mut self, services: &Value, covered: &[&str]) {
        let entry = |(name, service): (&String, &Value)| {
            let hashes = vec![format!("{:-<8}", service["image"].as_str().unwrap())];
            let service = serde_json::from_value(service.clone()).unwrap();
            (name.clone(), Arc::new(Entry { name: name.clone(), service, hashes, ..Entry::default() }))
        };
        let entries = services.as_object().unwrap().iter().map(entry).collect();
        let request = Deploy {
            revision: Revision { entries, ..Revision::default() },
            cause: String::new(),
            kind: ChangeKind::Update,
            services: names(covered),
            dropped: BTreeSet::new(),
            starts_all: true,
            on_failure: OnFailure::Revert,
            origins: None,
            idle: BTreeSet::new(),
        };
        edit::deploy(&mut self.world, request, self.now);
        self.begin_anew();
    }

    /// As a new driver does, which knows only what is stored and observed.
    fn begin_anew(&mut self) {
        self.in_flight.clear();
        self.agenda = Agenda::new(&self.world);
    }

    /// Plans all that is due, and gives the steps.
    fn plan(&mut self) -> Vec<String> {
        let mut told = vec![];
        self.agenda.wake(self.now);
        while let Some(name) = self.agenda.next() {
            let decision = plan(&self.world, &self.agenda, &name, self.now);
            self.agenda.accept(&mut self.world, &name, &decision);
            for step in decision.steps {
                let _ = self.world.begin(&name, &step, self.now);
                told.push(match &step {
                    Step::Start(start) => format!("start {}", start.identity.name.trim_end_matches('-')),
                    Step::Stop(seen) => format!("stop {}", seen.name().trim_end_matches('-')),
                    Step::Remove(seen) => format!("remove {}", seen.name().trim_end_matches('-')),
                    Step::Init { .. } => format!("init {name}"),
                    other => panic!("{other:?}"),
                });
                self.in_flight.push((name.clone(), step));
            }
        }
        told
    }

    /// Lets the steps in flight succeed, and plans again.
    fn step(&mut self) -> Vec<String> {
        for (name, step) in std::mem::take(&mut self.in_flight) {
            let target = self.world.entry(&name).map_or("", |entry| entry.target()).to_owned();
            let units = self.world.snapshot.services.entry(name.clone()).or_default();
            match &step {
                Step::Start(start) => {
                    units.retain(|seen| *seen.name() != start.identity.name);
                    let unit = Unit::new(start.identity.clone(), [Instance::new("", State::Running)]);
                    self.world.snapshot.add(Seen::new(&target, unit));
                }
                Step::Stop(seen) => self.end(seen.name(), State::Stopped),
                Step::Remove(gone) => units.retain(|seen| seen.name() != gone.name()),
                _ => {}
            }
            self.agenda.finish(&mut self.world, &name, &step, Ok(()), self.now);
        }
        self.plan()
    }

    fn after(&mut self, time: Duration) -> Vec<String> {
        self.now = later(self.now, time);
        self.plan()
    }

    fn end(&mut self, unit: &str, state: State) {
        let mut units = self.world.snapshot.services.values_mut().flatten();
        let seen = units.find(|seen| seen.name().starts_with(unit)).unwrap();
        seen.unit.instances[0].state = state;
        self.agenda.touch(&seen.unit.identity.service);
    }

    /// Goes on until all is at rest, with every step succeeding, and gives the steps.
    fn settle(&mut self) -> Vec<String> {
        let mut steps = self.plan();
        while !self.agenda.is_at_rest() {
            if self.in_flight.is_empty() {
                self.now = self.agenda.next_timer().expect("it waits for something that never comes");
            }
            steps.extend(self.step());
        }
        steps
    }

    /// Takes the change to its commit, and gives the steps before that.
    fn complete(&mut self) -> Vec<String> {
        let steps = self.settle();
        conclude::commit(&mut self.world, &self.agenda);
        self.begin_anew();
        self.settle();
        steps
    }

    fn give_up(&mut self) -> Recovery {
        let culprit = self.agenda.failures().next().unwrap().0.clone();
        let recovery = conclude::give_up(&mut self.world, &self.agenda, &culprit, "", self.now);
        self.begin_anew();
        recovery
    }

    fn stage(&self, service: &str) -> Stage {
        self.agenda.progress(service).unwrap().stage
    }

    fn wait(&self, service: &str) -> Option<Wait> {
        self.agenda.progress(service).unwrap().wait.clone()
    }
}

fn names(names: &[&str]) -> BTreeSet<String> {
    names.iter().map(|name| (*name).to_owned()).collect()
}

fn migrating(image: &str, step: Value) -> Value {
    json!({"image": image, "octocompose": {"init": [step]}})
}

#[test]
fn a_settled_stack_plans_nothing() {
    let services = json!({"db": {"image": "a"}, "web": migrating("a", json!({"tool": "run"}))});
    let mut scene = Scene::running(&services);
    scene.want(&services);
    assert_eq!(scene.settle(), NOTHING);
    assert_eq!(scene.world.state.revisions.len(), 1);
}

#[test]
fn a_dependant_waits_until_its_dependency_is_good() {
    let services = |image| json!({"db": {"image": image}, "web": {"image": image, "depends_on": {"db": {}}}});
    let mut scene = Scene::running(&services("a"));
    scene.want(&services("b"));
    assert_eq!(scene.plan(), ["stop db-1-a"]);
    assert_eq!(scene.step(), ["start db-1-b"]);
    assert_eq!(scene.step(), NOTHING);
    assert_eq!(scene.after(Duration::from_millis(999)), NOTHING);
    assert_eq!(scene.wait("web"), Some(Wait::Dependency("db".into())));
    assert_eq!(scene.after(Duration::from_millis(1)), ["stop web-1-a"]);
}

#[test]
fn a_new_replica_that_dies_while_others_are_replaced_fails_the_change() {
    let services = |image| json!({"web": {"image": image, "deploy": {"replicas": 2}}});
    let mut scene = Scene::running(&services("a"));
    scene.want(&services("b"));
    assert_eq!([scene.plan(), scene.step(), scene.step()].concat(), ["stop web-1-a", "start web-1-b"]);
    assert_eq!(scene.after(Duration::from_secs(1)), ["stop web-2-a"]);
    scene.end("web-1-b", State::Failed);
    assert_eq!(scene.step(), NOTHING);
    assert_eq!(scene.give_up(), Recovery::Reverting(1));
    assert_eq!(scene.complete(), ["start web-1-a", "start web-2-a"]);
    assert_eq!(scene.world.state.summary(2).unwrap().outcome, Outcome::RolledBack);
}

#[test]
fn a_unit_that_an_interrupted_change_left_must_prove_itself_and_is_undone() {
    let mut scene = Scene::running(&json!({"web": {"image": "a"}}));
    scene.want(&json!({"web": {"image": "b"}}));
    assert_eq!([scene.plan(), scene.step(), scene.step()].concat(), ["stop web-1-a", "start web-1-b"]);
    scene.want(&json!({"web": {"image": "b"}}));
    assert_eq!(scene.plan(), NOTHING);
    assert!(!scene.agenda.is_at_rest());
    scene.end("web-1-b", State::Failed);
    scene.plan();
    assert_eq!(scene.give_up(), Recovery::Reverting(1));
    assert_eq!(scene.complete(), ["start web-1-a"]);
}

#[test]
fn a_migration_is_due_until_it_has_a_receipt() {
    let services = |image| json!({"web": migrating(image, json!({"tool": "run"}))});
    let mut scene = Scene::running(&services("a"));
    scene.want(&services("b"));
    assert_eq!(scene.plan(), ["init web"]);
    let error = edit::restart(&mut scene.world.clone(), &names(&["web"]), names(&["web"]), None, Timestamp::UNIX_EPOCH)
        .unwrap_err();
    assert!(error.message().contains("init steps"), "{error}");
    scene.begin_anew();
    assert_eq!(scene.plan(), ["init web"]);
    assert_eq!(scene.step(), ["stop web-1-a"]);
    scene.begin_anew();
    assert_eq!(scene.settle(), ["stop web-1-a", "start web-1-b"]);
}

#[test]
fn what_a_migration_stops_is_down_while_it_runs() {
    let step = json!({"tool": "run", "stops": ["worker"]});
    let services = |image| json!({"web": migrating(image, step.clone()), "worker": {"image": "a"}});
    let mut scene = Scene::running(&services("a"));
    scene.want_only(&services("b"), &["web"]);
    assert_eq!(scene.plan(), ["stop worker-1-a"]);
    assert_eq!(scene.step(), ["init web"]);
    assert_eq!(scene.wait("worker"), Some(Wait::Migration("web".into())));
    assert_eq!(scene.step(), ["stop web-1-a", "start worker-1-a"]);
}

#[test]
fn an_irreversible_step_bars_the_way_back() {
    let mut scene = Scene::running(&json!({"web": {"image": "a"}}));
    scene.want(&json!({"web": migrating("b", json!({"tool": "run", "irreversible": true}))}));
    assert_eq!(scene.plan(), ["init web"]);
    let (name, step) = scene.in_flight.remove(0);
    scene.agenda.finish(&mut scene.world, &name, &step, Err(Error::failed("no")), scene.now);
    scene.plan();
    assert!(matches!(scene.give_up(), Recovery::Barred(_)));
    assert_eq!(scene.world.state.goal.service("web").run, Run::Paused);
}

#[test]
fn a_change_to_one_service_vouches_for_no_other() {
    let services = |count| json!({"api": {"image": "b"}, "web": {"image": "a", "deploy": {"replicas": count}}});
    let mut scene = Scene::running(&json!({"api": {"image": "a"}, "web": {"image": "a"}}));
    scene.want(&services(1));
    scene.want_only(&services(2), &["web"]);
    assert_eq!(scene.complete(), ["start web-2-a"]);
    assert_eq!(scene.world.state.outcome(), Some(Outcome::Partial));
    assert_eq!(["api", "web"].map(|name| scene.world.state.goal.service(name).proven), [Some(1), Some(3)]);
}

#[test]
fn a_swap_stops_both_holders_before_either_taker_starts() {
    let named = |image, name| json!({"image": image, "container_name": name});
    let mut scene = Scene::running(&json!({"left": named("a", "one"), "right": named("a", "two")}));
    scene.want(&json!({"left": named("b", "two"), "right": named("b", "one")}));
    let mut steps = scene.complete();
    steps.chunks_mut(2).for_each(<[String]>::sort);
    assert_eq!(steps, ["stop left-1-a", "stop right-1-a", "start left-1-b", "start right-1-b"]);
}

#[test]
fn a_dependency_that_isnt_required_holds_back_nobody() {
    for (required, steps) in [(false, &["start web-1-a"][..]), (true, &[])] {
        let mut scene = Scene::running(&json!({"db": {"image": "a"}}));
        let needs = json!({"warm": {"condition": "service_completed_successfully", "required": required}});
        let warm = json!({"image": "a", "octocompose": {"job": "changed"}});
        scene.want(&json!({"db": {"image": "a"}, "warm": warm, "web": {"image": "a", "depends_on": needs}}));
        assert_eq!([scene.plan(), scene.step()].concat(), ["start warm-1-a"]);
        scene.end("warm", State::Failed);
        assert_eq!(scene.plan(), steps);
        assert_eq!(scene.agenda.is_aborted(), required);
    }
}

#[test]
fn a_lost_target_holds_back_its_services_and_their_dependants_and_no_other() {
    let services = |image| {
        let far = json!({"image": image, "octocompose": {"target": "far"}});
        json!({"far": far, "near": {"image": image}, "user": {"image": image, "depends_on": {"far": {}}}})
    };
    let mut scene = Scene::running(&services("a"));
    scene.world.snapshot.services.remove("far");
    scene.world.snapshot.lost.insert("far".into(), Error::unavailable("no answer"));
    scene.want(&services("b"));
    assert_eq!([scene.plan(), scene.step(), scene.step()].concat(), ["stop near-1-a", "start near-1-b"]);
    assert_eq!(scene.wait("far"), Some(Wait::Target("far".into())));
    assert_eq!(scene.after(OUTAGE), NOTHING);
    assert_eq!(["far", "near", "user"].map(|name| scene.stage(name)), [Stage::Failed, Stage::Ready, Stage::Failed]);
    assert!(!scene.agenda.is_aborted());
}

#[test]
fn dependants_stop_first_and_a_repair_leaves_them_so() {
    let needs_db = json!({"image": "a", "depends_on": {"db": {}}});
    let mut scene = Scene::running(&json!({"cache": {"image": "a"}, "db": {"image": "a"}, "web": needs_db}));
    scene.world.orders.authority = Authority::Stop;
    edit::stop(&mut scene.world, &names(&["db", "web"]), Run::Stopped);
    scene.begin_anew();
    assert_eq!(scene.settle(), ["stop web-1-a", "stop db-1-a"]);

    scene.world.snapshot.services.clear();
    scene.world.orders.scope = None;
    for (authority, steps) in [(Authority::Report, &[][..]), (Authority::Repair, &["start cache-1-a"])] {
        scene.world.orders.authority = authority;
        scene.begin_anew();
        assert_eq!(scene.plan(), steps);
    }
}

#[test]
fn a_backoff_doubles_to_a_minute_and_is_forgotten_after_a_quiet_one() {
    let mut attempts = Attempts::default();
    let mut now = Timestamp::UNIX_EPOCH;
    let mut wait_after = |quiet: u64| {
        now = later(now, Duration::from_secs(quiet));
        attempts.note(1, now);
        let began = now;
        now = attempts.pending(now).unwrap_or(now);
        now.duration_since(began).as_secs()
    };
    assert_eq!([0, 0, 0, 0, 0, 0, 0, 0, 0, 61, 0].map(&mut wait_after), [0, 1, 2, 4, 8, 16, 32, 60, 60, 0, 1]);
}
