//! Bound files that are too large for a Secret travel as further layers on their service's image.
//!
//! Only a pod's set-up runs from that image, and copies them out.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use oci_client::manifest::{self, OciDescriptor, OciImageManifest, OciManifest};
use oci_client::{Reference, RegistryOperation};
use octo_core::code::{Access, ItemKind, Parcel};
use octo_core::event::Reporter;
use octo_core::operator::{Prepare, Prepared};
use octo_core::text::sha256;
use octo_core::{Error, Result, files};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::registry::{Session, Variant, failure};
use super::{Images, parse};

const TOO_LARGE: &str = "it binds more than 1 MB or 500 files";

/// A parcel in a registry.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Layer {
    repository: String,
    digest: String,
    size: i64,
    /// The digest of its archive, unpacked.
    diff_id: String,
}

/// Where a carrier has the parcel `id`.
pub(crate) fn carried_path(id: &str) -> String {
    format!("/.octocompose-files/{id}")
}

fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", sha256(bytes))
}

fn archive(parcel: &Parcel) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(vec![]);
    for item in &parcel.items {
        let path = files::join(carried_path(&parcel.id)[1..].as_ref(), &item.path);
        let content = parcel.read(item)?;
        let mut header = tar::Header::new_gnu();
        header.set_mode(item.mode & 0o777);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(item.modified.as_second().unsigned_abs());
        header.set_size(content.len() as u64);
        header.set_entry_type(match item.kind {
            ItemKind::File(_) => tar::EntryType::Regular,
            ItemKind::Link(_) => tar::EntryType::Symlink,
            ItemKind::Folder => tar::EntryType::Directory,
        });
        let added = match &item.kind {
            ItemKind::Link(to) => archive.append_link(&mut header, &path, to),
            _ => archive.append_data(&mut header, &path, content.as_slice()),
        };
        added.map_err(|cause| Error::io("pack", &item.path, &cause))?;
    }
    archive.into_inner().map_err(Error::failed)
}

impl Images {
    async fn pusher(&self, repository: &Reference) -> Result<Session> {
        let session = self.registry.session(repository).await?;
        session.client.auth(repository, &session.login, RegistryOperation::Push).await.map_err(failure)?;
        Ok(session)
    }

    pub async fn push_layer(&self, request: &Prepare, parcel: &Parcel, reporter: &Reporter) -> Result<Layer> {
        let repository = self.repository(request, TOO_LARGE).await?;
        // A registry is read by others than the namespace is, and keeps what it is given.
        let data = (parcel.access == Access::Own).then(|| parcel.root.clone());
        if let Some(path) = data.or(parcel.first_secret()?) {
            let message = format!("{TOO_LARGE}, which go to {repository}, and {} is secret or data", path.display());
            return Err(Error::config(message).with_hint("move it out of what is bound; give a secret under `secrets`"));
        }
        // No name or content tells every secret, but what is in git has been shared already.
        if let Some(path) = &parcel.untracked {
            let message = format!("{TOO_LARGE}, which go to {repository}, and git doesn't track {}", path.display());
            let hint = "if all who may pull from there may read it, `git add` it or `build` it into the image; \
                        otherwise move it out of what is bound";
            return Err(Error::config(message).with_hint(hint));
        }
        reporter.note(format!("pushing {} to {repository}", parcel.name));
        let plain = archive(parcel)?;
        let mut packer = GzEncoder::new(vec![], Compression::fast());
        let packed = packer.write_all(&plain).and_then(|()| packer.finish()).map_err(Error::failed)?;
        let layer =
            Layer { digest: digest_of(&packed), size: packed.len() as i64, diff_id: digest_of(&plain), repository };
        let to = parse(&layer.repository)?;
        let pushed =
            async { self.pusher(&to).await?.client.push_blob(&to, packed, &layer.digest).await.map_err(failure) };
        pushed.await.map_err(|error| error.context(format!("can't push {} to {}", parcel.name, layer.repository)))?;
        Ok(layer)
    }

    /// Pushes the image that `prepared` names with `layers` on top, and gives the name of that.
    pub async fn push_carrier(&self, request: &Prepare, prepared: &mut Prepared, layers: &[Layer]) -> Result<String> {
        let repository = self.repository(request, TOO_LARGE).await?;
        let base = parse(prepared.reference.as_ref().or(request.service.image.as_ref()).map_or("", String::as_str))?;
        let platform = request.service.platform.clone().or(prepared.platform.clone()).or(self.nodes_platform().await);
        let Variant { manifest: below, config } = self.registry.variant(&base, platform.as_deref()).await?;
        let mut config: Value = serde_json::from_slice(&config).map_err(Error::failed)?;
        prepared.platform = config["architecture"].as_str().map(|arch| format!("linux/{arch}"));
        let to = parse(&repository)?;
        let client = self.pusher(&to).await?.client;

        let mut all = vec![];
        for layer in below.layers {
            self.copy_blob(&base, &to, &layer).await?;
            let is_dockers = layer.media_type == manifest::IMAGE_DOCKER_LAYER_GZIP_MEDIA_TYPE;
            let media_type =
                if is_dockers { manifest::IMAGE_LAYER_GZIP_MEDIA_TYPE.into() } else { layer.media_type.clone() };
            all.push(OciDescriptor { media_type, ..layer });
        }
        for layer in layers {
            let own = descriptor(manifest::IMAGE_LAYER_GZIP_MEDIA_TYPE, layer.digest.clone(), layer.size);
            self.copy_blob(&parse(&layer.repository)?, &to, &own).await?;
            all.push(own);
            config["rootfs"]["diff_ids"]
                .as_array_mut()
                .into_iter()
                .for_each(|ids| ids.push(layer.diff_id.as_str().into()));
        }
        // It would have to list the new layers.
        config.as_object_mut().map(|fields| fields.remove("history"));
        let config = config.to_string().into_bytes();
        let described = descriptor(manifest::IMAGE_CONFIG_MEDIA_TYPE, digest_of(&config), config.len() as i64);
        client.push_blob(&to, config, &described.digest).await.map_err(failure)?;
        let name = format!("{repository}:files-{:.12}", described.digest.trim_start_matches("sha256:"));
        let media_type = Some(manifest::OCI_IMAGE_MEDIA_TYPE.to_owned());
        let whole = OciImageManifest { media_type, config: described, layers: all, ..OciImageManifest::default() };
        client.push_manifest(&parse(&name)?, &OciManifest::Image(whole)).await.map_err(failure)?;
        Ok(format!("{name}@{}", self.registry.digest(&parse(&name)?).await?))
    }

    async fn copy_blob(&self, from: &Reference, to: &Reference, blob: &OciDescriptor) -> Result<()> {
        let client = self.registry.session(to).await?.client;
        if client.blob_exists(to, &blob.digest).await.map_err(failure)?
            || (from.registry() == to.registry() && client.mount_blob(to, from, &blob.digest).await.is_ok())
        {
            return Ok(());
        }
        let mut content = vec![];
        self.registry.session(from).await?.client.pull_blob(from, blob, &mut content).await.map_err(failure)?;
        client.push_blob(to, content, &blob.digest).await.map(drop).map_err(failure)
    }
}

fn descriptor(media_type: &str, digest: String, size: i64) -> OciDescriptor {
    OciDescriptor { media_type: media_type.to_owned(), digest, size, ..OciDescriptor::default() }
}
