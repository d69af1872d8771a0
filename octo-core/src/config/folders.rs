//! A secret or config whose `file` is a folder stands for each file in it.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::model::{Config, FileReference, Map, Secret, Stack};
use crate::{Error, Result};

/// A link to a folder above it would make them endless.
const MOST_ENTRIES: usize = 1000;

/// Gives each file of such a folder an entry `KEY/PATH`, which the services that mount `KEY` get instead.
pub(super) fn expand(stack: &mut Stack) -> Result<()> {
    let mounted = |key: &String, of: fn(&crate::model::Service) -> &Vec<FileReference>| {
        stack.services.values().flat_map(of).any(|reference| reference.source == *key)
    };
    let secrets = stack.secrets.iter().filter(|(key, _)| mounted(key, |service| &service.secrets));
    let secrets = list(secrets.map(|(key, secret)| (key, &secret.file)))?;
    let configs = list(stack.configs.iter().map(|(key, config)| (key, &config.file)))?;
    for (key, path) in entries(&secrets) {
        stack.secrets.insert(key.clone(), Secret { name: key, file: Some(path), ..Secret::default() });
    }
    for (key, path) in entries(&configs) {
        stack.configs.insert(key.clone(), Config { name: key, file: Some(path), ..Config::default() });
    }
    for (name, service) in &mut stack.services {
        for (section, references, folders) in
            [("secrets", &mut service.secrets, &secrets), ("configs", &mut service.configs, &configs)]
        {
            if references.iter().any(|reference| folders.contains_key(&reference.source)) {
                stack.shown.entry(name.clone()).or_default()[section] = json!(references);
                *references = references.iter().flat_map(|reference| spread(reference, folders)).collect();
            }
        }
    }
    Ok(())
}

/// Whether [`expand`] has made this key. A user's can't hold a slash.
pub(super) fn is_part(key: &str) -> bool {
    key.contains('/')
}

/// A folder, and the relative paths of its files.
struct Listing {
    dir: PathBuf,
    files: Vec<String>,
}

fn list<'a>(sources: impl Iterator<Item = (&'a String, &'a Option<PathBuf>)>) -> Result<Map<Listing>> {
    let folders = sources.filter_map(|(key, path)| Some((key, path.clone().filter(|path| path.is_dir())?)));
    let listing = |(key, dir): (&String, PathBuf)| {
        let files =
            files_in(&dir).map_err(|cause| Error::io("list", &dir, &cause).with_kind(crate::ErrorKind::Config))?;
        Ok((key.clone(), Listing { dir, files }))
    };
    folders.map(listing).collect()
}

fn files_in(dir: &Path) -> io::Result<Vec<String>> {
    let mut files = vec![];
    let mut open = vec![PathBuf::new()];
    let mut count = 0;
    while let Some(folder) = open.pop() {
        for entry in dir.join(&folder).read_dir()? {
            count += 1;
            if count > MOST_ENTRIES {
                return Err(io::Error::other("it has more than 1,000 entries; bind it in `volumes` instead"));
            }
            let path = folder.join(entry?.file_name());
            match dir.join(&path) {
                whole if whole.is_dir() => open.push(path),
                whole if whole.is_file() => files.push(path.to_string_lossy().into_owned()),
                _ => {}
            }
        }
    }
    files.sort();
    Ok(files)
}

fn entries(folders: &Map<Listing>) -> impl Iterator<Item = (String, PathBuf)> {
    folders
        .iter()
        .flat_map(|(key, Listing { dir, files })| files.iter().map(move |it| (format!("{key}/{it}"), dir.join(it))))
}

fn spread(reference: &FileReference, folders: &Map<Listing>) -> Vec<FileReference> {
    let Some(listing) = folders.get(&reference.source) else { return vec![reference.clone()] };
    let part = |file: &String| FileReference {
        source: format!("{}/{file}", reference.source),
        target: reference.target.as_ref().map(|target| format!("{}/{file}", target.trim_end_matches('/'))),
        ..reference.clone()
    };
    listing.files.iter().map(part).collect()
}
