//! What a test that runs on PostgreSQL and on MySQL must say differently to each.

use anyhow::{Result, ensure};
use holdfast_api::database::Kind;

use crate::{Database, Session, eventually};

impl Database<'_> {
    pub fn by_engine<T>(&self, postgres: T, mysql: T) -> T {
        if self.kind == Kind::MySQL { mysql } else { postgres }
    }

    /// The port that replicas connect to.
    pub fn log_port(&self) -> u16 {
        if self.kind == Kind::Etcd {
            holdfast_engine::etcd::PEER_PORT
        } else {
            self.by_engine(5432, 3307)
        }
    }

    /// Answers 0 once a server has been promoted, and otherwise 1.
    pub fn is_replica_query(&self) -> &'static str {
        self.by_engine("SELECT pg_is_in_recovery()::int", "SELECT @@super_read_only")
    }

    pub(crate) async fn connected_replicas(&self) -> Result<usize> {
        let query = self.by_engine(
            "SELECT count(*) FROM pg_stat_replication WHERE application_name LIKE 'replica%'",
            "SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_source_clients'",
        );
        Ok(self.login().await.query(query).await?.concat().parse()?)
    }

    /// The server's time, as it prints it.
    pub async fn now(&self) -> String {
        self.sql(
            self.by_engine("SELECT clock_timestamp()", "SELECT concat(utc_timestamp(6), '+00')"),
        )
        .await
        .remove(0)
    }

    /// The end of the log, as a user would ask the server for it.
    pub async fn position(&self) -> String {
        if self.kind == Kind::Postgres {
            return self.sql("SELECT pg_current_wal_lsn()").await.remove(0);
        }
        let [server, executed] =
            &self.sql("SELECT @@server_uuid; SELECT @@global.gtid_executed").await[..]
        else {
            panic!()
        };
        let own = executed.split(',').find(|part| part.contains(server)).unwrap();
        format!("{server}:{}", own.rsplit(['-', ':']).next().unwrap())
    }

    pub async fn tables(&self) -> Vec<String> {
        self.sql("SELECT table_name FROM information_schema.tables WHERE table_schema IN ('public', 'app') ORDER BY 1").await
    }

    /// Creates the table `t`, with the rows `n` from 1 to 50,000 and a `hash` of each.
    pub async fn fill(&self) {
        let rows = self.by_engine(
            "CREATE TABLE t AS SELECT n, md5(n::text) AS hash FROM generate_series(1, 50000) n",
            "SET cte_max_recursion_depth = 50000; CREATE TABLE t (n int PRIMARY KEY, hash char(64)); INSERT INTO t \
             WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 50000) SELECT n, sha2(n, 256) FROM s",
        );
        self.sql(rows).await;
    }

    /// Of the table that [`Self::fill`] made.
    pub async fn digest(&self) -> Vec<String> {
        let query = self.by_engine(
            "SELECT md5(string_agg(t::text, ',' ORDER BY n)) FROM t",
            "SELECT concat(count(*), ' ', sum(crc32(concat(n, hash)))) FROM t",
        );
        self.sql(query).await
    }

    /// Has the primary in `pod` write `count` times 8 MB of log or more, and drop what it may.
    pub async fn churn(&self, pod: &str, count: usize) {
        let statements = self.by_engine(
            "SELECT pg_logical_emit_message(false, 'churn', ''), pg_switch_wal();".repeat(4)
                + "CHECKPOINT",
            "CREATE TABLE IF NOT EXISTS churn (n int PRIMARY KEY, filler longblob);".to_owned()
                + &"REPLACE INTO churn VALUES (1, repeat(random_bytes(1000), 4200));".repeat(4),
        );
        for _ in 0..count.div_ceil(4) {
            self.sql_in(pod, &statements).await.unwrap();
        }
    }

    /// Returns the session of a reader whose lock keeps `replica` from applying the log.
    pub async fn hold_up_replay(&self, replica: &str) -> Session {
        let table = format!("held_{}", rand::random::<u32>());
        self.sql(&format!("CREATE TABLE {table} (n int PRIMARY KEY)")).await;
        let login = self.login().await.at(&self.address_of(replica).await);
        let reader = eventually("the table on the replica", async || {
            let reader = login.connect().await?;
            reader.query(&format!("BEGIN; SELECT n FROM {table}")).await.map(|_| reader)
        });
        let reader = reader.await;
        self.sql(&format!("ALTER TABLE {table} ADD added int")).await;
        reader
    }

    /// Gets the table `doomed` into the log of a primary that no replica hears.
    pub async fn write_unacknowledged(&self, pod: &str) {
        if self.kind == Kind::Postgres {
            let statement = "SET synchronous_commit = local; CREATE TABLE doomed AS SELECT generate_series(1, 300000)";
            return drop(self.sql_in(pod, statement).await.unwrap());
        }
        let logged = eventually("the write to be in the log", async || {
            ensure!(self.sql_in(pod, "SHOW BINLOG EVENTS").await?.contains("doomed"));
            Ok(())
        });
        tokio::select! {
            answer = self.sql_in(pod, "CREATE TABLE doomed (n int)") => panic!("the write was answered: {answer:?}"),
            () = logged => {}
        }
    }
}
