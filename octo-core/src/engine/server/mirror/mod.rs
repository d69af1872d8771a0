//! A project's files on a server, in the state folder.
//!
//! | path | holds |
//! |---|---|
//! | `files/` | the folder that services run in. It is changed in place, so what they write there stays |
//! | `laid` | what was last put there, by parcel |
//! | `left` | what the files were made from that a service had changed when they were no longer wanted |
//! | `unproven` | the way back from the changes that have been laid since one last succeeded |
//! | `content/SHA256` | each file that was sent, so that none is sent again |
//! | `drafts/ID/` | the files of a command that must not touch those of running services, and leaves nothing |
//! | `displaced/` | files that a service had written to when a new version came |

mod disk;
mod laying;
mod outlook;
mod way_back;
mod writers;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use tokio::io::BufReader;
use tokio::net::UnixListener;

use self::disk::Progress;
use self::laying::{Laid, Laying};
use self::way_back::{Moves, WayBack};
use self::writers::Writers;
use super::shipment::{Manifest, Purpose, STACK};
use crate::code::{Access, Item, Parcel};
use crate::config::{LOCK_FILE, Source, StackFile};
use crate::drive::errand::{LayerNews, layer_socket};
use crate::engine::Errand;
use crate::engine::pin::parcels::as_written;
use crate::event::Reporter;
use crate::files::Scratch;
use crate::model::Map;
use crate::state::format::{decode, encode};
use crate::state::lock::Holder;
use crate::store::{FileStore, Lock};
use crate::{Error, Result, files, ipc, locked, text};

/// A project's files on a server, for one command.
pub struct Mirror {
    dir: PathBuf,
    manifest: Manifest,
    draft: Scratch,
    /// What was laid before this command and by it, once it has changed that.
    change: Option<(Laid, Laid)>,
    /// The files that this command has displaced.
    displaced: Mutex<Moves>,
    /// From the changes before this one, if those weren't seen to succeed.
    inherited: Option<WayBack>,
    lock: Option<Box<dyn Lock>>,
    /// Where the command says that it is going back.
    listener: Option<(ipc::Claim, UnixListener)>,
}

/// What a command on a server needs besides its arguments. It holds secrets.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Delivery {
    /// The stack, with the server's paths.
    pub source: Source,
    /// For [`Engine::with_errand`](crate::Engine::with_errand).
    pub errand: Errand,
    /// To be laid over the server's own.
    pub variables: Map<String>,
    /// The folder of the caller's trusted keys.
    pub trust: PathBuf,
}

impl Mirror {
    /// The mirror that `manifest` is for. It touches nothing yet.
    pub fn new(state_dir: &Path, manifest: Manifest) -> Result<Self> {
        let is_plain = |path: &Path| path.components().all(|part| matches!(part, Component::Normal(_)));
        let is_inside = |parcel: &Parcel| {
            is_plain(Path::new(&parcel.name))
                && parcel.items.iter().all(|it| is_plain(&it.path) && it.hash().is_none_or(text::is_name))
        };
        let mut names = manifest
            .trust
            .keys()
            .chain(&manifest.absent)
            .chain(Some(&manifest.project).filter(|name| !name.is_empty()));
        if !manifest.parcels().all(is_inside) || !names.all(|name| is_plain(Path::new(name))) {
            return Err(Error::failed("the caller has named a file outside the stack's"));
        }
        // The services' own user must be able to tell the real path from links.
        let dir = files::real_path(state_dir).join("mirrors").join(&manifest.project);
        let draft = Scratch(dir.join("drafts").join(text::random_id()));
        Ok(Self {
            dir,
            manifest,
            draft,
            change: None,
            displaced: Mutex::default(),
            inherited: None,
            lock: None,
            listener: None,
        })
    }

    fn content(&self, hash: &str) -> PathBuf {
        let kept = self.dir.join("content").join(hash);
        // What a command that only reads has brought may be secret, and no later one may come to remove it.
        let is_kept = matches!(self.manifest.purpose, Purpose::Refresh | Purpose::Deploy) || kept.exists();
        if is_kept { kept } else { self.draft.0.join("content").join(hash) }
    }

    fn live(&self) -> PathBuf {
        self.dir.join("files")
    }

    /// The hashes of the files that the caller must send.
    pub fn lacking(&self) -> Vec<String> {
        let items = self.manifest.parcels().flat_map(|parcel| &parcel.items);
        // Touching one keeps another command from tidying it away.
        let is_here =
            |hash: &str| fs::File::open(self.content(hash)).and_then(|it| it.set_modified(SystemTime::now())).is_ok();
        BTreeSet::from_iter(items.filter_map(Item::hash))
            .into_iter()
            .filter(|hash| !is_here(hash))
            .map(str::to_owned)
            .collect()
    }

    /// Takes in a file that was lacking.
    pub fn receive(&self, content: &[u8]) -> Result<()> {
        files::replace(&self.content(&text::sha256(content)), content, false)
    }

    /// Lays the files out. Others wait until this is dropped, if they would change those of running services too.
    pub async fn deliver(
        &mut self,
        command: &str,
        patience: Option<Duration>,
        reporter: &Reporter,
    ) -> Result<Delivery> {
        let Manifest { purpose, stack, content, .. } = &self.manifest;
        let (in_draft, in_place): (Vec<_>, Vec<_>) = match purpose {
            Purpose::Select | Purpose::Examine => (self.manifest.parcels().collect(), vec![]),
            Purpose::Refresh => (stack.iter().collect(), content.iter().collect()),
            Purpose::Deploy => (vec![], self.manifest.parcels().collect()),
        };
        let draft = self.draft.0.join("files");
        files::create_private_dir(&draft.join(STACK))?;
        self.lay(&draft, &self.laying(&Laid::new(), &listed(in_draft))?, Progress::Whole, reporter)?;
        let mut versions = Map::new();
        if *purpose == Purpose::Examine {
            let earlier = self.laid()?;
            let laid = self.wanted(&earlier, self.manifest.parcels().collect(), reporter)?;
            self.carry_writes(&draft, &earlier, &laid)?;
            versions = self.versions_of_written(&laid);
        }
        if !in_place.is_empty() || *purpose == Purpose::Deploy {
            self.lock = Some(self.take_lock(command, patience, reporter).await?);
            let earlier = self.laid()?;
            let laid = self.wanted(&earlier, in_place, reporter)?;
            if *purpose == Purpose::Deploy {
                self.refuse_change_of_spared(&earlier, &laid)?;
                self.refuse_moved_data(&earlier)?;
                // An earlier command may have written one, and the caller's is the only one that counts.
                files::remove(&self.lock_file())?;
            }
            if let Err(error) = self.lay_in_place(&earlier, &laid, Progress::Whole, reporter) {
                // The first fault is the one to tell.
                let _ = self.undo(&laid, &earlier, Progress::Partial, reporter);
                return Err(error);
            }
            self.inherited = self.way_back()?;
            self.set_way_back(Some(&self.way_back_from(&earlier)).filter(|it| it.leads_from(&laid)))?;
            versions = self.versions_of_written(&laid);
            self.change = Some((earlier, laid));
            self.listener = layer_socket(&self.draft.0).claim().await?;
        }
        let trust = self.draft.0.join("trust");
        self.manifest.trust.iter().try_for_each(|(name, key)| files::replace(&trust.join(name), key, false))?;

        let Manifest { purpose, mut source, mut errand, mut variables, .. } = self.manifest.clone();
        let root = if purpose == Purpose::Deploy { self.live() } else { draft };
        errand.laid = versions;
        errand.layer = self.listener.as_ref().map(|_| self.draft.0.clone());
        errand.draft = (purpose != Purpose::Deploy).then(|| (root.clone(), self.live()));
        source.dir = root.join(&source.dir);
        for path in source.files.iter_mut().map(StackFile::path_mut) {
            *path = root.join(&*path);
        }
        variables.insert("COMPOSE_DISABLE_ENV_FILE".to_owned(), "1".to_owned());
        Ok(Delivery { source, errand, variables, trust })
    }

    fn laying<'a>(&'a self, before: &'a Laid, after: &'a Laid) -> Result<Laying<'a>> {
        Ok(Laying::new(before, after, self.record("left")?, &Vec::from_iter(self.manifest.parcels())))
    }

    async fn take_lock(&self, command: &str, patience: Option<Duration>, reporter: &Reporter) -> Result<Box<dyn Lock>> {
        let store = FileStore(self.dir.clone());
        Holder::command(command).lock(&store, &self.manifest.errand.author, reporter, patience).await
    }

    /// Lets other commands change the files, for one that goes on for long.
    pub fn let_go(&mut self) {
        self.lock = None;
    }

    /// While the command runs: puts the earlier files back as soon as it begins to roll back.
    pub async fn stand_by(&mut self, reporter: &Reporter) -> Infallible {
        while let Some((_, listener)) = &self.listener
            && let Ok((stream, _)) = listener.accept().await
        {
            let mut stream = BufReader::new(stream);
            if let Ok(news) = ipc::read_line::<LayerNews>(&mut stream).await {
                self.hear(news, reporter).await.unwrap_or_else(|error| reporter.warn(error));
                let _ = ipc::write_line(&mut stream, &()).await;
            }
        }
        // A command must not wait for an answer that never comes.
        self.listener = None;
        std::future::pending().await
    }

    async fn hear(&mut self, news: LayerNews, reporter: &Reporter) -> Result<()> {
        let Some((mut earlier, own)) = self.change.clone() else { return Ok(()) };
        let mut way_back = self.way_back_from(&earlier);
        match news {
            // A command that goes on for long has let others change the files.
            LayerNews::Revision(_) if self.laid()? != own => Ok(()),
            LayerNews::Revision(number) => {
                way_back.note(number, &own);
                self.set_way_back(Some(&way_back).filter(|it| it.leads_from(&own)))
            }
            LayerNews::GoingBack(proven) => {
                let (laid, displaced) = way_back.at(proven);
                // A service that an interrupted change has brought may go on running, so its files stay.
                earlier.extend(laid);
                (self.change, self.inherited) = (Some((earlier, own)), None);
                *locked(&self.displaced) = displaced;
                self.take_back(reporter).await
            }
        }
    }

    /// The way back from this command's files, before which `earlier` were laid.
    fn way_back_from(&self, earlier: &Laid) -> WayBack {
        let mut way_back = self.inherited.clone().unwrap_or_else(|| WayBack::to(earlier.clone()));
        way_back.displaced.extend(locked(&self.displaced).iter().cloned());
        way_back
    }

    /// Puts back what was there before, after a change that was refused or rolled back, unless others have come since.
    pub async fn take_back(&mut self, reporter: &Reporter) -> Result<()> {
        let Some((earlier, own)) = self.change.take().filter(|(earlier, _)| !earlier.is_empty()) else { return Ok(()) };
        if self.lock.is_none() {
            self.lock = self.take_lock("a command that has failed", None, reporter).await.ok();
        }
        if self.lock.is_none() || self.laid()? != own {
            return Ok(());
        }
        self.undo(&own, &earlier, Progress::Whole, reporter)?;
        self.set_way_back(self.inherited.as_ref())
    }

    fn way_back(&self) -> Result<Option<WayBack>> {
        self.record("unproven")
    }

    fn set_way_back(&self, way_back: Option<&WayBack>) -> Result<()> {
        let path = self.dir.join("unproven");
        way_back.map_or_else(|| files::remove(&path), |it| files::replace(&path, &encode(it)?, true))
    }

    /// For the end of a change that holds: a process that it has stopped may have saved its own version over a new file.
    pub fn confirm(&self, reporter: &Reporter) -> Result<()> {
        let Some((earlier, own)) = self.change.as_ref() else { return Ok(()) };
        if self.laid()? == *own {
            self.set_way_back(None)?;
        }
        if self.lock.is_none() {
            return Ok(());
        }
        let laying = self.laying(earlier, own)?;
        let is_data = |path: &Path| {
            self.manifest.content.iter().any(|it| it.access == Access::Own && path == Path::new(&it.name))
        };
        let is_stacks = |path: &Path| self.live().join(path) == self.lock_file();
        for (path, item, is_earlier) in laying.overwritten(&self.live()) {
            let name = as_written(path, Path::new(STACK));
            if is_data(path) || is_stacks(path) {
                continue;
            }
            let warning = if is_earlier {
                let place = self.live().join(path);
                self.spare_if_open(&place, &Writers::default(), reporter)?;
                self.write(&place, item)?;
                Error::failed(format!("a service had put the earlier {name} back during the update; it is yours again"))
                    .with_hint("if the new process has read it meanwhile, `octoctl restart` has it read yours")
            } else {
                Error::failed(format!(
                    "a service has written to {name} during the update, which may have undone your change"
                ))
                .with_hint("look with `octoctl exec`; `octoctl stop` before `start` keeps the old process from it")
            };
            reporter.warn(warning);
        }
        Ok(())
    }

    /// Removes all that was sent, which may be secret. What services have written stays.
    pub async fn erase(&self, reporter: &Reporter) -> Result<()> {
        let _lock = self.take_lock("down", None, reporter).await?;
        self.lay_in_place(&self.laid()?, &Laid::new(), Progress::Whole, reporter)?;
        ["content", "drafts", "unproven"].into_iter().try_for_each(|name| files::remove(&self.dir.join(name)))
    }

    fn lock_file(&self) -> PathBuf {
        self.live().join(STACK).join(LOCK_FILE)
    }

    /// The `octo.lock` that the command has written, if it has.
    pub fn written_lock_file(&self) -> Result<Option<Vec<u8>>> {
        let is_own = self.manifest.purpose == Purpose::Deploy && self.lock.is_some() && self.change.is_some();
        let sent = self.manifest.stack.iter().find(|parcel| self.live().join(&parcel.name) == self.lock_file());
        let sent = sent.and_then(|parcel| parcel.items.first()?.hash());
        Ok(files::read(&self.lock_file())?.filter(|content| is_own && Some(text::sha256(content).as_str()) != sent))
    }

    fn laid(&self) -> Result<Laid> {
        self.record("laid")
    }

    fn record<T: Default + serde::de::DeserializeOwned>(&self, name: &str) -> Result<T> {
        let path = self.dir.join(name);
        Ok(files::read(&path)?
            .map(|bytes| decode(&path.display().to_string(), &bytes))
            .transpose()?
            .unwrap_or_default())
    }
}

fn listed(parcels: Vec<&Parcel>) -> Laid {
    parcels.into_iter().map(|parcel| (parcel.name.clone(), parcel.items.clone())).collect()
}
