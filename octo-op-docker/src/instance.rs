//! Work on one container that leaves it what it is: signals, pausing, its files, and what it uses.

use std::path::Path;
use std::time::Duration;

use bollard::errors::Error as ApiError;
use bollard::query_parameters::{
    ContainerArchiveInfoOptions, DownloadFromContainerOptions, KillContainerOptions, UploadToContainerOptions,
};
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use octo_core::operator::{PathKind, Reader, Usage, Writer};
use octo_core::{Error, Result};
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::client::{encoded, found};
use crate::project::Project;

/// The engine answers an upload only at its end.
pub(crate) const ENDLESS: Duration = Duration::from_secs(u32::MAX as u64);
/// Between the two readings of a container's CPU time.
const SAMPLE: Duration = Duration::from_millis(500);
/// In Go's `os.FileMode`.
const IS_LINK: u32 = 1 << 27;

impl Project {
    pub async fn send_signal(&self, id: &str, signal: i32) -> Result<()> {
        if id.is_empty() {
            return Err(Error::not_found("the container doesn't exist yet"));
        }
        let _changing = self.inspections.changing(id);
        let sent =
            self.client.api()?.kill_container(id, Some(KillContainerOptions { signal: signal.to_string() })).await;
        sent.map_err(self.client.fault("send the signal"))
    }

    pub async fn pause(&self, id: &str, is_paused: bool) -> Result<()> {
        let _changing = self.inspections.changing(id);
        let api = self.client.api()?;
        match is_paused {
            true => api.pause_container(id).await.map_err(self.client.fault("pause")),
            false => api.unpause_container(id).await.map_err(self.client.fault("unpause")),
        }
    }

    pub async fn path_kind(&self, id: &str, path: &Path) -> Result<Option<PathKind>> {
        let options = ContainerArchiveInfoOptions { path: path.display().to_string() };
        let answer = found(self.client.api()?.get_container_archive_info(id, Some(options)).await);
        let stat = answer.map_err(self.client.fault(format!("look at {}", path.display())))?;
        Ok(stat.map(|stat| match stat.file_mode {
            mode if mode & IS_LINK != 0 => PathKind::Link(stat.link_target.into()),
            _ if crate::store::is_folder(&stat) => PathKind::Folder,
            _ => PathKind::File,
        }))
    }

    pub async fn download_path(&self, id: &str, path: &Path, to: Writer) -> Result<()> {
        let options = DownloadFromContainerOptions { path: path.display().to_string() };
        let archive = self.client.api()?.download_from_container(id, Some(options));
        self.pour(archive, to, &format!("read {}", path.display())).await
    }

    /// Writes an answer of the engine as it comes.
    pub async fn pour(
        &self,
        answer: impl Stream<Item = Result<Bytes, ApiError>>,
        mut to: Writer,
        what: &str,
    ) -> Result<()> {
        let unwritable = |cause| Error::failed(format!("can't write the archive: {cause}"));
        let mut answer = std::pin::pin!(answer);
        while let Some(chunk) = answer.try_next().await.map_err(self.client.fault(what))? {
            to.write_all(&chunk).await.map_err(unwritable)?;
        }
        to.flush().await.map_err(unwritable)
    }

    pub async fn upload_archive(&self, id: &str, dir: &Path, from: Reader, as_user: bool) -> Result<()> {
        let options = UploadToContainerOptions {
            path: dir.display().to_string(),
            no_overwrite_dir_non_dir: Some("true".into()),
            copy_uidgid: as_user.then(|| "true".into()),
        };
        let body = bollard::body_try_stream(ReaderStream::with_capacity(from, 64 << 10));
        let api = self.client.api()?.clone().with_timeout(ENDLESS);
        let sent = api.upload_to_container(id, Some(options), body).await;
        sent.map_err(self.client.fault(format!("copy to {}", dir.display())))
    }

    pub async fn measure(&self, id: &str) -> Result<Usage> {
        let read = async || {
            let path = format!("/containers/{}/stats?stream=false&one-shot=true", encoded(id));
            let stats = self.client.get(path, "read a container's statistics").await?;
            stats.ok_or_else(|| Error::not_found(format!("the container {id} is gone")))
        };
        let first = read().await?;
        tokio::time::sleep(SAMPLE).await;
        Ok(usage(&first, &read().await?))
    }
}

fn usage(before: &Value, now: &Value) -> Usage {
    let number = |value: &Value, pointer: &str| value.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
    let growth = |pointer| number(now, pointer).saturating_sub(number(before, pointer)) as f64;
    let mut usage = Usage::default();
    let host_time = growth("/cpu_stats/system_cpu_usage");
    if host_time > 0.0 {
        let cores = number(now, "/cpu_stats/online_cpus") as f64;
        usage.cpu_percent = growth("/cpu_stats/cpu_usage/total_usage") / host_time * cores * 100.0;
    }
    // The two versions of cgroups name it differently.
    let cache =
        number(now, "/memory_stats/stats/total_inactive_file").max(number(now, "/memory_stats/stats/inactive_file"));
    usage.memory = number(now, "/memory_stats/usage").saturating_sub(cache);
    usage.memory_limit = number(now, "/memory_stats/limit");
    for network in now["networks"].as_object().into_iter().flat_map(|all| all.values()) {
        usage.received += number(network, "/rx_bytes");
        usage.sent += number(network, "/tx_bytes");
    }
    for entry in now["blkio_stats"]["io_service_bytes_recursive"].as_array().into_iter().flatten() {
        match entry["op"].as_str() {
            Some("read" | "Read") => usage.read += number(entry, "/value"),
            Some("write" | "Write") => usage.written += number(entry, "/value"),
            _ => {}
        }
    }
    usage.tasks = number(now, "/pids_stats/current");
    usage
}
