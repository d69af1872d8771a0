//! Helpers for the fields of k8s-openapi's types.

/// `items`, unless there is none: the server leaves an empty list out, and so do we.
pub(crate) fn any_of<T, C: FromIterator<T>>(items: impl IntoIterator<Item = T>) -> Option<C> {
    let mut items = items.into_iter().peekable();
    items.peek().is_some().then(|| items.collect())
}

/// `value`, unless it says nothing.
pub(crate) fn unless_empty<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

pub(crate) fn strings<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    words.into_iter().map(str::to_owned).collect()
}

/// `value` for a field that only some versions of the types make optional.
pub(crate) fn required<T, F: From<T>>(value: T) -> F {
    value.into()
}

/// Reads such a field.
pub(crate) trait Required<T> {
    fn given(&self) -> Option<&T>;
}

impl<T> Required<T> for T {
    fn given(&self) -> Option<&T> {
        Some(self)
    }
}

impl<T> Required<T> for Option<T> {
    fn given(&self) -> Option<&T> {
        self.as_ref()
    }
}
