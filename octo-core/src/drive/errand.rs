//! What an engine on a server is told by the caller that has sent it a command.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::site::Site;
use crate::Error;
use crate::config::Naming;
use crate::ipc::Socket;
use crate::model::Map;
use crate::operator::Origin;
use crate::state::history::Author;

/// What only the caller's machine knows. It holds secrets, so it must not be logged or stored.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Errand {
    pub(crate) author: Author,
    /// The server, as the caller names it.
    pub(crate) address: String,
    /// The caller's folder and files, and what gave the project its name.
    pub(crate) caller: Option<(Origin, Naming)>,
    /// The same, if the files don't load, and why.
    pub(crate) broken: Option<(Origin, Error)>,
    /// The folder from which the caller last started the project there.
    pub(crate) started_from: Option<Origin>,
    pub(crate) commit: Option<String>,
    /// By service: the files that were sent because its arguments name them. They count as `inputs`.
    pub(crate) scripts: Map<Vec<PathBuf>>,
    /// By the name that the stack has for it: a hash of the files that are laid over a source which is bound writable.
    pub(crate) laid: Map<String>,
    /// The values of the secrets that a tool has given on the caller's machine.
    pub(crate) secrets: Map<Vec<u8>>,
    /// What loading has fetched there, by request.
    pub(crate) downloads: Map<Vec<u8>>,
    /// For a command that changes no service's files: the folder in which its own lie, and the one that it stands for.
    pub(crate) draft: Option<(PathBuf, PathBuf)>,
    /// For one that does: the folder in which whoever has laid them listens.
    pub(crate) layer: Option<PathBuf>,
}

/// Where an [`Errand::layer`] listens.
pub(crate) fn layer_socket(dir: &Path) -> Socket {
    Socket::new(dir, "layer")
}

/// What a command tells whoever has laid its files. It goes on once that has answered.
#[derive(Serialize, Deserialize)]
pub(crate) enum LayerNews {
    /// The files are those of this revision.
    Revision(u32),
    /// This earlier revision must find its own files when it starts again.
    GoingBack(u32),
}

impl Site {
    pub async fn tell_layer(&self, news: LayerNews) {
        if let Some(dir) = self.surroundings.errand.as_ref().and_then(|errand| errand.layer.as_ref()) {
            layer_socket(dir).ask::<()>(&news).await;
        }
    }
}

impl Errand {
    /// For reading a stack as the server at `address` would, without going there.
    pub fn to(address: &crate::ssh::Address) -> Self {
        Self { address: address.to_string(), ..Self::default() }
    }
}
