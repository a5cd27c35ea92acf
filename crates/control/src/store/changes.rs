use api::Change;
use chrono::{DateTime, Utc};
use sqlx::{Result, query, query_as};

use super::{Store, on_pool, text, time};

impl Store {
    /// One that is there already is passed over.
    pub async fn save_changes(&self, changes: &[Change]) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let sql = "INSERT INTO changes (id, at, made_by, action, detail, tenant) VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING";
        on_pool!(self, |pool| {
            let mut transaction = pool.begin().await?;
            for Change { id, at_us, by, action, detail, tenant } in changes {
                let insert = query(sql).bind(id).bind(time(*at_us));
                [by, action, detail, tenant]
                    .into_iter()
                    .fold(insert, |insert, value| insert.bind(text(value)))
                    .execute(&mut *transaction)
                    .await?;
            }
            transaction.commit().await
        })
    }

    /// The latest changes that concern `tenant`, or of all if that is empty, newest first.
    pub async fn changes(&self, tenant: &str, since_us: i64, limit: u32) -> Result<Vec<Change>> {
        let sql = "SELECT id, at, made_by, action, detail, tenant FROM changes WHERE $1 IN ('', tenant) AND at >= $2 ORDER BY at DESC LIMIT $3";
        let rows = on_pool!(self, |pool| query_as(sql)
            .bind(text(tenant))
            .bind(time(since_us))
            .bind(i64::from(limit))
            .fetch_all(pool)
            .await?);
        let change = |(id, at, by, action, detail, tenant): (_, DateTime<Utc>, _, _, _, _)| Change {
            id,
            at_us: at.timestamp_micros(),
            by,
            action,
            detail,
            tenant,
        };
        Ok(rows.into_iter().map(change).collect())
    }
}
