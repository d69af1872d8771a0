//! Stacks that end with their owner.
//!
//! Each is a [copy](crate::Source::copy) with a random name, so it shares no port or volume with anything that should
//! last. A [janitor] removes it.

mod janitor;

use std::sync::Mutex;

use self::janitor::Janitor;
use super::{ApplyOptions, Engine, InProcess, Project, open};
use crate::drive::helpers::{Helper, Launcher};
use crate::operator::{Route, State};
use crate::{Environment, Error, Result, Source, locked, text};

/// Gives an engine its operators and plugins.
type Equip = fn(Engine) -> Engine;

/// Makes a [`Scope`](crate::engine::Scope) from a function that gives an engine its operators and plugins.
///
/// Helpers such as the supervisor are your own executable, run again. This macro has them take over before `main`, by
/// calling that function and so the hooks in it. It therefore works in a test, but not in a dynamic library.
///
/// ```no_run
/// use octo_core::{Engine, Source};
///
/// fn equip(engine: Engine) -> Engine {
///     engine // .with_operator(…)
/// }
///
/// # async fn test() -> octo_core::Result<()> {
/// let stack = octo_core::scope!(equip).start(&Source::in_dir("tests/stack")).await?;
/// let address = stack.address("web").await?;
/// # Ok(()) }
/// ```
#[macro_export]
macro_rules! scope {
    ($equip:expr) => {{
        fn octo_scope() -> $crate::engine::Scope {
            $crate::engine::Scope::at(concat!(module_path!(), ":", line!(), ":", column!()), $equip)
        }
        #[used]
        #[unsafe(link_section = ".init_array")]
        static OCTO_BEFORE_MAIN: extern "C" fn() = {
            extern "C" fn take_over() {
                octo_scope().take_over();
            }
            take_over
        };
        octo_scope()
    }};
}

/// Starts stacks that end with their owner. [`scope!`](crate::scope) makes one.
#[derive(Clone, Debug)]
pub struct Scope {
    /// Tells it from the program's others.
    id: &'static str,
    equip: Equip,
    environment: Option<Environment>,
}

impl Scope {
    #[doc(hidden)]
    pub fn at(id: &'static str, equip: Equip) -> Self {
        Self { id, equip, environment: None }
    }

    /// Before `main`. In a process that was started as a helper it never returns.
    #[doc(hidden)]
    pub fn take_over(&self) {
        let words = Vec::from_iter(std::env::args_os().skip(1).take(3));
        match words.as_slice() {
            [flag, id, dir] if flag == janitor::FLAG && id == self.id => janitor::serve(self, dir.as_ref()),
            [flag, ..] if flag != janitor::FLAG && flag.as_encoded_bytes().starts_with(b"--octo-") => {
                // Only its hooks matter, and such a helper has no variables.
                drop(Engine::new([("OCTO_STATE_DIR", "/")].into_iter().collect()).map(self.equip));
            }
            _ => {}
        }
    }

    /// Gives the engine these variables, instead of the process's.
    #[must_use]
    pub fn with_environment(self, environment: Environment) -> Self {
        Self { environment: Some(environment), ..self }
    }

    /// An engine as [`Scope::start`] makes it: equipped, and with its agents [in this process](InProcess).
    pub fn engine(&self) -> Result<Engine> {
        let environment = self.environment.clone().unwrap_or_else(Environment::from_process);
        Ok((self.equip)(Engine::new(environment)?.with_agent_host(InProcess::default())))
    }

    /// Starts a new copy of the stack, and returns when it is ready. One that fails to start is removed.
    pub async fn start(&self, source: &Source) -> Result<Scoped> {
        let scoped = self.load(source).await?;
        scoped.apply(&ApplyOptions::default()).await?;
        // A first start only warns of a process that is slow to listen, and a test has nobody to read that.
        let status = scoped.deployment().status(&[]).await?;
        if let Some(late) = status.services.iter().find(|it| it.state == State::Running && it.ready < it.desired) {
            let reason = late.reason.as_deref().unwrap_or("its checks don't pass");
            let error = Error::failed(format!("{} is not ready: {reason}", late.name));
            return Err(error.with_hint("if it needs longer to start, give it a health check"));
        }
        Ok(scoped)
    }

    /// As [`Scope::start`], but it leaves [`Project::apply`] to you.
    pub async fn load(&self, source: &Source) -> Result<Scoped> {
        let engine = self.engine()?;
        let copy = format!("scoped-{}", text::random(8, "abcdefghijklmnopqrstuvwxyz0123456789"));
        let project = engine.load(&Source { copy: Some(copy), ..source.clone() }).await?;
        let janitor = Janitor::start(self.id, project.deployment())?;
        let scoped = Scoped { project, routes: Mutex::default(), janitor: Some(janitor) };
        // So the janitor can open it, however early the owner dies.
        open::remember_attempt(scoped.deployment())?;
        Ok(scoped)
    }
}

/// A stack that is removed with all its data when this is dropped, or when the process ends in any way.
///
/// The drop waits until that is done, but only five seconds for a change that is still under way. It has the methods of its [`Project`].
#[must_use = "the stack is removed when this is dropped"]
pub struct Scoped {
    project: Project,
    /// A relayed address lasts only while its route does.
    routes: Mutex<Vec<Route>>,
    /// Taken by the removal.
    janitor: Option<Janitor>,
}

impl Scoped {
    /// `HOST:PORT` at which this host reaches the first port of `service`.
    ///
    /// [`Deployment::reach`](super::Deployment::reach) leads to any other.
    pub async fn address(&self, service: &str) -> Result<String> {
        let route = self.deployment().reach(service, None).await?;
        let address = text::address(&route.host, route.port);
        locked(&self.routes).push(route);
        Ok(address)
    }

    /// A secret's value, such as a generated password.
    pub async fn secret(&self, name: &str) -> Result<String> {
        let not_text = |_| Error::usage(format!("the secret `{name}` is not text")).with_hint("use `Project::secret`");
        String::from_utf8(self.project.secret(name).await?).map_err(not_text)
    }

    /// Removes it as the drop does, but without blocking the thread, and tells if that has failed.
    pub async fn remove(mut self) -> Result<()> {
        let runtime = self.deployment().engine().runtime.handle().clone();
        runtime.spawn_blocking(move || self.remove_now()).await.map_err(Error::failed)?
    }

    fn remove_now(&mut self) -> Result<()> {
        let Some(janitor) = self.janitor.take() else { return Ok(()) };
        let removed = janitor.finish();
        let deployment = self.deployment().clone();
        // It has ended by itself, unless the removal has failed.
        self.deployment().engine().runtime.handle().spawn(async move { deployment.dismiss(Helper::Agent).await });
        removed
    }
}

impl std::ops::Deref for Scoped {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

impl Drop for Scoped {
    fn drop(&mut self) {
        if let Err(error) = self.remove_now() {
            tracing::error!(%error, project = self.deployment().project(), "a scoped stack isn't removed");
            self.deployment().site().reporter.warn(error);
        }
    }
}

impl std::fmt::Debug for Scoped {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Scoped").field(self.deployment()).finish()
    }
}
