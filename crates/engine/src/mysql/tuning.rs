//! Trying the spec's parameters, and giving them to a server that runs.

use anyhow::{Result, anyhow};
use holdfast_api::protocol::Restart;
use tokio::process::Command;

use super::instance::{Instance, complaint};
use super::{events, options, sql};
use crate::{Settings, process};

pub async fn configure(instance: &Instance, settings: &Settings) -> Result<()> {
    if !settings.parameters.is_empty() {
        let (run, mut check) = (&instance.home.run, Command::new("mysqld"));
        check
            .args(options::confined(run, &run.join("trial.sock")))
            .args(["--validate-config", "--log-error-verbosity=1"]);
        check.args(options::arguments(&options::tunable(settings, instance.home.memory)));
        process::run(&mut check, "")
            .await
            .map_err(|error| anyhow!(complaint(&error.to_string())))?;
    }
    instance.state.lock().settings = settings.clone();
    Ok(())
}

/// Sets what differs from the settings and can change while the server runs.
pub async fn apply(instance: &Instance) -> Result<Restart> {
    let (wanted, running, tried) = {
        let state = instance.state.lock();
        (
            options::tunable(&state.settings, instance.home.memory),
            state.running.clone(),
            state.tried.clone(),
        )
    };
    if tried != wanted {
        let names: std::collections::BTreeSet<_> = wanted.keys().chain(running.keys()).collect();
        for name in names.into_iter().filter(|name| wanted.get(*name) != running.get(*name)) {
            if set(instance, name, wanted.get(name)).await? {
                let running = &mut instance.state.lock().running;
                running.remove(name);
                running.extend(wanted.get(name).map(|value| (name.clone(), value.clone())));
            }
        }
    }
    let mut state = instance.state.lock();
    let restart = if state.running == wanted { Restart::NotNeeded } else { Restart::Needed };
    state.tried = wanted;
    Ok(restart)
}

/// Returns whether the server took it.
async fn set(instance: &Instance, name: &str, value: Option<&String>) -> Result<bool> {
    // The primary's upkeep follows it, and no replica may.
    if name == events::SCHEDULER {
        return Ok(true);
    }
    let forms = match value {
        Some(value) => number(value).into_iter().chain([sql::literal(value)]).collect(),
        None => vec!["DEFAULT".to_owned()],
    };
    for form in forms {
        match instance.sql.run(&format!("SET GLOBAL {name} = {form}")).await {
            Ok(()) => return Ok(true),
            Err(error)
                if sql::code(&error).is_some_and(|code| code != sql::TOO_MANY_CONNECTIONS) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(false)
}

/// An option's value as SQL, if it is a number. Only an option may end in a unit.
fn number(value: &str) -> Option<String> {
    let unit = value.chars().last().and_then(|last| "KMGT".find(last.to_ascii_uppercase()));
    match unit {
        Some(power) => Some(
            value[..value.len() - 1]
                .parse::<u64>()
                .ok()?
                .checked_mul(1 << (10 * (power + 1)))?
                .to_string(),
        ),
        None => {
            let digits = value.strip_prefix('-').unwrap_or(value).replacen('.', "", 1);
            (!digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()))
                .then(|| value.into())
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_number_goes_into_sql_without_quotes() {
        let read = ["16M", "2k", "-1", "0.5", "1;2", "ROW", "", "1e9", "é"].map(super::number);
        let expected =
            [Some("16777216"), Some("2048"), Some("-1"), Some("0.5"), None, None, None, None, None];
        assert_eq!(read.each_ref().map(Option::as_deref), expected);
    }
}
