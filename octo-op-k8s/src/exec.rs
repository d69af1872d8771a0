//! Commands in a running container.

use std::path::Path;
use std::pin::Pin;
use std::time::Duration;

use futures::SinkExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{AttachParams, AttachedProcess, TerminalSize};
use octo_core::operator::{Command, InstanceRef, Io};
use octo_core::text::{dns_label, random_id};
use octo_core::{Error, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::io::StreamReader;

use crate::api::{Api, Reply};
use crate::operator::Cluster;
use crate::spool::Spool;
use crate::status::pod_name;

/// Sends the signal `$0` to the container's first process. In a pod that shares its processes, that isn't number 1.
const SIGNAL_MAIN: &str = r#"main=$$
for dir in /proc/[0-9]*; do
  if [ "$dir/ns/mnt" -ef /proc/$$/ns/mnt ] && [ "${dir#/proc/}" -lt "$main" ]; then main=${dir#/proc/}; fi
done
case $main:$0 in
1:9 | 1:19) echo "the kernel keeps it from a container's first process; stop the service instead" >&2; exit 1 ;;
$$:*) echo "its main process can't be seen" >&2; exit 1 ;;
esac
kill -"$0" "$main""#;
/// Kills every process whose environment holds `$0`. Closing the connection ends none.
pub(crate) const KILL_MARKED: &str =
    r#"for p in /proc/[0-9]*; do grep -qs "$0" "$p/environ" && kill -9 "${p#/proc/}"; done"#;

/// Each reads one line, which [`script`] gives. `read` takes no byte beyond it from the command's own input.
const RUN_SCRIPT: &str = "octo_nl='\n'; IFS= read -r octo_line && eval \"$octo_line\"";
const SAVE_SCRIPT: &str = r#"umask 077; IFS= read -r line && printf '%s\n' "$line" >"$0""#;
const RUN_SAVED_SCRIPT: &str =
    "octo_nl='\n'; IFS= read -r octo_line <\"$0\" && : >\"$0\" && { rm -f \"$0\" 2>/dev/null; eval \"$octo_line\"; }";

/// One line of shell that sets the command's variables and becomes it.
pub(crate) fn script(command: &Command, has_input: bool) -> String {
    let quote = |text: &str| format!("'{}'", text.replace('\'', r"'\''").replace('\n', r#"'"$octo_nl"'"#));
    let exports = command.env.iter().map(|(name, value)| format!("export {}; ", quote(&format!("{name}={value}"))));
    let words: Vec<String> = command.argv.iter().map(|word| quote(word)).collect();
    format!("{}exec {}{}\n", exports.collect::<String>(), words.join(" "), if has_input { "" } else { " </dev/null" })
}

/// Puts `line` before the input. Where there is none, the input stays open: an older server ends the command with it.
pub(crate) fn send_first(line: String, io: &mut Io) {
    let silence = || Box::pin(StreamReader::new(futures::stream::pending::<std::io::Result<&[u8]>>())) as _;
    let rest = io.stdin.take().unwrap_or_else(silence);
    io.stdin = Some(Box::pin(AsyncReadExt::chain(std::io::Cursor::new(line), rest)));
}

pub(crate) async fn pods(api: &Api) -> Reply<kube::Api<Pod>> {
    Ok(api.typed(api.client().await?))
}

/// `argv` with further variables and in another folder, for neither of which Kubernetes has a field.
pub(crate) fn wrapped<'a>(
    argv: &[String],
    variables: impl Iterator<Item = (&'a str, &'a str)>,
    folder: Option<&Path>,
) -> Vec<String> {
    let mut words = vec![];
    // Each value stays a word of its own, so that a secret one can be told and hidden.
    let mut step = |script: &str, arguments: &[&str]| {
        words.extend(["/bin/sh", "-c", script].iter().chain(arguments).map(|word| (*word).to_owned()));
    };
    if let Some(folder) = folder {
        step(r#"cd -- "$0" && exec "$@""#, &[&folder.to_string_lossy()]);
    }
    let pairs: Vec<&str> = variables.flat_map(|(name, value)| [name, value]).collect();
    if !pairs.is_empty() {
        let script = r#"while [ "$1" != -- ]; do export "$1=$2"; shift 2; done; shift; exec "$@""#;
        step(script, &[&["sh"], pairs.as_slice(), &["--"]].concat());
    }
    words.extend_from_slice(argv);
    words
}

pub(crate) fn streams(container: &str, io: &Io) -> AttachParams {
    let has_terminal = io.terminal.is_some();
    let streams = AttachParams::default().container(container).stdin(io.stdin.is_some());
    let streams = streams.tty(has_terminal).stderr(!has_terminal);
    streams.max_stdin_buf_size(64 << 10).max_stdout_buf_size(64 << 10).max_stderr_buf_size(64 << 10)
}

impl Cluster {
    /// The API has no call for this, so a shell in the container does it.
    pub async fn send_signal(&self, instance: &InstanceRef, signal: i32) -> Result<()> {
        let (io, _, errors) = Io::captured();
        let command = Command::new(["/bin/sh", "-c", SIGNAL_MAIN, &signal.to_string()]);
        match self.exec_in(instance, &command, io).await? {
            // The end of the main process takes the shell with it.
            0 | 137 => Ok(()),
            _ => Err(Error::failed(format!("can't send the signal to {}: {}", instance.id, errors.text().trim()))),
        }
    }

    pub async fn exec_in(&self, instance: &InstanceRef, command: &Command, mut io: Io) -> Result<i32> {
        if command.user.is_some() || command.privileged {
            return Err(Error::unsupported("Kubernetes runs a command only as the container's own user")
                .with_hint("use `octoctl run --user`, which starts a container of its own"));
        }
        let (pod, container) = (pod_name(&instance.id), dns_label(&instance.unit.service));
        let mark = command.timeout.map(|_| random_id());
        let pods = pods(&self.api).await?;
        let marked = |argv: &[String]| {
            wrapped(argv, mark.as_deref().map(|mark| ("OCTO_EXEC", mark)).into_iter(), command.working_dir.as_deref())
        };
        // The words of a command are in the request's URL, which proxies and the audit log record.
        let argv = if command.env.is_empty() && !command.sensitive {
            marked(&command.argv)
        } else if io.terminal.is_some() {
            // A terminal would echo its input, so that goes ahead, into a file in memory.
            let file = format!("/dev/shm/octo-{}", random_id());
            let mut ahead = Io::new(tokio::io::sink(), tokio::io::sink());
            send_first(script(command, true), &mut ahead);
            let words = ["/bin/sh", "-c", SAVE_SCRIPT, &file];
            let saver = self.api.within_deadline(pods.exec(pod, words, &streams(&container, &ahead))).await?;
            converse(saver, &mut ahead).await?;
            marked(&["/bin/sh".into(), "-c".into(), RUN_SAVED_SCRIPT.into(), file])
        } else {
            send_first(script(command, io.stdin.is_some()), &mut io);
            marked(&["/bin/sh".into(), "-c".into(), RUN_SCRIPT.into()])
        };
        let process = self.api.within_deadline(pods.exec(pod, argv, &streams(&container, &io))).await?;

        let limit = command.timeout.map_or(Duration::MAX, |span| span.0);
        let Ok(ended) = tokio::time::timeout(limit, converse(process, &mut io)).await else {
            let kill =
                ["/bin/sh".into(), "-c".into(), KILL_MARKED.into(), format!("OCTO_EXEC={}", mark.unwrap_or_default())];
            let mut silent = Io::new(tokio::io::sink(), tokio::io::sink());
            let killer =
                self.api.within_deadline(pods.exec::<_, String>(pod, kill, &streams(&container, &silent))).await?;
            let _ = tokio::time::timeout(Duration::from_secs(30), converse(killer, &mut silent)).await;
            return Err(Error::failed(format!("the command timed out after {}", command.timeout.unwrap_or_default())));
        };
        let status = ended?.0.ok_or_else(|| Error::unavailable(format!("the connection to the pod {pod} was lost")))?;
        let mut causes = status.details.iter().flat_map(|details| details.causes.iter().flatten());
        let code = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"));
        let message = status.message.as_deref().unwrap_or_default();
        match code.and_then(|cause| cause.message.as_ref()?.parse().ok()) {
            Some(code) => Ok(code),
            None if status.status.as_deref() == Some("Success") => Ok(0),
            None if message.contains("unable to start container process") => {
                let cause = message.rsplit("container process: ").next().unwrap_or(message);
                let _ = io.stderr.write_all(format!("{cause}\n").as_bytes()).await;
                let _ = io.stderr.flush().await;
                Ok(if cause.contains("permission denied") { 126 } else { 127 })
            }
            None => Err(Error::failed(message)),
        }
    }
}

pub(crate) type Output = Pin<Box<dyn AsyncWrite + Send>>;

/// Copies to the end of `from`. A reader that has gone away doesn't end the command.
pub(crate) async fn pour(
    from: Option<impl AsyncRead + Send + Unpin + 'static>,
    to: &mut Output,
) -> std::io::Result<u64> {
    let Some(mut spool) = from.map(Spool::of) else { return Ok(0) };
    let mut total = 0;
    while let Some(bytes) = spool.next().await? {
        total += bytes.len() as u64;
        let _ = to.write_all(&bytes).await;
        let _ = to.flush().await;
    }
    Ok(total)
}

/// Connects `io` to `process` until that ends. Gives its status, and how many bytes it wrote to stdout.
pub(crate) async fn converse(mut process: AttachedProcess, io: &mut Io) -> Result<(Option<Status>, u64)> {
    let (stdin, sizes, status) = (process.stdin(), process.terminal_size(), process.take_status());
    let Io { stdin: input, stdout, stderr, terminal, .. } = io;
    let feed = async {
        if let (Some(input), Some(mut stdin)) = (input, stdin) {
            let _ = tokio::io::copy(input, &mut stdin).await;
            let _ = stdin.shutdown().await;
        }
    };
    let resize = async {
        let (Some(terminal), Some(mut sizes)) = (terminal, sizes) else { return };
        loop {
            let (width, height) = *terminal.borrow_and_update();
            if sizes.send(TerminalSize { width, height }).await.is_err() || terminal.changed().await.is_err() {
                return;
            }
        }
    };
    let input = async {
        tokio::join!(feed, resize);
        std::future::pending().await
    };
    let output = async {
        let poured = tokio::try_join!(pour(process.stdout(), stdout), pour(process.stderr(), stderr));
        let (written, _) = poured.map_err(|cause| Error::failed(format!("can't pass output on: {cause}")))?;
        Ok((futures::future::OptionFuture::from(status).await.flatten(), written))
    };
    tokio::select! { never = input => never, ended = output => ended }
}
