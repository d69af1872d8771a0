//! `plan`, and differences for people.

use octo_core::Result;
use octo_core::engine::{Action, ApplyOptions, FieldChange, OperationKind, Plan};
use octo_core::operator::ObjectAction;
use octo_core::text::printable;

use super::Session;
use crate::args::{Json, Reveal, Scope};
use crate::console::style::{Palette, Tone, one_line, plural};

const CHANGES_FOUND: u8 = 3;

impl Session {
    pub(super) async fn plan(&self, scope: &Scope, json: Json, reveal: Reveal, exit_code: bool) -> Result<u8> {
        let project = self.load(&scope.services).await?;
        let mut options = scope.narrow(ApplyOptions::default());
        options.reveal = reveal.on;
        let plan = self.interruptible(project.plan(&options)).await?;
        self.print_plan(&plan, json)?;
        Ok(if exit_code && plan.has_changes() { CHANGES_FOUND } else { 0 })
    }

    pub(super) fn print_plan(&self, plan: &Plan, json: Json) -> Result<()> {
        if json.on { self.console.json(plan) } else { self.console.write(describe(plan, self.console.palette())) }
    }
}

fn describe(plan: &Plan, palette: Palette) -> String {
    let heading = one_line(&format!("{} on {}", plan.project, plan.destination));
    let mut text = palette.paint(Tone::Strong, &heading) + "\n";
    for service in plan.changes() {
        let (sign, tone) = match service.action {
            Action::Create | Action::Start | Action::Run => ('+', Tone::Good),
            Action::Remove | Action::Stop => ('-', Tone::Bad),
            _ => ('~', Tone::Busy),
        };
        let action = palette.paint(tone, &format!("{sign} {}", service.action));
        let cause = if service.cause.is_empty() { String::new() } else { format!(": {}", one_line(&service.cause)) };
        text += &format!("{action} {}{cause}\n", one_line(&service.name));
        text += &differences(&service.diff, "    ", palette);
        text.extend(service.steps.iter().map(|step| format!("    first runs: {}\n", one_line(step))));
        for operation in &service.operations {
            if let (OperationKind::PostStart | OperationKind::AfterJoin | OperationKind::BeforeLeave, Some(replica)) =
                (operation.kind, operation.replica)
            {
                text += &format!("    also runs: {} for replica {replica}\n", operation.kind);
            }
        }
        text.extend(
            service.gap.iter().map(|gap| format!("    {} {}\n", palette.paint(Tone::Busy, "gap:"), one_line(gap))),
        );
    }
    for object in &plan.objects {
        let (sign, tone) = match object.action {
            ObjectAction::Create => ('+', Tone::Good),
            ObjectAction::Remove => ('-', Tone::Bad),
            _ => ('~', Tone::Busy),
        };
        text += &format!("{} {}\n", palette.paint(tone, &format!("{sign} {}", object.action)), one_line(&object.name));
    }
    let count = |action: Action| plan.services.iter().filter(|service| service.action == action).count();
    let counts = Action::ALL.iter().filter(|action| **action != Action::Keep && count(**action) > 0);
    let mut counts: Vec<String> = counts.map(|action| format!("{} to {action}", count(*action))).collect();
    counts.extend((!plan.objects.is_empty()).then(|| format!("{} to change", plural(plan.objects.len(), "object"))));
    if counts.is_empty() {
        return text + "No changes.\n";
    }
    counts.push(format!("{} unchanged", count(Action::Keep)));
    format!("{text}\n{}.\n", counts.join(", "))
}

pub(super) fn differences(changes: &[FieldChange], indent: &str, palette: Palette) -> String {
    let mut text = String::new();
    for change in changes {
        let path = one_line(&change.path);
        let value =
            |tone, value: &str| palette.paint(tone, &if value.is_empty() { "\"\"".into() } else { one_line(value) });
        text += &match (&change.old, &change.new) {
            (Some(old), Some(new)) if old.trim_end().contains('\n') || new.trim_end().contains('\n') => {
                let lines = changed_lines(old, new).map(|(sign, line)| {
                    let tone = if sign == '-' { Tone::Bad } else { Tone::Good };
                    format!("{indent}    {}\n", palette.paint(tone, &format!("{sign} {}", printable(line))))
                });
                format!("{indent}~ {path}:\n{}", lines.collect::<String>())
            }
            (Some(old), Some(new)) => {
                format!("{indent}~ {path}: {} -> {}\n", value(Tone::Bad, old), value(Tone::Good, new))
            }
            (None, Some(new)) => format!("{indent}+ {path}: {}\n", value(Tone::Good, new)),
            (Some(old), None) => format!("{indent}- {path}: {}\n", value(Tone::Bad, old)),
            (None, None) => format!("{indent}~ {path}\n"),
        };
    }
    text
}

/// The lines between what two texts share at their beginning and at their end.
fn changed_lines<'a>(old: &'a str, new: &'a str) -> impl Iterator<Item = (char, &'a str)> {
    let same = old.split('\n').zip(new.split('\n')).take_while(|(old, new)| old == new).count();
    let [mut old, mut new] = [old, new].map(|text| text.split('\n').skip(same).collect::<Vec<_>>());
    while !old.is_empty() && old.last() == new.last() {
        old.pop();
        new.pop();
    }
    old.into_iter().map(|line| ('-', line)).chain(new.into_iter().map(|line| ('+', line)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_reads_as_prose() {
        let plan = serde_json::json!({"project": "shop", "destination": "baremetal", "services": [
            {"name": "db", "action": "keep"},
            {"name": "web", "action": "replace", "cause": "it changed", "steps": ["run migrate"], "gap": "one replica", "diff": [
                {"path": "environment.A", "old": "1", "new": "\u{1b}[2J"},
                {"path": "environment.B", "new": ""},
                {"path": "configs.c", "old": "a\nb\nc\n", "new": "a\nB\nc\n"}]},
            {"name": "old", "action": "remove", "cause": "it left the files"}]});
        let expected = r#"shop on baremetal
~ replace web: it changed
    ~ environment.A: 1 -> \u{1b}[2J
    + environment.B: ""
    ~ configs.c:
        - b
        + B
    first runs: run migrate
    gap: one replica
- remove old: it left the files

1 to replace, 1 to remove, 1 unchanged.
"#;
        assert_eq!(describe(&serde_json::from_value(plan).unwrap(), Palette(false)), expected);
    }
}
