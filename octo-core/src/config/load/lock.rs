//! `octo.lock`, which pins the remote includes and all that they fetch.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::json;

use super::Merged;
use super::layers::Loader;
use crate::config::files::{self, Base, File};
use crate::config::tree::Node;
use crate::config::{Loaded, read, to_yaml};
use crate::event::Reporter;
use crate::model::{Chart, Map, SourceBuild, platform};
use crate::plugin::{Install, Installed, Plugins};
use crate::{Error, Result};

pub(crate) const LOCK_FILE: &str = "octo.lock";
const LOCK_FORMAT: u32 = 1;

/// What `octo.lock` holds.
#[derive(Clone, Default)]
pub(crate) struct Lock {
    /// With only what it stores of each.
    pub(super) charts: Vec<Chart>,
    downloads: Pins,
}

#[derive(Clone, Default)]
struct Pins {
    /// The SHA-256 of each file and program that the charts name, by its URL. A program's is that of its executable.
    files: Map<String>,
    /// The commit of each branch or tag that they build, by `REPO#REF`.
    commits: Map<String>,
}

/// What the charts have fetched, in this run or in one that the lock tells of.
#[derive(Default)]
pub(in crate::config) struct Downloads(Mutex<Pins>);

impl Downloads {
    /// What `lock` says of them holds until one of its charts is another.
    pub(super) fn of(lock: Option<Lock>, charts: &[Chart]) -> Self {
        let is_replaced = |old: &Chart| charts.iter().all(|now| (&now.url, &now.sha256) != (&old.url, &old.sha256));
        Self(Mutex::new(lock.filter(|lock| !lock.charts.iter().any(is_replaced)).unwrap_or_default().downloads))
    }

    fn all(&self) -> std::sync::MutexGuard<'_, Pins> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Merged {
    /// Whether a remote file has written the key at `path`.
    pub(super) fn is_from_chart(&self, path: &[&str]) -> bool {
        self.tree.find(path).is_some_and(|node| matches!(self.files.of(node.at).base, Base::Remote(_)))
    }

    pub(super) fn pinned(&self, url: &str) -> Option<String> {
        self.downloads.all().files.get(url).cloned()
    }

    /// Refuses other content than `url` has had so far.
    pub(super) fn pin(&self, url: &str, sha256: &str) -> Result<()> {
        match self.downloads.all().files.entry(url.to_owned()).or_insert_with(|| sha256.to_owned()) {
            known if known == sha256 => Ok(()),
            known => Err(Error::untrusted(format!("its SHA-256 is {sha256}, not {known}")).with_hint(CHANGED)),
        }
    }
}

pub(super) const CHANGED: &str = "octo.lock pins its checksum; if the change is expected, delete its entry there";

impl Loaded {
    /// Installs the program that is written at `path`. A chart's is the one that it has been so far.
    pub async fn install(
        &self,
        plugins: &dyn Plugins,
        path: &[&str],
        mut request: Install,
        reporter: &Reporter,
    ) -> Result<Option<Installed>> {
        let has_ref = request.program.source.as_ref().is_some_and(|source| source.reference.is_some());
        let is_charts = self.merged.is_from_chart(&[path, &["source", if has_ref { "ref" } else { "repo" }]].concat());
        let mut branch = None;
        if let Some(SourceBuild { repo: Some(repo), reference, .. }) =
            request.program.source.as_mut().filter(|_| is_charts)
        {
            let key = format!("{repo}#{}", reference.as_deref().unwrap_or("HEAD"));
            *reference = self.merged.downloads.all().commits.get(&key).cloned().or(reference.take());
            branch = Some(key);
        }
        let Some(installed) = plugins.install(&request, reporter).await? else { return Ok(None) };
        self.merged.downloads.all().commits.extend(branch.zip(installed.commit.clone()));
        self.pin_download(path, &request, &installed)?;
        Ok(Some(installed))
    }

    fn pin_download(
        &self,
        path: &[&str],
        Install { name, program, .. }: &Install,
        installed: &Installed,
    ) -> Result<()> {
        let (os, arch) = platform();
        let host = format!("{os}_{arch}");
        let is_charts = self.merged.is_from_chart(&[path, &["binary", &host, "url"]].concat());
        let binary = program.binary.get(&host).filter(|it| is_charts && it.sha256.is_none() && it.path.is_none());
        let Some((url, inside)) = binary.and_then(|it| Some((it.url.as_ref()?, it.binary.as_deref().unwrap_or(name))))
        else {
            return Ok(());
        };
        // An archive may hold several.
        self.merged.pin(&format!("{url}#{inside}"), &installed.sha256)
    }

    /// What `octo.lock` should say of these files.
    pub fn lock(&self) -> Lock {
        // An unverified chart is listed only to keep it at the version that it was moved to.
        let charts = self.merged.charts.iter().filter(|chart| !chart.sha256.is_empty() || chart.url != chart.include);
        Lock { charts: charts.cloned().collect(), downloads: self.merged.downloads.all().clone() }
    }
}

impl Lock {
    /// Writes `octo.lock` in `dir` if it would differ. No charts and no file means no file.
    pub fn write(&self, dir: &Path) -> Result<()> {
        let entry = |chart: &Chart| {
            let mut entry = json!({"include": chart.include, "url": chart.url});
            if !chart.sha256.is_empty() {
                entry["sha256"] = chart.sha256.as_str().into();
            }
            if let Some(version) = &chart.version {
                entry["version"] = version.as_str().into();
            }
            entry
        };
        let mut content = json!({"charts": Vec::from_iter(self.charts.iter().map(entry))});
        for (section, field, pins) in
            [("files", "sha256", &self.downloads.files), ("commits", "commit", &self.downloads.commits)]
        {
            if !pins.is_empty() {
                content[section] = pins.iter().map(|(url, pin)| json!({"url": url, field: pin})).collect();
            }
        }
        let text = format!(
            "# Written by octoctl. Keep it under version control.\nversion: {LOCK_FORMAT}\n{}",
            to_yaml(&content)
        );
        let path = dir.join(LOCK_FILE);
        match crate::files::read(&path)? {
            None if self.charts.is_empty() => Ok(()),
            Some(old) if old == text.as_bytes() => Ok(()),
            _ => {
                // It is shared like the stack's other files, unless a URL in it may hold a credential.
                let mode = if text.contains(['@', '?']) { 0o600 } else { 0o644 };
                crate::files::replace_with_mode(&path, text.as_bytes(), true, mode)
            }
        }
    }
}

impl Loader<'_> {
    pub(super) fn read_lock(&mut self) -> Result<Lock> {
        let path = self.found.dir.join(LOCK_FILE);
        self.watched.push(path.clone());
        let Some(bytes) = files::read(&path)? else { return Ok(Lock::default()) };
        let text = Some(files::decode(LOCK_FILE, &bytes)?);
        let file = self.files.add(File::new(LOCK_FILE.into(), Base::Dir(self.found.dir.clone()), Arc::default(), text));
        let hint = "restore octo.lock, or delete it to resolve the includes anew";
        let document = read::documents(&self.files, file, &self.budget).map_err(|error| error.with_hint(hint))?.pop();
        let document = document.unwrap_or_default();
        let text = |node: &Node, key: &str| Some(node.get(key)?.text()?.to_owned());
        let chart = |entry: &Node| {
            let (include, url, sha256) =
                (text(entry, "include")?, text(entry, "url")?, text(entry, "sha256").unwrap_or_default());
            Some(Chart { include, url, sha256, version: text(entry, "version"), ..Chart::default() })
        };
        let charts = document.get("charts").and_then(|charts| charts.items().map(chart).collect());
        let pins = |section: &str, field: &str| {
            let listed = document.get(section).into_iter().flat_map(Node::items);
            listed.map(|entry| text(entry, "url").zip(text(entry, field))).collect::<Option<Map<String>>>()
        };
        let downloads =
            pins("files", "sha256").zip(pins("commits", "commit")).map(|(files, commits)| Pins { files, commits });
        match (text(&document, "version").and_then(|format| format.parse().ok()), charts, downloads) {
            (Some(LOCK_FORMAT), Some(charts), Some(downloads)) => Ok(Lock { charts, downloads }),
            (Some(format), ..) if format > LOCK_FORMAT => {
                Err(Error::config("octo.lock was written by a newer OctoCompose").with_hint("upgrade octoctl"))
            }
            _ => Err(Error::config("octo.lock is damaged").with_hint(hint)),
        }
    }
}
