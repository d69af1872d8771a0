//! Builds with buildx, for the keys that the engine's own build call lacks.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use octo_core::model::{Build, Map};
use octo_core::{Error, Result, Timestamp};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use super::build::Job;
use super::context::is_remote;
use super::output::{Output, Progress};
use super::sources::service_in;
use crate::endpoint::Endpoint;
use crate::project::Project;
use crate::translate;

const PROGRAM: &str = "docker-buildx";
/// Where the docker CLI looks for plugins, after the user's own folder.
const PLUGIN_FOLDERS: [&str; 4] = [
    "/usr/local/lib/docker/cli-plugins",
    "/usr/local/libexec/docker/cli-plugins",
    "/usr/lib/docker/cli-plugins",
    "/usr/libexec/docker/cli-plugins",
];
pub(super) const INSTALL: &str =
    "install Docker's buildx plugin, 0.13 or later, or build the image elsewhere and pull it";
/// The first version with `--progress=rawjson`.
const OLDEST: (u32, u32) = (0, 13);
/// Parts of the names of variables that steer buildx, or the ssh, git and credential helpers that it runs.
const STEERING: [&str; 27] = [
    "ACTIONS",
    "AWS",
    "AZURE",
    "BUILDKIT",
    "BUILDX",
    "CLOUDSDK",
    "DBUS",
    "DEBUG",
    "DOCKER",
    "DYLD",
    "GIT",
    "GNUPGHOME",
    "GODEBUG",
    "GOOGLE",
    "GRPC",
    "HOME",
    "JAEGER",
    "LD",
    "OTEL",
    "PATH",
    "PROXY",
    "PYTHONHOME",
    "PYTHONPATH",
    "SSH",
    "SSL",
    "TMPDIR",
    "XDG",
];

/// Where the result goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Export {
    Engine,
    /// For all of `build.platforms`.
    Registry,
}

/// A key without which the image would be wrong.
pub(super) fn essential_key(build: &Build) -> Option<&'static str> {
    let keys = [
        ("additional_contexts", !build.additional_contexts.is_empty()),
        ("entitlements", !build.entitlements.is_empty()),
        ("privileged", build.privileged),
        ("ssh", build.ssh.iter().any(|agent| agent.trim_end_matches('=') != "default")),
    ];
    keys.into_iter().find(|(_, used)| *used).map(|(key, _)| key)
}

/// A key without which the image runs the same.
pub(super) struct Extra {
    pub key: &'static str,
    flag: String,
    /// The engine's own builder can do it only with the containerd store.
    pub needs_containerd: bool,
}

pub(super) fn extras(build: &Build) -> Vec<Extra> {
    let mut extras = vec![];
    let mut add = |key: &'static str, value: &str, needs_containerd| {
        extras.push(Extra { key, flag: format!("--{}={value}", key.replace('_', "-")), needs_containerd });
    };
    build.cache_to.iter().for_each(|cache| add("cache_to", cache, cache != "type=inline"));
    build.no_cache_filter.iter().for_each(|stage| add("no_cache_filter", stage, false));
    for (key, value) in [("provenance", &build.provenance), ("sbom", &build.sbom)] {
        value.iter().filter(|value| *value != "false").for_each(|value| add(key, value, true));
    }
    extras
}

/// `key=value` as one field of a flag that buildx reads as CSV.
fn field(key: &str, value: &str) -> String {
    format!("\"{key}={}\"", value.replace('"', "\"\""))
}

/// Whether a build argument is named like a credential, or is a URL with a password.
fn is_credential(name: &str, value: &str) -> bool {
    let words = ["KEY", "PASS", "PASSWD", "PASSWORD", "PAT", "SECRET", "TOKEN"];
    let is_named_so = name.to_uppercase().split('_').any(|part| words.contains(&part));
    let authority = value.split_once("://").and_then(|(_, rest)| rest.split('/').next());
    let has_password = authority.and_then(|it| it.rsplit_once('@')).is_some_and(|(login, _)| login.contains(':'));
    (is_named_so && !value.is_empty()) || has_password
}

/// By what `buildx version` prints. Some packagers' builds say 0.0.0, or nothing.
fn is_too_old(printed: &str) -> bool {
    let version = printed.split_whitespace().nth(1).unwrap_or_default().trim_start_matches('v');
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|version| version != (0, 0) && version < OLDEST)
}

impl Project {
    /// The first buildx that is new enough.
    pub(super) async fn find_buildx(&self) -> Option<PathBuf> {
        let environment = &self.config.environment;
        let folders = [self.config.dir.join("cli-plugins")].into_iter().chain(PLUGIN_FOLDERS.map(PathBuf::from));
        let mut programs: Vec<_> = folders.map(|folder| folder.join(PROGRAM)).filter(|path| path.is_file()).collect();
        programs.extend(environment.find_program(PROGRAM, Path::new("/")));
        for program in programs {
            let mut command = Command::new(&program);
            command.arg("version").env_clear().envs(environment.iter()).stdin(Stdio::null()).kill_on_drop(true);
            // If it can't be run, the build says why.
            let printed = command.output().await.map(|output| output.stdout).unwrap_or_default();
            if !is_too_old(&String::from_utf8_lossy(&printed)) {
                return Some(program);
            }
        }
        None
    }

    /// The builder that the user has chosen over the engine's own, which alone sees the engine's images.
    pub(super) fn other_builder(&self) -> Option<&str> {
        self.config.environment.non_empty("BUILDX_BUILDER").filter(|builder| *builder != "default")
    }

    /// The build arguments that go through buildx's environment, since every user can read a command line.
    fn hidden_args(&self, build: &Build) -> Map<String> {
        let is_harmless = |name: &str, value: &str| match self.config.environment.get(name) {
            Some(own) => own == value && !name.starts_with("DOCKER_"),
            None => !name.to_uppercase().split('_').any(|part| STEERING.contains(&part)),
        };
        let args = build.args.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        args.filter(|(name, value)| is_harmless(name, value)).collect()
    }

    fn buildx_flags(&self, job: &Job<'_>, extras: &[Extra], export: Export) -> Result<Vec<String>> {
        let build = job.build;
        let mut flags = vec!["--progress=rawjson".to_owned()];
        let mut add = |flag: &str, values: Vec<String>| {
            flags.extend(values.into_iter().map(|value| format!("--{flag}={value}")));
        };
        let hidden = self.hidden_args(build);
        let mut shown = build.args.iter().filter(|(name, _)| !hidden.contains_key(*name));
        if let Some((name, _)) = shown.find(|(name, value)| is_credential(name, value.as_deref().unwrap_or_default())) {
            let message =
                format!("the build argument {name} would be on buildx's command line, which every user can read");
            let way = if name.starts_with("DOCKER_") { "rename it" } else { "export it with that value" };
            return Err(Error::config(message).with_hint(format!("{way}, or give it under `build.secrets`")));
        }
        let arg = |(name, value): (&String, &Option<String>)| match hidden.contains_key(name) {
            true => Some(name.clone()),
            false => Some(format!("{name}={}", value.as_ref()?)),
        };
        let context = |(name, context): (&String, &String)| match service_in(context) {
            Some(service) => format!("{name}=docker-image://{}", self.base_image(job.request, service)),
            None => format!("{name}={context}"),
        };
        let secret =
            |(id, file): (String, PathBuf)| [field("id", &id), field("src", &file.to_string_lossy())].join(",");
        let ulimit = |limit: &serde_json::Value| {
            format!("{}={}:{}", limit["Name"].as_str().unwrap_or_default(), limit["Soft"], limit["Hard"])
        };
        let file = match (&build.dockerfile_inline, &build.dockerfile) {
            (Some(_), _) => Some("-".to_owned()),
            (None, Some(file)) if !is_remote(&build.context) => {
                Some(Path::new(&build.context).join(file).display().to_string())
            }
            (None, file) => file.clone(),
        };
        add("builder", vec![self.other_builder().unwrap_or("default").to_owned()]);
        add("file", Vec::from_iter(file));
        add("target", Vec::from_iter(build.target.clone()));
        // buildx adds the `proxies` of config.json by itself.
        add("build-arg", build.args.iter().filter_map(arg).collect());
        add("label", build.labels.iter().map(|(key, value)| format!("{key}={value}")).collect());
        add("build-context", build.additional_contexts.iter().map(context).collect());
        add("cache-from", build.cache_from.clone());
        add("allow", build.entitlements.clone());
        add("allow", Vec::from_iter(build.privileged.then(|| "security.insecure".to_owned())));
        add("network", Vec::from_iter(build.network.clone()));
        add("add-host", translate::extra_hosts(&build.extra_hosts));
        add("shm-size", Vec::from_iter(build.shm_size.map(|size| size.0.to_string())));
        add("ulimit", translate::ulimits(&build.ulimits).as_array().into_iter().flatten().map(ulimit).collect());
        add("secret", job.secrets()?.into_iter().map(secret).collect());
        add("ssh", build.ssh.iter().map(|agent| agent.trim_end_matches('=').to_owned()).collect());
        add("no-cache", vec![build.no_cache.to_string()]);
        add("pull", vec![build.pull.to_string()]);
        if export == Export::Registry {
            add("platform", build.platforms.clone());
            add("tag", job.published_names().cloned().collect());
            flags.push("--push".into());
        } else {
            add("platform", Vec::from_iter(job.platform.map(str::to_owned)));
            add("tag", job.names().map(str::to_owned).collect());
            flags.push("--load".into());
        }
        // The default attestation holds the time, so each build would give another id and replace the containers.
        if extras.iter().all(|extra| extra.key != "provenance") {
            flags.push("--provenance=false".into());
        }
        flags.extend(extras.iter().map(|extra| extra.flag.clone()));
        Ok(flags)
    }

    pub(super) async fn run_buildx(
        &self,
        program: &Path,
        job: &Job<'_>,
        extras: &[Extra],
        export: Export,
        output: &mut Output<'_>,
    ) -> Result<()> {
        let mut command = Command::new(program);
        command.arg("build").args(self.buildx_flags(job, extras, export)?).arg("--").arg(&job.build.context);
        command
            .current_dir(&self.dir)
            .env_clear()
            .envs(self.config.environment.iter())
            .envs(self.hidden_args(job.build));
        for name in ["DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY", "DOCKER_DEFAULT_PLATFORM"] {
            command.env_remove(name);
        }
        command.env("DOCKER_HOST", self.client.endpoint.url());
        if let Endpoint::Tcp { certificates: Some(dir), .. } = &self.client.endpoint {
            command.env("DOCKER_TLS_VERIFY", "1").env("DOCKER_CERT_PATH", dir);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);

        let lead = self.client.info().await?.clock_lead;
        let began = Timestamp::now() + lead;
        let run = async {
            let mut child = command.spawn()?;
            let inline = job.build.dockerfile_inline.as_deref().unwrap_or_default();
            if let Some(mut stdin) = child.stdin.take() {
                // If it ends without reading, it says why.
                let _ = stdin.write_all(inline.as_bytes()).await;
            }
            let mut lines = BufReader::new(child.stderr.take().ok_or(std::io::ErrorKind::BrokenPipe)?).split(b'\n');
            while let Some(line) = lines.next_segment().await? {
                // buildx shifts the steps' times, so all that is known is that they lie within the build.
                show(&line, (began, Timestamp::now() + lead), output);
            }
            child.wait().await
        };
        let status = run.await.map_err(|cause| Error::io("run", program, &cause))?;
        if status.success() {
            return Ok(());
        }
        let reason = output.last.pop_back().unwrap_or_else(|| format!("buildx ended with {status}"));
        Err(Error::failed(format!("can't build {}: {}", job.name, reason.trim_start_matches("ERROR: "))))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    vertexes: Vec<Vertex>,
    logs: Vec<Log>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Vertex {
    digest: String,
    name: String,
    started: Option<String>,
    completed: Option<String>,
    cached: bool,
    error: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Log {
    vertex: String,
    stream: i64,
    data: String,
}

fn show(line: &[u8], so_far: (Timestamp, Timestamp), output: &mut Output<'_>) {
    let Ok(status) = serde_json::from_slice::<Status>(line) else {
        return output.print(&String::from_utf8_lossy(line));
    };
    for step in status.vertexes.into_iter().filter(|step| step.started.is_some()) {
        let span = (step.completed.is_some() && step.error.is_empty()).then_some(so_far);
        output.step(Progress { digest: step.digest, name: step.name, is_cached: step.cached, span });
    }
    for log in status.logs {
        output.log(log.vertex, log.stream, &STANDARD.decode(log.data).unwrap_or_default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_is_told_by_its_name_or_its_url() {
        assert!(is_credential("GIT_TOKEN", "x") && is_credential("AWS_SECRET_ACCESS_KEY", "x"));
        assert!(is_credential("HTTP_PROXY", "http://me:word@proxy:3128"));
        assert!(!is_credential("HTTP_PROXY", "http://proxy:3128/a@b") && !is_credential("GIT_TOKEN", ""));
        assert!(!is_credential("GIT_URL", "ssh://git@host:22/repo") && !is_credential("AWS_REGION", "eu-west-1"));
    }
}
