//! Scheduled events: exactly the enabled ones run, and only on a primary that is open.
//!
//! A server marks every event that it replicates as disabled for that reason, and so forgets whether
//! it was enabled. The primary therefore keeps that in a table, from which its successor restores it.

use std::collections::BTreeMap;

use anyhow::Result;

use super::instance::Instance;
use super::sql::{self, identifier, literal};

const TABLE: &str = "mysql.holdfast_events";
const COLUMNS: &str = "(db VARBINARY(256), name VARBINARY(256), altered BIGINT NOT NULL, \
                       enabled BOOL NOT NULL, PRIMARY KEY (db, name)) ENGINE = InnoDB";
pub const SCHEDULER: &str = "event_scheduler";

/// By the database and the event's name.
type Key = (String, String);

#[derive(Clone, Copy, Debug, PartialEq)]
struct Noted {
    /// The second of its last change, which is the same on every server.
    altered: u64,
    enabled: bool,
}

struct Event {
    definer: String,
    altered: u64,
    /// `None` if it came by replication.
    enabled: Option<bool>,
}

struct Events {
    present: BTreeMap<Key, Event>,
    /// `None` without the table.
    noted: Option<BTreeMap<Key, Noted>>,
    /// The server's time from before they were read.
    now: u64,
}

impl Events {
    async fn read(instance: &Instance) -> Result<Self> {
        let key = |row: &sql::Row| (row.text(0), row.text(1));
        let query = "SELECT event_schema, event_name, floor(unix_timestamp(last_altered)), status, definer, \
                     unix_timestamp() FROM information_schema.events";
        let (mut present, mut now) = (BTreeMap::new(), 0);
        for row in instance.sql.rows(query).await? {
            let status = row.text(3);
            let enabled = (!status.ends_with("SIDE_DISABLED")).then(|| status == "ENABLED");
            let event = Event { definer: row.text(4), altered: row.text(2).parse()?, enabled };
            present.insert(key(&row), event);
            now = row.text(5).parse()?;
        }
        if present.is_empty() {
            return Ok(Events { present, noted: Some(BTreeMap::new()), now });
        }
        let query = format!("SELECT db, name, altered, enabled FROM {TABLE}");
        let noted = sql::unless_refused(instance.sql.rows(&query).await)?.map(|rows| {
            let noted = |row: &sql::Row| Noted {
                altered: row.text(2).parse().unwrap_or(0),
                enabled: row.text(3) == "1",
            };
            rows.iter().map(|row| (key(row), noted(row))).collect()
        });
        Ok(Events { present, noted, now })
    }

    /// Whether it was enabled, if it has not changed since that was noted.
    fn was_enabled(&self, key: &Key, event: &Event) -> Option<bool> {
        let noted = self.noted.as_ref()?.get(key)?;
        (noted.altered == event.altered).then_some(noted.enabled)
    }

    fn replicated(&self) -> impl Iterator<Item = (&Key, &Event)> {
        self.present.iter().filter(|(_, event)| event.enabled.is_none())
    }

    /// The statements that give the replicated events their state back.
    fn restoring(&self) -> Vec<String> {
        let restore = |(key, event): (&Key, &Event)| {
            let state = if self.was_enabled(key, event)? { "ENABLE" } else { "DISABLE" };
            // Without this clause it would run with the agent's rights from then on.
            let (user, host) = event.definer.rsplit_once('@')?;
            let ([user, host], [db, name]) =
                ([user, host].map(identifier), [&*key.0, &*key.1].map(identifier));
            Some(format!("ALTER DEFINER = {user}@{host} EVENT {db}.{name} {state}"))
        };
        self.replicated().filter_map(restore).collect()
    }

    /// The statements that bring the table up to date. While clients are in, an event can change
    /// again within the second of its last change, so that second must have passed.
    fn noting(&self, is_closed: bool) -> Vec<String> {
        let (mut statements, mut rows) = (Vec::new(), Vec::new());
        for (key, event) in &self.present {
            let is_settled = is_closed || event.altered < self.now;
            if let Some(enabled) = event.enabled
                && is_settled
                && self.was_enabled(key, event) != Some(enabled)
            {
                let [db, name] = [&*key.0, &*key.1].map(literal);
                rows.push(format!("({db}, {name}, {}, {enabled})", event.altered));
            }
        }
        if rows.is_empty() {
            return statements;
        }
        if self.noted.is_none() {
            statements.push(format!("DROP TABLE IF EXISTS {TABLE}"));
            statements.push(format!("CREATE TABLE {TABLE} {COLUMNS}"));
        }
        statements.push(format!("REPLACE INTO {TABLE} VALUES {}", rows.join(", ")));
        let noted = self.noted.iter().flat_map(BTreeMap::keys);
        let gone = noted.filter(|key| !self.present.contains_key(*key));
        let gone =
            Vec::from_iter(gone.map(|(db, name)| format!("({}, {})", literal(db), literal(name))));
        if !gone.is_empty() {
            statements
                .push(format!("DELETE FROM {TABLE} WHERE (db, name) IN ({})", gone.join(", ")));
        }
        statements
    }
}

/// On an open primary.
pub async fn upkeep(instance: &Instance) -> Result<()> {
    let mut events = Events::read(instance).await?;
    let restoring = events.restoring();
    for statement in &restoring {
        // The notice names one that the server refuses.
        sql::unless_refused(instance.sql.run(statement).await)?;
    }
    instance.state.lock().restored_events = true;
    let wanted = instance.state.lock().running.get(SCHEDULER).cloned();
    let runs = wanted.is_none_or(|wanted| ["ON", "1"].contains(&&*wanted.to_uppercase()));
    set_scheduler(instance, runs).await?;

    if !restoring.is_empty() {
        events = Events::read(instance).await?;
    }
    if sql::unless_refused(instance.sql.run_each(&events.noting(false)).await)?.is_none() {
        tracing::warn!("the table {TABLE} was changed, and is created again");
        events.noted = None;
        instance.sql.run_each(&events.noting(false)).await?;
    }
    Ok(())
}

/// On a primary that hands over, once its clients are gone.
pub async fn hand_over(instance: &Instance) -> Result<()> {
    let noting = Events::read(instance).await?.noting(true);
    sql::unless_refused(instance.sql.run_each(&noting).await).map(drop)
}

pub async fn set_scheduler(instance: &Instance, runs: bool) -> Result<()> {
    let (from, to) = if runs { ("OFF", "ON") } else { ("ON", "OFF") };
    if instance.sql.value(&format!("@@global.{SCHEDULER}")).await? == from {
        instance.sql.run(&format!("SET GLOBAL {SCHEDULER} = {to}")).await?;
    }
    Ok(())
}

/// The first few events of a primary whose state could not be restored.
pub async fn stopped(instance: &Instance) -> Result<Option<String>> {
    let events = Events::read(instance).await?;
    let has_tried = instance.state.lock().restored_events;
    let stopped = events.replicated().filter(|(key, event)| match events.was_enabled(key, event) {
        Some(enabled) => enabled && has_tried,
        None => true,
    });
    Ok(stopped
        .take(10)
        .map(|((db, name), _)| format!("{db}.{name}"))
        .reduce(|all, one| all + ", " + &one))
}

/// What a dump of a replica must end with.
pub async fn for_dump(instance: &Instance) -> Result<String> {
    Ok(Events::read(instance).await?.restoring().into_iter().map(|one| one + ";\n").collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(present: &[(&str, u64, Option<bool>)], noted: &[(&str, u64, bool)]) -> Events {
        let key = |name: &str| ("app".to_owned(), name.to_owned());
        let event = |altered, enabled| Event { definer: "a@b@%".into(), altered, enabled };
        Events {
            present: present.iter().map(|(name, at, on)| (key(name), event(*at, *on))).collect(),
            noted: Some(
                noted
                    .iter()
                    .map(|&(name, altered, enabled)| (key(name), Noted { altered, enabled }))
                    .collect(),
            ),
            now: 10,
        }
    }

    #[test]
    fn an_event_gets_its_state_back_unless_it_has_changed_since() {
        let found = events(
            &[("a`b", 1, None), ("changed", 2, None), ("new", 1, None), ("off", 1, None)],
            &[("a`b", 1, true), ("changed", 1, true), ("off", 1, false)],
        );
        assert_eq!(
            found.restoring(),
            [
                "ALTER DEFINER = `a@b`@`%` EVENT `app`.`a``b` ENABLE",
                "ALTER DEFINER = `a@b`@`%` EVENT `app`.`off` DISABLE"
            ]
        );
    }

    #[test]
    fn only_a_change_is_noted_and_only_once_its_second_has_passed() {
        let same = events(&[("a", 1, Some(true)), ("b", 10, Some(true))], &[("a", 1, true)]);
        assert_eq!(same.noting(false), [""; 0]);
        assert_eq!(
            same.noting(true),
            [format!("REPLACE INTO {TABLE} VALUES ('app', 'b', 10, true)")]
        );
        let changed = events(&[("a", 2, Some(false))], &[("a", 1, true), ("gone", 1, true)]);
        assert_eq!(
            changed.noting(false),
            [
                format!("REPLACE INTO {TABLE} VALUES ('app', 'a', 2, false)"),
                format!("DELETE FROM {TABLE} WHERE (db, name) IN (('app', 'gone'))")
            ]
        );
    }
}
