//! Making InnoDB tables of those that a client has made with `ENGINE = MEMORY`. The server can refuse
//! that engine only together with its temporary tables. Each restart, clone and restore would empty
//! a lasting one, and the next change to one of its rows would then stop that server's applier.

use anyhow::Result;

use super::instance::Instance;
use super::{options, sql};

/// Does nothing where the spec says which engines it wants.
pub async fn convert(instance: &Instance) -> Result<()> {
    if options::given(&instance.state.lock().settings).contains_key(options::DISABLED_ENGINES) {
        return Ok(());
    }
    let query =
        "SELECT table_schema, table_name FROM information_schema.tables WHERE engine = 'MEMORY'";
    for row in instance.sql.rows(query).await? {
        let table = [0, 1].map(|at| sql::identifier(&row.text(at))).join(".");
        tracing::warn!(
            "the MEMORY table {table} becomes InnoDB's, so that every copy has its rows"
        );
        // Every later statement on the table would queue behind a long wait.
        let change = format!(
            "SET lock_wait_timeout = 1; ALTER TABLE {table} ENGINE = InnoDB, ROW_FORMAT = DEFAULT"
        );
        instance.sql.open().await?.rows(&change).await?;
    }
    Ok(())
}
