//! What becomes of each statement of a dump that was made on another server.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::super::SUPERUSER;
use super::super::sql::HOME;
use crate::load::tokens::{Token, after, after_each};
use crate::load::{Adaptations, NOT_IN_SPEC};

const NEW_OWNER: &str = "Gave each database's owner what belonged to";
const NO_ROLE: &str = "PUBLIC|CURRENT_USER|CURRENT_ROLE|SESSION_USER";

pub type Edits = Vec<(Range<usize>, String)>;

/// What the server has.
#[derive(Clone, Default, serde::Deserialize)]
pub struct Catalog {
    pub major: u32,
    pub roles: BTreeSet<String>,
    pub databases: BTreeSet<String>,
    pub tablespaces: BTreeSet<String>,
}

pub struct Adapter {
    /// Without the databases that the dump has dropped.
    before: Catalog,
    new_roles: BTreeSet<String>,
    pub new_databases: BTreeSet<String>,
    /// The dump has its server's roles, the superuser among them.
    has_all_roles: bool,
    /// The databases that the dump gives to a role other than the superuser.
    owned: BTreeSet<String>,
}

fn is_reserved(role: &str) -> bool {
    role == SUPERUSER || role.starts_with("holdfast")
}

/// The names in a list that `tokens` start with.
fn listed(tokens: &[Token]) -> Vec<String> {
    let commas = tokens.iter().skip(1).step_by(2).take_while(|token| token.is(",")).count();
    let names = tokens.iter().step_by(2).take(commas + 1);
    names.filter(|name| !name.is(NO_ROLE)).map(Token::name).collect()
}

impl Adapter {
    pub fn new(before: Catalog) -> Self {
        let [new_roles, new_databases, owned] = Default::default();
        Adapter { before, new_roles, new_databases, has_all_roles: false, owned }
    }

    /// Whether what the superuser makes in a database is meant for its owner. Only a dump that says
    /// of everything whose it is can mean the superuser itself.
    pub fn is_for_owner(&self, database: &str) -> bool {
        !(self.has_all_roles && self.owned.contains(database))
    }

    /// `None` leaves it out.
    pub fn adapt(&mut self, tokens: &[Token], notes: &mut Adaptations) -> Option<Edits> {
        if let Some([role]) = after(tokens, "SET SESSION AUTHORIZATION")
            && !role.is("DEFAULT")
            && !self.knows(&role.name())
        {
            notes.note(NEW_OWNER, [role.name()]);
            return Some(vec![(role.place.clone(), "DEFAULT".into())]);
        }
        // As it comes, the schema belongs to whoever owns the database.
        if let Some([schema, .., owner]) = after(tokens, "ALTER SCHEMA")
            && after(tokens, "_ _ _ OWNER TO").is_some()
            && schema.name() == "public"
            && owner.name() == SUPERUSER
        {
            return None;
        }
        let is_run = self.passes_on_roles(tokens, notes)
            && self.passes_on_databases(tokens, notes)
            && self.has_its_roles(tokens, notes)
            && (self.before.major >= 17 || after(tokens, "SET transaction_timeout").is_none());
        let mut edits = is_run.then(|| self.without_tablespaces(tokens, notes))??;
        if let Some([name]) = after(tokens, "CREATE SCHEMA")
            && name.name() == "public"
        {
            edits.push((name.place.clone(), "IF NOT EXISTS public".into()));
        }
        if tokens.first().is_some_and(|verb| verb.is("GRANT"))
            && !tokens.iter().any(|token| token.is("ON"))
        {
            // The grantor was the source's first superuser, and here lacks the right to it.
            let clauses = tokens.windows(3).filter(|clause| after(clause, "GRANTED BY").is_some());
            edits.extend(
                clauses.map(|clause| (clause[0].place.start..clause[2].place.end, String::new())),
            );
            self.note_if_listed(after_each(tokens, "TO").flat_map(listed), notes);
        }
        if let Some([role, ..]) = after(tokens, "ALTER DEFAULT PRIVILEGES FOR ROLE")
            && role.name() == SUPERUSER
        {
            notes.note("The default privileges of postgres do not apply to what a database's owner creates: set them again", []);
        }
        Some(edits)
    }

    fn note_if_listed(&self, roles: impl Iterator<Item = String>, notes: &mut Adaptations) {
        for role in roles.filter(|role| self.before.roles.contains(role)) {
            notes.note(NOT_IN_SPEC, [role]);
        }
    }

    fn passes_on_roles(&mut self, tokens: &[Token], notes: &mut Adaptations) -> bool {
        let subject = after(tokens, "CREATE|ALTER|DROP ROLE|USER|GROUP IF? EXISTS?")
            .filter(|rest| after(rest, "MAPPING FOR|IF").is_none())
            .or(after(tokens, "DROP|REASSIGN OWNED BY"));
        let Some(rest) = subject else { return true };
        let (names, is_setting) =
            (listed(rest), after(rest, "_ SET|RESET|IN").is_some() && tokens[0].is("ALTER"));
        self.has_all_roles |= tokens[0].is("CREATE") && names.iter().any(|name| name == SUPERUSER);
        let is_kept =
            |name: &&String| is_reserved(name) || self.before.roles.contains(*name) && !is_setting;
        let kept = Vec::from_iter(names.iter().filter(is_kept).cloned());
        if !kept.is_empty() {
            notes.note("Left these roles as they are, with their passwords", kept);
            return false;
        }
        if is_setting {
            self.note_if_listed(names.iter().cloned(), notes);
        }
        if after_each(rest, "PASSWORD")
            .filter_map(<[_]>::first)
            .any(|hash| hash.name().starts_with("md5"))
        {
            notes.note(
                "These roles have MD5 passwords, and cannot sign in until you set them again",
                names.clone(),
            );
        }
        if tokens[0].is("CREATE") {
            self.new_roles.extend(names);
        }
        true
    }

    fn passes_on_databases(&mut self, tokens: &[Token], notes: &mut Adaptations) -> bool {
        let Some([name, rest @ ..]) = after(tokens, "CREATE|ALTER|DROP DATABASE IF? EXISTS?")
        else {
            return true;
        };
        let (name, new_owner) = (name.name(), after(rest, "OWNER TO").map(listed));
        let is_servers = [HOME, "template0", "template1"].contains(&&*name);
        if tokens[0].is("DROP") && !is_servers {
            self.before.databases.remove(&name);
            return true;
        }
        if new_owner.iter().flatten().any(|owner| owner != SUPERUSER && self.knows(owner)) {
            self.owned.insert(name.clone());
        }
        if !self.before.databases.contains(&name) {
            self.new_databases.extend(tokens[0].is("CREATE").then_some(name));
            return true;
        }
        let is_run = tokens[0].is("ALTER") && new_owner.is_none();
        if !is_run && !is_servers {
            notes.note(
                "Loaded into these databases as they were, with their owners and locales",
                [name],
            );
        }
        is_run
    }

    fn knows(&self, role: &str) -> bool {
        self.before.roles.contains(role) || self.new_roles.contains(role)
    }

    fn has_its_roles(&self, tokens: &[Token], notes: &mut Adaptations) -> bool {
        let starts = |words| after(tokens, words).is_some();
        let (change, places): (_, &[&str]) = if starts("GRANT|REVOKE") || starts("ALTER DEFAULT") {
            const CHANGE: &str =
                "Left out the grants of roles that do not exist here, which belong in spec.users";
            (CHANGE, &["TO|FROM", "FOR ROLE|USER"])
        } else if starts("ALTER") && !tokens.iter().any(|token| token.is("RENAME")) {
            (NEW_OWNER, &["OWNER TO"])
        } else {
            return true;
        };
        let mut roles = Vec::from_iter(
            places.iter().flat_map(|words| after_each(tokens, words)).flat_map(listed),
        );
        if starts("GRANT|REVOKE") && !tokens.iter().any(|token| token.is("ON")) {
            roles.extend(listed(&tokens[1..]).into_iter().filter(|role| is_reserved(role)));
        }
        // What Holdfast's other roles hold is for the spec to say.
        roles.retain(|role| role != SUPERUSER && (is_reserved(role) || !self.knows(role)));
        if roles.is_empty() {
            return true;
        }
        notes.note(change, roles);
        false
    }

    fn without_tablespaces(&self, tokens: &[Token], notes: &mut Adaptations) -> Option<Edits> {
        let mut is_missing = |name: &Token| {
            let is_missing =
                !name.name().is_empty() && !self.before.tablespaces.contains(&name.name());
            if is_missing {
                notes.note("Used the default tablespace in place of", [name.name()]);
            }
            is_missing
        };
        let subject = after(tokens, "CREATE|ALTER|DROP TABLESPACE IF? EXISTS?").or(after_each(
            tokens,
            "ON TABLESPACE",
        )
        .next()
        .filter(|_| tokens[0].is("GRANT|REVOKE|COMMENT")));
        if let Some([name, ..]) = subject {
            return (!is_missing(name) && !tokens[0].is("CREATE|DROP")).then(Vec::new);
        }
        let option = after(tokens, "CREATE DATABASE")
            .and_then(|rest| after_each(rest, "TABLESPACE =?").next());
        let choices =
            [(after(tokens, "SET default_tablespace =|TO"), "''"), (option, "pg_default")];
        let names =
            choices.into_iter().filter_map(|(rest, default)| Some((rest?.first()?, default)));
        Some(
            names
                .filter(|(name, _)| is_missing(name))
                .map(|(name, default)| (name.place.clone(), default.into()))
                .collect(),
        )
    }
}

pub enum Command {
    Connect(String),
    Run,
    LeaveOut,
}

/// Reads a line for psql. Those that reach files, programs or other servers are refused.
pub fn command(line: &[u8]) -> Result<Command> {
    let line = str::from_utf8(line).context("a command for psql is not UTF-8")?.trim_end();
    let (verb, argument) = line.split_once([' ', '\t']).unwrap_or((line, ""));
    let argument = argument.trim().trim_end_matches(';');
    match verb {
        // No command that they guard against gets through, and an older psql lacks them.
        "\\restrict" | "\\unrestrict" | "\\echo" => return Ok(Command::LeaveOut),
        "\\set" if argument.starts_with("ON_ERROR_STOP") => return Ok(Command::LeaveOut),
        "\\encoding" if argument.chars().all(|one| one.is_ascii_alphanumeric() || one == '_') => {
            return Ok(Command::Run);
        }
        "\\connect" | "\\c" => {}
        _ => bail!("a load runs no psql command such as {verb:.40}: remove it"),
    }
    const ELSEWHERE: &str = "\\connect may name only a database";
    let argument = argument.trim_start_matches("-reuse-previous=on ");
    let target = match argument.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(quoted) => quoted.replace("\"\"", "\""),
        None if argument.is_empty() || argument.contains(' ') => bail!(ELSEWHERE),
        None => argument.into(),
    };
    if !target.starts_with("dbname=") {
        return Ok(Command::Connect(target));
    }
    let config: tokio_postgres::Config = target.parse().context(ELSEWHERE)?;
    ensure!(config.get_hosts().is_empty() && config.get_user().is_none(), ELSEWHERE);
    Ok(Command::Connect(config.get_dbname().context(ELSEWHERE)?.into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::script::tests::pieces;
    use crate::load::tokens::{Dialect, edited};

    fn adapted(dump: &str) -> Option<(Vec<String>, Vec<String>, Adapter)> {
        let set = |names: &str| names.split(' ').map(String::from).collect();
        let mut adapter = Adapter::new(Catalog {
            major: 16,
            roles: set("postgres holdfast app"),
            databases: set("postgres template1 app"),
            tablespaces: set("pg_default"),
        });
        let (mut notes, mut run) = (Adaptations::default(), Vec::new());
        for piece in pieces(Dialect::Postgres, dump).ok()? {
            let new =
                adapter.adapt(&piece.tokens(), &mut notes).map(|edits| edited(&piece.text, edits));
            run.extend(new.map(|text| String::from_utf8_lossy(&text).into_owned()));
        }
        Some((run, notes.sentences(), adapter))
    }

    #[test]
    fn the_roles_that_are_here_stay_as_they_are_and_the_others_come_along() {
        let dump = "DROP ROLE IF EXISTS x, holdfast; CREATE ROLE postgres; ALTER ROLE \"postgres\" WITH NOLOGIN; \
            ALTER ROLE Postgres SET a = 1; CREATE ROLE app; ALTER ROLE app WITH PASSWORD 'x'; ALTER ROLE app SET a = 1; \
            CREATE ROLE web; GRANT app TO web GRANTED BY postgres; REVOKE app FROM holdfast; GRANT holdfast_members TO web; \
            DROP DATABASE postgres; CREATE DATABASE app; ALTER DATABASE app OWNER TO postgres; \
            CREATE DATABASE shop; ALTER DATABASE shop OWNER TO web;";
        let (run, _, adapter) = adapted(dump).unwrap();
        let expected = [
            "ALTER ROLE app SET a = 1",
            "CREATE ROLE web",
            "GRANT app TO web ",
            "CREATE DATABASE shop",
            "ALTER DATABASE shop OWNER TO web",
        ];
        assert_eq!(run, expected);
        assert_eq!(["app", "shop"].map(|name| adapter.is_for_owner(name)), [true, false]);
    }

    #[test]
    fn what_names_a_missing_role_or_tablespace_is_left_out_and_told() {
        let dump = "SET transaction_timeout = 0; CREATE SCHEMA public; ALTER SCHEMA public OWNER TO postgres; SET SESSION AUTHORIZATION 'Old'; \
            ALTER TABLE t OWNER TO \"Old\"; ALTER TABLE u OWNER TO app; \
            ALTER TABLE t RENAME COLUMN owner TO boss; \
            GRANT SELECT ON t TO bi; GRANT SELECT ON t TO PUBLIC; ALTER DEFAULT PRIVILEGES FOR ROLE old GRANT ALL ON TABLES TO app; \
            CREATE TABLESPACE fast LOCATION '/x'; SET default_tablespace = fast; SET default_tablespace = ''; \
            CREATE DATABASE d TABLESPACE = fast; CREATE POLICY p ON t TO bi;";
        let (run, notes, _) = adapted(dump).unwrap();
        let expected = [
            "CREATE SCHEMA IF NOT EXISTS public",
            "SET SESSION AUTHORIZATION DEFAULT",
            "ALTER TABLE u OWNER TO app",
            "ALTER TABLE t RENAME COLUMN owner TO boss",
            "GRANT SELECT ON t TO PUBLIC",
            "SET default_tablespace = ''",
            "SET default_tablespace = ''",
            "CREATE DATABASE d TABLESPACE = pg_default",
            "CREATE POLICY p ON t TO bi",
        ];
        assert_eq!(run, expected);
        let names = Vec::from_iter(notes.iter().filter_map(|note| note.split(": ").nth(1)));
        assert_eq!(names, ["Old.", "bi, old.", "fast."]);
    }

    #[test]
    fn psql_may_only_change_its_database() {
        let target = |line: &str| match command(line.as_bytes()) {
            Ok(Command::Connect(database)) => Some(database),
            _ => None,
        };
        let odd = r#"\connect -reuse-previous=on "dbname='a \'b""'""#;
        assert_eq!(
            [r"\connect shop", r#"\c "My""#, odd].map(|line| target(line).unwrap()),
            ["shop", "My", "a 'b\""]
        );
        for line in
            [r"\! ls", r"\i x", r"\connect a b host", r#"\c "dbname=a host=b""#, r"\encoding `ls`"]
        {
            assert!(command(line.as_bytes()).is_err(), "{line}");
        }
    }

    #[test]
    fn fuzzed_statements_are_adapted_or_refused() {
        let sample = "CREATE ROLE a; GRANT a TO b, c; ALTER DATABASE d OWNER TO a; CREATE DATABASE d TABLESPACE = x; GRANT ALL ON TABLESPACE x TO a;";
        holdfast_fuzz::text(&[sample], |dump| {
            assert!(adapted(dump)?.0.len() <= dump.len());
            Some(())
        });
    }
}
