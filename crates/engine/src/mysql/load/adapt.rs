//! What becomes of each statement of a dump that was made on another server.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Result, ensure};
use holdfast_api::database::mysql::ROOT;

use super::super::primary::ACCOUNT_PREFIX;
use super::super::{SUPERUSER, sql};
use crate::load::tokens::{Kind, Token, after, after_each};
use crate::load::{Adaptations, NOT_IN_SPEC};

const SERVERS_OWN: [&str; 4] = ["mysql", "sys", "information_schema", "performance_schema"];
/// Those that keep plain rows, as InnoDB does.
const PLAIN_ENGINES: &str = "MyISAM|Aria|MEMORY|HEAP|ARCHIVE|CSV|TokuDB|RocksDB";
const REMOVED_MODES: &str = "NO_AUTO_CREATE_USER NO_FIELD_OPTIONS NO_KEY_OPTIONS NO_TABLE_OPTIONS \
    DB2 MAXDB MSSQL MYSQL323 MYSQL40 POSTGRESQL";
const ON_ACCOUNTS: [&str; 3] =
    ["CREATE|ALTER|DROP|RENAME USER|ROLE", "GRANT|REVOKE", "SET PASSWORD|DEFAULT"];
const ON_THE_SERVER: [&str; 3] =
    ["CHANGE|RESET MASTER|SLAVE|REPLICA|REPLICATION|BINARY", "START|STOP SLAVE|REPLICA", "FLUSH"];

pub type Edits = Vec<(Range<usize>, String)>;

pub enum Treatment {
    LeaveOut,
    Run(Edits),
    /// It makes something that runs with the rights of an account, whose clause is at `place`.
    Define {
        place: Range<usize>,
        account: Option<[String; 2]>,
    },
}

pub struct Adapter {
    /// The one that the dump has last chosen, which is not in use if it is the server's own.
    pub database: String,
    /// It has named a database to go into.
    pub has_chosen: bool,
    /// The users whose passwords come from Secrets.
    pub managed: BTreeSet<String>,
}

pub fn is_reserved(user: &str) -> bool {
    [SUPERUSER, ACCOUNT_PREFIX, "mysql."].iter().any(|start| user.starts_with(start))
}

pub fn is_servers_own(database: &str) -> bool {
    SERVERS_OWN.iter().any(|own| database.eq_ignore_ascii_case(own))
}

impl Adapter {
    pub fn adapt(&mut self, tokens: &[Token], notes: &mut Adaptations) -> Result<Treatment> {
        let starts = |words: &str| after(tokens, words).is_some();
        let has = |words: &str| tokens.iter().any(|token| token.is(words));
        if let Some([name]) = after(tokens, "USE") {
            (self.database, self.has_chosen) = (name.name(), true);
        }
        let subject = after(tokens, "CREATE|ALTER|DROP DATABASE|SCHEMA IF? NOT? EXISTS?");
        let database = subject.and_then(<[_]>::first).map_or(self.database.clone(), Token::name);

        if starts("SET") && has("SQL_LOG_BIN|GTID_PURGED|GTID_NEXT") {
            return leave_out(
                notes,
                "Left out the dump's GTIDs, and kept the binary log on",
                Vec::new(),
            );
        }
        if starts("SET") && has("GLOBAL|PERSIST|PERSIST_ONLY")
            || ON_THE_SERVER.into_iter().any(starts)
        {
            return leave_out(
                notes,
                "Left out what would change the server's settings or replication",
                Vec::new(),
            );
        }
        if ON_ACCOUNTS.into_iter().any(starts) {
            let kept = self.kept_accounts(tokens);
            let grantees = after_each(tokens, "TO").filter_map(<[_]>::first).map(Token::name);
            let listed = Vec::from_iter(grantees.filter(|name| self.managed.contains(name)));
            if kept.is_empty() && starts("GRANT") && !listed.is_empty() {
                notes.note(NOT_IN_SPEC, listed);
                return Ok(Treatment::Run(Vec::new()));
            }
            return match kept.is_empty() {
                true => Ok(Treatment::Run(Vec::new())),
                false => leave_out(notes, "Left Holdfast's accounts as they are", kept),
            };
        }
        if starts("SET") {
            return Ok(Treatment::Run(known_modes(tokens)));
        }
        if is_servers_own(&database) {
            const CHANGE: &str = "Left out the server's own databases, and with them the accounts, which belong in spec.users";
            return leave_out(notes, CHANGE, vec![database]);
        }
        // A dump of one database names it only here, around a trigger from before a change of collation.
        if let Some([name, ..]) =
            subject.filter(|_| !self.has_chosen && starts("ALTER _ _ CHARACTER SET"))
        {
            return Ok(Treatment::Run(vec![(name.place.clone(), String::new())]));
        }
        // InnoDB ignores it, and each would wait for the replicas.
        if starts("ALTER TABLE _ DISABLE|ENABLE KEYS") && tokens.len() == 5 {
            return Ok(Treatment::LeaveOut);
        }
        if let Some(definition) = definer(tokens) {
            return Ok(definition);
        }
        refuse_servers_tables(tokens)?;
        let Some([table, ..]) = after(tokens, "CREATE|ALTER TABLE IF? NOT? EXISTS?") else {
            return Ok(Treatment::Run(Vec::new()));
        };
        let edits = to_innodb(tokens);
        if !edits.is_empty() {
            notes.note("Made InnoDB tables of", [format!("{database}.{}", table.name())]);
        }
        Ok(Treatment::Run(edits))
    }

    /// Those of a statement's accounts that it must not change.
    fn kept_accounts(&self, tokens: &[Token]) -> Vec<String> {
        let is_grant = tokens[0].is("GRANT|REVOKE");
        let is_user = |at: &usize| {
            !tokens[at - 1].is(".|@|BY|AS|WITH|=|ON")
                && !tokens.get(at + 1).is_some_and(|next| next.is("."))
        };
        let names = (1..tokens.len()).filter(is_user).map(|at| tokens[at].name());
        names
            .filter(|name| {
                is_reserved(name) || name == ROOT || !is_grant && self.managed.contains(name)
            })
            .collect()
    }
}

fn leave_out(
    notes: &mut Adaptations,
    change: &'static str,
    names: Vec<String>,
) -> Result<Treatment> {
    notes.note(change, names);
    Ok(Treatment::LeaveOut)
}

/// MySQL 5.7 and MariaDB note modes with each routine that later servers refuse.
fn known_modes(tokens: &[Token]) -> Edits {
    let modes = after_each(tokens, "sql_mode =").filter_map(<[_]>::first);
    let without = |modes: &Token| {
        let all = modes.name();
        let known = Vec::from_iter(
            all.split(',').filter(|mode| !REMOVED_MODES.split(' ').any(|old| old == *mode)),
        );
        (modes.place.clone(), sql::literal(&known.join(",")))
    };
    modes.filter(|modes| modes.kind == Kind::Text).map(without).collect()
}

fn definer(tokens: &[Token]) -> Option<Treatment> {
    let rest = after(tokens, "CREATE OR? REPLACE?")?;
    let rest = after(rest, "ALGORITHM = _").unwrap_or(rest);
    let start = rest.first()?.place.start;
    let (account, body) = match after(rest, "DEFINER =") {
        Some([user, at, host, body @ ..]) if at.is("@") => (Some([user.name(), host.name()]), body),
        Some([user, body @ ..]) if user.is("CURRENT_USER") => (None, after(body, "(? )?")?),
        Some([user, body @ ..]) => (Some([user.name(), "%".into()]), body),
        _ => (None, rest),
    };
    let kind = after(body, "SQL SECURITY _").unwrap_or(body).first()?;
    let end = rest[..rest.len() - body.len()].last().map_or(start, |last| last.place.end);
    kind.is("VIEW|TRIGGER|PROCEDURE|FUNCTION|EVENT")
        .then_some(Treatment::Define { place: start..end, account })
}

fn refuse_servers_tables(tokens: &[Token]) -> Result<()> {
    let targets = match tokens.first() {
        Some(verb) if verb.is("UPDATE|DELETE|TRUNCATE|DROP|ALTER|RENAME") => tokens,
        Some(verb) if verb.is("INSERT|REPLACE|CREATE") => &tokens[..tokens.len().min(7)],
        _ => &[],
    };
    ensure!(
        !targets
            .windows(2)
            .any(|pair| pair[1].is(".") && pair[0].name().eq_ignore_ascii_case("mysql")),
        "a load may not change the server's own tables in the database mysql: remove the statement"
    );
    Ok(())
}

fn to_innodb(tokens: &[Token]) -> Edits {
    let engines = after_each(tokens, "ENGINE =").filter_map(<[_]>::first);
    let engines = engines.filter(|engine| engine.is(PLAIN_ENGINES));
    let mut edits = Vec::from_iter(engines.map(|engine| (engine.place.clone(), "InnoDB".into())));
    let is_foreign = |option: &&[Token]| {
        let options = ["ROW_FORMAT = FIXED|PAGE", "PAGE_CHECKSUM|TRANSACTIONAL = 0|1"];
        options.into_iter().any(|words| after(option, words).is_some())
    };
    // Those of the table come after its columns.
    let tail = tokens.rsplit(|token| token.is("ENGINE")).next().unwrap_or_default();
    let options = tail.windows(3).filter(is_foreign);
    edits.extend(options.map(|option| (option[0].place.start..option[2].place.end, String::new())));
    edits
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::script::tests::pieces;
    use crate::load::tokens::{Dialect, edited};

    fn adapted(dump: &str) -> Result<(Vec<String>, Vec<String>)> {
        let mut adapter =
            Adapter { database: "app".into(), has_chosen: false, managed: ["app".into()].into() };
        let (mut notes, mut run) = (Adaptations::default(), Vec::new());
        for piece in pieces(Dialect::MySql, dump)? {
            let edits = match adapter.adapt(&piece.tokens(), &mut notes)? {
                Treatment::LeaveOut => continue,
                Treatment::Run(edits) => edits,
                Treatment::Define { place, account } => {
                    vec![(place, format!("<{}>", account.unwrap_or_default().join(" ")))]
                }
            };
            run.push(String::from_utf8_lossy(&edited(&piece.text, edits)).into_owned());
        }
        Ok((run, notes.sentences()))
    }

    #[test]
    fn the_log_stays_on_and_the_servers_own_databases_are_passed_over() {
        let dump = "SET @@SESSION.SQL_LOG_BIN= 0; SET @@GLOBAL.GTID_PURGED=/*!80000 '+'*/ 'a:1'; \
            CHANGE MASTER TO MASTER_LOG_POS=4; CREATE DATABASE /*!32312 IF NOT EXISTS*/ `mysql`; USE `mysql`; \
            DROP TABLE `user`; SET a = 1; CREATE DATABASE shop; USE shop; INSERT INTO t VALUES ('SET GLOBAL');";
        let (run, notes) = adapted(dump).unwrap();
        assert_eq!(
            run,
            [
                "SET a = 1",
                "CREATE DATABASE shop",
                "USE shop",
                "INSERT INTO t VALUES ('SET GLOBAL')"
            ]
        );
        assert!(
            notes[0].contains("GTIDs") && notes[1].ends_with("spec.users: mysql."),
            "{notes:?}"
        );
        for statement in ["DELETE FROM mysql.user;", "INSERT IGNORE INTO `mysql`.db VALUES (1);"] {
            assert!(adapted(statement).unwrap_err().to_string().contains("own tables"));
        }
    }

    #[test]
    fn a_definer_is_found_in_each_of_its_forms_and_in_no_text() {
        let dump = "/*!50003 CREATE*/ /*!50017 DEFINER=`root`@`localhost`*/ /*!50003 TRIGGER t */;\
            CREATE ALGORITHM=MERGE DEFINER='a b'@'%' SQL SECURITY DEFINER VIEW v;\
            CREATE DEFINER=CURRENT_USER() EVENT e; CREATE OR REPLACE VIEW w AS SELECT 'DEFINER=x@y';\
            CREATE TABLE definer (n int); SET sql_mode = 'NO_AUTO_CREATE_USER,ANSI_QUOTES';";
        let expected = [
            "/*!50003 CREATE*/ /*!50017 <root localhost>*/ /*!50003 TRIGGER t */",
            "CREATE ALGORITHM=MERGE <a b %> SQL SECURITY DEFINER VIEW v",
            "CREATE < > EVENT e",
            "CREATE OR REPLACE < >VIEW w AS SELECT 'DEFINER=x@y'",
            "CREATE TABLE definer (n int)",
            "SET sql_mode = 'ANSI_QUOTES'",
        ];
        assert_eq!(adapted(dump).unwrap().0, expected);
    }

    #[test]
    fn only_an_engine_that_keeps_plain_rows_becomes_innodb() {
        let dump = "CREATE TABLE `t` (a text COMMENT 'ENGINE=MyISAM') ENGINE=MyISAM ROW_FORMAT=FIXED;\
            CREATE TABLE u (n int) ENGINE=FEDERATED;";
        let (run, notes) = adapted(dump).unwrap();
        assert_eq!(run[0], "CREATE TABLE `t` (a text COMMENT 'ENGINE=MyISAM') ENGINE=InnoDB ");
        assert_eq!(run[1], "CREATE TABLE u (n int) ENGINE=FEDERATED");
        assert_eq!(notes, ["Made InnoDB tables of: app.t."]);
    }

    #[test]
    fn holdfasts_accounts_stay_as_they_are_and_others_are_made() {
        let dump = "DROP USER web, holdfast@localhost; ALTER USER 'app'@'%' IDENTIFIED BY 'x';\
            REVOKE ALL ON *.* FROM `hf.1.2`; CREATE USER web IDENTIFIED BY 'root'; GRANT ALL ON holdfast.* TO app;";
        let (run, notes) = adapted(dump).unwrap();
        assert_eq!(run, ["CREATE USER web IDENTIFIED BY 'root'", "GRANT ALL ON holdfast.* TO app"]);
        assert_eq!(notes[0], "Left Holdfast's accounts as they are: app, hf.1.2, holdfast.");
        assert_eq!(notes[1], format!("{NOT_IN_SPEC}: app."));
    }

    #[test]
    fn a_dump_of_one_database_alters_the_one_that_it_goes_into() {
        let alter = "ALTER DATABASE `old` CHARACTER SET latin1";
        let (run, _) = adapted(&format!("{alter}; USE old; {alter};")).unwrap();
        assert_eq!(run, ["ALTER DATABASE  CHARACTER SET latin1", "USE old", alter]);
    }

    #[test]
    fn fuzzed_statements_are_adapted_or_refused() {
        let sample = "USE a; CREATE DEFINER=a@b VIEW v; CREATE TABLE t ENGINE=CSV ROW_FORMAT=PAGE; GRANT a TO b; SET sql_mode='';";
        holdfast_fuzz::text(&[sample], |dump| {
            assert!(adapted(dump).ok()?.0.len() <= dump.len());
            Some(())
        });
    }
}
