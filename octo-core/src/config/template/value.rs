//! The values that templates compute with.

use std::rc::Rc;
use std::sync::Arc;

use super::consumers::Bound;
use super::{Fault, Outcome, Scope};
use crate::config::tree::Node;
use crate::{Error, deferred};

#[derive(Clone)]
pub(super) enum Value {
    Nil,
    /// A key that this value lacks. It may be tested, but not used.
    Missing(Rc<(Value, String)>),
    Text(Arc<str>),
    /// A scalar that may be a number or a boolean. It keeps its text, so `1.10` prints as it was written.
    Plain(Arc<str>),
    List(Rc<Vec<Value>>),
    /// A mapping of the files, whose templates are rendered in this scope when they are read.
    Tree(Node, Scope),
    Object(Object),
}

/// A mapping that is worked out when it is read.
#[derive(Clone)]
pub(super) enum Object {
    Root,
    Env,
    Configs,
    Services,
    Secrets,
    Repos,
    RepoFiles,
    RepoFile(Arc<str>),
    Service,
    Ports,
    /// The service's `volumes`, `secrets` or `configs`.
    Mounted(&'static str),
    Endpoints,
    /// A service, or one of its replicas.
    Endpoint(usize, Option<u32>),
    EndpointPorts(usize, Option<u32>),
    Relations,
    Consumer,
    /// A provider's provisions.
    Consumers,
    /// An item of one of them.
    Bound(Rc<Bound>),
    Params,
}

impl Value {
    pub fn string(text: impl AsRef<str>) -> Self {
        Self::Text(text.as_ref().into())
    }

    pub fn plain(value: impl ToString) -> Self {
        Self::Plain(value.to_string().into())
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Plain(text) => Some(text),
            _ => None,
        }
    }

    pub fn number(&self) -> Option<f64> {
        let text = self.text().filter(|text| !text.starts_with(char::is_alphabetic))?;
        text.parse().ok().filter(|number: &f64| number.is_finite())
    }

    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Nil | Self::Missing(_))
    }

    /// Fails unless all of the value's text is known now, as it must be to be compared or tested.
    pub fn require_known(&self) -> Outcome<()> {
        let late = self.text().map(deferred::values).unwrap_or_default();
        let refuse = |what: &str, hint: &str| {
            Err(Error::config(format!("a template can't test or take apart {what}")).with_hint(hint).into())
        };
        match late.iter().find(|value| **value != deferred::Value::Replica) {
            _ if late.iter().any(deferred::Value::is_secret) => {
                refuse("a secret", "a secret can be printed, or passed to a text function such as b64enc")
            }
            Some(deferred::Value::Param(_)) => refuse("a parameter", "test $OCTO_PARAM_NAME in the action's command"),
            Some(_) => refuse("a port or path that is chosen when the service starts", "print it as it is"),
            None if late.is_empty() => Ok(()),
            None => Err(Fault::PerReplica),
        }
    }
}

impl From<Object> for Value {
    fn from(object: Object) -> Self {
        Self::Object(object)
    }
}
