use std::path::PathBuf;

use octo_core::model::Restart;
use octo_core::operator::Identity;
use octo_core::{Environment, Result, text};

use crate::Launcher;
use crate::keeper::{BACKGROUND, Client, Recipe, Request, Store};
use crate::program::Program;

/// Keeps one program running in the background, such as a deployment's agent.
///
/// It is restarted when it fails or is killed, and not after exit status 0. It shares the supervisor of a
/// bare-metal operator whose state folder is `dir`, and is not one of that operator's units. Its output is kept in
/// `dir/keeper/units/_background`.
#[derive(Clone)]
pub struct Background {
    launcher: Launcher,
    keeper: Client,
    unit: String,
}

impl Background {
    /// Starts nothing yet.
    pub fn new(launcher: Launcher, dir: impl Into<PathBuf>) -> Self {
        Self { keeper: Client::new(launcher.clone(), &dir.into()), launcher, unit: format!("{BACKGROUND}background") }
    }

    /// Keeps a further program beside that one. Its output is in `dir/keeper/units/_NAME`.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        Self { unit: format!("{BACKGROUND}{}", text::dns_label(name)), ..self }
    }

    /// Starts the program in `/` with exactly these variables. One that runs with the same `argv` is left alone,
    /// and any other is replaced.
    pub async fn ensure(&self, argv: &[String], env: &Environment) -> Result<()> {
        let env = env.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let is_launcher = argv.first().is_some_and(|program| self.launcher.is(program.as_ref()));
        let program = Program { argv: argv.to_vec(), env, dir: "/".into(), is_launcher, ..Program::default() };
        let mut identity = Identity::default();
        (identity.name, identity.hash) = (self.unit.clone(), text::sha256(argv.join("\0")));
        // Also one that waits to be restarted, as it would for ever if its program has moved.
        let stored = Store::new(self.keeper.dir()).load(&self.unit)?;
        if stored.is_some_and(|(recipe, _)| recipe.identity != identity) {
            self.stop().await?;
        }
        // The caller's variables may hold secrets, which have no place on disk.
        let recipe = Recipe { restart: Restart::OnFailure(None), volatile: true, ..Recipe::new(identity, program) };
        self.keeper.order(&Request::Apply(Box::new(recipe))).await
    }

    /// Ends the program with SIGTERM, and returns when it is gone. It is no error if none runs.
    pub async fn stop(&self) -> Result<()> {
        self.keeper.order_about(&self.unit, Request::Remove).await
    }
}
