//! Serves a build's files by fsutil's protocol: we list them, and the engine asks for those that differ from its copy.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bollard_buildkit_proto::fsutil::types::packet::PacketType;
use bollard_buildkit_proto::fsutil::types::{Packet, Stat};
use bollard_buildkit_proto::moby::filesync::v1::file_sync_server::FileSync;
use futures::StreamExt;
use futures::stream::BoxStream;
use octo_core::Timestamp;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status, Streaming};

use super::providers::{Answer, not_offered};
use super::selection;
use crate::image::context::{Context, Entry};

const CHUNK: u64 = 64 << 10;
const NANOS: i64 = 1_000_000_000;

/// The engine takes a file of the same size and time for the one that it has, but `cp -p` and reproducible archives
/// give different files one time. So such a file is listed as newer, by a fraction of a millisecond that is its own.
fn time_of(found: &Metadata) -> i64 {
    let time = found.mtime().saturating_mul(NANOS).saturating_add(found.mtime_nsec());
    if found.is_dir() || (found.mtime(), found.mtime_nsec()) == (found.ctime(), found.ctime_nsec()) {
        return time;
    }
    let hash = Sha256::digest(format!("{} {} {}", found.ino(), found.ctime(), found.ctime_nsec()));
    time.saturating_add(1 + i64::from(u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]]) % 999_983))
}

#[derive(Clone)]
pub(super) struct Files {
    /// `None` if the engine fetches the context itself.
    pub context: Option<Arc<Context>>,
}

impl Files {
    fn stat(&self, context: &Context, entry: &Entry) -> Result<Stat, Status> {
        let Entry { path, found, .. } = entry;
        let text = |text: &Path| text.to_str().map(str::to_owned).ok_or_else(|| unreadable(path, "it is not UTF-8"));
        let mut stat = Stat { path: text(path)?, mode: go_mode(found), mod_time: time_of(found), ..Stat::default() };
        if !found.is_dir() {
            stat.size = found.len() as i64;
        }
        if found.is_symlink() {
            let target = std::fs::read_link(context.root.join(path)).map_err(|cause| unreadable(path, cause))?;
            stat.linkname = text(&target)?;
        }
        Ok(stat)
    }

    fn send_context(&self, context: &Context, paths: &[String], mut engine: Engine) -> Result<(), Status> {
        let listed = selection::select(context, paths);
        if let Some(closed) = listed.iter().find(|entry| context.unreadable.contains(&entry.path)) {
            return Err(unreadable(&closed.path, "make it readable, or list it in .dockerignore"));
        }
        for entry in &listed {
            engine.list(Some(self.stat(context, entry)?))?;
        }
        engine.list(None)?;
        while let Some(id) = engine.wanted.blocking_recv() {
            let entry = listed.get(id as usize).filter(|entry| entry.found.is_file());
            let path = &entry.ok_or_else(|| Status::invalid_argument("no such file was listed"))?.path;
            let file = File::open(context.root.join(path)).map_err(|cause| unreadable(path, cause))?;
            engine.send_file(id, path, file)?;
        }
        engine.finish()
    }

    /// The Dockerfile comes as a folder of its own, so it needn't be in the context.
    fn send_dockerfile(&self, context: &Context, mut engine: Engine) -> Result<(), Status> {
        let size = context.instructions.len() as i64;
        let mod_time = Timestamp::now().as_nanosecond() as i64;
        engine.list(Some(Stat { path: "Dockerfile".into(), mode: 0o644, size, mod_time, ..Stat::default() }))?;
        engine.list(None)?;
        while let Some(id) = engine.wanted.blocking_recv() {
            engine.send_file(id, Path::new("Dockerfile"), context.instructions.as_slice())?;
        }
        engine.finish()
    }
}

#[async_trait]
impl FileSync for Files {
    type DiffCopyStream = BoxStream<'static, Result<Packet, Status>>;
    type TarStreamStream = Self::DiffCopyStream;

    async fn diff_copy(&self, request: Request<Streaming<Packet>>) -> Answer<Self::DiffCopyStream> {
        let folder = values(request.metadata(), "dir-name").concat();
        let context = self.context.clone().filter(|_| ["context", "dockerfile"].contains(&folder.as_str()));
        let context = context.ok_or_else(|| Status::not_found(format!("the build has no folder `{folder}`")))?;
        // Its `exclude-patterns` are those of the .dockerignore, which the context has followed already.
        let paths =
            [values(request.metadata(), "followpaths"), values(request.metadata(), "include-patterns")].concat();
        let (packets, mut outgoing) = mpsc::channel(256);
        let engine = Engine { packets: packets.clone(), wanted: requests(request.into_inner()) };
        let files = self.clone();
        tokio::task::spawn_blocking(move || {
            let sent = match folder.as_str() {
                "dockerfile" => files.send_dockerfile(&context, engine),
                _ => files.send_context(&context, &paths, engine),
            };
            if let Err(status) = sent {
                let _ = packets.blocking_send(Err(status));
            }
        });
        Ok(Response::new(futures::stream::poll_fn(move |task| outgoing.poll_recv(task)).boxed()))
    }

    async fn tar_stream(&self, _: Request<Streaming<Packet>>) -> Answer<Self::TarStreamStream> {
        not_offered()
    }
}

/// The ids of the files that the engine asks for, until it has all. They are read even while we write, or each side
/// would wait for the other.
fn requests(mut incoming: Streaming<Packet>) -> mpsc::UnboundedReceiver<u32> {
    let (sender, receiver) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Ok(Some(packet)) = incoming.message().await
            && packet.r#type() == PacketType::PacketReq
            && sender.send(packet.id).is_ok()
        {}
    });
    receiver
}

/// The other end of one transfer.
struct Engine {
    packets: mpsc::Sender<Result<Packet, Status>>,
    wanted: mpsc::UnboundedReceiver<u32>,
}

impl Engine {
    fn send(&self, kind: PacketType, packet: Packet) -> Result<(), Status> {
        let sent = self.packets.blocking_send(Ok(Packet { r#type: kind.into(), ..packet }));
        sent.map_err(|_| Status::cancelled("the engine has stopped reading"))
    }

    /// `None` ends the list.
    fn list(&self, stat: Option<Stat>) -> Result<(), Status> {
        self.send(PacketType::PacketStat, Packet { stat, ..Packet::default() })
    }

    /// An empty packet ends the file.
    fn send_file(&self, id: u32, path: &Path, mut content: impl Read) -> Result<(), Status> {
        loop {
            let mut data = vec![];
            let size =
                io::copy(&mut content.by_ref().take(CHUNK), &mut data).map_err(|cause| unreadable(path, cause))?;
            self.send(PacketType::PacketData, Packet { id, data, ..Packet::default() })?;
            if size == 0 {
                return Ok(());
            }
        }
    }

    fn finish(self) -> Result<(), Status> {
        self.send(PacketType::PacketFin, Packet::default())
    }
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Status {
    Status::unknown(format!("can't send {}: {cause}; list it in .dockerignore", path.display()))
}

/// The values of a header. Newer engines escape those that aren't ASCII, and say so in a second one.
fn values(headers: &MetadataMap, name: &str) -> Vec<String> {
    let is_escaped = headers.contains_key(format!("{name}-encoded"));
    let decode = |bytes: &[u8]| match is_escaped {
        true => url::form_urlencoded::parse(bytes).map(|(text, _)| text).collect(),
        false => String::from_utf8_lossy(bytes).into_owned(),
    };
    headers.get_all(name).iter().map(|value| decode(value.as_encoded_bytes())).collect()
}

/// A file's type and permissions in the bits of Go's `FileMode`.
fn go_mode(found: &Metadata) -> u32 {
    let has = |bit: u32| found.mode() & bit != 0;
    let flags =
        [(found.is_dir(), 31), (found.is_symlink(), 27), (has(0o4000), 23), (has(0o2000), 22), (has(0o1000), 20)];
    flags.into_iter().fold(found.mode() & 0o777, |mode, (is_set, bit)| mode | u32::from(is_set) << bit)
}
