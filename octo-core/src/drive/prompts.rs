//! Asks the user for what is never stored.

use super::runner::Runner;
use super::site::Site;
use crate::model::{Prompt, PromptKind};
use crate::revision::entry::Entry;
use crate::state::secrets::Secrets;
use crate::{Environment, Error, Result};

/// Gets the answer for one of `prompts`, from `environment` or the user, and gives its fingerprint.
pub(crate) async fn answer(
    site: &Site,
    secrets: &Secrets,
    prompts: &[Prompt],
    variable: &str,
    environment: &Environment,
) -> Result<String> {
    if let Some(known) = secrets.answers().remove(variable).or(environment.get(variable).map(str::to_owned)) {
        return Ok(secrets.answer(variable, known));
    }
    let prompt = prompts.iter().find(|prompt| prompt.var == variable);
    let question = prompt.filter(|prompt| !prompt.name.is_empty()).map_or(variable, |prompt| &prompt.name);
    let hidden = prompt.is_none_or(|prompt| prompt.kind == PromptKind::Password);
    let given = ask(site, question, hidden, &format!("set {variable}, or run the command on a terminal")).await?;
    Ok(secrets.answer(variable, given))
}

/// Gets the answers that a service of a stored revision was started with.
pub(crate) async fn ask_again(runner: &Runner, entry: &Entry) -> Result<()> {
    let prompts = &runner.revision.stack.octoctl.prompts;
    for variable in entry.secrets.keys().filter_map(|key| key.strip_prefix('$')) {
        answer(&runner.site, &runner.secrets, prompts, variable, &runner.site.surroundings.environment).await?;
    }
    Ok(())
}

pub(crate) async fn ask(site: &Site, question: &str, hidden: bool, hint: &str) -> Result<String> {
    let answer = match &site.surroundings.prompter {
        Some(prompter) => prompter.ask(question, hidden).await,
        None => Err(Error::usage(format!("there is nobody to ask for `{question}`"))),
    };
    answer.map_err(|error| error.with_hint(hint))
}
