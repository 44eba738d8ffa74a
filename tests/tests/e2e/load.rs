//! Loading dumps that the engines' own tools have written with their default options.

use std::path::PathBuf;

use anyhow::Result;
use holdfast_api::database::Kind;
use holdfast_tests::{Database, Sandbox, assert_fails, blocking};
use serde_json::json;
use tempfile::TempDir;
use xtask::cmd;
use xtask::shell::Run;

on_each_engine! {
    core: [],
    core_for_postgres: [a_dump_reaches_the_replicas_and_belongs_to_the_application],
}

const POSTGRES: &str = "CREATE ROLE old; CREATE ROLE reader; CREATE SCHEMA s AUTHORIZATION old; \
    CREATE TABLE t (n serial PRIMARY KEY, note text); INSERT INTO t (note) VALUES ('é; \\. '''), (NULL); \
    ALTER TABLE t OWNER TO old; GRANT SELECT ON t TO reader; CREATE VIEW v AS SELECT n FROM t; \
    CREATE TABLE secret AS SELECT 1 n; ALTER TABLE secret ENABLE ROW LEVEL SECURITY; \
    CREATE TYPE mood AS ENUM ('fine'); CREATE EXTENSION pg_trgm; SELECT lo_from_bytea(0, 'x'); \
    CREATE FUNCTION f() RETURNS bigint BEGIN ATOMIC SELECT count(*) FROM v; END";
const MYSQL: &str = "CREATE USER root@localhost; GRANT ALL ON *.* TO root@localhost; \
    CREATE TABLE t (n serial, note text) ENGINE = MyISAM; INSERT INTO t (note) VALUES ('é; \\\\. '''), (NULL); \
    CREATE DEFINER = root@localhost VIEW v AS SELECT n FROM t; \
    CREATE DEFINER = root@localhost TRIGGER r BEFORE INSERT ON t FOR EACH ROW SET new.note = 'new'";

/// A database that is unlike Holdfast's own, and the files that come from it.
struct Source<'a> {
    db: Database<'a>,
    folder: TempDir,
}

impl<'a> Source<'a> {
    async fn new(sandbox: &'a Sandbox) -> Self {
        let parameters = if sandbox.kind == Kind::MySQL {
            json!({"disabled_storage_engines": ""})
        } else {
            json!({})
        };
        let db = sandbox
            .settled_database("old", json!({"instances": 1, "parameters": parameters}))
            .await;
        db.sql_in("old-1", db.by_engine(POSTGRES, MYSQL)).await.unwrap();
        Source { db, folder: TempDir::new().unwrap() }
    }

    /// Runs a tool in its pod, and pipes what that writes through `then` into a file.
    async fn dump(&self, tool: &str, then: &str) -> PathBuf {
        let file = self.folder.path().join(rand::random::<u32>().to_string());
        let user = self.db.by_engine("--username=postgres", "--user=holdfast");
        let script =
            format!("kubectl -n \"$1\" exec old-1 -c database -- {tool} {user} | {then} > \"$2\"");
        let mut shell =
            cmd!("bash", "-o", "pipefail", "-c", script, "bash", self.db.sandbox.namespace, file);
        blocking(move || shell.run()).await.unwrap();
        file
    }

    fn of_one(&self) -> &'static str {
        self.db.by_engine("pg_dump app", "mysqldump app")
    }
}

async fn load(sandbox: &Sandbox, file: PathBuf, options: &[&str]) -> Result<String> {
    sandbox.holdfast(&[&["load", "db", file.to_str().unwrap()], options].concat()).await
}

async fn a_dump_reaches_the_replicas_and_belongs_to_the_application(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let (source, db) = tokio::join!(
        Source::new(&sandbox),
        sandbox.settled_database("db", json!({"instances": 2}))
    );
    let said = load(&sandbox, source.dump(source.of_one(), "gzip").await, &[]).await.unwrap();
    let adapted = db.by_engine(
        ["belonged to: old.", "spec.users: reader.", "superuser's, in: app."],
        ["GTIDs", "root@localhost to app@%", "InnoDB tables of: app.t."],
    );
    assert!(adapted.iter().all(|text| said.contains(text)), "{said}");
    assert_eq!(db.sql("SELECT note FROM t WHERE n = 1").await, ["é; \\. '"]);
    db.sql("INSERT INTO t (note) VALUES ('mine'); ALTER TABLE t ADD COLUMN more int").await;
    assert_eq!(db.sql("SELECT max(n) FROM v").await, ["3"]);
    db.answers("db-2", "SELECT count(*) FROM v", "3").await;
    if kind == Kind::Postgres {
        assert_eq!(db.sql("SELECT count(*) FROM secret").await, ["0"]);
    }
}

mod long_tail {
    use super::*;

    on_each_engine! {
        core: [
            a_dump_of_all_harms_no_account_and_reaches_the_archive,
            a_dump_loads_however_it_was_saved_and_stops_at_its_first_error,
        ],
    }

    async fn a_dump_of_all_harms_no_account_and_reaches_the_archive(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        sandbox.bucket(json!({})).await;
        let (source, db) = tokio::join!(
            Source::new(&sandbox),
            sandbox.archived_database("db", json!({"instances": 2}))
        );
        source.db.sql_in("old-1", "CREATE DATABASE shop").await.unwrap();
        let all = source
            .dump(
                db.by_engine("pg_dumpall --clean --if-exists", "mysqldump --all-databases"),
                "cat",
            )
            .await;
        let mut piped = cmd!(
            "sh",
            "-c",
            "cat \"$2\" | holdfast -n \"$1\" load db -",
            "sh",
            sandbox.namespace,
            all
        );
        let said = blocking(move || piped.read()).await.unwrap();
        assert!(
            said.contains(db.by_engine("passwords: app, holdfast", "spec.databases: shop.")),
            "{said}"
        );

        sandbox.holdfast(&["switchover", "db"]).await.unwrap();
        db.settled().await;
        db.archived().await;
        let copy = db.copy("copy", &[]).await.unwrap();
        assert_eq!(copy.sql_in("copy-1", "SELECT count(*) FROM v").await.unwrap(), "2");
        let kept = db.by_engine(
            "SELECT tableowner FROM pg_tables WHERE tablename = 't'",
            "SELECT 'old' FROM v LIMIT 1",
        );
        assert_eq!(db.sql(kept).await, ["old"]);
    }

    async fn a_dump_loads_however_it_was_saved_and_stops_at_its_first_error(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let names = Vec::from_iter((0..9).map(|number| format!("d{number}")));
        let spec = json!({"instances": 1, "databases": Vec::from_iter(names.iter().map(|name| json!({"name": name})))});
        let (source, db) =
            tokio::join!(Source::new(&sandbox), sandbox.settled_database("db", spec));
        let (mut names, one) =
            (names.iter().map(|name| format!("--database={name}")), source.of_one());
        let note = async |database: &str| {
            let query = [
                "connect",
                "db",
                database,
                "--",
                db.by_engine("-XAtc", "-NBre"),
                "SELECT note FROM t WHERE n = 1",
            ];
            sandbox.holdfast(&query).await.unwrap()
        };
        let mut forms = vec![
            (one, "zstd"),
            (one, "sed '1s/^/\\xef\\xbb\\xbf/; s/$/\\r/'"),
            (one, "sed 's/$/\\r/' | iconv -f UTF-8 -t UTF-16 | xz"),
        ];
        if kind == Kind::Postgres {
            forms.extend([
                ("pg_dump -Fc app", "cat"),
                ("pg_dump -Ft app", "cat"),
                ("pg_dump -O --inserts app", "cat"),
            ]);
        }
        for ((tool, then), database) in forms.into_iter().zip(&mut names) {
            load(&sandbox, source.dump(tool, then).await, &[&database]).await.unwrap();
            assert_eq!(note(&database).await, "é; \\. '\n", "{tool} | {then}");
        }

        let file = source.dump(one, "cat").await;
        let text = std::fs::read_to_string(&file).unwrap();
        let row = db.by_engine("2\t\\N", "(2,NULL)");
        let line = text[..text.find(row).unwrap()].lines().count() + db.by_engine(1, 0);
        std::fs::write(&file, text.replace(row, &row.replace('2', "x"))).unwrap();
        assert_fails(
            load(&sandbox, file.clone(), &[&names.next().unwrap()]).await,
            &format!("line {line}: "),
        );
        std::fs::write(&file, &text[..text.find(row).unwrap()]).unwrap();
        assert_fails(load(&sandbox, file, &[&names.next().unwrap()]).await, "the dump ");
        let cut = source.dump(one, "gzip | head --bytes=-9").await;
        assert_fails(load(&sandbox, cut, &[&names.next().unwrap()]).await, "cannot read");
    }
}
