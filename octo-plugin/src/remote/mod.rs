//! All that is fetched from other hosts or sent to them: files, programs, keys, secrets and notifications.

pub mod fetch;
mod git;
mod github;
mod http;
pub mod install;
pub mod releases;
pub mod trust;
pub mod vault;

use std::path::{Path, PathBuf};

use octo_core::{Environment, Result};

use self::trust::Trust;
use crate::blocking;

#[derive(Clone, Debug)]
pub(crate) struct Remote {
    environment: Environment,
    cache: PathBuf,
    http: http::Http,
    pub trust: Trust,
}

impl Remote {
    pub fn new(environment: &Environment, state_dir: &Path) -> Self {
        let state_dir = std::path::absolute(state_dir).unwrap_or_else(|_| state_dir.to_owned());
        Self {
            environment: environment.clone(),
            cache: state_dir.join("cache"),
            http: http::Http::new(environment),
            trust: Trust::new(state_dir.join("trust"), environment),
        }
    }

    pub fn set_trust_dir(&mut self, dir: PathBuf) {
        self.trust = Trust::new(dir, &self.environment);
    }

    pub async fn post(&self, url: &str, body: &serde_json::Value) -> Result<()> {
        self.http.post(url, body).await
    }
}
