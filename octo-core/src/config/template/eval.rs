//! Parses a template and walks its syntax tree.

use std::cell::Cell;

use gotmpl::TemplateError;
use gotmpl::parse::{BranchNode, DefineNode, Expr, ListNode, Node, Number, Parser, PipeNode, SmolStr};

use super::value::{Object, Value};
use super::{Context, Outcome, Scope, functions};
use crate::config::brief;
use crate::config::limits::TEMPLATE_BYTES;
use crate::config::variables::{refuse_reserved, unescape};
use crate::{Error, Result};

/// The parser takes a missing `{{end}}`, and stops at a stray one. So this is added, and must come out last.
const SENTINEL: &str = "{{nil}}";

pub(super) struct Template {
    body: ListNode,
    defines: Vec<DefineNode>,
}

enum Flow {
    Next,
    Break,
    Continue,
}

struct Run<'r, 'a> {
    template: &'r Template,
    context: &'r Context<'a>,
    scope: Scope,
    /// The line that is being run.
    line: &'r Cell<usize>,
    variables: Vec<(SmolStr, Value)>,
    out: String,
}

impl Template {
    /// Sets `line` to that of a syntax error.
    pub fn parse(source: &str, line: &Cell<usize>) -> Result<Self> {
        let wrong = |why: &str| {
            Error::config(format!("the template's syntax is wrong: {why}"))
                .with_hint("a literal `{{` is written {{\"{{\"}}")
        };
        if source.len() > TEMPLATE_BYTES {
            return Err(Error::config("a template can't be larger than 1 MiB"));
        }
        let source = format!("{source}{SENTINEL}");
        let (mut body, defines) =
            Parser::new(&source, "{{", "}}").and_then(Parser::parse).map_err(|cause| match cause {
                TemplateError::Parse { line: at, message, .. } | TemplateError::Lex { line: at, message, .. } => {
                    line.set(at.max(1));
                    wrong(&brief(&message))
                }
                other => wrong(&brief(&other.to_string())),
            })?;
        match body.nodes.pop() {
            Some(Node::Action(last)) if last.pos.offset >= source.len() - SENTINEL.len() => Ok(Self { body, defines }),
            _ => Err(wrong("an `{{end}}` is missing, or there is one too many")),
        }
    }

    pub fn run(&self, context: &Context<'_>, scope: Scope, line: &Cell<usize>) -> Outcome<Value> {
        let root = Value::from(Object::Root);
        let variables = vec![("$".into(), root.clone())];
        let mut run = Run { template: self, context, scope, line, variables, out: String::new() };
        // One action alone keeps the type of its value, so that a `false` that is passed on stays false.
        if let [Node::Action(action)] = self.body.nodes.as_slice()
            && action.pipe.decl.is_empty()
        {
            let value = run.pipeline(&action.pipe, &root)?;
            run.print(&value)?;
            return Ok(if value.text().is_some() { value } else { Value::string(run.out) });
        }
        run.list(&self.body, &root)?;
        Ok(Value::string(run.out))
    }
}

impl Run<'_, '_> {
    fn print(&mut self, value: &Value) -> Outcome<()> {
        let text = self.context.printed(value, self.scope)?;
        self.context.budget.spend(0, text.len())?;
        self.out.push_str(text);
        Ok(())
    }

    fn list(&mut self, list: &ListNode, dot: &Value) -> Outcome<Flow> {
        self.context.nested(|| {
            for node in &list.nodes {
                let flow = self.node(node, dot)?;
                if !matches!(flow, Flow::Next) {
                    return Ok(flow);
                }
            }
            Ok(Flow::Next)
        })
    }

    fn node(&mut self, node: &Node, dot: &Value) -> Outcome<Flow> {
        match node {
            Node::Text(text) => {
                self.context.budget.spend(1, text.text.len())?;
                self.out.push_str(&unescape(&text.text));
            }
            Node::Action(action) => {
                let value = self.pipeline(&action.pipe, dot)?;
                match action.pipe.decl.first() {
                    Some(name) => self.bind(name, value, action.pipe.is_assign)?,
                    None => self.print(&value)?,
                }
            }
            Node::If(branch) | Node::With(branch) | Node::Range(branch) => {
                let outer = self.variables.len();
                let flow = match node {
                    Node::Range(_) => self.range(branch, dot),
                    _ => self.branch(branch, dot, matches!(node, Node::With(_))),
                };
                self.variables.truncate(outer);
                return flow;
            }
            Node::Template(call) => self.call_template(&call.name, call.pipe.as_ref(), dot)?,
            Node::List(list) => return self.list(list, dot),
            Node::Break(_) => return Ok(Flow::Break),
            Node::Continue(_) => return Ok(Flow::Continue),
            Node::Define(_) => {}
        }
        Ok(Flow::Next)
    }

    fn call_template(&mut self, name: &SmolStr, pipe: Option<&PipeNode>, dot: &Value) -> Outcome<()> {
        self.context.budget.spend(self.template.defines.len() / 8, 0)?;
        let define = self.template.defines.iter().rfind(|define| define.name == *name);
        let define = define.ok_or_else(|| Error::config(format!("no template `{}` is defined here", brief(name))))?;
        let dot = pipe.map_or(Ok(Value::Nil), |pipe| self.pipeline(pipe, dot))?;
        let outer = std::mem::replace(&mut self.variables, vec![("$".into(), dot.clone())]);
        self.list(&define.body, &dot)?;
        self.variables = outer;
        Ok(())
    }

    fn variable(&mut self, name: &SmolStr) -> Result<&mut Value> {
        self.context.budget.spend(self.variables.len() / 8, 0)?;
        let found = self.variables.iter_mut().rfind(|(known, _)| known == name).map(|(_, value)| value);
        found.ok_or_else(|| Error::config(format!("the template has no variable {}", brief(name))))
    }

    fn bind(&mut self, name: &SmolStr, value: Value, assign: bool) -> Result<()> {
        match assign {
            true => *self.variable(name)? = value,
            false => self.variables.push((name.clone(), value)),
        }
        Ok(())
    }

    fn branch(&mut self, branch: &BranchNode, dot: &Value, with: bool) -> Outcome<Flow> {
        let value = self.pipeline(&branch.pipe, dot)?;
        if let Some(name) = branch.pipe.decl.first() {
            self.bind(name, value.clone(), branch.pipe.is_assign)?;
        }
        match (self.context.is_true(&value, self.scope)?, &branch.else_body) {
            (true, _) => self.list(&branch.body, if with { &value } else { dot }),
            (false, Some(otherwise)) => self.list(otherwise, dot),
            (false, None) => Ok(Flow::Next),
        }
    }

    fn range(&mut self, branch: &BranchNode, dot: &Value) -> Outcome<Flow> {
        let (context, scope) = (self.context, self.scope);
        let subject = self.pipeline(&branch.pipe, dot)?;
        subject.require_known()?;
        let keys = context.keys(&subject, scope)?;
        let count = match &subject {
            Value::List(items) => items.len(),
            Value::Missing(_) => return Err(context.absent(&subject, scope).into()),
            Value::Text(text) | Value::Plain(text) => {
                text.parse().map_err(|_| Error::config("`range` takes a list, a mapping or a count"))?
            }
            _ => keys.len(),
        };
        let outer = self.variables.len();
        for index in 0..count {
            let (key, item) = match (&subject, keys.get(index)) {
                (Value::List(items), _) => (Value::plain(index), items[index].clone()),
                (_, Some(key)) => (Value::string(key), context.field(&subject, key, scope)?),
                _ => (Value::plain(index), Value::plain(index)),
            };
            self.variables.truncate(outer);
            for (name, value) in branch.pipe.decl.iter().rev().zip([item.clone(), key]) {
                self.bind(name, value, branch.pipe.is_assign)?;
            }
            if let Flow::Break = self.list(&branch.body, &item)? {
                break;
            }
        }
        match &branch.else_body {
            Some(otherwise) if count == 0 => self.list(otherwise, dot),
            _ => Ok(Flow::Next),
        }
    }

    fn pipeline(&mut self, pipe: &PipeNode, dot: &Value) -> Outcome<Value> {
        self.line.set(pipe.pos.line);
        self.context.nested(|| {
            let mut piped = None;
            for command in &pipe.commands {
                piped = Some(match (command.args.as_slice(), piped) {
                    ([Expr::Identifier(_, name), arguments @ ..], piped) => self.call(name, arguments, piped, dot)?,
                    ([value], None) => self.expression(value, dot)?,
                    _ => return Err(Error::config("only a function takes arguments, or stands after `|`").into()),
                });
            }
            piped.ok_or_else(|| Error::config("a template's action is empty").into())
        })
    }

    fn call(&mut self, name: &str, arguments: &[Expr], piped: Option<Value>, dot: &Value) -> Outcome<Value> {
        let mut values = vec![];
        for (index, argument) in arguments.iter().enumerate() {
            let value = self.expression(argument, dot)?;
            let is_last = index + 1 == arguments.len() && piped.is_none();
            if matches!(name, "and" | "or") && (is_last || self.context.is_true(&value, self.scope)? == (name == "or"))
            {
                return Ok(value);
            }
            values.push(value);
        }
        match piped {
            Some(last) if matches!(name, "and" | "or") => return Ok(last),
            piped => values.extend(piped),
        }
        let cost = |value: &Value| value.text().map_or(0, str::len);
        self.context.budget.spend(2, values.iter().map(cost).sum())?;
        let result = functions::call(self.context, self.scope, name, &values)?;
        self.context.budget.spend(0, cost(&result))?;
        Ok(result)
    }

    fn expression(&mut self, expression: &Expr, dot: &Value) -> Outcome<Value> {
        self.context.budget.spend(1, 0)?;
        let (start, fields): (Value, &[SmolStr]) = match expression {
            Expr::Dot(_) => (dot.clone(), &[]),
            Expr::Field(_, fields) => (dot.clone(), fields),
            Expr::Variable(_, name, fields) => (self.variable(name)?.clone(), fields),
            Expr::Chain(_, start, fields) => (self.expression(start, dot)?, fields),
            Expr::Identifier(_, name) => (self.call(name, &[], None, dot)?, &[]),
            Expr::Pipe(_, pipe) => (self.pipeline(pipe, dot)?, &[]),
            Expr::String(_, text) => {
                self.context.budget.spend(text.len() / 64, 0)?;
                (refuse_reserved(text).map(|()| Value::Text(text.clone()))?, &[])
            }
            Expr::Number(_, Number::Int(number)) => (Value::plain(number), &[]),
            Expr::Number(_, Number::Uint(number)) => (Value::plain(number), &[]),
            Expr::Number(_, Number::Float(number)) => (Value::plain(number), &[]),
            Expr::Bool(_, flag) => (Value::plain(flag), &[]),
            Expr::Nil(_) => (Value::Nil, &[]),
        };
        fields.iter().try_fold(start, |value, key| self.context.field(&value, key, self.scope))
    }
}

impl Context<'_> {
    pub(super) fn is_true(&self, value: &Value, scope: Scope) -> Outcome<bool> {
        value.require_known()?;
        Ok(match value {
            Value::Nil | Value::Missing(_) => false,
            Value::Text(text) => !text.is_empty(),
            Value::Plain(text) => !matches!(&**text, "" | "false" | "False" | "FALSE") && value.number() != Some(0.0),
            Value::List(items) => !items.is_empty(),
            Value::Tree(node, _) => node.entries().next().is_some(),
            Value::Object(_) => !self.keys(value, scope)?.is_empty(),
        })
    }

    pub(super) fn printed<'v>(&self, value: &'v Value, scope: Scope) -> Outcome<&'v str> {
        match value {
            Value::Nil => Ok(""),
            Value::Text(text) | Value::Plain(text) => Ok(text),
            Value::Missing(_) => Err(self.absent(value, scope).into()),
            Value::List(_) => {
                Err(Error::config("a list can't be printed as it is").with_hint("use join, toJson or range").into())
            }
            Value::Tree(..) | Value::Object(_) => {
                let hint = format!("use toJson, or one of its keys: {}", brief(&self.keys(value, scope)?.join(", ")));
                Err(Error::config("a mapping can't be printed as it is").with_hint(hint).into())
            }
        }
    }
}
