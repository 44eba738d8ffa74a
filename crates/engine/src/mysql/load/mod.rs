//! Running a dump's statements as an account that can neither turn the binary log off nor touch Holdfast's own.

mod adapt;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::adapt::{Adapter, Treatment};
use super::accounts::{self, ROOT_ROLE};
use super::sql::{Session, Sessions, identifier, literal};
use crate::load::script::{self, Piece};
use crate::load::tokens::{Dialect, after, edited};
use crate::load::{Adaptations, Dump};

/// Like the agent's, it signs in only over the socket. It has the rights of `root`.
const LOADER: &str = "holdfast_load";
/// A locked account, for the views and routines of databases that have no owner.
const STAND_IN: &str = "definer@localhost";
/// Each commit waits for a sync and for the replicas, so `INSERT`s share one.
const BATCH_BYTES: usize = 4 << 20;

struct Load<'a> {
    superuser: Sessions,
    session: Session,
    adapter: Adapter,
    notes: &'a mut Adaptations,
    /// By their databases, once they are known.
    owners: BTreeMap<String, String>,
    /// Each new definer, with the names that may be other databases that its objects use.
    reaches: BTreeSet<(String, String)>,
    /// The line at which the open batch began, and its size.
    batch: Option<(usize, usize)>,
}

pub async fn run(socket: &Path, dump: Dump, database: &str, notes: &mut Adaptations) -> Result<()> {
    let superuser = Sessions::new(socket);
    ensure!(
        superuser.value("@@read_only OR @@offline_mode").await? == "0",
        "this instance takes no writes just now: try again"
    );
    ensure!(
        has_database(&superuser, database).await?,
        "there is no database {database}: list it in spec.databases"
    );
    let limit = superuser.value("@@global.max_allowed_packet").await?.parse()?;
    let managed =
        "SELECT user FROM mysql.user WHERE user_attributes->>'$.metadata.holdfast' IS NOT NULL";
    let managed = BTreeSet::from_iter(superuser.rows(managed).await?.iter().map(|row| row.text(0)));
    let loader = format!("{LOADER}@localhost");
    let statements = [
        format!(
            "CREATE USER IF NOT EXISTS {loader} IDENTIFIED WITH caching_sha2_password AS '' PASSWORD EXPIRE NEVER"
        ),
        format!("GRANT {ROOT_ROLE} TO {loader}"),
        format!("SET DEFAULT ROLE {ROOT_ROLE} TO {loader}"),
    ];
    superuser.run_each(&statements).await?;
    let mut session = superuser.open_as(LOADER, limit).await?;
    ensure!(
        !adapt::is_servers_own(database),
        "{database} is the server's own: name another --database"
    );
    session
        .run(&format!("SET sql_mode = DEFAULT, time_zone = DEFAULT; USE {}", identifier(database)))
        .await?;

    let adapter = Adapter { database: database.into(), has_chosen: false, managed };
    let mut load = Load {
        superuser,
        session,
        adapter,
        notes,
        owners: BTreeMap::new(),
        reaches: BTreeSet::new(),
        batch: None,
    };
    let mut pieces = script::read(dump, Dialect::MySql, limit);
    let outcome = async {
        while let Some(piece) = pieces.recv().await {
            let piece = piece?;
            load.run(&piece).await.with_context(|| format!("line {}", piece.line))?;
        }
        anyhow::Ok(())
    };
    let outcome = outcome.await;
    // A statement that fails is rolled back alone, unless the session has ended or met a deadlock.
    let (first, is_whole) = (
        load.batch.filter(|(_, bytes)| *bytes > 0).map(|(line, _)| line),
        load.session.ping().await && load.session.is_in_transaction(),
    );
    let committed = load.commit().await;
    match (outcome, first) {
        (Err(error), Some(first)) if !is_whole || committed.is_err() => {
            Err(error.context(format!("the rows from line {first} on are not loaded")))
        }
        (outcome, _) => outcome.and(committed),
    }?;
    ensure!(
        !load.session.is_in_transaction(),
        "the dump ends without a COMMIT, so its last transaction is not loaded"
    );
    load.note_reaches().await
}

async fn has_database(superuser: &Sessions, name: &str) -> Result<bool> {
    let query =
        format!("SELECT 1 FROM information_schema.schemata WHERE schema_name = {}", literal(name));
    Ok(!superuser.rows(&query).await?.is_empty())
}

impl Load<'_> {
    async fn run(&mut self, piece: &Piece) -> Result<()> {
        let tokens = piece.tokens();
        self.notes.has_begun = true;
        let edits = match self.adapter.adapt(&tokens, self.notes)? {
            Treatment::LeaveOut => return Ok(()),
            Treatment::Run(edits) => edits,
            Treatment::Define { place, account } => {
                self.commit().await?;
                let (definer, is_new) = self.definer(account).await?;
                let qualifiers = tokens
                    .windows(2)
                    .filter(|pair| is_new && pair[1].is("."))
                    .map(|pair| pair[0].name());
                let others = qualifiers.filter(|name| *name != self.adapter.database);
                self.reaches.extend(others.map(|name| (definer.replace('`', ""), name)));
                vec![(place, format!(" DEFINER={definer} "))]
            }
        };
        if after(&tokens, "INSERT|REPLACE").is_some() {
            return self.insert(piece).await;
        }
        self.commit().await?;
        if let Some([name, _, ..]) = after(&tokens, "CREATE DATABASE IF NOT EXISTS")
            && has_database(&self.superuser, &name.name()).await?
        {
            self.notes.note(
                "Loaded into these databases as they were, with their character sets",
                [name.name()],
            );
        }
        self.session.run(&edited(&piece.text, edits)).await?;
        if after(&tokens, "USE").is_some() {
            self.owner().await?;
        }
        Ok(())
    }

    async fn note_reaches(&mut self) -> Result<()> {
        for (definer, name) in std::mem::take(&mut self.reaches) {
            if has_database(&self.superuser, &name).await? {
                const CHANGE: &str = "Views, triggers or routines use another database, and fail unless their new definers have rights there";
                self.notes.note(CHANGE, [format!("{definer} on {name}")]);
            }
        }
        Ok(())
    }

    async fn insert(&mut self, piece: &Piece) -> Result<()> {
        // Unlike BEGIN, this keeps the dump's locks on tables.
        if self.batch.is_none() && self.session.commits_each_statement() {
            self.session.run("SET autocommit = 0").await?;
            self.batch = Some((piece.line, 0));
        }
        self.session.run(&piece.text).await?;
        if let Some((_, bytes)) = &mut self.batch {
            *bytes += piece.text.len();
            if *bytes >= BATCH_BYTES {
                self.commit().await?;
            }
        }
        Ok(())
    }

    async fn commit(&mut self) -> Result<()> {
        if self.batch.is_some() {
            self.session.run("SET autocommit = 1").await?;
            self.batch = None;
        }
        Ok(())
    }

    /// The account itself if it exists here and is no superuser, or else the user of that name, or else the database's owner.
    /// Also returns whether that is another.
    async fn definer(&mut self, account: Option<[String; 2]>) -> Result<(String, bool)> {
        let Some([user, host]) = account else { return Ok((self.owner().await?, true)) };
        let query = format!(
            "SELECT host FROM mysql.user WHERE user = {} AND host IN ({1}, '%') \
             AND (user, host) NOT IN (SELECT user, host FROM mysql.global_grants WHERE priv = 'SYSTEM_USER') ORDER BY host <> {1}",
            literal(&user),
            literal(&host)
        );
        let found = self.superuser.rows(&query).await?.first().map(|row| row.text(0));
        let new = match found.as_ref().filter(|_| !adapt::is_reserved(&user)) {
            Some(found) => format!("{}@{}", identifier(&user), identifier(found)),
            None => self.owner().await?,
        };
        let is_new = found.as_ref() != Some(&host) || adapt::is_reserved(&user);
        if is_new {
            let change = format!("{user}@{host} to {}", new.replace('`', ""));
            self.notes.note("Changed the definers", [change]);
        }
        Ok((new, is_new))
    }

    async fn owner(&mut self) -> Result<String> {
        let database = &self.adapter.database;
        if let Some(owner) = self.owners.get(database) {
            return Ok(owner.clone());
        }
        let query = format!(
            "SELECT user FROM mysql.db WHERE {} LIKE db AND host = '%' \
             AND 'N' NOT IN (select_priv, insert_priv, create_priv, drop_priv, trigger_priv, execute_priv, event_priv) \
             ORDER BY user <> 'app', user",
            literal(database)
        );
        let owner = match self.superuser.rows(&query).await?.first() {
            Some(row) => format!("{}@`%`", identifier(&row.text(0))),
            None => {
                const CHANGE: &str =
                    "These databases have no owner until you list them in spec.databases";
                self.notes.note(CHANGE, [database.clone()]);
                let statements = [
                    format!(
                        "CREATE USER IF NOT EXISTS {STAND_IN} IDENTIFIED WITH caching_sha2_password AS '' ACCOUNT LOCK"
                    ),
                    format!("GRANT ALL ON {} TO {STAND_IN}", accounts::object(database, None)),
                ];
                self.superuser.run_each(&statements).await?;
                STAND_IN.into()
            }
        };
        self.owners.insert(database.clone(), owner.clone());
        Ok(owner)
    }
}
