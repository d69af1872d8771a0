//! A resolved stack: merged, rendered, typed and checked.
//!
//! The types serialise to the shape of `docker compose config`, with defaults left out. That form is also
//! stored in history and sent to executable operators, so fields are only ever added. Paths on the host are
//! absolute. Strings may hold [placeholders](crate::deferred), and never hold a secret.

/// Declares structs whose fields all have defaults and are left out of the serialised form when they hold them.
/// A field without a comment of its own is Compose's key of that name.
///
/// One whose text may hold a secret lists the fields that `Debug` shows, as in `pub struct Step shows(tool)`.
macro_rules! record {
    ($($(#[$meta:meta])* pub struct $name:ident $(shows($($shown:ident),*))? { $($(#[$field_meta:meta])* $field:ident: $kind:ty,)* })*) => {$(
        $crate::model::record!(@debug $name $(shows($($shown),*))? {
            $(#[$meta])*
            #[derive(Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
            #[serde(default)]
            #[non_exhaustive]
            pub struct $name {$(
                $(#[$field_meta])*
                #[doc = ""]
                #[doc = concat!("The key `", stringify!($field), "`.")]
                #[serde(skip_serializing_if = "crate::model::is_default")]
                pub $field: $kind,
            )*}
        });
    )*};
    (@debug $name:ident { $item:item }) => {
        #[derive(Debug)]
        $item
    };
    (@debug $name:ident shows($($shown:ident),*) { $item:item }) => {
        $item
        $crate::model::debug_only!($name: $($shown),*);
    };
}

/// Gives a struct a `Debug` that shows only these fields, since the others may hold a secret.
macro_rules! debug_only {
    ($name:ident: $($field:ident),*) => {
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name))$(.field(stringify!($field), &self.$field))*.finish_non_exhaustive()
            }
        }
    };
}

/// Declares enums of fixed words. The first variant is the default.
macro_rules! words {
    ($($(#[$meta:meta])* pub enum $name:ident { $first:ident = $first_word:literal, $($variant:ident = $word:literal,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub enum $name {
            #[default]
            #[doc = concat!("`", $first_word, "`")]
            #[serde(rename = $first_word)]
            $first,
            $(#[doc = concat!("`", $word, "`")] #[serde(rename = $word)] $variant,)*
        }

        impl $name {
            /// Every value.
            pub const ALL: &[Self] = &[Self::$first, $(Self::$variant),*];

            /// The word, as it is written in files and output.
            pub fn as_str(self) -> &'static str {
                match self {
                    Self::$first => $first_word,
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    )*};
}

/// Declares structs whose fields are all public and all serialised.
macro_rules! report {
    ($($(#[$meta:meta])* pub struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $kind:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct $name {$($(#[$field_meta])* pub $field: $kind,)*}
    )*};
}

pub(crate) use {debug_only, record, report, words};

mod build;
mod deploy;
mod develop;
mod extension;
mod image;
mod mounts;
mod network;
mod repos;
mod service;
mod stack;
mod units;

pub use build::*;
pub use deploy::*;
pub(crate) use develop::*;
pub use extension::*;
pub use image::*;
pub use mounts::*;
pub use network::*;
pub use repos::*;
pub use service::*;
pub use stack::*;
pub use units::*;

/// Things by name, in the order of their names.
pub type Map<T> = std::collections::BTreeMap<String, T>;

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
