//! The files that services get: written into the Stack, or into Secrets beside it.

use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use super::{Beside, Export, LARGE_HINT, LARGEST};
use crate::code::{self, Access, Parcel};
use crate::config::Loaded;
use crate::config::export::literal;
use crate::model::{FileReference, InlineFile, Map, Mount};
use crate::revision::content::{Content, PinnedFile, Section};
use crate::revision::entry::Entry;
use crate::{Error, Result, files, git, text};

impl Export<'_> {
    /// Its mounts without binds of the project's files, and those files by their targets.
    pub(super) async fn mounts(&mut self, entry: &Entry) -> Result<(Vec<Mount>, Map<Vec<InlineFile>>)> {
        let mut mounts = vec![];
        let mut files = Map::new();
        for mount in &entry.service.volumes {
            let id = mount.source.as_ref().and_then(|source| entry.parcels.get(source));
            let parcel = entry.rendered_parcels.iter().find(|parcel| Some(&parcel.id) == id);
            if let Some(parcel) = parcel {
                files.insert(mount.target.clone(), self.inline(parcel).await?);
            }
            if parcel.is_none() || mount.named_volume().is_some() {
                mounts.push(mount.clone());
            }
        }
        for (key, volume) in entry.volumes.iter().filter(|(key, _)| !self.project.stack().volumes.contains_key(*key)) {
            self.spec["volumes"][key] = json!({"labels": volume.labels});
        }
        Ok((mounts, files))
    }

    /// A Stack is read by more people than a Secret is, and often kept in git. So it holds only what git has anyway.
    async fn inline(&mut self, parcel: &Parcel) -> Result<Vec<InlineFile>> {
        let Loaded { environment, dir, .. } = &*self.project.loaded;
        let mut files = parcel.inline()?;
        let plain = Vec::from_iter(parcel.items.iter().zip(&mut files).filter(|(item, _)| item.hash().is_some()));
        let paths = Vec::from_iter(plain.iter().map(|(item, _)| files::join(&parcel.root, &item.path)));
        let in_git = git::has_verbatim(environment, dir, &paths).await;
        let mut hidden = vec![];
        for ((item, file), is_in_git) in plain.into_iter().zip(in_git) {
            let repeats = file.text.as_ref().is_some_and(|text| self.repeats.0.iter().any(|(_, it)| text.contains(it)));
            if !is_in_git || repeats || parcel.access == Access::Own || parcel.is_secret(item)? {
                hidden.push(file);
            }
        }
        let what = format!("the files of {} that are secret, data or not in git", parcel.name);
        self.put_beside(&parcel.id, what, hidden)?;
        Ok(files)
    }

    /// Moves the content of `files` into a Secret. Its name changes with `version`, and so does the spec.
    fn put_beside(&mut self, version: &str, what: String, files: Vec<&mut InlineFile>) -> Result<()> {
        let paths = Vec::from_iter(files.iter().map(|file| &file.path));
        let name =
            format!("{}-files-{}", self.project.stack().name, &text::sha256(format!("{version} {paths:?}"))[..10]);
        let mut data = Map::new();
        for file in files {
            let key = format!("file-{}", data.len());
            data.insert(key.clone(), STANDARD.encode(file.content()?.unwrap_or_default()));
            (file.text, file.base64, file.secret) = (None, None, Some(format!("{name}/{key}")));
        }
        if data.values().map(String::len).sum::<usize>() > LARGEST {
            return Err(Error::config(format!("{what} are too large for a Secret")).with_hint(LARGE_HINT));
        }
        if !data.is_empty() {
            self.beside.insert(name, Beside { what, data });
        }
        Ok(())
    }

    /// Writes the service's configs into the spec. One that is a file which the Stack may not show goes into a Secret.
    /// It gives those by their targets, where they take the configs' places.
    pub(super) async fn configs(&mut self, entry: &Entry) -> Result<Map<Vec<InlineFile>>> {
        let mut moved = Map::new();
        for file in entry.files.iter().filter(|file| file.section == Section::Configs) {
            let FileReference { source: key, target, mode, .. } = &file.reference;
            match &file.content {
                Content::Bytes(bytes) if !self.may_show(file, bytes).await => {
                    let mut inline = InlineFile::holding(bytes.to_vec());
                    inline.mode = Some(mode.clone().unwrap_or_else(|| "0444".to_owned()));
                    let what = format!("the file of the config `{key}`");
                    self.put_beside(&text::sha256(bytes), what, vec![&mut inline])?;
                    let target = Path::new("/").join(target.as_ref().unwrap_or(key));
                    moved.insert(target.display().to_string(), vec![inline]);
                    // Templates may still ask where it is mounted.
                    self.spec["configs"][key] = json!({"content": "in a Secret"});
                }
                content => self.write_config(entry, key, content),
            }
        }
        Ok(moved)
    }

    async fn may_show(&self, config: &PinnedFile, content: &[u8]) -> bool {
        let Loaded { environment, dir, .. } = &*self.project.loaded;
        let is_secret = config.holds_secret || config.origin.as_ref().is_some_and(|it| code::looks_secret(it, content));
        let is_text = str::from_utf8(content).is_ok();
        if !is_text || is_secret {
            return false;
        }
        // One of `repos.files` lies in the cache, and is as open as its source.
        let mut cached = self.project.stack().repos.files.values();
        let source = cached.find(|file| config.origin.as_ref() == Some(&file.path)).and_then(|file| file.url.as_ref());
        let origin = match source {
            Some(url) if !url.starts_with('/') => return true,
            Some(path) => Some(path.into()),
            None => config.origin.clone(),
        };
        git::has_verbatim(environment, dir, origin.as_slice()).await == [true]
    }

    /// Gives the config `key` its text, whatever that came from.
    fn write_config(&mut self, entry: &Entry, key: &str, content: &Content) {
        let stack = self.project.stack();
        let Some(config) = stack.configs.get(key) else { return };
        let text = match (&config.file, content) {
            (Some(path), _) if config.template => self.project.loaded.template_at(path),
            (_, Content::Bytes(bytes)) => Some(literal(&String::from_utf8_lossy(bytes))),
            _ if config.environment.is_some() => {
                stack.rendered.get(&entry.name).and_then(|rendered| rendered.configs.get(key)).map(|it| literal(it))
            }
            _ => None,
        };
        if let Some(text) = text {
            self.spec["configs"][key] = json!({"content": text});
        }
    }
}
