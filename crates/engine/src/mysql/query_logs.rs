//! Keeping the slow log and the general log from filling the volume.

use anyhow::Result;

use super::instance::Instance;

const LARGEST: u64 = 256 << 20;

/// Each keeps one earlier file, and a file ends at 1/64 of the volume.
pub async fn rotate(instance: &Instance) -> Result<()> {
    let room = (instance.volume_bytes() / 64).min(LARGEST);
    let names = "SELECT 'SLOW', @@slow_query_log_file FROM DUAL WHERE @@slow_query_log \
                 UNION SELECT 'GENERAL', @@general_log_file FROM DUAL WHERE @@general_log";
    for row in instance.sql.rows(names).await? {
        let file = instance.data.join(row.text(1));
        match tokio::fs::metadata(&file).await {
            Ok(found) if found.len() <= room => continue,
            Ok(_) => tokio::fs::rename(&file, file.with_added_extension("1")).await?,
            // The server still writes to the one that was renamed or removed.
            Err(_) => {}
        }
        instance.sql.run(&format!("FLUSH NO_WRITE_TO_BINLOG {} LOGS", row.text(0))).await?;
    }
    Ok(())
}
