//! Running a dump as the superuser, which extensions and roles need.

mod adapt;
mod owners;
mod psql;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command as Program, Stdio};

use anyhow::{Context, Result};

use self::adapt::{Adapter, Catalog, Command};
use self::psql::Psql;
use super::sql::{self, HOME};
use crate::load::script::{self, Piece, Role};
use crate::load::tokens::{Dialect, Token, after, edited};
use crate::load::{Adaptations, Dump};

/// The pod holds a statement or a row in memory, beside the server.
const LONGEST: usize = 256 << 20;
const CATALOG: &str = "
    SELECT json_build_object(
        'major', current_setting('server_version_num')::int / 10000,
        'roles', (SELECT json_agg(rolname) FROM pg_roles),
        'databases', (SELECT json_agg(datname) FROM pg_database),
        'tablespaces', (SELECT json_agg(spcname) FROM pg_tablespace))::text";
const WAIT_FOR_ALL: &str =
    "SET synchronous_commit = on; SELECT pg_logical_emit_message(true, 'holdfast', 'load')";

struct Load<'a> {
    run: &'a Path,
    before: Catalog,
    adapter: Adapter,
    notes: &'a mut Adaptations,
    current: String,
    /// The databases that it has been in, with what the superuser had there.
    visited: BTreeMap<String, BTreeSet<String>>,
}

pub async fn run(run: &Path, dump: Dump, database: &str, notes: &mut Adaptations) -> Result<()> {
    // A server that restarts may lose commits that did not wait, and then this session with them.
    let witness = sql::connect(run, 0, HOME).await?;
    witness.batch_execute("SELECT set_config('transaction_timeout', '0', false) FROM pg_settings WHERE name = 'transaction_timeout'").await?;
    anyhow::ensure!(
        !sql::value::<bool>(&witness, "SELECT pg_is_in_recovery()").await?,
        "this instance takes no writes just now: try again"
    );
    let before: Catalog = serde_json::from_str(&sql::value::<String>(&witness, CATALOG).await?)?;
    anyhow::ensure!(
        before.databases.contains(database),
        "there is no database {database}: list it in spec.databases"
    );
    anyhow::ensure!(
        !["template0", "template1"].contains(&database),
        "{database} is the server's own: name another --database"
    );
    let mut psql = Psql::start(run, before.major, database)?;
    let adapter = Adapter::new(before.clone());
    let mut load =
        Load { run, before, adapter, notes, current: String::new(), visited: BTreeMap::new() };

    let read = async {
        load.visit(database).await?;
        let mut pieces = script::read(as_script(dump)?, Dialect::Postgres, LONGEST);
        while let Some(piece) = pieces.recv().await {
            let piece = piece?;
            let place = || format!("line {}", piece.line);
            if load.send(&piece, &mut psql).await.with_context(place)?.is_err() {
                break;
            }
        }
        anyhow::Ok(())
    };
    let read = read.await;
    let ran = psql.finish(read.is_ok()).await.and(read);
    let handed_over = load.hand_over().await.context("cannot give the loaded objects their owner");
    let kept = witness.batch_execute(WAIT_FOR_ALL).await;
    match kept {
        Ok(()) => ran.and(handed_over),
        Err(error) => Err(ran.err().unwrap_or(error.into()))
            .context("the server stopped during the load, and may have lost the last of it"),
    }
}

impl Load<'_> {
    /// The inner error means that psql has stopped, and it knows why.
    async fn send(&mut self, piece: &Piece, psql: &mut Psql) -> Result<std::io::Result<()>> {
        let tokens = if piece.role == Role::Statement { piece.tokens() } else { Vec::new() };
        self.notes.has_begun = true;
        let text = match piece.role {
            Role::Rows { are_last } => {
                return Ok(psql.send_rows(piece.line, &piece.text, are_last).await);
            }
            Role::Statement => match self.adapter.adapt(&tokens, self.notes) {
                Some(edits) => {
                    [self.way_out(&tokens).into(), edited(&piece.text, edits), b";".into()].concat()
                }
                None => return Ok(Ok(())),
            },
            Role::Command => match adapt::command(&piece.text)? {
                Command::LeaveOut => return Ok(Ok(())),
                Command::Run => piece.text.clone(),
                Command::Connect(database) => {
                    self.visit(&database).await?;
                    let name =
                        database.replace('\\', r"\\").replace('\'', r"\'").replace('"', "\"\"");
                    format!("\\connect -reuse-previous=on \"dbname='{name}'\"").into()
                }
            },
        };
        Ok(psql.send(piece.line, &text).await)
    }

    /// What psql must do first, if the statement drops the database that it is in.
    fn way_out(&mut self, tokens: &[Token]) -> String {
        let Some([name, ..]) = after(tokens, "DROP DATABASE IF? EXISTS?") else {
            return String::new();
        };
        self.visited.remove(&name.name());
        if self.current != name.name() {
            return String::new();
        }
        self.current = HOME.into();
        format!(r"\connect {HOME} \\ ")
    }

    async fn visit(&mut self, database: &str) -> Result<()> {
        self.current = database.into();
        if !self.visited.contains_key(database) {
            let is_old = self.before.databases.contains(database)
                && !self.adapter.new_databases.contains(database);
            let objects = match is_old {
                true => {
                    owners::superusers_objects(
                        &sql::connect(self.run, self.before.major, database).await?,
                    )
                    .await?
                }
                false => BTreeSet::new(),
            };
            self.visited.insert(database.into(), objects);
        }
        Ok(())
    }

    async fn hand_over(&mut self) -> Result<()> {
        for (database, before) in
            self.visited.iter().filter(|(name, _)| self.adapter.is_for_owner(name))
        {
            let session = sql::connect(self.run, self.before.major, database).await?;
            let is_new = self.adapter.new_databases.contains(database);
            owners::hand_over(&session, is_new, before, self.notes).await?;
        }
        Ok(())
    }
}

/// Has `pg_restore` make a script of a dump in the custom or the tar format.
fn as_script(mut dump: Dump) -> Result<Dump> {
    let mut head = Vec::new();
    dump.by_ref().take(8).read_to_end(&mut head)?;
    let format = [(&b"PGDMP"[..], "--format=custom"), (b"toc.dat\0", "--format=tar")]
        .into_iter()
        .find(|(start, _)| head.starts_with(start));
    let mut dump = std::io::Cursor::new(head).chain(dump);
    let Some((_, format)) = format else { return Ok(Box::new(dump)) };
    let mut command = Program::new("pg_restore");
    command
        .args([format, "--file=-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child =
        command.spawn().context("cannot start pg_restore: is it on the image's PATH?")?;
    let mut input = child.stdin.take().context("pg_restore has no input")?;
    // If this fails, so does pg_restore.
    std::thread::spawn(move || std::io::copy(&mut dump, &mut input));
    Ok(Box::new(BufReader::with_capacity(256 << 10, Restoring(child))))
}

/// Its output, which ends in an error if it has failed.
struct Restoring(std::process::Child);

impl Read for Restoring {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let length = self.0.stdout.as_mut().map_or(Ok(0), |output| output.read(buffer))?;
        if length == 0 && !self.0.wait()?.success() {
            let mut lines =
                self.0.stderr.take().into_iter().flat_map(|errors| BufReader::new(errors).lines());
            let why = lines.next().transpose()?.unwrap_or("pg_restore failed".into());
            return Err(std::io::Error::other(why));
        }
        Ok(length)
    }
}
