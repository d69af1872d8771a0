//! Reading an image from the caller's Docker engine.

use octo_core::operator::{ImageEngine, LocalImage};
use octo_core::{Error, ErrorKind, Result};

use super::files::{Files, Tree};
use super::{Image, Images};

impl Images {
    /// The engine's image of this name or id. `None` also if there is no engine.
    pub(super) async fn find_local(&self, name: &str) -> Result<Option<LocalImage>> {
        let Some(engine) = &self.engine else { return Ok(None) };
        match engine.inspect(name).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(None),
            found => found,
        }
    }

    pub(super) async fn read_local(&self, name: &str) -> Result<Option<Image>> {
        let Some((local, engine)) = self.find_local(name).await?.zip(self.engine.as_deref()) else { return Ok(None) };
        let image = match self.cached(&local.id, None) {
            Some(image) => image,
            None => {
                let files = files_of(engine, &local.id).await?;
                self.cache(&local.id, None, Image { digest: Some(local.id.clone()), config: local.config, files })
            }
        };
        Ok(Some(Image { digest: local.digest, ..image }))
    }
}

async fn files_of(engine: &dyn ImageEngine, id: &str) -> Result<Files> {
    let tree = |archive: Option<Vec<u8>>| Tree::read(archive.unwrap_or_default().as_slice()).map_err(Error::failed);
    let (shell, passwd, group) = futures::try_join!(
        engine.archive(id, "/bin/sh"),
        engine.archive(id, "/etc/passwd"),
        engine.archive(id, "/etc/group")
    )?;
    match shell {
        Some(_) => Ok(Files::with_shell(&tree(passwd)?, &tree(group)?)),
        // Such an image is small.
        None => Ok(Files::of(vec![tree(engine.archive(id, "/").await?)?])),
    }
}
