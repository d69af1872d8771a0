//! `config`.

use std::collections::BTreeSet;

use octo_core::config::{ComposeFile, ComposeFileOptions, to_yaml};
use octo_core::{Error, Result};
use serde_json::{Value, json};

use super::Compose;
use super::args::Config;

/// The order of the sections in YAML. The user's own keys follow.
const SECTIONS: [&str; 6] = ["name", "services", "networks", "volumes", "secrets", "configs"];

impl Compose<'_> {
    pub(super) async fn config(&self, config: &Config, all_resources: bool) -> Result<()> {
        let mut options = ComposeFileOptions::default();
        if !config.only_services {
            options.services.clone_from(&config.services.names);
        }
        let hashed = config.hash.iter().filter(|list| *list != "*").flat_map(|list| list.split(','));
        let hashed = Vec::from_iter(hashed.map(str::to_owned));
        options.services.extend(hashed.clone());
        options.all_resources = all_resources;
        options.no_interpolate = config.no_interpolate || config.variables;
        options.no_consistency = config.no_consistency;
        options.no_normalize = config.no_normalize;
        options.no_path_resolution = config.no_path_resolution;
        options.no_env_resolution = config.no_env_resolution;
        let mut file = self.session.engine.compose_file(&self.session.source_with(&options.services), &options).await?;
        let keys =
            |section: &str| Vec::from_iter(file.document[section].as_object().into_iter().flat_map(|all| all.keys()));
        match config {
            Config { only_services: true, .. } => self.lines(keys("services")),
            Config { volumes: true, .. } => self.lines(keys("volumes")),
            Config { networks: true, .. } => self.lines(keys("networks")),
            Config { models: true, .. } => self.lines(models(&file)),
            Config { hash: Some(_), .. } if file.hashes.is_empty() && !keys("services").is_empty() => {
                Err(Error::usage("`--hash` needs files that are interpolated and consistent"))
            }
            Config { hash: Some(_), .. } => {
                let hashes = file.hashes.iter().filter(|(name, _)| hashed.is_empty() || hashed.contains(name));
                self.lines(hashes.map(|(name, hash)| format!("{name} {hash}")))
            }
            Config { profiles: true, .. } => self.lines(&file.profiles),
            Config { images: true, .. } => self.lines(images(&file)),
            Config { variables: true, .. } => self.variables(&file, config.format.as_deref()),
            Config { environment: true, .. } => {
                self.lines(file.environment.iter().map(|(name, value)| format!("{name}={value}")))
            }
            Config { quiet: true, .. } => Ok(()),
            _ => {
                if config.resolve_image_digests || config.lock_image_digests {
                    self.pin_images(&mut file, &options.services, config.lock_image_digests).await?;
                }
                self.print(&file, config)
            }
        }
    }

    /// With `alone`, nothing else is left in the file.
    async fn pin_images(&self, file: &mut ComposeFile, services: &[String], alone: bool) -> Result<()> {
        let project = self.session.load(services).await?;
        if alone {
            file.document = json!({"services": {}});
        }
        for name in file.images.keys().filter(|name| project.stack().services.contains_key(*name)) {
            if let Some(image) = project.pinned_image(name).await? {
                file.document["services"][name]["image"] = image.into();
            }
        }
        Ok(())
    }

    fn print(&self, file: &ComposeFile, config: &Config) -> Result<()> {
        let text = match config.format.as_deref() {
            Some("json") => serde_json::to_string_pretty(&file.document).map_err(Error::failed)? + "\n",
            None | Some("yaml") => {
                let whole = if config.lock_image_digests { file.document.clone() } else { file.whole() };
                let mut sections = Vec::from_iter(whole.as_object().into_iter().flatten());
                sections
                    .sort_by_key(|(key, _)| SECTIONS.iter().position(|known| known == key).unwrap_or(SECTIONS.len()));
                sections.into_iter().map(|(key, section)| to_yaml(&json!({key: section}))).collect()
            }
            Some(other) => return Err(Error::usage(format!("only `--variables` has the format `{other}`"))),
        };
        match &config.output {
            Some(path) if !self.is_dry_run => {
                std::fs::write(path, text).map_err(|cause| Error::io("write", path, &cause))
            }
            _ => self.text(&text),
        }
    }

    fn variables(&self, file: &ComposeFile, format: Option<&str>) -> Result<()> {
        let record = |keys: [&str; 4]| -> Value {
            let each = file.variables.iter().map(|(name, it)| {
                (
                    name.clone(),
                    json!({keys[0]: name, keys[1]: it.default, keys[2]: it.alternative, keys[3]: it.is_required}),
                )
            });
            each.collect()
        };
        match format {
            Some("json") => self.console.json(&record(["Name", "DefaultValue", "PresenceValue", "Required"])),
            Some("yaml") => self.text(&to_yaml(&record(["name", "defaultvalue", "presencevalue", "required"]))),
            _ => {
                let rows = file
                    .variables
                    .iter()
                    .map(|(name, it)| format!("{name}\t{}\t{}\t{}", it.is_required, it.default, it.alternative));
                self.table("NAME\tREQUIRED\tDEFAULT VALUE\tALTERNATE VALUE", rows)
            }
        }
    }
}

fn models(file: &ComposeFile) -> BTreeSet<&str> {
    let used = file.document["services"]
        .as_object()
        .into_iter()
        .flat_map(|all| all.values())
        .map(|service| &service["models"]);
    let listed = used.clone().filter_map(Value::as_array).flatten().filter_map(Value::as_str);
    listed.chain(used.filter_map(Value::as_object).flat_map(|all| all.keys().map(String::as_str))).collect()
}

/// Those of the services, and of their `pre_start` hooks.
fn images(file: &ComposeFile) -> impl Iterator<Item = &str> {
    let hooks = file.images.keys().filter_map(|name| file.document["services"][name]["pre_start"].as_array()).flatten();
    file.images.values().map(String::as_str).chain(hooks.filter_map(|hook| hook["image"].as_str()))
}
