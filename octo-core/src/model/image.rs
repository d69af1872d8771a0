use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

use super::{Healthcheck, Map};
use crate::{Error, Result, deferred};

record! {
    /// What an image says of itself, and what a backend that only pulls it has to be told of its files.
    pub struct ImageConfig {
        entrypoint: Vec<String>,
        command: Vec<String>,
        user: Option<String>,
        /// Each is `PORT` or `PORT/PROTOCOL`.
        expose: Vec<String>,
        volumes: Vec<String>,
        healthcheck: Option<Healthcheck>,
        /// It has `/bin/sh`.
        shell: bool,
        /// The `UID:GID` of the users that it or its service names.
        users: Map<String>,
        /// The number of each group that they name.
        groups: Map<u32>,
        /// Without a shell: whether it has files where a volume is mounted, by path.
        has_files: Map<bool>,
    }

    /// A file of the project that a service mounts, written into the stack.
    pub struct InlineFile shows(path, mode) {
        /// From the mount's target. Empty for that itself.
        path: String,
        /// Permission bits, in octal.
        mode: Option<String>,
        text: Option<String>,
        base64: Option<String>,
        /// Instead of content: the `NAME/KEY` of an existing Secret that has it.
        secret: Option<String>,
        /// Where a symbolic link leads. With no link, content or mode it is a folder.
        link: Option<String>,
    }
}

impl InlineFile {
    /// A file with this content.
    pub fn holding(content: Vec<u8>) -> Self {
        match std::str::from_utf8(&content).ok().filter(|text| !text.contains('\0') && !deferred::has_reserved(text)) {
            Some(text) => Self { text: Some(text.to_owned()), ..Self::default() },
            None => Self { base64: Some(STANDARD.encode(content)), ..Self::default() },
        }
    }

    /// Its bytes, unless it is a folder or a link.
    pub fn content(&self) -> Result<Option<Vec<u8>>> {
        let decoded = self.base64.as_ref().map(|text| STANDARD.decode(text)).transpose();
        let decoded =
            decoded.map_err(|_| Error::config(format!("the `base64` of the file `{}` is not that", self.path)))?;
        // A stack file can't tell an empty text from none.
        let empty = (self.mode.is_some() && self.link.is_none()).then(Vec::new);
        Ok(decoded.or_else(|| self.text.clone().map(String::into_bytes)).or(empty))
    }
}

/// An architecture as images and Kubernetes name it.
pub fn architecture(name: &str) -> &str {
    match name {
        "x86_64" | "x86-64" => "amd64",
        "aarch64" => "arm64",
        "armhf" | "armel" => "arm",
        "i386" => "386",
        other => other,
    }
}
