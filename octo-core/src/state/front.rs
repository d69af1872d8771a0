//! What a front stores, so that its successor carries on. Only a front writes it.

use std::path::{Path, PathBuf};

use super::format::{decode, encode};
use crate::model::Map;
use crate::operator::front::Routing;
use crate::{Result, files};

impl Routing {
    fn path(dir: &Path, service: &str) -> PathBuf {
        dir.join("front").join(format!("{service}.json"))
    }

    fn stored_services(dir: &Path) -> impl Iterator<Item = String> {
        let files = std::fs::read_dir(dir.join("front")).into_iter().flatten().flatten();
        files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".json")?.to_owned()))
    }

    /// All that is stored in `dir`, by service. A damaged file is an empty one, since the next change gives all of it again.
    pub fn read_all(dir: &Path) -> Map<Self> {
        let read = |service: String| {
            let bytes = files::read(&Self::path(dir, &service)).ok().flatten();
            let routing = bytes.and_then(|bytes| decode(&service, &bytes).ok());
            (service, routing.unwrap_or_default())
        };
        Self::stored_services(dir).map(read).collect()
    }

    pub(crate) fn is_any_stored(dir: &Path) -> bool {
        Self::stored_services(dir).next().is_some()
    }

    /// Stores it, to survive a power cut.
    pub fn write(&self, dir: &Path, service: &str) -> Result<()> {
        files::replace(&Self::path(dir, service), &encode(self)?, true)
    }

    /// Removes what is stored, which a full disk allows.
    pub fn remove(dir: &Path, service: &str) -> Result<()> {
        files::remove(&Self::path(dir, service))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_releases_file_opens_whole() {
        let dir = tempfile::tempdir().unwrap();
        let stored = r#"{"format":1,"data":{"ports":[{"host_ip":"0.0.0.0","port":8080,"target":80}],"admitted":{"web-1-ab":""}}}"#;
        files::replace(&Routing::path(dir.path(), "web"), stored.as_bytes(), false).unwrap();
        let routing = &Routing::read_all(dir.path())["web"];
        let [port] = &routing.front.ports[..] else { panic!("{routing:?}") };
        assert_eq!((port.host(), port.port, port.target), ("0.0.0.0", 8080, 80));
        assert_eq!(Vec::from_iter(routing.admitted.keys()), ["web-1-ab"]);
    }
}
