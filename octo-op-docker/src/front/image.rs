//! The image of fronts and agents: this very program and its libraries. No registry is needed, and an engine gets each version once.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use octo_core::operator::front::Program;
use octo_core::{Error, Result, text};

use super::Source;
use crate::image::Layered;
use crate::project::Project;
use crate::tarball::{add_file, add_folder};
use octo_core::model::architecture;

/// The program's name on the image's PATH.
pub(crate) const PROGRAM: &str = "octoctl";
const REPOSITORY: &str = "octocompose.invalid/front";
/// What a C library before glibc 2.34 loads only when it looks up a name.
const RESOLVERS: [&str; 3] = ["libnss_dns.so.2", "libnss_files.so.2", "libresolv.so.2"];

/// An image that has not been sent yet.
struct Packed {
    layer: Vec<u8>,
    digest: String,
    library_path: String,
}

impl Packed {
    /// The same program always gives the same bytes.
    fn of(program: &Program) -> io::Result<Self> {
        let folders: BTreeSet<&Path> = program.libraries.iter().filter_map(|library| library.parent()).collect();
        let resolvers = folders.iter().flat_map(|folder| RESOLVERS.map(|name| folder.join(name)));
        let libraries: BTreeSet<_> = resolvers.filter(|path| path.exists()).chain(program.libraries.clone()).collect();
        let itself = (Path::new("usr/local/bin").join(PROGRAM), program.path.clone());
        let files = Vec::from_iter(
            libraries.into_iter().map(|library| (octo_core::files::within_root(&library), library)).chain([itself]),
        );
        // Some storage drivers make a folder that the archive doesn't list unreadable.
        let parents = files.iter().flat_map(|(path, _)| path.ancestors().skip(1));
        let parents: BTreeSet<&Path> = parents.filter(|path| !["", "tmp"].map(Path::new).contains(path)).collect();
        let mut layer = tar::Builder::new(vec![]);
        add_folder(&mut layer, "tmp", 0o1777)?;
        parents.into_iter().try_for_each(|path| add_folder(&mut layer, path, 0o755))?;
        for (path, source) in &files {
            add_file(&mut layer, path, 0o755, &std::fs::read(source)?)?;
        }
        let layer = layer.into_inner()?;
        let folders: Vec<String> =
            folders.iter().map(|folder| format!("/{}", octo_core::files::within_root(folder).display())).collect();
        Ok(Self { digest: text::sha256(&layer), layer, library_path: folders.join(":") })
    }

    fn name(&self) -> String {
        format!("{REPOSITORY}:{}", &self.digest[..16])
    }
}

impl Project {
    /// The image for a new front, which the engine has when this returns.
    pub async fn front_image(&self) -> Result<String> {
        let state = self.front_state()?;
        let program = match &state.source {
            Source::Image(name) => return self.ensure_image(name).await.map(|()| name.clone()),
            Source::Program(program) => program,
        };
        let mut sent = state.sent.lock().await;
        match &*sent {
            // A prune may have removed it since.
            Some(name) if self.find_image(name).await?.is_some() => Ok(name.clone()),
            _ => Ok(sent.insert(self.send_program(program.clone()).await?).clone()),
        }
    }

    /// The image for a helper of the service. That of its front is at hand, whichever version it is.
    pub async fn helper_image(&self, service: &str) -> Result<String> {
        match self.front_container(service).await? {
            Some(front) if self.find_image(&front.image).await?.is_some() => Ok(front.image),
            _ => self.front_image().await,
        }
    }

    async fn send_program(&self, program: Program) -> Result<String> {
        self.require_own_platform().await?;
        let unreadable = |cause| Error::failed(format!("can't make the front's image of this program: {cause}"));
        let packed = tokio::task::spawn_blocking(move || Packed::of(&program)).await.map_err(Error::failed)?;
        let packed = packed.map_err(unreadable)?;
        let name = packed.name();
        if self.find_image(&name).await?.is_some() {
            return Ok(name);
        }
        let variables = &["PATH=/usr/local/bin".to_owned(), format!("LD_LIBRARY_PATH={}", packed.library_path)];
        let architecture = architecture(std::env::consts::ARCH);
        self.load_layered(&Layered { name: &name, architecture, layer: &packed.layer, variables }).await?;
        if let Err(error) = self.remove_other_versions(&name).await {
            self.reporter.warn(error.context("can't remove the front's earlier images"));
        }
        Ok(name)
    }

    async fn require_own_platform(&self) -> Result<()> {
        let engine = self.client.api()?.version().await.map_err(self.client.fault("ask for the engine's version"))?;
        let engine = format!("{}/{}", engine.os.unwrap_or_default(), engine.arch.unwrap_or_default());
        let own = format!("linux/{}", architecture(std::env::consts::ARCH));
        if engine == own {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "fronts and the agent are made of this program, which is for {own}, but the engine runs {engine}"
        ))
        .with_hint(format!("set `octoctl.front_image` to an image for {engine} that has `{PROGRAM}` on its PATH")))
    }

    async fn remove_other_versions(&self, current: &str) -> Result<()> {
        for image in self.images_of(REPOSITORY).await? {
            let is_outdated = |tag: &&String| tag.starts_with(REPOSITORY) && *tag != current;
            for tag in Vec::from_iter(image.repo_tags.iter().filter(is_outdated)) {
                if !self.is_used(&image.id).await? {
                    self.remove_image(tag).await?;
                }
            }
        }
        Ok(())
    }
}
